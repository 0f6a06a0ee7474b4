"""Reads a journal by result_seq, at a cost that does not grow with its size."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import msgspec

from simref.core.result import Result, number_defects
from simref.journal.file_reader import JournalFile
from simref.journal.schema import JournalRow, Loss, WaferEnd
from simref.journal.snapshot import list_journal_files
from simref.reporting.thumbnails import Thumbnails

JournalEntry = tuple[Result, Thumbnails | None]


def decode_row(row: JournalRow) -> JournalEntry | None:
    """Return None if the row is damaged."""
    try:
        result = msgspec.json.decode(row.header, type=Result)
        thumbnails = msgspec.msgpack.decode(row.thumbnails, type=Thumbnails) if row.thumbnails else None
    except ValueError, TypeError:
        return None
    if result.defects and not result.defects[0].id:  # stored by a release that did not number defects
        result = result.copy_with(defects=number_defects(result.defects))
    return result, thumbnails


class JournalTail:
    """A snapshot of a state directory's journal files. Results are as published, including superseded ones."""

    def __init__(self, files: list[JournalFile]) -> None:
        self._files = files

    def read_rows(self, after: int) -> Iterator[JournalRow]:
        """Yield the readable rows with a result_seq above `after`, oldest first."""
        return (row for file in self._files for row in file.read_rows(after))

    def read_entries(self, after: int) -> Iterator[JournalEntry]:
        return filter(None, map(decode_row, self.read_rows(after)))

    def read_entry(self, result_seq: int) -> JournalEntry | None:
        row = next(self.read_rows(result_seq - 1), None)
        return decode_row(row) if row and row.result_seq == result_seq else None

    def get_last_result_seq(self) -> int:
        return max((file.get_last_result_seq() for file in self._files), default=0)

    def find_result_seq_before(self, time: float) -> int:
        """Return the result_seq after which every stored result is from `time` or later."""
        return self._files[-1].find_result_seq_before(time) if self._files else 0

    def read_losses(self, after: int) -> list[Loss]:
        return [loss for file in self._files for loss in file.read_losses() if loss.last_result_seq > after]

    def read_wafer_ends(self, first_result_seq: int) -> list[WaferEnd]:
        return [end for file in self._files for end in file.read_wafer_ends(first_result_seq)]


@contextmanager
def open_tail(state_directory: Path) -> Iterator[JournalTail]:
    """Open a snapshot for the calling thread. Close it soon: it keeps the daemon's write-ahead log from being reused.

    It and its methods may raise sqlite3.Error, OSError or SimrefError.
    """
    with ExitStack() as stack:
        yield JournalTail(
            [stack.enter_context(closing(JournalFile(file))) for file in list_journal_files(state_directory)]
        )
