"""Finds the image area of a frame: the part without the instrument's data bar or caption.

Excluded rows are never inspected, so a dark or uniform band is not sufficient evidence. A data bar is a band or an
inset box of one background level that contains a line of text, below an image that has intermediate grey levels.
"""

from collections.abc import Sequence

import numpy as np

from simref.core.errors import FrameError
from simref.core.frame import Box, FileImageArea, Frame, RecipeImageArea, check_image_area
from simref.core.grouping import map_in_groups
from simref.io.caption import find_caption_top, screen_for_captions
from simref.io.text_detection import MIN_GLYPH_COUNT, Components, count_strokes, find_text, is_solid

MIN_FRAME_PX = 128
MAX_BAR_FRACTION = 0.25  # of the frame's height
MAX_GAP_FRACTION = 0.025  # Zeiss leaves a strip of image under its bar
BACKGROUND_TOLERANCE = 1 / 12  # of the text contrast; allows for JPEG ringing around text
FAINT_TEXT_FRACTION = 0.25  # of the text contrast
MIN_BACKGROUND_FRACTION = 0.35  # of a row that crosses text and a scale bar
MIN_UNIFORM_FRACTION = 0.9  # of a row that counts as all background, or as a horizontal border line
MIN_INSET_FRACTION = 1 / 8  # of the frame's width
SAMPLE_COLUMN_COUNT = 64
MAX_ROW_SAMPLE_COUNT = 1024  # wider rows are subsampled in the search for strokes


def find_image_area(frame: Frame, recipe_area: RecipeImageArea | None = None) -> Box:
    """Return the box of `frame` without its data bar or caption.

    The order of precedence is an explicit `frame.image_area`, `recipe_area`, the file's metadata, and then detection in
    the pixels. Raises FrameError if `recipe_area` applies but is for frames of another shape.
    """
    return find_declared_area(frame, recipe_area) or detect_image_areas([frame.pixels])[0]


def find_declared_area(frame: Frame, recipe_area: RecipeImageArea | None) -> Box | None:
    """Like `find_image_area`, but return None where that would examine the pixels."""
    if recipe_area is not None and (frame.image_area is None or isinstance(frame.image_area, FileImageArea)):
        return _apply_recipe_area(recipe_area, frame.pixels.shape[:2])
    if frame.image_area is None:
        return None
    x, y, width, height = frame.image_area
    return (x, y, width, height)


def detect_image_areas(images: Sequence[np.ndarray]) -> list[Box]:
    """Return the box of each (h, w) or (h, w, c) image above any data bar or caption."""
    planes = [image if image.ndim == 2 else image[..., image.shape[2] // 2] for image in images]
    tops = map_in_groups(
        lambda _, group: _find_print_tops(group), [(plane.shape, plane.dtype) for plane in planes], planes
    )
    return [(0, 0, plane.shape[1], top or len(plane)) for plane, top in zip(planes, tops, strict=True)]


def _apply_recipe_area(recipe_area: RecipeImageArea, shape: tuple[int, ...]) -> Box:
    if shape in recipe_area.frame_shapes:
        check_image_area(recipe_area.box, shape)
        return recipe_area.box
    height, width = shape
    if (width, height) == recipe_area.box[2:]:  # already cropped
        return (0, 0, width, height)
    sizes = " or ".join(f"{columns}×{rows}" for rows, columns in recipe_area.frame_shapes[:3])
    raise FrameError(
        f"the frame is {width}×{height} px, but the recipe's image_area {list(recipe_area.box)} is for frames of "
        f"{sizes} px; specify this frame's area with --image-area, or with image_area in its header"
    )


def _find_print_tops(planes: list[np.ndarray]) -> list[int | None]:
    """Return the first row of the data bar or caption of each of `planes`, which have one shape and dtype."""
    tops: list[int | None] = [None] * len(planes)
    height, width = planes[0].shape
    if min(height, width) < MIN_FRAME_PX:
        return tops
    window = np.s_[-(height // 6) :: max(2, min(height // 128, 8)), :: max(1, width // MAX_ROW_SAMPLE_COUNT)]
    rows = np.array([plane[window] for plane in planes])
    min_levels, max_levels = rows.min(axis=(1, 2)), rows.max(axis=(1, 2))
    # These tests of `rows` reject nearly every frame without print, at little cost.
    has_contrast = min_levels < max_levels
    for index in np.flatnonzero(has_contrast & _screen_for_bars(rows)):
        grey, levels = planes[index], (min_levels.item(index), max_levels.item(index))
        tops[index] = _find_bar_top(grey, rows[index], *levels) or _find_inset_top(grey, rows[index], *levels)
    for text_levels, opposite_levels, is_bright in (max_levels, min_levels, True), (min_levels, max_levels, False):
        for index in np.flatnonzero(has_contrast & screen_for_captions(rows, text_levels, opposite_levels, is_bright)):
            tops[index] = tops[index] or _find_caption_row(planes[index], text_levels.item(index), is_bright)
    return tops


def _find_caption_row(grey: np.ndarray, text_level: int, is_bright: bool) -> int | None:
    search_top = len(grey) - int(MAX_BAR_FRACTION * len(grey))
    image_sample = _sample_image(grey, search_top)
    if not _has_intermediate_levels(image_sample):
        return None
    top = find_caption_top(grey[search_top:], image_sample, text_level, is_bright)
    return None if top is None else search_top + top


def _sample_columns(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return about SAMPLE_COLUMN_COUNT columns of `rows`, and whether each equals the next."""
    sample = np.ascontiguousarray(rows[..., :: rows.shape[-1] // SAMPLE_COLUMN_COUNT])
    return sample, sample[..., 1:] == sample[..., :-1]


def _screen_for_bars(rows: np.ndarray) -> np.ndarray:
    """Return whether each frame of (frames, rows, columns) has a run of one level that is long enough for a bar."""
    flat_run = b"\1" * int(MIN_INSET_FRACTION * SAMPLE_COLUMN_COUNT)
    return np.array([flat_run in is_flat.tobytes() for is_flat in _sample_columns(rows)[1]])


def _find_flat_level(rows: np.ndarray) -> int:
    """Return the level of the flattest of `rows`."""
    sample, is_flat = _sample_columns(rows)
    row_index = is_flat.sum(axis=1).argmax()
    return int(sample[row_index, _find_longest_run(is_flat[row_index])[0]])


def _find_bar_top(grey: np.ndarray, rows: np.ndarray, min_level: int, max_level: int) -> int | None:
    """Return the first row of a full-width bar at the bottom edge. `rows` is a sample of the bottom rows."""
    height, width = grey.shape
    bottom_sample = grey[-(height // 20) :: max(1, height // 160), :: width // SAMPLE_COLUMN_COUNT]
    levels = bottom_sample.astype(np.int32).ravel()  # numpy sorts uint8 ten times more slowly
    levels.sort()
    lower_tertile, background_level, upper_tertile = (levels.item(sixths * levels.size // 6) for sixths in (2, 3, 4))
    contrast = max(max_level - background_level, background_level - min_level)
    if min(background_level - lower_tertile, upper_tertile - background_level) > contrast * BACKGROUND_TOLERANCE / 4:
        return None
    if not _has_strokes(rows, background_level, contrast):
        return None
    return _locate_bar(grey, slice(None), background_level, contrast, is_inset=False)


def _find_inset_top(grey: np.ndarray, rows: np.ndarray, min_level: int, max_level: int) -> int | None:
    """Return the first row of a box that is drawn over the image. Its columns are those of its margin in `rows`."""
    background_level = _find_flat_level(rows)
    contrast = max(max_level - background_level, background_level - min_level)
    tolerance = int(contrast * BACKGROUND_TOLERANCE / 2)
    is_background = (rows >= background_level - tolerance) & (rows <= background_level + tolerance)
    candidate_rows = np.argsort(count_strokes(is_background) - is_background.sum(axis=1))[:4]
    runs = [_find_longest_run(is_background[index]) for index in candidate_rows if is_background[index].any()]
    begin, end = max(runs, key=lambda run: run[1] - run[0], default=(0, 1))
    box_rows = rows[is_background[:, begin:end].mean(axis=1) >= MIN_BACKGROUND_FRACTION, begin:end]
    if not len(box_rows) or not _has_strokes(box_rows, background_level, contrast):
        return None
    if not _has_intermediate_levels(_sample_image(grey, len(grey) - int(MAX_BAR_FRACTION * len(grey)))):
        return None
    stride = max(1, grey.shape[1] // MAX_ROW_SAMPLE_COUNT)
    return _locate_bar(grey, slice(begin * stride, end * stride), background_level, contrast, is_inset=True)


def _has_strokes(rows: np.ndarray, background_level: int, contrast: int) -> bool:
    text_mask = (rows > background_level + contrast // 2) | (rows < background_level - contrast // 2)
    return bool(count_strokes(text_mask).max() >= MIN_GLYPH_COUNT)


def _locate_bar(
    grey: np.ndarray, columns: slice, background_level: int, contrast: int, *, is_inset: bool
) -> int | None:
    """Return the first row of a bar that spans `columns`. Unless `is_inset`, it must reach the bottom edge."""
    height = len(grey)
    search_top = height - int(MAX_BAR_FRACTION * height)
    band = grey[search_top:, columns]
    distance = np.abs(band.astype(np.int32) - background_level)
    text_mask = distance > contrast // 2
    background_fraction = (distance <= contrast * BACKGROUND_TOLERANCE).mean(axis=1)
    max_line_width = max(3, height // 200)
    is_border_row = _remove_long_runs((distance > 0.8 * contrast).mean(axis=1) >= MIN_UNIFORM_FRACTION, max_line_width)
    is_flat_row = (band[:, 1:] == band[:, :-1]).mean(axis=1) >= MIN_UNIFORM_FRACTION

    is_bar_row = (background_fraction >= MIN_BACKGROUND_FRACTION) | is_border_row
    # The rules of a table, and a long scale bar, may have any level.
    is_bar_row |= is_flat_row & _remove_long_runs(~is_bar_row, 3 * max_line_width)
    runs = _list_runs(is_bar_row)
    if not len(runs) or (not is_inset and len(band) - runs[-1, 1] > MAX_GAP_FRACTION * height):
        return None
    # The image around an inset may be near its background level, but has noise.
    exact_counts = [np.count_nonzero(distance[begin:end] == 0) for begin, end in runs] if is_inset else None
    begin, end = runs[-1 if exact_counts is None else np.argmax(exact_counts)].tolist()
    text = find_text(Components(text_mask[begin:end]))
    if text is None or not text.is_legible:
        # The anti-aliased hairlines of a serif font are faint, and its glyphs fall apart without them.
        faint_text = find_text(Components(distance[begin:end] > contrast * FAINT_TEXT_FRACTION))
        text = faint_text if faint_text and faint_text.is_legible else text
    if text is None:
        return None

    # A background at a clipped level may be image, so the bar then extends only a few glyph heights above its text.
    text_top = begin + text.top
    is_drawn = 0 < background_level < 255 and begin > 0 and is_flat_row[begin:text_top].mean() > 0.5
    margin_top = begin if is_drawn else max(begin, text_top - (4 if is_inset else 2) * text.glyph_height)
    is_edge_row = (background_fraction >= MIN_UNIFORM_FRACTION) | is_border_row | is_flat_row
    edge_rows = margin_top + np.flatnonzero(is_edge_row[margin_top:text_top])
    if not len(edge_rows):
        return None
    top = int(edge_rows[0])
    # If the image is indistinguishable from the bar's background, exclude only from the first row with text.
    if top == 0 or background_fraction[top - 1] >= MIN_UNIFORM_FRACTION:
        top += int(text_mask[top:].any(axis=1).argmax())

    has_solid_text = is_solid(distance[top:end][text_mask[top:end]], contrast)
    if not (text.is_legible or (has_solid_text and (is_drawn or is_border_row[top] & is_flat_row[top]))):
        return None
    image_sample = _sample_image(grey, search_top + top)
    if is_border_row[top] and np.ptp(image_sample) <= contrast / 4:  # a blank image
        return search_top + top
    if not _has_intermediate_levels(image_sample):
        return None
    # If the image has the bar's background level, the glyphs may be layout. Text has one level, but layout has noise.
    matches_background = (
        np.abs(image_sample - background_level) <= contrast * BACKGROUND_TOLERANCE
    ).mean() >= MIN_BACKGROUND_FRACTION / 2
    return search_top + top if has_solid_text or is_border_row[top] or not matches_background else None


def _sample_image(grey: np.ndarray, row_count: int) -> np.ndarray:
    height, width = grey.shape
    return grey[: row_count : max(1, height // 64), :: width // SAMPLE_COLUMN_COUNT].astype(np.int32)


def _list_runs(mask: np.ndarray) -> np.ndarray:
    """Return the begin and end index of each run of True in the 1-D `mask`, as (runs, 2)."""
    padded = np.concatenate(([False], mask, [False]))
    return np.flatnonzero(padded[1:] != padded[:-1]).reshape(-1, 2)


def _find_longest_run(mask: np.ndarray) -> tuple[int, int]:
    runs = _list_runs(mask)
    begin, end = runs[np.argmax(runs[:, 1] - runs[:, 0])].tolist()
    return begin, end


def _remove_long_runs(row_mask: np.ndarray, max_length: int) -> np.ndarray:
    """Return `row_mask` without runs longer than `max_length`, which are image rather than border lines."""
    filtered_mask = row_mask.copy()
    for begin, end in _list_runs(row_mask):
        filtered_mask[begin:end] = end - begin <= max_length
    return filtered_mask


def _has_intermediate_levels(sample: np.ndarray) -> bool:
    """Return False for a binarised scan, in which text on the specimen is indistinguishable from a data bar."""
    low, high = int(sample.min()), int(sample.max())
    margin = (high - low) // 16
    return bool(((sample > low + margin) & (sample < high - margin)).mean() >= 0.1)
