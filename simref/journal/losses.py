"""Describes each kind of loss as `missed` results."""

import math
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

import msgspec

from simref.core.result import Result
from simref.journal.intervals import Interval, split_by_wafer
from simref.journal.runs import MergedRun
from simref.journal.schema import Loss, parse_wafer_key
from simref.journal.selection import TimedResult
from simref.journal.snapshot import ResultRange, StateSnapshot

LOSS_REASONS = {
    "pruned": "deleted by retention: the result was beyond journal_days or journal_mb",
    "unstored": "published but not stored: the journal could not be written, as on a full disk",
}
DAMAGED_REASON = "unreadable: the result is on a damaged page of the journal"
QUEUED_REASON = "no verdict yet: still queued, or in flight when the daemon last stopped without warning"
ABSENT_REASON = "no verdict in the journals given: lost, still queued, not journaled, or in another daemon's journal"


def describe_frames(
    run_key: str | None,
    parts: Iterable[tuple[int, int, str | None]],
    reason: str,
    first_time: float,
    last_time: float,
) -> Iterator[TimedResult]:
    """Yield a result for each (start, stop, wafer key) in `parts`."""
    source, run = msgspec.json.decode(run_key) if run_key else (None, None)
    known_time = last_time if math.isfinite(last_time) else first_time
    timestamp = datetime.fromtimestamp(known_time, UTC).isoformat(timespec="milliseconds") if known_time else None
    for start, stop, wafer_key in parts:
        result = Result(
            verdict="missed",
            source=source,
            run=run,
            seq=start if run_key else None,
            count=stop - start,
            context=parse_wafer_key(wafer_key),
            time=timestamp,
            reason=reason,
            journaled=False,
        )
        yield TimedResult(result, first_time, last_time)


def describe_loss(loss: Loss, intervals: list[Interval]) -> Iterator[TimedResult]:
    parts = [(*interval, loss.wafer_key) for interval in intervals]
    return describe_frames(loss.run_key, parts, LOSS_REASONS[loss.cause], loss.first_time, loss.last_time)


def describe_losses_after(snapshot: StateSnapshot, after: int) -> Iterator[TimedResult]:
    for loss in snapshot.losses:
        if loss.last_result_seq > after:
            # If other runs' results lie within a loss that `after` divides, the count is an upper bound.
            start = loss.start if loss.first_result_seq > after else loss.stop - (loss.last_result_seq - after)
            yield from describe_loss(loss, [(max(start, loss.start), loss.stop)])


class UnrecordedLosses:
    """The results that are missing with no record in `losses`. Create it after the snapshots' rows have been read.

    They were damaged, or were lost by a release that recorded no losses, or their record has expired.
    """

    def __init__(self, snapshots: list[StateSnapshot], after: int) -> None:
        self._snapshots = snapshots
        self._gaps = [(snapshot, gap) for snapshot in snapshots for gap in snapshot.find_unrecorded_results(after)]
        self._is_damaged = any(snapshot.damaged_files for snapshot in snapshots)
        self._attributed_count = 0

    def describe_run(self, run_key: str, run: MergedRun) -> Iterator[TimedResult]:
        """Yield the frames of `run` that are known to have been sent, and that no result or loss accounts for."""
        message_time = run.last_message_time or math.inf
        first_time = min((gap.first_time for _, gap in self._gaps), default=run.last_message_time)
        last_time = max((gap.last_time for _, gap in self._gaps), default=message_time)
        gap_times = min(first_time, message_time), min(last_time, message_time)
        absent_reason = DAMAGED_REASON if self._is_damaged and not run.is_shared else ABSENT_REASON
        has_state = bool(run.last_message_time)
        categories = [
            (run.pruned_seq, LOSS_REASONS["pruned"], True),
            (run.settled_count if has_state else run.received_count, absent_reason, True),
            (run.received_count, ABSENT_REASON if run.is_shared else QUEUED_REASON, False),
        ]
        for stop, reason, had_result in categories:
            for interval in run.seqs_with_verdict.add_interval(0, min(stop, run.seq_limit)):
                self._attributed_count += interval[1] - interval[0] if had_result else 0
                times = gap_times if had_result else (message_time, message_time)
                yield from describe_frames(run_key, split_by_wafer(*interval, run.spans), reason, *times)

    def describe_remainder(self) -> Iterator[TimedResult]:
        """Yield the missing results that `describe_run` attributed to no run."""
        for snapshot, gap in reversed(self._gaps):  # the oldest are the most likely to have outlived their run's row
            attributed_count = min(self._attributed_count, gap.stop - gap.start)
            self._attributed_count -= attributed_count
            if attributed_count < gap.stop - gap.start:
                parts = [(gap.start + attributed_count, gap.stop, None)]
                yield from describe_frames(None, parts, _describe_gap(snapshot, gap), gap.first_time, gap.last_time)
        for snapshot in self._snapshots:
            if snapshot.unreadable_files and not any(owner is snapshot for owner, _ in self._gaps):
                names = ", ".join(file.name for file in snapshot.unreadable_files)
                reason = f"unreadable: {names} is damaged, and the number of results in it is unknown"
                yield from describe_frames(None, [(0, 1, None)], reason, 0.0, math.inf)


def _describe_gap(snapshot: StateSnapshot, gap: ResultRange) -> str:
    cause = "on a damaged page" if snapshot.damaged_files else "deleted by retention, or never stored"
    return f"result_seq {gap.start} to {gap.stop - 1} is not in the journal ({cause}), and the frames are unknown"
