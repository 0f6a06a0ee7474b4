"""The content of comparison.json: the verdict, the counts, and every change."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

import msgspec

from simref.evaluation.comparison import (
    SCORE_DIGITS,
    DefectChange,
    FalseAlarmChange,
    FrameComparison,
    SyntheticComparison,
)
from simref.evaluation.verdict import list_objections
from simref.inspection.inspector import Inspector


class RecipeIdentity(msgspec.Struct, frozen=True):
    name: str
    sha256: str
    backend: str
    precision: str
    false_alarm_rate: float
    min_defect_px: int
    classes: list[str]
    nuisance_classes: list[str]


class ComparisonCounts(msgspec.Struct, frozen=True):
    frames: int
    clean_frames: int
    training_frames: int  # of the new recipe only
    defects: int
    old_defects_found: int
    new_defects_found: int
    defects_gained: int
    defects_lost: int
    old_clean_frames_flagged: int
    new_clean_frames_flagged: int
    false_alarms_gained: int
    false_alarms_lost: int


class UninspectedFrame(msgspec.Struct, frozen=True):
    frame_id: str
    old_reason: str | None  # None if that recipe inspected the frame
    new_reason: str | None


class ComparisonSummary(msgspec.Struct, frozen=True, kw_only=True):
    may_replace: bool
    reasons: list[str]
    warnings: list[str]
    unlearned: list[str]  # what an update was given and did not learn
    summary: list[str] = []  # the outcome, as the commands print it
    old: RecipeIdentity
    new: RecipeIdentity
    counts: ComparisonCounts
    median_margin_change: float | None
    synthetic: SyntheticComparison | None
    defects: list[DefectChange]
    false_alarms: list[FalseAlarmChange]
    not_inspected: list[UninspectedFrame]


def summarise_comparison(
    old: Inspector,
    new: Inspector,
    frames: Sequence[FrameComparison],
    synthetic: SyntheticComparison | None = None,
    unlearned: Sequence[str] = (),
    judge_synthetic: bool = True,
) -> ComparisonSummary:
    """Without `judge_synthetic`, `synthetic` is reported and does not affect the verdict."""
    old_identity, new_identity = _identify_recipe(old), _identify_recipe(new)
    defects = [defect for frame in frames for defect in frame.defects]
    margin_changes = [defect.margin_change for defect in defects if defect.margin_change is not None]
    counts = _count_changes(frames)
    reasons = list_objections(frames, synthetic if judge_synthetic else None, old.false_alarm_rate)
    summary = ComparisonSummary(
        may_replace=not reasons,
        reasons=reasons,
        warnings=list(_list_warnings(counts, synthetic, old_identity, new_identity)),
        unlearned=list(unlearned),
        old=old_identity,
        new=new_identity,
        counts=counts,
        median_margin_change=round(median(margin_changes), SCORE_DIGITS) if margin_changes else None,
        synthetic=synthetic,
        defects=defects,
        false_alarms=[false_alarm for frame in frames for false_alarm in frame.false_alarms],
        not_inspected=[
            UninspectedFrame(
                frame.case.frame_id,
                *(None if result.is_inspected else result.reason for result in (frame.old_result, frame.new_result)),
            )
            for frame in frames
            if not frame.is_inspected
        ],
    )
    return msgspec.structs.replace(summary, summary=list(_format_outcome(summary)))


def _identify_recipe(inspector: Inspector) -> RecipeIdentity:
    recipe, backend = inspector.recipe, inspector.backend
    return RecipeIdentity(
        recipe.name,
        recipe.sha256,
        backend.name,
        backend.precision,
        inspector.false_alarm_rate,
        inspector.min_defect_px,
        [defect_class.name for defect_class in recipe.manifest.classes],
        [defect_class.name for defect_class in recipe.manifest.classes if defect_class.nuisance],
    )


def _count_changes(frames: Sequence[FrameComparison]) -> ComparisonCounts:
    defects = Counter(defect.change for frame in frames for defect in frame.defects)
    false_alarms = Counter(false_alarm.change for frame in frames for false_alarm in frame.false_alarms)
    clean_frames = [frame for frame in frames if frame.is_clean]
    return ComparisonCounts(
        frames=len(frames),
        clean_frames=len(clean_frames),
        training_frames=sum(frame.is_new_training_frame for frame in frames),
        defects=defects.total(),
        old_defects_found=defects["found"] + defects["lost"],
        new_defects_found=defects["found"] + defects["gained"],
        defects_gained=defects["gained"],
        defects_lost=defects["lost"],
        old_clean_frames_flagged=sum(frame.old_result.verdict == "defective" for frame in clean_frames),
        new_clean_frames_flagged=sum(frame.new_result.verdict == "defective" for frame in clean_frames),
        false_alarms_gained=false_alarms["gained"],
        false_alarms_lost=false_alarms["lost"],
    )


def _list_warnings(
    counts: ComparisonCounts, synthetic: SyntheticComparison | None, old: RecipeIdentity, new: RecipeIdentity
) -> Iterator[str]:
    if counts.training_frames:
        yield (
            f"the new recipe was trained on {counts.training_frames} of the {counts.frames} frames, "
            "so its results on them are optimistic"
        )
    if not counts.clean_frames:
        yield "no frame is clean, so the false-alarm rate is not tested"
    if removed_names := [name for name in old.classes if name not in new.classes]:
        yield f"the new recipe lacks these classes of the old one: {', '.join(removed_names)}"
    if nuisance_names := [name for name in new.nuisance_classes if name not in old.nuisance_classes]:
        yield f"these classes are nuisance only in the new recipe: {', '.join(nuisance_names)}"
    if synthetic is not None:
        for name, count in synthetic.new_nuisances.items():
            yield (
                f'the nuisance class "{name}" filters {count} of the {synthetic.defects} synthetic defects; '
                "give class examples of any real defects that resemble it"
            )
    elif new.nuisance_classes:
        yield "the nuisance classes are not tested on synthetic defects, so only labelled ones show what they filter"


def _format_outcome(summary: ComparisonSummary) -> Iterator[str]:
    counts = summary.counts
    if counts.defects:
        yield (
            f"defects found: {counts.old_defects_found} -> {counts.new_defects_found} of {counts.defects} "
            f"({counts.defects_gained} gained, {counts.defects_lost} lost)"
        )
    if summary.median_margin_change is not None:
        yield f"median change in margin: {summary.median_margin_change:+.2f}"
    if counts.clean_frames:
        yield (
            f"clean frames flagged: {counts.old_clean_frames_flagged} -> {counts.new_clean_frames_flagged} "
            f"of {counts.clean_frames}"
        )
    yield f"false alarms: {counts.false_alarms_gained} gained, {counts.false_alarms_lost} lost"
    if synthetic := summary.synthetic:
        yield (
            f"synthetic defects found: {synthetic.old_found} -> {synthetic.new_found} of {synthetic.defects} "
            f"({synthetic.gained} gained, {synthetic.lost} lost)"
        )
    yield from (f"note: {warning}" for warning in summary.warnings)
    yield f'recipe "{summary.new.name}" {"may" if summary.may_replace else "may NOT"} replace "{summary.old.name}"'
    yield from (f"  {reason}" for reason in summary.reasons)
