import pytest

from simref.calibration.fitting.readiness import assess_readiness
from simref.calibration.fitting.tails import TailFit, count_tail_peaks
from simref.recipe.tail_model import TailModel

AREA_PX = 512 * 512
ALL_DETECTED = {"large particle": 1.0}


def make_fit(frame_count):
    area_px = frame_count * AREA_PX
    return TailFit(TailModel(0.7, 0.07, count_tail_peaks(area_px) / area_px, 30), area_px)


@pytest.mark.parametrize(
    ("frame_count", "gross_capture_rates", "steps", "expected_problem"),
    [
        (1, ALL_DETECTED, 1500, "too few clean frames"),
        (100, {"missing line": 0.8}, 1500, "80% of the gross defects of kind 'missing line'"),
        (100, ALL_DETECTED, 60, "trained for 60 steps"),
    ],
)
def test_assess_readiness_names_each_problem(frame_count, gross_capture_rates, steps, expected_problem):
    readiness = assess_readiness(make_fit(frame_count), AREA_PX, 0.01, gross_capture_rates, steps)

    [problem] = readiness.problems
    assert not readiness.fit_for_production and expected_problem in problem


def test_advised_frames_are_the_fewest_that_make_a_recipe_fit():
    advice = assess_readiness(make_fit(2), AREA_PX, 0.01, ALL_DETECTED, 1500).frame_advice
    frame_count = 2 + advice.additional_frames

    assert advice.false_alarm_range == pytest.approx(make_fit(frame_count).compute_rate_range(AREA_PX, 0.01))
    assert assess_readiness(make_fit(frame_count), AREA_PX, 0.01, ALL_DETECTED, 1500).fit_for_production
    assert not assess_readiness(make_fit(frame_count - 1), AREA_PX, 0.01, ALL_DETECTED, 1500).fit_for_production


def test_no_frames_are_advised_beyond_those_that_calibration_uses():
    assert assess_readiness(make_fit(244), AREA_PX, 0.01, ALL_DETECTED, 1500).frame_advice is None
