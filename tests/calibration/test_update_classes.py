"""Classes through `update`, and then through `evaluate` and `compare`."""

import json
import shutil
import sys

import cv2
import fakes
import numpy as np
import pytest
from click.testing import CliRunner

from simref import Inspector
from simref.calibration.augmentation.examples import TrainingExample
from simref.calibration.finalisation import RecipeBuilder
from simref.cli import main
from simref.recipe.manifest import Recipe
from simref.simulator.dataset import write_png
from simref.simulator.sem import Simulator

SHAPE = (128, 128)
LEVELS = {"bright": 255, "<b>dark": 0}


def write_disc_frame(path, index, level):
    """Write a frame with a disc of grey `level`, and return the disc's centre and its mask."""
    centre = np.random.default_rng(index).integers(40, 88, 2).tolist()
    mask = cv2.circle(np.zeros(SHAPE, np.uint8), centre, 13, 255, -1)
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(path, np.where(mask, np.uint8(level), Simulator("lines", 0).generate_frame(index, SHAPE).pixels))
    return centre, mask


def run_command(*arguments, expected_status=0):
    invocation = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert invocation.exit_code == expected_status, invocation.output
    return invocation.output


@pytest.fixture(scope="module", autouse=True)
def shorten_comparison():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("simref.calibration.fitting.sensitivity.DEFECT_COUNT", 8)
        monkeypatch.setattr("simref.calibration.qualification.MAX_HELD_OUT_AREA_PX", 1)
        yield


@pytest.fixture(scope="module")
def workspace(recipe_path, tmp_path_factory):
    """A directory with classes.csv, the recipe `classified` that was updated with it, and a dataset of other frames."""
    directory, rows = tmp_path_factory.mktemp("classes"), ["file,x,y,class"]
    for index, name in enumerate([*LEVELS] * 8):
        (x, y), _ = write_disc_frame(directory / f"examples/{index}.png", index, LEVELS[name])
        rows.append(f"examples/{index}.png,{x},{y},{name}")
    (directory / "classes.csv").write_text("\n".join(rows))
    for index, name in enumerate([*LEVELS] * 3, 100):
        _, mask = write_disc_frame(directory / f"set/test/{name}/{index}.png", index, LEVELS[name])
        (directory / "set/ground_truth" / name).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(directory / f"set/ground_truth/{name}/{index}.png", mask)
    output = run_command("update", recipe_path, "-o", directory / "classified", "--classes", directory / "classes.csv")
    assert 'recipe "classified" may replace' in output
    return directory


def test_update_with_classes_alone_leaves_detection_unchanged(recipe_path, workspace):
    old, new = (Recipe.load(path).manifest for path in (recipe_path, workspace / "classified"))
    assert [defect_class.name for defect_class in new.classes] == list(LEVELS)
    assert old.files.items() <= new.files.items() and old.tails == new.tails


def test_classes_on_the_fake_tensorrt_backend_match_those_on_openvino(workspace, tmp_path, monkeypatch):
    fakes.install_fake_gpu(monkeypatch, tmp_path)
    frames = [cv2.imread(path, cv2.IMREAD_GRAYSCALE) for path in sorted(workspace.glob("set/test/*/*.png"))]

    expected, actual = (
        [
            max(result.defects, key=lambda defect: defect.area_px).class_name
            for result in Inspector(workspace / "classified", backend, "fp32").inspect_batch(frames)
        ]
        for backend in ("openvino", "tensorrt")
    )

    assert actual == expected
    assert set(LEVELS) <= set(actual)


def test_update_that_trains_keeps_the_classes_and_adds_new_ones(recipe_path, workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(
        RecipeBuilder, "build", lambda builder, *_: shutil.copytree(recipe_path, builder.directory, dirs_exist_ok=True)
    )
    cv2.imwrite(tmp_path / "clean.png", Simulator("lines", 0).generate_frame(0, SHAPE).pixels)
    run_command("update", workspace / "classified", "-o", tmp_path / "kept", "--clean", tmp_path / "clean.png")
    result = Inspector(tmp_path / "kept").inspect(cv2.imread(workspace / "examples/0.png", cv2.IMREAD_GRAYSCALE))
    assert result.defects[0].class_name == "bright"

    (x, y), _ = write_disc_frame(tmp_path / "grey.png", 50, 128)
    (tmp_path / "more.csv").write_text(f"file,x,y,class\ngrey.png,{x},{y},grey\ngrey.png,{x},{y},other\n")
    arguments = ["-o", tmp_path / "added", "--clean", tmp_path / "clean.png", "--classes", tmp_path / "more.csv"]
    assert "is in the same detection" in run_command("update", tmp_path / "kept", *arguments, expected_status=1)
    assert [each.name for each in Recipe.load(tmp_path / "added").manifest.classes] == [*LEVELS, "other"]


def test_update_refuses_an_invalid_class_example_before_training(recipe_path, workspace, tmp_path, monkeypatch):
    monkeypatch.delattr(RecipeBuilder, "build")
    (tmp_path / "classes.csv").write_text("file,x,y,class\nabsent.png,1,1,bright\n")
    arguments = ["-o", tmp_path / "new", "--clean", workspace / "examples", "--classes", tmp_path / "classes.csv"]
    assert "line 2" in run_command("update", recipe_path, *arguments, expected_status=2)
    assert not (tmp_path / "new").exists()


def test_evaluate_takes_the_true_classes_from_directories_or_from_a_table(workspace, tmp_path):
    arguments = ["evaluate", workspace / "classified", workspace / "set", "--out", tmp_path]
    assert "class accuracy on detected defects" in run_command(*arguments)
    metrics = json.loads((tmp_path / "evaluation.json").read_bytes())["classification"]
    assert metrics["detected"] == 6 and metrics["correct"] >= 5
    assert metrics["by_class"]["bright"]["purity"] == 1
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<h2>Classes</h2>" in html and "<b>dark" not in html

    x, y = np.random.default_rng(100).integers(40, 88, 2)
    file = workspace / "set/test/bright/100.png"
    (tmp_path / "truth.csv").write_text(f"file,x,y,class\n{file},{x},{y},<b>dark\n{file},1,1,bright\n")
    run_command(*arguments, "--classes", tmp_path / "truth.csv")
    metrics = json.loads((tmp_path / "evaluation.json").read_bytes())["classification"]
    assert (metrics["accuracy"], metrics["confusion"]["<b>dark"]["bright"]) == (0, 1)
    assert metrics["by_class"]["bright"] == {"defects": 1, "detected": 0, "accuracy": None, "purity": 0}


def test_compare_refuses_a_recipe_whose_nuisance_class_hides_labelled_defects(workspace, tmp_path):
    path = shutil.copytree(workspace / "classified", tmp_path / "new") / "recipe.json"
    manifest = json.loads(path.read_bytes())
    manifest["classes"][0]["nuisance"] = True
    path.write_text(json.dumps(manifest))
    arguments = [workspace / "classified", path.parent, workspace / "set", "--out", tmp_path / "out"]
    assert 'it is classified as the nuisance "bright"' in run_command("compare", *arguments, expected_status=1)


def test_update_keeps_a_nuisance_class_out_of_training_and_still_counts_it(
    recipe_path, workspace, tmp_path, monkeypatch
):
    datasets = []

    def build_fake_recipe(builder, *_):
        shutil.copytree(recipe_path, builder.directory, dirs_exist_ok=True)
        datasets.append(builder.dataset)

    monkeypatch.setattr(RecipeBuilder, "build", build_fake_recipe)
    image_path = tmp_path / "labels/images/a.png"
    (x, y), disc_mask = write_disc_frame(image_path, 0, LEVELS["bright"])
    write_png(tmp_path / "labels/masks/a.png", np.zeros(SHAPE, np.uint8))
    (tmp_path / "more.csv").write_text(f"file,x,y,class,nuisance\n{image_path},{x},{y},bright,yes\n")
    arguments = ["-o", tmp_path / "new", "--labels", tmp_path / "labels", "--classes", tmp_path / "more.csv"]
    run_command("update", workspace / "classified", *arguments)

    [sample] = [sample for dataset in datasets for sample in dataset.train if sample.ignore_mask is not None]
    assert sample.ignore_mask[disc_mask > 0].all() and sample.ignore_mask.mean() < 0.5
    assert sample.list_marked_points() == []
    assert [path.name for path in (tmp_path / "new").iterdir() if path.is_dir()] == ["comparison"]
    result = Inspector(tmp_path / "new").inspect(cv2.imread(image_path, cv2.IMREAD_GRAYSCALE))
    assert (result.verdict, [nuisance.class_name for nuisance in result.nuisances]) == ("clean", ["bright"])


def test_update_and_compare_report_the_synthetic_defects_that_a_nuisance_class_filters(
    recipe_path, workspace, tmp_path, monkeypatch
):
    def sample_discs():
        """Yield copies of the class examples, as fake synthetic defects."""
        for index, name in enumerate([*LEVELS] * 6):
            _, mask = write_disc_frame(tmp_path / "disc.png", index, LEVELS[name])
            pixels = cv2.imread(tmp_path / "disc.png", cv2.IMREAD_GRAYSCALE)[..., None] / np.float32(255)
            yield TrainingExample(pixels, pixels, pixels, mask / np.float32(255), np.ones(SHAPE), None)

    monkeypatch.setattr("simref.calibration.qualification.sample_test_defects", lambda *_: list(sample_discs()))
    (x, y), _ = write_disc_frame(tmp_path / "a.png", 0, LEVELS["bright"])
    (tmp_path / "more.csv").write_text(f"file,x,y,class,nuisance\na.png,{x},{y},bright,yes\n")
    output = run_command("update", workspace / "classified", "-o", tmp_path / "new", "--classes", tmp_path / "more.csv")
    note = 'the nuisance class "bright" filters 6 of the 12 synthetic defects'
    assert note in output and "synthetic defects found: 12 -> 6 of 12" in output and "may NOT replace" in output
    assert "filters 6 of the 12" in (tmp_path / "new/comparison/report.html").read_text(encoding="utf-8")

    shutil.copytree(workspace / "set", tmp_path / "set", ignore=shutil.ignore_patterns("bright"))
    arguments = ["compare", workspace / "classified", tmp_path / "new", tmp_path / "set", "--out", tmp_path / "out"]
    assert note in run_command(*arguments)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "the nuisance classes are not tested on synthetic defects" in run_command(*arguments)
