"""Distinguishes a flake, which is one extremely bright or dark region, from a wrong gain or offset."""

import math

import cv2
import numpy as np

from simref.core.care_areas import box_to_slices, split_mask_into_boxes
from simref.quality.statistics import CLIP_MARGIN, STATISTICS_BLOCK_PX, convert_to_grey

MAX_SAMPLES_PER_AXIS = 256
MIN_FLAKE_FRACTION, MAX_FLAKE_FRACTION = 0.2, 0.85  # of the frame
CLIPPED_FRACTION_MARGIN = 0.03
MIN_BULK_FRACTION = 0.5


def crop_beside_flake(
    pixels: np.ndarray, scale: float, level_range: tuple[float, float], max_clipped_fractions: tuple[float, float]
) -> np.ndarray | None:
    """Return the largest view of (h, w, c) `pixels` that excludes a flake, or None if they show no flake.

    A flake is a connected region below or above `level_range`. A wrong gain or offset also clips the pattern elsewhere,
    so outside a flake the black and white fractions must be within `max_clipped_fractions`.
    """
    stride = math.ceil(math.sqrt(pixels.shape[0] * pixels.shape[1]) / MAX_SAMPLES_PER_AXIS)
    min_side = math.ceil(STATISTICS_BLOCK_PX / stride)
    grey = convert_to_grey(pixels[::stride, ::stride], scale)
    extreme_masks = grey <= max(level_range[0], CLIP_MARGIN), grey >= min(level_range[1], 1 - CLIP_MARGIN)
    clip_masks = grey <= CLIP_MARGIN, grey >= 1 - CLIP_MARGIN
    for is_extreme, is_clipped, max_fraction in zip(extreme_masks, clip_masks, max_clipped_fractions, strict=True):
        count, labels, stats, _ = cv2.connectedComponentsWithStats(cv2.medianBlur(is_extreme.view(np.uint8), 3))
        if count < 2:
            continue
        is_outside = labels != 1 + stats[1:, cv2.CC_STAT_AREA].argmax()
        if (
            MIN_FLAKE_FRACTION <= 1 - is_outside.mean() <= MAX_FLAKE_FRACTION
            and is_clipped[is_outside].mean() <= max_fraction + CLIPPED_FRACTION_MARGIN
            and _compute_bulk_fraction(is_outside, min_side) >= MIN_BULK_FRACTION
            and (boxes := split_mask_into_boxes(is_outside, min_side, 1))
        ):
            x, y, width, height = (stride * value for value in boxes[0])
            return pixels[box_to_slices((x, y, width - stride + 1, height - stride + 1))]
    return None


def _compute_bulk_fraction(mask: np.ndarray, side: int) -> float:
    """Return the fraction of `mask` that squares of `side` cover. It is low for the gaps in a clipped mesh."""
    opened = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, np.ones((side, side), np.uint8))
    return int(np.count_nonzero(opened)) / int(np.count_nonzero(mask))
