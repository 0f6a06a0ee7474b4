"""Finds repeaters: defects at one position in several dies."""

import math

import numpy as np

from simref.analysis.scan import GRID_SHIFTS, assign_cells, compute_log_p_values
from simref.analysis.sites import SiteArrays

MIN_DIE_COUNT = 3
SIGNIFICANCE_LEVEL = 0.01  # the highest probability that a wafer with random defects has a repeater
# The cell sizes, in tolerances. With an accurate stage, the small cells find a repeater in fewer dies.
CELL_SIZES = (2, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16)
RADIUS_IN_MEDIAN_OFFSETS = 3.5  # contains 99.9% of normally distributed stage errors
# Random defects may be this many times as dense in one part of a frame, such as its centre or its dense pattern.
MAX_DENSITY_VARIATION = 2.0
MAX_OVERLAP_PAIRS = 2**20  # bounds the memory use


def find_repeaters(arrays: SiteArrays, tolerance_um: float) -> list[np.ndarray]:
    """Return the defect indices of each repeater. They are within `tolerance_um` of its position on each axis."""
    points = arrays.defects_um
    if len(points) < MIN_DIE_COUNT:
        return []
    die_indices = np.unique(arrays.dies[arrays.site_indices], axis=0, return_inverse=True)[1]
    x_order = np.argsort(points[:, 0])
    sorted_x = points[x_order, 0]
    is_claimed = np.zeros(len(points), bool)
    repeaters = []
    for _, cell_size, members in sorted(_scan_cells(arrays, die_indices, tolerance_um), key=lambda cell: cell[0]):
        if is_claimed[members].any():
            continue
        # The cell may cut through the repeater, so its members are selected again around their median.
        for _ in range(3):
            centre = np.median(points[members], axis=0)
            median_offset = np.median(np.abs(points[members] - centre).max(axis=1))
            radius = min(max(RADIUS_IN_MEDIAN_OFFSETS * median_offset, cell_size / 2), tolerance_um)
            nearby = x_order[slice(*np.searchsorted(sorted_x, centre[0] + np.array([-2, 2]) * radius))]
            members = nearby[(np.abs(points[nearby] - centre).max(axis=1) <= radius) & ~is_claimed[nearby]]
            if len(np.unique(die_indices[members])) < MIN_DIE_COUNT:
                break
        else:
            is_claimed[members] = True
            repeaters.append(np.sort(members))
    return repeaters


def _scan_cells(
    arrays: SiteArrays, die_indices: np.ndarray, tolerance_um: float
) -> list[tuple[float, float, np.ndarray]]:
    """Return the log p-value, the size and the defect indices of each significant cell of the stacked dies."""
    boxes, box_counts = np.unique(arrays.boxes_um, axis=0, return_counts=True)
    total_area, defect_count = arrays.compute_areas().sum(), len(die_indices)
    log_level = math.log(SIGNIFICANCE_LEVEL / (len(CELL_SIZES) * len(GRID_SHIFTS)))
    significant_cells = []
    for cell_size in np.multiply(CELL_SIZES, tolerance_um):
        for corners, cell_indices in assign_cells(arrays.defects_um, cell_size):
            # A die counts once, so that the fragments of one defect are no repeater.
            die_counts = np.bincount(np.unique(cell_indices * defect_count + die_indices) // defect_count)
            candidates = np.flatnonzero(die_counts >= MIN_DIE_COUNT)
            areas = _compute_inspected_areas(corners[candidates], cell_size, boxes, box_counts)
            log_p_values = compute_log_p_values(die_counts[candidates], defect_count, areas / total_area)
            is_significant = (log_p_values < log_level) & (areas > 0)
            if is_significant.any():
                order, bounds = np.argsort(cell_indices), np.cumsum([0, *np.bincount(cell_indices)])
                significant_cells += [
                    (log_p_value, cell_size, order[bounds[cell] : bounds[cell + 1]])
                    for cell, log_p_value in zip(candidates[is_significant], log_p_values[is_significant], strict=True)
                ]
    return significant_cells


def _compute_inspected_areas(
    corners: np.ndarray, cell_size: float, boxes: np.ndarray, box_counts: np.ndarray
) -> np.ndarray:
    """Return each cell's inspected area over all dies, times MAX_DENSITY_VARIATION. `boxes` are sorted by x."""
    starts = np.searchsorted(boxes[:, 0], corners[:, 0] - (boxes[:, 2] - boxes[:, 0]).max())
    pair_counts = np.searchsorted(boxes[:, 0], corners[:, 0] + cell_size) - starts
    areas = np.zeros(len(corners))
    chunk_length = max(MAX_OVERLAP_PAIRS // int(pair_counts.max(initial=1) or 1), 1)
    for first in range(0, len(corners), chunk_length):
        counts = pair_counts[first : first + chunk_length]
        cells = first + np.repeat(np.arange(len(counts)), counts)
        box_indices = starts[cells] + np.arange(len(cells)) - np.repeat(np.cumsum(counts) - counts, counts)
        lower = np.maximum(corners[cells], boxes[box_indices, :2])
        upper = np.minimum(corners[cells] + cell_size, boxes[box_indices, 2:])
        box_areas = (boxes[box_indices, 2:] - boxes[box_indices, :2]).prod(axis=1)
        overlaps = np.minimum(MAX_DENSITY_VARIATION * (upper - lower).clip(0).prod(axis=1), box_areas)
        areas += np.bincount(cells, overlaps * box_counts[box_indices], len(corners))
    return areas
