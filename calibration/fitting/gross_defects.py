"""Checks that a recipe detects defects that anyone would see. They are drawn differently from those of training."""

from collections.abc import Callable

import cv2
import numpy as np

from simref.backends.base import Backend
from simref.calibration.augmentation.examples import CropSampler
from simref.calibration.data.layer_statistics import LayerStatistics, apply_gaussian_blur
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.fitting.evidence import run_inference

CROP_SIDE_PX = 256
CASES_PER_KIND = 20
MIN_GROSS_CAPTURE_RATE = 0.75  # of each kind
LINE_VARIANCE_FRACTION = 0.5  # a crop shows lines if its profile along one axis explains this much of its variance

GrossDefectPainter = Callable[[np.ndarray, LayerStatistics, np.random.Generator], np.ndarray | None]


def measure_gross_capture(
    backend: Backend,
    samples: list[CalibrationSample],
    layer: LayerStatistics,
    threshold: float,
    rng: np.random.Generator,
) -> dict[str, float]:
    """Return the capture rate of each kind of gross defect that applies to the layer, in crops of `samples`."""
    side = min(CROP_SIDE_PX, max(min(sample.pixels.shape[:2]) for sample in samples))
    sampler, capture_rates = CropSampler(samples, layer), {}
    for kind, paint in PAINTERS.items():
        crops = [sampler.sample_crop((side, side), rng) for _ in range(CASES_PER_KIND)]
        cases = [
            CalibrationSample(kind, pixels.clip(0, 1).astype(np.float32), captured_reference=crop.captured_reference)
            for crop in crops
            if (pixels := paint(crop.pixels, layer, rng)) is not None
        ]
        if len(cases) >= CASES_PER_KIND / 2:
            scores = [tiled_frame.cells[-1].max() for tiled_frame in run_inference(backend, cases)]
            capture_rates[kind] = float(np.mean(np.greater(scores, threshold)))
    return capture_rates


def _paint_particle(pixels: np.ndarray, layer: LayerStatistics, rng: np.random.Generator) -> np.ndarray:
    """Paint a ragged disc of about 50 px, mottled from black to white so that it differs from any layer."""
    side = len(pixels)
    radius = min(25, side // 3)
    centre_y, centre_x = rng.integers(radius, side - radius, 2)
    y, x = np.ogrid[:side, :side]
    ripple, mottle = (
        cv2.resize(rng.standard_normal((side // length_px + 2,) * 2), (side, side), interpolation=cv2.INTER_CUBIC)
        for length_px in (12, 5)
    )
    is_covered = np.hypot(x - centre_x, y - centre_y) < radius * (1 + 0.15 * ripple.clip(-2, 2))
    fill = (0.6 + 0.4 * mottle)[..., None]
    if layer.is_binary:
        fill = np.where(fill > 0.6, layer.bright_level, layer.dark_level)
    return np.where(is_covered[..., None], fill, pixels)


def _paint_missing_line(pixels: np.ndarray, layer: LayerStatistics, rng: np.random.Generator) -> np.ndarray | None:
    """Level one pitch of a periodic line pattern along its whole length, which removes a line or merges two."""
    smooth = apply_gaussian_blur(pixels, 2.0)
    variances = [smooth.mean(axis).var() for axis in (1, 0)]
    if not layer.is_periodic or max(variances) < LINE_VARIANCE_FRACTION * smooth.var():
        return None
    width = min(round(1.2 * layer.pitch_px), len(pixels) // 2)
    start = int(rng.integers(len(pixels) - width))
    return _level_band(pixels, int(np.argmax(variances)), slice(start, start + width), rng)


def _paint_missing_pattern(pixels: np.ndarray, layer: LayerStatistics, rng: np.random.Generator) -> np.ndarray | None:
    """Level half of a periodic pattern, as if it had not been etched."""
    if not layer.is_periodic or len(pixels) < 2 * layer.pitch_px:
        return None
    return _level_band(pixels, int(rng.integers(2)), slice(len(pixels) // 2), rng)


def _level_band(pixels: np.ndarray, axis: int, band: slice, rng: np.random.Generator) -> np.ndarray:
    """Replace the pattern in `band` along `axis` with its dark or its bright level, and keep the noise."""
    smooth, alpha_mask = apply_gaussian_blur(pixels, 1.0), np.zeros((*pixels.shape[:2], 1), np.float32)
    alpha_mask.swapaxes(0, axis)[band] = 1
    level = np.quantile(smooth, rng.choice((0.15, 0.8)), axis=(0, 1))
    return pixels + apply_gaussian_blur(alpha_mask, 1.5) * (level - smooth)


PAINTERS: dict[str, GrossDefectPainter] = {
    "large particle": _paint_particle,
    "missing line": _paint_missing_line,
    "missing pattern": _paint_missing_pattern,
}
