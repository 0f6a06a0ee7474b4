"""The rule that decides whether a new recipe may replace an old one. docs/review.md states it for users."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from simref.evaluation.comparison import FrameComparison, SyntheticComparison

# Below this score, retraining alone moves a defect across the threshold in either direction.
MARGINAL_SCORE = 1.25
SIGNIFICANCE_LEVEL = 0.05
MAX_FALSE_DETECTIONS_PER_DEFECT = 0.5  # the net increase on defective frames, for each defect that is found


def list_objections(
    frames: Sequence[FrameComparison], synthetic: SyntheticComparison | None, false_alarm_rate: float
) -> list[str]:
    """Return the reasons why the new recipe may not replace the old one, whose rate is `false_alarm_rate`."""
    objections = [*_check_coverage(frames, synthetic), *_check_defects(frames)]
    # A recipe's results on its own training frames are optimistic, so they must not offset those on other frames.
    for is_training, description in ((False, "clean frames"), (True, "clean training frames")):
        group = [frame for frame in frames if frame.is_inspected and frame.is_new_training_frame == is_training]
        objections += _check_clean_frames([frame for frame in group if frame.is_clean], false_alarm_rate, description)
    objections += _check_false_detections([frame for frame in frames if frame.defects])
    if synthetic:
        objections += _check_synthetic_defects(synthetic, has_labels=any(frame.defects for frame in frames))
    return objections


def compute_tail_probability(event_count: int, trial_count: int, probability: float) -> float:
    """Return the binomial probability of `event_count` or more events. `probability` is in (0, 1)."""
    return math.fsum(
        math.exp(
            math.lgamma(trial_count + 1)
            - math.lgamma(count + 1)
            - math.lgamma(trial_count - count + 1)
            + count * math.log(probability)
            + (trial_count - count) * math.log1p(-probability)
        )
        for count in range(event_count, trial_count + 1)
    )


def _check_coverage(frames: Sequence[FrameComparison], synthetic: SyntheticComparison | None) -> Iterator[str]:
    if uninspected := [frame for frame in frames if not frame.new_result.is_inspected]:
        yield (
            f"frames that the new recipe did not inspect: {len(uninspected)}, such as {uninspected[0].case.frame_id}: "
            f"{uninspected[0].new_result.reason}"
        )
    if synthetic is None and not any(frame.defects for frame in frames):
        yield "no frame has a labelled defect, so capture is not tested; add defective frames"


def _check_defects(frames: Sequence[FrameComparison]) -> Iterator[str]:
    clear_losses, net_losses = [], Counter[tuple[str, bool]]()
    for frame in frames:
        for defect in frame.defects:
            if defect.change == "lost" and (defect.cause or (defect.old_score or 0) >= MARGINAL_SCORE):
                clear_losses.append(defect)
            else:
                net_losses[defect.kind, frame.is_new_training_frame] += {"lost": 1, "gained": -1}.get(defect.change, 0)
    if clear_losses:
        example = max(clear_losses, key=lambda defect: defect.old_score or 0)
        detail = example.cause or f"its score falls from {example.old_score:.2f} to {example.new_score:.2f}"
        yield f"clear defects lost: {len(clear_losses)}, such as one in {example.frame_id}: {detail}"
    for (kind, is_training), count in (+net_losses).items():
        yield f'marginal defects of kind "{kind}" lost{" in training frames" * is_training}: {count} more than gained'


def _check_synthetic_defects(synthetic: SyntheticComparison, has_labels: bool) -> Iterator[str]:
    """A nuisance class is meant to filter whatever looks like it, so labelled defects overrule its synthetic losses."""

    def is_significant(lost_count: int) -> bool:
        return compute_tail_probability(lost_count, lost_count + synthetic.gained, 0.5) < SIGNIFICANCE_LEVEL

    fall = f"synthetic capture falls from {synthetic.old_found} to {synthetic.new_found} of {synthetic.defects}"
    if is_significant(synthetic.lost - synthetic.lost_to_nuisances):
        yield f"{fall}, beyond chance"
    elif is_significant(synthetic.lost) and not has_labels:
        yield (
            f"{fall}, as {synthetic.lost_to_nuisances} more are classified as nuisance; "
            "run simref compare on labelled defects, to test whether real ones are too"
        )


def _check_clean_frames(frames: Sequence[FrameComparison], false_alarm_rate: float, description: str) -> Iterator[str]:
    old_count = sum(frame.old_result.verdict == "defective" for frame in frames)
    new_count = sum(frame.new_result.verdict == "defective" for frame in frames)
    if new_count <= old_count:
        return
    expected_rate = max(false_alarm_rate, old_count / len(frames))
    if compute_tail_probability(new_count, len(frames), expected_rate) < SIGNIFICANCE_LEVEL:
        yield f"false alarms rise from {old_count} to {new_count} of {len(frames)} {description}, beyond chance"


def _check_false_detections(frames: Sequence[FrameComparison]) -> Iterator[str]:
    changes = Counter(false_alarm.change for frame in frames for false_alarm in frame.false_alarms)
    found_count = sum(defect.change in ("found", "gained") for frame in frames for defect in frame.defects)
    if (increase := changes["gained"] - changes["lost"]) > max(MAX_FALSE_DETECTIONS_PER_DEFECT * found_count, 1):
        yield f"false detections on defective frames rise by {increase}, for {found_count} defects found"
