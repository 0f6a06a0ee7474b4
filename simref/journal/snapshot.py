"""A snapshot of one state directory: its journal files, and the summary of what they could not store."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from itertools import batched, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from simref.journal.file_reader import JournalFile
from simref.journal.reserve import read_result_seq, read_summary
from simref.journal.schema import FILE_NAME, JournalRow, list_damaged_files

CHUNK_ROWS = 16_384


class _Chunk(NamedTuple):
    file: JournalFile
    first_result_seq: int
    row_count: int
    verdicts: set[str]


class ResultRange(NamedTuple):
    """The results with a result_seq in [start, stop), which were published in [first_time, last_time]."""

    start: int
    stop: int
    first_time: float
    last_time: float


def list_journal_files(state_directory: Path) -> list[Path]:
    """Return the journal's files, oldest first."""
    return [file for file in (*list_damaged_files(state_directory), state_directory / FILE_NAME) if file.is_file()]


class StateSnapshot:
    def __init__(self, state_directory: Path, stack: ExitStack) -> None:
        self.directory = state_directory
        # These are read before the files, so that a result that is committed meanwhile is not reported as lost.
        published_seq, summary = read_result_seq(state_directory), read_summary(state_directory)
        self._files = [stack.enter_context(closing(JournalFile(file))) for file in list_journal_files(state_directory)]
        stored_seq = max(file.get_last_result_seq() for file in self._files)
        self._last_result_seq = max(stored_seq, published_seq)
        self.runs = [*(item for file in self._files for item in file.read_runs().items()), *summary.runs.items()]
        self.spans = [*(span for file in self._files for span in file.read_spans()), *summary.spans]
        losses = [loss for file in self._files for loss in file.read_losses()]
        losses += [loss for loss in summary.losses if loss.last_result_seq > stored_seq]
        self.losses = list({loss.first_result_seq: loss for loss in losses}.values())
        self._read_ranges: list[ResultRange] = []
        self.unreadable_files: list[Path] = []  # of which `read_rows` could read no row

    @property
    def damaged_files(self) -> list[Path]:
        return [file.file for file in self._files if file.is_damaged]

    def read_rows(self, after: int) -> Iterator[JournalRow]:
        """Yield the readable rows with a result_seq above `after`, oldest first."""
        self._read_ranges, self.unreadable_files = [], []
        for file in self._files:
            first_row = last_row = None
            for row in file.read_rows(after):
                if first_row and last_row and row.result_seq != last_row.result_seq + 1:
                    self._add_read_range(first_row, last_row)
                    first_row = None
                first_row, last_row = first_row or row, row
                yield row
            if first_row and last_row:
                self._add_read_range(first_row, last_row)
            elif file.is_damaged:
                self.unreadable_files.append(file.file)

    @cached_property
    def _chunks(self) -> list[_Chunk]:
        return [
            _Chunk(file, rows[0].result_seq, len(rows), {row.verdict for row in rows})
            for file in self._files
            for rows in batched(file.read_rows(with_contents=False), CHUNK_ROWS, strict=False)
        ]

    def read_rows_newest_first(self, accepts_verdict: Callable[[str], bool]) -> Iterator[JournalRow]:
        """Yield rows without their contents. Files are scanned in chunks, because damage is skipped forwards only."""
        for chunk in reversed(self._chunks):
            if verdicts := set(filter(accepts_verdict, chunk.verdicts)):
                rows = islice(chunk.file.read_rows(chunk.first_result_seq - 1, with_contents=False), chunk.row_count)
                yield from reversed([row for row in rows if row.verdict in verdicts])

    def _add_read_range(self, first: JournalRow, last: JournalRow) -> None:
        self._read_ranges.append(ResultRange(first.result_seq, last.result_seq + 1, first.time, last.time))

    def find_unrecorded_results(self, after: int) -> list[ResultRange]:
        """Return the results above `after` that neither the last `read_rows` nor a loss accounts for."""
        known_ranges = [ResultRange(0, after + 1, 0.0, 0.0)]
        loss_ranges = [
            ResultRange(loss.first_result_seq, loss.last_result_seq + 1, loss.first_time, loss.last_time)
            for loss in self.losses
        ]
        end_range = ResultRange(self._last_result_seq + 1, self._last_result_seq + 1, math.inf, math.inf)
        for known in sorted([*self._read_ranges, *loss_ranges, end_range]):
            if known.stop > known_ranges[-1].stop:
                known_ranges.append(known)
        return [
            ResultRange(earlier.stop, later.start, earlier.last_time, later.first_time)
            for earlier, later in pairwise(known_ranges)
            if earlier.stop < later.start
        ]
