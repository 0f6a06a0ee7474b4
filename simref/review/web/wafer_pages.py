"""The pages about the line and its wafers."""

import time
from typing import Annotated

import msgspec
from starlette.responses import Response

from simref.review.store import wafers as wafer_store
from simref.review.store.defects import DefectFilter, get_defects, list_defect_ids
from simref.review.store.filters import WaferFilter
from simref.review.store.frames import (
    FrameFilter,
    count_superseded_frames,
    count_uninspected_frames,
    get_last_time,
    list_frames,
)
from simref.review.store.recipes import list_recipes
from simref.review.web.charts import build_trend_chart
from simref.review.web.maps import Stacking, build_wafer_map
from simref.review.web.requests import ReadRequest

ALERT_PERIOD_S = 86_400
LIVE_WAFER_COUNT, LIVE_DEFECT_COUNT, LIVE_PATTERN_COUNT, LIVE_POINT_COUNT = 6, 18, 5, 600
TOP_DEFECT_COUNT, LIVE_UNINSPECTED_COUNT = 6, 4
WAFERS_PER_PAGE, LOT_COUNT, TREND_LENGTH = 50, 8, 100
MAX_STACKED_WAFERS, MAX_LISTED_PATTERNS = 100, 300


class _WaferListQuery(WaferFilter, frozen=True):
    sort: wafer_store.WaferOrder = "time"
    page: Annotated[int, msgspec.Meta(ge=1, le=10**6)] = 1


class _MapQuery(WaferFilter, frozen=True):
    stack: Stacking = "wafer"


def show_live(request: ReadRequest) -> Response:
    connection, everything = request.connection, WaferFilter()
    wafers = wafer_store.list_wafers(connection, everything, LIVE_WAFER_COUNT)
    last_time = get_last_time(connection)
    statuses = [state.status for state in request.service.follower.states if state.status]
    # Without a running daemon, the period ends at the last result, so that old output still shows what it lacks.
    period_end = time.time() if any(status.is_live for status in statuses) else last_time or 0
    return request.render_page(
        "live.html",
        statuses=statuses,
        last_time=last_time,
        recipes=list_recipes(connection)[:1],
        totals=wafer_store.sum_wafers(connection, everything),
        uninspected_counts=count_uninspected_frames(connection, period_end - ALERT_PERIOD_S),
        uninspected_frames=list_frames(connection, FrameFilter(verdict="uninspected"), LIVE_UNINSPECTED_COUNT),
        wafers=[(wafer, build_wafer_map(connection, [wafer], max_point_count=LIVE_POINT_COUNT)) for wafer in wafers],
        defects=get_defects(connection, list_defect_ids(connection, DefectFilter(show="defects"), LIVE_DEFECT_COUNT)),
        patterns=wafer_store.list_patterns(connection, everything, LIVE_PATTERN_COUNT),
    )


def show_status(request: ReadRequest) -> Response:
    """The part of every page that shows the sources' health."""
    return request.render_page("page.html")


def show_wafers(request: ReadRequest) -> Response:
    connection, selection = request.connection, request.parse_query(_WaferListQuery)
    totals, offset = wafer_store.sum_wafers(connection, selection), (selection.page - 1) * WAFERS_PER_PAGE
    return request.render_page(
        "wafers.html",
        selection=selection,
        settings=request.service.settings,
        totals=totals,
        has_next_page=offset + WAFERS_PER_PAGE < totals["wafer_count"],
        wafers=wafer_store.list_wafers(connection, selection, WAFERS_PER_PAGE, offset, selection.sort),
        lots=wafer_store.list_lots(connection, selection, LOT_COUNT),
        trend=build_trend_chart(wafer_store.list_wafers(connection, selection, TREND_LENGTH)),
        class_counts=wafer_store.count_classes(connection, selection),
        **list_filter_choices(request),
    )


def show_wafer(request: ReadRequest) -> Response:
    connection = request.connection
    wafer = wafer_store.get_wafer(connection, request.row_id)
    selection = DefectFilter(wafer=(wafer["id"],), show="defects", sort="score")
    return request.render_page(
        "wafer.html",
        wafer=wafer,
        superseded_count=count_superseded_frames(connection, wafer["id"]),
        map=build_wafer_map(connection, [wafer], request.parse_query(_MapQuery).stack),
        class_counts=wafer_store.count_classes(connection, selection),
        patterns=wafer_store.list_patterns(connection, selection, MAX_LISTED_PATTERNS),
        defects=get_defects(connection, list_defect_ids(connection, selection, TOP_DEFECT_COUNT)),
    )


def show_stack(request: ReadRequest) -> Response:
    connection, query = request.connection, request.parse_query(_MapQuery)
    wafers = wafer_store.list_wafers(connection, query, MAX_STACKED_WAFERS)
    wafer_map = build_wafer_map(connection, wafers, query.stack)
    stacked = WaferFilter(wafer=tuple(wafer_map.wafer_ids if wafer_map else [0]))
    return request.render_page(
        "stack.html",
        map=wafer_map,
        selected_count=wafer_store.sum_wafers(connection, query)["wafer_count"],
        wafers=[wafer for wafer in wafers if wafer["id"] in stacked.wafer],
        totals=wafer_store.sum_wafers(connection, stacked),
        class_counts=wafer_store.count_classes(connection, stacked),
    )


def show_patterns(request: ReadRequest) -> Response:
    patterns = wafer_store.list_patterns(request.connection, request.parse_query(WaferFilter), MAX_LISTED_PATTERNS)
    is_truncated = len(patterns) == MAX_LISTED_PATTERNS
    return request.render_page(
        "patterns.html", patterns=patterns, is_truncated=is_truncated, **list_filter_choices(request)
    )


def list_filter_choices(request: ReadRequest) -> dict[str, list]:
    """Return the values that the `filter_fields` macro needs."""
    connection, wafer_ids = request.connection, request.parse_query(WaferFilter).wafer
    return {
        "lot_names": wafer_store.list_names(connection, "lot"),
        "step_names": wafer_store.list_names(connection, "step"),
        "filtered_wafers": wafer_store.list_wafers(connection, WaferFilter(wafer_ids), 1) if wafer_ids else [],
    }
