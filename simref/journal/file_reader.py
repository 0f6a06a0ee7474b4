"""Reads a snapshot of one journal file, and skips its damaged pages."""

import sqlite3
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from simref.core.errors import SimrefError
from simref.journal.schema import (
    RUN_COLUMNS,
    VALID_RESULT,
    VALID_RUN,
    ContextSpan,
    JournalRow,
    Loss,
    RunRow,
    RunState,
    WaferEnd,
    check_format,
    decode_text,
    is_damage_error,
)

_MAX_ROWID = 2**63 - 1
_SELECT_FULL_ROW = "SELECT result_seq, time, run, seq, count, verdict, CAST(header AS BLOB), pictures FROM results"
_SELECT_INDEX_ROW = "SELECT result_seq, time, run, seq, count, verdict, x'', NULL FROM results"

_RunColumns = tuple[str, float, int, int, int, int | None, int | None, bool]


class JournalFile:
    """`is_damaged` becomes True when a read finds damage."""

    def __init__(self, file: Path) -> None:
        self.file, self.is_damaged = file, False
        self._tables: set[str] = set()
        try:
            self._open_snapshot("mode=ro")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:  # a writer is active, so locks are necessary
                raise
            # SQLite cannot create its shared-memory file on a read-only or full file system. No daemon can be using
            # the journal then, so locks are unnecessary. `immutable` would ignore a write-ahead log.
            self._open_snapshot("mode=ro&vfs=unix-none" if Path(f"{file}-wal").exists() else "mode=ro&immutable=1")

    def _open_snapshot(self, parameters: str) -> None:
        self._database = database = sqlite3.connect(f"{self.file.absolute().as_uri()}?{parameters}", uri=True)
        try:
            database.text_factory = decode_text
            database.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
            database.setconfig(sqlite3.SQLITE_DBCONFIG_WRITABLE_SCHEMA)  # or a truncated file cannot be read at all
            if "unix-none" in parameters:
                database.execute("PRAGMA locking_mode = EXCLUSIVE")  # keeps the log's index on the heap
            database.execute("BEGIN")  # so that every query reads the same snapshot
            check_format(database, self.file)
            self._tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        except (sqlite3.Error, SimrefError) as error:
            if not (isinstance(error, sqlite3.Error) and is_damage_error(error)):
                database.close()
                raise
            self.is_damaged = True

    def close(self) -> None:
        self._database.close()

    def _query_rows(self, table: str, query: str, *parameters: float) -> Iterator[Any]:
        """Yield the rows up to the first damaged page, and then None if there is one."""
        try:
            if table in self._tables:
                yield from self._database.execute(query, parameters)
        except sqlite3.Error as error:
            if not is_damage_error(error):
                raise
            self.is_damaged = True
            yield None

    def _read_table(self, table: str, columns: str, key: str, row_type: Any) -> Iterator[Any]:
        """Yield the rows before the first damaged page, and those after the last. `key` has a {direction} field."""
        wafer_check = "" if table == "runs" else " AND (wafer IS NULL OR json_valid(wafer))"
        query = f"SELECT {columns} FROM {table} WHERE (run IS NULL OR ({VALID_RUN})){wafer_check} ORDER BY {key}"
        for direction in "ASC", "DESC":
            for row in self._query_rows(table, query.format(direction=direction)):
                if row is None:
                    break
                with suppress(msgspec.ValidationError):
                    yield msgspec.convert(row, row_type, strict=False)
            else:
                return

    def read_runs(self) -> dict[str, RunRow]:
        rows = self._read_table("runs", f"run, time, pruned, {RUN_COLUMNS}", "run {direction}", _RunColumns)
        return {row[0]: RunRow(row[1], RunState(*row[3:]), row[2]) for row in rows}

    def read_spans(self) -> list[ContextSpan]:
        return list(self._read_table("contexts", "*", "run {direction}, start {direction}", ContextSpan))

    def read_losses(self) -> list[Loss]:
        return list(self._read_table("losses", "*", "first_result_seq {direction}", Loss))

    def read_wafer_ends(self, first_result_seq: int) -> list[WaferEnd]:
        query = f"SELECT * FROM wafer_ends WHERE result_seq >= ? AND {VALID_RUN} AND json_valid(wafer)"
        rows = self._query_rows("wafer_ends", query, first_result_seq)
        return [WaferEnd._make(row) for row in rows if row and isinstance(row[0], int)]

    def find_result_seq_before(self, time: float) -> int:
        """Return the result_seq after which every result is from `time` or later."""
        query = "SELECT result_seq FROM results WHERE time < ? ORDER BY result_seq DESC LIMIT 1"
        rows = [
            *self._query_rows("results", query, time),
            *self._query_rows("results", "SELECT min(result_seq) - 1 FROM results"),
        ]
        return next((row[0] for row in rows if row and row[0] is not None), self.get_last_result_seq())

    def get_last_result_seq(self) -> int:
        rows = [
            *self._query_rows("sqlite_sequence", "SELECT max(seq) FROM sqlite_sequence"),
            *self._query_rows("results", "SELECT max(result_seq) FROM results"),
        ]
        return max((row[0] for row in rows if row and isinstance(row[0], int)), default=0)

    def read_rows(self, after: int = 0, with_contents: bool = True) -> Iterator[JournalRow]:
        """Yield the readable rows with a result_seq above `after`. A header that was not read is empty."""
        select = _SELECT_FULL_ROW if with_contents else _SELECT_INDEX_ROW
        scan_query = f"{select} WHERE result_seq > ? AND {VALID_RESULT} ORDER BY result_seq"
        while True:
            for row in self._query_rows("results", scan_query, after):
                if row is None:
                    break
                after = max(after, row[0])
                yield JournalRow._make(row)
            else:
                return
            # The cursor reads one row ahead, so the last row before the damage needs a look-up of its own.
            if (result_seq := self._find_readable_row(after + 1)) is None:
                return
            after = result_seq
            for query in select, _SELECT_INDEX_ROW:
                if row := next(
                    self._query_rows("results", f"{query} WHERE result_seq = ? AND {VALID_RESULT}", after), None
                ):
                    yield JournalRow._make(row)
                    break

    def _find_readable_row(self, start: int) -> int | None:
        """Return the result_seq from `start` on at which a scan can resume, or None if there is none."""

        def is_readable(result_seq: int) -> bool:
            return None not in self._query_rows("results", "SELECT 1 FROM results WHERE result_seq = ?", result_seq)

        low = high = start
        while not is_readable(high):
            # The step grows slowly, so that it rarely skips readable rows between two damaged pages.
            low, high = high + 1, high + 1 + (high - start) // 256
            if high > _MAX_ROWID:
                return None
        first_seq = low + bisect_left(range(low, high), True, key=is_readable)
        if next(self._query_rows("results", "SELECT 1 FROM results WHERE result_seq = ?", first_seq), None):
            return first_seq
        query = "SELECT result_seq FROM results WHERE result_seq > ? ORDER BY result_seq LIMIT 1"
        match next(self._query_rows("results", query, first_seq), ()):
            case (next_seq,) if next_seq > first_seq:
                return next_seq
            case ():
                return None
        return first_seq
