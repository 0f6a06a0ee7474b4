"""Measures a recipe's capture rate on synthetic defects in held-out pattern, before the recipe is written."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np
from torch import Tensor

from simref.backends.base import Backend
from simref.calibration.augmentation.examples import CropSampler, TrainingExample, make_example
from simref.calibration.data.layer_statistics import apply_gaussian_blur
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.fitting.evidence import compute_clean_evidence
from simref.core.care_areas import downsample_mask
from simref.networks.fusion import BLOCK_PX, Fusion

DEFECT_COUNT = 240
SIZE_BIN_EDGES_PX = (0, 6, 10, 16, 24, 40, 10_000)
PROBE_COUNT = 12
MIN_CAPTURE_RATE, MIN_HIGH_CONTRAST_CAPTURE_RATE = 0.1, 0.25


@dataclass(frozen=True, slots=True, eq=False)
class SensitivityResult:
    samples: list[CalibrationSample]  # of equal shape, with one synthetic defect each
    sizes: np.ndarray  # each defect's longer side, in pixels
    contrasts: np.ndarray  # each defect's maximum absolute change to the frame
    scores: np.ndarray  # at the defect; normalised so that the threshold is 1.0

    @property
    def capture_rate(self) -> float:
        return float((self.scores > 1).mean())

    @property
    def high_contrast_capture_rate(self) -> float:
        """The capture rate of the 10% of the defects that have the highest contrast."""
        is_high_contrast = self.contrasts >= np.quantile(self.contrasts, 0.9)
        return float((self.scores[is_high_contrast] > 1).mean())

    @property
    def is_below_minimum(self) -> bool:
        """Whether the recipe would report defective wafers as clean.

        Rough texture hides most synthetic defects, so the high-contrast capture rate must be too low as well.
        """
        return self.capture_rate < MIN_CAPTURE_RATE and self.high_contrast_capture_rate < MIN_HIGH_CONTRAST_CAPTURE_RATE

    def count_by_size(self) -> list[dict[str, int]]:
        """Return the defect and detection counts of each non-empty size bin, with the keys of recipe.json."""
        bins = [(low, (self.sizes >= low) & (self.sizes < high)) for low, high in pairwise(SIZE_BIN_EDGES_PX)]
        return [
            {"from_px": low, "implants": int(in_bin.sum()), "caught": int((self.scores[in_bin] > 1).sum())}
            for low, in_bin in bins
            if in_bin.any()
        ]

    def find_min_detected_size(self) -> int | None:
        """Return the size in pixels from which most defects are detected, faint ones included, or None."""
        rows = self.count_by_size()
        sizes = [row["from_px"] for row in rows if 2 * row["caught"] > row["implants"]]
        return max(min(sizes), int(self.sizes.min())) if sizes else None

    def select_probe_frames(self) -> np.ndarray:
        """Return as uint16 the frames nearest the threshold, where an error would flip a verdict, and both extremes."""
        nearest_indices = np.argsort(np.abs(self.scores - 1))[: PROBE_COUNT - 2]
        frames = [
            self.samples[index].pixels for index in (*nearest_indices, self.scores.argmin(), self.scores.argmax())
        ]
        return (np.stack(frames) * 65535).round().astype(np.uint16)


def sample_test_defects(sampler: CropSampler, rng: np.random.Generator) -> list[TrainingExample]:
    """Return crops of equal shape, with one synthetic defect each and little drift."""
    shape = sampler.sample_shape(rng)
    examples = [
        make_example(sampler.sample_crop(shape, rng), sampler.layer, rng, 1, strength=0) for _ in range(DEFECT_COUNT)
    ]
    return [example for example in examples if example.weight.any()]


def compute_defect_evidence(backend: Backend, defects: Sequence[TrainingExample]) -> list[tuple[Tensor, np.ndarray]]:
    """Return each example's block evidence, and the mask of its defect's blocks."""
    evidence = compute_clean_evidence(backend, [convert_to_sample(example) for example in defects])
    return [
        (maps, downsample_mask(example.weight > 0, BLOCK_PX)) for maps, example in zip(evidence, defects, strict=True)
    ]


def measure_sensitivity(
    fusion: Fusion,
    defects: Sequence[TrainingExample],
    defect_evidence: Sequence[tuple[Tensor, np.ndarray]],
    threshold: float,
) -> SensitivityResult:
    scores = [float(fusion.score_blocks(maps)[0, -1, mask].max()) for maps, mask in defect_evidence]
    sizes = [max(cv2.boundingRect((example.weight > 0).view(np.uint8))[2:]) for example in defects]
    contrasts = [np.abs(apply_gaussian_blur(example.frame - example.clean, 1.5)).max() for example in defects]
    samples = [convert_to_sample(example) for example in defects]
    return SensitivityResult(samples, np.array(sizes), np.array(contrasts), np.array(scores) / threshold)


def convert_to_sample(example: TrainingExample) -> CalibrationSample:
    return CalibrationSample("synthetic defect", example.frame, captured_reference=example.captured_reference)
