"""Converts a request's query and body to typed values, and gives its handler a database snapshot."""

import sqlite3
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from simref.core.errors import SimrefError
from simref.review.service import ReviewService
from simref.review.store.classes import list_classes
from simref.review.web.responses import render_json, render_template

REPEATABLE_PARAMETERS = ("wafer", "id", "box")


@dataclass(frozen=True, slots=True)
class ReadRequest:
    request: Request
    service: ReviewService
    connection: sqlite3.Connection

    @property
    def row_id(self) -> int:
        return self.request.path_params["id"]

    def get_parameters(self) -> dict[str, Any]:
        """Return the query's parameters. An empty one, as a form sends for "any", is omitted."""
        query = self.request.query_params
        return {
            name: query.getlist(name) if name in REPEATABLE_PARAMETERS else value
            for name, value in query.items()
            if value
        }

    def parse_query[T](self, query_type: type[T]) -> T:
        try:
            return msgspec.convert(self.get_parameters(), query_type, strict=False)
        except msgspec.ValidationError as error:
            raise SimrefError(f"the URL has an invalid parameter: {error}") from error

    def render_page(self, name: str, **values: Any) -> Response:
        return render_template(
            name,
            query=self.get_parameters(),
            classes=list_classes(self.connection),
            sources=self.service.follower.states,
            task_errors=dict(self.service.task_errors),
            **values,
        )


def wrap_reader(handler: Callable[[ReadRequest], Response]) -> Callable[[Request], Response]:
    def handle_request(request: Request) -> Response:
        service: ReviewService = request.app.state.service
        with service.database.begin_read() as connection:
            return handler(ReadRequest(request, service, connection))

    return handle_request


def wrap_writer[T](
    handler: Callable[[ReviewService, T], Any], body_type: type[T]
) -> Callable[[Request], Awaitable[Response]]:
    async def handle_request(request: Request) -> Response:
        try:
            body = msgspec.json.decode(await request.body(), type=body_type)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise SimrefError(f"the request is invalid: {error}") from error
        return render_json(await run_in_threadpool(handler, request.app.state.service, body))

    return handle_request
