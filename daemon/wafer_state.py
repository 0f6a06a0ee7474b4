"""STATE/wafers.sqlite: which results and lost frames belong to each recent wafer, and which wafers await a KLARF."""

import logging
import sqlite3
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from simref.core.wafer_context import WaferKey
from simref.journal.schema import is_damage_error

log = logging.getLogger(__name__)

FILE_NAME = "wafers.sqlite"
CONTINUATION_S = 86_400  # the longest time after which a wafer's later results can continue its inspection

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA foreign_keys = ON;
CREATE TABLE IF NOT EXISTS progress (id INTEGER PRIMARY KEY, value BLOB NOT NULL);  -- one row
CREATE TABLE IF NOT EXISTS wafers (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    lot TEXT NOT NULL,
    wafer TEXT NOT NULL,
    step TEXT NOT NULL,
    time REAL NOT NULL,                     -- of its last result
    is_pending INTEGER NOT NULL DEFAULT 0,  -- whether it may have changed since its last KLARF
    is_ended INTEGER NOT NULL DEFAULT 0,    -- by an end-of-wafer message
    lost_count INTEGER NOT NULL DEFAULT 0,  -- unreadable results of unknown frames, which may be its own
    digest TEXT                             -- of the results in its last KLARF
);
CREATE INDEX IF NOT EXISTS wafers_by_name ON wafers (wafer, lot, step);
CREATE INDEX IF NOT EXISTS pending_wafers ON wafers (id) WHERE is_pending;
CREATE TABLE IF NOT EXISTS segments (       -- the frames in [start, stop) of a run belong to the wafer
    wafer_id INTEGER NOT NULL REFERENCES wafers ON DELETE CASCADE,
    run TEXT NOT NULL,
    start INTEGER NOT NULL,
    stop INTEGER NOT NULL,
    first_result_seq INTEGER NOT NULL,
    last_result_seq INTEGER NOT NULL,
    result_count INTEGER NOT NULL,          -- without `missed`
    is_closed INTEGER NOT NULL DEFAULT 0    -- whether this run then ended the wafer
);
CREATE INDEX IF NOT EXISTS segments_by_wafer ON segments (wafer_id, run, stop);
CREATE INDEX IF NOT EXISTS segments_by_run ON segments (run);
CREATE TABLE IF NOT EXISTS gaps (           -- the frames in [start, stop) of a run have no usable result
    run TEXT NOT NULL,
    start INTEGER NOT NULL,
    stop INTEGER NOT NULL,
    wafer_id INTEGER REFERENCES wafers ON DELETE CASCADE,  -- NULL if unknown
    time REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS gaps_by_run ON gaps (run, stop);
CREATE INDEX IF NOT EXISTS gaps_by_wafer ON gaps (wafer_id) WHERE wafer_id IS NOT NULL;
CREATE TABLE IF NOT EXISTS publications (   -- a KLARF, after which another inspection of the wafer may have begun
    wafer_id INTEGER NOT NULL REFERENCES wafers ON DELETE CASCADE,
    result_seq INTEGER NOT NULL,            -- it has no later result
    time REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS publications_by_wafer ON publications (wafer_id);
"""
# A gap of an unknown wafer counts against each wafer whose frames in that run surround it or adjoin it.
_SELECT_EXTENTS = "SELECT wafer_id, run, min(start) AS first_seq, max(stop - is_closed) AS last_seq FROM segments"


class Progress(msgspec.Struct, frozen=True):
    result_seq: int  # of the last result that the tables reflect
    first_published_seq: int  # earlier results preceded the use of `klarf_directory`, so they cause no KLARF
    klarf_count: int = 0
    renames: tuple[tuple[str, str], ...] = ()  # complete files that may not have their final names yet


@dataclass(slots=True)
class Segment:
    """Consecutive frames of one run and wafer."""

    run_key: str
    wafer: WaferKey  # its names are empty if the frames name none
    start: int
    stop: int
    first_result_seq: int
    last_result_seq: int
    time: float
    is_gap: bool  # whether the frames have no usable result


class Publication(NamedTuple):
    result_seq: int
    time: float


class PendingWafer(NamedTuple):
    wafer_id: int
    key: WaferKey
    is_ended: bool
    lost_count: int
    digest: str | None


class WaferState:
    """Make changes inside `with state.database`, which commits them together. Call it from one thread at a time."""

    def __init__(self, state_directory: Path, continuation_s: float) -> None:
        self._continuation_s = continuation_s
        self._opened_at = time.monotonic()
        self._change_times: dict[int, float] = {}
        file = state_directory / FILE_NAME
        try:
            self.database = _open_database(file)
        except sqlite3.Error as error:
            if not is_damage_error(error):
                raise
            log.error("%s is damaged (%s) and is replaced; export any wafer that lacks a KLARF", file, error)
            for suffix in "-wal", "-shm", "":
                Path(f"{file}{suffix}").unlink(missing_ok=True)
            self.database = _open_database(file)

    def read_progress(self) -> Progress | None:
        row = self.database.execute("SELECT value FROM progress").fetchone()
        return row and msgspec.json.decode(row[0], type=Progress)

    def write_progress(self, progress: Progress) -> None:
        self.database.execute("INSERT OR REPLACE INTO progress VALUES (0, ?)", (msgspec.json.encode(progress),))

    def add_segment(self, segment: Segment) -> None:
        """Record the frames' new results, which supersede any gap at their seqs."""
        execute, run_key, wafer_id = self.database.execute, segment.run_key, None
        if segment.wafer.wafer:
            wafer_id = self._find_or_add_wafer(segment.wafer, segment.time)
            # Frames that follow a KLARF reopen the wafer, unless they are the ones that it lacked.
            reopens = not self._find_overlapping_gaps(segment)
            execute(
                "UPDATE wafers SET time = ?, is_ended = is_ended AND (is_pending OR NOT ?) WHERE id = ?",
                (segment.time, reopens, wafer_id),
            )
            self._mark_pending(wafer_id)
            result_count = 0 if segment.is_gap else segment.stop - segment.start
            values = wafer_id, run_key, segment.start, segment.stop, segment.first_result_seq, segment.last_result_seq
            if not execute(
                "UPDATE segments SET stop = ?4, last_result_seq = ?6, result_count = result_count + ?7, is_closed = 0"
                " WHERE rowid = (SELECT max(rowid) FROM segments WHERE wafer_id = ?1 AND run = ?2 AND stop = ?3)"
                " AND NOT EXISTS (SELECT 1 FROM publications WHERE wafer_id = ?1 AND result_seq >= last_result_seq)",
                (*values, result_count),
            ).rowcount:
                execute("INSERT INTO segments VALUES (?, ?, ?, ?, ?, ?, ?, 0)", (*values, result_count))
        for rowid, start, stop, owner_id, gap_time in self._find_overlapping_gaps(segment):
            execute("DELETE FROM gaps WHERE rowid = ?", (rowid,))
            for part in (start, segment.start), (segment.stop, stop):
                self._add_gap(run_key, *part, owner_id, gap_time)
            self._mark_affected_wafers(run_key, start, stop, owner_id)
        if segment.is_gap:
            start = self._add_gap(run_key, segment.start, segment.stop, wafer_id, segment.time)
            self._mark_affected_wafers(run_key, start, segment.stop, wafer_id)

    def _find_or_add_wafer(self, key: WaferKey, result_time: float) -> int:
        [wafer_id] = self.database.execute(
            "SELECT max(id) FROM wafers WHERE lot = ? AND wafer = ? AND step = ?"
            " AND time > ? - iif(is_pending AND NOT is_ended, ?, ?)",  # one that has not ended always continues
            (*key, result_time, CONTINUATION_S, self._continuation_s),
        ).fetchone()
        query = "INSERT INTO wafers (lot, wafer, step, time) VALUES (?, ?, ?, ?) RETURNING id"
        return wafer_id or self.database.execute(query, (*key, result_time)).fetchone()[0]

    def _find_overlapping_gaps(self, segment: Segment) -> list[tuple[int, int, int, int | None, float]]:
        query = "SELECT rowid, start, stop, wafer_id, time FROM gaps WHERE run = ? AND stop > ? AND start < ?"
        return self.database.execute(query, (segment.run_key, segment.start, segment.stop)).fetchall()

    def _add_gap(self, run_key: str, start: int, stop: int, wafer_id: int | None, gap_time: float) -> int:
        """Add the gap unless it is empty, merged with the one that it continues. Return the merged gap's start."""
        if start < stop:
            query = "DELETE FROM gaps WHERE run = ? AND stop = ? AND wafer_id IS ? RETURNING start"
            [start] = self.database.execute(query, (run_key, start, wafer_id)).fetchone() or [start]
            self.database.execute("INSERT INTO gaps VALUES (?, ?, ?, ?, ?)", (run_key, start, stop, wafer_id, gap_time))
        return start

    def _mark_affected_wafers(self, run_key: str, start: int, stop: int, owner_id: int | None) -> None:
        query = f"{_SELECT_EXTENTS} WHERE run = ? GROUP BY wafer_id HAVING first_seq <= ? AND last_seq >= ?"
        for row in [(owner_id,)] if owner_id else self.database.execute(query, (run_key, stop, start)).fetchall():
            self._mark_pending(row[0])

    def _mark_pending(self, wafer_id: int) -> None:
        self.database.execute("UPDATE wafers SET is_pending = 1 WHERE id = ?", (wafer_id,))
        self._change_times[wafer_id] = time.monotonic()

    def end_wafer(self, run_key: str, key: WaferKey) -> bool:
        """Return False if no such wafer is known. An empty lot or step matches any among the run's own wafers."""
        execute = self.database.execute
        wafer_id, is_ended = execute(
            "SELECT max(id), is_ended FROM wafers WHERE wafer = ?2 AND ((lot = ?1 AND step = ?3) OR (?1 IN ('', lot)"
            " AND ?3 IN ('', step) AND EXISTS (SELECT 1 FROM segments WHERE wafer_id = id AND run = ?4)))",
            (*key, run_key),
        ).fetchone()
        if wafer_id is None:
            return False
        # The lost frames just before the message are this wafer's, and those after it are not.
        execute(
            "UPDATE gaps SET wafer_id = ?1 WHERE run = ?2 AND wafer_id IS NULL"
            " AND start = (SELECT max(stop) FROM segments WHERE wafer_id = ?1 AND run = ?2)",
            (wafer_id, run_key),
        )
        execute("UPDATE segments SET is_closed = 1 WHERE wafer_id = ? AND run = ?", (wafer_id, run_key))
        if not is_ended:
            execute("UPDATE wafers SET is_ended = 1 WHERE id = ?", (wafer_id,))
            self._mark_pending(wafer_id)
        return True

    def add_unknown_losses(self, result_count: int) -> None:
        self.database.execute("UPDATE wafers SET lost_count = lost_count + ? WHERE is_pending", (result_count,))

    def list_pending_wafers(self) -> list[PendingWafer]:
        query = "SELECT id, lot, wafer, step, is_ended, lost_count, digest FROM wafers WHERE is_pending ORDER BY id"
        return [PendingWafer(row[0], WaferKey(*row[1:4]), *row[4:]) for row in self.database.execute(query)]

    def get_change_time(self, wafer_id: int) -> float:
        """Return a `time.monotonic()`. It is not before this process started, so that downtime is not idle time."""
        return self._change_times.get(wafer_id, self._opened_at)

    def list_result_ranges(self, wafer_id: int) -> list[tuple[int, int, int]]:
        """Return each segment's first and last result_seq, and its number of results."""
        query = "SELECT first_result_seq, last_result_seq, result_count FROM segments WHERE wafer_id = ? ORDER BY 1"
        return self.database.execute(query, (wafer_id,)).fetchall()

    def list_gaps(self, wafer_id: int) -> list[tuple[str, int, int]]:
        """Return the run, start and stop of each gap that may have frames of the wafer."""
        return self.database.execute(
            "SELECT run, start, stop FROM gaps WHERE wafer_id = ?1 UNION ALL SELECT gaps.run, start, stop"
            f" FROM ({_SELECT_EXTENTS} WHERE wafer_id = ?1 GROUP BY run) AS extents JOIN gaps USING (run)"
            " WHERE gaps.wafer_id IS NULL AND stop >= first_seq AND start <= last_seq",
            (wafer_id,),
        ).fetchall()

    def mark_published(self, wafer_id: int, digest: str | None) -> None:
        self.database.execute("UPDATE wafers SET is_pending = 0, digest = ? WHERE id = ?", (digest, wafer_id))
        self._change_times.pop(wafer_id, None)

    def add_publication(self, wafer_id: int, publication: Publication) -> None:
        self.database.execute("INSERT INTO publications VALUES (?, ?, ?)", (wafer_id, *publication))

    def list_publications(self, wafer_id: int) -> list[Publication]:
        """Return the latest first."""
        query = "SELECT result_seq, time FROM publications WHERE wafer_id = ? ORDER BY rowid DESC"
        return [Publication(*row) for row in self.database.execute(query, (wafer_id,))]

    def forget_inspection(self, wafer_id: int, publication: Publication) -> None:
        """Remove the results and gaps up to `publication` from the wafer."""
        for table, column, value in (
            ("segments", "last_result_seq", publication.result_seq),
            ("publications", "result_seq", publication.result_seq),
            ("gaps", "time", publication.time),
        ):
            self.database.execute(f"DELETE FROM {table} WHERE wafer_id = ? AND {column} <= ?", (wafer_id, value))

    def delete_wafers(self) -> None:
        for table in "wafers", "gaps":
            self.database.execute(f"DELETE FROM {table}")

    def delete_expired_rows(self, now: float) -> None:
        """Delete the wafers that can no longer continue, and the gaps that no remaining wafer can have."""
        cutoff_time = now - CONTINUATION_S
        self.database.execute("DELETE FROM wafers WHERE time < ? AND NOT is_pending", (cutoff_time,))
        self.database.execute(
            "DELETE FROM gaps WHERE wafer_id IS NULL AND time < ? AND NOT EXISTS (SELECT 1 FROM segments"
            " WHERE segments.run = gaps.run AND segments.start <= gaps.stop)",
            (cutoff_time,),
        )


def _open_database(file: Path) -> sqlite3.Connection:
    with ExitStack() as stack:
        database = stack.enter_context(closing(sqlite3.connect(file, check_same_thread=False)))
        database.executescript(_SCHEMA)
        [message] = database.execute("PRAGMA quick_check(1)").fetchone()
        if message != "ok":
            error = sqlite3.DatabaseError(message)
            error.sqlite_errorcode = sqlite3.SQLITE_CORRUPT
            raise error
        stack.pop_all()
    return database
