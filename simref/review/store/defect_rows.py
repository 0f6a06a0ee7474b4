"""Adds a detection or a painted miss to the `defects` table."""

import sqlite3
from typing import Any

from simref.analysis.sites import locate_pixel
from simref.core.result import UNKNOWN_CLASS, Defect, Result
from simref.core.wafer_context import WaferLocation


def insert_defect(
    connection: sqlite3.Connection,
    frame: sqlite3.Row | dict[str, Any],
    result: Result,
    location: WaferLocation | None,
    defect: Defect,
    *,
    is_nuisance: bool = False,
    is_painted: bool = False,
) -> int:
    """Return the new row's id. `frame` is the row of `result` in `frames`."""
    size_nm = None
    position_um: tuple[float | None, float | None] = None, None
    if result.pixel_size_nm:
        width_nm, height_nm = result.pixel_size_nm, result.pixel_height_nm or result.pixel_size_nm
        size_nm = max(defect.box[2] * width_nm, defect.box[3] * height_nm)
        if location:
            position_um = locate_pixel(location, defect.x, defect.y, width_nm / 1000, height_nm / 1000)
    classification = defect.class_name or UNKNOWN_CLASS, is_nuisance
    values = (
        *(frame["id"], frame["wafer_id"], defect.id, frame["time"], defect.x, defect.y, *defect.box, defect.area_px),
        *(size_nm, None if is_painted else defect.score, frame["die_x"], frame["die_y"], *position_um),
        *(*classification, defect.class_confidence, *classification, None, None, frame["is_current"]),
    )
    return connection.execute(f"INSERT INTO defects VALUES (NULL{', ?' * len(values)})", values).lastrowid or 0
