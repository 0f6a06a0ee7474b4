import json
import shutil

import pytest

from simref.core.errors import RecipeError
from simref.recipe.manifest import MANIFEST_FILE, REQUIRED_FILES, Recipe


@pytest.fixture
def recipe_copy(recipe_path, tmp_path):
    return shutil.copytree(recipe_path, tmp_path / "m1")


def edit_manifest(directory, **changes):
    manifest = json.loads((directory / MANIFEST_FILE).read_text()) | changes
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1), encoding="utf-8-sig", newline="\r\n")


@pytest.mark.parametrize("file_name", REQUIRED_FILES[:3])
def test_load_names_corrupt_or_missing_file(recipe_copy, file_name):
    (recipe_copy / file_name).write_bytes((recipe_copy / file_name).read_bytes()[:-1])
    with pytest.raises(RecipeError, match=f"damaged: {file_name}"):
        Recipe.load(recipe_copy)
    (recipe_copy / file_name).unlink()
    with pytest.raises(RecipeError, match=file_name):
        Recipe.load(recipe_copy)


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"format": 3, "novelty": 1}, "has format 3"),
        ({"detectors": ["difference", "novel"]}, "cannot run; upgrade"),
        ({"graphs": {"generator": [["frame"], ["reference"]]}}, "cannot run; upgrade"),
        ({"false_alarm_rate": 5}, "false_alarm_rate"),
        ({"min_defect": 5}, "min_defect"),
        ({"care": {"ignored": [[0, 0, 9, 9]]}}, "ignored"),
    ],
)
def test_load_rejects_invalid_manifest_with_cause(recipe_copy, changes, expected_message):
    edit_manifest(recipe_copy, **changes)
    with pytest.raises(RecipeError, match=expected_message):
        Recipe.load(recipe_copy)


def test_load_applies_edit_with_bom_and_crlf_and_changes_sha256(recipe_copy):
    original = Recipe.load(recipe_copy)
    edit_manifest(recipe_copy, false_alarm_rate=0.05, care={"ignore": [[0, 0, 9, 9]]})
    edited = Recipe.load(recipe_copy)

    assert (edited.manifest.false_alarm_rate, edited.manifest.care.ignore) == (0.05, ((0, 0, 9, 9),))
    assert edited.sha256 != original.sha256


def test_manifest_describes_its_networks_graphs_and_detectors(recipe_path):
    manifest = json.loads((recipe_path / MANIFEST_FILE).read_text())

    assert (manifest["format"], manifest["detectors"]) == (2, ["difference", "segmenter", "patchcore"])
    assert manifest["graphs"]["segmenter"] == [["frame", "reference"], ["evidence"]]
    assert (manifest["networks"]["fusion"], manifest["networks"]["window_sizes"]) == ("multiscale", [1, 3, 7, 13])


def test_load_names_recipe_after_symlink(recipe_copy, tmp_path):
    (tmp_path / "current").symlink_to(recipe_copy)
    assert Recipe.load(tmp_path / "current").name == "current"
