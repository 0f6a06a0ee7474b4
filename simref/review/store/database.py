"""Opens the review database, and hands out its transactions."""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import msgspec

from simref.core.errors import SimrefError
from simref.review.store.schema import APPLICATION_ID, FILE_NAME, FORMAT_VERSION, SCHEMA

# An SQL operand for `IN`, whose parameter is the result of `encode_list`. It has no limit on the number of values.
JSON_LIST = "(SELECT value FROM json_each(?))"


class NotFoundError(SimrefError):
    """No row has the requested id."""


def encode_list(values: Iterable[int | str]) -> str:
    return msgspec.json.encode(list(values)).decode()


def fetch_row(connection: sqlite3.Connection, description: str, query: str, row_id: int) -> sqlite3.Row:
    """Return the row that `query` selects by `row_id`, or raise NotFoundError."""
    if 0 <= row_id < 2**63 and (row := connection.execute(query, (row_id,)).fetchone()):
        return row
    raise NotFoundError(f"there is no {description} {row_id}; it may have expired")


def open_read_only(directory: Path) -> sqlite3.Connection:
    """Open a snapshot, without the lock that the application holds. Raises sqlite3.Error or SimrefError."""
    path = directory.absolute() / FILE_NAME
    # On a read-only mount, SQLite cannot create a write-ahead log. Without one, no process is writing.
    is_immutable = not (os.access(directory, os.W_OK) or Path(f"{path}-wal").exists())
    with ExitStack() as stack:
        uri = f"{path.as_uri()}?mode=ro&immutable={is_immutable:d}"
        connection = stack.enter_context(closing(sqlite3.connect(uri, timeout=30, autocommit=True, uri=True)))
        connection.row_factory = sqlite3.Row
        connection.execute("BEGIN")
        _check_format(connection, path)
        stack.pop_all()
    return connection


def _check_format(connection: sqlite3.Connection, path: Path) -> None:
    if connection.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise SimrefError(f"{path} is not a review database; choose another directory")
    if (version := connection.execute("PRAGMA user_version").fetchone()[0]) != FORMAT_VERSION:
        raise SimrefError(f"{path} has format {version}, but this simref reads {FORMAT_VERSION}; upgrade simref")


class ReviewDatabase:
    """Any thread may read or write. One process at a time may open a directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.absolute()
        self._write_lock = threading.Lock()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                fcntl.flock(stack.enter_context((directory / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._writer = stack.enter_context(closing(self._connect()))
                self._prepare_writer()
            except BlockingIOError:
                raise SimrefError(
                    f"--database {directory} is in use by another simref review; open its URL, or stop it"
                ) from None
            except sqlite3.Error as error:
                raise SimrefError(f"cannot open {directory / FILE_NAME}: {error}") from error
            self._stack = stack.pop_all()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.directory / FILE_NAME, timeout=30, autocommit=True, check_same_thread=False)
        connection.row_factory = sqlite3.Row
        return connection

    def _prepare_writer(self) -> None:
        writer = self._writer
        if not writer.execute("SELECT 1 FROM sqlite_schema").fetchone():
            writer.executescript(SCHEMA)
        _check_format(writer, self.directory / FILE_NAME)
        # FULL, so that a judgement that was acknowledged survives a power failure too.
        writer.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -65536")

    def close(self) -> None:
        with self._write_lock:
            self._stack.close()

    @contextmanager
    def begin_read(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection whose queries all see one snapshot. It never waits for a writer."""
        with closing(self._connect()) as connection:
            connection.executescript("PRAGMA query_only = ON; PRAGMA mmap_size = 2147418112; BEGIN")
            yield connection

    @contextmanager
    def begin_write(self) -> Iterator[sqlite3.Connection]:
        """Yield the writing connection, and commit unless the block raises an exception."""
        with self._write_lock:
            self._writer.execute("BEGIN IMMEDIATE")
            try:
                yield self._writer
                self._writer.execute("COMMIT")
            finally:
                if self._writer.in_transaction:
                    self._writer.execute("ROLLBACK")
