"""Compares an updated recipe with the old one: on the given frames, on the stored ones, and on synthetic defects."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import cv2
import numpy as np

from simref.calibration.augmentation.examples import CropSampler, TrainingExample
from simref.calibration.data.crop_detections import detect_in_crop
from simref.calibration.data.dataset import CalibrationDataset
from simref.calibration.data.layer_statistics import measure_layer
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.data.sources import FrameEntry
from simref.calibration.fitting.evidence import run_inference
from simref.calibration.fitting.sensitivity import convert_to_sample, sample_test_defects
from simref.classification.classifier import DefectClassifier
from simref.core.care_areas import box_to_slices, downsample_mask
from simref.core.frame import Frame
from simref.evaluation.comparison import Change, ComparisonCase, DefectChange, FrameComparison, SyntheticComparison
from simref.evaluation.dataset import UNNAMED_KIND
from simref.inspection.inspector import Inspector
from simref.recipe.graph_spec import SCORE_STRIDE_PX

SYNTHETIC_SEED = 20  # fixed, so that a comparison can be repeated; it differs from the default training seed
MAX_HELD_OUT_AREA_PX = 16_000_000  # bounds the time: 61 frames of 512×512


def list_given_cases(entries: Sequence[FrameEntry]) -> list[ComparisonCase]:
    def read_frame_and_mask(entry: FrameEntry) -> tuple[Frame, np.ndarray]:
        frame, mask = entry.read_frame_and_mask()
        return frame, np.zeros(frame.pixels.shape[:2], bool) if mask is None else mask

    return [ComparisonCase(entry.name, UNNAMED_KIND, partial(read_frame_and_mask, entry)) for entry in entries]


def list_stored_cases(dataset: CalibrationDataset) -> list[ComparisonCase]:
    """List the defects and the nuisances that the old recipe was taught, and its held-out samples."""
    cumulative_areas_px = np.cumsum([sample.area_px for sample in dataset.held_out])
    samples = [sample for sample in dataset.train if sample.list_marked_points()]
    samples += dataset.held_out[: np.searchsorted(cumulative_areas_px, MAX_HELD_OUT_AREA_PX) + 1]
    return [
        ComparisonCase(f"{sample.name} (stored sample {index})", UNNAMED_KIND, partial(_restore_frame, sample))
        for index, sample in enumerate(samples)
    ]


def _restore_frame(sample: CalibrationSample) -> tuple[Frame, np.ndarray]:
    """Put `sample` at its origin in an empty frame, so that care areas and reported boxes are in frame pixels."""
    (x, y), (height, width) = sample.origin, sample.pixels.shape[:2]
    area = x, y, width, height

    def convert_to_frame_pixels(image: np.ndarray) -> np.ndarray:
        pixels = np.zeros((y + height, x + width, image.shape[2]), np.uint16)
        pixels[box_to_slices(area)] = (np.where(np.isnan(image), sample.pixels, image).clip(0, 1) * 65535).round()
        return pixels

    reference = None if sample.captured_reference is None else convert_to_frame_pixels(sample.captured_reference)
    mask = np.zeros((y + height, x + width), bool)
    if sample.mask is not None:
        mask[box_to_slices(area)] = sample.mask
    return Frame(convert_to_frame_pixels(sample.pixels), bits=16, image_area=area, reference=reference), mask


def compare_synthetic_capture(
    old: Inspector, new: Inspector, dataset: CalibrationDataset
) -> SyntheticComparison | None:
    """Draw defects in the held-out samples of `dataset`, which is the old recipe's, and score them with both recipes.

    A defect that is classified as nuisance is not found. Return None if the new recipe cannot run on those samples.
    """
    old_inputs, new_inputs = ((each.recipe.manifest.channels, each.recipe.manifest.reference) for each in (old, new))
    if old_inputs != new_inputs:
        return None
    sampler = CropSampler(dataset.held_out, measure_layer(dataset.get_unlabelled_pixels()))
    defects = sample_test_defects(sampler, np.random.default_rng(SYNTHETIC_SEED))
    was_detected, is_detected = (_detect_defects(inspector, defects, dataset.frame_area_px) for inspector in (old, new))
    old_names, new_names = _name_nuisances(old, defects, was_detected), _name_nuisances(new, defects, is_detected)
    was_found, is_found = was_detected & (old_names == ""), is_detected & (new_names == "")
    counts = map(np.count_nonzero, (was_found, is_found, is_found & ~was_found, was_found & ~is_found))
    old_found, new_found, gained, lost = map(int, counts)
    return SyntheticComparison(
        len(defects),
        old_found,
        new_found,
        gained,
        lost,
        lost_to_nuisances=int(np.count_nonzero(was_found & (new_names != ""))),
        new_nuisances=dict(Counter(filter(None, new_names.tolist())).most_common()),
    )


def _name_nuisances(inspector: Inspector, defects: Sequence[TrainingExample], is_detected: np.ndarray) -> np.ndarray:
    """Return for each detected defect the nuisance class that filters it, and "" for every other defect."""
    names = np.full(len(defects), "", object)
    if not any(defect_class.nuisance for defect_class in inspector.recipe.manifest.classes):
        return names
    classifier = DefectClassifier.load(inspector.recipe)
    for index in np.flatnonzero(is_detected).tolist():
        planes, masks = detect_in_crop(inspector, _restore_frame(convert_to_sample(defects[index]))[0])
        masks = {each: mask for each, mask in masks.items() if defects[index].weight[box_to_slices(each.box)].any()}
        reported, nuisances = classifier.classify(planes, list(masks), masks.values(), allow_nuisances=True)
        if nuisances and not reported:
            names[index] = nuisances[0].class_name
    return names


def _detect_defects(inspector: Inspector, defects: Sequence[TrainingExample], frame_area_px: int) -> np.ndarray:
    """Return whether each defect is detected, at the threshold of a whole frame and not that of its small crop."""
    threshold = inspector.recipe.manifest.tails.fused.compute_threshold(frame_area_px, inspector.false_alarm_rate)
    tiled_frames = run_inference(inspector.backend, [convert_to_sample(defect) for defect in defects])
    return np.array(
        [
            tiled_frame.cells[-1][downsample_mask(mask, SCORE_STRIDE_PX)].max() > threshold
            and max(cv2.boundingRect(mask.view(np.uint8))[2:]) >= inspector.min_defect_px
            for tiled_frame, mask in zip(tiled_frames, (defect.weight > 0 for defect in defects), strict=True)
        ],
        bool,
    )


def find_unlearned(given_frames: Sequence[FrameComparison], false_alarm_rate: float) -> list[Change]:
    """Return the labelled defects that the new recipe misses, and the false alarms that it should have dropped.

    Those are the old recipe's false alarms that remain, and any on a clean frame. Among many clean frames, the
    fraction `false_alarm_rate` is flagged by design, so that many frames which the old recipe passed are allowed.
    """
    clean_frames = [frame for frame in given_frames if frame.is_clean]
    newly_flagged_count = sum(
        (frame.old_result.verdict, frame.new_result.verdict) == ("clean", "defective") for frame in clean_frames
    )
    is_chance = newly_flagged_count <= false_alarm_rate * len(clean_frames)
    unlearned: list[Change] = []
    for frame in given_frames:
        must_pass = frame.is_clean and not (is_chance and frame.old_result.verdict == "clean")
        unlearned += [defect for defect in frame.defects if defect.change in ("missed", "lost")]
        unlearned += [
            each for each in frame.false_alarms if each.change == "kept" or (each.change == "gained" and must_pass)
        ]
    return unlearned


def is_trainable(change: Change) -> bool:
    """Whether more training could help: it cannot if a setting of the recipe causes the miss."""
    return not (isinstance(change, DefectChange) and change.cause)


def describe_unlearned(change: Change) -> str:
    if not isinstance(change, DefectChange):
        return f"{change.frame_id}: clean pattern at {change.centre} is flagged: its score is {change.new_score:.2f}"
    cause = change.cause or f"its score is {change.new_score:.2f}"
    return f"{change.frame_id}: the defect at {change.centre} is missed: {cause}"
