"""The SQLite file in which `simref send --state` records what it has sent, and what has a verdict."""

import os
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from simref.core.errors import SimrefError

FORMAT_VERSION = 1
APPLICATION_ID = 0x53524653  # "SRFS"
FILE_NAME = "send.sqlite"
MAX_MISSING_FILES = 100_000  # remembered, in case they return

# Paths are BLOBs, as they need not be UTF-8. A frame stays pending until it has a verdict.
_SCHEMA = f"""
BEGIN;
CREATE TABLE files (path BLOB PRIMARY KEY, version TEXT NOT NULL, missing_order INTEGER) WITHOUT ROWID;
CREATE TABLE frames (
    path BLOB, page INTEGER, digest TEXT NOT NULL, is_pending INTEGER NOT NULL, is_ended INTEGER NOT NULL,
    record TEXT NOT NULL, PRIMARY KEY (path, page)
) WITHOUT ROWID;
CREATE INDEX frames_by_digest ON frames (digest);
CREATE INDEX pending_frames ON frames (is_pending) WHERE is_pending;
CREATE TABLE open_runs (source TEXT, run TEXT, frame_count INTEGER NOT NULL, PRIMARY KEY (source, run));
CREATE TABLE uninitialised (unused);  -- dropped once the first scan has been handled
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class FileVersion(NamedTuple):
    """File times are only compared with each other, because the share's clock is not this host's."""

    size: int
    mtime_ns: int
    ctime_ns: int
    sidecars: tuple[tuple[int, int], ...] = ()  # the size and mtime of each


UNKNOWN_VERSION = FileVersion(-1, 0, 0)  # differs from every file's


class FrameKey(NamedTuple):
    """Identifies a frame to the daemon. A frame that is sent again under its key supersedes its earlier result."""

    source: str
    run: str
    seq: int


class FrameRecord(msgspec.Struct, omit_defaults=True):
    """The frame that was last sent for one page of a file."""

    key: FrameKey
    digest: str  # of the pixels and the acquisition; empty if the page could not be read
    metadata: str  # the file's pixel size, bits and image area, which a sidecar can change
    size: int
    mtime_ns: int
    context: dict[str, Any] | None
    # "partial": the file may not have been whole. "lost": an error was sent, because the frame could not be sent again.
    condition: Literal["whole", "partial", "lost"] = "whole"
    is_context_final: bool = True  # False until the manifest has its row
    verdict: str | None = None


_decode_record = msgspec.json.Decoder(FrameRecord).decode
_decode_version = msgspec.json.Decoder(FileVersion).decode


@contextmanager
def open_send_state(directory: Path) -> Iterator[SendState]:
    """Open and lock the state in `directory`. A failure of the database, then or later, raises SimrefError."""
    directory.mkdir(parents=True, exist_ok=True)
    path, connection = directory / FILE_NAME, None
    try:
        connection = sqlite3.connect(path, timeout=1)
        yield SendState(connection, path)
    except (sqlite3.Error, msgspec.DecodeError) as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise SimrefError(f"another simref send uses {path}; stop it, or give this one its own --state") from error
        raise SimrefError(
            f"{path} cannot be used: {error}; check its disk, or remove it to send every file again"
        ) from error
    finally:
        if connection:
            connection.close()


class SendState:
    """Each method commits before it returns."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._connection = connection
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # a lock that the OS releases, on any platform
        application_id, version = (
            connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
        )
        is_empty = not connection.execute("SELECT 1 FROM sqlite_schema").fetchone()
        if not is_empty and application_id != APPLICATION_ID:
            raise SimrefError(f"{path} is not a state file of simref send; choose another --state")
        if not is_empty and version != FORMAT_VERSION:
            raise SimrefError(f"{path} has format {version}, but this simref reads {FORMAT_VERSION}; upgrade simref")
        # A power loss may undo the last commits, which only sends their files again.
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; BEGIN EXCLUSIVE; COMMIT;")
        if is_empty:
            connection.executescript(_SCHEMA)
        self.is_new = bool(connection.execute("SELECT 1 FROM sqlite_schema WHERE name = 'uninitialised'").fetchone())
        self.versions = {
            os.fsdecode(file): _decode_version(text)
            for file, text in connection.execute("SELECT path, version FROM files")
        }
        rows = connection.execute("SELECT path, missing_order FROM files WHERE missing_order ORDER BY missing_order")
        self._missing_orders: dict[str, int] = {os.fsdecode(file): order for file, order in rows}

    def mark_initialised(self) -> None:
        """Until this is called, `is_new` is True for every process that opens the state."""
        self._connection.execute("DROP TABLE IF EXISTS uninitialised")

    def store_versions(self, versions: dict[str, FileVersion]) -> None:
        """Record that every page of these versions has been handled."""
        with self._connection:
            self._connection.executemany(
                "INSERT OR REPLACE INTO files VALUES (?, ?, NULL)",
                ((os.fsencode(path), _encode_json(version)) for path, version in versions.items()),
            )
        self.versions |= versions
        for path in versions:
            self._missing_orders.pop(path, None)

    def store_missing_paths(self, missing_paths: Collection[str]) -> None:
        """Record which known files are now missing. Forget the longest missing, beyond MAX_MISSING_FILES."""
        returned_paths = [path for path in self._missing_orders if path not in missing_paths]
        self.store_versions({path: self.versions[path] for path in returned_paths})
        next_order = next(reversed(self._missing_orders.values()), 0) + 1
        new_orders = {path: next_order for path in missing_paths if path not in self._missing_orders}
        self._missing_orders |= new_orders
        forgotten_paths = set(list(self._missing_orders)[:-MAX_MISSING_FILES]).difference(self.list_pending_paths())
        with self._connection:
            self._connection.executemany(
                "UPDATE files SET missing_order = ? WHERE path = ?",
                ((order, os.fsencode(path)) for path, order in new_orders.items()),
            )
            for statement in "DELETE FROM files WHERE path = ?", "DELETE FROM frames WHERE path = ?":
                self._connection.executemany(statement, ((os.fsencode(path),) for path in forgotten_paths))
        for path in forgotten_paths:
            del self.versions[path], self._missing_orders[path]

    def read_frames(self, path: str) -> dict[int, FrameRecord]:
        rows = self._connection.execute("SELECT page, record FROM frames WHERE path = ?", (os.fsencode(path),))
        return {page: _decode_record(record) for page, record in rows}

    def find_frames(self, digest: str, page: int) -> Iterator[tuple[str, FrameRecord]]:
        query = "SELECT path, record FROM frames INDEXED BY frames_by_digest WHERE digest = ? AND page = ? LIMIT 16"
        return self._query_frames(query, digest, page)

    def list_frames(self) -> Iterator[tuple[str, int, FrameRecord]]:
        for path, page, record in self._connection.execute("SELECT path, page, record FROM frames").fetchall():
            yield os.fsdecode(path), page, _decode_record(record)

    def list_pending_frames(self) -> list[tuple[str, FrameRecord]]:
        """Return the frames without a verdict, with each run's in the order of `seq`."""
        frames = self._query_frames("SELECT path, record FROM frames WHERE is_pending")
        return sorted(frames, key=lambda frame: frame[1].key)

    def list_pending_paths(self) -> list[str]:
        return list(dict.fromkeys(path for path, _ in self.list_pending_frames()))

    def list_unended_frames(self, directory_prefix: str) -> list[tuple[str, FrameRecord]]:
        """Return the frames under `directory_prefix` that were sent since their wafer was last ended."""
        prefix = os.fsencode(directory_prefix)
        query = "SELECT path, record FROM frames WHERE path >= ? AND path < ? AND NOT is_ended"
        return list(self._query_frames(query, prefix, prefix + b"\xff\xff"))

    def _query_frames(self, query: str, *parameters: Any) -> Iterator[tuple[str, FrameRecord]]:
        for path, record in self._connection.execute(query, parameters).fetchall():
            yield os.fsdecode(path), _decode_record(record)

    def store_frame(self, path: str, page: int, record: FrameRecord, previous_path: str | None = None) -> None:
        """Record a frame before it is sent, and again with its verdict. `previous_path` is its name before a rename."""
        with self._connection as connection:
            if previous_path:
                connection.execute("DELETE FROM frames WHERE path = ? AND page = ?", (os.fsencode(previous_path), page))
                connection.execute("DELETE FROM files WHERE path = ?", (os.fsencode(previous_path),))
            connection.execute(
                "INSERT OR REPLACE INTO frames VALUES (?, ?, ?, ?, 0, ?)",
                (os.fsencode(path), page, record.digest, record.verdict is None, _encode_json(record)),
            )
            connection.execute(
                "INSERT OR IGNORE INTO files VALUES (?, ?, NULL)", (os.fsencode(path), _encode_json(UNKNOWN_VERSION))
            )
            connection.execute(
                "UPDATE open_runs SET frame_count = max(frame_count, ?) WHERE source = ? AND run = ?",
                (record.key.seq + 1, record.key.source, record.key.run),
            )
        self.versions.setdefault(path, UNKNOWN_VERSION)
        if previous_path:
            self.versions.pop(previous_path, None)
            self._missing_orders.pop(previous_path, None)

    def mark_ended(self, paths: Collection[str]) -> None:
        with self._connection:
            self._connection.executemany(
                "UPDATE frames SET is_ended = 1 WHERE path = ?", ((os.fsencode(path),) for path in paths)
            )

    def open_run(self, source: str, run: str) -> None:
        with self._connection:
            self._connection.execute("INSERT INTO open_runs VALUES (?, ?, 0)", (source, run))

    def close_run(self, source: str, run: str) -> None:
        with self._connection:
            self._connection.execute("DELETE FROM open_runs WHERE source = ? AND run = ?", (source, run))

    def list_open_runs(self) -> list[tuple[str, str, int]]:
        """Return the source, run and frame count of each run whose end has not been sent."""
        return self._connection.execute("SELECT source, run, frame_count FROM open_runs").fetchall()


def _encode_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
