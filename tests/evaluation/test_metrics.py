import numpy as np
import pytest

from simref.evaluation.metrics import (
    OverlapHistograms,
    compute_area_under_curve,
    compute_best_f_score,
    compute_f_score,
    compute_roc,
)


def test_auroc_equals_the_fraction_of_correctly_ordered_pairs_with_ties_counted_as_half():
    rng = np.random.default_rng(0)
    defective = rng.random(200) < 0.3
    scores = rng.integers(0, 6, 200) + defective
    defective_scores, clean_scores = scores[defective][:, None], scores[~defective]
    assert compute_area_under_curve(compute_roc(scores, defective)) == pytest.approx(
        ((defective_scores > clean_scores) + 0.5 * (defective_scores == clean_scores)).mean()
    )


def test_compute_best_f_score_returns_the_maximum_over_all_thresholds():
    scores, defective = np.array([5, 4, 3, 2, 1]), np.array([True, False, True, False, False])
    assert compute_f_score(scores > 4, defective) == pytest.approx(2 / 3)
    assert compute_best_f_score(compute_roc(scores, defective), defective) == pytest.approx(4 / 5)


def test_roc_and_pro_curves_are_none_without_both_classes():
    assert compute_roc(np.array([1.0, 2.0]), np.array([True, True])) is None
    assert OverlapHistograms().compute_curve() is None


def test_aupro_weights_small_and_large_regions_equally():
    background = np.linspace(0, 1, 10_001)
    # The 99 px region is detected at any threshold, and the 1 px region once 10% of the background is flagged.
    overlap = OverlapHistograms.from_scores(background, np.array([5.0] * 99 + [0.9]), np.array([99] * 99 + [1]))
    assert compute_area_under_curve(overlap.compute_curve(), 0.3) == pytest.approx(
        (0.5 * 0.1 + 1.0 * 0.2) / 0.3, abs=0.002
    )


def test_aupro_of_a_constant_score_map_is_at_chance_level():
    overlap = OverlapHistograms.from_scores(np.zeros(50), np.zeros(5), np.full(5, 5))
    assert compute_area_under_curve(overlap.compute_curve(), 0.3) == pytest.approx(0.15)
