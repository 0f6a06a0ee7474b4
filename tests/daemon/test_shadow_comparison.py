import pytest

from simref.core.result import Defect, Result
from simref.daemon.shadow_comparison import find_difference


def make_defect(x, class_name=None):
    return Defect(x + 2, 2, (x, 0, 4, 4), 16, 2.0, class_name=class_name)


def compare_defects(serving_defects, candidate_defects):
    serving, candidate = (
        Result(verdict="defective" if defects else "clean", defects=tuple(defects), result_seq=1, time="t")
        for defects in (serving_defects, candidate_defects)
    )
    return find_difference(serving, candidate)


@pytest.mark.parametrize(
    ("serving", "candidate"),
    [
        ([], []),
        ([make_defect(0)], [make_defect(6)]),
        ([make_defect(10)], [make_defect(5), make_defect(15)]),
        ([make_defect(0)], [make_defect(0, "bridge")]),
        ([make_defect(0, "bridge"), make_defect(6, "open")], [make_defect(6, "open"), make_defect(0, "bridge")]),
    ],
)
def test_shifted_split_or_newly_classified_defect_is_no_difference(serving, candidate):
    assert compare_defects(serving, candidate) is None


def test_difference_lists_gained_lost_and_reclassified_defects():
    lost, bridge, gained = make_defect(0, "bridge"), make_defect(50, "bridge"), make_defect(100)
    difference = compare_defects([lost, bridge], [make_defect(51, "open"), gained])
    assert (difference.lost, difference.gained) == ([lost], [gained])
    assert [(change.serving, change.candidate.class_name) for change in difference.reclassified] == [(bridge, "open")]
