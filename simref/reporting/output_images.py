"""The frames and references in an output directory. Each file's name has its checksum, which shows it is unedited."""

import io
import re
from pathlib import Path

import imagecodecs
import tifffile

from simref.core.care_areas import box_to_slices
from simref.core.frame import Frame

IMAGE_DIRECTORY = "pixels"
IMAGE_NAME_PATTERN = re.compile(r"(?:frame|reference)-[0-9]{9}-([0-9a-f]{8})\.(?:tif|jpg)")
MAX_SAMPLE_VALUE_TAG = 281


def write_image(output_directory: Path, kind: str, line_number: int, suffix: str, data: bytes) -> str:
    """Return the new file's path from `output_directory`. `kind` is `frame` or `reference`."""
    relative_path = f"{IMAGE_DIRECTORY}/{kind}-{line_number:09}-{imagecodecs.deflate_crc32(data):08x}{suffix}"
    (output_directory / IMAGE_DIRECTORY).mkdir(exist_ok=True)
    (output_directory / relative_path).write_bytes(data)
    return relative_path


def list_images(output_directory: Path) -> list[Path]:
    return [path for path in (output_directory / IMAGE_DIRECTORY).glob("*") if IMAGE_NAME_PATTERN.fullmatch(path.name)]


def is_unedited_image(path: Path) -> bool:
    return path.stem.endswith(f"-{imagecodecs.deflate_crc32(path.read_bytes()):08x}")


def encode_frame_tiff(frame: Frame) -> bytes:
    """Encode the image area of `frame` losslessly, with the tags from which its pixel size and bits are read back."""
    pixels = frame.pixels[box_to_slices(frame.image_area)] if frame.image_area else frame.pixels
    channel_count = pixels.shape[2] if pixels.ndim == 3 else 1
    width_nm, height_nm = frame.pixel_size_nm, frame.pixel_height_nm
    # A TIFF's resolution is a ratio of two 32-bit integers.
    resolution = (1 / width_nm, 1 / height_nm) if width_nm and height_nm and min(width_nm, height_nm) > 1e-6 else None
    stream = io.BytesIO()
    tifffile.imwrite(
        stream,
        pixels.reshape(pixels.shape[:2]) if channel_count == 1 else pixels,
        photometric="rgb" if channel_count == 3 else "minisblack",
        planarconfig="contig" if channel_count > 1 else None,
        metadata=None,
        description="ImageJ=1.11a\nunit=nm\n" if resolution else None,
        resolution=resolution,
        resolutionunit="NONE",
        extratags=[(MAX_SAMPLE_VALUE_TAG, "H", 1, 2**frame.bits - 1, True)] if frame.bits else (),
    )
    return stream.getvalue()
