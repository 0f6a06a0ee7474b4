import json
import shutil

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from factories import make_inspected_frame

from simref import Inspector
from simref.cli import main
from simref.core.frame import compute_pixel_digest
from simref.evaluation.matching import SCORERS
from simref.evaluation.runner import compare_with_labels
from simref.simulator.sem import Simulator

SHAPE = (128, 128)


def run_evaluate(recipe_path, dataset, expected_status=0):
    output_directory = dataset.parent / "out"
    arguments = [
        "evaluate",
        str(recipe_path),
        str(dataset),
        "--out",
        str(output_directory),
        "--false-alarm-rate",
        "0.0001",
    ]
    invocation = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert invocation.exit_code == expected_status, invocation.output
    return (
        invocation.output if expected_status == 2 else json.loads((output_directory / "evaluation.json").read_bytes())
    )


def test_evaluate_reports_a_miss_and_a_false_alarm_in_the_metrics_and_the_html(recipe_path, dataset):
    summary = run_evaluate(recipe_path, dataset)
    assert list(summary["figures"]) == ["difference", "segmenter", "patchcore", "fused"]
    fused = summary["figures"]["fused"]
    assert [fused[name] for name in ("capture_rate", "filter_rate", "f_score")] == pytest.approx([2 / 3] * 3)
    assert fused["capture_by_kind"] == {"<b>lot": 1.0, "blot": 0.5}
    sizes = [size for size in fused["capture_by_size"] if size["defects"]]
    assert sizes == [{"min_px": 17, "max_px": 32, "defects": 3, "found": 2}]
    assert 0.3 < fused["aupro"] < 0.9

    first_frame = summary["frames"][0]
    result = Inspector(recipe_path, false_alarm_rate=0.0001).inspect(cv2.imread(first_frame["frame_id"], 0))
    assert first_frame["scores"] == pytest.approx({**result.detectors, "fused": result.score})

    html = (dataset.parent / "out" / "report.html").read_text(encoding="utf-8")
    misses, false_alarms = html.split("Worst misses")[1].split("Worst false alarms")
    assert (misses.count("<h3>"), false_alarms.count("<h3>")) == (1, 1)
    assert "miss.png" in misses
    assert "alarm.png" in false_alarms
    assert "<b>lot" not in html


def test_evaluate_counts_an_uninspected_frame_as_misclassified(recipe_path, dataset):
    (dataset / "test/good/0.png").write_bytes(b"not an image")
    cv2.imwrite(str(dataset / "test/blot/0.png"), np.zeros(SHAPE, np.uint8))
    summary = run_evaluate(recipe_path, dataset, expected_status=1)
    fused = summary["figures"]["fused"]
    assert (fused["capture_rate"], fused["filter_rate"], fused["defects_found"]) == pytest.approx((1 / 3, 1 / 3, 1))
    assert (summary["counts"]["not_inspected"], summary["counts"]["defects"]) == (2, 3)


def test_evaluate_writes_null_for_undefined_metrics(recipe_path, dataset):
    shutil.rmtree(dataset / "ground_truth")
    shutil.rmtree(dataset / "test/good")
    summary = run_evaluate(recipe_path, dataset)
    fused = summary["figures"]["fused"]
    assert fused["filter_rate"] is fused["auroc"] is fused["aupro"] is None
    assert summary["counts"]["without_mask"] == 3


def test_evaluate_rejects_an_invalid_dataset_and_states_the_cause(recipe_path, dataset):
    assert "no test/ subdirectory" in run_evaluate(recipe_path, dataset / "test", expected_status=2)
    cv2.imwrite(str(dataset / "ground_truth/blot/0_mask.png"), np.zeros((64, 64), np.uint8))
    assert "0_mask.png has shape (64, 64)" in run_evaluate(recipe_path, dataset, expected_status=2)


def test_compare_with_labels_uses_score_maps_for_detectors_and_the_mask_for_the_fusion():
    _, result = make_inspected_frame([(10, 10, 4, 4)], inspected=(0, 0, 300, 150))
    truth_mask = make_inspected_frame([(12, 12, 4, 4), (100, 100, 8, 2)])[1].mask > 0
    score_maps = {scorer: np.zeros(truth_mask.shape, np.float32) for scorer in SCORERS}
    score_maps["patchcore"][101, 107] = score_maps["difference"][99, 99] = 1.5
    labels, overlaps = compare_with_labels(result, score_maps, truth_mask)
    assert {label.defect.box: label.found_by for label in labels} == {
        (12, 12, 4, 4): {"fused"},
        (100, 100, 8, 2): {"patchcore"},
    }
    assert overlaps["fused"].background.sum() == 300 * 150 - 32  # the data bar is excluded from the background


def copy_recipe(recipe_path, directory, frame_digests):
    path = shutil.copytree(recipe_path, directory / "recipe")
    manifest = json.loads((path / "recipe.json").read_bytes())
    manifest["calibration"]["frame_digests"] = frame_digests
    (path / "recipe.json").write_text(json.dumps(manifest))
    return path


def test_evaluate_excludes_frames_whose_digests_are_in_the_manifest(recipe_path, dataset, caplog):
    path = dataset / "test/good/1.png"
    recipe = copy_recipe(recipe_path, dataset.parent, [compute_pixel_digest(cv2.imread(str(path)))])
    (recipe / "frames.safetensors").unlink()
    summary = run_evaluate(recipe, dataset)
    assert summary["calibration_frames"] == [str(path)]
    assert (summary["counts"]["clean_frames"], summary["figures"]["fused"]["filter_rate"]) == (2, 0.5)
    assert "1.png, are calibration frames" in caplog.text
    assert "calibration frames, excluded" in (dataset.parent / "out/report.html").read_text(encoding="utf-8")


def test_evaluate_recognises_stored_frames_without_digests_and_fails_if_no_other_remains(recipe_path, tmp_path):
    (tmp_path / "set/test/good").mkdir(parents=True)
    for index, scale in enumerate([np.uint8(1), np.uint16(16)]):
        pixels = Simulator("lines", 0).generate_frame(10_000 + index, (256, 256)).pixels
        cv2.imwrite(f"{tmp_path}/set/test/good/{index}.tif", pixels * scale)
    summary = run_evaluate(copy_recipe(recipe_path, tmp_path, []), tmp_path / "set", expected_status=1)
    assert (summary["counts"]["calibration_frames"], summary["figures"]["fused"]["filter_rate"]) == (2, None)


@pytest.mark.parametrize("name", ["test/scratch", "ground_truth/scratch"])
def test_evaluate_rejects_a_link_to_an_unmounted_directory(recipe_path, dataset, name):
    (dataset / name).symlink_to("unmounted")
    assert "is a link to unmounted" in run_evaluate(recipe_path, dataset, expected_status=2)


@pytest.mark.parametrize("name", ["evaluation.json", "report.html"])
def test_evaluate_replaces_its_own_output_but_not_a_users_file(recipe_path, dataset, name):
    assert run_evaluate(recipe_path, dataset)["counts"] == run_evaluate(recipe_path, dataset)["counts"]
    path = dataset.parent / "out" / name
    path.write_text('{"notes": "mine"}')
    assert f"would replace {path}" in run_evaluate(recipe_path, dataset, expected_status=2)
    assert path.read_text() == '{"notes": "mine"}'
