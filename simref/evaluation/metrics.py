"""Frame-level and pixel-level metrics. A metric that is undefined for the data is None."""

from dataclasses import dataclass, field

import cv2
import numpy as np

BIN_COUNT = 8192  # of the score histograms: a resolution of 0.001 at the threshold
PRO_MAX_FALSE_POSITIVE_RATE = 0.3  # AUPRO covers false-positive rates up to this, as MVTec AD defines it

Curve = tuple[np.ndarray, np.ndarray]  # x and y


def compute_fraction(flags: np.ndarray) -> float | None:
    return float(flags.mean()) if flags.size else None


def compute_f_score(predicted: np.ndarray, defective: np.ndarray) -> float | None:
    return float(2 * (predicted & defective).sum() / (predicted.sum() + defective.sum())) if defective.any() else None


def compute_roc(scores: np.ndarray, defective: np.ndarray) -> Curve | None:
    """Return the false-alarm rate and the capture rate at each distinct score, by decreasing threshold."""
    values, ranks = np.unique(scores, return_inverse=True)
    clean_counts, defective_counts = (
        np.bincount(ranks[selection], minlength=len(values)) for selection in (~defective, defective)
    )
    return _compute_rate_curve(clean_counts, defective_counts)


def compute_best_f_score(curve: Curve, defective: np.ndarray) -> float:
    """Return the maximum F-score over all thresholds of the ROC `curve`."""
    false_alarms, captured = curve[0] * (~defective).sum(), curve[1] * defective.sum()
    return float(np.max(2 * captured / (captured + false_alarms + defective.sum())))


def compute_area_under_curve(curve: Curve, limit: float = 1.0) -> float:
    """Return the area under `curve` from x = 0 to `limit`, divided by `limit`."""
    x, y = curve
    end_index = int(np.searchsorted(x, limit))  # the first point with x >= limit
    height = np.interp(limit, x[end_index - 1 : end_index + 1], y[end_index - 1 : end_index + 1])
    return float(np.trapezoid(np.append(y[:end_index], height), np.append(x[:end_index], limit)) / limit)


@dataclass(slots=True)
class OverlapHistograms:
    """Histograms of pixel scores, which give the per-region overlap (PRO) without retaining any score map."""

    background: np.ndarray = field(default_factory=lambda: np.zeros(BIN_COUNT))
    regions: np.ndarray = field(default_factory=lambda: np.zeros(BIN_COUNT))  # each region has a total weight of 1

    @classmethod
    def from_scores(cls, background: np.ndarray, labelled: np.ndarray, region_areas: np.ndarray) -> OverlapHistograms:
        """Build from the scores outside and inside the labels, and the region area of each labelled pixel."""
        counts = (
            cv2.calcHist([_compute_bin_indices(background)], [0], None, [BIN_COUNT], [0, BIN_COUNT]).ravel()
            if background.size
            else 0
        )
        return cls(
            np.zeros(BIN_COUNT) + counts,
            np.bincount(_compute_bin_indices(labelled), 1 / region_areas, BIN_COUNT).astype(float),
        )

    def add(self, other: OverlapHistograms) -> None:
        self.background += other.background
        self.regions += other.regions

    def compute_curve(self) -> Curve | None:
        """Return the PRO curve: the fraction of background flagged, and the mean fraction of a region flagged."""
        return _compute_rate_curve(self.background, self.regions)


def _compute_bin_indices(scores: np.ndarray) -> np.ndarray:
    """Return each score's histogram bin. The softsign function preserves the order and bounds any score."""
    # The operations are in place because `scores` holds all pixels of a frame.
    scaled = np.abs(scores)
    scaled += 1
    np.divide(scores, scaled, out=scaled)
    scaled += 1
    scaled *= np.float32(BIN_COUNT / 2 - 0.001)  # keeps the highest score inside the last bin
    return scaled.astype(np.uint16)


def _compute_rate_curve(negatives: np.ndarray, positives: np.ndarray) -> Curve | None:
    """Return the false- and true-positive rates by decreasing threshold, from counts by increasing score."""
    if not (negatives.any() and positives.any()):
        return None
    x, y = (np.append(0, np.cumsum(counts[::-1])) for counts in (negatives, positives))
    return x / x[-1], y / y[-1]
