"""Finds excursions: wafers whose defect density is above the control limit, or part of a rising trend.

Counts vary between good wafers by more than a Poisson distribution allows, so the limit is a quantile of a negative
binomial distribution, whose dispersion is estimated from the baseline wafers.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np

TAIL_PROBABILITY = 0.00135  # that of a three-sigma limit
BASELINE_LENGTH, MIN_BASELINE_LENGTH = 25, 5
BASELINE_HORIZON = 50  # a level that has lasted for this many wafers becomes the baseline
# Until there are enough wafers to measure it, densities are assumed to vary by this fraction of their mean.
PRIOR_VARIATION, PRIOR_WEIGHT = 0.25, 3
TREND_LENGTHS = (5, 8, 12, 25)
TREND_Z_SCORE = 3.5
MIN_TREND_RATIO = 1.5  # of the fitted density at the end of a trend to that at its start
MAX_EXACT_COUNT = 2000


class WaferCount(NamedTuple):
    defect_count: int
    exposure: float  # the inspected area, or the number of inspected frames


class ControlPoint(NamedTuple):
    """One wafer on a control chart, in defects per unit of exposure. A wafer with no baseline has no limit."""

    rate: float
    centre: float | None = None
    upper_limit: float | None = None
    excursion: Literal["high", "rising"] | None = None

    def describe(self) -> str:
        ratio = f", {self.rate / self.centre:.1f} times the baseline" if self.centre else ""
        if self.excursion is None:
            return "Defect density within the control limit"
        return f"Defect density {'above the control limit' if self.excursion == 'high' else 'rising'}{ratio}"


def find_excursions(wafers: Sequence[WaferCount]) -> list[ControlPoint]:
    """Return a point for each of `wafers`, which are of one process step and in time order."""
    indices = [index for index, wafer in enumerate(wafers) if wafer.exposure > 0]
    values = np.array([wafers[index] for index in indices], float).reshape(-1, 2)
    points = [ControlPoint(0.0)] * len(wafers)
    is_in_control = np.ones(len(values), bool)
    for position, (count, exposure) in enumerate(values.tolist()):
        point = ControlPoint(count / exposure)
        if len(baseline := _select_baseline(values, is_in_control, position)):
            centre = float(baseline[:, 0].sum() / baseline[:, 1].sum())
            limit = _compute_count_limit(baseline, exposure)
            point = ControlPoint(point.rate, centre, limit / exposure)
            if count > limit:
                point = point._replace(excursion="high")
            elif point.rate > centre and _is_rising(values[: position + 1]):
                point = point._replace(excursion="rising")
        points[indices[position]], is_in_control[position] = point, point.excursion is None
    return points


def _select_baseline(values: np.ndarray, is_in_control: np.ndarray, position: int) -> np.ndarray:
    """Return the latest wafers before `position` that were in control. The first wafers use later ones as well."""
    start = max(position - BASELINE_HORIZON, 0)
    baseline = values[start:position][is_in_control[start:position]][-BASELINE_LENGTH:]
    if position >= MIN_BASELINE_LENGTH:
        return baseline if start == 0 or len(baseline) >= MIN_BASELINE_LENGTH else values[start:position]
    baseline = np.vstack([baseline, values[position + 1 : MIN_BASELINE_LENGTH + 1]])
    if len(baseline) > 1:  # a later wafer may be an excursion itself
        highest = (baseline[:, 0] / baseline[:, 1]).argmax()
        others = np.delete(baseline, highest, axis=0)
        if baseline[highest, 0] > _compute_count_limit(others, baseline[highest, 1]):
            return others
    return baseline


def _estimate_dispersion(counts: np.ndarray, expected: np.ndarray, parameter_count: int) -> float:
    """Return the squared coefficient of variation of the wafers' true densities around a fitted model."""
    freedom = len(counts) - parameter_count
    if freedom <= 0 or not expected.any():
        return PRIOR_VARIATION**2
    excess_variance = np.square(counts - expected).sum() * len(counts) / freedom - expected.sum()
    measured = max(excess_variance / np.square(expected).sum(), 0.0)
    return float((freedom * measured + PRIOR_WEIGHT * PRIOR_VARIATION**2) / (freedom + PRIOR_WEIGHT))


def _compute_count_limit(baseline: np.ndarray, exposure: float) -> float:
    """Return the count that a wafer with `exposure` exceeds with TAIL_PROBABILITY, if it is like `baseline`."""
    counts, exposures = baseline.T
    total_count = counts.sum() + 0.5  # Jeffreys' prior, so that a baseline with no defects has a limit
    mean = total_count / exposures.sum() * exposure
    dispersion = _estimate_dispersion(counts, counts.sum() / exposures.sum() * exposures, 1)
    # The baseline's own mean and dispersion are uncertain too.
    shape = 1 / (dispersion * (1 + 4 / len(counts)) + 1 / total_count)
    if mean > MAX_EXACT_COUNT:  # the Wilson-Hilferty approximation
        variance = (1 / shape + 1 / mean) / 9
        return float(mean * (1 - variance - NormalDist().inv_cdf(TAIL_PROBABILITY) * math.sqrt(variance)) ** 3)
    steps = np.arange(int(mean + 20 * math.sqrt(mean + mean**2 / shape)) + 20)
    log_ratios = np.log((steps + shape) / (steps + 1) * mean / (mean + shape))
    masses = np.exp(-shape * math.log1p(mean / shape) + np.concatenate([[0], log_ratios.cumsum()]))
    return float(np.searchsorted(masses.cumsum(), 1 - TAIL_PROBABILITY))


def _is_rising(values: np.ndarray) -> bool:
    """Return whether a line fitted to the densities of the last wafers rises significantly."""
    for length in TREND_LENGTHS:
        counts, exposures = values[-length:].T
        if len(counts) < min(TREND_LENGTHS) or not counts.any():
            continue
        rate = counts.sum() / exposures.sum()
        positions = np.arange(len(counts)) - np.arange(len(counts)) @ exposures / exposures.sum()
        covariance = positions @ counts
        fitted_rates = np.maximum(rate + covariance / (np.square(positions) @ exposures) * positions, 0)
        dispersion = _estimate_dispersion(counts, fitted_rates * exposures, 2)
        variance = np.square(positions) @ (rate * exposures + dispersion * np.square(rate * exposures))
        if covariance > TREND_Z_SCORE * math.sqrt(variance) and fitted_rates[-1] >= MIN_TREND_RATIO * fitted_rates[0]:
            return True
    return False
