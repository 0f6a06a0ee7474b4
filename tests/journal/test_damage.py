import random
import shutil
import sqlite3
from contextlib import closing

import pytest
from daemon_process import wait_until
from journal_factory import (
    PAGE_BYTES,
    damage_page,
    make_transaction,
    read_results,
    read_verdicts,
    write_results,
    write_span,
)

from simref.journal import integrity
from simref.journal.schema import FILE_NAME, RunState, list_damaged_files, make_run_key
from simref.journal.writer import Journal

FRAME_COUNT = 60
WAFER = {"lot": "A", "wafer": 1}


@pytest.fixture
def state_directory(tmp_path):
    """A journal of FRAME_COUNT frames, of which frame 20 has a header that needs overflow pages."""
    results = [{"seq": seq, "context": WAFER, "frame_id": f"frame-{seq:02}"} for seq in range(FRAME_COUNT)]
    results[20]["frame_id"] = "long" * 4000
    write_results(tmp_path / "state", 1, *results, runs={"r": RunState(FRAME_COUNT, FRAME_COUNT)})
    write_span(tmp_path / "state", 0, FRAME_COUNT, WAFER)
    return tmp_path / "state"


def count_frames(results):
    return sum(result.count or 1 for result in results)


@pytest.mark.parametrize("marker", [b"frame-00", b"frame-40", b"frame-59"])
def test_only_the_results_on_a_damaged_page_are_missed(state_directory, marker):
    damage_page(state_directory, marker)
    data = (state_directory / FILE_NAME).read_bytes()
    lost_seqs = [seq for seq in range(FRAME_COUNT) if b'"seq":%d,' % seq not in data[2 * PAGE_BYTES :]]
    *inspected, missed = read_results(state_directory, context={"lot": "A"})

    assert [result.seq for result in inspected] == sorted(set(range(FRAME_COUNT)) - set(lost_seqs))
    assert (missed.verdict, missed.seq, missed.count, missed.context) == ("missed", lost_seqs[0], len(lost_seqs), WAFER)
    assert "damaged page" in missed.reason
    assert read_verdicts(state_directory, after=0)[-1] == ("missed", None, len(lost_seqs))
    assert read_verdicts(state_directory, context={"lot": "B"}) == []


def test_a_result_with_a_damaged_overflow_page_is_missed(state_directory):
    damage_page(state_directory, b"long" * 1000)
    assert read_verdicts(state_directory) == [
        ("missed", 20, 1) if seq == 20 else ("clean", seq, None) for seq in range(FRAME_COUNT)
    ]


@pytest.mark.parametrize("damage", ["random", "truncated"])
def test_every_frame_is_accounted_for_whichever_page_is_damaged(state_directory, tmp_path, damage):
    data = (state_directory / FILE_NAME).read_bytes()
    for offset in range(0, len(data), PAGE_BYTES):
        directory = shutil.copytree(state_directory, tmp_path / str(offset))
        page = random.Random(offset).randbytes(PAGE_BYTES)
        tail = b"" if damage == "truncated" else page + data[offset + PAGE_BYTES :]
        (directory / FILE_NAME).write_bytes(data[:offset] + tail)
        assert count_frames(read_results(directory)) == FRAME_COUNT, offset

        write_results(directory, 2, {"seq": 0, "run": "new"})
        results = read_results(directory)
        assert count_frames(results) == FRAME_COUNT + 1, offset
        assert [result.result_seq for result in results if result.run == "new"] == [FRAME_COUNT + 1]


def test_a_damaged_file_is_kept_unchanged_and_its_runs_continue_in_the_new_file(state_directory):
    damage_page(state_directory, b"frame-40")
    data = (state_directory / FILE_NAME).read_bytes()
    for _ in range(2):
        with closing(Journal(state_directory)) as journal:
            assert journal.get_run_state(make_run_key("sem", "r")) == RunState(FRAME_COUNT, FRAME_COUNT)
    assert [file.read_bytes() for file in list_damaged_files(state_directory)] == [data]


def test_damage_is_found_while_the_journal_is_open_and_the_write_ahead_log_is_kept(state_directory, monkeypatch):
    monkeypatch.setattr(integrity, "CHECK_INTERVAL_S", 0.01)
    with closing(Journal(state_directory)) as journal:
        journal.commit(make_transaction(journal.last_result_seq, 2, {"seq": 60}))
        damage_page(state_directory, b"frame-40")
        wait_until(lambda: journal.get_used_bytes() and list_damaged_files(state_directory), "the new file")
        journal.commit(make_transaction(journal.last_result_seq, 3, {"seq": 61}))

    assert [entry for entry in read_verdicts(state_directory) if entry[0] != "missed"][-2:] == [
        ("clean", 60, None),
        ("clean", 61, None),
    ]
    assert count_frames(read_results(state_directory)) == FRAME_COUNT + 2
    with closing(sqlite3.connect(state_directory / FILE_NAME)) as database:
        assert database.execute("SELECT seq FROM results").fetchall() == [(61,)]


def test_a_copy_of_which_nothing_is_readable_is_not_exported_as_empty(tmp_path):
    (tmp_path / FILE_NAME).write_bytes(b"not SQLite" * 100)
    (result,) = read_results(tmp_path)
    assert result.verdict == "missed" and "journal.sqlite is damaged" in result.reason


def test_a_damaged_schema_is_treated_as_a_damaged_page(state_directory):
    file = state_directory / FILE_NAME
    file.write_bytes(file.read_bytes().replace(b"before_jump", b"xxxxxxxxxxx"))
    assert read_verdicts(state_directory) == [("clean", seq, None) for seq in range(FRAME_COUNT)]

    write_results(state_directory, 2, {"seq": 60}, runs={"r": RunState(61)})
    assert len(list_damaged_files(state_directory)) == 1 and len(read_results(state_directory)) == 61
