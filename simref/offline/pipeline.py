"""Inspects an archive of image files: discovery, context, inspection and output."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from simref.core.errors import FrameError, SimrefError
from simref.core.wafer_context import parse_wafer_location
from simref.io.context_sources import ContextSources
from simref.io.discovery import exclude_directory, find_images, pair_files
from simref.io.image_files import count_pages
from simref.offline.frame_runs import FrameSource, run_frames
from simref.offline.tasks import InspectionSettings
from simref.reporting.klarf_files import check_klarf_series
from simref.reporting.klarf_options import KlarfOptions
from simref.reporting.klarf_records import LotHeader
from simref.reporting.writer import (
    OMITTED_FROM_KLARF,
    check_input_paths,
    check_output_paths,
    is_output_image,
    write_output,
)

log = logging.getLogger(__name__)


def inspect_files(
    settings: InspectionSettings,
    paths: Sequence[Path],
    output_directory: Path,
    *,
    sources: ContextSources,
    klarf: Path | None,
    klarf_options: KlarfOptions,
    scheduler: str | None = None,
) -> Counter[str]:
    """Inspect every frame under `paths`, write the output in the files' order, and count the verdicts.

    Results are checkpointed as they complete. The checkpoint is deleted unless there are `error` results to retry,
    or frames that need corrected context for the KLARF.
    """
    check_input_paths(output_directory, [sources.manifest], "--manifest")
    check_output_paths(output_directory, klarf)
    files = _find_frame_files(paths, settings.references, output_directory, klarf)
    references = pair_files(files, paths, settings.references) if settings.references else {}
    sources = sources.load_manifest(files)
    files += sources.table.find_absent_files(paths)
    first_frames = [FrameSource(file, 0, sources.get_context(file, 0), references.get(file)) for file in files]

    def select_page(frame: FrameSource, page: int) -> FrameSource:
        return (
            frame._replace(page=page, context=sources.get_context(frame.file, page), is_extra=True) if page else frame
        )

    if klarf:
        listed_frames = (
            select_page(frame, page) for frame in first_frames for page in sources.table.get_pages(frame.file)
        )
        check_klarf_series(klarf, _count_klarf_files(listed_frames))
    frames = (select_page(frame, page) for frame in first_frames for page in range(_count_pages(frame.file)))
    with run_frames(settings, frames, len(files), output_directory, scheduler) as run:
        run.warn_about_unknown_classes(klarf_options.class_numbers)
        verdict_counts = write_output(
            output_directory, run.load_outcomes(), klarf, klarf_options, working_directory=Path.cwd()
        )
        if not (verdict_counts["error"] or verdict_counts[OMITTED_FROM_KLARF]):
            run.delete_checkpoint()
    return verdict_counts


def _find_frame_files(
    paths: Sequence[Path], references: Path | None, output_directory: Path, klarf: Path | None
) -> list[Path]:
    """Return the image files under `paths`, excluding the references and any output of an earlier run."""
    files = exclude_directory(
        [file for file in find_images(paths) if not is_output_image(file, output_directory, klarf)], references, paths
    )
    if not files:
        raise SimrefError(f"{', '.join(map(str, paths))} contains only references or masks; pass the frames to inspect")
    return files


def _count_pages(file: Path) -> int:
    try:
        return count_pages(file)
    except FrameError:
        return 1  # reading that page fails in the same way, and gives the `error` result


def _count_klarf_files(frames: Iterable[FrameSource]) -> int:
    """Return how many files the KLARF series needs, and warn about the first frame that has no location."""
    lot_headers, first_error = set(), ""
    for frame in frames:
        try:
            lot_headers.add(LotHeader.from_location(parse_wafer_location(frame.context)))
        except SimrefError as error:
            first_error = first_error or f"{frame.file} cannot be written to the KLARF: {error}"
    if first_error:
        log.warning("%s. Inspection continues; a second run reuses the results", first_error)
    return len(lot_headers)
