"""Decides which result stands for a frame that was sent twice, or for a site that was imaged twice.

As in `simref export`, a frame's latest inspection stands, then its latest failure, and `missed` is the last resort.
The rules for a site are the KLARF's.
"""

import sqlite3
from typing import Any

from simref.core.wafer_context import WaferLocation
from simref.reporting import site_rules
from simref.reporting.site_rules import SiteVisit
from simref.review.ingest.hashing import compute_hash

type FrameRow = dict[str, Any] | sqlite3.Row

STRIP_WIDTH_UM = 100.0  # strips make the index of sites two-dimensional

_OPEN_GAPS = "is_current AND NOT is_inspected AND run_id = ?1 AND last_seq >= ?2 AND seq <= ?3 AND verdict = 'missed'"


def locate_site(location: WaferLocation) -> dict[str, Any]:
    """Return the columns of `frames` by which other results at the same site are found."""
    x_um, y_um = location.anchor_um
    anchor_key = compute_hash(f"{location.anchor_x_px:z.4f} {location.anchor_y_px:z.4f}".encode()) // 4
    return {"site_key": anchor_key + int(x_um // STRIP_WIDTH_UM), "site_x_um": x_um, "site_y_um": y_um}


def resolve_frame(connection: sqlite3.Connection, frame: dict[str, Any]) -> list[FrameRow | None]:
    """Set `is_current` and `frame_count` in `frame`, a row that is about to be stored, and retire what it supersedes.

    Return each `later` with which to call `retire_defects`, once the frame's defects are stored.
    """
    frame["is_current"] = True
    if frame["verdict"] == "missed" and frame["run_id"] is not None:
        _subtract_known_frames(connection, frame)
        return []
    if frame["run_id"] is not None and not _resolve_resent_frame(connection, frame):
        frame["is_current"] = False
        return [None]
    later_rows: list[FrameRow | None] = []
    for row in _list_nearby_results(connection, frame) if frame["site_key"] is not None else ():
        visit, stored_visit = (_describe_visit(item, _read_recipe_name(connection, item)) for item in (frame, row))
        if site_rules.is_same_inspection(visit, stored_visit):
            if site_rules.supersedes(visit, stored_visit, is_later=_is_later(frame, row)):
                _retire_frame(connection, row, frame)
            else:
                later_rows.append(row)
    frame["is_current"] = not later_rows
    return later_rows


def retire_defects(connection: sqlite3.Connection, frame: FrameRow, later: FrameRow | None) -> None:
    """Retire the defects of `frame` that `later` covers. With None, retire them all."""
    query = "SELECT id, x_um, y_um FROM defects WHERE frame_id = ? AND is_current"
    defects = connection.execute(query, (frame["id"],)).fetchall()
    if later and frame["left_um"] is not None:
        visits, left_um, bottom_um = (
            (_describe_visit(frame), _describe_visit(later)),
            frame["left_um"],
            frame["bottom_um"],
        )
        defects = [row for row in defects if site_rules.is_covered((row[1] - left_um, row[2] - bottom_um), *visits)]
    connection.executemany("UPDATE defects SET is_current = 0 WHERE id = ?", [(row["id"],) for row in defects])


def _retire_frame(connection: sqlite3.Connection, frame: FrameRow, later: FrameRow | None) -> None:
    connection.execute("UPDATE frames SET is_current = 0 WHERE id = ? AND is_current", (frame["id"],))
    retire_defects(connection, frame, later)


def _is_later(frame: FrameRow, stored: FrameRow) -> bool:
    """One source is imported in order, but several are not."""
    return frame["source_id"] == stored["source_id"] or frame["time"] >= stored["time"]


def _resolve_resent_frame(connection: sqlite3.Connection, frame: dict[str, Any]) -> bool:
    """Return whether `frame` stands among the results with its `seq`. It replaces them whole, wherever they were."""
    query = "SELECT * FROM frames WHERE run_id = ? AND seq = ? AND verdict != 'missed'"
    rows = connection.execute(query, (frame["run_id"], frame["seq"])).fetchall()
    if not rows:
        _shrink_gap(connection, frame["run_id"], frame["seq"])
    # The rows of output that was replaced are no longer results of the frame.
    rows = [
        row
        for row in rows
        if row["id"] != frame.get("id") and (row["is_current"] or row["source_id"] == frame["source_id"])
    ]
    if any((frame["is_inspected"], _is_later(frame, row)) < (row["is_inspected"], True) for row in rows):
        return False
    for row in rows:
        _retire_frame(connection, row, None)
    return True


def _read_recipe_name(connection: sqlite3.Connection, frame: FrameRow) -> str:
    query = "SELECT name FROM setups JOIN recipes ON recipes.id = recipe_id WHERE setups.id = ?"
    return (connection.execute(query, (frame["setup_id"],)).fetchone() or [""])[0]


def _describe_visit(frame: FrameRow, recipe_name: str = "") -> SiteVisit:
    size_um = None if frame["width_um"] is None else (frame["width_um"], frame["height_um"])
    anchor_um = frame["site_x_um"], frame["site_y_um"]
    return SiteVisit(anchor_um, size_um, bool(frame["is_inspected"]), recipe_name, frame["acquired_at"])


def _list_nearby_results(connection: sqlite3.Connection, frame: FrameRow) -> list[sqlite3.Row]:
    """A superseded result is included while any of its defects remains."""
    visit, key = _describe_visit(frame), frame["site_key"]
    radius_um = site_rules.compute_tolerances(visit)[1] if visit.size_um else site_rules.MAX_TOLERANCE_UM
    return connection.execute(
        "SELECT * FROM frames WHERE wafer_id = ? AND site_key IN (?, ?, ?) AND site_y_um BETWEEN ? AND ?"
        " AND (is_current OR EXISTS (SELECT 1 FROM defects WHERE frame_id = frames.id AND defects.is_current))",
        (frame["wafer_id"], key - 1, key, key + 1, frame["site_y_um"] - radius_um, frame["site_y_um"] + radius_um),
    ).fetchall()


def _subtract_known_frames(connection: sqlite3.Connection, gap: dict) -> None:
    bounds = gap["run_id"], gap["seq"], gap["last_seq"]
    (result_count,) = connection.execute(
        "SELECT count(DISTINCT seq) FROM frames WHERE run_id = ? AND seq BETWEEN ? AND ? AND verdict != 'missed'",
        bounds,
    ).fetchone()
    (missed_count,) = connection.execute(
        f"SELECT total(min(min(last_seq, ?3) - max(seq, ?2) + 1, frame_count)) FROM frames WHERE {_OPEN_GAPS}", bounds
    ).fetchone()
    gap["frame_count"] = max(gap["frame_count"] - result_count - int(missed_count), 0)
    gap["is_current"] = gap["frame_count"] > 0


def _shrink_gap(connection: sqlite3.Connection, run_id: int, seq: int) -> None:
    query = f"SELECT id FROM frames INDEXED BY uninspected_frames WHERE {_OPEN_GAPS} LIMIT 1"
    if gap := connection.execute(query, (run_id, seq, seq)).fetchone():
        query = "UPDATE frames SET frame_count = frame_count - 1, is_current = frame_count > 1 WHERE id = ?"
        connection.execute(query, (gap["id"],))
