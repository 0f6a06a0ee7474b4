"""Follows each kind of loss from a real daemon to the exit status, log, report and KLARF of the output.

These tests use the command line, the public client and the released journal format, so they can run on any release.
"""

import json
import re
import shutil
import sqlite3
import subprocess
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pytest
from daemon_process import SIMREF, TIMEOUT_S, Daemon
from klarf_reader.klarf import Klarf

from simref.client import Sender, Subscriber
from simref.simulator.sem import Simulator

DEFECT_CLASS, MISSING_FRAME_CLASS = 0, 254
PAGE_BYTES = 4096
PIXEL_SIZE_NM = 10.0
LAYOUT_CONTEXT = {"step": "M1", "die_y": 0, "x_um": 100, "y_um": 100, "die_pitch_x_um": 1000, "die_pitch_y_um": 1000}
# Runs a command in a private mount namespace, in which the directory $0 is read-only.
READ_ONLY_COMMAND = ("unshare", "-rm", "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"')
CLEAN_FRAME = Simulator("lines", 0).generate_frame(1, (128, 128)).pixels
DEFECTIVE_FRAME = cv2.circle(CLEAN_FRAME.copy(), (64, 64), 10, 255, cv2.FILLED)


@dataclass(frozen=True)
class Output:
    """What one `simref export` or `simref inspect` wrote."""

    exit_status: int
    log: str
    directory: Path

    def read_results(self):
        return [json.loads(line) for line in (self.directory / "results.jsonl").read_bytes().splitlines()]

    def count_verdicts(self):
        return Counter(result["verdict"] for result in self.read_results() for _ in range(result["count"] or 1))

    def read_report_text(self):
        return re.sub(r"<[^>]+>", "", (self.directory / "report.html").read_text(encoding="utf-8"))

    def count_klarf_records(self):
        """Return the number of records for each wafer ID and class number."""
        wafers = Klarf.load_from_file(self.directory / "lot.klarf").wafers
        return Counter((wafer.id, defect.class_number) for wafer in wafers for defect in wafer.defects)


def run_simref(output_directory, *arguments, prefix=()):
    command = [*prefix, *SIMREF, *arguments, "--out", output_directory, "--klarf", output_directory / "lot.klarf"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode in (0, 1), process.stderr
    return Output(process.returncode, process.stderr, output_directory)


def assert_complete(output, verdict_counts):
    assert (output.exit_status, output.count_verdicts()) == (0, verdict_counts)
    assert "incomplete" not in output.log and "is incomplete" not in output.read_report_text()
    assert output.count_klarf_records() == {("01", DEFECT_CLASS): verdict_counts["defective"]}


def assert_incomplete(output, *, frame_count, reason, wafer="01"):
    """Check that all four outputs report the same number of missed frames on `wafer`, and return that number."""
    verdict_counts = output.count_verdicts()
    assert (output.exit_status, verdict_counts.total()) == (1, frame_count), verdict_counts
    missed_count = verdict_counts["missed"]
    assert re.search(rf"the export is incomplete: {missed_count} missed \({reason}", output.log)
    report_text = output.read_report_text()
    assert f"This output is incomplete. {missed_count} of {frame_count} frames" in report_text
    assert re.search(rf"\b{wafer}\b.*: up to {missed_count} of them", report_text) and reason in report_text
    missing_records = {key: count for key, count in output.count_klarf_records().items() if key[1] != DEFECT_CLASS}
    assert missing_records == {(wafer, MISSING_FRAME_CLASS): missed_count}
    return missed_count


def create_daemon(directory, recipe_path, **settings):
    return Daemon(directory, recipes=[recipe_path], backend="openvino", precision="fp32", **settings)


def query_journal(daemon, sql):
    with closing(sqlite3.connect(daemon.state / "journal.sqlite")) as database:
        return database.execute(sql).fetchall()


def send_frame(sender, pixels, *, wafer="01", recipe=None, **extra_context):
    context = {"lot": "A1", "wafer": wafer, "die_x": sender.count, **LAYOUT_CONTEXT, **extra_context}
    sender.send(pixels, frame_id=f"frame-{sender.count}", recipe=recipe, pixel_size_nm=PIXEL_SIZE_NM, context=context)


@contextmanager
def open_run(daemon, run):
    """Yield a function that sends frames as part of `run`, and returns their published results."""
    with Subscriber(daemon.results) as subscriber, Sender(daemon.frames, run=run, timeout=TIMEOUT_S) as sender:
        subscriber.wait_connected(TIMEOUT_S)
        daemon.fetch("/readyz")  # a round trip gives the subscription time to follow the handshake

        def inspect_frames(frames, **options):
            for pixels in frames:
                send_frame(sender, pixels, **options)
            return [subscriber.receive(TIMEOUT_S) for _ in frames]

        yield inspect_frames


@pytest.mark.parametrize("is_freed", [True, False], ids=["freed", "still_full"])
def test_export_after_a_full_disk_has_the_defects_or_reports_them_as_missed(tmp_path, recipe_path, is_freed):
    with create_daemon(tmp_path, recipe_path) as daemon:
        with open_run(daemon, "run") as inspect_frames:
            inspect_frames([CLEAN_FRAME] * 10)
            daemon.set_disk_full(True)
            published = inspect_frames([DEFECTIVE_FRAME] * 20)
        assert {(result.verdict, result.journaled) for result in published} == {("defective", False)}
        daemon.set_disk_full(not is_freed)
        daemon_exit_status = daemon.stop()
    output = run_simref(tmp_path / "out", "export", daemon.state, "--context", "lot=A1")

    if is_freed:
        assert_complete(output, {"clean": 10, "defective": 20})
    else:
        assert assert_incomplete(output, frame_count=30, reason="published but not stored") == 20
    assert daemon_exit_status == (0 if is_freed else 1)


@pytest.fixture(scope="module")
def pruned_state_directory(tmp_path_factory, recipe_path):
    """The journal of a wafer of 100 frames, the first of which were defective and have been deleted by retention."""
    with create_daemon(tmp_path_factory.mktemp("pruned"), recipe_path, journal_mb=1) as daemon:
        with open_run(daemon, "run") as inspect_frames:
            inspect_frames([DEFECTIVE_FRAME] * 5 + [CLEAN_FRAME] * 95, comment="x" * 20_000)
        daemon.wait_until(lambda: not query_journal(daemon, "SELECT 1 FROM results WHERE seq < 5"), "retention")
        assert daemon.stop() == 0
    return daemon.state


@pytest.mark.parametrize("selection", [("--context", "wafer=01"), ("--after", "0")], ids=["context", "after"])
def test_export_reports_results_deleted_by_retention(tmp_path, pruned_state_directory, selection):
    output = run_simref(tmp_path, "export", pruned_state_directory, *selection)

    assert 5 <= assert_incomplete(output, frame_count=100, reason="deleted by retention") < 100


def test_export_of_a_lot_reports_a_run_that_was_wholly_queued_at_sigkill(tmp_path, recipe_path):
    with create_daemon(tmp_path, recipe_path) as daemon:
        with open_run(daemon, "first") as inspect_frames:
            inspect_frames([CLEAN_FRAME, DEFECTIVE_FRAME])
        with Sender(daemon.frames, run="second", timeout=TIMEOUT_S) as sender:
            # Results keep their order, so none is published until this frame's many seconds of inspection end.
            send_frame(sender, np.tile(CLEAN_FRAME, (64, 64)), wafer="02")
            for _ in range(4):
                send_frame(sender, DEFECTIVE_FRAME, wafer="02")
        daemon.wait_until(lambda: query_journal(daemon, "SELECT 1 FROM runs WHERE received = 5"), "the run's receipt")
    assert daemon.start().stop() == 0
    output = run_simref(tmp_path / "out", "export", daemon.state, "--context", "lot=A1")

    assert assert_incomplete(output, frame_count=7, reason="in flight", wafer="02") == 5
    assert output.count_klarf_records()["01", DEFECT_CLASS] == 1


@pytest.fixture(scope="module")
def stopped_daemon(tmp_path_factory, recipe_path):
    """A daemon whose journal has 1 defective and 39 clean frames."""
    with create_daemon(tmp_path_factory.mktemp("complete"), recipe_path) as daemon:
        with open_run(daemon, "run") as inspect_frames:
            inspect_frames([DEFECTIVE_FRAME] + [CLEAN_FRAME] * 39)
        assert daemon.stop() == 0
    return daemon


def copy_daemon(daemon, directory, recipe_path):
    shutil.copytree(daemon.state, directory / "state")
    return create_daemon(directory, recipe_path)


def test_export_keeps_a_defect_when_its_resent_frame_is_not_inspected(tmp_path, recipe_path, stopped_daemon):
    with copy_daemon(stopped_daemon, tmp_path, recipe_path) as daemon:
        with open_run(daemon, "run") as inspect_frames:
            published = inspect_frames([DEFECTIVE_FRAME], recipe="typo") + inspect_frames([np.zeros_like(CLEAN_FRAME)])
        assert daemon.stop() == 0
    assert [(result.seq, result.verdict) for result in published] == [(0, "error"), (1, "uninspectable")]

    assert_complete(run_simref(tmp_path / "out", "export", daemon.state), {"defective": 1, "clean": 39})


def test_export_reads_around_a_damaged_page_and_the_daemon_keeps_the_file(tmp_path, recipe_path, stopped_daemon):
    daemon = copy_daemon(stopped_daemon, tmp_path, recipe_path)
    journal_path = daemon.state / "journal.sqlite"
    journal_bytes = bytearray(journal_path.read_bytes())
    offset = journal_bytes.rindex(b'"frame-20"') // PAGE_BYTES * PAGE_BYTES
    journal_bytes[offset : offset + PAGE_BYTES] = b"\xff" * PAGE_BYTES
    journal_path.write_bytes(journal_bytes)
    with daemon:
        with open_run(daemon, "later") as inspect_frames:
            (published,) = inspect_frames([DEFECTIVE_FRAME], wafer="02")
        assert published.journaled and daemon.stop() == 0
    output = run_simref(tmp_path / "out", "export", daemon.state, "--context", "lot=A1")

    assert 1 <= assert_incomplete(output, frame_count=41, reason="unreadable") <= 5
    assert output.count_klarf_records().items() >= {(("01", DEFECT_CLASS), 1), (("02", DEFECT_CLASS), 1)}
    assert "is damaged" in daemon.log
    assert [path.read_bytes() for path in daemon.state.glob("journal-damaged-*.sqlite")] == [journal_bytes]


def test_export_reads_the_journal_of_a_stopped_daemon_on_a_read_only_mount(tmp_path, stopped_daemon):
    prefix = (*READ_ONLY_COMMAND, stopped_daemon.state)
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("needs mount namespaces")
    output = run_simref(tmp_path, "export", stopped_daemon.state, prefix=prefix)

    assert_complete(output, {"defective": 1, "clean": 39})


def test_inspect_reports_a_link_to_an_unmounted_directory(tmp_path, recipe_path):
    (tmp_path / "lot/W01").mkdir(parents=True)
    cv2.imwrite(tmp_path / "lot/W01/site.png", DEFECTIVE_FRAME)
    (tmp_path / "lot/W02").symlink_to(tmp_path / "unmounted/W02")
    (tmp_path / "sites.csv").write_text("file,wafer,die_x\nlot/W01/site.png,01,0\nlot/W02/site.png,02,0\n")
    options = [f"--context={key}={value}" for key, value in {"lot": "A1", **LAYOUT_CONTEXT}.items()]
    options += [f"--manifest={tmp_path}/sites.csv", f"--pixel-size-nm={PIXEL_SIZE_NM}"]
    options += ["--backend=openvino", "--precision=fp32"]
    output = run_simref(tmp_path / "out", "inspect", recipe_path, tmp_path / "lot", *options)

    assert (output.exit_status, output.count_verdicts()) == (1, {"defective": 1, "error": 2})  # the link and its row
    assert "the output is incomplete" in output.log
    report_text = output.read_report_text()
    assert "This output is incomplete. 2 of 3 frames" in report_text and "W02: it is a link to" in report_text
    assert any(class_number == MISSING_FRAME_CLASS for _, class_number in output.count_klarf_records())
