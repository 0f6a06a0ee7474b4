"""Finds the peaks in the power spectra of a batch of patches."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

MAX_DFT_SIDE_PX = 64  # covers 8 to 16 periods
MIN_PERIOD_COUNT = 2.5  # across the patch; fewer repeats are isolated shapes, not a periodic pattern
MIN_PEAK_VARIANCE_FRACTION = 0.08
NEIGHBOUR_RADIUS = 3  # in bins; a peak is compared with the bins this close to it
CENTER = (0.5, 0.5)

_OFFSETS_Y, _OFFSETS_X = (
    np.indices((2 * NEIGHBOUR_RADIUS + 1,) * 2).reshape(2, -1) - NEIGHBOUR_RADIUS
)  # of a peak's neighbours
# Spectral leakage spreads a peak's power over the adjacent bins.
_PEAK_MASK = ((abs(_OFFSETS_Y) <= 1) & (abs(_OFFSETS_X) <= 1)).astype(np.float32)


class SpectralPeaks(NamedTuple):
    """One peak for each patch. Where a patch has none, `power` is 0."""

    period_px: np.ndarray
    power: np.ndarray  # the variance of this frequency component
    is_periodic: np.ndarray  # a narrow spectral line; an edge or a blob gives a ridge or a broad maximum instead


@dataclass(frozen=True, slots=True, eq=False)
class _FrequencyGrid:
    """The bins of one half plane up to a maximum frequency, and a margin of neighbours. They are flattened."""

    taper: np.ndarray  # (h, w)
    row_transform: np.ndarray  # (2 * bin rows, h): the real parts, then the imaginary parts
    column_transform: np.ndarray  # (w, 2 * bin columns): likewise
    frequency: np.ndarray  # in cycles per frame pixel
    gain: np.ndarray  # converts a bin's power to the variance of its frequency component; 0 in the margin
    neighbour_offsets: np.ndarray
    radial_masks: np.ndarray  # (bins, neighbours): which neighbours have the direction of the bin


class Spectra:
    """The power spectra of a square region at `position` in each of (n, h, w) `images`, of one pyramid `level`.

    Only periods of at least `min_period_px` are computed. For so few bins, two matrix products are faster than an FFT.
    """

    def __init__(
        self, images: np.ndarray, level: int, min_period_px: float, position: tuple[float, float] = CENTER
    ) -> None:
        image_count, image_height, image_width = images.shape
        height, width = min(image_height, MAX_DFT_SIDE_PX), min(image_width, MAX_DFT_SIDE_PX)
        top, left = int(position[0] * (image_height - height)), int(position[1] * (image_width - width))
        images = images[:, top : top + height, left : left + width]
        self._grid = grid = _build_frequency_grid(height, width, level, min_period_px)
        tapered = images - np.einsum("nhw->n", images)[:, None, None] / grid.taper.size
        tapered *= grid.taper
        products = grid.row_transform @ (tapered @ grid.column_transform)
        products = products.reshape(image_count, 2, products.shape[1] // 2, 2, -1)
        real, imaginary = (
            products[:, 0, :, 0] - products[:, 1, :, 1],
            products[:, 0, :, 1] + products[:, 1, :, 0],
        )
        self._bin_powers = (real * real + imaginary * imaginary).reshape(image_count, -1)
        flattened = tapered.reshape(image_count, -1)
        self._total_powers = np.vecdot(flattened, flattened) * grid.taper.size  # by Parseval's theorem

    def find_strongest_peaks(self, min_period_px: float, max_period_px: float) -> SpectralPeaks:
        """The range selects each peak's bin, so the interpolated `period_px` may lie slightly outside it."""
        grid = self._grid
        gains = grid.gain * ((grid.frequency >= 1 / max_period_px) & (grid.frequency <= 1 / min_period_px))
        variances = self._bin_powers * gains
        peak_bins, patch_indices = variances.argmax(1), np.arange(len(variances))
        neighbours = peak_bins[:, None] + grid.neighbour_offsets
        powers = self._bin_powers[patch_indices[:, None], neighbours]
        peak_powers = (powers @ _PEAK_MASK) * (variances[patch_indices, peak_bins] > 0)
        frequency_moments = (powers * grid.frequency[neighbours]) @ _PEAK_MASK
        is_periodic = (2 * peak_powers > MIN_PEAK_VARIANCE_FRACTION * self._total_powers) & (
            peak_powers > 0.8 * np.vecdot(powers, grid.radial_masks[peak_bins])
        )
        periods_px = peak_powers / np.maximum(frequency_moments, np.finfo(np.float32).tiny)
        return SpectralPeaks(periods_px, peak_powers * gains[peak_bins], is_periodic)


@lru_cache(maxsize=64)
def _build_frequency_grid(height: int, width: int, level: int, min_period_px: float) -> _FrequencyGrid:
    # The taper is flat over most of the image: with a Hann window, a gross central defect would mask the pattern.
    ramps = [np.minimum(1, 8 * (0.5 - np.abs((np.arange(side) + 0.5) / side - 0.5))) for side in (height, width)]
    taper = np.outer(ramps[0], ramps[1])
    max_y, max_x = (min(math.floor(side * 2**level / min_period_px), side // 2) for side in (height, width))
    indices_y = np.arange(-max_y - NEIGHBOUR_RADIUS, max_y + NEIGHBOUR_RADIUS + 1)[:, None]
    indices_x = np.arange(-NEIGHBOUR_RADIUS, max_x + NEIGHBOUR_RADIUS + 1)
    row_transform = np.exp(-2j * np.pi * indices_y * np.arange(height) / height)
    column_transform = np.exp(-2j * np.pi * indices_x * np.arange(width)[:, None] / width)

    # The margin may extend beyond the Nyquist frequency, where it aliases.
    cycles_y, cycles_x = np.broadcast_arrays(
        (indices_y + height // 2) % height - height // 2, (indices_x + width // 2) % width - width // 2
    )
    frequency_y, frequency_x, cycle_count = cycles_y / height, cycles_x / width, np.hypot(cycles_y, cycles_x)
    is_searched = (cycle_count >= MIN_PERIOD_COUNT) & (abs(indices_y) <= max_y) & (indices_x >= 0)
    is_searched &= indices_x <= max_x
    # Each downsampling step applied a binomial filter. Dividing by its response makes powers equal across levels.
    response = np.ones_like(cycle_count)
    for step in range(1, level + 1):
        response *= (np.cos(np.pi * frequency_y / 2**step) * np.cos(np.pi * frequency_x / 2**step)) ** 8
    gain = 2 * is_searched / (np.maximum(response, 0.3) * taper.size * np.square(taper).sum())
    # A peak is compared only with other frequencies of the same direction, as a lattice has peaks in the others.
    cross_products = _OFFSETS_Y * cycles_x.reshape(-1, 1) - _OFFSETS_X * cycles_y.reshape(-1, 1)
    return _FrequencyGrid(
        taper=taper.astype(np.float32),
        row_transform=np.concatenate([row_transform.real, row_transform.imag], 0, dtype=np.float32),
        column_transform=np.concatenate([column_transform.real, column_transform.imag], 1, dtype=np.float32),
        frequency=(np.hypot(frequency_y, frequency_x) / 2**level).astype(np.float32).ravel(),
        gain=gain.astype(np.float32).ravel(),
        neighbour_offsets=_OFFSETS_Y * len(indices_x) + _OFFSETS_X,
        radial_masks=(np.abs(cross_products) <= 1.5 * cycle_count.reshape(-1, 1)).astype(np.float32),
    )
