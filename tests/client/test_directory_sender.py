"""Runs a `DirectorySender` on real files and a real state file, with a fake daemon and a fake clock."""

import errno
import io
import os
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from factories import read_file_contents
from instrument_files import encode_fei_tiff, encode_tiff
from PIL import Image
from sender_harness import INCOMPLETE_TIMEOUT_S, SETTLE_S, TIMEOUT_S, make_pixels, open_harness

from simref.client import (
    delivery,
    end_markers,
    send_state,
)
from simref.core.errors import SimrefError
from simref.core.result import Result
from simref.io.context_sources import ContextSources
from simref.io.path_pattern import PathPattern

SIDECAR = b"[SemImageFile]\r\nPixelSize=2.5\r\n"


def encode_image(image_format, pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, image_format)
    return stream.getvalue()


@pytest.fixture
def harness(tmp_path):
    with open_harness(tmp_path) as harness:
        harness.start()
        yield harness


def get_ids(headers):
    return [header.frame_id for header in headers]


def get_keys(headers):
    return [(header.run, header.seq) for header in headers]


def test_sender_sends_each_file_once_in_order_of_time_across_restarts_and_changes_none(harness):
    for name, mtime_s in (
        ("w/c.tif", 10),
        ("a.TIF", 4e9),
        (os.fsdecode(b"b\xb5.tif"), 20),
    ):  # a share's clock may be wrong
        harness.write_file(name, mtime_s=mtime_s)
    contents = read_file_contents(harness.root)
    assert get_ids(harness.run()) == ["w/c.tif", "b\\xb5.tif", "a.TIF"]
    harness.start()
    assert harness.run() == [] and read_file_contents(harness.root) == contents
    assert [header.end for header in harness.daemon.headers if header.end] == [3]
    harness.write_file("d.tif")
    assert get_ids(harness.run()) == ["d.tif"]


@pytest.mark.parametrize("is_preallocated", [False, True])
@pytest.mark.parametrize("image_format", ["TIFF", "PNG", "JPEG", "BMP", "FEI"])
def test_sender_waits_for_a_slow_writer(harness, image_format, is_preallocated):
    pixels = make_pixels()
    data = encode_fei_tiff(pixels, (1, 2)) if image_format == "FEI" else encode_image(image_format, pixels)
    for size in 0, 6, len(data) // 10, len(data) // 2, len(data) - 500, len(data) - 40:
        harness.write_file("a.tif", data[:size].ljust(len(data) if is_preallocated else 0, b"\0"))
        assert harness.run(INCOMPLETE_TIMEOUT_S / 4) == [], size
    harness.write_file("a.tif", data)
    (header,) = harness.run()
    assert not header.read_error and header.pixel_size_nm == (10.0 if image_format == "FEI" else None)


@pytest.mark.parametrize("is_preallocated", [False, True])
def test_sender_supersedes_what_it_sent_for_a_stalled_writer(harness, is_preallocated):
    data = encode_tiff(make_pixels())
    harness.write_file("a.tif", data[:5000].ljust(len(data) if is_preallocated else 0, b"\0"))
    (first,) = harness.run(2 * INCOMPLETE_TIMEOUT_S)
    assert is_preallocated or "truncated" in first.read_error
    harness.write_file("a.tif", data)
    (second,) = harness.run()
    assert get_keys([first]) == get_keys([second]) and not second.read_error


def test_sender_does_not_delay_a_black_data_bar(harness):
    pixels = np.zeros((400, 256), np.uint8)
    pixels[:360], pixels[375:385, 10:100:3] = 100, 255
    harness.write_file("a.tif", encode_tiff(pixels))
    assert len(harness.run()) == 1


def test_sender_sends_an_overwritten_file_as_a_new_frame_even_with_its_old_size_and_time(harness):
    path = harness.write_file("a.tif", encode_tiff(make_pixels(1)), mtime_s=10)
    headers = harness.run()
    while path.stat().st_ctime_ns == harness.state.versions[str(path)].ctime_ns:
        harness.write_file("a.tif", encode_tiff(make_pixels(2)), mtime_s=10)
    headers += harness.run()
    harness.write_file("a.tif", encode_tiff(make_pixels(2)), mtime_s=11)
    assert [header.seq for header in headers + harness.run()] == [0, 1, 1]


def test_sender_ignores_a_change_of_permissions_or_time_zone(harness):
    path = harness.write_file("a.tif", mtime_s=10)
    harness.run()
    path.chmod(0o400)
    os.utime(path, (3610, 3610))
    assert harness.run() == []


def test_sender_sends_only_the_new_pages_of_a_growing_stack(harness):
    for page in range(3):
        tifffile.imwrite(harness.root / "a.tif", make_pixels(page), append=True)
        assert get_ids(harness.run()) == [f"a.tif#{page}" if page else "a.tif"]


def test_sender_skips_temporary_names_and_supersedes_a_renamed_frame(harness):
    harness.start(ContextSources(path_pattern=PathPattern("{wafer}/*")), excludes=("THUMB*",))
    for name in ".a.tif", "~a.tif", "a.tif.part", "a.tmp.tif", "w.tmp/a.tif", "thumbs/a.tif":
        harness.write_file(name)
    assert harness.run() == []
    (harness.root / "w.tmp").rename(harness.root / "typo")
    (first,) = harness.run()
    (harness.root / "typo").rename(harness.root / "w1")
    (second,) = harness.run()
    assert get_keys([first]) == get_keys([second]) and second.context == {"wafer": "w1"}


def test_sender_follows_links_without_duplicates_or_cycles(harness, tmp_path):
    harness.write_file("w1/a.tif")
    harness.write_file("../outside/b.tif")
    for name, target in ("latest", "w1"), ("w1/up", tmp_path), ("w2", tmp_path / "outside"), ("w2/back", harness.root):
        (harness.root / name).symlink_to(target)
    assert sorted(get_ids(harness.run())) == ["w1/a.tif", "w2/b.tif"]


def test_sender_corrects_a_frame_whose_sidecar_is_late_and_then_waits_for_sidecars(harness):
    harness.write_file("a.tif")
    (first,) = harness.run()
    harness.write_file("a.txt", SIDECAR)
    (second,) = harness.run()
    assert get_keys([first]) == get_keys([second]) and (first.pixel_size_nm, second.pixel_size_nm) == (None, 2.5)
    harness.write_file("b.tif")
    assert harness.run() == []
    harness.write_file("b.txt", SIDECAR)
    assert [header.pixel_size_nm for header in harness.run()] == [2.5]
    (harness.root / "a.txt").unlink()
    assert harness.run() == []


def test_sender_waits_for_a_manifest_row_and_corrects_a_frame_that_was_sent_without_one(harness):
    manifest = harness.write_file("m.csv", b"file,wafer\n")
    harness.start(ContextSources(manifest=manifest))
    harness.write_file("w1/a.tif")
    assert harness.run() == []
    manifest.write_text("file,wafer\nw1/a.tif,07\n")
    assert [header.context for header in harness.run()] == [{"wafer": "07"}]
    harness.write_file("w2/a.tif")
    (first,) = harness.run(INCOMPLETE_TIMEOUT_S)
    harness.start(ContextSources(manifest=manifest))
    manifest.write_text("file,wafer\nw2/a.tif,0")
    assert harness.run(SETTLE_S / 2) == []
    manifest.write_text("file,wafer\nw2/a.tif,08\n")
    (second,) = harness.run()
    assert get_keys([first]) == get_keys([second]) and (first.context, second.context) == (None, {"wafer": "08"})


@pytest.mark.parametrize("leaves_mount_point", [False, True])
def test_sender_survives_a_share_that_vanishes_and_returns(harness, tmp_path, monkeypatch, leaves_mount_point):
    monkeypatch.setattr(send_state, "MAX_MISSING_FILES", 1)
    for name in "a.tif", "b.tif":
        harness.write_file(name)
    harness.run()
    harness.write_file("c.tif")
    harness.run(SETTLE_S / 2)
    harness.root.rename(tmp_path / "away")
    if leaves_mount_point:
        harness.root.mkdir()
    assert harness.run(2 * INCOMPLETE_TIMEOUT_S) == []
    (tmp_path / "away").rename(harness.root)
    assert get_ids(harness.run()) == ["c.tif"]


def test_sender_scans_again_soon_after_a_scan_that_hung(harness, monkeypatch):
    scan_directory = os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: harness.clock.sleep(600) or scan_directory(path))
        harness.run()
    harness.write_file("a.tif")
    assert get_ids(harness.run(40)) == ["a.tif"]


def test_sender_reports_a_locked_file_once_and_sends_it_when_it_opens(harness, monkeypatch):
    def refuse_to_open(path, *arguments):
        raise PermissionError(errno.EACCES, "Permission denied")

    harness.write_file("a.tif")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", refuse_to_open)
        (first,) = harness.run(3.5 * INCOMPLETE_TIMEOUT_S)
    (second,) = harness.run(2 * INCOMPLETE_TIMEOUT_S)
    assert "Permission denied" in first.read_error and not second.read_error and first.seq == second.seq


@pytest.mark.parametrize("cause", ["sender restart", "daemon restart", "missed", "timeout"])
def test_sender_sends_a_frame_without_a_verdict_again_under_its_key_and_context(harness, cause):
    harness.start(ContextSources({"lot": "A"}))
    harness.daemon.get_fields = lambda header: None
    harness.write_file("a.tif")
    (first,) = harness.run()
    harness.daemon.get_fields = lambda header: {}
    if cause == "sender restart":
        harness.start(ContextSources({"lot": "B"}))
    elif cause == "daemon restart":
        harness.daemon.connection_number = 0
        assert harness.run(2 * TIMEOUT_S) == []
        harness.daemon.connection_number = 2
    elif cause == "missed":
        harness.daemon.results.append(Result(verdict="missed", source="sem", run=first.run, seq=0, count=1))
    assert harness.run(TIMEOUT_S if cause == "timeout" else 3 * SETTLE_S) == [first]
    assert harness.run(3 * TIMEOUT_S) == []


def test_sender_sends_every_lost_page_of_a_stack_that_exceeds_its_window(harness, monkeypatch):
    monkeypatch.setattr(delivery, "MAX_IN_FLIGHT_FRAMES", 2)
    tifffile.imwrite(harness.root / "a.tif", np.stack([make_pixels(page) for page in range(6)]))
    harness.daemon.get_fields = lambda header: None
    assert [header.seq for header in harness.run()] == [0, 1]
    harness.daemon.get_fields, harness.daemon.connection_number = lambda header: {}, 2
    assert sorted(header.seq for header in harness.run()) == list(range(6))


@pytest.mark.parametrize("is_overwritten", [False, True])
def test_sender_reports_a_frame_that_it_cannot_send_again(harness, is_overwritten):
    harness.daemon.get_fields = lambda header: None
    path = harness.write_file("a.tif")
    (first,) = harness.run()
    path.unlink()
    if is_overwritten:
        harness.write_file("a.tif", encode_tiff(make_pixels(1)))
    harness.daemon.get_fields = lambda header: {}
    harness.start()
    error, *new_frames = harness.run(2 * INCOMPLETE_TIMEOUT_S)
    assert get_keys([error]) == get_keys([first]) and "cannot be sent again" in error.read_error
    assert [header.run != first.run for header in new_frames] == [True] * is_overwritten


def test_sender_isolates_a_frame_that_crashes_the_daemon(harness):
    daemon = harness.daemon

    def crash_on_frame(header):
        if header.frame_id == "b.tif" and not header.read_error:
            daemon.results.clear()
            daemon.connection_number += 1
            return None
        return {}

    daemon.get_fields = crash_on_frame
    for name in "a.tif", "b.tif", "c.tif":
        harness.write_file(name, mtime_s=10)
    harness.run(30)
    verdicts = {Path(path).name: record.verdict for path, _, record in harness.state.list_frames()}
    assert verdicts == {"a.tif": "clean", "b.tif": "error", "c.tif": "clean"}


def test_sender_sends_an_unjournaled_frame_again_once_the_journal_works(harness):
    harness.daemon.get_fields = lambda header: {"journaled": False}
    harness.write_file("a.tif")
    assert get_ids(harness.run(3 * TIMEOUT_S)) == ["a.tif"]
    harness.daemon.get_fields = lambda header: {}
    harness.write_file("b.tif")
    assert get_ids(harness.run()) == ["b.tif", "a.tif"]


def test_sender_retries_errors_only_on_request_and_with_the_new_context(harness):
    harness.daemon.get_fields = lambda header: {"verdict": "error" if header.frame_id == "a.tif" else "clean"}
    for name in "a.tif", "b.tif":
        harness.write_file(name, mtime_s=10)
    first, _ = harness.run()
    harness.start(ContextSources({"step": "M1"}))
    assert harness.run() == []
    harness.sender.retry_errors()
    (second,) = harness.run()
    assert get_keys([first]) == get_keys([second]) and second.context == {"step": "M1"}


def test_end_marker_ends_only_earlier_wafers_after_their_verdicts_and_again_after_a_daemon_restart(harness):
    settings = {"sources": ContextSources(path_pattern=PathPattern("{wafer}_*")), "end_marker": "*.end"}
    harness.start(**settings)
    data = imagecodecs.png_encode(make_pixels())
    harness.write_file("w1_a.tif", mtime_s=10)
    harness.write_file("w1_b.png", data[:100], mtime_s=13)
    harness.write_file("w1.END", b"", mtime_s=12)
    harness.write_file("w2_a.tif", mtime_s=13)
    harness.run()
    assert harness.list_ended_wafers() == []
    harness.write_file("w1_b.png", data, mtime_s=13)
    harness.run()
    assert harness.list_ended_wafers() == ["w1"]
    harness.daemon.connection_number += 1
    harness.run(2 * end_markers.CONFIRMATION_S)
    harness.start(**settings)
    harness.write_file("w2.end", b"", mtime_s=14)
    harness.run()
    assert harness.list_ended_wafers() == ["w1", "w1", "w2"]


def test_wafer_is_not_ended_while_part_of_its_directory_cannot_be_listed(harness, tmp_path):
    harness.write_file("w1/a.tif", mtime_s=10)
    harness.write_file("w1/DONE", b"", mtime_s=12)
    (harness.root / "w1/more").symlink_to(tmp_path / "share")
    harness.start(ContextSources({"wafer": "w1"}), end_marker="DONE")
    harness.run()
    harness.sender.end_wafers()
    assert harness.list_ended_wafers() == []
    harness.write_file("../share/b.tif", mtime_s=11)
    assert get_ids(harness.run()) == ["w1/more/b.tif"] and harness.list_ended_wafers() == ["w1"]


def test_absent_manifest_file_is_reported_once_and_superseded_when_it_arrives(harness, tmp_path):
    (manifest := tmp_path / "rows.csv").write_text("file,wafer,die_x\nin/a.tif,w1,3\n")
    for _ in range(2):
        harness.start(ContextSources(manifest=manifest))
        harness.sender.absent_files.add_files()
        harness.sender.run_once(threading.Event())
    (first,) = [header for header in harness.daemon.headers if header.seq is not None]
    harness.write_file("a.tif")
    (second,) = harness.run()
    assert get_keys([first]) == get_keys([second]) and first.context == second.context == {"wafer": "w1", "die_x": 3}
    assert "does not exist" in first.read_error and not second.read_error


@pytest.mark.parametrize("has_marker", [False, True])
def test_watched_wafer_gets_an_error_for_a_manifest_file_that_never_arrives(harness, tmp_path, has_marker):
    rows = "file,wafer,die_x\nin/w1/a.tif,w1,1\nin/w1/b.tif,w1,2\nin/w2/a.tif,w2,1\n"
    (manifest := tmp_path / "rows.csv").write_text(rows)
    harness.start(ContextSources(manifest=manifest), end_marker="DONE")
    harness.write_file("w1/a.tif", mtime_s=10)
    assert get_ids(harness.run(2 * INCOMPLETE_TIMEOUT_S)) == ["w1/a.tif"]
    harness.start(ContextSources(manifest=manifest), end_marker="DONE")
    if has_marker:
        harness.write_file("w1/DONE", b"")

    (error,) = harness.run((1 if has_marker else 6) * INCOMPLETE_TIMEOUT_S)

    assert error.context == {"wafer": "w1", "die_x": 2} and "does not exist" in error.read_error
    assert harness.list_ended_wafers() == ["w1"] * has_marker
    assert harness.daemon.headers[-1].end_wafer if has_marker else harness.daemon.headers[-1] is error
    assert harness.run(6 * INCOMPLETE_TIMEOUT_S) == []
    harness.write_file("w1/b.tif")
    assert get_keys(harness.run()) == get_keys([error])


def test_marker_waits_for_a_listed_file_whose_attributes_cannot_be_read(harness, monkeypatch):
    harness.start(ContextSources({"wafer": "w1"}), end_marker="DONE")
    for name in "a.tif", "b.tif", "DONE":
        harness.write_file(name)
    read_version = harness.sender.detector.read_version
    with monkeypatch.context() as patch:
        patch.setattr(
            harness.sender.detector, "read_version", lambda path: None if "b.tif" in path else read_version(path)
        )
        assert get_ids(harness.run()) == ["a.tif"] and harness.list_ended_wafers() == []

    assert get_ids(harness.run()) == ["b.tif"] and harness.list_ended_wafers() == ["w1"]


def test_run_once_times_out_without_a_daemon(harness):
    harness.write_file("a.tif")
    harness.daemon.connection_number = 0
    harness.start()
    with pytest.raises(TimeoutError, match="check that a daemon is running"):
        harness.sender.run_once(threading.Event())


def test_state_forgets_the_longest_missing_files_beyond_its_limit(harness, monkeypatch):
    monkeypatch.setattr(send_state, "MAX_MISSING_FILES", 2)
    harness.write_file("kept.tif")
    for index in range(5):
        path = harness.write_file(f"{index}.tif")
        harness.run()
        path.unlink()
    harness.run()
    harness.start()
    expected = {str(harness.root / name) for name in ("kept.tif", "3.tif", "4.tif")}
    assert harness.state.versions.keys() == {path for path, _, _ in harness.state.list_frames()} == expected


def test_state_refuses_a_second_sender_a_later_format_and_other_files(harness):
    def assert_refused(message):
        with pytest.raises(SimrefError, match=message), send_state.open_send_state(harness.state_directory):
            pass

    assert_refused("another simref send")
    harness.exit_stack.close()
    path = harness.state_directory / send_state.FILE_NAME
    for pragma, message in ("user_version = 2", "has format 2"), ("application_id = 0", "not a state file"):
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(f"PRAGMA {pragma}")
        assert_refused(message)
    path.write_bytes(b"not a database" * 100)
    assert_refused("remove it to send every file again")
