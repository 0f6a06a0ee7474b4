"""A journal that a released commit wrote is exported whole, and a later daemon continues it."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import cv2
import fake_inspector
import pytest
from click.testing import CliRunner
from daemon_process import Daemon
from factories import read_results

from simref.cli import main
from simref.client import Sender, Subscriber
from simref.journal.schema import Transaction, WaferEnd, make_run_key
from simref.journal.tail import open_tail
from simref.journal.writer import Journal

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures") / "journal-1"


def copy_journal(source_directory, state_directory):
    """Return the results that the releasing commit exported from the journal."""
    state_directory.mkdir(parents=True)
    shutil.copyfile(source_directory / "state" / "journal.sqlite", state_directory / "journal.sqlite")
    return [json.loads(line) for line in (source_directory / "expected.jsonl").read_text().splitlines()]


def assert_export_contains(state_directory, output_directory, expected_records):
    """Later releases may add fields and append results, but change no released value."""
    outcome = CliRunner().invoke(main, ["export", str(state_directory), "--out", str(output_directory)])
    assert outcome.exit_code == 1, outcome.output  # each journal has frames that were not inspected
    records = read_results(output_directory)
    for record, expected in zip(records[: len(expected_records)], expected_records, strict=True):
        defects = zip(record["defects"], expected["defects"], strict=True)
        assert all(defect.items() >= expected_defect.items() for defect, expected_defect in defects)
        assert {key: record[key] for key in expected} | {"defects": None} == expected | {"defects": None}
        if expected["mask"]:
            mask = cv2.imread(output_directory / record["mask"], cv2.IMREAD_GRAYSCALE)
            assert cv2.countNonZero(mask) == sum(defect["area_px"] for defect in expected["defects"])
    return records[len(expected_records) :]


def assert_journal_is_exported_and_served(source_directory, work_directory):
    daemon = Daemon(work_directory, fake_inspector.COMMAND, recipes=[fake_inspector.make_recipe(work_directory / "m1")])
    expected_records = copy_journal(source_directory, daemon.state)
    assert assert_export_contains(daemon.state, work_directory / "before", expected_records) == []

    daemon.configure(journal_days=1e6)  # or retention would delete the released results as they age
    with daemon, Subscriber(daemon.results) as results:
        results.wait_connected(60)
        daemon.fetch("/readyz")  # a round trip, so that the subscription follows the handshake
        with Sender(daemon.frames, source="sem-2") as sender:
            sender.send(fake_inspector.make_frame(), frame_id="new")
        assert results.receive(60).result_seq == max(record["result_seq"] for record in expected_records) + 1
        assert daemon.stop() == 0

    appended = assert_export_contains(daemon.state, work_directory / "after", expected_records)
    assert [(record["frame_id"], record["verdict"]) for record in appended] == [("new", "clean")]


@pytest.mark.parametrize("name", ["journal-1", "journal-1-losses"])
def test_migration_adds_the_missing_tables_and_changes_no_result(tmp_path, name):
    state_directory, wafer_end = tmp_path / "state", WaferEnd(1, make_run_key("sem", "r"), "{}")
    expected_records = copy_journal(FIXTURE_DIRECTORY.with_name(name), state_directory)
    assert assert_export_contains(state_directory, tmp_path / "before", expected_records) == []
    with closing(Journal(state_directory)) as journal:
        journal.commit(Transaction(wafer_ends=[wafer_end]))

    assert assert_export_contains(state_directory, tmp_path / "after", expected_records) == []
    with open_tail(state_directory) as tail:
        assert tail.read_wafer_ends(0) == [wafer_end]
    assert fake_inspector.query_journal(state_directory, "PRAGMA user_version") == [(1,)]  # the release can reopen it


def test_format_1_fixture_is_exported_and_served(tmp_path):
    assert_journal_is_exported_and_served(FIXTURE_DIRECTORY, tmp_path)


def test_released_journal_is_exported_and_served(release_directory, tmp_path):
    assert_journal_is_exported_and_served(release_directory, tmp_path)
