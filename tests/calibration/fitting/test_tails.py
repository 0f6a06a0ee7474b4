import numpy as np
import pytest

from simref.calibration.fitting.tails import ScoreMaps, find_outliers, fit_pooled

AREA_PX = 512**2


def sample_clean_cells(rng, frame_count, side=32, level=1.0):
    return rng.gumbel(level, 0.1, (frame_count, side, side)).astype(np.float32)


def make_score_maps(cells):
    return ScoreMaps(list(cells), cells.size * 16**2)


@pytest.mark.parametrize("rate", [0.01, 0.05])
@pytest.mark.parametrize("side", [16, 32])
def test_threshold_gives_the_false_alarm_rate_at_any_frame_size(rate, side):
    rng = np.random.default_rng(0)
    tails = [make_score_maps(sample_clean_cells(rng, 50)).fit().tail for _ in range(9)]
    threshold = np.median([tail.compute_threshold((16 * side) ** 2, rate) for tail in tails])

    assert rate / 2 < (sample_clean_cells(rng, 5000, side).max((1, 2)) > threshold).mean() < 2 * rate


def test_threshold_from_one_frame_gives_the_false_alarm_rate_on_average():
    rng = np.random.default_rng(0)
    thresholds = np.array(
        [make_score_maps(sample_clean_cells(rng, 1)).fit().tail.compute_threshold(AREA_PX, 0.01) for _ in range(300)]
    )

    assert 0.005 < (sample_clean_cells(rng, 3000).max((1, 2))[:, None] > thresholds).mean() < 0.02


def test_threshold_is_robust_to_a_few_defects_in_the_clean_frames():
    cells = sample_clean_cells(np.random.default_rng(0), 30)
    clean_threshold = make_score_maps(cells).fit().tail.compute_threshold(AREA_PX, 0.01)
    cells[:3, 5, 5] = 40

    assert make_score_maps(cells).fit().tail.compute_threshold(AREA_PX, 0.01) < 1.15 * clean_threshold


def test_fit_pooled_includes_training_frames_unless_they_are_overfitted():
    rng = np.random.default_rng(0)
    held_out = make_score_maps(sample_clean_cells(rng, 10))

    assert fit_pooled(held_out, make_score_maps(sample_clean_cells(rng, 30))).area_px == 40 * AREA_PX
    assert fit_pooled(held_out, make_score_maps(sample_clean_cells(rng, 30, level=0.7))) == held_out.fit()


@pytest.mark.parametrize("defect_count", [0, 1, 10])
def test_find_outliers_returns_the_defective_frames(defect_count):
    cells = sample_clean_cells(np.random.default_rng(0), 100)
    cells[:defect_count, 5, 5] = np.linspace(3, 5, defect_count)

    assert sorted(find_outliers(list(cells), [AREA_PX] * 100, 0.1)) == list(range(defect_count))


def test_find_outliers_handles_a_continuous_range_of_defect_scores():
    cells = sample_clean_cells(np.random.default_rng(0), 200)
    cells[:30, 5, 5] = cells.max() + np.linspace(0, 1.2, 30)

    outliers = set(find_outliers(list(cells), [AREA_PX] * 200, 0.1))

    assert outliers >= set(range(15, 30)) and len(outliers - set(range(30))) <= 2


def sample_heavy_tailed_cells(rng, frame_count):
    """Return cells whose peaks mostly have a narrow spread. Only the highest few show the true tail, of scale 0.3."""
    cells = sample_clean_cells(rng, frame_count)
    cells[:, 9, 9] = 0.9 + rng.exponential(0.3, frame_count)
    return cells


def test_prior_scale_preserves_the_false_alarm_rate_when_the_tail_is_undersampled():
    rng = np.random.default_rng(0)
    held_out = sample_heavy_tailed_cells(rng, 3000).max((1, 2))[:, None]

    def measure_rate(prior_scale):
        fits = [
            ScoreMaps(list(sample_heavy_tailed_cells(rng, 8)), 8 * AREA_PX, 1, prior_scale).fit() for _ in range(50)
        ]
        return (held_out > [fit.tail.compute_threshold(AREA_PX, 0.005) for fit in fits]).mean()

    assert measure_rate(0.3) < 0.005 < measure_rate(0.0)


def test_find_outliers_ignores_peaks_within_the_prior_scale():
    cells = sample_clean_cells(np.random.default_rng(0), 20)
    cells[:3, 5, 5] = 3.5

    assert len(find_outliers(list(cells), [AREA_PX] * 20, 0.1)) == 3
    assert find_outliers(list(cells), [AREA_PX] * 20, 0.5) == []


def test_rate_range_narrows_with_more_frames():
    rng = np.random.default_rng(0)
    small_set_range, large_set_range = (
        make_score_maps(sample_clean_cells(rng, frame_count)).fit().compute_rate_range(AREA_PX, 0.01)
        for frame_count in (2, 200)
    )
    assert small_set_range[0] < large_set_range[0] < 0.01 < large_set_range[1] < small_set_range[1]


def test_threshold_of_a_constant_map_is_positive():
    assert 0 < make_score_maps(np.zeros((1, 4, 4), np.float32)).fit().tail.compute_threshold(AREA_PX, 0.01) < 1


def test_threshold_from_a_very_small_area_exceeds_all_of_its_scores():
    cells = sample_clean_cells(np.random.default_rng(0), 4, side=3)
    assert ScoreMaps(list(cells), 48 * 48, 4).fit().tail.compute_threshold(99 * 99, 0.01) > cells.max()
