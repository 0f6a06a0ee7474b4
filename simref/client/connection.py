"""The socket lifecycle that `Sender` and `Subscriber` share."""

from typing import Self

import zmq

from simref.core.errors import SimrefError
from simref.transport.connection_monitor import ConnectionMonitor
from simref.transport.endpoints import Endpoint
from simref.transport.keys import Keys


def convert_timeout_to_ms(timeout: float | None) -> int:
    """Convert seconds to a ZeroMQ timeout: milliseconds, or -1 (infinite) for None."""
    return -1 if timeout is None else round(timeout * 1000)


class Connection:
    """Owns one ZeroMQ socket. A subclass sets the socket's options, then calls `_attach_socket`."""

    def __init__(self, endpoint: Endpoint, socket_type: int, keys: Keys | None, insecure: bool) -> None:
        endpoint.validate_security(keys is not None, insecure)
        if keys and not keys.server:
            raise SimrefError("keys lacks the daemon's public key; use Keys.load(secret_file, server_file)")
        self.endpoint = endpoint
        # The context is not shared, because only terminating a context waits for unsent messages.
        self._socket = zmq.Context().socket(socket_type)
        self._socket.linger = 0
        self._monitor = ConnectionMonitor(self._socket, endpoint)

    def _attach_socket(self, keys: Keys | None) -> None:
        try:
            self.endpoint.attach_socket(self._socket, keys)
        except BaseException:
            self._close_without_flush()
            raise

    def _close_without_flush(self) -> None:
        if not self._socket.closed:
            self._monitor.close_socket(self._socket, flush_timeout=0)

    def close(self) -> None:
        self._close_without_flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
