"""Computes the threshold that gives a specified false-alarm rate at any frame size."""

import math

import msgspec


class TailModel(msgspec.Struct, frozen=True):
    """An exponential model of the peaks above `start` in the score map of a clean frame."""

    start: float
    scale: float  # the mean excess over `start`
    per_pixel: float  # the density of peaks above `start`
    peaks: int  # the effective sample size of the estimate of `scale`

    def compute_threshold(self, area_px: float, false_alarm_rate: float) -> float:
        """Return the score that a fraction `false_alarm_rate` of clean frames of `area_px` pixels exceed."""
        peak_count_ratio = self.per_pixel * area_px / -math.log1p(-false_alarm_rate)
        # The model is undefined below `start`.
        log_ratio = math.log(max(peak_count_ratio, 1.0))
        # With few peaks `scale` is uncertain, and an underestimate adds more false alarms than an overestimate removes.
        # So this is the quantile of the predictive distribution, which tends to `scale * log_ratio` as `peaks` grows.
        return self.start + self.scale * self.peaks * math.expm1(log_ratio / self.peaks)
