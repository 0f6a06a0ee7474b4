"""Stores the results of an `inspect` run on disk, so that an interrupted run can resume."""

import hashlib
import sqlite3
from collections.abc import Iterable
from pathlib import Path

import msgspec

from simref.core.errors import SimrefError
from simref.core.result import Result
from simref.io.sidecars import list_sidecars
from simref.offline.tasks import FileTask, Outcome
from simref.reporting.thumbnails import Thumbnails


class Checkpoint:
    """Outcomes by key. A key hashes every input of its outcome, so a stale outcome never matches."""

    def __init__(self, path: Path, settings: object) -> None:
        """`settings` holds the inputs common to all of the run's results; its `repr` is hashed into every key."""
        self._path = path
        self._settings = repr(settings)
        self._database = sqlite3.connect(path, timeout=0)
        try:
            # The exclusive lock excludes a concurrent run, and lets the write-ahead log work on network file systems.
            self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
            if self._database.execute("SELECT 1 FROM sqlite_master WHERE tbl_name != 'outcomes'").fetchone():
                self._database.close()
                raise SimrefError(f"{path} is not simref's checkpoint; move the file, or choose another --out")
            self._database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS outcomes (key BLOB PRIMARY KEY, verdict, header, pictures)"
            )
        except sqlite3.Error as error:
            self._database.close()
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise SimrefError(f"another run is writing to {path.parent}; wait, or choose another --out") from error
            raise SimrefError(
                f"checkpoint {path} is unusable ({error}); move or delete it to restart the run"
            ) from error

    def compute_key(self, task: FileTask) -> bytes:
        inputs = (
            self._settings,
            task,
            _get_file_version(task.path),
            [_get_file_version(sidecar) for sidecar in list_sidecars(task.path)],
            task.reference and _get_file_version(task.reference),
        )
        return hashlib.blake2b(repr(inputs).encode(), digest_size=16).digest()

    def has_outcome(self, key: bytes) -> bool:
        """An `error` outcome does not count, because its cause may be transient."""
        query = "SELECT 1 FROM outcomes WHERE key = ? AND verdict != 'error'"
        return self._database.execute(query, (key,)).fetchone() is not None

    def store_outcomes(self, outcomes: Iterable[tuple[bytes, Outcome]]) -> None:
        rows = [
            (key, result.verdict, msgspec.json.encode(result.to_record()), msgspec.msgpack.encode(thumbnails))
            for key, (result, thumbnails) in outcomes
        ]
        try:
            with self._database:
                self._database.executemany("INSERT OR REPLACE INTO outcomes VALUES (?, ?, ?, ?)", rows)
        except sqlite3.OperationalError as error:
            raise SimrefError(
                f"cannot write {self._path} ({error}); free disk space, and run again to resume"
            ) from error

    def load_outcome(self, key: bytes) -> Outcome:
        query = "SELECT header, pictures FROM outcomes WHERE key = ?"
        header, thumbnails = self._database.execute(query, (key,)).fetchone()
        return Result.from_header(msgspec.json.decode(header)), msgspec.msgpack.decode(
            thumbnails, type=Thumbnails | None
        )

    def close(self) -> None:
        self._database.close()

    def delete_file(self) -> None:
        self.close()
        self._path.unlink()


def _get_file_version(file: Path) -> tuple[int, ...]:
    try:
        file_stat = file.stat()
    except OSError:
        return ()  # reading the file also fails, and reports the cause
    # A copy that preserves the modification time still updates the change time.
    return file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns
