"""Gives each candidate in an inspector's KLARF a class, from the results of its images, and writes the list back."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from simref.core.errors import SimrefError
from simref.core.result import UNKNOWN_CLASS, Result
from simref.reporting import klarf_files
from simref.reporting.class_numbers import NOT_INSPECTED, NOT_VISIBLE, PLAIN_DEFECT, assign_class_numbers
from simref.reporting.klarf_format import editing
from simref.reporting.klarf_format.candidates import list_candidates
from simref.reporting.klarf_format.document import KlarfError
from simref.reporting.klarf_format.files import read_document, write_document
from simref.reporting.klarf_format.to_flat import convert_to_flat
from simref.reporting.klarf_format.to_nested import convert_to_nested
from simref.reporting.klarf_images import KlarfImages, copy_images
from simref.reporting.klarf_options import KlarfOptions
from simref.reporting.klarf_records import RESULTS_ID_PLACEHOLDER
from simref.reporting.output_files import check_replaceable


class CandidateClass(NamedTuple):
    name: str
    recipe_number: int | None = None
    is_defect: bool = False


class ReviewSummary(NamedTuple):
    class_counts: Counter[CandidateClass]
    warnings: list[str]

    def count_by_name(self) -> Counter[str]:
        return Counter(candidate_class.name for candidate_class in self.class_counts.elements())

    def count_uninspected(self) -> int:
        return self.class_counts[CandidateClass(NOT_INSPECTED)]


def classify_candidate(results: Sequence[Result]) -> CandidateClass:
    """A defect in any image is decisive. A candidate is dismissed only if all of its images were inspected."""
    defects = [defect for result in results for defect in result.defects]
    if not (defects or (results and all(result.is_inspected for result in results))):
        return CandidateClass(NOT_INSPECTED)
    detections = defects or [nuisance for result in results for nuisance in result.nuisances]
    if not detections:
        return CandidateClass(NOT_VISIBLE)
    detection = max(detections, key=lambda detection: detection.score)
    if detection.class_name is None or detection.class_name == UNKNOWN_CLASS:
        return CandidateClass(PLAIN_DEFECT, is_defect=True)
    return CandidateClass(detection.class_name, detection.class_number, bool(defects))


class KlarfReview:
    """Call `apply_results` once, and then `write_klarf`."""

    def __init__(self, input_path: Path, output_path: Path | None, options: KlarfOptions) -> None:
        """Read the KLARF, and raise SimrefError now if it could not be written to `output_path`."""
        self._output_path, self._options = output_path, options
        self._document = read_document(input_path)
        try:
            if options.version:
                self._document = (convert_to_nested if options.version == "1.8" else convert_to_flat)(self._document)
            self.candidates = list_candidates(self._document)
        except KlarfError as error:
            raise KlarfError(f"KLARF {input_path}: {error}") from error
        self.images = KlarfImages(input_path, (image for candidate in self.candidates for image in candidate.images))
        if output_path and output_path.exists() and output_path.samefile(input_path):
            raise SimrefError(f"--klarf would replace the input {input_path}; choose another --klarf")
        self.image_copies = self._check_output_paths(output_path) if output_path else {}

    def apply_results(self, results_by_candidate: Iterable[Sequence[Result]]) -> ReviewSummary:
        """Set the class of each of `candidates`."""
        classes = [classify_candidate(results) for results in results_by_candidate]
        class_counts = Counter(classes)
        recipe_numbers = dict.fromkeys((NOT_VISIBLE, PLAIN_DEFECT, NOT_INSPECTED)) | {
            candidate_class.name: candidate_class.recipe_number for candidate_class in class_counts
        }
        lookup = editing.read_class_lookup(self._document)
        numbers, new_lookup, warnings = assign_class_numbers(recipe_numbers, self._options.class_numbers, lookup)
        editing.set_class_numbers(self._document, (numbers[candidate_class.name] for candidate_class in classes))
        editing.add_class_entries(self._document, {n: new_lookup.get(n) or lookup[n] for n in numbers.values()})
        return ReviewSummary(class_counts, warnings if self._output_path else [])

    def write_klarf(self) -> None:
        if (path := self._output_path) is None:
            return
        editing.set_file_timestamp(self._document, datetime.now(UTC))
        editing.update_results_id(self._document, _append_checksum_placeholder)
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent, prefix=".simref-") as staging_directory:
            write_document(staged_path := Path(staging_directory, "klarf"), self._document)
            copy_images(self._check_output_paths(path))  # again, because the inspection may have taken hours
            klarf_files.publish_klarf(staged_path, path)

    def _check_output_paths(self, output_path: Path) -> dict[Path, Path]:
        check_replaceable(output_path, klarf_files.is_unedited_klarf, "--klarf")
        return self.images.plan_copies(output_path.parent)


def _append_checksum_placeholder(results_id: str) -> str:
    """The input may be simref's own output, whose checksum no longer applies."""
    return f"{re.sub(r'(^| )\d{6}-[0-9a-f]{16}$', '', results_id)} {RESULTS_ID_PLACEHOLDER}".lstrip()
