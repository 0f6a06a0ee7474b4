"""The pages on which a recipe is tuned and updated."""

import sqlite3
from typing import Annotated

import msgspec
from starlette.responses import Response

from simref.review.labels import summarise_labels
from simref.review.sensitivity import Sensitivity
from simref.review.store.filters import RowId
from simref.review.store.recipes import get_recipe, list_recipes
from simref.review.updates import can_calibrate
from simref.review.web.requests import ReadRequest

LISTED_UPDATE_COUNT = 20


class _RecipeQuery(msgspec.Struct):
    recipe: RowId | None = None
    value: Annotated[float, msgspec.Meta(gt=1e-12, lt=1000)] | None = None  # the slider's


def _select_recipe(request: ReadRequest) -> sqlite3.Row | None:
    if (recipe_id := request.parse_query(_RecipeQuery).recipe) is not None:
        return get_recipe(request.connection, recipe_id)
    return next(iter(list_recipes(request.connection)), None)


def show_tuning(request: ReadRequest) -> Response:
    if (recipe := _select_recipe(request)) is None:
        return request.render_page("tune.html", recipe=None)
    sensitivity = Sensitivity(request.connection, recipe)
    return request.render_page(
        "tune.html",
        recipe=recipe,
        recipes=list_recipes(request.connection),
        sensitivity=sensitivity,
        frame_count=sensitivity.frame_count,
        steps=sensitivity.compute_steps(),
        step_index=sensitivity.find_step_index(request.parse_query(_RecipeQuery).value),
    )


def show_changed_frames(request: ReadRequest) -> Response:
    sensitivity = Sensitivity(request.connection, get_recipe(request.connection, request.row_id))
    step_index = sensitivity.find_step_index(request.parse_query(_RecipeQuery).value)
    return request.render_page(
        "changed_frames.html",
        gained=sensitivity.list_changed_frames(step_index, is_gained=True),
        lost=sensitivity.list_changed_frames(step_index, is_gained=False),
    )


def show_improvement(request: ReadRequest) -> Response:
    recipe = _select_recipe(request)
    return request.render_page(
        "improve.html",
        recipe=recipe,
        recipes=list_recipes(request.connection),
        summary=recipe and summarise_labels(request.connection, recipe["name"]),
        can_calibrate=can_calibrate(),
        updates=request.service.updates.list_updates(request.connection, LISTED_UPDATE_COUNT),
    )


def show_update(request: ReadRequest) -> Response:
    update = request.service.updates.get_update(request.connection, request.row_id)
    return request.render_page("update.html", update=update, log=update.read_log(), comparison=update.read_comparison())
