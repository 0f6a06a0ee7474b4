"""Imports what is new in each source, and tracks the sources' health."""

import logging
import os
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from simref.core.errors import RecipeError, SimrefError
from simref.journal.pixel_files import list_stored_result_seqs
from simref.journal.status import DaemonStatus, read_status
from simref.recipe.manifest import Recipe
from simref.review.ingest.importer import import_entries
from simref.review.ingest.sources import Batch, Position, Source
from simref.review.store.database import JSON_LIST, ReviewDatabase, encode_list
from simref.review.store.disk_space import measure_headroom, require_database_space
from simref.review.store.recipes import store_recipe

log = logging.getLogger(__name__)

PIXEL_SCAN_INTERVAL_S = 1.0
PIXEL_DELAY_S = 15.0  # the daemon writes a frame's pixels within this time of its result
PIXEL_SCAN_OVERLAP = 2000  # in results; pixel files are not written strictly in order


@dataclass
class SourceState:
    source: Source
    source_id: int
    position: Position
    error: str | None = None
    is_importing: bool = True  # a backlog is being imported
    status: DaemonStatus | None = None
    pixel_cursor: int = 0
    next_pixel_scan: float = 0.0
    last_result_time: float = field(default_factory=time.monotonic)


class Follower:
    """`poll_sources` is for one thread. Any thread may read `states`."""

    def __init__(self, database: ReviewDatabase, sources: Sequence[Source], max_bytes: int) -> None:
        self._database, self._max_bytes = database, max_bytes
        self._seen_recipes: set[str] = set()
        with database.begin_write() as connection:
            self.states = [_restore_state(connection, source) for source in sources]

    def poll_sources(self) -> bool:
        """Import one batch from each source, and return whether any has more."""
        for state in self.states:
            try:
                self._poll_source(state)
                state.error = None
            except (SimrefError, OSError, sqlite3.Error) as error:
                if state.error != str(error):
                    log.warning("cannot follow %s: %s", state.source.path, error)
                state.error, state.is_importing = str(error), False
        return any(state.is_importing for state in self.states)

    def _poll_source(self, state: SourceState) -> None:
        if state.source.kind == "journal":
            state.status = read_status(state.source.path)
            self._register_recipes(state.status)
        if (batch := state.source.read_batch(state.position)) is None:
            self._restart_source(state)
            return
        if batch.position != state.position:
            self._store_batch(state, batch)
        state.is_importing = batch.has_more
        if state.source.kind == "journal" and not batch.has_more:
            self._scan_pixel_files(state)

    def _store_batch(self, state: SourceState, batch: Batch) -> None:
        if measure_headroom(self._database, self._max_bytes) <= 0:
            raise SimrefError("the import is paused: the database has reached --database-mb, or its disk is full")
        require_database_space(self._database, sum(entry.estimate_bytes() for entry in batch.entries))
        # The cursor moves in the same transaction, so that a crash neither loses nor repeats a result.
        with self._database.begin_write() as connection:
            import_entries(connection, state.source_id, batch.entries, {other.source_id for other in self.states})
            query = "UPDATE sources SET cursor = ?, fingerprint = ? WHERE id = ?"
            connection.execute(query, (*batch.position, state.source_id))
        state.position, state.last_result_time = batch.position, time.monotonic()

    def _restart_source(self, state: SourceState) -> None:
        """A new journal adds to the history. New output replaces the old, apart from the results that it repeats."""
        log.info("%s was replaced, and is imported again", state.source.path)
        with self._database.begin_write() as connection:
            if state.source.kind == "output":
                frame_ids = "SELECT id FROM frames WHERE source_id = ?"
                connection.execute(
                    f"UPDATE defects SET is_current = 0 WHERE frame_id IN ({frame_ids})", (state.source_id,)
                )
                connection.execute("UPDATE frames SET is_current = 0 WHERE source_id = ?", (state.source_id,))
            source_id = _insert_source(connection, state.source)
        state.source_id, state.position, state.pixel_cursor, state.is_importing = source_id, Position(), 0, True

    def _register_recipes(self, status: DaemonStatus | None) -> None:
        for served in status.recipes if status else ():
            if served.sha256 not in self._seen_recipes:
                try:
                    recipe = Recipe.load(served.path)
                    with self._database.begin_write() as connection:
                        store_recipe(connection, recipe, served.name)
                except RecipeError as error:
                    log.warning("%s; pass --recipe to tune or update it", error)
                self._seen_recipes.add(served.sha256)

    def _scan_pixel_files(self, state: SourceState) -> None:
        now = time.monotonic()
        if now < state.next_pixel_scan or state.next_pixel_scan > state.last_result_time + PIXEL_DELAY_S:
            return
        state.next_pixel_scan = now + PIXEL_SCAN_INTERVAL_S
        after = max(state.pixel_cursor - PIXEL_SCAN_OVERLAP, 0)
        result_seqs = [seq for seq in list_stored_result_seqs(state.source.path, after) if seq <= state.position.cursor]
        with self._database.begin_write() as connection:
            connection.execute(
                "UPDATE frames SET has_pixels = 1"
                f" WHERE source_id = ? AND source_index IN {JSON_LIST} AND NOT has_pixels",
                (state.source_id, encode_list(result_seqs)),
            )
        state.pixel_cursor = max([state.pixel_cursor, *result_seqs])


def _insert_source(connection: sqlite3.Connection, source: Source) -> int:
    query = "INSERT INTO sources VALUES (NULL, ?, ?, ?, ?)"
    return connection.execute(query, (os.fsencode(source.path), source.kind, *Position())).lastrowid or 0


def _restore_state(connection: sqlite3.Connection, source: Source) -> SourceState:
    query = "SELECT id, cursor, fingerprint FROM sources WHERE path = ? AND kind = ? ORDER BY id DESC"
    if row := connection.execute(query, (os.fsencode(source.path), source.kind)).fetchone():
        return SourceState(source, row["id"], Position(row["cursor"], row["fingerprint"]))
    return SourceState(source, _insert_source(connection, source), Position())
