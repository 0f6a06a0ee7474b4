"""Parses ZeroMQ addresses with a prefix such as `pull+bind:`, and binds or connects sockets to them."""

import ipaddress
import re
from dataclasses import dataclass

import zmq

from simref.core.errors import SimrefError
from simref.transport.keys import Keys

DEFAULT_FRAMES_ADDRESS = "tcp://127.0.0.1:5555"
DEFAULT_RESULTS_ADDRESS = "tcp://127.0.0.1:5556"

_ENDPOINT_REGEX = re.compile(r"(?:(\w+)\+(\w+):)?(tcp://(.+):(\d{1,5})|ipc://.+)")


@dataclass(frozen=True, slots=True)
class Endpoint:
    pattern: str  # pub, sub, push or pull
    binds: bool
    address: str
    host: str | None  # None for ipc://

    @classmethod
    def parse(cls, text: str, default_prefix: str) -> Endpoint:
        """Parse `text`. `default_prefix` applies if it has no prefix, and sets the direction: receive or send."""
        valid_patterns = ("sub", "pull") if default_prefix.startswith(("sub", "pull")) else ("pub", "push")
        match = _ENDPOINT_REGEX.fullmatch(text)
        if not match or (match[5] and not 0 < int(match[5]) < 65_536):
            raise SimrefError(
                f"endpoint {text!r} is not tcp://HOST:PORT or ipc://PATH,"
                f" with an optional prefix such as {default_prefix}:"
            )
        pattern, mode = (match[1], match[2]) if match[1] else default_prefix.split("+")
        if pattern not in valid_patterns or mode not in ("bind", "connect"):
            valid_prefixes = ", ".join(f"{name}+bind:, {name}+connect:" for name in valid_patterns)
            raise SimrefError(f"endpoint {text!r} has an invalid prefix for this socket; use one of {valid_prefixes}")
        return cls(pattern, mode == "bind", match[3], match[4])

    def __str__(self) -> str:
        return f"{self.pattern}+{'bind' if self.binds else 'connect'}:{self.address}"

    @property
    def is_local(self) -> bool:
        if self.host in (None, "localhost", "lo"):
            return True
        try:
            return ipaddress.ip_address(str(self.host).strip("[]")).is_loopback
        except ValueError:
            return False

    def validate_security(self, encrypted: bool, insecure: bool) -> None:
        """Raise SimrefError if the address is not local, unless `encrypted` or `insecure` is set."""
        if not (self.is_local or encrypted or insecure):
            raise SimrefError(
                f"{self.address} is not a loopback address, so it needs CURVE keys (see `simref keygen --help`);"
                " on a trusted network, pass --insecure to disable this check"
            )

    def attach_socket(self, socket: zmq.Socket, keys: Keys | None) -> None:
        """Bind or connect `socket`. Its other options must be set before this call."""
        # TCP keepalive, because ZMTP heartbeats abort the process when a receiver stalls at its high-water mark.
        socket.tcp_keepalive = 1
        socket.tcp_keepalive_idle = 30
        socket.tcp_keepalive_intvl = 10
        socket.tcp_keepalive_cnt = 3
        socket.ipv6 = "[" in (self.host or "")
        if keys:
            socket.curve_publickey, socket.curve_secretkey = keys.public, keys.secret
            if keys.server:
                socket.curve_serverkey = keys.server
            else:
                socket.curve_server = True
        try:
            if self.binds:
                # zmq_bind does not resolve host names.
                socket.bind(self.address.replace("tcp://localhost:", "tcp://127.0.0.1:"))
            else:
                socket.connect(self.address)
        except zmq.ZMQError as error:
            cause = zmq.strerror(error.errno or 0)
            raise SimrefError(
                f"cannot open {self}: {cause}; check the address, and that only one peer binds it"
            ) from error
