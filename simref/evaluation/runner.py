"""Evaluates a recipe on labelled frames: each detector separately, and their fusion."""

import logging
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise

import msgspec
import numpy as np
from tqdm import tqdm

from simref.classification.labels import ClassPoint, match_point
from simref.core.care_areas import box_to_slices
from simref.core.errors import FrameError
from simref.core.result import Result
from simref.evaluation import metrics
from simref.evaluation.calibration_frames import CalibrationFrameIndex
from simref.evaluation.class_metrics import ClassMetrics, ClassPair, compute_class_metrics
from simref.evaluation.dataset import LabelledFrame
from simref.evaluation.matching import SCORERS, Label, LabelRegions
from simref.evaluation.metrics import Curve, OverlapHistograms
from simref.inspection.inspector import Inspector
from simref.offline.tasks import InspectionSettings

log = logging.getLogger(__name__)

SIZE_EDGES_PX = (0, 4, 8, 16, 32, 64, None)  # bin edges for a defect's longer side


@dataclass(frozen=True, slots=True)
class FrameEvaluation:
    labelled_frame: LabelledFrame
    result: Result  # without `mask` and `reference`
    labels: tuple[Label, ...]

    def get_score(self, scorer: str) -> float | None:
        return self.result.score if scorer == "fused" else (self.result.detectors or {}).get(scorer)


class SizeClass(msgspec.Struct):
    min_px: int
    max_px: int | None
    defects: int
    found: int

    @property
    def name(self) -> str:
        return f"{self.min_px}+" if self.max_px is None else f"{self.min_px}–{self.max_px}"


class DetectorMetrics(msgspec.Struct):
    capture_rate: float | None
    filter_rate: float | None
    f_score: float | None
    best_f_score: float | None
    auroc: float | None
    aupro: float | None
    defects_found: int
    capture_by_size: list[SizeClass]
    capture_by_kind: dict[str, float | None]


@dataclass(frozen=True, slots=True)
class Evaluation:
    frames: list[FrameEvaluation]
    metrics: dict[str, DetectorMetrics]
    roc: dict[str, Curve | None]
    pro: dict[str, Curve | None]
    calibration_frame_ids: list[str]  # excluded from `frames` and from the metrics
    classification: ClassMetrics | None

    def compute_counts(self) -> dict[str, int]:
        labelled_frames = [evaluated.labelled_frame for evaluated in self.frames]
        return {
            "clean_frames": sum(not frame.defective for frame in labelled_frames),
            "defective_frames": sum(frame.defective for frame in labelled_frames),
            "without_mask": sum(frame.defective and frame.mask_path is None for frame in labelled_frames),
            "not_inspected": sum(evaluated.result.score is None for evaluated in self.frames),
            "calibration_frames": len(self.calibration_frame_ids),
            "defects": sum(len(evaluated.labels) for evaluated in self.frames),
        }


def evaluate_recipe(
    inspector: Inspector,
    settings: InspectionSettings,
    labelled_frames: Sequence[LabelledFrame],
    class_points: Sequence[ClassPoint] | None = None,
) -> Evaluation:
    """Inspect `labelled_frames` and compute the metrics. An uninspected frame counts as misclassified.

    The frames that the recipe was calibrated on are excluded. Without `class_points`, the true class of a defect is
    the kind of its frame.
    """
    calibration_index, calibration_frame_ids = CalibrationFrameIndex(inspector.recipe), []
    frames, overlaps = [], {scorer: OverlapHistograms() for scorer in SCORERS}
    with ThreadPoolExecutor(inspector.backend.concurrency) as executor:
        outcomes = executor.map(
            lambda frame: _evaluate_frame(inspector, settings, frame, calibration_index), labelled_frames
        )
        progress = tqdm(outcomes, total=len(labelled_frames), unit="frame", desc="evaluating", disable=None)
        for outcome, labelled_frame in zip(progress, labelled_frames, strict=True):
            if outcome is None:
                calibration_frame_ids.append(labelled_frame.task.frame_id)
                continue
            evaluated, frame_overlaps = outcome
            frames.append(evaluated)
            for scorer, overlap in frame_overlaps.items():
                overlaps[scorer].add(overlap)
    if calibration_frame_ids:
        log.warning(
            "%d frames, such as %s, are calibration frames of the recipe, and are excluded from the metrics",
            len(calibration_frame_ids),
            calibration_frame_ids[0],
        )
    defective = np.array([evaluated.labelled_frame.defective for evaluated in frames], bool)
    roc = {scorer: metrics.compute_roc(_collect_scores(frames, scorer), defective) for scorer in SCORERS}
    pro = {scorer: overlap.compute_curve() for scorer, overlap in overlaps.items()}
    metrics_by_scorer = {scorer: _compute_metrics(frames, scorer, roc[scorer], pro[scorer]) for scorer in SCORERS}
    class_names = [defect_class.name for defect_class in inspector.recipe.manifest.classes]
    class_pairs = _pair_kinds(frames) if class_points is None else _pair_class_points(frames, class_points)
    classification = compute_class_metrics(class_pairs, class_names)
    if class_names and classification is None:
        log.warning(
            "classes are not evaluated, because no defect is labelled with one of %s; "
            "name the directories in test/ after them, or pass --classes with points in the dataset's files",
            ", ".join(class_names),
        )
    return Evaluation(frames, metrics_by_scorer, roc, pro, calibration_frame_ids, classification)


def _pair_kinds(frames: Sequence[FrameEvaluation]) -> list[ClassPair]:
    pairs = []
    for evaluated in frames:
        if evaluated.labelled_frame.defective:
            # A frame without a mask counts as one defect.
            top_detection = next(iter(evaluated.result.defects + evaluated.result.nuisances), None)
            for detection in [label.detection for label in evaluated.labels] or [top_detection]:
                pairs.append(ClassPair(evaluated.labelled_frame.kind, detection.class_name if detection else None))
    return pairs


def _pair_class_points(frames: Sequence[FrameEvaluation], points: Sequence[ClassPoint]) -> list[ClassPair]:
    results = {evaluated.labelled_frame.task.path.resolve(): evaluated.result for evaluated in frames}
    pairs, skipped_points = [], []
    for point in points:
        if result := results.get(point.path.resolve()):
            detection = match_point(result.defects + result.nuisances, point.x, point.y)
            pairs.append(ClassPair(point.class_name, detection.class_name if detection else None))
        else:
            skipped_points.append(point)
    if skipped_points:
        log.warning(
            "%d rows of the classes file, such as line %d, name a file that is not evaluated, and are skipped",
            len(skipped_points),
            skipped_points[0].line_number,
        )
    return pairs


def _evaluate_frame(
    inspector: Inspector,
    settings: InspectionSettings,
    labelled_frame: LabelledFrame,
    calibration_index: CalibrationFrameIndex,
) -> tuple[FrameEvaluation, dict[str, OverlapHistograms]] | None:
    """Return None for a calibration frame."""
    truth_mask = labelled_frame.read_truth_mask()
    try:
        frame = labelled_frame.read_frame(settings, truth_mask)
        if calibration_index.contains_frame(frame.pixels):
            return None
        if not labelled_frame.defective:
            truth_mask = np.zeros(frame.pixels.shape[:2], bool)
        result, score_maps = inspector.inspect_with_maps(frame)
    except FrameError as error:
        result, score_maps = Result(verdict="error", reason=str(error)), {}

    labels: tuple[Label, ...] = ()
    overlaps: dict[str, OverlapHistograms] = {}
    if truth_mask is not None:
        score_maps = score_maps or dict.fromkeys(SCORERS, np.zeros(truth_mask.shape))
        labels, overlaps = compare_with_labels(result, score_maps, truth_mask)
    result = replace(result, frame_id=labelled_frame.task.frame_id, mask=None, reference=None)
    return FrameEvaluation(labelled_frame, result, labels), overlaps


def compare_with_labels(
    result: Result, score_maps: dict[str, np.ndarray], truth_mask: np.ndarray
) -> tuple[tuple[Label, ...], dict[str, OverlapHistograms]]:
    """Return the regions of `truth_mask`, and the histograms of each scorer's pixel scores."""
    regions = LabelRegions(truth_mask)
    # A data bar would otherwise count as true-negative background.
    inspected_window = box_to_slices(result.inspected or (0, 0, 0, 0))
    background, region_areas = ~truth_mask[inspected_window], regions.get_area_of_each_pixel()
    overlaps = {
        scorer: OverlapHistograms.from_scores(
            image[inspected_window][background], regions.select_pixels(image), region_areas
        )
        for scorer, image in score_maps.items()
    }
    return regions.match_labels(result, score_maps), overlaps


def _collect_scores(frames: list[FrameEvaluation], scorer: str) -> np.ndarray:
    """Return the frames' scores. A missing score is misclassified at any threshold: -inf if defective, else +inf."""
    fallback_scores = [-np.inf if evaluated.labelled_frame.defective else np.inf for evaluated in frames]
    scores = [evaluated.get_score(scorer) for evaluated in frames]
    return np.array(
        [fallback if score is None else score for score, fallback in zip(scores, fallback_scores, strict=True)]
    )


def _compute_metrics(
    frames: list[FrameEvaluation], scorer: str, roc: Curve | None, pro: Curve | None
) -> DetectorMetrics:
    defective = np.array([evaluated.labelled_frame.defective for evaluated in frames], bool)
    kinds = np.array([evaluated.labelled_frame.kind for evaluated in frames])
    predicted = _collect_scores(frames, scorer) > 1
    labels = [label for evaluated in frames for label in evaluated.labels]
    size_counts = Counter(max(label.defect.box[2:]) for label in labels)
    found_counts = Counter(max(label.defect.box[2:]) for label in labels if scorer in label.found_by)
    return DetectorMetrics(
        capture_rate=metrics.compute_fraction(predicted[defective]),
        filter_rate=metrics.compute_fraction(~predicted[~defective]),
        f_score=metrics.compute_f_score(predicted, defective),
        best_f_score=metrics.compute_best_f_score(roc, defective) if roc else None,
        auroc=metrics.compute_area_under_curve(roc) if roc else None,
        aupro=metrics.compute_area_under_curve(pro, metrics.PRO_MAX_FALSE_POSITIVE_RATE) if pro else None,
        defects_found=found_counts.total(),
        capture_by_size=[
            SizeClass(low + 1, high, _count_in_range(size_counts, low, high), _count_in_range(found_counts, low, high))
            for low, high in pairwise(SIZE_EDGES_PX)
            if low is not None
        ],
        capture_by_kind={
            kind: metrics.compute_fraction(predicted[kinds == kind]) for kind in np.unique(kinds[defective]).tolist()
        },
    )


def _count_in_range(counts: Counter[int], low: int, high: int | None) -> int:
    """Return the total count of the sizes in (`low`, `high`]. A `high` of None is unbounded."""
    return sum(count for size, count in counts.items() if low < size and (high is None or size <= high))
