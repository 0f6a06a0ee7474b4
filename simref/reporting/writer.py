"""Writes the output directory of `inspect` and `export`: results, masks, a defect table, the report and a KLARF."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from simref.core.errors import SimrefError
from simref.core.frame import WHOLE_FRAME, Frame
from simref.core.result import Result
from simref.io.image_files import format_frame_id
from simref.reporting.defect_table import encode_defect_rows, encode_table_header
from simref.reporting.klarf import KlarfWriter
from simref.reporting.klarf_files import check_klarf_series, is_series_tiff
from simref.reporting.klarf_options import DEFAULT_KLARF_OPTIONS, KlarfOptions
from simref.reporting.klarf_review import ReviewSummary
from simref.reporting.output_files import (
    DEFECTS_FILE_NAME,
    MASK_DIRECTORY,
    MASK_PATTERN,
    REPORT_FILE_NAME,
    RESERVED_NAMES,
    RESULTS_FILE_NAME,
    check_output_directory,
    is_result_image,
)
from simref.reporting.output_images import IMAGE_DIRECTORY, encode_frame_tiff, list_images, write_image
from simref.reporting.report import Report
from simref.reporting.thumbnails import Thumbnails
from simref.reporting.wafer_sites import WaferSites

log = logging.getLogger(__name__)

OMITTED_FROM_KLARF = "omitted from the KLARF"


def write_output(
    output_directory: Path,
    outcomes: Iterable[tuple[Result, Thumbnails | None]],
    klarf_path: Path | None = None,
    klarf_options: KlarfOptions = DEFAULT_KLARF_OPTIONS,
    *,
    read_frame: Callable[[Result], Frame | None] | None = None,
    working_directory: Path | None = None,
    review: ReviewSummary | None = None,
) -> Counter[str]:
    """Stream `outcomes` to `output_directory`, and return the frame count of each verdict.

    Inspected frames that have no location for the KLARF are also counted under OMITTED_FROM_KLARF, so the output is
    complete only if `clean` and `defective` are the only keys. If no frame has a location, SimrefError is raised after
    all other output has been written.

    `read_frame` returns the stored pixels of the result that `outcomes` yielded last. If frame IDs are paths, they are
    from `working_directory`. `review` has the classes of the candidates that the frames show.

    Existing output is replaced only once the new output is complete. If a path holds a file that simref did not write,
    SimrefError is raised, and nothing is replaced.
    """
    check_output_paths(output_directory, klarf_path)
    output_directory.mkdir(parents=True, exist_ok=True)
    report = Report()
    common_fields = {"working_directory": format_frame_id(working_directory)} if working_directory else {}
    with (
        closing(WaferSites(keep_close_ups=klarf_path is not None)) as sites,
        TemporaryDirectory(dir=output_directory, prefix=".simref-") as temporary_directory,
    ):
        staging_directory = Path(temporary_directory)
        (staging_directory / MASK_DIRECTORY).mkdir()
        with (
            (staging_directory / RESULTS_FILE_NAME).open("wb") as results_file,
            (staging_directory / DEFECTS_FILE_NAME).open("wb") as csv_file,
        ):
            csv_file.write(encode_table_header())
            for line_number, (result, thumbnails) in enumerate(outcomes, 1):
                frame = read_frame(result) if read_frame else None
                image_fields = _write_images(staging_directory, line_number, thumbnails, frame)
                results_file.write(msgspec.json.encode(result.to_record() | common_fields | image_fields) + b"\n")
                csv_file.write(encode_defect_rows(result, image_fields["mask"]))
                report.add_result(result, thumbnails)
                sites.add_result(result, thumbnails)
        klarf_writer = KlarfWriter(klarf_path, sites, klarf_options) if klarf_path else None
        warnings = klarf_writer.warnings if klarf_writer else review.warnings if review else []
        report.write(staging_directory / REPORT_FILE_NAME, sites, warnings, review)
        _replace_output(staging_directory, output_directory)
        if klarf_writer and not klarf_writer.write_files() and sites.omitted_count:
            raise SimrefError(
                f"{klarf_path} was not written, because {sites.describe_omitted_frames()}. The other output is complete"
            )
    for warning in warnings:
        log.warning("%s", warning)
    return report.verdict_counts + Counter({OMITTED_FROM_KLARF: sites.omitted_count if klarf_path else 0})


def check_output_paths(output_directory: Path, klarf_path: Path | None, *, is_series: bool = True) -> None:
    """Raise SimrefError if the output could replace a file that simref did not write, or that was edited since.

    Unless `is_series`, the caller checks the file at `klarf_path`.
    """
    check_output_directory(output_directory)
    if klarf_path is not None:
        if _is_output_path(klarf_path, output_directory) or output_directory.resolve().is_relative_to(
            klarf_path.resolve()
        ):
            raise SimrefError(f"--klarf {klarf_path} is a path that --out {output_directory} uses; choose another name")
        if is_series:
            check_klarf_series(klarf_path, file_count=1)


def check_input_paths(output_directory: Path, paths: Iterable[Path | None], description: str) -> None:
    for path in filter(None, paths):
        if _is_output_path(path, output_directory):
            raise SimrefError(f"--out would replace {description} {path}; move the file, or choose another --out")


def _is_output_path(path: Path, output_directory: Path) -> bool:
    """Return whether output to `output_directory` may replace or delete `path`."""
    reserved_paths = (output_directory.resolve() / name for name in RESERVED_NAMES)
    return path.resolve() in reserved_paths or is_result_image(path, output_directory)


def is_output_image(path: Path, output_directory: Path, klarf_path: Path | None) -> bool:
    """Return whether `path` is an image that a `write_output` with these arguments writes."""
    return is_result_image(path, output_directory) or (klarf_path is not None and is_series_tiff(path, klarf_path))


def _write_images(
    directory: Path, line_number: int, thumbnails: Thumbnails | None, frame: Frame | None
) -> dict[str, Any]:
    """Return the fields of results.jsonl that name the files. No path derives from `frame_id`, which is untrusted."""
    fields: dict[str, Any] = {"mask": None}
    if thumbnails and thumbnails.mask:
        fields["mask"] = f"{MASK_DIRECTORY}/mask-{line_number:09}.png"
        (directory / fields["mask"]).write_bytes(thumbnails.mask)
    if thumbnails and thumbnails.reference:
        fields["reference_image"] = write_image(directory, "reference", line_number, ".jpg", thumbnails.reference)
    if frame:
        fields["frame_image"] = write_image(directory, "frame", line_number, ".tif", encode_frame_tiff(frame))
        fields["frame_image_area"] = frame.image_area
        if frame.care != WHOLE_FRAME:
            fields["frame_care"] = frame.care
    return fields


def _replace_output(staging_directory: Path, output_directory: Path) -> None:
    # results.jsonl is deleted first and replaced last, so that it never refers to another run's images.
    (output_directory / RESULTS_FILE_NAME).unlink(missing_ok=True)
    for stale_image in *(output_directory / MASK_DIRECTORY).glob(MASK_PATTERN), *list_images(output_directory):
        stale_image.unlink()
    for name in MASK_DIRECTORY, IMAGE_DIRECTORY:
        if (staging_directory / name).exists():
            (output_directory / name).mkdir(exist_ok=True)
            for new_image in (staging_directory / name).iterdir():
                new_image.replace(output_directory / name / new_image.name)
    for name in DEFECTS_FILE_NAME, REPORT_FILE_NAME, RESULTS_FILE_NAME:
        (staging_directory / name).replace(output_directory / name)
