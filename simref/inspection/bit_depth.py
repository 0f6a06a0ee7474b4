"""Converts a frame's pixels to the channel count and intensity scale that a recipe was calibrated on."""

import math

import numpy as np

from simref.core.errors import FrameError
from simref.recipe.manifest import IntensityLevels

BIT_DEPTHS = (8, 10, 12, 14, 16)


def convert_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Convert (h, w[, c]) to (h, w, channels) if that is lossless; otherwise keep c.

    A grey frame may be stored as one channel or as three identical ones.
    """
    pixels = np.atleast_3d(pixels)
    if (pixels.shape[2], channels) == (1, 3):
        return pixels.repeat(3, 2)
    if (pixels.shape[2], channels) == (3, 1) and (pixels == pixels[..., :1]).all():
        return pixels[..., :1]
    return pixels


def match_channels(pixels: np.ndarray, channels: int, recipe_name: str) -> np.ndarray:
    pixels = convert_channels(pixels, channels)
    if (actual_channels := pixels.shape[2]) != channels:
        raise FrameError(
            f'frame is {describe_channels(actual_channels)}, but recipe "{recipe_name}" was calibrated on '
            f"{describe_channels(channels)} frames"
        )
    return pixels


def describe_channels(channels: int) -> str:
    return "grey" if channels == 1 else f"{channels}-channel"


def infer_full_scale(pixels: np.ndarray, bits: int | None, levels: IntensityLevels) -> int:
    """Return the full-scale pixel value, inferring the bit depth of 16-bit `pixels` if `bits` is None.

    Files rarely record how many of their 16 bits are significant. Adjacent candidate depths differ by a factor of 4,
    far more than brightness drifts, so the recipe's mean intensity identifies the depth. The maximum pixel value would
    not, because a single particle changes it.
    """
    if bits is not None or pixels.itemsize == 1:
        return 2 ** (bits or 8) - 1
    stride = max(1, math.isqrt(pixels.size // 4096)) | 1
    sample = pixels[::stride, ::stride].astype(np.float32)
    # A large region at a depth's maximum identifies that depth, whereas the mean that it raises would not.
    peak = int(sample.max())
    if peak in (2**depth - 1 for depth in BIT_DEPTHS) and (sample == peak).mean() > 0.2:
        return peak

    def compute_mismatch(depth: int) -> float:
        if (sample >= 2**depth).mean() > 0.5:
            return math.inf
        brightness = np.minimum(sample / 2**depth, 1).mean()
        return abs(math.log((brightness + 1e-6) / (levels.mean + 1e-6))) - (0.7 if depth == levels.bits else 0)

    return 2 ** min(BIT_DEPTHS, key=compute_mismatch) - 1
