"""Names the files of an output directory, and tells those that simref wrote from a user's.

Files are recognised by their content, so output needs no index file, and survives being copied or moved.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import imagecodecs
import msgspec
import numpy as np

from simref.core.errors import SimrefError
from simref.core.result import Result
from simref.reporting.defect_table import LEGACY_COLUMNS, encode_defect_rows, encode_legacy_rows, encode_table_header
from simref.reporting.output_images import IMAGE_DIRECTORY, IMAGE_NAME_PATTERN, is_unedited_image, list_images
from simref.reporting.thumbnails import encode_mask

RESULTS_FILE_NAME = "results.jsonl"
DEFECTS_FILE_NAME = "defects.csv"
REPORT_FILE_NAME = "report.html"
CHECKPOINT_FILE_NAME = "checkpoint.sqlite"
MASK_DIRECTORY = "masks"
MASK_PATTERN = "mask-" + "[0-9]" * 9 + ".png"
RESERVED_NAMES = (
    RESULTS_FILE_NAME,
    DEFECTS_FILE_NAME,
    REPORT_FILE_NAME,
    CHECKPOINT_FILE_NAME,
    MASK_DIRECTORY,
    IMAGE_DIRECTORY,
)
REPORT_SIGNATURES = (b"default-src 'none'; img-src data:;", b"<title>Inspection report</title>")


def check_replaceable(path: Path, is_own_file: Callable[[Path], bool], option: str) -> None:
    """Raise SimrefError unless `path` is absent, empty, or accepted by `is_own_file`. `option` selected the path."""
    if os.path.lexists(path) and not (path.is_file() and (path.stat().st_size == 0 or is_own_file(path))):
        raise SimrefError(
            f"{option} would replace {path}, which was edited, or was not written by simref for this {option}; "
            f"move the file, or choose another {option}"
        )


def check_output_directory(directory: Path) -> None:
    """Raise SimrefError if new output in `directory` could replace or delete a file that a user wrote or edited."""
    results_path, mask_directory = directory / RESULTS_FILE_NAME, directory / MASK_DIRECTORY
    check_replaceable(results_path, _is_results_file, "--out")
    check_replaceable(directory / REPORT_FILE_NAME, _is_report, "--out")
    check_replaceable(directory / DEFECTS_FILE_NAME, lambda path: _is_defect_table(path, results_path), "--out")
    for subdirectory in mask_directory, directory / IMAGE_DIRECTORY:
        if os.path.lexists(subdirectory) and not subdirectory.is_dir():
            raise SimrefError(f"--out needs a directory at {subdirectory}; move the file, or choose another --out")
    for image_path in list_images(directory):
        check_replaceable(image_path, is_unedited_image, "--out")
    areas_px = {
        directory / mask_path: sum(defect.area_px for defect in result.defects)
        for result, mask_path in _read_results(results_path)
        if mask_path
    }
    for mask_path in mask_directory.glob(MASK_PATTERN):
        check_replaceable(mask_path, lambda path: _is_mask(path, areas_px.get(path)), "--out")


def is_result_image(path: Path, directory: Path) -> bool:
    """Return whether `path` is that of a mask, a frame or a reference of the output in `directory`."""
    if path.match(MASK_PATTERN):
        return path.parent.resolve() == (directory / MASK_DIRECTORY).resolve()
    has_image_name = IMAGE_NAME_PATTERN.fullmatch(path.name) is not None
    return has_image_name and path.parent.resolve() == (directory / IMAGE_DIRECTORY).resolve()


def _read_results(path: Path) -> Iterator[tuple[Result, str | None]]:
    """Yield each result with its mask's path. An absent file has no results."""
    if path.exists():
        with path.open("rb") as file:
            for line in file:
                record = msgspec.json.decode(line, type=dict)
                yield Result.from_header(record), msgspec.convert(record["mask"], str | None)


def _is_results_file(path: Path) -> bool:
    try:
        return all(result.v == 1 for result, _ in _read_results(path))
    except msgspec.MsgspecError, KeyError, UnicodeDecodeError:
        return False


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(1024)
    return all(signature in head for signature in REPORT_SIGNATURES)


def _is_defect_table(path: Path, results_path: Path) -> bool:
    with path.open("rb") as file:
        encoders = {encode_table_header(): encode_defect_rows, encode_table_header(LEGACY_COLUMNS): encode_legacy_rows}
        if (encode_rows := encoders.get(file.readline(1024))) is None:
            return False
        if not results_path.exists():
            return True  # a run was killed while it replaced its output
        expected_chunks = (encode_rows(*record) for record in _read_results(results_path))
        return all(file.read(len(chunk)) == chunk for chunk in expected_chunks) and not file.read(1)


def _is_mask(path: Path, expected_area_px: int | None) -> bool:
    """A mask is simref's if it has the area of its result's defects, or else if simref's encoder gives its bytes."""
    png = path.read_bytes()
    try:
        mask = imagecodecs.png_decode(png)
    except imagecodecs.PngError, ValueError:
        return False
    return np.count_nonzero(mask) == expected_area_px or encode_mask(mask) == png
