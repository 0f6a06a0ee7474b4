import json
import shutil

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from simref import Frame, Inspector, SimrefError
from simref.calibration.data.stored_frames import load_frames
from simref.calibration.update import read_comparison, update
from simref.cli import main
from simref.recipe.manifest import FRAMES_FILE, Recipe
from simref.simulator.sem import Simulator

LINES, SHAPE = Simulator("lines", 0), (192, 192)


def make_nuisance_frame(index):
    """Return a clean frame with a nuisance mark that is absent from the calibration frames."""
    position = np.random.default_rng(index).integers(30, 160, 2).tolist()
    mark = cv2.drawMarker(np.zeros(SHAPE, np.uint8), position, 90, cv2.MARKER_TILTED_CROSS, 11, 1)
    return cv2.add(LINES.generate_frame(index, SHAPE).pixels, mark)


def count_flagged(recipe, frames):
    return sum(result.verdict != "clean" for result in Inspector(recipe).inspect_batch(frames))


def test_update_suppresses_a_reviewed_nuisance_and_keeps_the_capture_rate(recipe_path, tmp_path):
    old_path = shutil.copytree(recipe_path, tmp_path / "old")
    manifest_path = old_path / "recipe.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"pixel_size_nm": 2.5}))
    files = [str(tmp_path / f"{index}.png") for index in range(12)]
    for index, file in enumerate(files):
        cv2.imwrite(file, make_nuisance_frame(index).astype(np.uint16) << 4)

    arguments = ["update", str(old_path), "-o", str(tmp_path / "new"), "--clean", *files]
    cli_result = CliRunner().invoke(main, arguments)

    assert cli_result.exit_code == 0, cli_result.output
    new_recipe = Recipe.load(tmp_path / "new")
    nuisances = [make_nuisance_frame(index) for index in range(100, 120)]
    assert count_flagged(old_path, nuisances) >= 18 and count_flagged(new_recipe.path, nuisances) <= 5
    defects = [LINES.generate_frame(index, SHAPE, defective=True).pixels for index in range(60)]
    assert count_flagged(new_recipe.path, defects) >= count_flagged(old_path, defects) - 3
    assert (new_recipe.manifest.pixel_size_nm, new_recipe.manifest.calibration["updates"]) == (
        2.5,
        Recipe.load(old_path).sha256,
    )
    counts = read_comparison(new_recipe).counts
    assert counts.false_alarms_lost >= 11 and counts.training_frames == 12
    assert f"false alarms: {counts.false_alarms_gained} gained, {counts.false_alarms_lost} lost" in cli_result.stdout
    assert count_flagged(new_recipe.path, [make_nuisance_frame(index) for index in range(12)]) == 0
    # The nuisance points must be stored for the next update.
    assert sum(bool(sample.nuisances) for sample in load_frames(new_recipe).train) >= 10


def test_update_detects_a_labelled_defect_type_that_was_missed(recipe_path, tmp_path):
    def make_stained_frame(index):
        """Return a frame and its mask, with a stain that is fainter and more blurred than any synthetic defect."""
        x, y = np.random.default_rng(index).integers(40, 150, 2).tolist()
        mask = cv2.circle(np.zeros(SHAPE, np.uint8), (x, y), 20, 1, -1)
        stain = 9 * cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 6)
        return cv2.add(LINES.generate_frame(index, SHAPE).pixels, stain, dtype=cv2.CV_8U), mask

    for index in range(20):
        for directory, image in zip(("images", "masks"), make_stained_frame(index), strict=True):
            (tmp_path / "labels" / directory).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(tmp_path / "labels" / directory / f"{index}.png"), image)
    new_recipe = update(recipe_path, tmp_path / "new", labels=tmp_path / "labels", steps=200, max_rounds=1)

    misses = [make_stained_frame(index)[0] for index in range(100, 120)]
    comparison = read_comparison(new_recipe)
    assert comparison.counts.defects_gained >= 10
    assert count_flagged(recipe_path, misses) <= 5 and count_flagged(new_recipe.path, misses) >= 15
    assert count_flagged(new_recipe.path, [LINES.generate_frame(index, SHAPE).pixels for index in range(100, 120)]) <= 2


def test_load_frames_returns_the_calibration_frames_losslessly(recipe_path):
    dataset = load_frames(Recipe.load(recipe_path))
    [stored_sample] = [sample for sample in dataset.samples if sample.name == "frame 0"]

    assert (len(dataset.train), len(dataset.held_out)) == (36, 12)
    assert np.array_equal(
        stored_sample.pixels[..., 0], LINES.generate_frame(10_000, (256, 256)).pixels / np.float32(255)
    )


@pytest.mark.parametrize(
    ("clean", "expected_message"),
    [
        ([], "no input frames"),
        ([np.zeros(SHAPE, np.uint8)], "frame 0: .*blank"),
        ([np.dstack([make_nuisance_frame(0), make_nuisance_frame(1), make_nuisance_frame(2)])], "3-channel"),
        ([Frame(make_nuisance_frame(0), reference=make_nuisance_frame(0))], "without captured references"),
    ],
)
def test_update_rejects_invalid_input_and_writes_nothing(recipe_path, tmp_path, clean, expected_message):
    with pytest.raises(SimrefError, match=expected_message):
        update(recipe_path, tmp_path / "new", clean=clean)
    assert not any(tmp_path.iterdir())


def test_recipe_without_stored_frames_inspects_but_cannot_be_updated(recipe_path, tmp_path):
    stripped_path = shutil.copytree(recipe_path, tmp_path / "slim", ignore=shutil.ignore_patterns(FRAMES_FILE))

    assert Inspector(stripped_path).inspect(make_nuisance_frame(0)).verdict == "defective"
    with pytest.raises(SimrefError, match=f"{FRAMES_FILE} is missing"):
        update(stripped_path, tmp_path / "new", clean=[make_nuisance_frame(0)])
