"""The sending end of a frame stream: messages with backpressure, and a flush when it closes."""

import math
import time

import zmq

from simref.client.connection import Connection
from simref.transport import wire
from simref.transport.endpoints import Endpoint
from simref.transport.keys import Keys

SEND_BUFFER_FRAMES = 8
RETRY_INTERVAL_MS = 100  # a blocked send rechecks its deadline, its connections and its subscriptions this often
MIN_FLUSH_TIMEOUT_S = 1.0  # a flush takes a round trip and a delayed ACK, even if the daemon is idle


class FrameSocket(Connection):
    """Blocks instead of dropping a message, for up to `timeout` seconds. It knows nothing of runs."""

    def __init__(self, endpoint: str, *, timeout: float | None, keys: Keys | None, insecure: bool) -> None:
        parsed_endpoint = Endpoint.parse(endpoint, "pub+bind")
        self._is_publisher = parsed_endpoint.pattern == "pub"
        super().__init__(parsed_endpoint, zmq.XPUB if self._is_publisher else zmq.PUSH, keys, insecure)
        self._timeout = timeout
        self._retry_interval_ms = (
            RETRY_INTERVAL_MS if timeout is None else min(RETRY_INTERVAL_MS, round(timeout * 1000))
        )
        self._subscription_count = 0
        self._socket.sndhwm = SEND_BUFFER_FRAMES
        self._socket.sndtimeo = self._retry_interval_ms
        self._socket.immediate = True  # otherwise a connecting socket queues frames while no daemon is connected
        if self._is_publisher:
            self._socket.xpub_nodrop = True
            self._socket.xpub_manual = True  # otherwise a frame is dropped if the daemon unsubscribes during its send
        self._attach_socket(keys)

    def send_message(self, message: list[wire.MessagePart], waits_for_connection: bool = True) -> None:
        """Raises TimeoutError if the message was not sent."""
        deadline = time.monotonic() + (math.inf if self._timeout is None else self._timeout)
        while waits_for_connection or self._monitor.is_connected:
            try:
                if self._is_publisher:
                    self._wait_for_subscriber()
                self._socket.send_multipart(message)
                return
            except zmq.Again:
                if time.monotonic() >= deadline:
                    raise TimeoutError(
                        f"no daemon accepted a frame on {self.endpoint} within {self._timeout:g} s;"
                        " check that one is running, with matching --frames and keys"
                    ) from None
        raise TimeoutError(f"no daemon is connected on {self.endpoint}")

    def _wait_for_subscriber(self) -> None:
        # An XPUB socket with no subscribers drops messages, even with XPUB_NODROP.
        while self._socket.poll(0 if self._has_subscriber() else self._retry_interval_ms):
            event = self._socket.recv()
            is_subscribe, topic = event[:1] == b"\x01", event[1:]
            self._socket.set(zmq.SUBSCRIBE if is_subscribe else zmq.UNSUBSCRIBE, topic)
            self._subscription_count = max(0, self._subscription_count + (1 if is_subscribe else -1))
        if not self._has_subscriber():
            raise zmq.Again

    def _has_subscriber(self) -> bool:
        # ZeroMQ reports that a killed daemon has unsubscribed only after several calls, and drops a message meanwhile.
        return self._subscription_count > 0 and self._monitor.is_connected

    def flush_and_close(self, timeout: float | None) -> None:
        """Raises TimeoutError unless the daemon's host receives every queued message within `timeout` seconds."""
        flush_timeout = None if timeout is None else max(timeout, MIN_FLUSH_TIMEOUT_S)
        if not self._monitor.close_socket(self._socket, flush_timeout):
            limit = "" if flush_timeout is None else f" within {flush_timeout:g} s"
            raise TimeoutError(
                f"the daemon on {self.endpoint} disconnected, or did not accept the run's last frames{limit};"
                " send those without a verdict again"
            )
