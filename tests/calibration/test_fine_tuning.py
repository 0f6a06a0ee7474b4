"""Tests of an update's rounds. Training is replaced by a fake; test_update.py has the real one."""

import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from msgspec.structs import replace as replace_fields

from simref import Inspector
from simref.calibration.data.dataset import CalibrationDataset
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.data.sources import FrameEntry
from simref.calibration.data.stored_frames import load_frames
from simref.calibration.finalisation import RecipeBuilder
from simref.calibration.fine_tuning import FineTuner, supersede_samples
from simref.cli import main
from simref.evaluation.comparison import FalseAlarmChange
from simref.simulator.sem import Simulator

SHAPE = (128, 128)


@pytest.fixture
def run_update(recipe_path, tmp_path, monkeypatch):
    """Run `update` on a labelled miss and a flagged clean frame. Each round writes the old recipe with new settings."""
    mask = np.zeros(SHAPE, np.uint8)
    mask[50:74, 40:64] = 255
    pixels = [Simulator("lines", 0).generate_frame(index, SHAPE).pixels for index in range(2)]
    images = {"labels/images/miss": pixels[0], "labels/masks/miss": mask, "clean/blot": np.maximum(pixels[1], mask)}
    for name, image in images.items():
        (tmp_path / name).parent.mkdir(parents=True)
        cv2.imwrite(tmp_path / f"{name}.png", image)

    def run_rounds(arguments, round_settings):
        datasets = []

        def build_fake_recipe(builder, steps, earlier_steps, provenance):
            path = shutil.copytree(recipe_path, builder.directory, dirs_exist_ok=True) / "recipe.json"
            path.write_text(json.dumps(json.loads(path.read_bytes()) | round_settings[len(datasets)]))
            datasets.append(builder.dataset)

        monkeypatch.setattr(RecipeBuilder, "build", build_fake_recipe)
        monkeypatch.setattr("simref.calibration.fitting.sensitivity.DEFECT_COUNT", 24)
        monkeypatch.setattr("simref.calibration.qualification.MAX_HELD_OUT_AREA_PX", 1)
        monkeypatch.chdir(tmp_path)
        invocation = CliRunner().invoke(main, ["update", str(recipe_path), "-o", "new", *arguments])
        assert len(datasets) == len(round_settings), invocation.output
        return invocation, datasets, json.loads((tmp_path / "new/comparison/comparison.json").read_bytes())

    return run_rounds


def test_update_names_what_it_has_not_learned_after_the_last_round_and_exits_with_1(run_update):
    invocation, datasets, comparison = run_update(
        ["--labels", "labels", "--clean", "clean", "--max-rounds", "2"], [{}, {}]
    )
    assert invocation.exit_code == 1
    assert "miss.png: the defect at (52, 62) is missed" in invocation.stderr
    assert "blot.png: clean pattern at" in invocation.stderr
    assert len(comparison["unlearned"]) == 2
    assert "\r" not in invocation.stderr  # no progress bar
    point_counts = [sum(len(sample.unlearned_points) for sample in dataset.train) for dataset in datasets]
    assert point_counts[0] == 0 and point_counts[1] >= 8


def test_update_stops_once_it_has_learned_and_prints_a_fall_in_synthetic_capture(run_update):
    invocation, _, comparison = run_update(["--clean", "clean"], [{}, {"min_defect_px": 100}])
    assert (invocation.exit_code, comparison["unlearned"], comparison["may_replace"]) == (0, [], False)
    assert 'recipe "new" may NOT replace "lines"\n  synthetic capture falls from' in invocation.stdout


def test_update_does_not_train_again_for_a_defect_outside_the_care_areas(run_update):
    invocation, _, _ = run_update(["--labels", "labels"], [{"care": {"ignore": [[0, 0, 128, 80]]}}])
    assert invocation.exit_code == 1
    assert "is missed: it is outside the inspected area" in invocation.stderr


def test_supersede_samples_prefers_the_new_labels_of_a_stored_frame():
    pixels, other_pixels = np.random.default_rng(0).random((2, 64, 64, 1), np.float32)
    frame, other_frame = CalibrationSample("a", pixels), CalibrationSample("a", other_pixels)
    train, held_out = frame.crop(slice(48), slice(64)), frame.crop(slice(48, 64), slice(64))
    stored = CalibrationDataset([train, other_frame], [held_out], 2, 2, 64 * 64, 8, None)
    mask = np.zeros((64, 64), bool)
    mask[50, 7] = True

    superseded = supersede_samples(stored, [replace(frame, name="renamed", mask=mask)])

    assert superseded.train == [other_frame]
    assert superseded.held_out[0].list_marked_points() == [(7, 2)]


def test_train_round_stops_ignoring_only_a_region_that_was_reported_as_a_defect(recipe_path, tmp_path, monkeypatch):
    datasets, boxes = [], [(10, 10, 20, 20), (80, 90, 20, 20)]
    monkeypatch.setattr("simref.calibration.fine_tuning._find_nuisance_boxes", lambda *_: {"a": boxes})
    monkeypatch.setattr(RecipeBuilder, "build", lambda builder, *_: datasets.append(builder.dataset))
    inspector = Inspector(recipe_path, "openvino")
    entries = [FrameEntry("a", Simulator("lines", 0).generate_frame(0, SHAPE).pixels)]
    fine_tuner = FineTuner(inspector, inspector, load_frames(inspector.recipe), entries, 0, False)
    false_alarm = FalseAlarmChange(frame_id="a", box=(15, 15, 4, 4), change="kept", old_score=2, new_score=2)
    directory = shutil.copytree(recipe_path, tmp_path / "new")

    for unlearned in [], [replace_fields(false_alarm, frame_id="b")], [false_alarm], []:
        fine_tuner.train_round(directory, 1, unlearned)

    ignored_boxes = [cv2.boundingRect(dataset.train[-1].ignore_mask.view(np.uint8)) for dataset in datasets]
    assert ignored_boxes == [(10, 10, 90, 100)] * 2 + [boxes[1]] * 2
