"""Fits the fusion and the thresholds on views of the clean calibration frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from simref.backends.base import Backend
from simref.calibration.augmentation.drift import DRIFT_LIMITS, Drift, apply_random_symmetry, sample_drift
from simref.calibration.data.dataset import CalibrationDataset
from simref.calibration.data.layer_statistics import LayerStatistics
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.fitting.evidence import LABEL_RADIUS_PX, compute_clean_evidence
from simref.calibration.fitting.fusion_fit import LOGIT_SCALE, SEGMENTER_INDEX, CleanMaps, fit_fusion
from simref.calibration.fitting.tails import TailFit, find_outliers
from simref.networks.fusion import Fusion, reduce_to_cells

TARGET_FIT_AREA_PX = 110_000_000
MAX_VIEWS = 4
MIN_FRAMES_WITHOUT_DRIFT = 16  # fewer frames do not show the instrument's variation, so their views get drift
DRIFT_VIEW_COUNT = 24  # for each of DRIFT_LIMITS
DRIFT_VIEW_SIDE_PX = 512
# With fewer frames, the generator makes errors on new frames that it never makes on its training frames, and the
# difference detector would flag them. A large frame counts as several of `NOMINAL_FRAME_PX`.
FULL_TRUST_FRAME_COUNT = 6
NOMINAL_FRAME_PX = 512 * 512


@dataclass(frozen=True, slots=True, eq=False)
class ThresholdFit:
    fits: list[TailFit]  # in the channel order of the `cells` tensor
    fused_cells: list[tuple[CalibrationSample, np.ndarray]]  # of every sample in the dataset, without augmentation


@torch.no_grad()
def fit_thresholds(
    fusion: Fusion,
    backend: Backend,
    dataset: CalibrationDataset,
    layer: LayerStatistics,
    defects: Sequence[tuple[Tensor, np.ndarray]],
    rng: np.random.Generator,
) -> ThresholdFit:
    """Set the buffers of `fusion`, and fit the tails of its maps.

    `backend` must run the graphs of `bypass_fusion`. `defects` are as `fit_fusion` takes them.
    """
    evidence = dict(zip(dataset.samples, compute_clean_evidence(backend, dataset.samples), strict=True))
    defective_samples = find_defective_samples(evidence)
    held_out, train = (
        [sample for sample in split if sample not in defective_samples] or split
        for split in (dataset.held_out, dataset.train)
    )
    # The networks are not equivariant to flips and transposition, so each view adds information to the fit.
    view_count = min(max(TARGET_FIT_AREA_PX // sum(sample.area_px for sample in dataset.samples), 1), MAX_VIEWS)
    has_few_frames = dataset.distinct_frame_count < MIN_FRAMES_WITHOUT_DRIFT

    def compute_view_evidence(samples: list[CalibrationSample]) -> list[Tensor]:
        view_evidence = [evidence[sample] for sample in samples]
        for _ in range(view_count - 1):
            views = [
                sample_view(sample, sample_drift(rng, 0.5) if has_few_frames else Drift(), layer, rng)
                for sample in samples
            ]
            view_evidence += compute_clean_evidence(backend, views)
        return view_evidence

    areas_px = _compute_clean_area(held_out), _compute_clean_area(train)
    clean = CleanMaps(compute_view_evidence(held_out), compute_view_evidence(train), areas_px, view_count)
    # Training samples too, because the held-out strips of a few frames have no interior.
    drift_samples = select_drift_samples(held_out + train, DRIFT_VIEW_COUNT, rng)
    drifted = [
        compute_clean_evidence(backend, [sample_view(sample, drift, layer, rng) for sample in drift_samples])
        for drift in DRIFT_LIMITS
    ]
    frame_count = dataset.distinct_frame_count * max(dataset.frame_area_px / NOMINAL_FRAME_PX, 1)
    difference_trust = min(frame_count / FULL_TRUST_FRAME_COUNT, 1)
    fits = fit_fusion(fusion, clean, drifted, defects, dataset.frame_area_px, difference_trust)
    fused_cells = [
        (sample, reduce_to_cells(fusion.score_blocks(maps))[0, -1].numpy()) for sample, maps in evidence.items()
    ]
    return ThresholdFit(fits, fused_cells)


def find_defective_samples(evidence: dict[CalibrationSample, Tensor]) -> set[CalibrationSample]:
    """Return the samples with a real defect, by the segmenter alone: the other detectors also flag rare pattern."""
    samples = list(evidence)
    logits = [reduce_to_cells(maps)[0, SEGMENTER_INDEX].numpy() for maps in evidence.values()]
    median_logit = np.median(np.concatenate([each.ravel() for each in logits]))
    score_maps, areas_px = [each - median_logit for each in logits], [sample.area_px for sample in samples]
    return {samples[index] for index in find_outliers(score_maps, areas_px, LOGIT_SCALE)}


def _compute_clean_area(samples: Sequence[CalibrationSample]) -> int:
    area_px = sum(sample.area_px - np.count_nonzero(sample.dilate_labels(LABEL_RADIUS_PX)) for sample in samples)
    return max(int(area_px), 1)


def select_drift_samples(
    samples: Sequence[CalibrationSample], count: int, rng: np.random.Generator
) -> list[CalibrationSample]:
    """Return `count` crops of bounded size, which repeat only if there are fewer `samples`."""
    return [
        samples[index].crop(slice(DRIFT_VIEW_SIDE_PX), slice(DRIFT_VIEW_SIDE_PX))
        for index in np.resize(rng.permutation(len(samples)), count).tolist()
    ]


def sample_view(
    sample: CalibrationSample, drift: Drift, layer: LayerStatistics, rng: np.random.Generator
) -> CalibrationSample:
    sample = apply_random_symmetry(sample, layer, rng)
    references = [] if sample.captured_reference is None else [sample.captured_reference]
    pixels, *references = drift.apply([sample.pixels], references, layer, rng)
    return replace(sample, pixels=pixels, captured_reference=references[0] if references else None)
