import re

import cv2
import numpy as np
import pytest

from simref import Frame, Inspector, SimrefError
from simref.backends.validation import TOLERANCE
from simref.calibration import finalisation
from simref.calibration.pipeline import calibrate
from simref.networks.graphs import load_networks
from simref.simulator.dataset import write_dataset
from simref.simulator.sem import Simulator

CONTACTS = Simulator("contacts", 0)


def to_12_bit_colour(pixels):
    return pixels[..., None] * np.array([16, 12, 9], np.uint16)


def test_calibrate_is_deterministic_and_works_from_one_colour_frame(tmp_path):
    frame = to_12_bit_colour(CONTACTS.generate_frame(0, (201, 531)).pixels)
    first, second = (calibrate([frame], tmp_path / name, steps=60, seed=3) for name in "ab")

    assert first.sha256 == second.sha256
    assert (first.manifest.channels, first.manifest.levels.bits) == (3, 12)
    # One frame cannot show the generator's error on other frames, so the difference weight must be low.
    difference_weight, *other_weights = load_networks(first).fusion.solo_weight.flatten().tolist()
    assert difference_weight < max(other_weights) / 4
    report = (first.path / "report.html").read_text()
    assert "<h1>Recipe a: unfit for production</h1>" in report
    assert re.search(r"Calibrated on \d{4}-\d\d-\d\d.*<b>\d+ more clean frames</b>", report, re.DOTALL)
    clean = CONTACTS.generate_frame(1, (160, 160)).pixels
    results = Inspector(first.path).inspect_batch(
        [to_12_bit_colour(clean), to_12_bit_colour(cv2.circle(clean.copy(), (70, 70), 9, 250, -1))]
    )
    assert [result.verdict for result in results] == ["clean", "defective"]


def test_false_alarm_range_from_small_frames_holds_on_larger_frames(recipe_path):
    inspector = Inspector(recipe_path)
    results = inspector.inspect_batch([Simulator("lines", 0).generate_frame(index).pixels for index in range(80)])

    upper_bound = inspector.recipe.manifest.calibration["false_alarm_range"][1]
    assert np.mean([result.verdict != "clean" for result in results]) < upper_bound < 0.06


def test_vae_recipe_removes_a_defect_and_agrees_across_backends(vae_recipe_path):
    clean = Simulator("lines", 0).generate_frame(1, (131, 160)).pixels
    pixels = cv2.circle(clean.copy(), (70, 70), 6, 250, -1)
    torch_result, openvino_result = (Inspector(vae_recipe_path, name).inspect(pixels) for name in ("torch", "openvino"))

    assert torch_result.verdict == openvino_result.verdict == "defective" and torch_result.detectors["difference"] > 1
    assert openvino_result.score == pytest.approx(torch_result.score, rel=TOLERANCE["int8"])
    assert np.abs(torch_result.reference.astype(int) - clean)[66:75, 66:75].mean() < 30


def test_captured_reference_recipe_detects_layout_changes_and_requires_a_reference(tmp_path):
    write_dataset(tmp_path, "logic", train=12, good=0, defective=0, shape=(160, 160), labelled=3)
    directories = {"labels": tmp_path / "labelled", "references": tmp_path / "reference"}
    recipe = calibrate([tmp_path / "train"], tmp_path / "recipe", steps=100, **directories)
    inspector, logic = Inspector(recipe.path), Simulator("logic", 0)
    pixels, reference = logic.generate_frame(500, (160, 160)).pixels, logic.generate_reference(500, (160, 160))
    # Another site's layout has no defect in itself, so only the captured reference reveals the change.
    altered = np.hstack([pixels[:, :120], logic.generate_frame(501, (160, 160)).pixels[:, 120:]])

    assert (recipe.manifest.reference, recipe.manifest.calibration["frames_labelled"]) == ("captured", 3)
    assert inspector.inspect(Frame(pixels, reference=reference)).verdict == "clean"
    assert inspector.inspect(Frame(altered, reference=reference)).mask[:, 136:].any()
    with pytest.raises(SimrefError, match="calibrated with captured references"):
        inspector.inspect(pixels)


def test_calibrate_reports_defective_input_frames_and_keeps_its_capture_rate(tmp_path):
    frames = [CONTACTS.generate_frame(index, (192, 192)).pixels for index in range(30)]
    for index in range(3):
        cv2.circle(frames[index], (50 + 40 * index, 90), 4, 230, -1)
    recipe = calibrate(frames, tmp_path / "recipe", steps=100)

    top_suspects = sorted(recipe.manifest.calibration["suspects"][:3], key=lambda suspect: suspect["frame"])
    assert np.allclose(
        [(suspect["x"], suspect["y"]) for suspect in top_suspects], [(50, 90), (90, 90), (130, 90)], atol=12
    )
    assert "frame 2, at" in (recipe.path / "report.html").read_text()
    defects = [CONTACTS.generate_frame(index, (192, 192), defective=True).pixels for index in range(100, 140)]
    assert sum(result.verdict == "defective" for result in Inspector(recipe.path).inspect_batch(defects)) >= 35


def test_calibrate_trains_on_and_then_refuses_if_gross_defects_are_missed(tmp_path, monkeypatch, caplog):
    # At this threshold nothing is detected, however long the networks train.
    measure_gross_capture = finalisation.measure_gross_capture
    monkeypatch.setattr(
        finalisation, "measure_gross_capture", lambda *inputs: measure_gross_capture(*inputs[:3], np.inf, inputs[4])
    )
    monkeypatch.setattr(finalisation, "EXTRA_STEPS", 2)

    with caplog.at_level("INFO"), pytest.raises(SimrefError, match="capture rate 0 on gross defects of kind"):
        calibrate([CONTACTS.generate_frame(0, (128, 256)).pixels], tmp_path / "recipe", steps=9)
    assert "training for 2 more steps" in caplog.text
    assert not any(tmp_path.iterdir())


def test_briefly_trained_recipe_detects_a_missing_line(tmp_path):
    lines = Simulator("lines", 0)
    frames = [lines.generate_frame(index, (256, 256)).pixels for index in range(36)]
    recipe = calibrate(frames[:6], tmp_path / "recipe", steps=60)
    for pixels in frames[6:]:
        pixels[:, 100:127] = np.random.default_rng(0).normal(lines.process.outside_level, 6, (256, 27))

    assert set(recipe.manifest.calibration["gross_capture_rates"]) == {
        "large particle",
        "missing line",
        "missing pattern",
    }
    assert {result.verdict for result in Inspector(recipe.path).inspect_batch(frames[6:])} == {"defective"}


def test_calibrate_works_from_one_frame_of_bare_wafer_with_a_dark_border(tmp_path):
    def make_bare_frame(seed):
        rng = np.random.default_rng(seed)
        shading = cv2.resize(rng.normal(0, 2, (3, 3)), (480, 480), interpolation=cv2.INTER_CUBIC)
        pixels = 110 + shading + cv2.GaussianBlur(rng.normal(0, 5, (480, 480)), (0, 0), 1)
        return cv2.rectangle(pixels.round().astype(np.uint8), (0, 0), (479, 479), 30, 2)

    recipe = calibrate([make_bare_frame(0)], tmp_path / "recipe", steps=100)
    frames = [make_bare_frame(1), cv2.ellipse(make_bare_frame(2), (200, 260), (14, 8), 30, 0, 360, 70, -1)]

    assert [result.verdict for result in Inspector(recipe.path).inspect_batch(frames)] == ["clean", "defective"]


def test_recipe_image_area_applies_to_inspection_and_appears_in_the_report(tmp_path):
    frames = [CONTACTS.generate_frame(index, (160, 256)).pixels for index in range(3)]
    for pixels in frames:
        pixels[:, :40] = 255
    recipe = calibrate(frames[:2], tmp_path / "recipe", steps=30, image_area=(40, 0, 216, 160))

    assert Inspector(recipe.path).inspect(frames[2]).inspected == (40, 0, 216, 160)
    assert "image area 40,0,216,160" in (recipe.path / "report.html").read_text()
    assert len(recipe.manifest.calibration["frame_digests"]) == 2


def test_calibrate_rejects_a_non_empty_output_directory_without_modifying_it(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SimrefError, match="exists already"):
        calibrate([CONTACTS.generate_frame(0).pixels], tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("frames", "settings", "expected_message"),
    [
        ([], {}, "at least one"),
        ([], {"generator": "gan"}, "choose from inpaint, vae"),
        ([np.full((99, 99), 7, np.uint8)], {}, "blank"),
        ([np.zeros((40, 99), np.uint8)], {}, "99×40 px"),
        ([np.zeros((99, 99), np.uint8), np.zeros((99, 99, 2), np.uint8)], {}, "one recipe for each kind"),
        ([np.full((99, 99), 5000, np.uint16)], {"bits": 12}, "does not fit in 12 bits"),
        ([CONTACTS.generate_frame(0, (99, 99)).pixels], {"backbone": __file__}, "does not contain ResNet-18"),
        (
            [CONTACTS.generate_frame(0, (99, 99)).pixels],
            {"steps": 1, "false_alarm_rate": 1e-300},
            r"synthetic-defect capture rate [\d.]+ is below the minimum of 0\.1",
        ),
    ],
)
def test_calibrate_rejects_invalid_input_and_writes_nothing(tmp_path, monkeypatch, frames, settings, expected_message):
    monkeypatch.setattr(finalisation, "EXTRA_STEPS", 1)
    with pytest.raises(SimrefError, match=expected_message):
        calibrate(frames, tmp_path / "recipe", **settings)
    assert not any(tmp_path.iterdir())
