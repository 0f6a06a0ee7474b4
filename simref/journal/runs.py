"""Merges each run across journals, and resolves which result or loss stands for each of its frames."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from simref.journal.intervals import Interval, IntervalSet
from simref.journal.schema import ContextSpan, Loss
from simref.journal.snapshot import StateSnapshot
from simref.transport.wire import MAX_SEQ

ResultKey = tuple[int, int]  # the index of a snapshot, and a result_seq

_INSPECTED, _FAILED, _MISSED = range(3)
_RANKS = {"clean": _INSPECTED, "defective": _INSPECTED, "missed": _MISSED}


@dataclass(slots=True)
class MergedRun:
    """One run's state across all the journals."""

    seqs_with_verdict: IntervalSet = field(default_factory=IntervalSet)
    spans: list[ContextSpan] = field(default_factory=list)
    last_message_time: float = 0.0
    pruned_seq: int = 0  # results below this seq may have been deleted by retention
    settled_count: int = 0  # frames that were given a verdict; 0 on a shared stream
    received_count: int = 0
    total_count: int | None = None  # from the sender's `end` message
    is_shared: bool = False

    @property
    def seq_limit(self) -> int:
        """No frame from this seq on was sent."""
        return MAX_SEQ + 1 if self.total_count is None else self.total_count


def merge_runs(snapshots: list[StateSnapshot]) -> dict[str, MergedRun]:
    runs: dict[str, MergedRun] = defaultdict(MergedRun)
    for snapshot in snapshots:
        for run_key, (time, state, _) in dict(snapshot.runs).items():  # the latest state of each run
            run = runs[run_key]
            run.last_message_time = max(run.last_message_time, time)
            run.settled_count = max(run.settled_count, 0 if state.shared else state.settled)
            run.received_count = max(run.received_count, state.received, state.settled)
            run.is_shared |= state.shared
            if state.total is not None:
                run.total_count = max(run.total_count or 0, state.total)
        for run_key, row in snapshot.runs:
            runs[run_key].pruned_seq = max(runs[run_key].pruned_seq, row.pruned_seq)
    for snapshot in snapshots:
        for span in snapshot.spans:
            run = runs[span.run_key]
            run.spans.append(span)
            if not run.last_message_time:  # its row in `runs` is on a damaged page
                run.received_count = max(run.received_count, span.stop)
    return runs


def find_superseded_results(
    snapshots: list[StateSnapshot], runs: dict[str, MergedRun]
) -> tuple[dict[ResultKey, list[Interval]], list[tuple[Loss, list[Interval]]]]:
    """Return the intervals that each partly or wholly superseded result keeps, and those that each loss keeps.

    The order of precedence is: inspections, `error` and `uninspectable`, losses, `missed`. Within each, the latest
    stands. A loss also remains beside an earlier inspection, because the lost verdict may differ from it.
    Also fills each run's `seqs_with_verdict`.
    """
    remaining_intervals: dict[ResultKey, list[Interval]] = {}
    failed_seqs: dict[str, IntervalSet] = defaultdict(IntervalSet)
    losses = sorted(
        (
            (loss.last_time, index, loss.last_result_seq, loss)
            for index, snapshot in enumerate(snapshots)
            for loss in snapshot.losses
        ),
        key=lambda entry: entry[:3],
    )
    kept_losses: list[tuple[Loss, list[Interval]]] = []

    def keep_latest_loss() -> None:
        loss = losses.pop()[-1]
        run = runs[loss.run_key] if loss.run_key else MergedRun()
        kept_losses.append((loss, run.seqs_with_verdict.find_missing(loss.start, min(loss.stop, run.seq_limit))))

    def resolve_results(rank: int) -> None:
        streams = (_read_frames(snapshot, index, rank) for index, snapshot in enumerate(snapshots))
        for time, index, result_seq, run_key, start, stop in heapq.merge(*streams, reverse=True):
            while losses and losses[-1][:3] > (time, index, result_seq):
                keep_latest_loss()
            run = runs[run_key]
            added = run.seqs_with_verdict.add_interval(start, min(stop, run.seq_limit) if rank == _MISSED else stop)
            if added != [(start, stop)]:
                remaining_intervals[index, result_seq] = added
            elif rank == _FAILED:
                failed_seqs[run_key].add_interval(start, stop)

    resolve_results(_INSPECTED)
    while losses:
        keep_latest_loss()
    resolve_results(_FAILED)
    for loss, intervals in sorted(kept_losses, key=lambda entry: entry[0].wafer_key is None):
        if loss.run_key:
            intervals[:] = [
                part for interval in intervals for part in failed_seqs[loss.run_key].add_interval(*interval)
            ]
            runs[loss.run_key].seqs_with_verdict.add_interval(loss.start, loss.stop)
    resolve_results(_MISSED)
    return remaining_intervals, kept_losses[::-1]


def _read_frames(snapshot: StateSnapshot, index: int, rank: int) -> Iterator[tuple[float, int, int, str, int, int]]:
    for row in snapshot.read_rows_newest_first(lambda verdict: _RANKS.get(verdict, _FAILED) == rank):
        if row.run_key and row.seq is not None:
            yield row.time, index, row.result_seq, row.run_key, row.seq, row.seq + row.frame_count
