import numpy as np
import pytest

from simref.calibration.fitting.sensitivity import SensitivityResult


@pytest.mark.parametrize(
    ("detected_slice", "expected"),
    [(np.s_[:0], True), (np.s_[:5], True), (np.s_[-5:], False), (np.s_[:40], False)],
    ids=[
        "none",
        "few low-contrast",
        "only high-contrast (rough texture)",
        "many low-contrast (large changes resemble layout)",
    ],
)
def test_sensitivity_is_below_minimum_only_if_high_contrast_defects_are_also_missed(detected_slice, expected):
    scores = np.full(100, 0.5)
    scores[detected_slice] = 2

    assert SensitivityResult([], np.full(100, 10), np.linspace(0.1, 1, 100), scores).is_below_minimum is expected
