"""Measures how much higher clean pattern scores when the frames are noisier, as at a lower dose."""

from collections.abc import Sequence

import numpy as np

from simref.backends.base import Backend
from simref.calibration.augmentation.drift import NOISE_DRIFT_LIMIT, Drift
from simref.calibration.data.layer_statistics import LayerStatistics
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.fitting.evidence import compute_clean_scores
from simref.calibration.fitting.thresholds import sample_view, select_drift_samples
from simref.quality.checks import QualityLimits
from simref.recipe.noise_compensation import NoiseCompensation

VIEW_COUNT = 24
MAX_FACTOR = 1.3  # bounds the loss of sensitivity where a rough defect is measured as noise


def fit_noise_compensation(
    backend: Backend,
    samples: Sequence[CalibrationSample],
    layer: LayerStatistics,
    limits: QualityLimits,
    rng: np.random.Generator,
) -> NoiseCompensation | None:
    """Return None if the noise of `samples` already spans the drift, or if noise does not raise their scores."""
    drift_samples = select_drift_samples(samples, VIEW_COUNT, rng)

    def measure_views(drift: Drift) -> tuple[list[float], float]:
        views = [sample_view(sample, drift, layer, rng) for sample in drift_samples]
        noise = [result.metrics["noise"] for result in limits.check_frames([(view.pixels, 1.0) for view in views])]
        return noise, float(np.mean([compute_clean_scores(backend, view).max() for view in views]))

    (noise, peak), (drifted_noise, drifted_peak) = measure_views(Drift()), measure_views(NOISE_DRIFT_LIMIT)
    start_noise, end_noise = max(noise), float(np.median(drifted_noise))
    if end_noise <= start_noise or drifted_peak <= peak:
        return None
    return NoiseCompensation(start_noise, end_noise, min(drifted_peak / peak, MAX_FACTOR))
