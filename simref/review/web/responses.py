"""Renders pages, JSON and errors. Every value in a page is HTML-escaped."""

from http import HTTPStatus
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from simref.reporting.html import create_environment
from simref.review.web import formatting

_ENVIRONMENT = create_environment("simref.review.web")
_ENVIRONMENT.filters |= formatting.FILTERS
_ENVIRONMENT.globals["url"] = formatting.build_url


def render_template(name: str, status_code: int = 200, /, **values: Any) -> Response:
    return HTMLResponse(_ENVIRONMENT.get_template(name).render(values), status_code)


def render_json(value: Any, status_code: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status_code, media_type="application/json")


def render_error(request: Request, status_code: int, message: str) -> Response:
    if request.scope["path"].startswith("/api/"):
        return render_json({"error": message}, status_code)
    return render_template("error.html", status_code, heading=HTTPStatus(status_code).phrase, message=message)
