import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest
from journal_factory import read_verdicts, write_results

from simref.core.errors import SimrefError
from simref.journal import snapshot
from simref.journal.schema import FILE_NAME, RunState
from simref.journal.writer import Journal


def test_latest_verdict_supersedes_earlier_ones_unless_after_is_set(tmp_path):
    write_results(tmp_path, 1, {"seq": 0, "verdict": "error"}, {"seq": 1}, {"seq": 0})
    assert read_verdicts(tmp_path) == [("clean", 1, None), ("clean", 0, None)]
    assert read_verdicts(tmp_path, after=0) == [("error", 0, None), ("clean", 1, None), ("clean", 0, None)]
    assert read_verdicts(tmp_path, after=2) == [("clean", 0, None)]


def test_merging_journals_prefers_the_latest_verdict_that_is_not_missed(tmp_path):
    first, second = tmp_path / "a", tmp_path / "what? #b"
    write_results(first, 2, {"seq": 0, "verdict": "defective"})
    write_results(second, 1, {"seq": 0}, {"seq": 1})
    write_results(first, 3, {"seq": 1, "verdict": "missed", "count": 2})
    assert (
        read_verdicts(first, second)
        == read_verdicts(second, first, first)
        == [("clean", 1, None), ("defective", 0, None), ("missed", 2, 1)]
    )
    with pytest.raises(SimrefError, match="one state directory"):
        read_verdicts(first, second, after=1)


def test_end_of_run_truncates_an_outlier_gap(tmp_path):
    write_results(
        tmp_path, 1, {"seq": 0, "verdict": "missed", "count": 10**15}, {"seq": 1}, runs={"r": RunState(3, 3, 3)}
    )
    assert read_verdicts(tmp_path) == [("missed", 0, 1), ("missed", 2, 1), ("clean", 1, None)]


def test_selection_filters_by_time_run_and_context_and_includes_a_lots_missed_frames(tmp_path):
    write_results(
        tmp_path, 100, {"seq": 0, "verdict": "missed", "count": 1}, {"seq": 1, "context": {"lot": "A", "wafer": 7}}
    )
    write_results(tmp_path, 200, {"seq": 5, "run": 2, "context": {"lot": "B"}})
    boundary = datetime.fromtimestamp(200, UTC)

    assert read_verdicts(tmp_path, since=boundary) == read_verdicts(tmp_path, run="2") == [("clean", 5, None)]
    assert read_verdicts(tmp_path, until=boundary) == [("missed", 0, 1), ("clean", 1, None)]
    assert read_verdicts(tmp_path, context={"lot": "A", "wafer": "7"}) == [("clean", 1, None), ("missed", 0, 1)]
    assert read_verdicts(tmp_path, source="other") == read_verdicts(tmp_path, context={"lot": "a"}) == []


def test_missing_journal_and_unknown_format_are_rejected(tmp_path):
    with pytest.raises(SimrefError, match="contains no journal"):
        read_verdicts(tmp_path)
    write_results(tmp_path, 1)
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as database:
        database.execute("PRAGMA user_version = 2")
    for open_journal in Journal, read_verdicts:
        with pytest.raises(SimrefError, match="format 2"):
            open_journal(tmp_path)


@pytest.mark.parametrize("verdict", ["error", "uninspectable"])
def test_only_an_inspection_supersedes_an_inspection(tmp_path, verdict):
    write_results(tmp_path, 1, {"seq": 0, "verdict": "defective"}, {"seq": 1, "verdict": "error"})
    write_results(tmp_path, 2, {"seq": 0, "verdict": verdict}, {"seq": 1, "verdict": verdict})
    assert read_verdicts(tmp_path) == [("defective", 0, None), (verdict, 1, None)]


def test_a_result_supersedes_one_in_an_earlier_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "CHUNK_ROWS", 2)
    write_results(tmp_path, 1, *({"seq": seq} for seq in range(4)), {"seq": 1, "verdict": "defective"})
    assert read_verdicts(tmp_path) == [
        ("clean", 0, None),
        ("clean", 2, None),
        ("clean", 3, None),
        ("defective", 1, None),
    ]


def test_context_selects_an_error_whose_context_was_unreadable_with_its_run(tmp_path):
    write_results(tmp_path, 1, {"seq": 0, "context": {"lot": "A"}}, {"seq": 1, "verdict": "error"})
    assert read_verdicts(tmp_path, context={"lot": "A"}) == [("clean", 0, None), ("error", 1, None)]
    assert read_verdicts(tmp_path, context={"lot": "B"}) == []


def test_context_selects_a_lost_run_of_unknown_context_within_a_day_of_its_results(tmp_path):
    write_results(tmp_path, 100, {"seq": 0, "context": {"lot": "A"}})
    write_results(tmp_path, 200, {"seq": 0, "run": "lost", "verdict": "missed", "count": 5})
    write_results(tmp_path, 100_000, {"seq": 1, "context": {"lot": "B"}})

    assert read_verdicts(tmp_path, context={"lot": "A"}) == [("clean", 0, None), ("missed", 0, 5)]
    assert read_verdicts(tmp_path, context={"lot": "B"}) == [("clean", 1, None)]
    assert read_verdicts(tmp_path, context={"lot": "C"}) == [("missed", 0, 5)]
