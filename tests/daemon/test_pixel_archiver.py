import os
from contextlib import closing

import numpy as np
import pytest
from fake_inspector import CLASSIFIED, CLEAN, NEAR_THRESHOLD, NUISANCE, RAISE, UNINSPECTABLE, make_frame

from simref.client import Sender
from simref.core.frame import Frame
from simref.core.result import Result
from simref.daemon.config import MB, Config
from simref.daemon.metrics import Metrics
from simref.daemon.pixel_archiver import PixelArchiver
from simref.journal.pixel_files import list_stored_result_seqs, read_stored_frame
from simref.journal.pixel_store import TEMPORARY_FILE_NAME
from simref.journal.reader import read_journals
from simref.journal.schema import FILE_NAME
from simref.journal.status import read_status
from simref.journal.writer import Journal


def make_noisy_frame(instruction, side=64):
    pixels = np.random.default_rng(instruction).integers(0, 4096, (side, side), np.uint16)
    pixels[0, 0] = instruction
    return pixels


def test_daemon_stores_the_selected_frames_and_reports_classes_and_status_by_default(start_daemon, recipe_directory):
    daemon = start_daemon()
    instructions = CLEAN, CLEAN, CLASSIFIED, UNINSPECTABLE, NUISANCE, NEAR_THRESHOLD, RAISE
    with Sender(daemon.frames, timeout=60) as sender:
        for instruction in instructions:
            sender.send(make_noisy_frame(instruction))
    daemon.wait_until(lambda: sum(read_status(daemon.state).frame_counts.values()) == 7, "the status")
    status = read_status(daemon.state)
    assert (status.state, status.recipes[0].path) == ("serving", str(recipe_directory))
    assert daemon.get_metric("simref_class_defects_total", **{"class": "bridge"}) == 1
    assert daemon.get_metric("simref_nuisances_total", **{"class": "charging"}) == 1
    assert daemon.get_metric("simref_defects_total") == 1
    assert daemon.stop() == 0 and not read_status(daemon.state).is_live

    results = [result for result, _ in read_journals([daemon.state])]
    frames = [read_stored_frame(daemon.state, result) for result in results]
    reasons = [stored and stored.reason for stored in frames]
    assert reasons == ["sample", None, "defective", "uninspectable", "nuisance", "near_threshold", None]
    for stored, instruction in zip(frames, instructions, strict=True):
        assert stored is None or np.array_equal(stored.frame.pixels, make_noisy_frame(instruction))
    assert np.count_nonzero(frames[2].mask) == 24 and (frames[2].reference == 77).all()
    assert [(nuisance.class_name, nuisance.class_number) for nuisance in results[4].nuisances] == [("charging", 9)]


def test_hung_pixel_write_does_not_delay_verdicts_and_excess_frames_are_counted(start_daemon, tmp_path):
    (tmp_path / "state/pixels").mkdir(parents=True)
    os.mkfifo(tmp_path / "state/pixels" / TEMPORARY_FILE_NAME)  # opening it for writing blocks
    daemon = start_daemon(state=tmp_path / "state", pixel_queue_mb=0.1)
    with Sender(daemon.frames, timeout=60) as sender:
        for _ in range(50):
            sender.send(make_frame(CLASSIFIED))
    daemon.wait_until(lambda: daemon.get_metric("simref_frames_total", verdict="defective") == 50, "the verdicts")
    assert daemon.get_metric("simref_pixel_frames_total", outcome="stored") == 0
    assert daemon.get_metric("simref_pixel_frames_total", outcome="dropped") >= 40


@pytest.mark.parametrize(
    ("journal_file_mb", "pixels_mb", "expected_count"),
    [(0.5, None, 9), (6, None, 3), (10, None, 1), (10, 2, 2), (1, 0, 0)],
)
def test_pixels_take_what_results_leave_of_journal_mb(tmp_path, journal_file_mb, pixels_mb, expected_count):
    config = Config(state=str(tmp_path), journal_mb=10, pixels_mb=pixels_mb)
    frame = Frame(np.random.default_rng(0).integers(0, 256, (1000, 1040), np.uint8))  # just under 1 MiB
    with closing(Journal(tmp_path)) as journal:
        archiver = PixelArchiver(config, journal, Metrics())
    os.truncate(tmp_path / FILE_NAME, int((journal_file_mb + 0.1) * MB))
    for result_seq in range(1, 13):
        result = Result(verdict="defective", result_seq=result_seq)
        if callback := archiver.reserve_if_selected(frame, result):
            callback(result)
        archiver.run_step()
    assert list(list_stored_result_seqs(tmp_path)) == list(range(13 - expected_count, 13))
