"""A recipe that a released commit wrote gives the same verdicts in every later release."""

import json

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

import simref
from simref.backends import device
from simref.calibration.update import update
from simref.cli import main

SCORE_TOLERANCE = 0.1  # the expected scores are from INT8 graphs on another CPU
BOX_TOLERANCE_PX = 4


@pytest.mark.parametrize(("backend", "precision"), [("openvino", None), ("openvino", "fp32"), ("torch", None)])
def test_released_recipe_gives_the_released_verdicts(release_directory, backend, precision):
    inspector = simref.Inspector(release_directory / "recipe", backend, precision)
    records = map(json.loads, (release_directory / "expected.jsonl").read_text().splitlines())
    inspected_records = [record for record in records if record["score"] is not None]
    assert {record["verdict"] for record in inspected_records} == {"clean", "defective"}

    for expected in inspected_records:
        result = inspector.inspect(cv2.imread(release_directory / expected["frame_id"], cv2.IMREAD_GRAYSCALE))
        assert (result.verdict, result.recipe) == (expected["verdict"], expected["recipe"])
        assert result.score == pytest.approx(expected["score"], rel=SCORE_TOLERANCE, abs=SCORE_TOLERANCE)
        boxes, expected_boxes = [d.box for d in result.defects], [d["box"] for d in expected["defects"]]
        np.testing.assert_allclose(boxes, expected_boxes, atol=BOX_TOLERANCE_PX)
    assert inspector.inspect(np.zeros((512, 512), np.uint8)).verdict == "uninspectable"


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_released_recipe_builds_with_tensorrt(release_directory, precision, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(device, "find_gpu", lambda: None)
    monkeypatch.setenv("SIMREF_CACHE", str(tmp_path))

    outcome = CliRunner().invoke(main, ["build", str(release_directory / "recipe"), "--precision", precision])

    assert outcome.exit_code == 0, outcome.output
    assert sum(path.stat().st_size > 50_000 for path in tmp_path.glob("engines/*")) >= 3


def test_update_converts_a_released_recipe_to_the_current_format(release_directory, tmp_path):
    recipe = update(release_directory / "recipe", tmp_path / "recipe", steps=100)
    paths = sorted(release_directory.glob("frames/*.png"))
    results = simref.Inspector(recipe.path).inspect_batch([cv2.imread(path, cv2.IMREAD_GRAYSCALE) for path in paths])

    assert (recipe.manifest.format, recipe.manifest.networks.fusion) == (2, "multiscale")
    assert [result.verdict for result in results] == ["defective"] * 6 + ["clean"] * 6
