"""Fine-tunes a recipe on the frames that it flagged wrongly and on the labelled defects that it missed."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from msgspec.structs import replace as replace_fields

from simref.backends.base import Backend
from simref.calibration.data.dataset import CalibrationDataset, load_dataset
from simref.calibration.data.layer_statistics import measure_layer
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.data.sources import FrameEntry
from simref.calibration.data.stored_frames import merge_datasets
from simref.calibration.finalisation import RecipeBuilder
from simref.calibration.fitting.evidence import compute_clean_scores
from simref.calibration.fitting.quality_limits import fit_quality_limits
from simref.calibration.fitting.tails import find_peak_mask
from simref.core.care_areas import box_to_slices, pad_box
from simref.core.errors import FrameError
from simref.core.frame import Box, Frame
from simref.evaluation.comparison import Change, FalseAlarmChange
from simref.inspection.bit_depth import infer_full_scale, match_channels
from simref.inspection.inspector import Inspector
from simref.io.databar import find_image_area
from simref.networks.graphs import load_networks
from simref.recipe.graph_spec import SCORE_STRIDE_PX
from simref.recipe.manifest import FORMAT_VERSION, Recipe
from simref.recipe.network_spec import DEFAULT_NETWORKS

log = logging.getLogger(__name__)

MIN_UNLEARNED_POINT_COUNT = 8  # enough for the sampler to take its largest fraction of crops around marked points
NUISANCE_THRESHOLD_RATIO = 0.9  # peaks above this fraction of the threshold are likely future false alarms
IGNORE_MARGIN_PX = 8  # around the box of a detection of a nuisance class
INHERITED_SETTINGS = (
    "false_alarm_rate",
    "min_defect_px",
    "care",
    "pixel_size_nm",
    "pixel_aspect_ratio",
    "image_area",
    "generator",
    "levels",
    "imaging",
)


class FineTuner:
    """Trains the networks of the recipe of `old` on its `stored` frames and on `entries`."""

    def __init__(
        self,
        old: Inspector,
        reclassified: Inspector,
        stored: CalibrationDataset,
        entries: Sequence[FrameEntry],
        seed: int,
        progress: bool,
    ) -> None:
        """`reclassified` has the networks of `old` and the new recipe's classes. Training ignores its nuisances."""
        self._old_recipe, self._seed, self._progress = old.recipe, seed, progress
        self._rng = np.random.default_rng(seed)
        self._layer = measure_layer(stored.get_unlabelled_pixels())
        self._reviewed = _load_reviewed_frames(entries, reclassified, self._rng, progress) if entries else None
        self.stored = supersede_samples(stored, self._reviewed.train) if self._reviewed else stored
        self._networks = load_networks(old.recipe)
        self._networks.spec = replace_fields(
            self._networks.spec, fusion=DEFAULT_NETWORKS.fusion, window_sizes=DEFAULT_NETWORKS.window_sizes
        )
        self._settings = {name: getattr(old.recipe.manifest, name) for name in INHERITED_SETTINGS}
        if old.recipe.manifest.format < FORMAT_VERSION:  # it lacks some of the present limits
            self._settings["imaging"] = fit_quality_limits(self._build_dataset([]).get_unlabelled_pixels())
        self._total_steps, self._round_count = _get_total_steps(old.recipe), 0

    def train_round(self, directory: Path, steps: int, unlearned: Sequence[Change]) -> None:
        """Continue training for `steps`, and write the recipe, without classes, to `directory`."""
        self._round_count += 1
        if self._reviewed is not None:
            samples = [_stop_ignoring_false_alarms(sample, unlearned) for sample in self._reviewed.train]
            self._reviewed = replace(self._reviewed, train=samples)
        dataset = self._build_dataset(unlearned)
        builder = RecipeBuilder(
            directory, directory.name, self._networks, dataset, self._layer, self._settings, self._rng, self._progress
        )
        provenance = {
            "steps": steps,
            "rounds": self._round_count,
            "seed": self._seed,
            "updates": self._old_recipe.sha256,
        }
        builder.build(steps, self._total_steps, provenance)
        self._total_steps = _get_total_steps(Recipe.load(directory))

    def _build_dataset(self, unlearned: Sequence[Change]) -> CalibrationDataset:
        """Merge the frames, and give `unlearned` as much weight in sampling as all other marked points together."""
        if self._reviewed is None:
            return self.stored
        samples = self._reviewed.train
        if unlearned:
            point_count = sum(len(sample.list_marked_points()) for sample in self.stored.train + samples)
            repeat_count = math.ceil(max(point_count, MIN_UNLEARNED_POINT_COUNT) / len(unlearned))
            samples = [_mark_unlearned(sample, unlearned, repeat_count) for sample in samples]
        return merge_datasets(self.stored, replace(self._reviewed, train=samples))


def supersede_samples(stored: CalibrationDataset, reviewed: Sequence[CalibrationSample]) -> CalibrationDataset:
    """Drop the stored training samples that `reviewed` repeats, and relabel the held-out ones.

    Otherwise a defect that is labelled now would also be trained on as clean pattern.
    """

    def find_repetition(sample: CalibrationSample) -> CalibrationSample | None:
        box = (*sample.origin, sample.pixels.shape[1], sample.pixels.shape[0])
        for candidate in reviewed:
            crop = candidate.crop(*box_to_slices(box, candidate.origin))
            if crop.pixels.shape == sample.pixels.shape and all(
                np.allclose(crop.pixels[rows], sample.pixels[rows], rtol=0, atol=1 / 65535)
                for rows in (slice(1), slice(None))  # the first row rejects most candidates quickly
            ):
                return crop
        return None

    def relabel_sample(sample: CalibrationSample) -> CalibrationSample:
        if (repetition := find_repetition(sample)) is None:
            return sample
        mask = repetition.mask if repetition.mask is not None and repetition.mask.any() else None
        return replace(sample, mask=mask, ignore_mask=repetition.ignore_mask)

    train = [sample for sample in stored.train if find_repetition(sample) is None]
    return replace(stored, train=train, held_out=[relabel_sample(sample) for sample in stored.held_out])


def _get_total_steps(recipe: Recipe) -> int:
    return recipe.manifest.calibration.get("total_steps", recipe.manifest.calibration["steps"])


def _mark_unlearned(sample: CalibrationSample, unlearned: Sequence[Change], repeat_count: int) -> CalibrationSample:
    (left, top), (height, width) = sample.origin, sample.pixels.shape[:2]
    centres = [change.centre for change in unlearned if change.frame_id == sample.name]
    points = tuple((x, y) for x, y in centres if 0 <= x - left < width and 0 <= y - top < height)
    return replace(sample, unlearned_points=points * repeat_count)


def _ignore_boxes(sample: CalibrationSample, boxes: Sequence[Box]) -> CalibrationSample:
    """`boxes` are in frame pixels."""
    ignore_mask = np.zeros(sample.pixels.shape[:2], bool)
    for box in boxes:
        ignore_mask[box_to_slices(box, sample.origin)] = True
    return replace(sample, ignore_mask=ignore_mask if ignore_mask.any() else None)


def _stop_ignoring_false_alarms(sample: CalibrationSample, unlearned: Sequence[Change]) -> CalibrationSample:
    """Return `sample` without the ignored regions in which the last round's recipe reported a defect.

    The classifier does not filter those, so they must be learned as clean pattern.
    """
    if sample.ignore_mask is None:
        return sample
    ignore_mask, regions = sample.ignore_mask, cv2.connectedComponents(sample.ignore_mask.view(np.uint8))[1]
    for change in unlearned:
        if isinstance(change, FalseAlarmChange) and change.frame_id == sample.name and change.box:
            ignore_mask = ignore_mask & ~np.isin(regions, regions[box_to_slices(change.box, sample.origin)])
    return replace(sample, ignore_mask=ignore_mask if ignore_mask.any() else None)


def _find_nuisance_boxes(entries: Sequence[FrameEntry], inspector: Inspector) -> dict[str, list[Box]]:
    """Return the padded boxes of the detections of nuisance classes, by frame name."""
    boxes_by_name: dict[str, list[Box]] = {}
    if any(defect_class.nuisance for defect_class in inspector.recipe.manifest.classes):
        for entry in entries:
            frame, _ = entry.read_frame_and_mask()
            nuisances = inspector.inspect(frame).nuisances
            boxes_by_name[entry.name] = [pad_box(each.box, IGNORE_MARGIN_PX, frame.pixels.shape) for each in nuisances]
    return boxes_by_name


def _load_reviewed_frames(
    entries: Sequence[FrameEntry], inspector: Inspector, rng: np.random.Generator, progress: bool
) -> CalibrationDataset:
    """Read `entries`, ignore the detections of nuisance classes, and mark the other unlabelled ones as nuisances."""
    manifest = inspector.recipe.manifest
    dataset = load_dataset(
        entries, rng, progress=progress, validate_frame=lambda frame: _validate_frame(frame, inspector)
    )
    threshold = manifest.tails.fused.compute_threshold(dataset.frame_area_px, manifest.false_alarm_rate)
    loaded_names = {sample.name for sample in dataset.train}
    boxes_by_name = _find_nuisance_boxes([entry for entry in entries if entry.name in loaded_names], inspector)
    if box_count := sum(map(len, boxes_by_name.values())):
        log.info("training ignores %d detections of nuisance classes, so that they are still counted", box_count)
    samples = [_ignore_boxes(sample, boxes_by_name.get(sample.name, ())) for sample in dataset.train]
    samples = [_mark_nuisances(sample, manifest.channels, inspector.backend, threshold) for sample in samples]
    point_count = sum(len(sample.list_marked_points()) for sample in samples)
    log.info("fine-tuning on %d marked points in %d frames", point_count, dataset.frames_read)
    return replace(dataset, train=samples)


def _validate_frame(frame: Frame, inspector: Inspector) -> Frame:
    """Raise FrameError if the recipe cannot inspect `frame`; otherwise return it with the bit depth of inspection."""
    manifest = inspector.recipe.manifest
    if manifest.reference == "simulated" and frame.reference is not None:
        raise FrameError(f'recipe "{inspector.recipe.name}" was calibrated without captured references; omit them')
    if (result := inspector.inspect(frame)).verdict == "uninspectable":
        raise FrameError(result.reason)
    image_area = find_image_area(frame, manifest.image_area)
    pixels = match_channels(frame.pixels[box_to_slices(image_area)], manifest.channels, inspector.recipe.name)
    return replace(
        frame, image_area=image_area, bits=infer_full_scale(pixels, frame.bits, manifest.levels).bit_length()
    )


def _mark_nuisances(
    sample: CalibrationSample, channel_count: int, backend: Backend, threshold: float
) -> CalibrationSample:
    sample = sample.with_channel_count(channel_count)
    fused_scores = compute_clean_scores(backend, sample)
    peaks = np.argwhere((fused_scores > NUISANCE_THRESHOLD_RATIO * threshold) & find_peak_mask(fused_scores))
    points = peaks[:, ::-1] * SCORE_STRIDE_PX + SCORE_STRIDE_PX // 2 + sample.origin
    return replace(sample, nuisances=tuple((x, y) for x, y in points.tolist()))
