import csv
import io
import weakref

import cv2
import numpy as np
import pytest
from classified_outcomes import make_classified_outcome
from factories import make_inspected_frame, make_outcome, read_file_contents, read_results

from simref.core.errors import SimrefError
from simref.core.frame import Frame
from simref.core.result import Result
from simref.io.image_files import read_frame
from simref.reporting.defect_table import write_defect_table
from simref.reporting.writer import write_output

BOX = (10, 20, 4, 6)


def list_files(directory):
    return sorted(read_file_contents(directory))


def test_results_file_has_one_line_per_result_with_its_mask_path(tmp_path):
    missed_outcome = Result(verdict="missed", count=7, reason="never arrived"), None
    verdict_counts = write_output(tmp_path, [make_outcome(), make_outcome([BOX]), missed_outcome])
    assert verdict_counts == {"clean": 1, "defective": 1, "missed": 7}
    clean, defective, missed = read_results(tmp_path)
    assert clean["mask"] is missed["mask"] is None
    assert defective["defects"][0]["box"] == list(BOX)
    assert np.array_equal(cv2.imread(str(tmp_path / defective["mask"]), 0), make_inspected_frame([BOX])[1].mask)


def test_frame_id_is_never_used_as_a_path(tmp_path):
    names = ["../../outside", "same", "same", "nul\0" + "x" * 999]
    write_output(tmp_path / "a" / "b", [make_outcome([BOX], frame_id=name) for name in names])
    masks = [f"masks/mask-00000000{line_number}.png" for line_number in (1, 2, 3, 4)]
    assert list_files(tmp_path) == [f"a/b/{name}" for name in ["defects.csv", *masks, "report.html", "results.jsonl"]]


def test_second_run_deletes_only_its_stale_masks(tmp_path):
    write_output(tmp_path, [make_outcome([BOX]), make_outcome([BOX])])
    (tmp_path / "masks" / "000000002.png").write_bytes(b"a label")
    write_output(tmp_path, [make_outcome([BOX])])
    assert list_files(tmp_path / "masks") == ["000000002.png", "mask-000000001.png"]


def test_failed_run_leaves_the_earlier_output_unchanged(tmp_path):
    def generate_then_fail():
        yield make_outcome([(50, 50, 9, 9)])
        raise OSError("disk full")

    write_output(tmp_path, [make_outcome([BOX])])
    original_files = read_file_contents(tmp_path)
    with pytest.raises(OSError, match="disk full"):
        write_output(tmp_path, generate_then_fail())
    assert read_file_contents(tmp_path) == original_files


def test_write_output_releases_masks_while_streaming(tmp_path):
    mask_references, live_counts = [], []

    def generate_outcomes():
        for _ in range(10):
            result, thumbnails = make_outcome([BOX])
            mask_references.append(weakref.ref(result.mask))
            live_counts.append(sum(reference() is not None for reference in mask_references))
            yield result, thumbnails

    write_output(tmp_path, generate_outcomes())
    assert max(live_counts) <= 2


def test_defect_table_escapes_spreadsheet_formulas(tmp_path):
    context = {"lot": '+1,"µ"\nx', "wafer": " @SUM(A1)", "step": "\t=2", "die_x": -3}
    write_output(tmp_path, [make_outcome([BOX], frame_id="=1+1", context=context)])
    with (tmp_path / "defects.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert [row[key] for key in ("frame_id", *context)] == ["'=1+1", '\'+1,"µ"\nx', "' @SUM(A1)", "'\t=2", "-3"]
    assert [row[key] for key in ("left", "top", "width_px", "height_px", "area_px")] == ["10", "20", "4", "6", "24"]


def test_defect_table_has_classes_and_nuisances_and_reads_other_context_spellings():
    context = {"wafer_id": "W7", "Lot No.": "A1", "XINDEX": "-3"}
    write_defect_table(file := io.BytesIO(), [make_classified_outcome(["=bridge"], ["grain"], context=context)[0]])
    rows = csv.DictReader(io.StringIO(file.getvalue().decode("utf-8-sig")))
    assert [
        [row[key] for key in ("lot", "wafer", "die_x", "id", "class", "class_confidence", "nuisance")] for row in rows
    ] == [
        ["A1", "W7", "-3", "1", "'=bridge", "0.9", "no"],
        ["A1", "W7", "-3", "2", "grain", "0.9", "yes"],
    ]


@pytest.mark.parametrize("shape", [(40, 50), (40, 50, 1), (40, 50, 2), (40, 50, 3), (40, 50, 4)])
def test_stored_frame_keeps_its_pixels_and_metadata(tmp_path, shape):
    pixels = np.random.default_rng(0).integers(0, 4096, shape, np.uint16)
    frame = Frame(pixels, 12, 0.9009, (2, 3, 44, 33), pixel_aspect_ratio=1.25)
    write_output(tmp_path, [make_outcome([BOX])], read_frame=lambda _: frame)
    stored = read_frame(tmp_path / read_results(tmp_path)[0]["frame_image"])
    assert np.array_equal(stored.pixels, pixels[3:36, 2:46].squeeze())
    assert (stored.bits, stored.pixel_size_nm, stored.pixel_aspect_ratio) == pytest.approx((12, 0.9009, 1.25))


def test_second_run_deletes_stale_frames_unless_one_was_edited(tmp_path):
    for level in 1, 2:
        write_output(
            tmp_path, [make_outcome([BOX])], read_frame=lambda _, level=level: Frame(np.full((9, 9), level, np.uint8))
        )
    (path,) = (tmp_path / "pixels").iterdir()
    cv2.imwrite(path, np.zeros((9, 9), np.uint8))
    with pytest.raises(SimrefError, match=path.name):
        write_output(tmp_path, [])
