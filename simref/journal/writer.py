"""Writes the journal, the daemon's SQLite database of results. `simref.journal.reader` reads it."""

import logging
import sqlite3
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from itertools import batched, chain
from pathlib import Path

import msgspec

from simref.core.errors import SimrefError
from simref.journal import retention
from simref.journal.file_reader import JournalFile
from simref.journal.integrity import IntegrityMonitor
from simref.journal.reserve import Reserve, read_result_seq, read_summary
from simref.journal.retry_buffer import RetryBuffer
from simref.journal.schema import (
    DAMAGED_FILE_NAME,
    FILE_NAME,
    INSERT_LOSS,
    NEWEST_TABLE,
    RUN_COLUMNS,
    SCHEMA,
    ContextSpan,
    RunState,
    Transaction,
    check_format,
    decode_text,
    is_damage_error,
    list_damaged_files,
    open_read_only,
)

log = logging.getLogger(__name__)

DEFAULT_RETRY_BYTES = 64 * 2**20
STARTUP_CHECK_TIMEOUT_S = 5.0  # the check of a large file continues while the daemon serves
ROWS_PER_INSERT = 128
STORAGE_ERRORS = (sqlite3.Error, OSError)


class Journal:
    """The exclusive writer of a state directory's journal.

    Call it from one thread at a time, except for `prune_oldest` and `get_used_bytes`, which one other thread may call.
    """

    def __init__(self, state_directory: Path, retry_bytes: int = DEFAULT_RETRY_BYTES) -> None:
        state_directory.mkdir(parents=True, exist_ok=True)
        self.retry_buffer = RetryBuffer(retry_bytes)
        self.pruned_result_seq = 0  # retention has deleted every result up to this one; 0 until it deletes any
        self._directory, self._file = state_directory, state_directory / FILE_NAME
        self._lock = threading.RLock()  # held while `_database` is used or replaced
        self._database: sqlite3.Connection | None = None
        self._monitor: IntegrityMonitor | None = None
        self._inherited = Transaction()  # what a new file has yet to take over from a damaged one
        with ExitStack() as stack:
            self._reserve = stack.enter_context(closing(Reserve(state_directory)))
            stack.callback(self._close_database)
            try:
                self._run_operation(lambda _: None)
                assert self._monitor
                self._monitor.first_check_done.wait(STARTUP_CHECK_TIMEOUT_S)
                self._run_operation(lambda _: None)
                stored_seq = self._read_stored_result_seq()
            except STORAGE_ERRORS as error:
                raise SimrefError(
                    f"cannot open {self._file}: {error}; free disk space, or move the file elsewhere"
                ) from error
            summary = read_summary(state_directory)
            summary.losses = [loss for loss in summary.losses if loss.last_result_seq > stored_seq]
            self.last_result_seq: int = max(
                stored_seq, read_result_seq(state_directory), *(loss.last_result_seq for loss in summary.losses)
            )
            self._reserve.save_result_seq(self.last_result_seq)
            if summary:
                self.retry_buffer.add_transaction(summary)
                with suppress(*STORAGE_ERRORS):  # the next commit retries, and reports the error
                    self.commit(Transaction())
            self.close = stack.pop_all().close

    def _read_stored_result_seq(self) -> int:
        stored_seq = 0
        for file in *list_damaged_files(self._directory), self._file:
            with closing(JournalFile(file)) as journal_file:
                stored_seq = max(stored_seq, journal_file.get_last_result_seq())
        return stored_seq

    def _open_database(self) -> sqlite3.Connection:
        if self._database is None:
            with ExitStack() as stack:
                database = stack.enter_context(closing(sqlite3.connect(self._file, check_same_thread=False)))
                database.text_factory = decode_text
                check_format(database, self._file)
                database.execute("PRAGMA synchronous = FULL")  # a published verdict survives a power failure
                database.execute(f"PRAGMA journal_size_limit = {64 * 2**20}")
                if not database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (NEWEST_TABLE,)).fetchone():
                    database.execute("PRAGMA journal_mode = WAL")
                    database.executescript(SCHEMA)
                _store_transactions(database, self._inherited)
                stack.pop_all()
            self._database, self._monitor, self._inherited = database, IntegrityMonitor(self._file), Transaction()
        return self._database

    def _close_database(self) -> None:
        for resource in self._monitor, self._database:
            if resource:
                resource.close()
        self._monitor = self._database = None

    def _run_operation[T](self, operation: Callable[[sqlite3.Connection], T]) -> T:
        """Return the result of `operation`, in a new file if the current one is damaged."""
        with self._lock:
            damage = self._monitor.damage if self._monitor else None
            if not damage:
                try:
                    return operation(self._open_database())
                except sqlite3.Error as error:
                    if not is_damage_error(error):
                        raise
                    damage = str(error)
            self._rename_damaged_file(damage)
            return operation(self._open_database())

    def _rename_damaged_file(self, damage: str) -> None:
        if self._database:
            self._database.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)  # the log may hold intact pages
        self._close_database()
        with closing(JournalFile(self._file)) as journal_file:
            self._inherited = Transaction(runs=journal_file.read_runs(), spans=journal_file.read_spans())
        damaged_file = self._directory / DAMAGED_FILE_NAME.format(f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}")
        # The log is linked first and unlinked last, so that a crash cannot separate it from its database.
        with suppress(FileNotFoundError):
            Path(f"{damaged_file}-wal").hardlink_to(f"{self._file}-wal")
        self._file.rename(damaged_file)
        for suffix in "-wal", "-shm":
            Path(f"{self._file}{suffix}").unlink(missing_ok=True)
        log.error(
            "%s is damaged (%s); it is kept as %s, which exports still read, and results go to a new file",
            self._file,
            damage,
            damaged_file.name,
        )

    def commit(self, transaction: Transaction) -> None:
        """Store the contents of `retry_buffer`, and then `transaction`.

        On one of STORAGE_ERRORS, `transaction` is added to `retry_buffer`, and readers report its frames as missed.
        """
        buffered_count = self.retry_buffer.result_count
        try:
            if not self.retry_buffer.is_empty:
                self.retry_buffer.retry_transactions(self._store)
                self._reserve.save_summary(Transaction())
            self._store(transaction)
        except STORAGE_ERRORS:
            transaction.thumbnails = {}  # they would displace results from the buffer
            if transaction:
                self.retry_buffer.add_transaction(transaction)
            if transaction or self.retry_buffer.result_count != buffered_count:
                self._reserve.save_summary(self.retry_buffer.get_summary())
            raise
        finally:
            if transaction.rows:
                self.last_result_seq = transaction.rows[-1].result_seq
                self._reserve.save_result_seq(self.last_result_seq)

    def _store(self, *transactions: Transaction) -> None:
        self._run_operation(lambda database: _store_transactions(database, *transactions))

    def _query_rows(self, query: str, *parameters: str) -> list[tuple]:
        return self._run_operation(lambda database: database.execute(query, parameters).fetchall())

    def get_run_state(self, run_key: str) -> RunState | None:
        if state := self.retry_buffer.get_run_state(run_key):
            return state
        rows = self._query_rows(f"SELECT {RUN_COLUMNS} FROM runs WHERE run = ?", run_key)
        return msgspec.convert(rows[0], RunState, strict=False) if rows else None

    def list_spans(self, run_key: str) -> list[ContextSpan]:
        stored_spans = map(ContextSpan._make, self._query_rows("SELECT * FROM contexts WHERE run = ?", run_key))
        return [*stored_spans, *(span for span in self.retry_buffer.get_summary().spans if span.run_key == run_key)]

    def list_interrupted_runs(self) -> list[str]:
        """Return the keys of runs with frames that were received but have no verdict."""
        rows = self._query_rows("SELECT run FROM runs WHERE received > settled AND NOT shared")
        return list(dict.fromkeys([*(run_key for (run_key,) in rows), *self.retry_buffer.get_summary().runs]))

    def get_used_bytes(self) -> int:
        return self._run_operation(retention.get_used_bytes)

    def prune_oldest(self, max_bytes: int, cutoff_time: float) -> bool:
        """Delete one batch of old rows, and return True if more may need deleting."""
        planned_database, plan = self._run_operation(lambda database: database), None
        # Planning takes most of the time, so it has its own connection, and holds up no commit. After an error it is
        # repeated on the writer's connection, which handles damage.
        with suppress(sqlite3.Error), closing(open_read_only(self._file)) as reader:
            plan = retention.plan_pruning(reader, max_bytes, cutoff_time)

        def delete_rows(database: sqlite3.Connection) -> bool:
            current_plan = plan if database is planned_database else None
            return retention.delete_expired_rows(
                database, current_plan or retention.plan_pruning(database, max_bytes, cutoff_time)
            )

        has_more = self._run_operation(delete_rows)
        if has_more:
            with self._lock:  # so that no result is committed between the query and the use of `last_result_seq`
                [(first_result_seq,)] = self._query_rows("SELECT min(result_seq) FROM results")
                self.pruned_result_seq = first_result_seq - 1 if first_result_seq else self.last_result_seq
        return has_more


def _store_transactions(database: sqlite3.Connection, *transactions: Transaction) -> None:
    with database:
        for transaction in filter(None, transactions):
            # Unlike `executemany`, one statement releases the GIL only once for all its rows.
            for rows in batched(transaction.rows, ROWS_PER_INSERT, strict=False):
                values = ", ".join(["(?, ?, ?, ?, ?, ?, CAST(? AS TEXT), ?)"] * len(rows))
                database.execute(f"INSERT INTO results VALUES {values}", tuple(chain.from_iterable(rows)))
            database.executemany(
                "UPDATE results SET pictures = ?2 WHERE result_seq = ?1", transaction.thumbnails.items()
            )
            database.executemany(
                f"INSERT INTO runs (run, time, {RUN_COLUMNS}) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)"
                f" ON CONFLICT DO UPDATE SET (time, {RUN_COLUMNS}) = (?2, ?3, ?4, ?5, ?6, ?7)",
                [(key, run.time, *msgspec.structs.astuple(run.state)) for key, run in transaction.runs.items()],
            )
            database.executemany(
                "INSERT INTO contexts VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET stop = max(stop, ?4)",
                transaction.spans,
            )
            database.executemany(INSERT_LOSS, map(msgspec.structs.astuple, transaction.losses))
            database.executemany("INSERT OR IGNORE INTO wafer_ends VALUES (?, ?, ?)", transaction.wafer_ends)
