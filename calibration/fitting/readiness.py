"""Decides whether a recipe is fit for production, and how many more frames would narrow its false-alarm range."""

import msgspec

from simref.calibration.data.dataset import MAX_FRAMES, MAX_PIXEL_VALUES
from simref.calibration.fitting.tails import TailFit, count_tail_peaks

MAX_RATE_RATIO = 6  # of the false-alarm range's upper bound to the requested rate
MIN_PRODUCTION_GROSS_CAPTURE_RATE = 0.9
MIN_PRODUCTION_STEPS = 500


class FrameAdvice(msgspec.Struct, frozen=True):
    additional_frames: int
    false_alarm_range: tuple[float, float]


class Readiness(msgspec.Struct, frozen=True):
    fit_for_production: bool
    problems: list[str]
    frame_advice: FrameAdvice | None  # None if calibration would use no more frames


def assess_readiness(
    fit: TailFit, area_px: int, false_alarm_rate: float, gross_capture_rates: dict[str, float], total_steps: int
) -> Readiness:
    """`fit` is the fused map's tail, and `area_px` the typical frame's area."""
    problems = [
        f"it detects only {capture_rate:.0%} of the gross defects of kind '{kind}'"
        for kind, capture_rate in gross_capture_rates.items()
        if capture_rate < MIN_PRODUCTION_GROSS_CAPTURE_RATE
    ]
    if (max_rate := fit.compute_rate_range(area_px, false_alarm_rate)[1]) > MAX_RATE_RATIO * false_alarm_rate:
        problems.append(f"it has too few clean frames: the false-alarm rate may be as high as {100 * max_rate:.3g}%")
    if total_steps < MIN_PRODUCTION_STEPS:
        problems.append(f"it was trained for {total_steps} steps, and needs at least {MIN_PRODUCTION_STEPS}")
    return Readiness(not problems, problems, _advise_frames(fit, area_px, false_alarm_rate, max_rate))


def _advise_frames(fit: TailFit, area_px: int, false_alarm_rate: float, max_rate: float) -> FrameAdvice | None:
    """Find the fewest further frames that halve `max_rate` and make it acceptable, or else the most that are used."""
    target_rate = min(max_rate / 2, MAX_RATE_RATIO * false_alarm_rate)
    max_area_px, advice = min(MAX_FRAMES * area_px, MAX_PIXEL_VALUES), None
    for additional_frames in range(1, (max_area_px - fit.area_px) // area_px + 1):
        total_px = fit.area_px + additional_frames * area_px
        projected = TailFit(
            msgspec.structs.replace(fit.tail, per_pixel=count_tail_peaks(total_px) / total_px), total_px
        )
        advice = FrameAdvice(additional_frames, projected.compute_rate_range(area_px, false_alarm_rate))
        if advice.false_alarm_range[1] <= target_rate:
            break
    return advice
