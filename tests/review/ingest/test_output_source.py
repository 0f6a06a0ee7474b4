import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from review_factory import append_to_journal, make_site, query_database, synchronise_service

from simref.cli import main
from simref.reporting.writer import write_output
from simref.review.frame_images import read_frame_images
from simref.review.judging import judge_defects
from simref.review.store.frames import get_frame
from simref.simulator.sem import Simulator

BOX = (20, 30, 6, 4)
CURRENT_DEFECTS = "SELECT id, die_x, class_name FROM defects WHERE is_current ORDER BY id"


def write_sites(directory, *die_indices):
    results = [make_site(x, [BOX], frame_id=f"{x}.tif", time="2026-01-01T00:00:00+00:00")[1] for x in die_indices]
    write_output(directory, [(result, None) for result in results])


def read_images(service, frame_id):
    with service.database.begin_read() as connection:
        return read_frame_images(connection, get_frame(connection, frame_id))


def test_inspect_output_has_pixels_references_and_close_ups_from_any_directory(
    tmp_path, recipe_path, open_service, monkeypatch
):
    pixels = Simulator("lines", 0).generate_frame(1, (256, 256)).pixels
    pixels[100:124, 100:124] = 255
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    monkeypatch.chdir(tmp_path)
    CliRunner().invoke(main, ["inspect", str(recipe_path), "a.tif", "--out", "out"], catch_exceptions=False)
    monkeypatch.chdir(recipe_path)
    monkeypatch.setattr("simref.review.ingest.features.PIXEL_DELAY_S", 0)

    synchronise_service(service := open_service(tmp_path / "out"))

    images = read_images(service, 1)
    assert (
        np.array_equal(images.frame.pixels, pixels) and images.reference.shape == (256, 256) and images.mask[112, 112]
    )
    assert query_database(service, "SELECT thumbnails IS NOT NULL FROM records") == [(1,)]
    tifffile.imwrite(tmp_path / "a.tif", pixels[::-1])
    assert read_images(service, 1) is None


def test_export_of_a_journal_has_its_pixels(state, tmp_path, open_service):
    frame, result = make_site(0, [BOX])
    append_to_journal(state, (frame, result))
    CliRunner().invoke(main, ["export", str(state), "--out", str(tmp_path / "out")], catch_exceptions=False)

    synchronise_service(service := open_service(tmp_path / "out"))

    assert np.array_equal(read_images(service, 1).frame.pixels, frame.pixels)


def test_rewritten_output_replaces_the_old_but_repeated_results_keep_their_judgements(tmp_path, open_service):
    write_sites(tmp_path / "out", 0, 1)
    synchronise_service(service := open_service(tmp_path / "out"))
    judge_defects(service.database, "reviewer1", [2], "nuisance")

    write_sites(tmp_path / "out", 1, 2, 3)
    synchronise_service(service)

    assert query_database(service, CURRENT_DEFECTS) == [(2, 1, "nuisance"), (3, 2, "unknown"), (4, 3, "unknown")]
    assert query_database(service, "SELECT inspected_count, defect_count, nuisance_count FROM wafers") == [(3, 2, 1)]


def test_touched_output_changes_nothing(tmp_path, open_service):
    write_sites(tmp_path / "out", 0, 1)
    synchronise_service(service := open_service(tmp_path / "out"))

    os.utime(tmp_path / "out" / "results.jsonl", (1, 1))
    synchronise_service(service)

    assert query_database(service, CURRENT_DEFECTS) == [(1, 0, "unknown"), (2, 1, "unknown")]


@pytest.mark.parametrize("line", [b"{", b"[1]", b'{"verdict": "fine"}', b"\xff", b'{"verdict": "clean", "time": "x"}'])
def test_line_that_is_no_result_counts_as_an_error(tmp_path, open_service, line):
    write_sites(tmp_path / "out", 0, 1)
    path = tmp_path / "out" / "results.jsonl"
    first, second = path.read_bytes().splitlines()
    path.write_bytes(b"\r\n".join([b"\xef\xbb\xbf" + first, line, b"", second]))

    synchronise_service(service := open_service(tmp_path / "out"))

    verdicts = query_database(service, "SELECT source_index, verdict FROM frames ORDER BY id")
    assert verdicts == [(1, "defective"), (2, "error"), (4, "defective")]


def test_output_of_the_first_release_is_imported(tmp_path, open_service):
    shutil.copytree(Path(__file__).parents[2] / "reporting" / "fixtures" / "output-0.1.0", tmp_path / "out")

    synchronise_service(service := open_service(tmp_path / "out"))

    assert query_database(service, "SELECT frame_id, number FROM defects") == [(1, 1), (2, 1)]
