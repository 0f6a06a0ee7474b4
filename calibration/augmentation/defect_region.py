"""The position and outline of a synthetic defect in a crop, and how its material is blended in."""

from dataclasses import dataclass

import numpy as np

from simref.calibration.augmentation.shapes import sample_alpha_mask, sample_log_uniform
from simref.calibration.data.layer_statistics import LayerStatistics, apply_gaussian_blur

MIN_SNR = 8.0  # of a matched filter; clean noise also produces weaker responses
MIN_CONTRAST = 0.1  # as a fraction of the layer's contrast


@dataclass(frozen=True, slots=True, eq=False)
class DefectChange:
    """What one synthetic defect does to a crop."""

    window: tuple[slice, slice]
    difference: np.ndarray  # the values to add to the window
    # Pixels to label even where `difference` is small, as where an opaque defect has the level of the pattern under it.
    support: np.ndarray | None = None


@dataclass(frozen=True, slots=True, eq=False)
class DefectRegion:
    """The window of a crop that receives a synthetic defect, and the defect's alpha mask."""

    crop: np.ndarray  # the whole denoised crop
    window: tuple[slice, slice]
    alpha_mask: np.ndarray  # (h, w, 1)
    layer: LayerStatistics
    rng: np.random.Generator

    @property
    def pattern(self) -> np.ndarray:
        return self.crop[self.window]

    def blend(self, fill: np.ndarray, min_opacity: float = 0.4) -> np.ndarray:
        opacity = 1.0 if self.rng.random() < 0.6 else self.rng.uniform(min_opacity, 1)
        return (fill - self.pattern) * self.alpha_mask * opacity

    def blend_with_noise(self, fill: np.ndarray, min_opacity: float = 0.4) -> np.ndarray:
        """Blend with a noise-free `fill`. Covering the pattern removes its correlated noise, so add that back."""
        white_noise = self.rng.standard_normal(self.pattern.shape, np.float32)
        return self.blend(
            fill + apply_gaussian_blur(white_noise, 0.7) * self.layer.correlated_noise_std * self.rng.uniform(0.8, 1.3),
            min_opacity,
        )

    def sample_colour_direction(self) -> np.ndarray:
        """Return a random direction in colour space, usually along the grey axis."""
        channel_count = self.crop.shape[2]
        hue = (
            self.rng.normal(0, 0.7, channel_count)
            if channel_count > 1 and self.rng.random() < 0.4
            else np.zeros(channel_count)
        )
        return np.asarray(self.rng.choice((-1, 1)) + hue)

    def sample_amplitude(self) -> float:
        min_amplitude = max(
            1.2 * MIN_SNR * self.layer.correlated_noise_std / np.sqrt(np.square(self.alpha_mask).sum() + 1),
            1.5 * compute_min_amplitude(self.layer),
        )
        return sample_log_uniform(self.rng, min_amplitude, max(1.5 * self.layer.contrast, 10 * self.layer.noise_std))


def compute_min_amplitude(layer: LayerStatistics) -> float:
    return max(MIN_CONTRAST * layer.contrast, 0.7 * layer.noise_std, 1 / 255)


def sample_region(crop: np.ndarray, layer: LayerStatistics, rng: np.random.Generator) -> DefectRegion:
    height, width, _ = crop.shape
    typical_max_size = max(40, 1.2 * layer.pitch_px)
    size_px = (
        sample_log_uniform(rng, 3, typical_max_size)
        if rng.random() < 0.9
        else rng.uniform(typical_max_size, max(typical_max_size, 0.9 * height))
    )
    # Take the highest gradient among a few random points: pattern defects concentrate at edges, and empty areas give
    # little training signal.
    points = rng.integers(2, (height - 2, width - 2), (int(rng.choice((1, 3, 12))), 2))
    y, x = points.T
    gradient = np.abs(crop[y + 2, x] - crop[y - 2, x]) + np.abs(crop[y, x + 2] - crop[y, x - 2])
    centre = points[gradient.sum(1).argmax()] + rng.normal(0, size_px / 4, 2)
    return build_region(crop, sample_alpha_mask(size_px, rng), centre, layer, rng)


def build_region(
    crop: np.ndarray, alpha_mask: np.ndarray, centre: np.ndarray, layer: LayerStatistics, rng: np.random.Generator
) -> DefectRegion:
    """Position `alpha_mask` at `centre`, which is (row, column), and clip it to `crop`."""
    height, width, _ = crop.shape
    if not layer.is_binary and rng.random() < 0.85:
        alpha_mask = apply_gaussian_blur(alpha_mask, sample_log_uniform(rng, 0.5, 2.0))
        alpha_mask /= alpha_mask.max() + 1e-6
    top, left = (centre.clip(0, (height - 1, width - 1)) - len(alpha_mask) // 2).astype(int)
    window = np.s_[max(top, 0) : min(top + len(alpha_mask), height), max(left, 0) : min(left + len(alpha_mask), width)]
    alpha_mask = alpha_mask[
        window[0].start - top : window[0].stop - top, window[1].start - left : window[1].stop - left
    ]
    return DefectRegion(crop, window, alpha_mask[..., None] + np.float32(1e-6), layer, rng)
