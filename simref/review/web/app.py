"""The application's URLs, and the server that runs it."""

import logging
import os
import signal
import socket
import sqlite3
import ssl
from collections.abc import Callable
from contextlib import closing
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from simref.core.errors import SimrefError
from simref.review.service import ReviewService, ReviewSettings
from simref.review.store.database import NotFoundError
from simref.review.updates import UpdateRequest
from simref.review.web import api, defect_pages, downloads, images, recipe_pages, wafer_pages
from simref.review.web.requests import wrap_reader, wrap_writer
from simref.review.web.responses import render_error
from simref.review.web.security import AccessControl, NetworkSettings, load_token

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 2**20
SHUTDOWN_TIMEOUT_S = 10
NICENESS = 10  # so that a daemon on the same host comes first

READERS = {
    "/": wafer_pages.show_live,
    "/status": wafer_pages.show_status,
    "/wafers": wafer_pages.show_wafers,
    "/wafers/{id:int}": wafer_pages.show_wafer,
    "/wafers/{id:int}/csv": downloads.send_wafer_csv,
    "/wafers/{id:int}/klarf": downloads.send_wafer_klarf,
    "/stack": wafer_pages.show_stack,
    "/patterns": wafer_pages.show_patterns,
    "/defects": defect_pages.show_gallery,
    "/defects/{id:int}": defect_pages.show_defect,
    "/defects/{id:int}/image": images.send_defect_image,
    "/defects/{id:int}/thumbnail": images.send_thumbnail,
    "/frames": defect_pages.show_frames,
    "/frames/{id:int}": defect_pages.show_frame,
    "/frames/{id:int}/image": images.send_frame_image,
    "/history": defect_pages.show_history,
    "/tune": recipe_pages.show_tuning,
    "/improve": recipe_pages.show_improvement,
    "/recipes/{id:int}/changes": recipe_pages.show_changed_frames,
    "/recipes/{id:int}/labels": downloads.send_labels,
    "/updates/{id:int}": recipe_pages.show_update,
    "/updates/{id:int}/comparison": downloads.send_comparison,
    "/updates/{id:int}/recipe": downloads.send_updated_recipe,
    "/api/defect-ids": api.send_defect_ids,
    "/api/defects": api.send_defects,
}
WRITERS: dict[str, tuple[Callable[[ReviewService, Any], Any], type]] = {
    "/api/judge": (api.judge_defects, api.Judgement),
    "/api/paint": (api.paint_miss, api.Painting),
    "/api/undo": (api.undo_action, api.Undo),
    "/api/classes": (api.add_class, api.NewClass),
    "/api/updates": (api.start_update, UpdateRequest),
    "/api/updates/cancel": (api.cancel_update, api.Cancellation),
}


def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return render_error(request, error.status_code, f"{error.detail}: {request.scope['path'][:200]}")
    if isinstance(error, SimrefError):
        return render_error(request, 404 if isinstance(error, NotFoundError) else 400, str(error))
    if isinstance(error, OverflowError):
        return render_error(request, 400, f"a number in the request is out of range: {error}")
    log.error("%s %r failed: %s", request.method, request.scope["path"], error)
    return render_error(request, 503, f"the review database cannot be used, so nothing was changed: {error}")


def create_app(service: ReviewService, token: str, network: NetworkSettings) -> Starlette:
    routes: list[BaseRoute] = [Route(path, wrap_reader(handler)) for path, handler in READERS.items()]
    routes += [Route(path, wrap_writer(*writer), methods=["POST"]) for path, writer in WRITERS.items()]
    routes.append(Mount("/static", StaticFiles(packages=[("simref.review.web", "static")])))
    app = Starlette(
        routes=routes,
        middleware=[
            Middleware(TrustedHostMiddleware, allowed_hosts=network.list_host_names(), www_redirect=False),
            Middleware(AccessControl, token=token, network=network),
        ],
        exception_handlers=dict.fromkeys(
            (HTTPException, SimrefError, OverflowError, OSError, sqlite3.Error), _handle_error
        ),
        max_body_size=MAX_BODY_BYTES,
    )
    app.state.service = service
    return app


def serve_review(settings: ReviewSettings, network: NetworkSettings, report_url: Callable[[str], None]) -> None:
    """Serve until SIGINT or SIGTERM. `report_url` gets the URL once it can be opened."""
    with closing(ReviewService(settings)) as service, _open_listener(network) as listener:
        token = load_token(service.database.directory)
        config = uvicorn.Config(
            create_app(service, token, network),
            ssl_certfile=network.tls_certificate,
            ssl_keyfile=network.tls_key,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            access_log=False,  # a URL may hold the token
            log_config=None,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_S,
        )
        try:
            config.load()
        except ssl.SSLError as error:
            raise SimrefError(f"--tls-cert and --tls-key must be a matching pair of PEM files: {error}") from error
        server = uvicorn.Server(config)
        # The server's own handlers apply only while it runs, and it then raises the signal again. These must not raise
        # an exception, which could interrupt an import, and leave its lock held while a task's thread waits for it.
        for signal_number in signal.SIGINT, signal.SIGTERM:
            signal.signal(signal_number, lambda *_: setattr(server, "should_exit", True))
        os.nice(NICENESS)  # the threads that start later inherit it
        with service.run_tasks():
            report_url(f"{network.format_url(listener.getsockname()[1])}/?token={token}")
            server.run([listener])


def _open_listener(network: NetworkSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in network.host else socket.AF_INET
    try:
        listener = socket.create_server((network.host, network.port), family=family)
    except OSError as error:
        raise SimrefError(
            f"cannot listen on {network.host}:{network.port}: {error}; set another with --listen"
        ) from error
    # asyncio sets this only on the sockets that it creates. Without it, each response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
