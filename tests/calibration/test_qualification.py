import numpy as np
import pytest

from simref import Inspector
from simref.calibration.data.dataset import CalibrationDataset
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.qualification import find_unlearned, list_stored_cases
from simref.core.result import Result
from simref.evaluation.comparison import FalseAlarmChange, FrameComparison, compare_frames
from simref.simulator.sem import Simulator


@pytest.mark.parametrize("has_captured_reference", [False, True])
def test_list_stored_cases_restores_the_taught_defects_in_frame_pixels(recipe_path, has_captured_reference):
    clean_pixels = Simulator("lines", 0).generate_frame(0, (128, 128)).pixels[..., None] / np.float32(255)
    mask = np.zeros((128, 128), bool)
    mask[50:74, 40:64] = True
    reference = np.where(np.arange(128)[:, None, None] < 2, np.nan, clean_pixels) if has_captured_reference else None
    labelled = CalibrationSample("a", np.maximum(clean_pixels, mask[..., None]), (300, 200), None, mask, reference)
    dataset = CalibrationDataset([CalibrationSample("b", clean_pixels), labelled], [], 2, 2, 128 * 128, 8, None)
    inspector = Inspector(recipe_path, precision="fp32")

    [frame] = compare_frames(inspector, inspector, list_stored_cases(dataset))

    assert [(defect.box, defect.change) for defect in frame.defects] == [((340, 250, 24, 24), "found")]


def make_clean_frame(change=None):
    verdicts = {None: ("clean", "clean"), "gained": ("clean", "defective"), "kept": ("defective", "defective")}[change]
    false_alarm = FalseAlarmChange(frame_id="a", box=(0, 0, 4, 4), change=change, old_score=1, new_score=2)
    results = (Result(verdict=verdict) for verdict in verdicts)
    return FrameComparison(None, *results, is_clean=True, false_alarms=[false_alarm] if change else [])


@pytest.mark.parametrize(
    ("change", "passed_count", "expected_count"), [("gained", 20, 1), ("gained", 200, 0), ("kept", 200, 1)]
)
def test_find_unlearned_allows_only_new_false_alarms_at_the_recipes_rate(change, passed_count, expected_count):
    frames = [make_clean_frame(change)] + [make_clean_frame()] * passed_count
    assert len(find_unlearned(frames, 0.01)) == expected_count
