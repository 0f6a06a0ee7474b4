"""Detects a file that is still being written, although its pixels may already decode.

Nothing portable tells whether another host has a file open, so only the content is used.
"""

import os
import struct
from pathlib import Path

import tifffile

from simref.core.errors import FrameError
from simref.io.databar import MAX_BAR_FRACTION
from simref.io.decoders import is_tiff, translate_decode_errors
from simref.io.image_files import format_frame_id

MIN_ZERO_TAIL_BYTES = 32  # a TIFF directory can end in fewer
BLOCK_BYTES = 1 << 16
SAMPLE_BYTES = 4096
MAX_DATA_ZERO_FRACTION = 0.75  # a 16-bit image has up to half; the text rows of a black data bar have more


def has_unwritten_tail(path: Path) -> bool:
    """Return whether the file may have been preallocated, and not yet filled. An image can also end in black rows."""
    with translate_decode_errors(format_frame_id(path)), path.open("rb") as stream:
        size = data_end = stream.seek(0, os.SEEK_END)
        while data_end > (1 - MAX_BAR_FRACTION) * size:
            block_start = stream.seek(max(0, data_end - BLOCK_BYTES))
            data_end = block_start + len(stream.read(data_end - block_start).rstrip(b"\0"))
            if data_end > block_start:
                break
        if size - data_end < MIN_ZERO_TAIL_BYTES:
            return False
        sample_start = stream.seek(max(0, data_end - SAMPLE_BYTES))
        sample = stream.read(data_end - sample_start)
    return size - data_end >= MAX_BAR_FRACTION * size or sample.count(0) < MAX_DATA_ZERO_FRACTION * len(sample)


def check_tiff_tags(path: Path) -> None:
    """Raise FrameError if a tag of a TIFF's first page extends past the end of the file.

    Some instruments write their metadata last, and tifffile skips a tag that it cannot read.
    """
    with translate_decode_errors(format_frame_id(path)), path.open("rb") as stream:
        if not is_tiff(stream):
            return
        with tifffile.TiffFile(stream) as tiff:
            layout, page = tiff.tiff, tiff.pages.first
            stream.seek(page.offset)
            (tag_count,) = struct.unpack(layout.tagnoformat, stream.read(layout.tagnosize))
            entries = stream.read(tag_count * layout.tagsize)
            for code, data_type, count, value in struct.iter_unpack(layout.tagheaderformat, entries):
                byte_count = count * struct.calcsize(tifffile.TIFF.DATA_FORMATS.get(data_type, "0B"))
                (offset,) = struct.unpack(layout.offsetformat, value)
                if byte_count > len(value) and offset + byte_count > tiff.filehandle.size:
                    raise FrameError(f"the TIFF is truncated within tag {code}")
