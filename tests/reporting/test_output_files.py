"""`write_output` replaces its own earlier output, and nothing else."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from factories import WAFER_CONTEXT, make_outcome, read_file_contents
from klarf_reader.klarf import Klarf

from simref.cli import main
from simref.core.errors import SimrefError
from simref.reporting.writer import write_output

BOX = (10, 20, 4, 6)
# Written by version 0.1.0, for one defective frame of each of the lots L1 and L2. Never regenerate it.
RELEASED_OUTPUT = Path(__file__).with_name("fixtures") / "output-0.1.0"
RELEASED_STATE = Path(__file__).parents[1] / "release" / "fixtures" / "journal-1" / "state"


def write_lots(directory, lots, name="A1.klarf", boxes=(BOX,)):
    write_output(
        directory, [make_outcome(boxes, context=WAFER_CONTEXT | {"lot": lot}) for lot in lots], directory / name
    )


def list_klarf_files(directory):
    return sorted(path.name for path in directory.glob("A1*"))


def assert_write_is_refused(directory, name):
    original_files = read_file_contents(directory)
    with pytest.raises(SimrefError, match=f"{directory / name}[,;]"):
        write_lots(directory, ["new", "newer"])
    assert read_file_contents(directory) == original_files


@pytest.fixture(params=["current", "released"])
def earlier_output(request, tmp_path):
    if request.param == "released":
        shutil.copytree(RELEASED_OUTPUT, tmp_path, dirs_exist_ok=True)
    else:
        write_lots(tmp_path, ["L1", "L2"])
    return tmp_path


@pytest.mark.parametrize(
    "name",
    [
        "results.jsonl",
        "defects.csv",
        "report.html",
        "masks",
        "masks/mask-000000001.png",
        "A1.klarf",
        "A1.klarf.tif",
        "A1-2.klarf",
        "A1-2.klarf.tif",
    ],
)
@pytest.mark.parametrize("content", [b'{"verdict": "clean"}\n', b"FileVersion 1 2;\n\xff"])
def test_unrelated_file_is_refused_and_nothing_changes(tmp_path, name, content):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    assert_write_is_refused(tmp_path, name)


def test_unrelated_tiff_and_broken_link_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "A1.klarf.tif", np.zeros((96, 96), np.uint8))
    assert_write_is_refused(tmp_path, "A1.klarf.tif")
    (tmp_path / "report.html").symlink_to(tmp_path / "unmounted" / "report.html")
    assert_write_is_refused(tmp_path, "report.html")


def test_calibration_report_is_refused(tmp_path, recipe_path):
    shutil.copy(recipe_path / "report.html", tmp_path)
    assert_write_is_refused(tmp_path, "report.html")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("defects.csv", b"L2", b"L2 (reviewed)"),
        ("A1.klarf", b" 0 1 0 0 0 0 ", b" 7 1 0 0 0 0 "),
        ("A1-2.klarf", b" 0 1 0 0 0 0 ", b" 7 1 0 0 0 0 "),
    ],
)
def test_edited_output_is_refused(earlier_output, name, old, new):
    (earlier_output / name).write_bytes((earlier_output / name).read_bytes().replace(old, new))
    assert_write_is_refused(earlier_output, name)


def test_corrected_mask_is_refused(earlier_output):
    path = earlier_output / "masks/mask-000000002.png"
    cv2.imwrite(path, cv2.circle(cv2.imread(path, cv2.IMREAD_GRAYSCALE), (99, 99), 3, 255))
    assert_write_is_refused(earlier_output, "masks/mask-000000002.png")


def test_earlier_output_is_replaced(earlier_output):
    write_lots(earlier_output, ["L3", "L4"])
    assert [Klarf.load_from_file(earlier_output / name).lot_id for name in ("A1.klarf", "A1-2.klarf")] == ["L3", "L4"]


def test_rerun_deletes_stale_klarf_files_and_tiffs(earlier_output):
    write_lots(earlier_output, ["L1"], boxes=())
    assert list_klarf_files(earlier_output) == ["A1.klarf"]
    write_output(earlier_output, [], earlier_output / "A1.klarf")
    assert list_klarf_files(earlier_output) == []


def test_output_of_a_run_that_was_killed_while_replacing_it_is_replaced(earlier_output):
    (earlier_output / "results.jsonl").unlink()
    write_lots(earlier_output, ["L1"])
    assert list(read_file_contents(earlier_output / "masks")) == ["mask-000000001.png"]


def test_klarf_of_another_command_is_neither_deleted_nor_replaced(tmp_path):
    write_lots(tmp_path, ["A1-2"], name="A1-2.klarf")
    write_lots(tmp_path, ["A1"])
    assert list_klarf_files(tmp_path) == ["A1-2.klarf", "A1-2.klarf.tif", "A1.klarf", "A1.klarf.tif"]
    assert_write_is_refused(tmp_path, "A1-2.klarf")


@pytest.mark.parametrize(("old", "new"), [('LotID "L2"', 'LotID "L1"'), ("FileTimestamp 01-", "FileTimestamp 02-")])
def test_released_klarf_of_the_same_lot_or_of_another_time_is_not_deleted(tmp_path, old, new):
    shutil.copytree(RELEASED_OUTPUT, tmp_path, dirs_exist_ok=True)
    (tmp_path / "A1-2.klarf").write_text((tmp_path / "A1-2.klarf").read_text().replace(old, new))
    write_lots(tmp_path, ["L1"])
    assert Klarf.load_from_file(tmp_path / "A1-2.klarf").wafers[0].defects


def test_export_replaces_its_own_output_and_refuses_its_journal(tmp_path):
    state_directory = shutil.copytree(RELEASED_STATE, tmp_path / "state")
    arguments = ["export", str(state_directory), "--out", str(tmp_path / "out")]
    assert [CliRunner().invoke(main, arguments).exit_code for _ in range(2)] == [1, 1]  # it has missed frames
    invocation = CliRunner().invoke(main, [*arguments, "--klarf", str(state_directory / "journal.sqlite")])
    assert invocation.exit_code == 2 and "--klarf would replace" in invocation.output
    assert (state_directory / "journal.sqlite").read_bytes() == (RELEASED_STATE / "journal.sqlite").read_bytes()
