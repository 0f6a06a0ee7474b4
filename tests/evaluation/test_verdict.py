import pytest

from simref.core.result import Result
from simref.evaluation.comparison import (
    ComparisonCase,
    DefectChange,
    FalseAlarmChange,
    FrameComparison,
    SyntheticComparison,
)
from simref.evaluation.verdict import compute_tail_probability, list_objections

CASE = ComparisonCase("a.png", "bridge", None)


def make_result(score):
    return Result(verdict="defective" if score > 1 else "clean", score=score)


def make_defective_frame(old_score, new_score, kind="bridge", cause=None, false_alarm_count=0, **fields):
    is_found = new_score > 1 and cause is None
    change = [["missed", "gained"], ["lost", "found"]][old_score > 1][is_found]
    location = {"frame_id": "a.png", "box": (0, 0, 4, 4), "old_score": old_score, "new_score": new_score}
    defect = DefectChange(**location, kind=kind, change=change, margin_change=new_score - old_score, cause=cause)
    false_alarms = [FalseAlarmChange(**location, change="gained")] * false_alarm_count
    results = make_result(old_score), make_result(new_score)
    return FrameComparison(CASE, *results, defects=[defect], false_alarms=false_alarms, **fields)


def make_clean_frames(frame_count, old_flagged_count, new_flagged_count, **fields):
    return [
        FrameComparison(
            CASE,
            *(make_result(2 if index < count else 0.5) for count in (old_flagged_count, new_flagged_count)),
            is_clean=True,
            **fields,
        )
        for index in range(frame_count)
    ]


FOUND, GAINED, MARGINAL_LOSS = (make_defective_frame(*scores) for scores in ((2, 2), (0.8, 1.5), (1.1, 0.9)))


@pytest.mark.parametrize(
    "frames",
    [
        [FOUND, make_defective_frame(0.5, 0.4), make_defective_frame(3, 1.1)],
        [MARGINAL_LOSS, GAINED],
        [FOUND, *make_clean_frames(100, 1, 3)],
        [FOUND, *make_clean_frames(100, 50, 55)],
        [FOUND, *make_clean_frames(4, 4, 4)],
        [FOUND, FOUND, FOUND, make_defective_frame(2, 2, false_alarm_count=2)],
    ],
)
def test_list_objections_accepts_gains_and_changes_within_chance(frames):
    assert list_objections(frames, None, 0.01) == []


@pytest.mark.parametrize(
    ("frames", "expected_reason"),
    [
        ([make_defective_frame(2, 0.9), GAINED, GAINED], "clear defects lost: 1, such as one in a.png: its score"),
        ([make_defective_frame(1.1, 1.1, cause="it is a nuisance"), GAINED], "a.png: it is a nuisance"),
        ([MARGINAL_LOSS, FOUND], 'kind "bridge" lost: 1 more than gained'),
        ([MARGINAL_LOSS, make_defective_frame(0.8, 1.5, kind="particle")], 'kind "bridge" lost'),
        ([MARGINAL_LOSS, make_defective_frame(0.8, 1.5, is_new_training_frame=True)], 'kind "bridge" lost'),
        ([FOUND, *make_clean_frames(100, 1, 4)], "rise from 1 to 4 of 100 clean frames"),
        ([FOUND, *make_clean_frames(3, 0, 1)], "rise from 0 to 1 of 3"),
        (
            [FOUND, *make_clean_frames(20, 0, 5), *make_clean_frames(20, 20, 0, is_new_training_frame=True)],
            "rise from 0 to 5 of 20",
        ),
        ([FOUND, make_defective_frame(2, 2, false_alarm_count=5)], "on defective frames rise by 5"),
        (make_clean_frames(10, 10, 0), "capture is not tested"),
        ([FOUND, FrameComparison(CASE, make_result(0), Result(verdict="uninspectable", reason="blank"))], "blank"),
    ],
)
def test_list_objections_names_each_regression(frames, expected_reason):
    [reason] = list_objections(frames, None, 0.01)
    assert expected_reason in reason


@pytest.mark.parametrize(("gained", "lost", "is_accepted"), [(3, 20, False), (0, 5, False), (5, 9, True), (0, 0, True)])
def test_list_objections_refuses_a_significant_fall_in_synthetic_capture(gained, lost, is_accepted):
    synthetic = SyntheticComparison(240, 217, 217 + gained - lost, gained, lost)
    assert (list_objections(make_clean_frames(5, 0, 0), synthetic, 0.01) == []) == is_accepted


@pytest.mark.parametrize(
    ("has_labels", "undetected_count", "expected_reasons"),
    [(False, 0, ["9 more are classified as nuisance"]), (True, 0, []), (True, 6, ["beyond chance"])],
)
def test_list_objections_lets_labelled_defects_overrule_synthetic_nuisances(
    has_labels, undetected_count, expected_reasons
):
    lost = 9 + undetected_count
    synthetic = SyntheticComparison(240, 217, 217 - lost, 0, lost, 9, {"grain": 9})
    frames = [FOUND] if has_labels else make_clean_frames(5, 0, 0)
    reasons = list_objections(frames, synthetic, 0.01)
    assert all(expected in reason for expected, reason in zip(expected_reasons, reasons, strict=True))


def test_compute_tail_probability_matches_known_values():
    assert compute_tail_probability(8, 10, 0.5) == pytest.approx(56 / 1024)
    assert compute_tail_probability(1, 100_000, 1e-5) == pytest.approx(1 - (1 - 1e-5) ** 100_000)
