"""Reads the frame that a line of results.jsonl describes."""

import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import msgspec
import numpy as np

from simref.core.errors import FrameError
from simref.core.frame import Box, CareAreas, Frame
from simref.io.image_files import read_frame


class ResultRecord(msgspec.Struct):
    """The fields of a line of results.jsonl that locate its images. Their paths are from the output directory."""

    frame_id: str | None
    verdict: str
    mask: str | None
    source: str | None = None  # only a streamed frame has one
    time: datetime | None = None
    nuisances: list[Any] = []
    pixels_crc32: int | None = None
    working_directory: str | None = None  # of `inspect`, from which `frame_id` is a path
    frame_image: str | None = None  # the stored pixels of a streamed frame
    frame_image_area: Box | None = None  # the part of the frame that `frame_image` has, if not all of it
    frame_care: CareAreas | None = None  # from the streamed frame's header, in the pixels of the whole frame
    reference_image: str | None = None


class FrameFile(NamedTuple):
    path: Path
    page: int
    frame: Frame


def compute_pixels_crc32(pixels: np.ndarray) -> int:
    # libdeflate's CRC-32 is several times faster than zlib's.
    shape_crc32 = imagecodecs.deflate_crc32(repr(pixels.shape[:2]).encode())
    return imagecodecs.deflate_crc32(pixels.ravel().view(np.uint8), shape_crc32)


def read_result_frame(results_directory: Path, record: ResultRecord) -> FrameFile:
    """Raise FrameError if the frame's file cannot be read, or has changed since it was inspected."""
    if record.frame_image:
        path = results_directory / record.frame_image
        return FrameFile(path, 0, read_frame(path))
    path, page = _parse_frame_id(_unescape_path(Path(), record.working_directory or ""), record.frame_id or "")
    if not path.exists():  # the frames may have been moved together with the output
        path, page = _parse_frame_id(Path(), record.frame_id or "")
    try:
        frame = read_frame(path, page)
    except FrameError as error:
        raise FrameError(f"{error}; run this command in the directory that has that path") from error
    if _has_changed(path, frame.pixels, record):
        raise FrameError(
            f"{record.frame_id} has changed since it was inspected, so its result no longer applies; "
            "restore the file, or run simref inspect again"
        )
    return FrameFile(path, page, frame)


def _has_changed(path: Path, pixels: np.ndarray, record: ResultRecord) -> bool:
    if record.pixels_crc32 is not None:
        return record.pixels_crc32 != compute_pixels_crc32(pixels)
    # The results of the daemon, and those of version 0.1, have no checksum.
    return record.time is not None and path.stat().st_mtime > record.time.timestamp()


def _parse_frame_id(directory: Path, frame_id: str) -> tuple[Path, int]:
    """Split PATH#PAGE into the path and the page index, unless a file has that whole name."""
    name, _, page = frame_id.rpartition("#")
    whole_path = _unescape_path(directory, frame_id)
    if name and page.isdecimal() and not whole_path.exists():
        return _unescape_path(directory, name), int(page)
    return whole_path, 0


def _unescape_path(directory: Path, name: str) -> Path:
    """Restore the non-UTF-8 bytes that `format_frame_id` escaped, unless a file has that literal name."""
    if (directory / name).exists():
        return directory / name
    name_bytes = re.sub(rb"\\x([89a-f][0-9a-f])", lambda match: bytes([int(match[1], 16)]), name.encode())
    return directory / os.fsdecode(name_bytes)
