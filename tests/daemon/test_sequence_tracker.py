from contextlib import closing

import pytest
from journal_factory import make_transaction, read_verdicts

from simref.daemon.sequence_tracker import MAX_CACHED_RUNS, SequenceTracker
from simref.journal.schema import make_run_key
from simref.journal.writer import Journal


@pytest.fixture
def journal(tmp_path):
    with closing(Journal(tmp_path)) as journal:
        yield journal


def record_frames(tracker, *seqs):
    """Return (seq, frame_count) of each gap that the frames reveal."""
    return [gap[1:3] for seq in seqs if (gap := tracker.record_frame("run", seq))]


def test_record_frame_reports_no_gap_for_resent_frames(journal):
    assert record_frames(SequenceTracker(journal, shared_stream=False), 0, 1, 2, 3, 4, 0, 3, 5, 7) == [(6, 1)]


def test_outlier_seq_gives_one_gap_and_does_not_hide_later_gaps(journal):
    assert record_frames(SequenceTracker(journal, shared_stream=False), 0, 10**15, 1, 2, 5) == [(1, 10**15 - 1), (3, 2)]


def test_late_join_is_not_treated_as_an_outlier_seq(journal):
    assert record_frames(SequenceTracker(journal, shared_stream=False), 10**7, 10**7 + 1, 5, 10**7 + 2) == [(0, 10**7)]


def test_take_changes_bounds_memory_and_an_evicted_run_reloads_from_the_journal(journal):
    tracker = SequenceTracker(journal, shared_stream=False)
    record_frames(tracker, 0, 1)
    for run_index in range(MAX_CACHED_RUNS):
        tracker.record_frame(str(run_index), 0)
    journal.commit(tracker.take_changes(0))

    assert len(tracker._cached_runs) == MAX_CACHED_RUNS and "run" not in tracker._cached_runs
    assert record_frames(tracker, 3) == [(2, 1)]


@pytest.mark.parametrize(("shared_stream", "expected"), [(False, [(1, 4)]), (True, [])])
def test_recover_gaps_reports_received_frames_without_verdicts_once(journal, shared_stream, expected):
    recovered = []
    tracker = SequenceTracker(journal, shared_stream)
    tracker.record_sent_count("run", 5)
    tracker.record_frame("run", 0)
    for _ in range(2):
        journal.commit(tracker.take_changes(0))
        tracker = SequenceTracker(journal, shared_stream)
        recovered += [gap[1:3] for gap in tracker.recover_gaps()]
    assert recovered == expected


def test_recover_gaps_gives_a_wafer_only_to_the_frames_that_were_received(journal):
    tracker = SequenceTracker(journal, shared_stream=False)
    for seq, wafer in (0, 1), (1, 1), (3, 1), (4, 2), (5, 1), (6, "x" * 2000):
        tracker.record_received_frame("run", seq, {"wafer": wafer, "die_x": seq})
        journal.commit(tracker.take_changes(0))
    gaps = SequenceTracker(journal, shared_stream=False).recover_gaps()

    assert [(gap.seq, gap.frame_count, gap.wafer_key) for gap in gaps] == [
        (0, 2, '{"wafer":1}'),
        (2, 1, None),
        (3, 1, '{"wafer":1}'),
        (4, 1, '{"wafer":2}'),
        (5, 1, '{"wafer":1}'),
        (6, 1, None),
    ]


def test_frames_that_a_kill_lost_after_the_end_of_their_run_are_exported(journal, tmp_path):
    tracker, run_key = SequenceTracker(journal, shared_stream=False), make_run_key("sem", "r")
    tracker.record_received_frame(run_key, 0, None)
    tracker.record_end(run_key, 0)  # receipts are recorded ahead of the messages before them
    journal.commit(tracker.take_changes(1))
    tracker = SequenceTracker(journal, shared_stream=False)
    [gap] = tracker.recover_gaps()
    transaction = make_transaction(0, 2, {"verdict": "missed", "seq": gap.seq, "count": gap.frame_count})
    transaction.runs = tracker.take_changes(2).runs
    journal.commit(transaction)

    assert read_verdicts(tmp_path) == [("missed", 0, 1)]
