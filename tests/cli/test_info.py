import json

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner

from simref.cli import main
from simref.io.image_files import read_mask


def run_info(*arguments, expected_status=0):
    invocation = CliRunner().invoke(main, ["info", *map(str, arguments)], catch_exceptions=False)
    assert invocation.exit_code == expected_status, invocation.output
    return [json.loads(line) for line in invocation.stdout.splitlines()]


@pytest.fixture
def stack_path(tmp_path):
    tags = b"[Scan]\r\nPixelWidth=2e-9\r\nPixelHeight=4e-9\r\n[Image]\r\nResolutionX=64\r\nResolutionY=40\r\n"
    tifffile.imwrite(tmp_path / "stack.tif", np.zeros((2, 48, 64), np.uint16), extratags=[(34682, "s", 0, tags, True)])
    return tmp_path / "stack.tif"


def test_info_prints_a_line_for_each_frame(stack_path):
    expected = {
        "shape": [48, 64],
        "dtype": "uint16",
        "bits": None,
        "pixel_size_nm": 2.0,
        "pixel_height_nm": 4.0,
        "image_area": [0, 0, 64, 40],
        "context": {},
    }
    assert run_info(stack_path.parent) == [{"frame_id": f"{stack_path}{page}", **expected} for page in ("", "#1")]


def test_info_applies_and_validates_image_area_option(stack_path):
    assert run_info(stack_path, "--image-area", "2,4,60,44")[0]["image_area"] == [2, 4, 60, 44]
    assert "not inside" in run_info(stack_path, "--image-area", "0,0,64,49", expected_status=1)[0]["error"]
    assert run_info(stack_path, "--image-area", "0,0,64", expected_status=2) == []


def test_info_reports_unreadable_file_and_broken_link_and_continues(stack_path):
    stack_path.with_name("a.tif").write_bytes(b"II*\0")
    stack_path.with_name("b").symlink_to("unmounted")
    records = run_info(stack_path.parent, expected_status=1)
    assert ["error" in record for record in records] == [True, True, False, False]
    assert "link to unmounted" in records[1]["error"]


@pytest.mark.parametrize(
    ("name", "frame_count", "row_count", "pixel_size_nm"),
    [
        ("tescan_mira3.tif", 1, 768, (2501.2, 2501.2)),
        ("ruled_table_bar.tif", 1, 768, (5, 5)),
        ("fei_inset_bar.tif", 1, 423, (None, None)),
        ("inset_bar.tif", 1, 423, (None, None)),
        ("hitachi_caption.tif", 1, 897, (None, None)),
        ("tall_pixels.tif", 1, 256, (2, 4)),
        ("annotated_first_page.tif", 1, 256, (None, None)),
        ("one_directory_stack.tif", 5, 128, (None, None)),
        ("imagej_unit.tif", 1, 128, (5, 5)),
        ("scale.ome.tif", 1, 128, (5, 5)),
        ("sidecar.tif", 1, 128, (5, 5)),
    ],
)
def test_info_reads_sample_instrument_files(shared_data, name, frame_count, row_count, pixel_size_nm):
    records = run_info(shared_data.parent / "cases" / name)
    assert len(records) == frame_count
    assert row_count - 4 <= records[0]["image_area"][3] <= row_count
    assert (records[0]["pixel_size_nm"], records[0]["pixel_height_nm"]) == pixel_size_nm


@pytest.mark.parametrize("name", ["fiji_mask.tif", "fiji_mask.png"])
def test_read_mask_reads_sample_fiji_masks(shared_data, name):
    assert read_mask(shared_data.parent / "cases" / name).sum() == 100
