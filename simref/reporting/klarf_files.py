"""Names the files of a KLARF series (NAME, NAME-2, ...) and their TIFFs, and tells simref's from a user's.

A file's ResultsID holds its number in the series and a digest of its other lines. That distinguishes it from an edited
file, and the second file of `--klarf A1.klarf` from the first of `--klarf A1-2.klarf`.
"""

import hashlib
import os
import re
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import tifffile

from simref.reporting.klarf_format.files import is_klarf
from simref.reporting.klarf_records import RESULTS_ID_PLACEHOLDER, TIME_FORMAT
from simref.reporting.output_files import check_replaceable
from simref.reporting.thumbnails import CLOSE_UP_PX

TIFF_SOFTWARE = "simref"
FIRST_LINE = b"FileVersion 1 2;\n"
# In the review of an inspector's KLARF, the inspector's own ResultsID comes first.
RESULTS_ID_PATTERN = re.compile(rb' *(?:Field )?ResultsID (?:1 \{)?"(?:[^"]* )?(\d{6})-([0-9a-f]{16})"[;}]\n')

# Version 0.1 wrote no ResultsID, and left tifffile's own name in its TIFFs.
LEGACY_TIFF_SOFTWARE = "tifffile.py"
LEGACY_STATION_LINE = b'InspectionStationID "simref" "simref" "simref";\n'
LEGACY_HEADER_LINE_COUNT = 14
LEGACY_REVIEW_COLUMNS = b"0 1 0 0 0 0".split()  # CLASSNUMBER to REVIEWSAMPLE, which a review tool would change
LEGACY_SERIES_DURATION = timedelta(minutes=1)


class _LegacyHeader(NamedTuple):
    written_at: datetime
    identity: bytes  # the lot, step, device, recipe and die grid


def get_series_path(klarf_path: Path, file_number: int) -> Path:
    return klarf_path if file_number == 1 else klarf_path.with_stem(f"{klarf_path.stem}-{file_number}")


def get_tiff_path(klarf_path: Path) -> Path:
    return klarf_path.with_name(f"{_escape_file_name(klarf_path.name)}.tif")


def publish_klarf(staged_path: Path, path: Path, file_number: int = 1) -> None:
    """Replace the ResultsID's placeholder in the complete file at `staged_path`, and rename it to `path`."""
    digest = _compute_digest(staged_path)
    with staged_path.open("r+b") as file:
        line = next(line for line in iter(file.readline, b"") if RESULTS_ID_PATTERN.fullmatch(line))
        file.seek(-len(line), os.SEEK_CUR)
        file.write(line.replace(RESULTS_ID_PLACEHOLDER.encode(), f"{file_number:06}-{digest}".encode()))
    publish_file(staged_path, path)


def publish_file(staged_path: Path, path: Path) -> None:
    """A yield system may be polling the directory, so a file appears there complete, even after a power failure."""
    with staged_path.open("r+b") as file:
        os.fsync(file.fileno())
    staged_path.replace(path)


def check_klarf_series(klarf_path: Path, file_count: int) -> None:
    """Raise SimrefError if writing `file_count` files could replace one that is not part of an earlier series."""
    series_paths = find_series_files(klarf_path)
    for file_number in range(1, max(file_count, 1) + 1):
        path = get_series_path(klarf_path, file_number)
        check_replaceable(path, series_paths.__contains__, "--klarf")
        check_replaceable(get_tiff_path(path), is_close_up_tiff, "--klarf")


def find_series_files(klarf_path: Path) -> list[Path]:
    """Return the unedited KLARF files that earlier runs with `klarf_path` wrote."""
    name_pattern = re.compile(rf"{re.escape(klarf_path.stem)}-([2-9]|[1-9][0-9]+){re.escape(klarf_path.suffix)}")
    first_header = _read_legacy_header(klarf_path)
    series_paths = [klarf_path] if first_header or _read_file_number(klarf_path) else []
    for path in klarf_path.parent.glob("*"):
        if (match := name_pattern.fullmatch(path.name)) and (
            _read_file_number(path) == int(match[1]) or _continues_legacy_series(path, first_header)
        ):
            series_paths.append(path)
    return series_paths


def is_unedited_klarf(path: Path) -> bool:
    """Return whether simref wrote `path` as the first or only file of a `--klarf`."""
    return _read_file_number(path) == 1


def is_close_up_tiff(path: Path) -> bool:
    try:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            has_legacy_layout = page.shape[:2] == (CLOSE_UP_PX, CLOSE_UP_PX) and not page.description
            return page.software == TIFF_SOFTWARE or (page.software == LEGACY_TIFF_SOFTWARE and has_legacy_layout)
    except Exception:  # tifffile has no one exception type for a malformed file
        return False


def is_series_tiff(path: Path, klarf_path: Path) -> bool:
    """Return whether `path` holds the close-ups of a file in the series of `klarf_path`."""
    stem, suffix = (re.escape(_escape_file_name(part)) for part in (klarf_path.stem, klarf_path.suffix))
    name_matches = re.fullmatch(rf"{stem}(-\d+)?{suffix}\.tif", path.name) is not None
    return name_matches and path.parent.resolve() == klarf_path.parent.resolve() and is_close_up_tiff(path)


def _escape_file_name(name: str) -> str:
    """Restrict `name` to characters that are safe in a KLARF's TiffFileName record, which is unquoted."""
    return re.sub(r"[^A-Za-z0-9._-]", lambda match: f"_{ord(match[0]):x}", name)


def _compute_digest(path: Path) -> str:
    digest = hashlib.blake2b(digest_size=8)
    with path.open("rb") as file:
        for line in file:
            if not (b"ResultsID" in line and RESULTS_ID_PATTERN.fullmatch(line)):
                digest.update(line)
    return digest.hexdigest()


def _read_header_lines(path: Path) -> list[bytes]:
    """Return the lines before the first wafer, or none if `path` is not a KLARF 1.2 file."""
    if not path.is_file():
        return []
    with path.open("rb") as file:
        if file.readline(len(FIRST_LINE)) != FIRST_LINE:
            return []
        return [FIRST_LINE, *islice(file, LEGACY_HEADER_LINE_COUNT - 1)]


def _read_file_number(path: Path) -> int | None:
    """Return the file's number in its series, or None unless simref wrote it and it is unedited."""
    if not is_klarf(path):
        return None
    with path.open("rb") as file:
        match = next(filter(None, map(RESULTS_ID_PATTERN.fullmatch, file)), None)
    return int(match[1]) if match and match[2].decode() == _compute_digest(path) else None


def _read_legacy_header(path: Path) -> _LegacyHeader | None:
    """Return None unless version 0.1 wrote `path`, and no defect in it has been classified since."""
    lines = _read_header_lines(path)
    if lines[2:3] != [LEGACY_STATION_LINE] or any(line.startswith(b"ResultsID") for line in lines):
        return None
    with path.open("rb") as file:
        rows = (line.split() for line in file if line.startswith(b" "))
        if any(len(row) > 15 and row[9:15] != LEGACY_REVIEW_COLUMNS for row in rows):
            return None
    try:
        written_at = datetime.strptime(f"{lines[1].decode()}Z", f"FileTimestamp {TIME_FORMAT};\n%z")
    except ValueError:
        return None
    return _LegacyHeader(written_at, re.sub(rb"\S+ \d\d:\d\d:\d\d", b"", b"".join(lines)))


def _continues_legacy_series(path: Path, first_header: _LegacyHeader | None) -> bool:
    """A series was written in one go, and began a new file only for another header."""
    if first_header is None or (header := _read_legacy_header(path)) is None:
        return False
    delay = header.written_at - first_header.written_at
    return header.identity != first_header.identity and timedelta(0) <= delay <= LEGACY_SERIES_DURATION
