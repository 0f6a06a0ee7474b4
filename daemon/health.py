"""The HTTP endpoints: /metrics, /healthz and /readyz."""

import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from simref.core.errors import SimrefError


class _RequestHandler(WSGIRequestHandler):
    timeout = 10  # seconds; an idle client must not hold its thread indefinitely

    def log_message(self, format: str, *args: Any) -> None:
        """Disable the access log, which every scrape would add to."""


@contextmanager
def serve_health_endpoints(
    address: tuple[str, int], registry: CollectorRegistry, checks: dict[str, Callable[[], str | None]]
) -> Iterator[None]:
    """`checks` maps a URL path to a function that returns a failure message, or None if the check passes."""
    metrics_app = make_wsgi_app(registry)

    def handle_request(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        if path == "/metrics":
            return metrics_app(environ, start_response)
        if path not in checks:
            status, body = "404 Not Found", f"try /metrics, {', '.join(checks)}"
        elif failure_message := checks[path]():
            status, body = "503 Service Unavailable", failure_message
        else:
            status, body = "200 OK", "ok"
        start_response(status, [("Content-Type", "text/plain; charset=utf-8")])
        return [f"{body}\n".encode()]

    class Server(ThreadingWSGIServer):
        address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET

    try:
        server = Server(address, _RequestHandler)
    except OSError as error:
        raise SimrefError(
            f"cannot serve metrics on {address[0]}:{address[1]}: {error.strerror}; set another with --metrics"
        ) from error
    server.set_app(handle_request)
    threading.Thread(target=server.serve_forever, args=(0.1,), name="health", daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()
