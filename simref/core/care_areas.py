"""Converts care areas to a mask of the pixels to inspect."""

import numpy as np

from simref.core.frame import Box, CareAreas

MAX_GRID_CELLS = 64  # per axis; bounds the cost of `split_mask_into_boxes`


def box_to_slices(box: Box, origin: tuple[int, int] = (0, 0)) -> tuple[slice, slice]:
    """Return the row and column slices of `box`, in an array whose first pixel is at `origin` (x, y)."""
    x, y = box[0] - origin[0], box[1] - origin[1]
    return slice(max(y, 0), max(y + box[3], 0)), slice(max(x, 0), max(x + box[2], 0))


def pad_box(box: Box, margin_px: int, shape: tuple[int, ...]) -> Box:
    """Return `box` with `margin_px` added on each side, clipped to an array of `shape`."""
    x, y = max(box[0] - margin_px, 0), max(box[1] - margin_px, 0)
    return x, y, min(box[0] + box[2] + margin_px, shape[1]) - x, min(box[1] + box[3] + margin_px, shape[0]) - y


def build_care_mask(area: Box, *care_areas: CareAreas) -> np.ndarray | None:
    """Return the intersection of `care_areas` as an (h, w) bool mask over `area`, or None if they have no boxes."""
    if not any(care.inspect or care.ignore for care in care_areas):
        return None
    care_mask = np.ones((area[3], area[2]), bool)
    for care in care_areas:
        included = np.full_like(care_mask, not care.inspect)
        for box in care.inspect:
            included[box_to_slices(box, area[:2])] = True
        for box in care.ignore:
            included[box_to_slices(box, area[:2])] = False
        care_mask &= included
    return care_mask


def downsample_mask(mask: np.ndarray, stride: int) -> np.ndarray:
    """Return a mask that is true for each `stride` × `stride` block of `mask` that contains a true pixel."""
    for axis in (0, 1):
        mask = np.logical_or.reduceat(mask, np.arange(0, mask.shape[axis], stride), axis)
    return mask


def compute_bounding_box(care_mask: np.ndarray, area: Box) -> Box:
    """Return the bounding box, in frame pixels, of the true pixels of `care_mask`, which covers `area`."""
    columns, rows = (np.flatnonzero(care_mask.any(axis)).tolist() for axis in (0, 1))
    return area[0] + columns[0], area[1] + rows[0], columns[-1] - columns[0] + 1, rows[-1] - rows[0] + 1


def split_mask_into_boxes(mask: np.ndarray, min_side_px: int, max_count: int) -> tuple[Box, ...]:
    """Return up to `max_count` disjoint boxes of true pixels of `mask`, each the largest that the earlier ones leave.

    A mask with more than MAX_GRID_CELLS edges along an axis is eroded to a coarser grid.
    """
    y_edges, x_edges = _find_grid_edges(mask), _find_grid_edges(mask.T)
    grid = np.logical_and.reduceat(np.logical_and.reduceat(mask, x_edges[:-1], 1), y_edges[:-1], 0)
    # The axes are a candidate's first row, last row and last column.
    heights = (y_edges[1:] - y_edges[:-1, None])[..., None]
    boxes: list[Box] = []
    while len(boxes) < max_count:
        is_free = np.logical_and.accumulate(grid | (heights <= 0), axis=1)
        widths = x_edges[1:] - np.maximum.accumulate(np.where(is_free, 0, x_edges[1:]), axis=2)
        areas = widths * heights * (np.minimum(widths, heights) >= min_side_px)
        top, bottom, right = np.unravel_index(areas.argmax(), areas.shape)
        if not areas[top, bottom, right]:
            break
        width = int(widths[top, bottom, right])
        x = int(x_edges[right + 1]) - width
        boxes.append((x, int(y_edges[top]), width, int(heights[top, bottom, 0])))
        grid[top : bottom + 1, np.searchsorted(x_edges, x) : right + 1] = False
    return tuple(boxes)


def _find_grid_edges(mask: np.ndarray) -> np.ndarray:
    """Return 0, the indices of the rows that differ from the previous row, and the row count."""
    edges = np.flatnonzero(np.r_[True, (mask[1:] != mask[:-1]).any(axis=1), True])
    return edges[np.linspace(0, len(edges) - 1, min(len(edges), MAX_GRID_CELLS + 1)).round().astype(int)]
