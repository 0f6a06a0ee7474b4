"""Reads new results from a daemon's journal or from the output of `simref inspect`. Neither is ever written to."""

import os
import time
from collections.abc import Iterator
from datetime import datetime
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import msgspec

from simref.core.errors import SimrefError
from simref.core.result import Result
from simref.journal.intervals import IntervalSet
from simref.journal.losses import DAMAGED_REASON, describe_frames, describe_loss
from simref.journal.schema import JournalRow, Loss
from simref.journal.snapshot import list_journal_files
from simref.journal.tail import JournalTail, decode_row, open_tail
from simref.reporting.output_files import CHECKPOINT_FILE_NAME, RESULTS_FILE_NAME
from simref.review.ingest.importer import SourceEntry

BATCH_LENGTH = 500  # a batch is one transaction, for which a judgement may have to wait
IDLE_CHECK_INTERVAL_S = 1.0
MAX_LINE_BYTES = 256 * 2**20
MAX_TIME = 1e11


class Position(NamedTuple):
    cursor: int = 0
    fingerprint: str = ""


class Batch(NamedTuple):
    entries: list[SourceEntry]
    position: Position
    has_more: bool = False


class JournalSource:
    kind = "journal"

    def __init__(self, path: Path) -> None:
        self.path = path
        self._next_idle_check = 0.0

    def read_batch(self, position: Position) -> Batch | None:
        """Return None if the journal is not the one that `position` is in."""
        if not list_journal_files(self.path):
            raise SimrefError("the journal is missing")
        # The snapshot is closed before anything is decoded, so that it never holds up the daemon's checkpoints.
        with open_tail(self.path) as tail:
            if _is_replaced(tail, position.fingerprint):
                return None
            rows = list(islice(tail.read_rows(position.cursor), BATCH_LENGTH))
            cursor = rows[-1].result_seq if rows else position.cursor
            losses = []
            if cursor - position.cursor > len(rows) or time.monotonic() >= self._next_idle_check:
                self._next_idle_check = time.monotonic() + IDLE_CHECK_INTERVAL_S
                losses = tail.read_losses(position.cursor)
        if len(rows) < BATCH_LENGTH:
            cursor = max([cursor, *(loss.last_result_seq for loss in losses)])
        entries = [_decode_journal_row(row) for row in rows]
        entries += _describe_losses([loss for loss in losses if loss.last_result_seq <= cursor], position.cursor)
        entries += _describe_unrecorded_gaps(rows, losses, position.cursor)
        fingerprint = f"{rows[-1].result_seq} {rows[-1].time!r}" if rows else position.fingerprint
        return Batch(entries, Position(cursor, fingerprint), len(rows) == BATCH_LENGTH)


def _is_replaced(tail: JournalTail, fingerprint: str) -> bool:
    if not fingerprint:
        return False
    result_seq, row_time = int(fingerprint.split()[0]), float(fingerprint.split()[1])
    if row := next(tail.read_rows(result_seq - 1), None):
        return row.result_seq == result_seq and row.time != row_time
    return tail.get_last_result_seq() < result_seq


def _make_loss_entry(result: Result, loss_time: float) -> SourceEntry:
    return SourceEntry(None, loss_time, result, result.encode_header())


def _decode_journal_row(row: JournalRow) -> SourceEntry:
    if entry := decode_row(row):
        return SourceEntry(row.result_seq, row.time, entry[0], row.header, entry[1])
    parts = [(row.seq or 0, (row.seq or 0) + row.frame_count, None)]
    [damaged] = describe_frames(row.run_key, parts, DAMAGED_REASON, row.time, row.time)
    return _make_loss_entry(damaged.result, row.time)


def _describe_losses(losses: list[Loss], after: int) -> Iterator[SourceEntry]:
    """A loss grows, so part of it may have been imported. The importer subtracts the frames of a run that it knows."""
    for loss in losses:
        start = loss.start
        if loss.run_key is None and loss.first_result_seq <= after:
            start = max(start, loss.stop - (loss.last_result_seq - after))
        for entry in describe_loss(loss, [(start, loss.stop)]):
            yield _make_loss_entry(entry.result, loss.last_time)


def _describe_unrecorded_gaps(rows: list[JournalRow], losses: list[Loss], after: int) -> Iterator[SourceEntry]:
    recorded = IntervalSet()
    for loss in losses:
        recorded.add_interval(loss.first_result_seq, loss.last_result_seq + 1)
    for (previous_seq, next_seq), row in zip(pairwise([after, *(row.result_seq for row in rows)]), rows, strict=True):
        for start, stop in recorded.find_missing(previous_seq + 1, next_seq):
            reason = f"result_seq {start} to {stop - 1} is not in the journal, and the frames are unknown"
            [entry] = describe_frames(None, [(start, stop, None)], reason, row.time, row.time)
            yield _make_loss_entry(entry.result.copy_with(result_seq=start), row.time)


class OutputSource:
    kind = "output"

    def __init__(self, path: Path) -> None:
        self.path = path
        self._position, self._offset = Position(), 0

    def read_batch(self, position: Position) -> Batch | None:
        """Return None if results.jsonl is not the file that `position` is in."""
        path = self.path / RESULTS_FILE_NAME
        if not path.exists():
            raise SimrefError(f"{RESULTS_FILE_NAME} is missing; simref inspect writes it when it finishes")
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            fingerprint = f"{status.st_size} {status.st_mtime_ns}"
            if position.fingerprint not in ("", fingerprint):
                return None
            lines = iter(lambda: file.readline(MAX_LINE_BYTES), b"")
            if position == self._position:
                file.seek(self._offset)
            else:
                next(islice(lines, position.cursor, position.cursor), None)
            numbered_lines = list(enumerate(islice(lines, BATCH_LENGTH), position.cursor + 1))
            self._position, self._offset = Position(position.cursor + len(numbered_lines), fingerprint), file.tell()
        entries = [_decode_line(line, number, status.st_mtime) for number, line in numbered_lines if line.strip()]
        return Batch(entries, self._position, len(numbered_lines) == BATCH_LENGTH)


def _decode_line(line: bytes, line_number: int, file_time: float) -> SourceEntry:
    try:
        record = msgspec.json.decode(line.decode("utf-8-sig"), type=dict)
        result = Result.from_header(record)
        result_time = datetime.fromisoformat(result.time).timestamp() if result.time else file_time
        if not 0 <= result_time < MAX_TIME:
            raise ValueError(f"its time is {result.time}")
    except (ValueError, msgspec.MsgspecError) as error:
        result = Result(verdict="error", reason=f"line {line_number} of {RESULTS_FILE_NAME} is not a result: {error}")
        return SourceEntry(line_number, file_time, result, result.encode_header())
    has_pixels = result.verdict not in ("missed", "error") and (
        result.source is None or bool(record.get("frame_image"))
    )
    return SourceEntry(line_number, result_time, result, msgspec.json.encode(record), has_pixels=has_pixels)


type Source = JournalSource | OutputSource


def open_source(path: Path) -> Source:
    path = path.resolve()
    if list_journal_files(path):
        return JournalSource(path)
    if (path / RESULTS_FILE_NAME).is_file() or (path / CHECKPOINT_FILE_NAME).is_file():
        return OutputSource(path)
    raise SimrefError(
        f"{path} has neither a journal nor {RESULTS_FILE_NAME}; pass the --state directory of simref serve, "
        "or the --out directory of simref inspect"
    )
