"""Inspects labelled frames with two recipes, and records how each defect and each false alarm changes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from tqdm import tqdm

from simref.core.care_areas import box_to_slices
from simref.core.errors import FrameError
from simref.core.frame import Box, Frame
from simref.core.result import Defect, Result
from simref.evaluation.calibration_frames import CalibrationFrameIndex
from simref.evaluation.dataset import LabelledFrame
from simref.evaluation.matching import Label, LabelRegions, is_near_mask, list_false_detections
from simref.inspection.inspector import Inspector
from simref.offline.tasks import InspectionSettings

SAME_LOCATION_PX = 16  # two recipes have the same false alarm if their masks are this close
SCORE_DIGITS = 3

# The frame and its ground-truth mask. The mask is empty for a clean frame, and None if it is defective and has none.
FrameReader = Callable[[], tuple[Frame, np.ndarray | None]]


class ComparisonCase(NamedTuple):
    """A labelled frame that has not been read yet."""

    frame_id: str
    kind: str
    read_frame_and_mask: FrameReader


class UnreadableFrameError(FrameError):
    """Raised by a `FrameReader` to have the frame reported as not inspected. Any other error ends the comparison."""


class Change(msgspec.Struct, frozen=True, kw_only=True):
    """A location, as each recipe scores it. A score is None if that recipe did not inspect the frame."""

    frame_id: str
    box: Box | None  # None for a defective frame that has no mask
    change: str
    old_score: float | None
    new_score: float | None
    old_class: str | None = None
    new_class: str | None = None

    @property
    def centre(self) -> tuple[int, int]:
        x, y, width, height = self.box or (0, 0, 0, 0)
        return x + width // 2, y + height // 2


class DefectChange(Change, frozen=True, kw_only=True):
    kind: str
    change: Literal["gained", "lost", "found", "missed"]  # the last two are by both recipes
    margin_change: float | None
    cause: str | None = None  # of the new recipe's miss, if it is not a low score


class FalseAlarmChange(Change, frozen=True, kw_only=True):
    change: Literal["gained", "lost", "kept"]


class SyntheticComparison(msgspec.Struct, frozen=True):
    """The capture of both recipes on the same synthetic defects."""

    defects: int
    old_found: int
    new_found: int
    gained: int
    lost: int
    lost_to_nuisances: int = 0  # those of `lost` that the new recipe detects, but classifies as nuisance
    new_nuisances: dict[str, int] = {}  # all that the new recipe classifies as nuisance, by class


@dataclass(frozen=True, slots=True)
class FrameComparison:
    case: ComparisonCase
    old_result: Result  # without `mask` and `reference`
    new_result: Result
    is_clean: bool = False
    is_new_training_frame: bool = False  # the new recipe was trained on it, and the old one was not
    defects: Sequence[DefectChange] = ()
    false_alarms: Sequence[FalseAlarmChange] = ()

    @property
    def is_inspected(self) -> bool:
        return self.old_result.is_inspected and self.new_result.is_inspected


class ScoredFrame(NamedTuple):
    result: Result
    fused: np.ndarray  # the score map; all 0 if the frame was not inspected

    def round_score(self, score: float | None) -> float | None:
        return round(score, SCORE_DIGITS) if score is not None and self.result.is_inspected else None

    def get_box_score(self, box: Box) -> float | None:
        return self.round_score(float(self.fused[box_to_slices(box)].max()))


def list_cases(labelled_frames: Sequence[LabelledFrame], settings: InspectionSettings) -> list[ComparisonCase]:
    def read_frame_and_mask(labelled_frame: LabelledFrame) -> tuple[Frame, np.ndarray | None]:
        truth_mask = labelled_frame.read_truth_mask()
        try:
            frame = labelled_frame.read_frame(settings, truth_mask)
        except FrameError as error:
            raise UnreadableFrameError(str(error)) from error
        if not labelled_frame.defective:
            return frame, np.zeros(frame.pixels.shape[:2], bool)
        return frame, truth_mask if truth_mask is not None and truth_mask.any() else None

    return [
        ComparisonCase(frame.task.frame_id, frame.kind, partial(read_frame_and_mask, frame))
        for frame in labelled_frames
    ]


def score_frame(inspector: Inspector, frame: Frame) -> ScoredFrame:
    try:
        result, score_maps = inspector.inspect_with_maps(frame)
    except FrameError as error:
        result, score_maps = Result(verdict="error", reason=str(error)), {}
    return ScoredFrame(result, score_maps["fused"] if score_maps else np.zeros(frame.pixels.shape[:2], np.float32))


def compare_frames(
    old: Inspector, new: Inspector, cases: Sequence[ComparisonCase], progress: bool = False
) -> list[FrameComparison]:
    old_index, new_index = (CalibrationFrameIndex(inspector.recipe) for inspector in (old, new))

    def compare_case(case: ComparisonCase) -> FrameComparison:
        try:
            frame, truth_mask = case.read_frame_and_mask()
        except UnreadableFrameError as error:
            result = Result(verdict="error", reason=str(error))
            return FrameComparison(case, result, result)
        old_scored, new_scored = score_frame(old, frame), score_frame(new, frame)
        return FrameComparison(
            case,
            old_scored.result.copy_with(mask=None, reference=None),
            new_scored.result.copy_with(mask=None, reference=None),
            is_clean=truth_mask is not None and not truth_mask.any(),
            is_new_training_frame=new_index.contains_frame(frame.pixels) and not old_index.contains_frame(frame.pixels),
            defects=_compare_defects(case, old_scored, new_scored, truth_mask, new.min_defect_px),
            false_alarms=() if truth_mask is None else _compare_false_alarms(case, old_scored, new_scored, truth_mask),
        )

    with ThreadPoolExecutor(new.backend.concurrency) as executor:
        frames = executor.map(compare_case, cases)
        return list(tqdm(frames, "comparing", len(cases), leave=False, unit="frame", disable=not progress))


def _compare_defects(
    case: ComparisonCase, old: ScoredFrame, new: ScoredFrame, truth_mask: np.ndarray | None, min_defect_px: int
) -> list[DefectChange]:
    regions = None if truth_mask is None else LabelRegions(truth_mask)
    old_labels, new_labels = (
        regions.match_labels(scored.result, {"fused": scored.fused}) if regions else [_label_whole_frame(scored)]
        for scored in (old, new)
    )
    changes = []
    for old_label, new_label in zip(old_labels, new_labels, strict=True):
        was_found, is_found = ("fused" in label.found_by for label in (old_label, new_label))
        old_score, new_score = old.round_score(old_label.defect.score), new.round_score(new_label.defect.score)
        has_scores = old_score is not None and new_score is not None
        changes.append(
            DefectChange(
                frame_id=case.frame_id,
                kind=case.kind,
                box=new_label.defect.box if regions else None,
                change=("found" if was_found else "gained") if is_found else ("lost" if was_found else "missed"),
                old_score=old_score,
                new_score=new_score,
                margin_change=new.round_score(new_label.defect.score - old_label.defect.score) if has_scores else None,
                old_class=old_label.detection.class_name if old_label.detection else None,
                new_class=new_label.detection.class_name if new_label.detection else None,
                cause=None if is_found else _find_miss_cause(new_label, new.result, min_defect_px),
            )
        )
    return changes


def _label_whole_frame(scored: ScoredFrame) -> Label:
    """Treat a defective frame without a mask as one defect, which any detection finds."""
    result, (height, width) = scored.result, scored.fused.shape
    defect = Defect(width / 2, height / 2, (0, 0, width, height), width * height, result.score or 0)
    detection = next(iter(result.defects + result.nuisances), None)
    return Label(defect, frozenset({"fused"} if result.defects else ()), detection)


def _find_miss_cause(label: Label, result: Result, min_defect_px: int) -> str | None:
    if not result.is_inspected:
        return f"the frame is not inspected: {result.reason}"
    if label.detection is not None:
        return f'it is classified as the nuisance "{label.detection.class_name}"'
    if label.defect.score == 0:
        return "it is outside the inspected area"
    if label.defect.score > 1 and max(label.defect.box[2:]) < min_defect_px:
        return f"it is smaller than min_defect_px, {min_defect_px}"
    return None


def _compare_false_alarms(
    case: ComparisonCase, old: ScoredFrame, new: ScoredFrame, truth_mask: np.ndarray
) -> list[FalseAlarmChange]:
    def describe_change(detection: Defect, change: Literal["gained", "lost", "kept"]) -> FalseAlarmChange:
        return FalseAlarmChange(
            frame_id=case.frame_id,
            box=detection.box,
            change=change,
            old_score=old.get_box_score(detection.box),
            new_score=new.get_box_score(detection.box),
            old_class=_find_class(old.result, detection.box),
            new_class=_find_class(new.result, detection.box),
        )

    return [
        describe_change(detection, "lost")
        for detection in list_false_detections(old.result.defects, truth_mask)
        if new.result.is_inspected and not is_near_mask(detection.box, new.result.mask, SAME_LOCATION_PX)
    ] + [
        describe_change(
            detection, "kept" if is_near_mask(detection.box, old.result.mask, SAME_LOCATION_PX) else "gained"
        )
        for detection in list_false_detections(new.result.defects, truth_mask)
    ]


def _find_class(result: Result, box: Box) -> str | None:
    """Return the class of the first detection whose centre is in `box`."""
    x, y, width, height = box
    detections = result.defects + result.nuisances
    return next((each.class_name for each in detections if 0 <= each.x - x < width and 0 <= each.y - y < height), None)
