"""Detects a frozen scan: a band of identical rows or columns, which detector noise otherwise rules out.

JPEG compression preserves the equality, except in the 8 px blocks at each end of the band.
"""

from collections.abc import Sequence

import numpy as np

MIN_FROZEN_LINES = 16
PROBE_COUNT = 12  # pixels of a line that are compared before the whole line is
PROBE_STRIDE_PX = MIN_FROZEN_LINES // 2  # so that every band contains two probed lines
MAX_VERIFIED_BANDS = 8
MIN_CHANGE_FRACTION = 0.15  # of a line's adjacent pixel pairs; lower in clipped regions and under pixel repetition
MIN_ALTERNATION_FRACTION = 0.05  # white noise gives 0.42, and a noise-free pattern with a pitch above 4 px gives 0


def find_frozen_bands(regions: Sequence[np.ndarray], require_noise: bool) -> list[tuple[int, str] | None]:
    """Return the line count and "rows" or "columns" for a band of identical lines in each region, or None.

    `regions` are (h, w, c), of one shape. With `require_noise`, the repeated line must contain pixel noise, so that a
    noise-free pattern is not reported.
    """
    bands: list[tuple[int, str] | None] = [None] * len(regions)
    planes = [pixels[..., 0] for pixels in regions]
    for axis_name, oriented_planes in ("rows", planes), ("columns", [plane.T for plane in planes]):
        column_step = max(1, oriented_planes[0].shape[1] // PROBE_COUNT)
        window = np.s_[::PROBE_STRIDE_PX, column_step // 2 :: column_step]
        probes = np.array([plane[window] for plane in oriented_planes])
        # Comparing rows as byte strings takes half the time of a NumPy reduction, and this runs on every frame.
        keys = probes.view(f"S{probes.shape[2] * probes.itemsize}")[..., 0]
        is_repeated = keys[:, 1:] == keys[:, :-1]
        for index in np.flatnonzero(is_repeated.any(axis=1)):
            if rows := _find_repeated_rows(oriented_planes[index], probes[index], is_repeated[index], require_noise):
                bands[index] = bands[index] or (len(rows), axis_name)
    return bands


def _find_repeated_rows(
    plane: np.ndarray, probes: np.ndarray, is_repeated: np.ndarray, require_noise: bool
) -> range | None:
    is_repeated &= np.count_nonzero(np.diff(probes[1:]), axis=1) > 1
    runs = np.flatnonzero(np.diff(is_repeated, prepend=False, append=False)).reshape(-1, 2) * PROBE_STRIDE_PX
    for first, last in sorted(runs.tolist(), key=lambda run: run[0] - run[1])[:MAX_VERIFIED_BANDS]:
        middle = (first + last) // 2
        if not _has_variation(plane[middle], require_noise):
            continue
        start = max(first - PROBE_STRIDE_PX, 0)
        differing = start + np.flatnonzero((plane[start : last + PROBE_STRIDE_PX] != plane[middle]).any(axis=1))
        rows = range(
            differing[differing < middle].max(initial=start - 1) + 1,
            differing[differing > middle].min(initial=min(last + PROBE_STRIDE_PX, len(plane))),
        )
        if len(rows) >= MIN_FROZEN_LINES:
            return rows
    return None


def _has_variation(line: np.ndarray, require_noise: bool) -> bool:
    slopes = np.sign(np.diff(line.astype(np.float32)))
    if np.count_nonzero(slopes) < MIN_CHANGE_FRACTION * len(line):
        return False
    is_extremum = slopes[1:] * slopes[:-1] < 0
    alternation_count = np.count_nonzero(is_extremum[1:] & is_extremum[:-1])
    return not require_noise or bool(alternation_count >= MIN_ALTERNATION_FRACTION * len(line))
