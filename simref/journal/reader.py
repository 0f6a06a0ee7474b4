"""Reads journals, during or after their daemons' runs, and resolves the effective verdict of each frame."""

import heapq
import logging
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, repeat
from pathlib import Path

import msgspec

from simref.core.errors import SimrefError
from simref.journal.intervals import Interval, split_by_wafer
from simref.journal.losses import (
    DAMAGED_REASON,
    UnrecordedLosses,
    describe_frames,
    describe_loss,
    describe_losses_after,
)
from simref.journal.runs import MergedRun, ResultKey, find_superseded_results, merge_runs
from simref.journal.schema import FILE_NAME, JournalRow, parse_wafer_key
from simref.journal.selection import ResultFilter, Selection, TimedResult
from simref.journal.snapshot import StateSnapshot, list_journal_files
from simref.journal.tail import JournalEntry, decode_row

__all__ = ["JournalEntry", "Selection", "read_journals"]

log = logging.getLogger(__name__)


def read_journals(state_directories: Sequence[Path], selection: Selection | None = None) -> Iterator[JournalEntry]:
    """Yield one result per frame, oldest first, and then `missed` results for everything that the journals lack.

    A frame's latest inspection stands. If it has none, its latest other verdict does, and `missed` is the last resort.
    """
    selection = selection or Selection()
    directories = list(dict.fromkeys(directory.resolve() for directory in state_directories))
    if selection.after is not None and len(directories) > 1:
        raise SimrefError(
            f"--after takes one state directory, not {len(directories)}, because each daemon has its own result_seq;"
            " use --since instead"
        )
    for directory in directories:
        if not list_journal_files(directory):
            raise SimrefError(f"{directory} contains no {FILE_NAME}; pass the daemon's --state directory")
    return _read_entries(directories, selection)


def _read_entries(directories: list[Path], selection: Selection) -> Iterator[JournalEntry]:
    try:
        with ExitStack() as stack:
            snapshots = [StateSnapshot(directory, stack) for directory in directories]
            yield from _select_entries(snapshots, selection)
            for file in chain.from_iterable(snapshot.damaged_files for snapshot in snapshots):
                log.warning("%s is damaged; its readable results were exported", file)
    except sqlite3.Error as error:
        raise SimrefError(f"cannot read the journal in {', '.join(map(str, directories))}: {error}") from error


def _select_entries(snapshots: list[StateSnapshot], selection: Selection) -> Iterator[JournalEntry]:
    result_filter, runs, after = ResultFilter(selection), merge_runs(snapshots), selection.after or 0
    remaining_intervals: dict[ResultKey, list[Interval]] = {}
    if selection.after is None:
        remaining_intervals, losses = find_superseded_results(snapshots, runs)
        missing_entries = [entry for loss in losses for entry in describe_loss(*loss)]
    else:
        missing_entries = list(describe_losses_after(snapshots[0], after))

    streams = (zip(repeat(index), snapshot.read_rows(after)) for index, snapshot in enumerate(snapshots))
    for index, row in heapq.merge(*streams, key=lambda item: item[1].time):
        for result, thumbnails in _decode_row(row, remaining_intervals.get((index, row.result_seq)), runs):
            if result_filter.select_result(TimedResult(result, row.time, row.time)):
                yield result, thumbnails

    unrecorded_losses = UnrecordedLosses(snapshots, after)
    for run_key, run in runs.items():
        if selection.after is None:
            missing_entries += unrecorded_losses.describe_run(run_key, run)
        for span in run.spans if selection.context else ():
            source, run_id = msgspec.json.decode(run_key)
            result_filter.add_received_context(source, run_id, parse_wafer_key(span.wafer_key))
    results = [entry.result for entry in missing_entries if result_filter.select_result(entry)]
    results += result_filter.select_deferred()
    results += [
        entry.result for entry in unrecorded_losses.describe_remainder() if result_filter.select_unattributed(entry)
    ]
    yield from zip(results, repeat(None))


def _decode_row(row: JournalRow, intervals: list[Interval] | None, runs: dict[str, MergedRun]) -> list[JournalEntry]:
    """Return the row's result, or one result for each of `intervals` if the rest of it is superseded."""
    if (entry := decode_row(row)) is None:
        start, spans = row.seq or 0, runs[row.run_key].spans if row.run_key else []
        intervals = [(start, start + row.frame_count)] if intervals is None else intervals
        parts = [part for interval in intervals for part in split_by_wafer(*interval, spans)]
        return [(loss.result, None) for loss in describe_frames(row.run_key, parts, DAMAGED_REASON, row.time, row.time)]
    if intervals is None:
        return [entry]
    return [(entry[0].copy_with(seq=start, count=stop - start), None) for start, stop in intervals]
