import numpy as np
import pytest

from simref.analysis.excursions import ControlPoint, WaferCount, find_excursions


def list_excursions(counts, exposure=1.0):
    return [point.excursion for point in find_excursions([WaferCount(count, exposure) for count in counts])]


@pytest.mark.parametrize("index", range(6))
def test_bad_wafer_is_the_only_excursion_wherever_it_is_in_the_first_lot(index):
    counts = [20, 23, 18, 21, 19, 22]
    counts[index] = 120

    assert list_excursions(counts) == ["high" if count == 120 else None for count in counts]


def test_slow_rise_is_an_excursion_though_the_baseline_follows_it():
    excursions = list_excursions([100] * 5 + list(range(100, 200, 4)))

    assert "rising" in excursions and not any(excursions[:8])


def test_falling_density_is_no_excursion():
    assert not any(list_excursions(range(100, 40, -3)))


def test_counts_are_compared_as_densities():
    points = find_excursions([WaferCount(20, 1.0)] * 8 + [WaferCount(200, 10.0), WaferCount(20, 0.1)])

    assert [point.excursion for point in points[-2:]] == [None, "high"]
    assert points[-1].describe() == "Defect density above the control limit, 10.0 times the baseline"


def test_one_defect_after_clean_wafers_is_no_excursion():
    assert list_excursions([0] * 10 + [1, 12])[-2:] == [None, "high"]


def test_lasting_shift_becomes_the_baseline():
    excursions = list_excursions([10] * 10 + [100] * 80)

    assert all(excursions[10:40]) and not any(excursions[-10:])


def test_wafers_with_no_exposure_or_baseline_have_no_limit():
    assert find_excursions([WaferCount(0, 0.0), WaferCount(5, 2.0)]) == [ControlPoint(0.0), ControlPoint(2.5)]


@pytest.mark.parametrize("mean", [3, 30, 30_000])
def test_steady_process_rarely_has_an_excursion(mean):
    rng = np.random.default_rng(mean)
    counts = rng.poisson(mean * rng.lognormal(0, 0.2, 500)).tolist()

    assert sum(map(bool, list_excursions(counts))) <= 5
