"""Follows the journal, and assigns its results, losses and end-of-wafer messages to wafers."""

import heapq
import logging
from collections.abc import Iterator
from itertools import islice, takewhile

import msgspec

from simref.core.wafer_context import WaferKey, parse_wafer_key
from simref.daemon.wafer_state import Progress, Segment, WaferState
from simref.journal.intervals import IntervalSet
from simref.journal.schema import JournalRow, WaferEnd, read_row_context
from simref.journal.tail import JournalTail

log = logging.getLogger(__name__)

BATCH_ROWS = 2048
UNKNOWN_WAFER = WaferKey("", "", "")


def read_row_wafer(row: JournalRow) -> WaferKey | None:
    """Return the wafer that the row names, or None if its frames have no usable result, and may be of any wafer."""
    try:
        context = read_row_context(row)
    except ValueError:
        return None
    return None if context is None and row.verdict in ("missed", "error") else parse_wafer_key(context)


class WaferTracker:
    def __init__(self, state: WaferState) -> None:
        self._state = state
        self._applied_ends: set[WaferEnd] = set()  # those that follow the last result, and so are read again

    def follow_journal(self, tail: JournalTail, progress: Progress, last_result_seq: int) -> Progress:
        """Apply one batch of the results up to `last_result_seq`, commit, and return the new progress."""
        state, after = self._state, progress.result_seq
        is_history = after + 1 < progress.first_published_seq
        if is_history:
            last_result_seq = progress.first_published_seq - 1
        rows = list(islice(takewhile(lambda row: row.result_seq <= last_result_seq, tail.read_rows(after)), BATCH_ROWS))
        if len(rows) == BATCH_ROWS:
            last_result_seq = rows[-1].result_seq
        ends = [end for end in tail.read_wafer_ends(after) if end.result_seq <= last_result_seq]
        new_ends = [end for end in ends if end not in self._applied_ends]
        if last_result_seq == after and not new_ends:
            return progress

        losses, unknown_count = _find_losses(tail, rows, after, last_result_seq)
        segments = heapq.merge(losses, _describe_rows(rows), key=lambda segment: segment.first_result_seq)
        progress = msgspec.structs.replace(progress, result_seq=last_result_seq)
        with state.database:
            self._apply_events(heapq.merge(segments, new_ends, key=_get_event_order))
            if unknown_count:
                state.add_unknown_losses(unknown_count)
            for wafer in state.list_pending_wafers() if is_history else ():
                state.mark_published(wafer.wafer_id, None)
            state.write_progress(progress)
        self._applied_ends = {end for end in ends if end.result_seq == last_result_seq}
        return progress

    def _apply_events(self, events: Iterator[Segment | WaferEnd]) -> None:
        """Merge each run's consecutive frames first, so that SQL statements are per wafer and not per frame."""
        open_segments: dict[str, Segment] = {}

        def flush_segments() -> None:
            for segment in open_segments.values():
                self._state.add_segment(segment)
            open_segments.clear()

        for event in events:
            if isinstance(event, WaferEnd):
                flush_segments()
                wafer = parse_wafer_key(msgspec.json.decode(event.wafer_key))
                if not self._state.end_wafer(event.run_key, wafer):
                    log.warning("lot %r, wafer %r, step %r has ended, but no recent frame names it", *wafer)
                continue
            last = open_segments.get(event.run_key)
            if last and (last.stop, last.wafer, last.is_gap) == (event.start, event.wafer, event.is_gap):
                last.stop, last.last_result_seq, last.time = event.stop, event.last_result_seq, event.time
            else:
                if last:
                    self._state.add_segment(last)
                open_segments[event.run_key] = event
        flush_segments()


def _get_event_order(event: Segment | WaferEnd) -> tuple[int, bool]:
    return (event.result_seq, True) if isinstance(event, WaferEnd) else (event.first_result_seq, False)


def _describe_rows(rows: list[JournalRow]) -> Iterator[Segment]:
    for row in rows:
        if row.run_key and row.seq is not None:
            wafer, stop = read_row_wafer(row), row.seq + row.frame_count
            is_gap = wafer is None or row.verdict == "missed"
            yield Segment(
                row.run_key, wafer or UNKNOWN_WAFER, row.seq, stop, row.result_seq, row.result_seq, row.time, is_gap
            )


def _find_losses(tail: JournalTail, rows: list[JournalRow], after: int, last: int) -> tuple[list[Segment], int]:
    """Return the gaps for the results in (`after`, `last`] that `rows` lacks, and the count of unrecorded ones."""
    if len(rows) == last - after:
        return [], 0
    known_seqs, segments = IntervalSet(), []
    for row in rows:
        known_seqs.add_interval(row.result_seq, row.result_seq + 1)
    for loss in tail.read_losses(after):
        if loss.first_result_seq <= last:
            known_seqs.add_interval(loss.first_result_seq, loss.last_result_seq + 1)
            if loss.run_key:
                wafer = parse_wafer_key(msgspec.json.decode(loss.wafer_key or "{}"))
                result_seqs = loss.first_result_seq, loss.last_result_seq
                segments.append(Segment(loss.run_key, wafer, loss.start, loss.stop, *result_seqs, loss.last_time, True))
    return segments, sum(stop - start for start, stop in known_seqs.find_missing(after + 1, last + 1))
