"""Tracks each run's `seq` to detect missed frames."""

from collections import OrderedDict
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from simref.journal.intervals import split_by_wafer
from simref.journal.schema import ContextSpan, RunRow, RunState, Transaction, make_wafer_key
from simref.journal.writer import STORAGE_ERRORS, Journal

MAX_CACHED_RUNS = 4096  # evicted runs are looked up in the journal
MAX_PLAUSIBLE_GAP = 1_000_000


class Gap(NamedTuple):
    """`frame_count` consecutive missed frames, starting at `seq`."""

    run_key: str
    seq: int
    frame_count: int
    reason: str
    wafer_key: str | None = None  # known only for frames that were received


class _OpenSpan(msgspec.Struct):
    """The consecutive frames of one wafer that a run sent last."""

    wafer_key: str | None
    start: int
    stop: int


class SequenceTracker:
    """Commit `take_changes` together with the results, so that a crash cannot lose or repeat a verdict."""

    def __init__(self, journal: Journal, shared_stream: bool) -> None:
        self._changed_runs: dict[str, RunState] = {}
        self._changed_spans: list[ContextSpan] = []
        self._latest_spans: dict[str, _OpenSpan] = {}
        self._journal, self._shared_stream = journal, shared_stream
        self._cached_runs: OrderedDict[str, RunState] = OrderedDict()

    def _load_state(self, run_key: str) -> RunState:
        """Return the run's state, marked as changed and as most recently used."""
        state = self._cached_runs.pop(run_key, None)
        if state is None:
            with suppress(*STORAGE_ERRORS):  # the next commit reports a journal failure
                state = self._journal.get_run_state(run_key)
            state = state or RunState()
            state.shared = self._shared_stream
        self._cached_runs[run_key] = self._changed_runs[run_key] = state
        return state

    def recover_gaps(self) -> list[Gap]:
        """Return the frames that the previous daemon process received but gave no verdict."""
        reason = "in flight when the daemon last stopped without warning; send them again"
        gaps = []
        for run_key in self._journal.list_interrupted_runs():
            state = self._load_state(run_key)
            if gap := self._advance_to_seq(run_key, state.received, reason):
                _reopen_run(state, gap.seq + gap.frame_count)
                gaps.append(gap)
        return [
            Gap(gap.run_key, start, stop - start, reason, wafer_key)
            for gap in gaps
            for start, stop, wafer_key in split_by_wafer(
                gap.seq, gap.seq + gap.frame_count, self._journal.list_spans(gap.run_key)
            )
        ]

    def record_received_frame(self, run_key: str, seq: int, context: dict[str, Any] | None) -> None:
        """Record a queued frame and its wafer, which identify it if the daemon is killed before its verdict."""
        self.record_sent_count(run_key, seq + 1)
        _reopen_run(self._changed_runs[run_key], seq + 1)
        wafer_key, span = make_wafer_key(context), self._latest_spans.get(run_key)
        if span and span.wafer_key == wafer_key and (seq == span.stop or (self._shared_stream and seq > span.stop)):
            span.stop = seq + 1
        else:
            self._add_changed_span(run_key)
            self._latest_spans[run_key] = _OpenSpan(wafer_key, seq, seq + 1)

    def _add_changed_span(self, run_key: str) -> None:
        if (span := self._latest_spans.get(run_key)) and span.wafer_key:
            self._changed_spans.append(ContextSpan(run_key, span.start, span.wafer_key, span.stop))

    def record_sent_count(self, run_key: str, sent_count: int) -> None:
        state = self._changed_runs.get(run_key) or self._load_state(run_key)
        state.received = max(state.received, sent_count)

    def record_frame(self, run_key: str, seq: int) -> Gap | None:
        state = self._load_state(run_key)
        if state.settled or not seq:
            reason = "never arrived: dropped by the sender or the network, or sent while the daemon was down"
        else:
            reason = f"never arrived: the daemon joined this run at seq {seq}"
        gap = self._advance_to_seq(run_key, seq, reason)
        state.settled = max(state.settled, seq + 1)
        state.received = max(state.received, state.settled)
        _reopen_run(state, seq + 1)
        return gap

    def record_end(self, run_key: str, frame_count: int) -> Gap | None:
        self._load_state(run_key).total = frame_count
        reason = f"never arrived, though the sender ended the run after {frame_count} frames"
        return self._advance_to_seq(run_key, frame_count, reason)

    def record_wafer_end(self, run_key: str, sent_count: int) -> Gap | None:
        _reopen_run(self._load_state(run_key), sent_count)
        reason = f"never arrived, though the sender ended a wafer after {sent_count} frames"
        return self._advance_to_seq(run_key, sent_count, reason)

    def _advance_to_seq(self, run_key: str, seq: int, reason: str) -> Gap | None:
        state = self._cached_runs[run_key]
        if state.before_jump is not None and state.before_jump <= seq < state.settled - 1:
            # The previous `seq` was a single outlier. Roll it back, or it would hide every later gap.
            state.settled = state.received = state.before_jump
        start = state.settled
        state.before_jump = start if seq - start > MAX_PLAUSIBLE_GAP else None
        state.settled = max(start, seq)
        return Gap(run_key, start, seq - start, reason) if seq > start and not self._shared_stream else None

    def take_changes(self, now: float) -> Transaction:
        """Return a copy of what has changed since the last call, and trim the cache."""
        for run_key in self._changed_runs:
            self._add_changed_span(run_key)
        runs = {run_key: RunRow(now, msgspec.structs.replace(state)) for run_key, state in self._changed_runs.items()}
        changes = Transaction(runs=runs, spans=self._changed_spans)
        self._changed_runs, self._changed_spans = {}, []
        while len(self._cached_runs) > MAX_CACHED_RUNS:
            self._latest_spans.pop(self._cached_runs.popitem(last=False)[0], None)
        return changes


def _reopen_run(state: RunState, sent_count: int) -> None:
    """A sender may continue a run after its `end`. Readers would ignore missed frames beyond the old total."""
    if state.total is not None and sent_count > state.total:
        state.total = None
