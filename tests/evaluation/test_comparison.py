import json
import shutil

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from simref.cli import main


@pytest.fixture
def copy_recipe(recipe_path, tmp_path):
    def copy_with_settings(name, **settings):
        path = shutil.copytree(recipe_path, tmp_path / name) / "recipe.json"
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"false_alarm_rate": 0.0001} | settings))
        return path.parent

    return copy_with_settings


def run_compare(old_path, new_path, dataset, expected_status):
    output_directory = dataset.parent / "out"
    arguments = ["compare", old_path, new_path, dataset, "--out", output_directory, "--precision", "fp32"]
    invocation = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert invocation.exit_code == expected_status, invocation.output
    if expected_status == 2:
        return invocation.output
    comparison = json.loads((output_directory / "comparison.json").read_bytes())
    assert comparison["may_replace"] == (expected_status == 0)
    assert "\n".join(comparison["summary"]) in invocation.stdout
    return comparison


def list_changes(changes):
    return sorted((change["frame_id"].rsplit("/", 1)[1], change["change"]) for change in changes)


def test_compare_accepts_an_equal_recipe_and_lists_every_defect(copy_recipe, dataset):
    recipe = copy_recipe("old")
    comparison = run_compare(recipe, recipe, dataset, 0)
    assert list_changes(comparison["defects"]) == [("0.png", "found"), ("0.png", "found"), ("miss.png", "missed")]
    assert [defect["margin_change"] for defect in comparison["defects"]] == [0, 0, 0]
    assert list_changes(comparison["false_alarms"]) == [("alarm.png", "kept")]


def test_compare_refuses_a_recipe_that_loses_defects_and_shows_them(copy_recipe, dataset):
    old, new = copy_recipe("old"), copy_recipe("<i>new", min_defect_px=100)
    comparison = run_compare(old, new, dataset, 1)
    lost = [defect for defect in comparison["defects"] if defect["change"] == "lost"]
    assert [defect["box"] for defect in lost] == [[50, 50, 24, 24]] * 2
    assert "smaller than min_defect_px" in comparison["reasons"][0]
    assert list_changes(comparison["false_alarms"]) == [("alarm.png", "lost")]
    html = (dataset.parent / "out/report.html").read_text(encoding="utf-8")
    assert html.split("Defects lost: 2")[1].split("<h2>")[0].count("data:image/jpeg") == 2
    assert "<b>lot" not in html and "<i>new" not in html

    counts = run_compare(new, old, dataset, 1)["counts"]
    assert (counts["defects_gained"], counts["defects_lost"], counts["false_alarms_gained"]) == (2, 0, 1)


def test_compare_reports_the_margin_that_a_lower_threshold_adds(copy_recipe, dataset):
    comparison = run_compare(copy_recipe("old", false_alarm_rate=1e-6), copy_recipe("new"), dataset, 0)
    for defect in comparison["defects"]:
        assert 0 < defect["margin_change"] == pytest.approx(defect["new_score"] - defect["old_score"], abs=0.002)


def test_compare_reads_a_labels_directory_in_which_an_empty_mask_means_clean(copy_recipe, dataset):
    labels = dataset.parent / "labels"
    for directory in ("images", "masks"):
        (labels / directory).mkdir(parents=True)
    shutil.copy(dataset / "test/blot/0.png", labels / "images")
    shutil.copy(dataset / "ground_truth/blot/0_mask.png", labels / "masks/0.png")
    shutil.copy(dataset / "test/good/alarm.png", labels / "images")
    cv2.imwrite(labels / "masks/alarm.png", np.zeros((128, 128), np.uint8))
    new = copy_recipe("new", care={"ignore": [[0, 0, 128, 100]]})
    comparison = run_compare(copy_recipe("old"), new, labels, 1)
    assert [(defect["change"], defect["cause"]) for defect in comparison["defects"]] == [
        ("lost", "it is outside the inspected area")
    ]
    assert (comparison["counts"]["clean_frames"], comparison["counts"]["false_alarms_lost"]) == (1, 1)


def test_compare_counts_a_defective_frame_without_a_mask_as_one_defect(copy_recipe, dataset):
    shutil.rmtree(dataset / "ground_truth")
    comparison = run_compare(copy_recipe("old"), copy_recipe("new", min_defect_px=100), dataset, 1)
    assert [defect["box"] for defect in comparison["defects"]] == [None] * 3
    assert comparison["counts"]["defects_lost"] == 2


def test_compare_refuses_a_recipe_if_a_frame_is_not_inspected(copy_recipe, dataset):
    (dataset / "test/good/0.png").write_bytes(b"not an image")
    cv2.imwrite(dataset / "test/blot/0.png", np.zeros((128, 128), np.uint8))
    recipe = copy_recipe("old")
    comparison = run_compare(recipe, recipe, dataset, 1)
    assert len(comparison["not_inspected"]) == 2
    assert "did not inspect: 2" in comparison["reasons"][0]


def test_compare_tests_capture_on_synthetic_defects_if_the_dataset_has_none(copy_recipe, dataset, monkeypatch):
    monkeypatch.setattr("simref.calibration.fitting.sensitivity.DEFECT_COUNT", 40)
    for kind in ("blot", "<b>lot"):
        shutil.rmtree(dataset / "test" / kind)
    old, new = copy_recipe("old"), copy_recipe("new", min_defect_px=30)
    comparison = run_compare(old, new, dataset, 1)
    assert comparison["synthetic"]["gained"] == 0 and comparison["synthetic"]["lost"] > 10
    assert "synthetic capture falls" in comparison["reasons"][0]

    (old / "frames.safetensors").unlink()
    assert "capture is not tested" in run_compare(old, new, dataset, 1)["reasons"][0]


@pytest.mark.parametrize("name", ["comparison.json", "report.html"])
def test_compare_does_not_replace_a_users_file(recipe_path, dataset, name):
    path = dataset.parent / "out" / name
    path.parent.mkdir()
    path.write_text("[1]")
    assert f"would replace {path}" in run_compare(recipe_path, recipe_path, dataset, 2)
    assert path.read_text() == "[1]"
