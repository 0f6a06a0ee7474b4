"""Fits the tail of a score map's peaks on clean pattern, which gives a threshold for any rate and area."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from simref.recipe.tail_model import TailModel

MIN_PEAKS = 10
PEAKS_PER_SQRT_PX = 0.006  # 30 peaks on 100 frames of 512²; lower peaks decay faster than the tail
PRIOR_PEAK_COUNT = 20  # the weight of `prior_scale`, as a number of peaks
OUTLIER_PROBABILITY = 0.05  # that a set of clean frames contains an outlier
# This many maps above the outlier threshold are outliers, even with no gap between them and the rest.
SUFFICIENT_OUTLIER_COUNT = 8
OVERFIT_MARGIN = 1.0  # in tail scales: how far the training peaks may lie below the held-out peaks and be pooled


@dataclass(frozen=True, slots=True)
class TailFit:
    tail: TailModel
    area_px: int  # of the clean pattern that was fitted

    def compute_rate_range(self, area_px: int, rate: float) -> tuple[float, float]:
        """Return a 90% interval for the true false-alarm rate.

        It covers only the sampling error of the tail's peak count and scale.
        """
        log_ratio = max(math.log(self.tail.per_pixel * area_px / rate), 0)
        factor = math.exp(1.645 * math.sqrt((1 + log_ratio**2) / (self.tail.per_pixel * self.area_px)))
        return -math.expm1(-rate / factor), -math.expm1(-rate * factor)


@dataclass(frozen=True, slots=True, eq=False)
class ScoreMaps:
    """One detector's score maps on clean pattern, with `view_count` augmented views of each sample."""

    cells: Sequence[np.ndarray]
    area_px: int  # of one view
    view_count: int = 1
    prior_scale: float = 0.0  # the typical tail scale of such maps; 0 if unknown

    def fit(self) -> TailFit:
        peaks_per_view = count_tail_peaks(self.area_px)
        peak_count = peaks_per_view * self.view_count
        peaks = np.concatenate([score_map[find_peak_mask(score_map)] for score_map in self.cells])
        if len(peaks) < 2 * peak_count:  # too few peaks to fit a tail, so every cell is treated as a peak
            peaks = np.concatenate([score_map.ravel() for score_map in self.cells])
            peak_count = min(peak_count, len(peaks) // 2)
        peaks = np.sort(peaks)[::-1]
        start, excess = float(peaks[peak_count]), peaks[:peak_count] - peaks[peak_count]
        # Clip the excess to the highest that clean pattern could give, to limit the effect of a real defect in the
        # calibration frames.
        robust_scale = max(np.median(excess) / math.log(2), self.prior_scale) or math.inf
        max_excess = robust_scale * (math.log(peaks_per_view) + 2)
        # Views of one location are correlated, so they count as one observation.
        independent_count = math.ceil(peak_count / self.view_count)
        prior_count = PRIOR_PEAK_COUNT if self.prior_scale else 0
        mean_excess = float(np.minimum(excess, max_excess).mean())
        scale = (independent_count * mean_excess + prior_count * self.prior_scale) / (independent_count + prior_count)
        # A constant map, as on noise-free pattern, still needs a margin for rounding error.
        scale = max(scale, 0.02 * start, 1e-3)
        return TailFit(
            TailModel(start, scale, peak_count / self.view_count / self.area_px, independent_count + prior_count),
            self.area_px,
        )


def count_tail_peaks(area_px: int) -> int:
    """Return how many of the highest peaks on `area_px` of clean pattern a tail is fitted to."""
    return max(round(PEAKS_PER_SQRT_PX * math.sqrt(area_px)), MIN_PEAKS)


def fit_pooled(held_out: ScoreMaps, train: ScoreMaps) -> TailFit:
    """Fit on `held_out` and `train` together, unless the training peaks indicate overfitting."""
    held_out_fit, train_tail = held_out.fit(), train.fit().tail
    expected_start = train_tail.start + train_tail.scale * math.log(train_tail.per_pixel / held_out_fit.tail.per_pixel)
    if held_out_fit.tail.start > expected_start + OVERFIT_MARGIN * train_tail.scale:
        return held_out_fit
    return replace(held_out, cells=[*held_out.cells, *train.cells], area_px=held_out.area_px + train.area_px).fit()


def find_outliers(cells: Sequence[np.ndarray], areas_px: Sequence[int], prior_scale: float) -> list[int]:
    """Return the indices of the maps whose maxima are outliers from the tail of the others: at most a fifth of them."""
    sorted_indices = sorted(range(len(cells)), key=lambda index: -cells[index].max())
    # Try the largest count first, because several defects would mask each other by widening the tail.
    for candidate_count in range(len(cells) // 5, 0, -1):
        inlier_indices = sorted_indices[candidate_count:]
        inlier_maps = ScoreMaps(
            [cells[index] for index in inlier_indices], sum(areas_px[index] for index in inlier_indices), 1, prior_scale
        )
        threshold = inlier_maps.fit().tail.compute_threshold(sum(areas_px), OUTLIER_PROBABILITY)
        outlier_indices = [index for index in sorted_indices[:candidate_count] if cells[index].max() > threshold]
        # Defects with a continuous range of scores leave no gap: the weakest widen the tail, which masks the next
        # weakest, and so on up to the strongest.
        outlier_count = len(outlier_indices)
        if outlier_count == candidate_count or outlier_count >= max(candidate_count / 2, SUFFICIENT_OUTLIER_COUNT):
            return outlier_indices
    return []


def find_peak_mask(cells: np.ndarray) -> np.ndarray:
    """Return a mask of the positive local maxima, so that one event is counted once."""
    return (cells == cv2.dilate(cells, np.ones((3, 3), np.uint8))) & (cells > 0)
