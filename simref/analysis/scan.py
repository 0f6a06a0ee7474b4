"""The scan statistic that repeaters and clusters share: grid cells with more defects than their area explains.

Under the null hypothesis, defects are uniform over the inspected area. Each cell gets a fraction of the significance
level that equals its fraction of that area, so the level holds for a whole grid, however sparsely a wafer is imaged.
"""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

GRID_SHIFTS = tuple(product((0.0, 0.5), repeat=2))  # in cells; points half a cell apart share a cell in one grid

_log_gamma = np.vectorize(math.lgamma, otypes=[float])


def assign_cells(points: np.ndarray, cell_size: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each grid, yield the lower left corners of its occupied cells (C, 2), and each point's cell index (N,)."""
    for shift in GRID_SHIFTS:
        cells = np.floor(points / cell_size + shift)
        # A complex key sorts both axes at once, and cannot overflow.
        keys, cell_indices = np.unique(cells[:, 0] + 1j * cells[:, 1], return_inverse=True)
        yield (np.column_stack([keys.real, keys.imag]) - shift) * cell_size, cell_indices


def compute_log_p_values(counts: np.ndarray, total_count: int | np.ndarray, area_fractions: np.ndarray) -> np.ndarray:
    """Return the log of each cell's binomial tail probability, multiplied by the number of such cells in a grid."""
    fractions = np.clip(area_fractions, 1e-300, 1 - 1e-12)
    log_choices = _log_gamma(total_count + 1) - _log_gamma(counts + 1) - _log_gamma(total_count - counts + 1)
    log_mass = log_choices + counts * np.log(fractions) + (total_count - counts) * np.log1p(-fractions)
    # Successive terms of the tail shrink by at least this ratio, so a geometric series is an upper bound.
    ratios = (total_count - counts) / (counts + 1) * fractions / (1 - fractions)
    log_tails = log_mass - np.log1p(-np.minimum(ratios, 1 - 1e-12))
    return np.where(counts > total_count * fractions, log_tails, 0.0) - np.log(fractions)
