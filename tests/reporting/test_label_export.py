import os
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from classified_outcomes import make_classified_outcome
from click.testing import CliRunner
from factories import make_inspected_frame, make_outcome

from simref.calibration.data.sources import list_entries
from simref.cli import main
from simref.core.frame import CareAreas, Frame
from simref.io.image_files import read_frame
from simref.reporting.writer import write_output
from simref.simulator.sem import Simulator

CLEAN_PIXELS = Simulator("lines", 0).generate_frame(1, (128, 128)).pixels


def draw_particle(x):
    return cv2.circle(CLEAN_PIXELS.copy(), (x, 60), 7, 225, -1)


def run_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture
def inspection_output(recipe_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory, x in ("frames/a", 30), ("frames/b#1", 60):
        Path(directory).mkdir(parents=True)
        cv2.imwrite(f"{directory}/same.png", draw_particle(x))
    tifffile.imwrite("frames/stack.tif", np.stack([CLEAN_PIXELS, draw_particle(90)]))
    assert run_cli("inspect", recipe_path, "frames", "--out", "out", "--false-alarm-rate", 1e-4).exit_code == 0


@pytest.mark.usefixtures("inspection_output")
@pytest.mark.parametrize(
    ("options", "particle_positions"), [((), [30, 60, 90]), (("--clean-too",), [30, 60, None, 90])]
)
def test_suggest_exports_inspection_masks_as_labels(options, particle_positions):
    assert run_cli("suggest", "out", "-o", "labels", *options).exit_code == 0

    for entry, x in zip(list_entries([], "labels"), particle_positions, strict=True):
        frame, mask = entry.read_frame_and_mask()
        assert np.array_equal(frame.pixels, draw_particle(x) if x else CLEAN_PIXELS)
        assert mask[60, x] if x else not mask.any()


@pytest.mark.usefixtures("inspection_output")
def test_suggest_never_overwrites_labels_and_leaves_no_partial_output():
    run_cli("suggest", "out", "-o", "labels")
    second_export = run_cli("suggest", "out", "-o", "labels")
    assert second_export.exit_code == 2 and "corrected labels" in second_export.output

    Path("frames/stack.tif").unlink()
    missing_frame_export = run_cli("suggest", "out", "-o", "other")
    assert missing_frame_export.exit_code == 2 and "stack.tif" in missing_frame_export.output
    assert sorted(path.name for path in Path().iterdir()) == ["frames", "labels", "out"]


@pytest.mark.usefixtures("inspection_output")
def test_suggest_refuses_a_file_that_was_overwritten_but_accepts_a_touched_one():
    path = Path("frames/a/same.png")
    original_stat = path.stat()
    path.touch()
    assert run_cli("suggest", "out", "-o", "touched").exit_code == 0

    cv2.imwrite(str(path), draw_particle(100))
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    invocation = run_cli("suggest", "out", "-o", "labels")
    assert invocation.exit_code == 2 and "frames/a/same.png has changed since it was inspected" in invocation.output
    assert not Path("labels").exists()


@pytest.mark.usefixtures("inspection_output")
def test_suggest_uses_the_modification_time_for_results_without_a_checksum():
    results_path = Path("out/results.jsonl")
    results_path.write_text(re.sub(r'"pixels_crc32":\d+,', "", results_path.read_text()))
    assert run_cli("suggest", "out", "-o", "unchanged").exit_code == 0
    cv2.imwrite("frames/a/same.png", draw_particle(100))
    assert "has changed since it was inspected" in run_cli("suggest", "out", "-o", "labels").output


def test_suggest_reads_latin_1_file_names(recipe_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = Path(os.fsdecode(b"d\xe9fauts"))
    directory.mkdir()
    tifffile.imwrite(directory / os.fsdecode(b"5\xb5m.tif"), np.stack([draw_particle(30), draw_particle(90)]))
    tifffile.imwrite(directory / "a.tif", draw_particle(60))
    assert run_cli("inspect", recipe_path, directory, "--out", "out").exit_code == 0
    assert run_cli("suggest", "out", "-o", "labels").exit_code == 0
    for entry, x in zip(list_entries([], "labels"), [30, 90, 60], strict=True):
        frame, mask = entry.read_frame_and_mask()
        assert np.array_equal(frame.pixels, draw_particle(x)) and mask[60, x]


def test_suggest_uses_the_stored_pixels_of_streamed_frames_and_counts_those_without(tmp_path, caplog):
    boxes = [(10, 20, 4, 6)]
    pixels = make_inspected_frame(boxes)[0].pixels
    frames = {
        "defective": Frame(pixels, pixel_size_nm=4.0, image_area=(5, 0, 280, 150)),
        "nuisance": Frame(pixels),
    }
    outcomes = [
        make_outcome(boxes, source="sem", frame_id="defective"),
        make_classified_outcome([], ["grain"], source="sem", frame_id="nuisance"),
        make_outcome(boxes, source="sem", frame_id="pruned"),
        make_outcome(source="sem", frame_id="clean"),
    ]
    write_output(tmp_path / "out", outcomes, read_frame=lambda result: frames.get(result.frame_id))
    invocation = run_cli("suggest", tmp_path / "out", "-o", tmp_path / "labels", "--clean-too")
    assert invocation.exit_code == 1 and "no pixels for 1 streamed frame(s)" in caplog.text
    (frame, mask), (_, nuisance_mask) = (entry.read_frame_and_mask() for entry in list_entries([], tmp_path / "labels"))
    assert frame.pixel_size_nm == 4 and np.array_equal(frame.pixels, pixels[:150, 5:285])
    assert np.array_equal(mask, frame.pixels == 250) and not nuisance_mask.any()


def test_suggest_warns_about_streamed_frames_that_had_care_areas(tmp_path, caplog):
    boxes = [(10, 20, 4, 6)]
    pixels = make_inspected_frame(boxes)[0].pixels
    frames = {"whole": Frame(pixels), "part": Frame(pixels, care=CareAreas(ignore=((100, 0, 50, 50),)))}
    outcomes = [make_outcome(boxes, source="sem", frame_id=name) for name in frames]
    write_output(tmp_path / "out", outcomes, read_frame=lambda result: frames[result.frame_id])
    assert run_cli("suggest", tmp_path / "out", "-o", tmp_path / "labels").exit_code == 0
    assert "1 frame(s), such as 000002, were inspected only within their care areas" in caplog.text


def test_suggest_copies_sidecars_and_runs_from_any_directory(tmp_path):
    boxes = [(10, 20, 4, 6)]
    cv2.imwrite(tmp_path / "site.1.png", make_inspected_frame(boxes)[0].pixels)
    (tmp_path / "site.1-png.hdr").write_text("[MAIN]\nPixelSizeX=2.5e-9\nPixelSizeY=2.5e-9\nImageStripSize=20\n")
    write_output(tmp_path / "out", [make_outcome(boxes, frame_id="site.1.png")], working_directory=tmp_path)
    assert run_cli("suggest", tmp_path / "out", "-o", tmp_path / "labels").exit_code == 0
    frame = read_frame(tmp_path / "labels/images/000001-site.1.png")
    assert (frame.pixel_size_nm, frame.image_area) == (2.5, (0, 0, 300, 180))
