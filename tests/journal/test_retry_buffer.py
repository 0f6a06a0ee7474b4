import sqlite3
from contextlib import closing

import msgspec
import pytest
from journal_factory import make_transaction, read_results, read_verdicts

from simref.journal.reserve import MAX_SUMMARY_BYTES
from simref.journal.schema import RunState, Transaction
from simref.journal.writer import Journal


def set_free_pages(journal, page_count):
    """SQLite reports a full disk once the file would grow by more than `page_count`."""
    (used_count,) = journal._database.execute("PRAGMA page_count").fetchone()
    journal._database.execute(f"PRAGMA max_page_count = {used_count + page_count}")


def commit_on_full_disk(journal, time, **fields):
    fields["frame_id"] = "x" * 5000
    runs = {fields.get("run", "r"): RunState(fields["seq"] + 1)}
    with pytest.raises(sqlite3.OperationalError, match="full"):
        journal.commit(make_transaction(journal.last_result_seq, time, fields, runs=runs))


def test_a_partial_retry_stores_the_oldest_results_and_leaves_the_rest_missed(tmp_path):
    with closing(Journal(tmp_path)) as journal:
        set_free_pages(journal, 0)
        for seq in range(20):
            commit_on_full_disk(journal, 1, seq=seq)
        set_free_pages(journal, 6)
        commit_on_full_disk(journal, 1, seq=20)
    *stored, missed = read_verdicts(tmp_path)

    assert stored and stored == [("clean", seq, None) for seq in range(len(stored))]
    assert missed == ("missed", len(stored), 21 - len(stored))


def test_an_unstored_inspection_is_missed_beside_an_earlier_one_until_the_frame_is_inspected_again(tmp_path):
    with closing(Journal(tmp_path)) as journal:
        journal.commit(make_transaction(0, 1, {"seq": 0}))
        set_free_pages(journal, 0)
        commit_on_full_disk(journal, 2, seq=0, verdict="defective")
    assert read_verdicts(tmp_path) == [("clean", 0, None), ("missed", 0, 1)]

    with closing(Journal(tmp_path)) as journal:
        journal.commit(make_transaction(journal.last_result_seq, 3, {"seq": 0, "verdict": "defective"}))
    assert read_verdicts(tmp_path) == [("defective", 0, None)]


def test_the_summary_is_bounded_and_the_results_beyond_it_are_still_counted(tmp_path):
    with closing(Journal(tmp_path, retry_bytes=10_000)) as journal:
        set_free_pages(journal, 0)
        results = ({"seq": 0, "run": run, "context": {"lot": f"{run:01000}"}} for run in range(400))
        with pytest.raises(sqlite3.OperationalError, match="full"):
            journal.commit(make_transaction(journal.last_result_seq, 1, *results))
        assert journal.retry_buffer.result_count == 0
        assert len(msgspec.msgpack.encode(journal.retry_buffer.get_summary())) <= MAX_SUMMARY_BYTES
    results = read_results(tmp_path)

    assert sum(result.count for result in results) == 400 and results[-1].run is None


def test_overviews_that_cannot_be_stored_do_not_displace_results(tmp_path, monkeypatch):
    def fail_to_store(*_):
        raise sqlite3.OperationalError("database or disk is full")

    with closing(Journal(tmp_path, retry_bytes=10_000)) as journal:
        monkeypatch.setattr(journal, "_store", fail_to_store)
        for transaction in make_transaction(0, 1.0, {"seq": 0}), Transaction(thumbnails={1: bytes(20_000)}):
            with pytest.raises(sqlite3.OperationalError):
                journal.commit(transaction)

        assert (journal.retry_buffer.result_count, journal.retry_buffer.dropped_count) == (1, 0)
