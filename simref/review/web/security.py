"""Decides who may connect: the listening address, the token, and the origin of each request."""

import hashlib
import ipaddress
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlencode, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from simref.core.errors import SimrefError
from simref.review.web.responses import render_error, render_template

TOKEN_FILE_NAME = "token"
MIN_TOKEN_LENGTH = 16
COOKIE_MAX_AGE_S = 30 * 86_400
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
    " connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "private, no-cache",
}


@dataclass(frozen=True, kw_only=True)
class NetworkSettings:
    host: str
    port: int
    tls_certificate: Path | None = None
    tls_key: Path | None = None
    proxy_url: str | None = None  # the URL of a reverse proxy that provides TLS
    host_names: Sequence[str] = ()

    def __post_init__(self) -> None:
        if bool(self.tls_certificate) != bool(self.tls_key):
            raise SimrefError("--tls-cert and --tls-key go together; pass both")
        if self.proxy_url is not None:
            url = urlsplit(self.proxy_url)
            if url.scheme != "https" or not url.hostname or url.path not in ("", "/") or url.query or url.username:
                raise SimrefError(f"--proxy-url is {self.proxy_url!r}, but it must be like https://review.example.com")
        if bad_names := [name for name in self.host_names if "*" in name or not name]:
            raise SimrefError(f"--host-name is {bad_names[0]!r}, but it must be one name, such as review.example.com")
        if not (self.is_loopback or self.is_encrypted):
            raise SimrefError(
                f"--listen {self.host} is not a loopback address, so the token and the images would cross the network "
                "in clear; pass --tls-cert and --tls-key, or --proxy-url if a proxy provides TLS"
            )

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def is_encrypted(self) -> bool:
        return bool(self.tls_certificate or self.proxy_url)

    def list_host_names(self) -> list[str]:
        """Return the names that a request's Host header may have. The first is the one to print."""
        own_name = socket.gethostname() if self.host in ("0.0.0.0", "::") else self.host
        names = [*self.host_names, own_name, *filter(None, [urlsplit(self.proxy_url or "").hostname])]
        return [*(f"[{name.strip('[]')}]" if ":" in name else name for name in names), *LOOPBACK_NAMES]

    def format_url(self, port: int) -> str:
        scheme = "https" if self.tls_certificate else "http"
        return self.proxy_url.rstrip("/") if self.proxy_url else f"{scheme}://{self.list_host_names()[0]}:{port}"


def load_token(database_directory: Path) -> str:
    """Return the database's token, which is created once so that links and bookmarks outlive a restart."""
    path = database_directory / TOKEN_FILE_NAME
    if not path.exists() or not path.stat().st_size:
        path.touch(mode=0o600)
        path.write_text(f"{secrets.token_urlsafe(24)}\n")
    token = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    if len(token) < MIN_TOKEN_LENGTH or quote(token) != token:
        raise SimrefError(f"{path} must hold {MIN_TOKEN_LENGTH} or more letters and digits; delete it for a new token")
    return token


class AccessControl:
    """ASGI middleware. A request needs the token, and a write must also come from one of our own pages."""

    def __init__(self, app: ASGIApp, token: str, network: NetworkSettings) -> None:
        self._app, self._token, self._network = app, token, network
        # Cookies are shared between the ports of a host, so each database has its own name.
        self._cookie_name = f"simref-{hashlib.sha256(token.encode()).hexdigest()[:8]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await (self._intercept_request(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _is_token(self, text: str | None) -> bool:
        return secrets.compare_digest((text or "").strip().encode(errors="replace"), self._token.encode())

    def _intercept_request(self, request: Request) -> Response | None:
        is_read, path = request.method in ("GET", "HEAD"), request.scope["path"]
        if is_read and path.startswith("/static/"):
            return None
        other_parameters = [item for item in request.query_params.multi_items() if item[0] != "token"]
        if is_read and self._is_token(request.query_params.get("token")):
            return self._sign_in(path, other_parameters)
        has_bearer_token = self._is_token(request.headers.get("authorization", "").removeprefix("Bearer "))
        if not (has_bearer_token or self._is_token(request.cookies.get(self._cookie_name))):
            if not is_read or path.startswith("/api/"):
                return render_error(
                    request, 401, "the token is missing or wrong; open the URL that simref review printed"
                )
            is_wrong = "token" in request.query_params
            return render_template("sign_in.html", 401, parameters=other_parameters, is_wrong=is_wrong)
        origin = request.headers.get("origin")
        if not (is_read or (has_bearer_token if origin is None else self._is_own_origin(request, origin))):
            return render_error(request, 403, f"the request's Origin is {origin!r}, which is not this application")
        return None

    def _is_own_origin(self, request: Request, origin: str) -> bool:
        proxy_url = (self._network.proxy_url or "").rstrip("/").removesuffix(":443")
        return origin.lower() in filter(
            None, (f"{request.url.scheme}://{request.url.netloc}".lower(), proxy_url.lower())
        )

    def _sign_in(self, path: str, parameters: list[tuple[str, str]]) -> Response:
        """Move the token from the URL to a cookie, so that the address bar can be shared."""
        target = f"/{quote(path.lstrip('/'))}" + (f"?{urlencode(parameters)}" if parameters else "")
        response = RedirectResponse(target, 303)
        # Lax, so that a colleague's link opens from an e-mail.
        response.set_cookie(
            self._cookie_name,
            self._token,
            COOKIE_MAX_AGE_S,
            secure=self._network.is_encrypted,
            httponly=True,
            samesite="lax",
        )
        return response
