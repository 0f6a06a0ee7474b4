"""Recognises a TIFF page that is a display copy of another page, with a scale or measurements drawn on it."""

import math

import numpy as np

from simref.io.text_detection import Components, is_solid

SAMPLE_COUNT = 16_384
MIN_LEVEL_COUNT = 16  # in the copy; with fewer, two separate acquisitions can agree too
MIN_CONSISTENT_FRACTION = 0.6
MIN_LABEL_GLYPH_COUNT = 3


def is_annotated_copy(candidate: np.ndarray, raw: np.ndarray) -> bool:
    """Return whether `candidate` is `raw` under a tone curve, apart from annotations. Both are (h, w, channels).

    A copy reproduces the noise of `raw`, which a second acquisition of the same site does not. If the two have the
    same format and size, their difference must contain text, because it may otherwise be a defect.
    """
    height, width, channel_count = raw.shape
    if candidate.itemsize > 1 or channel_count > 1 or candidate.shape[1] != width or len(candidate) < height:
        return False
    display = candidate[:height, :, candidate.shape[2] // 2]
    if not _is_function_of(display, raw[..., 0]):
        return False
    if (candidate.shape, candidate.dtype) != (raw.shape, raw.dtype):
        return True
    is_changed = display != raw[..., 0]
    return any(_has_label(is_changed & (contrast > 127), contrast) for contrast in (display, 255 - display))


def _is_function_of(display: np.ndarray, raw: np.ndarray) -> bool:
    stride = max(1, math.isqrt(raw.size // SAMPLE_COUNT))
    display_levels, raw_levels = display[::stride, ::stride].ravel(), raw[::stride, ::stride].ravel()
    is_unclipped = (raw_levels > raw_levels.min()) & (raw_levels < raw_levels.max())
    # In order of raw level, a tone curve's output repeats until its next step.
    levels = display_levels[is_unclipped][np.argsort(raw_levels[is_unclipped], kind="stable")]
    if len(np.unique(levels)) < MIN_LEVEL_COUNT:
        return False
    is_counted = levels[1:] != np.bincount(levels).argmax()  # a flat background repeats in any image
    return bool((levels[1:] == levels[:-1])[is_counted].mean() >= MIN_CONSISTENT_FRACTION)


def _has_label(text_mask: np.ndarray, contrast: np.ndarray) -> bool:
    """Return whether `text_mask` has text that is drawn in `contrast`, and not image that another page's text hides."""
    components = Components(text_mask)
    return any(
        components.is_legible(line, min_distinct_count=3) and is_solid(contrast[np.isin(components.labels, line)], 255)
        for line in components.find_lines(MIN_LABEL_GLYPH_COUNT)
    )
