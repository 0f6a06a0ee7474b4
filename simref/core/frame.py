"""A frame and its acquisition metadata."""

import hashlib
import math
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from simref.core.errors import FrameError

Box = tuple[int, int, int, int]  # x, y, width, height, in frame pixels

MIN_SIDE_PX = 32
MAX_PIXELS = 16_384 * 16_384
MAX_CHANNELS = 8


class CareAreas(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Defects are reported inside any `inspect` box (anywhere, if there is none) and outside every `ignore` box."""

    inspect: tuple[Box, ...] = ()
    ignore: tuple[Box, ...] = ()


WHOLE_FRAME = CareAreas()


class FileImageArea(NamedTuple):
    """An image area that was read from a file. A recipe's image area overrides it, but not a plain `Box`."""

    x: int
    y: int
    width: int
    height: int


class Acquisition(NamedTuple):
    """When and where a frame was acquired, according to its file."""

    time: str | None  # RFC 3339
    stage_um: tuple[float, float] | None
    centre_px: tuple[float, float]  # the centre of the scan, which is the point at the stage position
    scan_rotation_degrees: float = 0.0


class RecipeImageArea(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An image area that the user specified at calibration, and the (height, width) of the frames that it describes."""

    box: Box
    frame_shapes: tuple[tuple[int, int], ...]


@dataclass(frozen=True, slots=True, eq=False)
class Frame:
    """One image from the instrument."""

    pixels: np.ndarray  # (h, w) or (h, w, channels); uint8 or uint16; colour is RGB
    bits: int | None = None  # the number of significant bits of the dtype
    pixel_size_nm: float | None = None
    image_area: Box | None = None  # the frame without its data bar, if the user or the vendor metadata specifies it
    care: CareAreas = WHOLE_FRAME
    reference: np.ndarray | None = None  # a captured reference, which replaces the simulated one
    pixel_aspect_ratio: float = 1.0  # a pixel's height divided by its width, which is `pixel_size_nm`
    acquisition: Acquisition | None = None

    def __post_init__(self) -> None:
        check_layout(self.pixels.shape, self.pixels.dtype, self.bits)
        if self.image_area is not None:
            check_image_area(self.image_area, self.pixels.shape)
        if not 0 < self.pixel_aspect_ratio < math.inf:
            raise FrameError(f"pixel_aspect_ratio is {self.pixel_aspect_ratio}, but it must be finite and positive")

    @property
    def acquired_at(self) -> str | None:
        return self.acquisition.time if self.acquisition else None

    @property
    def pixel_height_nm(self) -> float | None:
        return None if self.pixel_size_nm is None else float(f"{self.pixel_size_nm * self.pixel_aspect_ratio:.7g}")


def compute_pixel_digest(pixels: np.ndarray) -> str:
    """Return 16 hexadecimal digits that identify `pixels`. Grey has the same digest in one channel as in three."""
    pixels = np.atleast_3d(pixels)
    if (pixels == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("<")).data)
    return digest.hexdigest()[:16]


def check_layout(shape: tuple[int, ...], dtype: np.dtype, bits: int | None = None) -> None:
    """Raise `FrameError` if `shape`, `dtype` or `bits` is invalid for a frame. Readers call this before decoding."""
    if dtype.kind != "u" or dtype.itemsize > 2:
        raise FrameError(f"pixels are {dtype}, but a frame must be uint8 or uint16")
    if len(shape) not in (2, 3) or min(shape) < 1:
        raise FrameError(f"shape is {list(shape)}, but a frame must be [h, w] or [h, w, channels]")
    if len(shape) == 3 and shape[2] > MAX_CHANNELS:
        raise FrameError(f"shape {list(shape)} has {shape[2]} channels; the limit is {MAX_CHANNELS}, on the last axis")
    if math.prod(shape) > MAX_PIXELS:
        raise FrameError(f"shape {list(shape)} is over the limit of {MAX_PIXELS:,} samples in a frame")
    if bits is not None and not 1 <= bits <= 8 * dtype.itemsize:
        raise FrameError(f"bits is {bits}, but {dtype} pixels have from 1 to {8 * dtype.itemsize}")


def check_image_area(image_area: Box, shape: tuple[int, ...]) -> None:
    """Raise `FrameError` unless `image_area` is a non-empty box inside a frame of `shape`."""
    if len(image_area) != 4 or not all(isinstance(value, int | np.integer) for value in image_area):
        raise FrameError(f"image_area is {list(image_area)}, but it must be 4 integers: x, y, width and height")
    x, y, width, height = image_area
    if not (0 <= x < x + width <= shape[1] and 0 <= y < y + height <= shape[0]):
        raise FrameError(
            f"image_area {list(image_area)} is not inside shape {list(shape)}; "
            f"give x, y, width and height within {shape[1]}×{shape[0]} px"
        )
