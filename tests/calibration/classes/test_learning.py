import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from simref.calibration.classes.learning import (
    copy_recipe,
    learn_classes,
    load_examples,
    write_classifier,
)
from simref.core.errors import RecipeError, SimrefError
from simref.core.frame import CareAreas, Frame
from simref.core.result import Result
from simref.inspection.inspector import Inspector
from simref.recipe.manifest import CLASS_EXAMPLES_FILE, CLASSIFIER_FILE, MANIFEST_FILE, Recipe, compute_sha256
from simref.simulator.dataset import CLASS_EXAMPLE_SITE, write_class_examples, write_png
from simref.simulator.sem import DEFECT_KINDS, Simulator

SIMULATOR = Simulator("lines")
SHAPE = (128, 128)


@pytest.fixture(scope="module")
def classes_csv(tmp_path_factory):
    return write_class_examples(tmp_path_factory.mktemp("examples"), SIMULATOR, 10, SHAPE)


@pytest.fixture(scope="module")
def classified_path(recipe_path, classes_csv, tmp_path_factory):
    path = tmp_path_factory.mktemp("classified") / "m1"
    assert learn_classes(recipe_path, path, classes_csv).unlearned == []
    return path


def generate_frames(kind, count, shape=SHAPE):
    return [SIMULATOR.generate_frame(index, shape, defective=True, kind=kind) for index in range(count)]


def write_csv(directory, rows, header="file,x,y,class"):
    (directory / "new.csv").write_text("\n".join([header, *rows]))
    return directory / "new.csv"


def copy_with_classes(source, target, edit_class):
    manifest = json.loads((shutil.copytree(source, target) / MANIFEST_FILE).read_text())
    manifest["classes"] = [edit_class(defect_class) for defect_class in reversed(manifest["classes"])]
    (target / MANIFEST_FILE).write_text(json.dumps(manifest))
    return target


def draw_disc(pixels, x, y):
    return cv2.add(pixels, cv2.GaussianBlur(cv2.circle(np.zeros_like(pixels), (x, y), 7, 70, -1), (0, 0), 0.7))


def test_classes_are_recognised_and_leave_detection_unchanged(recipe_path, classified_path):
    old, new = Inspector(recipe_path, "openvino"), Inspector(classified_path, "openvino")
    numbers = {defect_class.name: defect_class.number for defect_class in new.recipe.manifest.classes}
    is_correct = []
    for frame in (frame for kind in DEFECT_KINDS["lines"] for frame in generate_frames(kind, 10)):
        expected, result = old.inspect(frame.pixels), new.inspect(frame.pixels)
        cleared = [replace(item, class_name=None, class_confidence=None, class_number=None) for item in result.defects]
        assert (result.score, tuple(cleared)) == (expected.score, expected.defects)
        assert np.array_equal(result.mask, expected.mask)
        assert all(defect.class_number == numbers.get(defect.class_name) for defect in result.defects)
        assert Result.from_header(json.loads(result.encode_header())) == result
        is_correct += [defect.class_name == frame.kind for defect in result.defects[:1]]
    assert numbers == {"bridge": 1, "open": 2, "particle": 3, "scratch": 4}
    assert len(is_correct) > 35 and np.mean(is_correct) >= 0.8


def test_defects_of_an_unlabelled_kind_are_unknown_and_never_nuisance(recipe_path, classes_csv, tmp_path):
    rows = [f"{classes_csv.parent}/{row},yes" for row in classes_csv.read_text().split()[1:] if "open" not in row]
    learn_classes(recipe_path, tmp_path / "m2", write_csv(tmp_path, rows, "file,x,y,class,nuisance"))
    results = Inspector(tmp_path / "m2", "openvino").inspect_batch([f.pixels for f in generate_frames("open", 10)])
    assert sum([defect.class_name for defect in result.defects] == ["unknown"] for result in results) >= 8


def test_nuisances_are_listed_apart_and_leave_the_frame_clean(classified_path, tmp_path):
    path = copy_with_classes(
        classified_path, tmp_path / "m2", lambda item: item | {"nuisance": item["name"] == "particle"}
    )
    inspector, bridge = Inspector(path, "openvino"), generate_frames("bridge", 1, (256, 256))[0]
    x, y = ((position + 100) % 200 + 20 for position in cv2.boundingRect(bridge.mask)[:2])

    result = inspector.inspect(draw_disc(SIMULATOR.generate_frame(0, (256, 256)).pixels, x, y))
    assert (result.verdict, result.defects, result.mask) == ("clean", (), None) and result.score <= 1
    assert [(item.id, item.class_name) for item in result.nuisances] == [(1, "particle")]
    assert result.reference is not None

    for care in CareAreas(), CareAreas(ignore=((x, y, 3, 3),)):
        result = inspector.inspect(Frame(draw_disc(bridge.pixels, x, y), care=care))
        detections = [(item.id, item.class_name) for item in (*result.defects, *result.nuisances)]
        assert detections == [(1, "bridge"), (2, "particle")]
        assert (result.score, np.count_nonzero(result.mask)) == (result.defects[0].score, result.defects[0].area_px)


def test_widespread_detections_are_never_nuisances(recipe_path, tmp_path, monkeypatch):
    pixels = Simulator("logic").generate_frame(1, (256, 256)).pixels
    cv2.imwrite(tmp_path / "a.png", pixels)
    learn_classes(recipe_path, tmp_path / "m2", write_csv(tmp_path, ["a.png,128,128,nuisance"]))
    inspector = Inspector(tmp_path / "m2", "openvino")

    result = inspector.inspect(pixels)
    assert (result.verdict, result.nuisances) == ("defective", ())
    assert {defect.class_name for defect in result.defects} == {"unknown"}
    assert "of the inspected area scores above the threshold" in result.reason

    monkeypatch.setattr("simref.inspection.inspector.WIDESPREAD_CELL_FRACTION", 2)
    assert inspector.inspect(pixels).nuisances


def test_torch_back_end_gives_the_same_classes(classified_path):
    frames = [frame.pixels for kind in DEFECT_KINDS["lines"] for frame in generate_frames(kind, 2)]
    expected_names, names = (
        [[defect.class_name for defect in result.defects] for result in inspector.inspect_batch(frames)]
        for inspector in (Inspector(classified_path, backend, "fp32") for backend in ("openvino", "torch"))
    )
    assert names == expected_names and len({name for row in names for name in row} & set(DEFECT_KINDS["lines"])) >= 3


def test_classes_are_learned_and_refitted_with_captured_references(recipe_path, classes_csv, tmp_path):
    def generate_reference(site):
        return SIMULATOR.generate_frame(site, SHAPE, die=1).pixels

    for index, row in enumerate(classes_csv.read_text().split()[1:]):
        write_png(tmp_path / "references" / row.split(",")[0], generate_reference(CLASS_EXAMPLE_SITE + index))
    manifest_path = shutil.copytree(recipe_path, tmp_path / "captured") / MANIFEST_FILE
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"reference": "captured"}))
    with pytest.raises(SimrefError, match=r"line \d+.*pass --references"):
        learn_classes(tmp_path / "captured", tmp_path / "m2", classes_csv)

    summary = learn_classes(tmp_path / "captured", tmp_path / "m2", classes_csv, tmp_path / "references")
    inspector, is_correct = Inspector(tmp_path / "m2", "openvino"), []
    for kind in DEFECT_KINDS["lines"]:
        for site, frame in enumerate(generate_frames(kind, 5)):
            result = inspector.inspect(Frame(frame.pixels, reference=generate_reference(site)))
            is_correct += [defect.class_name == kind for defect in result.defects[:1]]
    assert len(is_correct) >= 16 and np.mean(is_correct) >= 0.5  # twice the rate of guessing
    assert write_classifier(tmp_path / "captured", inspector.recipe) == summary


@pytest.mark.parametrize("class_names", [("particle", "nuisance"), ("nuisance", "particle")])
def test_stored_nuisance_example_does_not_relabel_a_stored_defect(recipe_path, tmp_path, class_names):
    """The recipe has two examples of separate detections, and its retrained networks detect only one of them."""
    cv2.imwrite(tmp_path / "a.png", draw_disc(SIMULATOR.generate_frame(0, SHAPE).pixels, 60, 60))
    rows = [f"a.png,{x},60,{name}" for x, name in zip((60, 70), class_names, strict=True)]
    example_set, classes = load_examples(Recipe.load(recipe_path), write_csv(tmp_path, rows), None)
    example_set.save(tmp_path / CLASS_EXAMPLES_FILE)
    files = {CLASS_EXAMPLES_FILE: compute_sha256(tmp_path / CLASS_EXAMPLES_FILE)}
    recipe = Recipe.load(recipe_path)
    old_recipe = SimpleNamespace(path=tmp_path, manifest=replace(recipe.manifest, classes=classes, files=files))

    summary = write_classifier(shutil.copytree(recipe_path, tmp_path / "m2"), old_recipe)
    assert [row.defect_class.name for row in summary.statistics] == ["particle"]
    assert summary.unlearned[0].startswith('"nuisance" at')


def test_later_update_keeps_the_examples_and_relabels_a_defect(classified_path, classes_csv, tmp_path):
    name, x, y, _ = classes_csv.read_text().split()[1].split(",")
    new_csv = write_csv(tmp_path, [f"{classes_csv.parent / name},{int(x) + 1},{y},residue"])
    summary = learn_classes(classified_path, tmp_path / "m2", new_csv)

    counts = {row.defect_class.name: row.example_count for row in summary.statistics}
    assert counts == {"bridge": 9, "open": 10, "particle": 10, "scratch": 10, "residue": 1}
    assert "10 examples are recommended" in summary.describe()
    result = Inspector(tmp_path / "m2", "openvino").inspect(cv2.imread(classes_csv.parent / name, 0))
    assert (result.defects[0].class_name, result.defects[0].class_number) == ("residue", 5)


def test_stored_examples_are_refitted_on_other_networks(classified_path, vae_recipe_path, tmp_path):
    copy_recipe(Recipe.load(vae_recipe_path), tmp_path)
    summary = write_classifier(tmp_path, Recipe.load(classified_path))
    assert Recipe.load(tmp_path).manifest.classes == Recipe.load(classified_path).manifest.classes
    assert sum(row.correct_count for row in summary.statistics) >= 28
    assert write_classifier(tmp_path, Recipe.load(vae_recipe_path)) is None


def test_large_frame_is_cropped_and_contradictions_are_named(recipe_path, tmp_path):
    pixels = draw_disc(SIMULATOR.generate_frame(0, (96, 1200)).pixels, 900, 50) * np.uint16(257)
    cv2.imwrite(tmp_path / "a.png", pixels)
    rows = ["a.png,900,50,particle", "a.png,902,51,nuisance", "a.png,100,50,faint"]
    summary = learn_classes(recipe_path, tmp_path / "m2", write_csv(tmp_path, rows))

    [message] = summary.unlearned
    assert message.startswith('"nuisance" at (902, 51) in a.png (line 3) is in the same detection as "particle"')
    assert [(row.defect_class.name, row.undetected_count) for row in summary.statistics] == [
        ("particle", 0),
        ("faint", 1),
    ]
    assert Inspector(tmp_path / "m2", "openvino").inspect(pixels).defects[0].class_name == "particle"


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        (["a.png,5,5,unknown"], "no row with a class"),
        (["absent.png,5,5,open"], "line 2 .*absent.png"),
        (["a.png,5,5,open", "a.png,64,5,open"], r"line 3 .*\(64, 5\) is outside"),
        ([f"a.png,5,5,c{index}" for index in range(101)], "101 classes"),
    ],
)
def test_invalid_classes_file_writes_nothing(recipe_path, tmp_path, rows, expected_message):
    cv2.imwrite(tmp_path / "a.png", SIMULATOR.generate_frame(0, (64, 64)).pixels)
    with pytest.raises(SimrefError, match=expected_message):
        learn_classes(recipe_path, tmp_path / "m2", write_csv(tmp_path, rows))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "new.csv"]


@pytest.mark.parametrize(
    ("edit_class", "expected_message"),
    [
        (lambda item: item | {"name": item["name"].title()}, "edit only `number` and `nuisance`"),
        (lambda item: item | {"number": 7}, "4 classes have the number 7"),
    ],
)
def test_invalid_manifest_edit_is_refused(classified_path, tmp_path, edit_class, expected_message):
    with pytest.raises(RecipeError, match=expected_message):
        Inspector(copy_with_classes(classified_path, tmp_path / "m2", edit_class), "openvino")


def test_damaged_classifier_is_refused(classified_path, tmp_path):
    (shutil.copytree(classified_path, tmp_path / "m2") / CLASSIFIER_FILE).write_bytes(b"PK")
    with pytest.raises(RecipeError, match=f"damaged: {CLASSIFIER_FILE}"):
        Recipe.load(tmp_path / "m2")


def test_classification_needs_no_torch(classified_path, classes_csv):
    code = (
        "import sys; sys.modules['torch'] = None; import cv2, simref; "
        "print(simref.Inspector(sys.argv[1], 'openvino').inspect(cv2.imread(sys.argv[2], 0)).defects[0].class_name)"
    )
    command = [sys.executable, "-c", code, classified_path, classes_csv.parent / "bridge0000.png"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "bridge\n"
