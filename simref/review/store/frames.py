"""Queries on frames."""

import os
import sqlite3
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from simref.core.result import Result
from simref.reporting.thumbnails import Thumbnails
from simref.review.store.database import fetch_row
from simref.review.store.filters import RowId, WaferFilter

PAGE_LENGTH = 100

SELECT_RECORDS = (
    "SELECT frames.*, header, thumbnails, path AS source_path, kind AS source_kind, lot, name, step, day FROM frames"
    " {index} CROSS JOIN records ON frame_id = frames.id CROSS JOIN sources ON sources.id = source_id"
    " CROSS JOIN wafers ON wafers.id = wafer_id"
)


class FrameRecord(NamedTuple):
    row: sqlite3.Row  # of `frames`, with the names of its wafer
    result: Result
    fields: dict[str, Any]  # the stored header, in which an `inspect` output names the frame's files

    @classmethod
    def from_row(cls, row: sqlite3.Row) -> FrameRecord:
        fields = msgspec.json.decode(row["header"])
        return cls(row, Result.from_header(fields), fields)

    @property
    def source_path(self) -> Path:
        return Path(os.fsdecode(self.row["source_path"]))

    @property
    def thumbnails(self) -> Thumbnails | None:
        return msgspec.msgpack.decode(self.row["thumbnails"], type=Thumbnails) if self.row["thumbnails"] else None


class FrameFilter(WaferFilter, frozen=True):
    verdict: Literal["clean", "defective", "uninspected", "uninspectable", "error", "missed", "superseded"] | None = (
        None
    )
    stored: bool = False  # only frames whose pixels are stored
    die_x: int | None = None
    die_y: int | None = None
    before: RowId | None = None  # the last frame of the previous page


def get_frame(connection: sqlite3.Connection, frame_id: int) -> FrameRecord:
    query = f"{SELECT_RECORDS.format(index='')} WHERE frames.id = ?"
    return FrameRecord.from_row(fetch_row(connection, "frame", query, frame_id))


def list_frames(connection: sqlite3.Connection, selection: FrameFilter, limit: int = PAGE_LENGTH) -> list[FrameRecord]:
    """Return frames, newest first. They are current, unless the superseded ones are selected."""
    conditions = selection.build_conditions("wafer_id")
    index = "frames_by_site" if selection.wafer or selection.lot is not None else None
    conditions.add("NOT is_current AND is_inspected" if selection.verdict == "superseded" else "is_current")
    conditions.add_equalities(die_x=selection.die_x, die_y=selection.die_y)
    if selection.stored:
        conditions.add("has_pixels")
        index = index or "frames_with_pixels"
    if selection.verdict == "uninspected":
        conditions.add("NOT is_inspected")
        index = index or "uninspected_frames"
    elif selection.verdict == "clean":
        conditions.add("verdict = 'clean'")
    elif selection.verdict not in (None, "superseded"):
        conditions.add("verdict != 'clean' AND verdict = ?", selection.verdict)
        index = index or "frames_by_verdict"
    if selection.before:
        conditions.add("(time, id) < (SELECT time, id FROM frames WHERE id = ?)", selection.before)
    query = (
        f"SELECT id FROM frames INDEXED BY {index or 'frames_by_time'} WHERE {conditions} ORDER BY time DESC, id DESC"
    )
    rows = connection.execute(f"{query} LIMIT {limit}", conditions.parameters).fetchall()
    return [get_frame(connection, frame_id) for (frame_id,) in rows]


def count_uninspected_frames(connection: sqlite3.Connection, since: float) -> dict[str, int]:
    """Return the number of current frames from `since` on that were not inspected, by verdict."""
    query = (
        "SELECT verdict, sum(frame_count) FROM frames INDEXED BY frames_by_verdict WHERE verdict != 'clean'"
        " AND verdict IN ('missed', 'uninspectable', 'error') AND time >= ? AND is_current GROUP BY verdict"
    )
    return dict(connection.execute(query, (since,)).fetchall())


def count_superseded_frames(connection: sqlite3.Connection, wafer_id: int) -> int:
    query = "SELECT count(*) FROM frames WHERE wafer_id = ? AND is_inspected AND NOT is_current"
    return connection.execute(query, (wafer_id,)).fetchone()[0]


def get_last_time(connection: sqlite3.Connection) -> float | None:
    return connection.execute("SELECT max(time) FROM frames").fetchone()[0]
