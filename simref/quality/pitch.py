"""Estimates the pitch of a periodic pattern from the peaks of a patch's power spectrum."""

import math

import msgspec
import numpy as np

from simref.quality.spectrum import CENTER, MIN_PERIOD_COUNT, Spectra, SpectralPeaks
from simref.quality.statistics import OCTAVE_COUNT, STATISTICS_BLOCK_PX, Patch, PatchBatch, compute_quantile

PITCH_TOLERANCE = 1.14  # the largest ratio of two pitches that count as equal
PITCH_BAND = (0.8, 1.33)  # the periods in which a pitch's peak is searched, as multiples of it
LONGER_BAND = (1.33, 3.3)  # the periods of which the pitch may be a harmonic
MAX_FITTED_PATCHES = 16
SAMPLE_POSITIONS = (CENTER, (0, 0), (1, 1), (0, 1), (1, 0))  # a patch's centre and corners, as relative (y, x)


class DominantPeak(msgspec.Struct, frozen=True):
    """The fields of `SpectralPeaks`, for one patch."""

    period_px: float
    power: float
    is_periodic: bool


class Pitch(msgspec.Struct, frozen=True):
    """The period of the dominant spectral peak of the calibration frames."""

    px: float
    tolerance: float  # the largest accepted ratio to `px`; larger if the calibration frames vary
    power: float  # of the peak, in the regions where it is weakest
    longer: float  # the maximum power of any peak with a longer period

    @classmethod
    def fit(cls, patches: list[Patch]) -> Pitch | None:
        """Return None unless most `patches` are periodic, and nearly all their corner crops have the same pitch."""
        patches = patches[:: math.ceil(len(patches) / MAX_FITTED_PATCHES)]
        peaks = [peak for patch in patches if (peak := find_dominant_peak(patch))]
        periods = [peak.period_px for peak in peaks if peak.is_periodic]
        if len(periods) <= len(patches) / 2:
            return None
        pitch_px = compute_quantile(np.array(periods), 0.5)
        ratios = [max(peak.period_px / pitch_px, pitch_px / peak.period_px) for peak in peaks]
        tolerance = PITCH_TOLERANCE * max(ratio for ratio in ratios if ratio < PITCH_TOLERANCE)
        # A frame may cover a small region of the layout, so small crops must have the pitch too.
        crop_px = round(5 * pitch_px)
        crops = [
            Patch.from_pixels(patch.grey[rows, columns])
            for patch in patches
            for rows in (slice(crop_px), slice(-crop_px, None))
            for columns in (slice(crop_px), slice(-crop_px, None))
        ]
        crop_peaks = [_find_band_peaks(crop.batch, pitch_px)[0] for crop in crops]
        crop_powers = np.concatenate([_select_power(peaks, pitch_px, tolerance) for peaks in crop_peaks])
        min_power = compute_quantile(crop_powers, 0.1 if len(patches) >= 10 else 0)
        median_power = compute_quantile(np.array([peak.power for peak in peaks]), 0.5)
        if min_power > 0.2 * median_power:
            longer_power = max(_find_band_peaks(patch.batch, pitch_px)[1].power.item() for patch in patches)
            return cls(pitch_px, tolerance, min_power, longer_power)
        return None

    @property
    def min_patch_side_px(self) -> int:
        """The patch side that distinguishes this pitch from a harmonic of a pitch three times as long."""
        return math.ceil(3 * MIN_PERIOD_COUNT * self.px / STATISTICS_BLOCK_PX) * STATISTICS_BLOCK_PX

    def match_centers(self, batch: PatchBatch) -> np.ndarray:
        """Return whether the centre of each patch has this pitch, within a stricter tolerance than `compare_patch`."""
        pitch_peaks, longer_peaks = _find_band_peaks(batch, self.px)
        pitch_powers = _select_power(pitch_peaks, self.px, math.sqrt(self.tolerance))
        return (pitch_powers > 0.5 * self.power) & ~self._is_fundamental(longer_peaks, pitch_powers)

    def is_dominant(self, patch: Patch) -> bool:
        """Return whether the strongest peak of `patch` is periodic and has this pitch, whatever its power."""
        peak = find_dominant_peak(patch)
        return bool(peak and peak.is_periodic and _is_same_period(peak.period_px, self.px, self.tolerance))

    def compare_patch(self, patch: Patch) -> tuple[bool, float | None]:
        """Return whether `patch` may have this pitch and, if it clearly has a different one, that pitch in pixels."""
        if patch.side_px < 3 * self.px:
            return True, None
        pitch_power, fundamental_px = 0.0, None
        # A spectrum covers only a region of a large patch, which may be a defect such as lines collapsed in pairs.
        for position in SAMPLE_POSITIONS:
            pitch_peaks, longer_peaks = _find_band_peaks(patch.batch, self.px, position)
            pitch_power = max(pitch_power, _select_power(pitch_peaks, self.px, self.tolerance).item())
            if pitch_power > 0.5 * self.power:
                if not self._is_fundamental(longer_peaks, pitch_power).item():
                    return True, None
                fundamental_px = longer_peaks.period_px.item()
        if fundamental_px:
            return (True, None) if _is_same_period(fundamental_px, self.px, self.tolerance) else (False, fundamental_px)
        peak = find_dominant_peak(patch)
        if peak is None or _is_same_period(peak.period_px, self.px, self.tolerance):
            return True, None
        is_conclusive = peak.is_periodic and peak.power > max(2 * pitch_power, 0.15 * self.power)
        return False, peak.period_px if is_conclusive else None

    def _is_fundamental(self, longer_peaks: SpectralPeaks, pitch_power: np.ndarray | float) -> np.ndarray:
        """Return whether `pitch_power` is a harmonic of each longer peak, as it is when the pattern is magnified."""
        min_power = np.maximum(0.7 * pitch_power, max(0.6 * self.power, 3 * self.longer))
        return longer_peaks.is_periodic & (longer_peaks.power > min_power)


def find_dominant_peak(patch: Patch) -> DominantPeak | None:
    """Return the strongest peak of all pyramid levels. The power of a periodic peak counts double."""
    levels = [level for level in range(OCTAVE_COUNT + 1) if min(patch.batch.get_pyramid_level(level).shape[1:]) >= 16]
    peaks = []
    for level in levels:
        # Each period is searched in the coarsest level that resolves it, where the DFT covers the most repeats.
        band = 3.6 * 2**level if level else 2, 8.8 * 2**level if level < levels[-1] else math.inf
        spectra = Spectra(patch.batch.get_pyramid_level(level), level, band[0])
        peak = DominantPeak(*(values.item() for values in spectra.find_strongest_peaks(*band)))
        if peak.power:
            peaks.append(peak)
    return max(peaks, key=lambda peak: peak.power * (2 if peak.is_periodic else 1), default=None)


def _find_band_peaks(batch: PatchBatch, pitch_px: float, position: tuple[float, float] = CENTER) -> list[SpectralPeaks]:
    """Return the strongest peaks in PITCH_BAND, and those in LONGER_BAND."""
    level = _select_pyramid_level(pitch_px)
    spectra = Spectra(batch.get_pyramid_level(level), level, PITCH_BAND[0] * pitch_px, position)
    return [spectra.find_strongest_peaks(low * pitch_px, high * pitch_px) for low, high in (PITCH_BAND, LONGER_BAND)]


def _select_power(peaks: SpectralPeaks, period_px: float, tolerance: float) -> np.ndarray:
    """Return the power of each peak that has `period_px`, and 0 for the others."""
    return peaks.power * _is_same_period(peaks.period_px, period_px, tolerance)


def _is_same_period(measured_px: np.ndarray | float, expected_px: float, tolerance: float) -> np.ndarray | bool:
    return (expected_px / tolerance < measured_px) & (measured_px < expected_px * tolerance)


def _select_pyramid_level(period_px: float) -> int:
    """Return the pyramid level in which `period_px` spans 4 to 8 samples."""
    return min(max(int(math.log2(period_px / 4)), 0), OCTAVE_COUNT)
