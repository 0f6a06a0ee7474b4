"""The pages on which defects are looked at and judged."""

import msgspec
from starlette.responses import Response

from simref.review.frame_images import read_frame_images
from simref.review.store.defects import DefectFilter, get_defect, list_frame_defects
from simref.review.store.filters import RowId
from simref.review.store.frames import PAGE_LENGTH, FrameFilter, get_frame, list_frames
from simref.review.store.history import list_actions, list_frame_judgements
from simref.review.web.api import describe_defect
from simref.review.web.requests import ReadRequest
from simref.review.web.wafer_pages import list_filter_choices

ACTIONS_PER_PAGE, THUMBNAILS_PER_ACTION = 40, 8


class _HistoryQuery(msgspec.Struct):
    before: RowId | None = None


def show_gallery(request: ReadRequest) -> Response:
    return request.render_page(
        "gallery.html", selection=request.parse_query(DefectFilter), **list_filter_choices(request)
    )


def show_frames(request: ReadRequest) -> Response:
    frames = list_frames(request.connection, request.parse_query(FrameFilter))
    has_next_page = len(frames) == PAGE_LENGTH
    return request.render_page(
        "frames.html", frames=frames, has_next_page=has_next_page, **list_filter_choices(request)
    )


def show_frame(request: ReadRequest) -> Response:
    return _show_viewer(request, request.row_id, None)


def show_defect(request: ReadRequest) -> Response:
    return _show_viewer(request, get_defect(request.connection, request.row_id)["frame_id"], request.row_id)


def _show_viewer(request: ReadRequest, frame_id: int, defect_id: int | None) -> Response:
    connection = request.connection
    record = get_frame(connection, frame_id)
    images = read_frame_images(connection, record)
    return request.render_page(
        "viewer.html",
        frame=record.row,
        result=record.result,
        images=images,
        defect_id=defect_id,
        defects=[describe_defect(defect) for defect in list_frame_defects(connection, frame_id)],
        judgements=list_frame_judgements(connection, frame_id),
    )


def show_history(request: ReadRequest) -> Response:
    actions = list_actions(request.connection, request.parse_query(_HistoryQuery).before, ACTIONS_PER_PAGE)
    return request.render_page(
        "history.html",
        actions=[(action, msgspec.json.decode(action["defect_ids"])[:THUMBNAILS_PER_ACTION]) for action in actions],
        has_next_page=len(actions) == ACTIONS_PER_PAGE,
    )
