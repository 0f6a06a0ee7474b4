"""Random fields, and the image that an SEM forms of a surface with relief."""

import cv2
import numpy as np

from simref.calibration.augmentation.shapes import sample_log_uniform


def sample_smooth_field(shape: tuple[int, ...], length_px: float, rng: np.random.Generator) -> np.ndarray:
    """Return an (h, w) field of about unit variance, with correlation length `length_px`."""
    knots = rng.standard_normal([int(side / length_px) + 2 for side in shape[:2]], np.float32)
    return cv2.resize(knots, shape[1::-1], interpolation=cv2.INTER_CUBIC)


def sample_fractal_field(shape: tuple[int, ...], length_px: float, rng: np.random.Generator) -> np.ndarray:
    """Return the sum of three octaves from `length_px` down, with a random spectral slope and about unit variance."""
    gains = rng.uniform(0.3, 0.9) ** np.arange(3)
    field = np.zeros(shape[:2], np.float32)
    for octave, gain in enumerate((gains / np.linalg.norm(gains)).tolist()):
        field += gain * sample_smooth_field(shape, max(length_px / 2**octave, 1.2), rng)
    return field


def sample_surface(outline: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the height in pixels of a dome or plate over the boolean `outline`, from smooth to granular."""
    depth = cv2.distanceTransform(outline.view(np.uint8), cv2.DIST_L2, 3).clip(0, max(outline.shape))
    radius = max(float(depth.max()), 1.0) * (1.0 if rng.random() < 0.6 else rng.uniform(0.1, 0.6))
    depth = np.minimum(depth, radius)
    height = np.sqrt(depth * (2 * radius - depth)) * rng.uniform(0.4, 1.1)
    if rng.random() < 0.8:
        grain_px = sample_log_uniform(rng, 2.5, 20)
        bumps = sample_fractal_field(outline.shape, grain_px, rng)
        bumps = np.abs(bumps) if rng.random() < 0.6 else bumps  # the creases separate grains
        height += np.minimum(depth, 1) * bumps * grain_px * sample_log_uniform(rng, 0.05, 0.7)
    return height


def render_relief(height: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the change of secondary-electron signal that `height` causes: 0 on flat ground, and of the order of 1.

    Slopes emit more electrons, those that face the detector deliver more of them, and hollows trap them.
    """
    height = cv2.GaussianBlur(height, (0, 0), rng.uniform(0.5, 1.2))
    slope_x, slope_y = (cv2.Sobel(height, cv2.CV_32F, dx, 1 - dx, scale=1 / 8) for dx in (1, 0))
    cosine = 1 / np.sqrt(1 + slope_x**2 + slope_y**2)
    detector_x, detector_y = rng.normal(0, sample_log_uniform(rng, 0.1, 0.9), 2).tolist()
    hollow = np.tanh(np.maximum(cv2.blur(height, (7, 7)) - height, 0))
    emission = rng.uniform(0.2, 1.6) * (1 - cosine) - rng.uniform(0.2, 1.6) * hollow
    return emission + (detector_x * slope_x + detector_y * slope_y) * cosine
