"""Gives results as reviewed, for the KLARF, the CSV and `simref export`."""

import sqlite3
from collections.abc import Iterator

from simref.core.result import Defect, Result
from simref.reporting.reviewed_classes import ReviewedClass, apply_reviewed_classes
from simref.reporting.thumbnails import Thumbnails
from simref.review.frame_images import read_frame_images
from simref.review.rendering import lacks_close_ups, render_close_ups
from simref.review.store.classes import list_classes
from simref.review.store.defects import get_box, list_frame_defects
from simref.review.store.frames import get_frame
from simref.review.store.wafers import UNATTRIBUTED_FRAMES


def read_reviewed_results(connection: sqlite3.Connection, wafer_id: int) -> Iterator[tuple[Result, Thumbnails | None]]:
    """Yield the wafer's current results, oldest first, with the missing frames that may belong to it.

    Superseded results whose defects are not all covered come first.
    """
    query = (
        "SELECT id, is_current, time FROM frames WHERE wafer_id = ?1"
        " AND (is_current OR id IN (SELECT frame_id FROM defects WHERE wafer_id = ?1 AND is_current))"
        f" UNION SELECT frames.id, 1, frames.time FROM {UNATTRIBUTED_FRAMES} AND wafers.id = ?1 ORDER BY 2, 3, 1"
    )
    query_judged = "SELECT frame_id FROM defects WHERE wafer_id = ? AND judgement_id IS NOT NULL"
    judged_ids = {frame_id for (frame_id,) in connection.execute(query_judged, (wafer_id,))}
    for frame_id, *_ in connection.execute(query, (wafer_id,)).fetchall():
        record = get_frame(connection, frame_id)
        result, thumbnails = record.result, record.thumbnails
        if result.verdict == "missed":
            result = result.copy_with(count=record.row["frame_count"])
        if frame_id in judged_ids:
            result = apply_judgements(connection, frame_id, result)
        if lacks_close_ups(result, thumbnails) and (images := read_frame_images(connection, record)):
            thumbnails = render_close_ups(images, result)
        yield result if record.row["is_current"] else _remove_covered_defects(connection, frame_id, result), thumbnails


def _remove_covered_defects(connection: sqlite3.Connection, frame_id: int, result: Result) -> Result:
    numbers = {defect["number"] for defect in list_frame_defects(connection, frame_id) if defect["is_current"]}
    return result.copy_with(
        defects=tuple(defect for defect in result.defects if defect.id in numbers),
        nuisances=tuple(defect for defect in result.nuisances if defect.id in numbers),
    )


def apply_judgements(connection: sqlite3.Connection, frame_id: int, result: Result) -> Result:
    """Return the frame's `result` with its reviewed classes, and its painted misses."""
    classes = list_classes(connection)
    judged = [defect for defect in list_frame_defects(connection, frame_id) if defect["judgement_id"]]
    painted = [_build_painted_defect(defect, result) for defect in judged if defect["score"] is None]
    reviewed = {
        defect["number"]: ReviewedClass(
            defect["class_name"], bool(defect["is_nuisance"]), classes[defect["class_name"]].number
        )
        for defect in judged
    }
    return apply_reviewed_classes(result.copy_with(defects=(*result.defects, *painted)), reviewed)


def _build_painted_defect(defect: sqlite3.Row, result: Result) -> Defect:
    """A miss has no score of its own, so it has its frame's."""
    box, sizes_nm = get_box(defect), {}
    if width_nm := result.pixel_size_nm:
        height_nm = result.pixel_height_nm or width_nm
        area_nm2 = defect["area_px"] * width_nm * height_nm
        sizes_nm = {"width_nm": box[2] * width_nm, "height_nm": box[3] * height_nm, "area_nm2": area_nm2}
    score = min(result.score or 0.0, 1.0)
    return Defect(defect["x"], defect["y"], box, defect["area_px"], score, id=defect["number"], **sizes_nm)
