"""Connected components of a half-resolution mask, measured and drawn at the frame's full resolution."""

import cv2
import numpy as np

from simref.core.frame import Box


class ConnectedComponents:
    """Run-length encodes only the non-empty rows, so that the cost scales with the defects and not with the frame.

    `cv2.connectedComponentsWithStats` visits every pixel, and takes 20 times as long as labelling alone.
    """

    def __init__(self, coarse_mask: np.ndarray, shape: tuple[int, int], care_mask: np.ndarray | None) -> None:
        """Each element of the bool `coarse_mask` covers 2×2 pixels of `shape`; `care_mask` may exclude up to three."""
        occupied = coarse_mask.max(axis=1)
        # Keep one empty row after each band of occupied rows, so that separate bands are not connected.
        self._coarse_rows = np.flatnonzero(occupied | np.r_[False, occupied[:-1]])
        self._foreground = coarse_mask[self._coarse_rows]
        label_count, self._labels = cv2.connectedComponents(self._foreground.view(np.uint8))
        self._component_count = label_count - 1
        rows = (2 * self._coarse_rows[:, None] + (0, 1)).ravel()
        self._rows, self._width = rows[rows < shape[0]], shape[1]
        self._care_mask = None if care_mask is None else care_mask[self._rows]

    def compute_peaks(self, values: np.ndarray) -> np.ndarray:
        """Return each component's maximum of `values`, a non-negative map with the shape of `coarse_mask`."""
        peaks = np.zeros(self._component_count, values.dtype)
        np.maximum.at(peaks, self._labels[self._foreground] - 1, values[self._coarse_rows][self._foreground])
        return peaks

    def measure_geometry(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each component's centroid (x, y), bounding box (x, y, width, height) and area."""
        edges = np.flatnonzero(np.diff(self._upsample_and_mask(self._foreground), prepend=False, append=False))
        row, start = np.divmod(edges[::2], self._width + 1)
        length, y = edges[1::2] - edges[::2], self._rows[row]
        run_labels = self._labels[row // 2, start // 2]
        order = np.argsort(run_labels, kind="stable")
        first_run_indices = np.searchsorted(run_labels[order], np.arange(1, self._component_count + 1))

        def reduce_runs(reduction: np.ufunc, *columns: np.ndarray) -> np.ndarray:
            return reduction.reduceat(np.stack(columns, axis=1)[order], first_run_indices)

        top_left, bottom_right = reduce_runs(np.minimum, start, y), reduce_runs(np.maximum, start + length, y + 1)
        sums = reduce_runs(np.add, length * (2 * start + length - 1) // 2, length * y, length)
        return sums[:, :2] / sums[:, 2:], np.hstack([top_left, bottom_right - top_left]), sums[:, 2]

    def draw_mask(self, keep: np.ndarray, mask: np.ndarray) -> None:
        """Set the components that `keep` selects to 255 in `mask`, a zeroed uint8 array of `shape`."""
        foreground = self._foreground if keep.all() else np.r_[False, keep][self._labels]
        mask[self._rows] = self._upsample_and_mask(foreground) * np.uint8(255)

    def extract_mask(self, index: int, box: Box) -> np.ndarray:
        """Return the uint8 mask of component `index` alone, over its bounding `box`."""
        x, y, width, height = box
        first_row = int(np.searchsorted(self._rows, y))
        rows, columns = np.arange(first_row, first_row + height), np.arange(x, x + width)
        is_set = self._labels[rows[:, None] // 2, columns // 2] == index + 1
        if self._care_mask is not None:
            is_set &= self._care_mask[first_row : first_row + height, x : x + width]
        return is_set * np.uint8(255)

    def _upsample_and_mask(self, foreground: np.ndarray) -> np.ndarray:
        upsampled = cv2.resize(foreground.view(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
        full_resolution = upsampled.view(bool)[: len(self._rows), : self._width]
        return full_resolution if self._care_mask is None else full_resolution & self._care_mask
