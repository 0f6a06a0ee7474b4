"""Reads the text file that a Hitachi, JEOL or TESCAN instrument writes beside an image."""

import codecs
import os
import re
from pathlib import Path

from simref.core.errors import FrameError
from simref.io.vendor_metadata import (
    VendorMetadata,
    build_image_area,
    convert_to_nanometres,
    parse_hitachi_metadata,
    parse_tescan_metadata,
)

MAX_SIDECAR_BYTES = 1 << 16
SIDECAR_SUFFIXES = (".txt", ".hdr")


def build_sidecar_paths(image_path: str) -> tuple[str, ...]:
    """Return the paths that a sidecar of `image_path` may have."""
    stem, suffix = os.path.splitext(image_path)  # noqa: PTH122 (a directory scan calls this for every image)
    return f"{stem}.txt", f"{stem}.TXT", f"{stem}-{suffix[1:].lower()}.hdr"


def list_sidecars(image_path: Path) -> list[Path]:
    """Return the existing files whose names make them possible sidecars of `image_path`."""
    return [path for path in map(Path, build_sidecar_paths(str(image_path))) if path.is_file()]


def read_sidecar_metadata(image_path: Path, height: int, width: int) -> VendorMetadata:
    """Return the metadata of the first sidecar of `image_path` that is in a known format. Others are ignored."""
    for path in list_sidecars(image_path):
        text = _read_text(path)
        if "[SemImageFile]" in text:
            return parse_hitachi_metadata(text, width)
        if "$$SM_" in text or "$CM_" in text:
            return _parse_jeol_metadata(text, height, width)
        if "[MAIN]" in text:
            return parse_tescan_metadata(text, height, width)
    return VendorMetadata()


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_SIDECAR_BYTES)
    except OSError as error:
        raise FrameError(f"its sidecar {path.name!r} cannot be read: {error.strerror}") from error
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or data[1:2] == b"\0"
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def _parse_jeol_metadata(text: str, height: int, width: int) -> VendorMetadata:
    size_match = re.search(r"\$CM_FULL_SIZE[ \t]+(\d{1,6})[ \t]+(\d{1,6})", text)
    if size_match and int(size_match[1]) != width:
        return VendorMetadata()  # resized or cropped after acquisition
    bar_match = re.search(r"\$\$SM_MICRON_BAR[ \t]+([1-9]\d{0,5}(?:\.\d+)?)", text)
    marker_match = re.search(r"\$\$SM_MICRON_MARKER[ \t]+([\d.,]+)\s*(\S+)", text)
    pixel_size_nm = None
    if bar_match and marker_match:
        unit = re.sub("^\ufffd+", "µ", marker_match[2])  # a micro sign in a Windows code page is not valid UTF-8
        pixel_size_nm = convert_to_nanometres(marker_match[1], unit, scale=1 / float(bar_match[1]))
    # If no rows are appended for the bar, it may be drawn over the image, and only detection can locate it.
    has_appended_bar = size_match and int(size_match[2]) < height
    image_area = build_image_area(int(size_match[2]), height, width) if size_match and has_appended_bar else None
    return VendorMetadata(pixel_size_nm, image_area)
