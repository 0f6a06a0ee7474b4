"""Queries on defects."""

import sqlite3
from typing import Annotated, Literal

import msgspec

from simref.core.frame import Box
from simref.review.store.database import JSON_LIST, encode_list, fetch_row
from simref.review.store.filters import Conditions, RowId, WaferFilter

MAX_LISTED_DEFECTS = 200_000

DefectOrder = Literal["time", "score", "score_ascending", "size", "class", "similarity"]
_ORDERS = {
    "time": "time DESC, number",
    "score": "score DESC NULLS FIRST",
    "score_ascending": "score NULLS LAST",
    "size": "size_nm DESC, area_px DESC",
    "class": "is_nuisance, class_name, score DESC",
    "similarity": "id DESC",
}
_SELECT_DEFECTS = """
    SELECT defects.*, lot, wafers.name, step, day, reviewer, actions.time AS judged_at, patterns.kind AS pattern_kind
    FROM defects CROSS JOIN wafers ON wafers.id = defects.wafer_id
    LEFT JOIN judgements ON judgements.id = judgement_id LEFT JOIN actions ON actions.id = action_id
    LEFT JOIN patterns ON (patterns.wafer_id, patterns.number) = (defects.wafer_id, pattern_number)
"""


class DefectFilter(WaferFilter, frozen=True):
    show: Literal["all", "defects", "nuisances", "painted"] = "all"
    status: Literal["unreviewed", "reviewed"] | None = None
    class_name: str | None = msgspec.field(default=None, name="class")
    pattern: RowId | None = None
    die_x: int | None = None
    die_y: int | None = None
    min_score: Annotated[float, msgspec.Meta(ge=0)] | None = None
    sort: DefectOrder = "time"
    like: RowId | None = None  # the example for the order by similarity

    def build_defect_conditions(self) -> Conditions:
        conditions = self.build_conditions("wafer_id")
        conditions.add("is_current")
        conditions.add_equalities(
            class_name=self.class_name, pattern_number=self.pattern, die_x=self.die_x, die_y=self.die_y
        )
        if self.show != "all":
            terms = {"defects": "NOT is_nuisance", "nuisances": "is_nuisance", "painted": "score IS NULL"}
            conditions.add(terms[self.show])
        if self.status:
            conditions.add("judgement_id IS NULL" if self.status == "unreviewed" else "judgement_id IS NOT NULL")
        if self.min_score is not None:
            conditions.add("score >= ?", self.min_score)
        return conditions


def get_box(defect: sqlite3.Row) -> Box:
    return defect["box_x"], defect["box_y"], defect["box_width"], defect["box_height"]


def get_defect(connection: sqlite3.Connection, defect_id: int) -> sqlite3.Row:
    return fetch_row(connection, "defect", f"{_SELECT_DEFECTS} WHERE defects.id = ?", defect_id)


def get_defects(connection: sqlite3.Connection, defect_ids: list[int]) -> list[sqlite3.Row]:
    """Return the defects that exist, in the order of `defect_ids`."""
    rows = connection.execute(f"{_SELECT_DEFECTS} WHERE defects.id IN {JSON_LIST}", (encode_list(defect_ids),))
    rows_by_id = {row["id"]: row for row in rows}
    return [rows_by_id[defect_id] for defect_id in defect_ids if defect_id in rows_by_id]


def list_defect_ids(connection: sqlite3.Connection, selection: DefectFilter, limit: int) -> list[int]:
    conditions = selection.build_defect_conditions()
    query = f"SELECT id FROM defects WHERE {conditions} ORDER BY {_ORDERS[selection.sort]} LIMIT ?"
    # One value, because each fetched row would have to regain the GIL from the background threads.
    (ids,) = connection.execute(
        f"SELECT json_group_array(id) FROM ({query})", (*conditions.parameters, limit)
    ).fetchone()
    return msgspec.json.decode(ids)


def list_frame_defects(connection: sqlite3.Connection, frame_id: int) -> list[sqlite3.Row]:
    """Return the frame's detections, and its painted misses that were not undone, even if it is superseded."""
    query = (
        f"{_SELECT_DEFECTS} WHERE frame_id = ? AND (score IS NOT NULL OR judgement_id IS NOT NULL) ORDER BY defects.id"
    )
    return connection.execute(query, (frame_id,)).fetchall()


def list_defect_positions(connection: sqlite3.Connection, wafer_ids: list[int], limit: int) -> list[sqlite3.Row]:
    """Return defects that have a die. If there are more than `limit`, return an even sample."""
    wafers = encode_list(wafer_ids)
    query = f"SELECT total(defect_count) FROM wafers WHERE id IN {JSON_LIST}"
    stride = int(connection.execute(query, (wafers,)).fetchone()[0] - 1) // limit + 1
    # The multiplier is prime, so that the sample does not alias with a regular pattern of ids.
    query = (
        "SELECT id, class_name, pattern_number, kind, die_x, die_y, x_um, y_um FROM defects"
        " LEFT JOIN patterns ON (patterns.wafer_id, patterns.number) = (defects.wafer_id, pattern_number)"
        f" WHERE defects.wafer_id IN {JSON_LIST}"
        " AND id * 2654435761 % 4294967291 % ? = 0 AND is_current AND NOT is_nuisance AND die_x IS NOT NULL"
    )
    return connection.execute(query, (wafers, max(stride, 1))).fetchall()


def count_defects_by_die(connection: sqlite3.Connection, wafer_ids: list[int]) -> dict[tuple[int, int], int]:
    query = (
        f"SELECT die_x, die_y, count(*) FROM defects WHERE wafer_id IN {JSON_LIST}"
        " AND is_current AND NOT is_nuisance AND die_x IS NOT NULL GROUP BY 1, 2"
    )
    return {(x, y): count for x, y, count in connection.execute(query, (encode_list(wafer_ids),))}
