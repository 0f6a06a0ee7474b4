"""The JSON that the pages' scripts read, and every change that they can make."""

import sqlite3
from typing import Annotated, Any

import msgspec
from starlette.responses import Response

from simref.core.errors import SimrefError
from simref.core.result import UNKNOWN_CLASS
from simref.review import judging
from simref.review.service import ReviewService
from simref.review.store import classes as class_store
from simref.review.store.defects import MAX_LISTED_DEFECTS, DefectFilter, get_box, get_defects, list_defect_ids
from simref.review.store.filters import RowId
from simref.review.updates import UpdateRequest
from simref.review.web.formatting import format_defect_size, format_time, format_wafer_name
from simref.review.web.requests import ReadRequest
from simref.review.web.responses import render_json


class _DefectQuery(msgspec.Struct):
    id: Annotated[list[RowId], msgspec.Meta(max_length=500)] = []


class Judgement(msgspec.Struct, forbid_unknown_fields=True):
    reviewer: str
    defect_ids: list[RowId]
    class_name: str | None  # None accepts each defect's present class


class Painting(msgspec.Struct, forbid_unknown_fields=True):
    reviewer: str
    frame_id: RowId
    strokes: Annotated[list[judging.Stroke], msgspec.Meta(min_length=1, max_length=200)]
    class_name: str = UNKNOWN_CLASS


class Undo(msgspec.Struct, forbid_unknown_fields=True):
    reviewer: str
    action_id: RowId


class NewClass(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    is_nuisance: bool = False


class Cancellation(msgspec.Struct, forbid_unknown_fields=True):
    update_id: RowId


def describe_defect(defect: sqlite3.Row) -> dict[str, Any]:
    columns = "id", "frame_id", "wafer_id", "number", "score", "class_name", "automatic_class", "confidence", "reviewer"
    return {column: defect[column] for column in columns} | {
        "box": get_box(defect),
        "size": format_defect_size(defect),
        "is_nuisance": bool(defect["is_nuisance"]),
        "wafer": format_wafer_name(defect),
        "die": None if defect["die_x"] is None else f"({defect['die_x']}, {defect['die_y']})",
        "position": None if defect["x_um"] is None else f"{defect['x_um']:.2f}, {defect['y_um']:.2f} µm",
        "pattern": defect["pattern_kind"],
        "time": format_time(defect["time"]),
        "judged_at": defect["judged_at"] and format_time(defect["judged_at"]),
    }


def send_defect_ids(request: ReadRequest) -> Response:
    """The gallery keeps this list while it is open, so that nothing moves under the reviewer's hands."""
    selection = request.parse_query(DefectFilter)
    defect_ids = list_defect_ids(request.connection, selection, MAX_LISTED_DEFECTS)
    if selection.sort == "similarity":
        if selection.like is None:
            raise SimrefError("the order by similarity needs an example; select a defect, and press S")
        defect_ids = request.service.similarity.sort_defects(defect_ids, selection.like)
    return render_json({"ids": defect_ids, "is_truncated": len(defect_ids) == MAX_LISTED_DEFECTS})


def send_defects(request: ReadRequest) -> Response:
    defects = get_defects(request.connection, request.parse_query(_DefectQuery).id)
    return render_json([describe_defect(defect) for defect in defects])


def _describe_outcome(service: ReviewService, outcome: judging.ActionOutcome) -> dict[str, Any]:
    with service.database.begin_read() as connection:
        defects = get_defects(connection, outcome.defect_ids)
    return outcome._asdict() | {"defects": [describe_defect(defect) for defect in defects]}


def judge_defects(service: ReviewService, body: Judgement) -> dict[str, Any]:
    return _describe_outcome(
        service, judging.judge_defects(service.database, body.reviewer, body.defect_ids, body.class_name)
    )


def paint_miss(service: ReviewService, body: Painting) -> dict[str, Any]:
    outcome = judging.paint_miss(service.database, body.reviewer, body.frame_id, body.strokes, body.class_name)
    return _describe_outcome(service, outcome)


def undo_action(service: ReviewService, body: Undo) -> dict[str, Any]:
    return _describe_outcome(service, judging.undo_action(service.database, body.reviewer, body.action_id))


def add_class(service: ReviewService, body: NewClass) -> dict[str, Any]:
    with service.database.begin_write() as connection:
        class_store.add_class(connection, body.name, body.is_nuisance)
    return {}


def start_update(service: ReviewService, body: UpdateRequest) -> dict[str, Any]:
    return {"update_id": service.updates.start_update(body)}


def cancel_update(service: ReviewService, body: Cancellation) -> dict[str, Any]:
    service.updates.cancel_update(body.update_id)
    return {}
