"""Queries on wafers and lots."""

import sqlite3
from typing import Literal, NamedTuple

from simref.reporting.klarf_records import UM2_PER_CM2
from simref.review.store.database import JSON_LIST, encode_list, fetch_row
from simref.review.store.filters import WaferFilter

# Joins each missing frame that names no wafer to the wafers of its run that it lies within, or next to.
UNATTRIBUTED_FRAMES = """
    frames INDEXED BY uninspected_frames
    CROSS JOIN wafers AS owner ON owner.id = frames.wafer_id AND owner.name = ''
    JOIN wafer_runs ON wafer_runs.run_id = frames.run_id
        AND frames.seq - 1 <= wafer_runs.last_seq AND frames.last_seq >= wafer_runs.first_seq - 1
    JOIN wafers ON wafers.id = wafer_runs.wafer_id AND wafers.name != ''
        AND owner.lot IN ('', wafers.lot) AND owner.step IN ('', wafers.step)
    WHERE frames.is_current AND NOT frames.is_inspected
"""
# Missing frames that name no wafer are shown on the wafers beside them, and make no wafer of their own.
_HAS_FRAMES = "(inspected_count OR (uninspected_count AND name != ''))"
_SELECT_WAFERS = """
    SELECT *,
        (SELECT count(*) FROM patterns WHERE wafer_id = id AND kind = 'repeater') AS repeater_count,
        (SELECT count(*) FROM patterns WHERE wafer_id = id AND kind = 'cluster') AS cluster_count
    FROM wafers
"""

WaferOrder = Literal["time", "defects", "density", "name"]
_ORDERS = {
    "time": "last_time DESC",
    "defects": "defect_count DESC",
    "density": "defect_count / area_um2 DESC, 1.0 * defect_count / inspected_count DESC",
    "name": "lot, name, step, day",
}


class Exposure(NamedTuple):
    amount: float
    unit: Literal["cm²", "frame"]


def compute_exposure(totals: sqlite3.Row) -> Exposure:
    """Return what a defect count is divided by: the inspected area, or the frame count if that is unknown."""
    if totals["area_um2"] > 1e-6 and totals["inspected_count"]:  # a sum that was emptied may not be exactly 0
        return Exposure(totals["area_um2"] / UM2_PER_CM2, "cm²")
    return Exposure(totals["inspected_count"], "frame")


def compute_density(totals: sqlite3.Row) -> float | None:
    amount = compute_exposure(totals).amount
    return totals["defect_count"] / amount if amount else None


def get_wafer(connection: sqlite3.Connection, wafer_id: int) -> sqlite3.Row:
    return fetch_row(connection, "wafer", f"{_SELECT_WAFERS} WHERE id = ?", wafer_id)


def list_wafers(
    connection: sqlite3.Connection, selection: WaferFilter, limit: int, offset: int = 0, order: WaferOrder = "time"
) -> list[sqlite3.Row]:
    conditions = selection.build_conditions("id")
    query = f"{_SELECT_WAFERS} WHERE {_HAS_FRAMES} AND {conditions} ORDER BY {_ORDERS[order]}, id DESC LIMIT ? OFFSET ?"
    return connection.execute(query, (*conditions.parameters, limit, offset)).fetchall()


_TOTALS = """
    count(*) AS wafer_count, count(excursion) AS excursion_count, max(last_time) AS last_time,
    total(area_um2) AS area_um2, coalesce(sum(inspected_count), 0) AS inspected_count,
    coalesce(sum(uninspected_count), 0) AS uninspected_count, coalesce(sum(defect_count), 0) AS defect_count,
    coalesce(sum(nuisance_count), 0) AS nuisance_count, coalesce(sum(reviewed_count), 0) AS reviewed_count
"""


def sum_wafers(connection: sqlite3.Connection, selection: WaferFilter) -> sqlite3.Row:
    conditions = selection.build_conditions("id")
    query = f"SELECT {_TOTALS} FROM wafers WHERE {_HAS_FRAMES} AND {conditions}"
    return connection.execute(query, conditions.parameters).fetchone()


def list_lots(connection: sqlite3.Connection, selection: WaferFilter, limit: int) -> list[sqlite3.Row]:
    """Return the totals of each lot at each step, newest first."""
    conditions = selection.build_conditions("id")
    query = (
        f"SELECT lot, step, {_TOTALS} FROM wafers WHERE lot != '' AND {_HAS_FRAMES} AND {conditions}"
        " GROUP BY lot, step ORDER BY max(last_time) DESC LIMIT ?"
    )
    return connection.execute(query, (*conditions.parameters, limit)).fetchall()


def list_names(connection: sqlite3.Connection, column: Literal["lot", "step"], limit: int = 500) -> list[str]:
    query = f"SELECT {column} FROM wafers WHERE {column} != '' GROUP BY 1 ORDER BY max(last_time) DESC LIMIT ?"
    return [name for (name,) in connection.execute(query, (limit,))]


def count_classes(connection: sqlite3.Connection, selection: WaferFilter) -> list[sqlite3.Row]:
    """Return the Pareto of classes: defects and then nuisances, each largest first."""
    conditions = selection.build_conditions("wafer_id")
    query = (
        f"SELECT class_name, is_nuisance, sum(defect_count) AS total FROM class_counts WHERE {conditions}"
        " GROUP BY 1, 2 HAVING total ORDER BY is_nuisance, total DESC, class_name"
    )
    return connection.execute(query, conditions.parameters).fetchall()


def list_patterns(connection: sqlite3.Connection, selection: WaferFilter, limit: int) -> list[sqlite3.Row]:
    """Return repeaters, clusters and excursions, newest wafer first. An excursion has no `number`."""
    conditions = selection.build_conditions("id")
    columns = "id, lot, name, step, day, last_time, area_um2, inspected_count, centre, upper_limit, excursion"
    query = f"""
        SELECT {columns}, kind, number, description, patterns.defect_count
        FROM patterns JOIN wafers ON id = wafer_id WHERE {conditions}
        UNION ALL
        SELECT {columns}, 'excursion', NULL, NULL, defect_count FROM wafers WHERE excursion IS NOT NULL AND {conditions}
        ORDER BY last_time DESC, id, number LIMIT ?
    """
    return connection.execute(query, (*conditions.parameters * 2, limit)).fetchall()


def list_dies(connection: sqlite3.Connection, wafer_ids: list[int]) -> list[sqlite3.Row]:
    query = (
        "SELECT die_x, die_y, sum(inspected_count) AS inspected, sum(uninspected_count) AS uninspected FROM die_counts"
        f" WHERE wafer_id IN {JSON_LIST} GROUP BY 1, 2 HAVING inspected + uninspected"
    )
    return connection.execute(query, (encode_list(wafer_ids),)).fetchall()
