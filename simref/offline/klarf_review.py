"""Inspects the images that an inspector's KLARF names."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from simref.core.errors import SimrefError
from simref.core.result import Result
from simref.io.context_sources import ContextSources
from simref.io.discovery import pair_files
from simref.offline.frame_runs import FrameSource, run_frames
from simref.offline.tasks import InspectionSettings
from simref.reporting.klarf_options import KlarfOptions
from simref.reporting.klarf_review import KlarfReview, ReviewSummary
from simref.reporting.wafer_sites import CANDIDATE_KEY
from simref.reporting.writer import check_input_paths, check_output_paths, write_output


def review_klarf(
    settings: InspectionSettings,
    input_path: Path,
    output_directory: Path,
    *,
    sources: ContextSources,
    klarf: Path | None,
    klarf_options: KlarfOptions,
    image_numbers: Collection[int] = (),
    scheduler: str | None = None,
) -> tuple[Counter[str], ReviewSummary]:
    """Write the output of the images, and the classified list to `klarf`. Return the verdict counts and the classes.

    `image_numbers` selects among each candidate's images, counting from 1. If it is empty, all are inspected.
    """
    check_output_paths(output_directory, klarf, is_series=False)
    review = KlarfReview(input_path, klarf, klarf_options)
    files = review.images.list_files()
    check_input_paths(output_directory, [sources.manifest], "--manifest")
    check_input_paths(output_directory, [input_path, *files, *review.image_copies], "the KLARF or its image")
    if klarf and any(klarf.resolve() == path.resolve() for path in review.image_copies):
        raise SimrefError(f"--klarf {klarf} has the name of one of its images; choose another --klarf")
    sources = sources.load_manifest(files)
    references = pair_files(files, [input_path.parent], settings.references) if settings.references else {}
    image_lists = [
        [image for number, image in enumerate(candidate.images, 1) if number in image_numbers or not image_numbers]
        for candidate in review.candidates
    ]

    def generate_frames() -> Iterator[FrameSource]:
        for candidate, images in zip(review.candidates, image_lists, strict=True):
            for file, page, error in map(review.images.locate_image, images):
                user_context = sources.constants if error else sources.get_context(file, page) or {}
                context = candidate.context | user_context | {CANDIDATE_KEY: candidate.defect_id}
                yield FrameSource(file, page, context, references.get(file), error)

    frame_count = sum(map(len, image_lists))
    with run_frames(settings, generate_frames(), frame_count, output_directory, scheduler) as run:
        run.warn_about_unknown_classes(klarf_options.class_numbers)
        results = (result for result, _ in run.load_outcomes())
        summary = review.apply_results(list(islice(results, len(images))) for images in image_lists)
        if imageless_count := image_lists.count([]):
            selection = " that --candidate-image selects" if image_numbers else ""
            summary.warnings.append(f"{imageless_count:,} candidate(s) have no image{selection}")
        outcomes = ((_centre_on_candidate(result), thumbnails) for result, thumbnails in run.load_outcomes())
        verdict_counts = write_output(output_directory, outcomes, review=summary, working_directory=Path.cwd())
        review.write_klarf()
        if not verdict_counts["error"]:
            run.delete_checkpoint()
    return verdict_counts, summary


def _centre_on_candidate(result: Result) -> Result:
    """A review tool centres each image on the candidate's coordinates."""
    if result.inspected is None:
        return result
    left, top, width, height = result.inspected
    anchor = {"anchor_x_px": left + width / 2, "anchor_y_px": top + height / 2}
    return replace(result, context=anchor | (result.context or {}))
