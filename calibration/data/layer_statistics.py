"""Statistics of a layer, measured from its calibration frames."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from simref.quality.pitch import Pitch
from simref.quality.statistics import Patch, crop_center

MEASURED_FRAME_COUNT = 24
MEASURED_SIDE_PX = 512


@dataclass(frozen=True, slots=True, eq=False)
class LayerStatistics:
    mean: np.ndarray  # per channel
    std: float
    noise_std: float  # per pixel
    # The std of white noise with the same power over a few pixels. It exceeds `noise_std` if the noise is correlated.
    correlated_noise_std: float
    dark_level: np.ndarray  # the pattern's two intensity levels, per channel
    bright_level: np.ndarray
    pitch_px: float  # the width of a feature plus the adjacent space
    is_binary: bool  # the frames are thresholded: two levels, with no intermediate values
    is_transposable: bool  # the gradient energy is similar along x and y
    is_periodic: bool  # nearly every part of the layer has the same pitch

    @property
    def contrast(self) -> float:
        return float(np.abs(self.bright_level - self.dark_level).mean())


def apply_gaussian_blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma).reshape(image.shape)


def denoise_image(image: np.ndarray, noise_std: float) -> np.ndarray:
    """Return the generator's training target. With a noisy target it would learn to copy, faint defects included."""
    if noise_std < 1e-4:
        return image.copy()
    planes = [cv2.bilateralFilter(plane, 5, 3 * noise_std, 1.5) for plane in cv2.split(image)]
    return np.stack(planes, 2)


def estimate_noise_std(image: np.ndarray, bin_size: int = 1) -> float:
    """Estimate from the diagonal Haar coefficients, to which straight edges do not contribute.

    The pixels are first binned by `bin_size` on each axis.
    """
    if bin_size > 1:
        image = cv2.blur(image, (bin_size, bin_size))[::bin_size, ::bin_size] * bin_size
    diagonal = image[:-1, :-1] - image[1:, :-1] - image[:-1, 1:] + image[1:, 1:]
    # A quantile above the median, because most coefficients are 0 for quantised pixels with little noise.
    return float(np.quantile(np.abs(diagonal), 0.68)) / 2


def measure_layer(images: Sequence[np.ndarray]) -> LayerStatistics:
    """Measure the statistics of `images`, which are (h, w, c) float32."""
    images = [
        np.ascontiguousarray(crop_center(image, MEASURED_SIDE_PX))
        for image in images[:: max(1, len(images) // MEASURED_FRAME_COUNT)]
    ]
    channel_count = images[0].shape[2]
    values = np.concatenate([image[::2, ::2].reshape(-1, channel_count) for image in images])
    noise_std = float(np.median([estimate_noise_std(image) for image in images]))
    binned_noise_std = float(np.median([estimate_noise_std(image, 2) for image in images]))
    is_binary = np.isin(values, (values.min(), values.max())).mean() > 0.98

    blurred = [apply_gaussian_blur(image, 1.5) for image in images]
    levels = values if is_binary else np.concatenate([image[::2, ::2].reshape(-1, channel_count) for image in blurred])
    grey = levels.mean(1)
    threshold = _compute_otsu_threshold(grey)
    dark_level, bright_level = (
        np.median(levels[level_mask], 0) if level_mask.any() else levels[0]
        for level_mask in (grey < threshold, grey >= threshold)
    )

    gradient_energies = [sum(float(np.square(np.diff(image, axis=axis)).sum()) for image in blurred) for axis in (0, 1)]
    low, high = np.quantile(values, [0.001, 0.999])
    return LayerStatistics(
        mean=values.mean(0),
        std=max(float(values.std(0).mean()), float(high - low) / 8, 1e-4),
        noise_std=noise_std,
        correlated_noise_std=max(noise_std, binned_noise_std),
        dark_level=dark_level,
        bright_level=bright_level,
        pitch_px=_estimate_pitch([image.mean(2) >= threshold for image in blurred]),
        is_binary=bool(is_binary),
        is_transposable=max(gradient_energies) < 1.3 * min(gradient_energies),
        is_periodic=_has_uniform_pitch(images),
    )


def _compute_otsu_threshold(values: np.ndarray) -> float:
    low, bin_width = float(values.min()), max(float(np.ptp(values)), 1e-6) / 255
    level, _ = cv2.threshold(((values - low) / bin_width).astype(np.uint8), 0, 255, cv2.THRESH_OTSU)
    return low + (level + 1) * bin_width


def _estimate_pitch(patterns: list[np.ndarray]) -> float:
    """Estimate the pitch in pixels from binary `patterns`: a scan line crosses two edges per pitch."""
    crossing_count = sum(np.count_nonzero(np.diff(pattern, axis=axis)) for pattern in patterns for axis in (0, 1))
    return float(np.clip(2 * sum(pattern.size for pattern in patterns) / max(crossing_count, 1), 6, 64))


def _has_uniform_pitch(images: Sequence[np.ndarray]) -> bool:
    # A held-out strip can be too narrow to show the pitch.
    min_side_px = max(min(image.shape[:2]) for image in images) / 2
    return Pitch.fit([Patch.from_pixels(image) for image in images if min(image.shape[:2]) >= min_side_px]) is not None
