"""Training examples: crops of clean frames, with synthetic defects and drift."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from torch import Tensor

from simref.calibration.augmentation.drift import (
    apply_random_symmetry,
    sample_drift,
    sample_edge_roughness,
    sample_line_width_change,
)
from simref.calibration.augmentation.synthetic_defects import add_synthetic_defect
from simref.calibration.data.layer_statistics import LayerStatistics, denoise_image
from simref.calibration.data.samples import CalibrationSample, Point

BATCH_PIXELS = 6 * 128 * 128
# In a small crop, the generator's coarsest stage always sees the padding. Without some large crops, it errs in the
# interior of a frame.
LARGE_CROP_PX, LARGE_CROP_FRACTION = 272, 0.2
PIXELS_PER_DEFECT = 6000
MAX_MARKED_CROP_FRACTION = 0.4  # maximum fraction of crops that are taken around labelled defects and nuisances


@dataclass(frozen=True, slots=True, eq=False)
class TrainingExample:
    frame: np.ndarray  # (h, w, c), with the synthetic defects
    clean: np.ndarray  # `frame` without the synthetic defects
    target: np.ndarray  # `clean`, denoised
    weight: np.ndarray  # (h, w): 0 outside defects; higher in small ones, so that every defect affects the loss
    valid_mask: np.ndarray  # (h, w): 0 at labels of either kind, where the clean pattern is unknown, and 1 elsewhere
    captured_reference: np.ndarray | None
    ignore_mask: np.ndarray | None = None  # as in CalibrationSample


def make_example(
    sample: CalibrationSample,
    layer: LayerStatistics,
    rng: np.random.Generator,
    defect_count: int,
    strength: float = 1.0,
) -> TrainingExample:
    crop, target = sample.pixels, denoise_image(sample.pixels, layer.correlated_noise_std)
    for sample_change in (sample_line_width_change, sample_edge_roughness):
        if not layer.is_binary and rng.random() < 0.4 * strength:
            change = sample_change(target, rng)
            crop, target = crop + change, target + change
    frame, weight = crop.copy(), np.zeros(crop.shape[:2], np.float32)
    if sample.mask is not None:
        _, component_labels, stats, _ = cv2.connectedComponentsWithStats(sample.mask.astype(np.uint8))
        weight[sample.mask] = _compute_pixel_weight(stats[component_labels[sample.mask], cv2.CC_STAT_AREA])
    for _ in range(defect_count):
        if defect := add_synthetic_defect(frame, target, layer, rng):
            window, mask = defect
            weight[window][mask] = _compute_pixel_weight(mask.sum())
    # As in inspection, pixels that the captured reference does not cover fall back to the simulated reference.
    reference = sample.captured_reference
    references = [] if reference is None else [np.where(np.isnan(reference), target, reference)]
    frame, clean, target, *references = sample_drift(rng, strength).apply(
        [frame, crop], [target, *references], layer, rng
    )
    valid_mask = (~sample.dilate_labels(2)).astype(np.float32)
    reference = references[0] if references else None
    return TrainingExample(frame, clean, target, weight, valid_mask, reference, sample.ignore_mask)


def _compute_pixel_weight(area_px: np.ndarray) -> np.ndarray:
    return area_px**-0.7


def to_tensor(images: Sequence[np.ndarray]) -> Tensor:
    """Stack N × (h, w[, c]) into (N, c, h, w), in channels-last memory format."""
    return torch.from_numpy(np.stack([np.atleast_3d(image) for image in images])).permute(0, 3, 1, 2)


class CropSampler:
    """Draws random crops and training examples from one layer's samples."""

    def __init__(self, samples: Sequence[CalibrationSample], layer: LayerStatistics) -> None:
        self.samples, self.layer = samples, layer
        areas_px = [sample.area_px for sample in samples]
        self._area_fractions = np.array(areas_px) / sum(areas_px)
        self._shorter_sides = np.array([min(sample.pixels.shape[:2]) for sample in samples])
        large_side = min(LARGE_CROP_PX, int(self._shorter_sides.max()))
        self.large_shape = large_side, large_side
        self._marked_points = [(sample, point) for sample in samples for point in sample.list_marked_points()]

    def sample_shape(self, rng: np.random.Generator) -> tuple[int, int]:
        """Return a crop's (height, width), a few pitches on each side.

        Odd sizes train every border alignment. The set of sizes is small, to bound torch's per-shape cache.
        """
        max_side = int(rng.choice(self._shorter_sides, p=self._area_fractions))
        side = 32 * round(np.clip(3.3 * self.layer.pitch_px, 128, 192) / 32)
        height, width = ((side, side), (side - 3, side + 1), (side + 10, side - 14), (side - 15, side + 7))[
            rng.integers(4)
        ]
        return min(height, max_side), min(width, max_side)

    def sample_crop(self, shape: tuple[int, int], rng: np.random.Generator) -> CalibrationSample:
        crop = self._sample_marked_crop(max(shape), rng) or self._sample_high_variance_crop(max(shape), rng)
        return apply_random_symmetry(crop, self.layer, rng).map_images(
            lambda image: np.ascontiguousarray(image[: shape[0], : shape[1]])
        )

    def sample_examples(
        self, shape: tuple[int, int], example_count: int, rng: np.random.Generator
    ) -> list[TrainingExample]:
        typical_defect_count = math.prod(shape) / PIXELS_PER_DEFECT
        return [
            make_example(
                self.sample_crop(shape, rng), self.layer, rng, int(rng.uniform(0, 2 * typical_defect_count + 0.5))
            )
            for _ in range(example_count)
        ]

    def sample_batch(self, rng: np.random.Generator) -> list[TrainingExample]:
        shape = self.large_shape if rng.random() < LARGE_CROP_FRACTION else self.sample_shape(rng)
        return self.sample_examples(shape, max(2, round(BATCH_PIXELS / math.prod(shape))), rng)

    def _sample_marked_crop(self, side: int, rng: np.random.Generator) -> CalibrationSample | None:
        probability = min(0.15 * math.sqrt(len(self._marked_points)), MAX_MARKED_CROP_FRACTION)
        if not self._marked_points or rng.random() > probability:
            return None
        sample, point = self._marked_points[rng.integers(len(self._marked_points))]
        x, y = np.subtract(point, rng.integers(side // 8, side - side // 8, 2))
        return _crop_square(sample, (x, y), side) if min(sample.pixels.shape[:2]) >= side else None

    def _sample_high_variance_crop(self, side: int, rng: np.random.Generator) -> CalibrationSample:
        """Return the higher-variance of one or two random crops: a sparse layer's empty areas need little training."""
        candidates = [self._sample_random_crop(side, rng) for _ in range(rng.integers(1, 3))]
        return max(candidates, key=lambda crop: crop.pixels[::4, ::4].std())

    def _sample_random_crop(self, side: int, rng: np.random.Generator) -> CalibrationSample:
        weights = self._area_fractions * (self._shorter_sides >= side)
        sample = self.samples[rng.choice(len(self.samples), p=weights / weights.sum())]
        is_resizable = not sample.has_labels and sample.captured_reference is None and not self.layer.is_binary
        zoom = rng.uniform(0.93, 1.07) if rng.random() < 0.2 and is_resizable else 1.0
        source_side = min(round(side * zoom), *sample.pixels.shape[:2])
        # The corner is drawn from a wider range and clamped; otherwise the frame's border would be undersampled.
        y, x = (
            int(rng.integers(-source_side // 4, length - source_side + source_side // 4 + 1))
            for length in sample.pixels.shape[:2]
        )
        crop = _crop_square(sample, (x, y), source_side)
        if source_side == side:
            return crop
        return replace(
            crop, pixels=np.atleast_3d(cv2.resize(crop.pixels, (side, side), interpolation=cv2.INTER_LANCZOS4))
        )


def _crop_square(sample: CalibrationSample, corner: Point, side: int) -> CalibrationSample:
    """Crop a square of `side` px at `corner`, shifted if necessary to lie inside `sample`."""
    left, top = (
        min(max(start, 0), length - side) for start, length in zip(corner, sample.pixels.shape[1::-1], strict=True)
    )
    return sample.crop(slice(top, top + side), slice(left, left + side))
