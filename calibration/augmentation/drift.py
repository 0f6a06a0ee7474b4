"""Defect-free augmentations: the layer's symmetries, process variation and instrument drift."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from simref.calibration.data.layer_statistics import LayerStatistics, apply_gaussian_blur
from simref.calibration.data.samples import CalibrationSample

CROSS_KERNEL = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def apply_random_symmetry(
    sample: CalibrationSample, layer: LayerStatistics, rng: np.random.Generator
) -> CalibrationSample:
    flip_y, flip_x, transpose = rng.random(3) < 0.5

    def transform_image(image: np.ndarray) -> np.ndarray:
        image = image[:: -1 if flip_y else 1, :: -1 if flip_x else 1]
        return np.ascontiguousarray(image.swapaxes(0, 1) if transpose and layer.is_transposable else image)

    return sample.map_images(transform_image)


def sample_line_width_change(denoised: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return an additive change that moves every edge by up to 1 px, as a change of dose does."""
    morphed = cv2.morphologyEx(denoised, cv2.MORPH_DILATE if rng.random() < 0.5 else cv2.MORPH_ERODE, CROSS_KERNEL)
    return (morphed.reshape(denoised.shape) - denoised) * np.float32(rng.random())


def sample_edge_roughness(denoised: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return an additive change that increases edge roughness: a frame's verdict depends on its roughest edge."""
    height, width, _ = denoised.shape
    correlation_length_px = rng.uniform(4, 10)
    knots = rng.standard_normal(
        (int(height / correlation_length_px) + 2, int(width / correlation_length_px) + 2, 2), np.float32
    )
    displacement = cv2.resize(
        knots * np.float32(rng.uniform(0.15, 0.5)), (width, height), interpolation=cv2.INTER_CUBIC
    )
    flags = cv2.INTER_CUBIC | cv2.WARP_RELATIVE_MAP
    return (
        cv2.remap(denoised, displacement, None, flags, borderMode=cv2.BORDER_REPLICATE).reshape(denoised.shape)
        - denoised
    )


@dataclass(frozen=True, slots=True)
class Drift:
    """One state of the instrument, relative to that of the calibration frames."""

    gain: float = 1.0
    offset: float = 0.0  # as a fraction of full scale
    blur_px: float = 0.0
    added_noise: float = 0.0  # as a multiple of the layer's noise

    def apply(
        self, frames: list[np.ndarray], targets: list[np.ndarray], layer: LayerStatistics, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Return `frames + targets` with the blur, gain and offset applied, and with noise added to `frames` only."""
        images = frames + targets
        if self.blur_px:
            images = [apply_gaussian_blur(image, self.blur_px) for image in images]
        if self.added_noise:
            noise = rng.standard_normal(frames[0].shape, np.float32) * np.float32(self.added_noise * layer.noise_std)
            images[: len(frames)] = [image + noise for image in images[: len(frames)]]
        return [(image * np.float32(self.gain) + np.float32(self.offset)).clip(0, 1) for image in images]


NOISE_DRIFT_LIMIT = Drift(added_noise=1.12)  # 1.5 times the noise in all
# The limits of ordinary drift, one at a time. Defocus leaves the detector's noise, so that is added back.
DRIFT_LIMITS = (
    Drift(gain=0.8),
    Drift(gain=1.2),
    Drift(offset=-0.1),
    Drift(offset=0.1),
    NOISE_DRIFT_LIMIT,
    Drift(blur_px=0.7, added_noise=0.9),
)


def sample_drift(rng: np.random.Generator, strength: float = 1.0) -> Drift:
    blur_px = added_noise = 0.0
    if rng.random() < 0.3:
        blur_px, added_noise = 0.3 + 0.6 * strength * rng.random(), rng.random()
    if rng.random() < 0.4:
        added_noise = math.hypot(added_noise, 1.4 * strength * rng.random())
    amplitude = strength * (1.0 if rng.random() < 0.6 else 0.25)
    return Drift(1 + amplitude * rng.uniform(-0.25, 0.25), amplitude * rng.uniform(-0.11, 0.11), blur_px, added_noise)
