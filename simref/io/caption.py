"""Finds a caption that is drawn directly on the image, with no background of its own."""

import numpy as np

from simref.io.text_detection import MIN_GLYPH_COUNT, Components, count_strokes, count_true, find_text, is_solid

MAX_SCALE_DISTANCE = 3  # from the top of the text to the top of its scale, in glyph heights
MIN_TICK_COUNT = 3
MIN_TICK_FILL_FRACTION = 0.8  # of its bounding box
MIN_LABEL_GLYPH_COUNT = 3  # as in "5um"
ANTIALIASING_PX = 2  # the anti-aliased edge of a glyph, which is below the threshold


def screen_for_captions(
    rows: np.ndarray, text_levels: np.ndarray, opposite_levels: np.ndarray, is_bright: bool
) -> np.ndarray:
    """Return whether one row of each frame has far more sharp strokes than the others.

    `rows` is (frames, rows, columns), and the levels are each frame's extremes.
    """
    level_ranges = (text_levels - opposite_levels if is_bright else opposite_levels - text_levels)[:, None, None]
    text_levels = text_levels[:, None, None]
    # Thin anti-aliased strokes only approach their colour, which is nearly always white or black.
    tolerances = level_ranges // 8 * _is_clipped(text_levels)
    text_masks = rows >= text_levels - tolerances if is_bright else rows <= text_levels + tolerances
    has_caption = count_true(text_masks.reshape(len(rows), -1)) >= 2 * MIN_GLYPH_COUNT
    if has_caption.any():
        rows, text_levels, margins = rows[has_caption], text_levels[has_caption], level_ranges[has_caption] // 4
        background_masks = rows < text_levels - margins if is_bright else rows > text_levels + margins
        stroke_counts = np.sort(count_strokes(text_masks[has_caption, :, 2:] & background_masks[..., :-2]))
        has_caption[has_caption] = stroke_counts[:, -1] >= 3 * stroke_counts[:, rows.shape[1] // 3] + MIN_GLYPH_COUNT
    return has_caption


def find_caption_top(band: np.ndarray, image_sample: np.ndarray, text_level: int, is_bright: bool) -> int | None:
    """Return the first row of `band` that has legible text at `text_level`, or that text's scale. None if it has none.

    `text_level` is the brightest level if `is_bright`, or else the darkest. `image_sample` is from above `band`.
    """
    sign = 1 if is_bright else -1
    median_depth, min_depth = np.percentile(sign * (text_level - image_sample), (50, 1))
    if median_depth <= 0:
        return None
    # The threshold is midway between the text and the image's extreme, which may be only one level away.
    threshold = int(max(min_depth, 0) / 2)
    mask = band >= text_level - threshold if is_bright else band <= text_level + threshold
    components = Components(mask)
    text = find_text(components, allow_illegible=False)
    if text is None:
        return None

    def are_solid(labels: np.ndarray) -> bool:
        levels = [band[components.get_window(label)][components.get_shape(label)] for label in labels]
        return is_solid(sign * np.concatenate(levels).astype(np.int32), median_depth)

    if not (_is_clipped(text_level) or are_solid(text.glyphs)):  # lettering on the wafer has noise
        return None
    # Brackets and slashes rise above the line's other glyphs, and are not on its baseline.
    y, height = components.y[1:], components.height[1:]
    is_in_line = (y + height >= text.top + text.glyph_height) & (height <= 1.6 * text.glyph_height)
    tops = [int(y[is_in_line].min(initial=text.top))]
    scale_parts = _find_scale_parts(components, text.top, text.glyph_height)
    tops += [int(components.y[part].min()) for part in scale_parts if are_solid(part)]
    return min(tops) - ANTIALIASING_PX


def _is_clipped(level: np.ndarray | int) -> np.ndarray | bool:
    return (level == 0) | (level == 255) | (level == 65535)


def _find_scale_parts(components: Components, text_top: int, glyph_height: int) -> list[np.ndarray]:
    """Return the labels of each scale bar, row of ticks and short label that begins just above `text_top`."""
    y, width, height = components.y, components.width, components.height
    is_near = (y < text_top) & (y >= text_top - MAX_SCALE_DISTANCE * glyph_height) & (height <= 2 * glyph_height)
    is_near[0] = False
    parts = [
        np.array([label])
        for label in np.flatnonzero(is_near & (width >= 2 * glyph_height))
        if components.get_shape(int(label)).all(axis=1).any()
    ]
    is_tick = is_near & (height >= max(3, glyph_height / 4)) & (height > width)
    is_tick &= components.area >= MIN_TICK_FILL_FRACTION * width * height
    for top in np.unique(y[is_tick]):
        ticks = np.flatnonzero(is_tick & (y == top))
        if len(ticks) >= MIN_TICK_COUNT:
            parts.append(ticks)
    return parts + [
        line
        for line in components.find_lines(MIN_LABEL_GLYPH_COUNT)
        if is_near[line].any() and components.is_legible(line, min_distinct_count=2)
    ]
