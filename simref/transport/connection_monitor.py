"""Tracks the connections of a ZeroMQ socket, and disconnects peers whose host has stopped responding.

TCP keepalive does not run while data is unacknowledged. ZMQ_TCP_MAXRT (TCP_USER_TIMEOUT) covers that case, but Linux
also applies it to a zero window, so it would disconnect a daemon that applies backpressure. The kernel of a stalled
daemon still responds to window probes, so this module times out only on a host that responds to nothing.
"""

import logging
import math
import socket
import threading
import time
from contextlib import suppress

import zmq
from zmq.utils.monitor import recv_monitor_message

from simref.transport import tcp_status
from simref.transport.endpoints import Endpoint

log = logging.getLogger(__name__)

# Over the 30 s between a daemon's keepalive probes, so that one lost window probe cannot cause a disconnect.
PEER_TIMEOUT_S = 45
CHECK_INTERVAL_S = 1.0
FLUSH_CHECK_INTERVAL_S = 0.005
LINGER_MARGIN_MS = 100

_CONNECT_EVENTS = zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED
_EVENTS = _CONNECT_EVENTS | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_MONITOR_STOPPED


class _TcpPeer:
    """Owns a duplicate of a connection's descriptor, which stays valid after ZeroMQ closes its own."""

    def __init__(self, descriptor: int) -> None:
        self.connection = socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM)  # fits IPv4 addresses too
        self._received_segment_count = 0
        self._last_responsive_at = time.monotonic()

    def measure_unresponsive_s(self) -> float:
        status = tcp_status.read_tcp_status(self.connection)
        if not status.is_awaiting_response or status.received_segment_count != self._received_segment_count:
            self._received_segment_count, self._last_responsive_at = status.received_segment_count, time.monotonic()
        return time.monotonic() - self._last_responsive_at if status.is_established else 0.0


class ConnectionMonitor:
    """Create it before `zmq_socket` is attached. Close that socket through `close_socket`, or call `stop` first.

    It reads the socket's events on its own thread, because ZeroMQ's I/O thread blocks once 2,000 are unread.
    """

    def __init__(self, zmq_socket: zmq.Socket, endpoint: Endpoint) -> None:
        self.handshake_event = threading.Event()  # set by the first successful handshake
        self.connection_number = 0  # the count of successful handshakes, or 0 while no connection has had one
        self._handshake_count = 0
        self._endpoint = endpoint
        self._descriptors: set[int] = set()
        self._tcp_peers: dict[int, _TcpPeer] = {}  # by ZeroMQ's descriptor; empty for ipc://, and except on Linux
        self._event_socket = zmq_socket.get_monitor_socket(_EVENTS)
        self._thread = threading.Thread(target=self._run, name="simref-connection-monitor", daemon=True)
        self._thread.start()

    @property
    def is_connected(self) -> bool:
        return bool(self._descriptors)

    def stop(self, zmq_socket: zmq.Socket) -> None:
        """Stop monitoring a socket whose context is shared. The caller then closes it."""
        self._stop_thread(zmq_socket)
        self._close_peers()

    def _stop_thread(self, zmq_socket: zmq.Socket) -> None:
        zmq_socket.disable_monitor()
        self._thread.join()

    def _close_peers(self) -> None:
        for peer in self._tcp_peers.values():
            peer.connection.close()

    def close_socket(self, zmq_socket: zmq.Socket, flush_timeout: float | None) -> bool:
        """Close `zmq_socket` and its context. Return whether its messages were flushed in `flush_timeout` seconds."""
        self._stop_thread(zmq_socket)
        deadline = time.monotonic() + (math.inf if flush_timeout is None else flush_timeout)
        # ZeroMQ does not report that its linger period expired, so that period ends after the deadline.
        linger_ms = -1 if flush_timeout is None else round(flush_timeout * 1000) + LINGER_MARGIN_MS
        zmq_socket.close(0 if flush_timeout == 0 else linger_ms)
        terminating_thread = threading.Thread(target=zmq_socket.context.term, daemon=True)
        terminating_thread.start()
        try:
            is_flushed = self._wait_for_flush(terminating_thread, deadline)
            terminating_thread.join()
            return is_flushed
        finally:
            self._close_peers()

    def _wait_for_flush(self, terminating_thread: threading.Thread, deadline: float) -> bool:
        # Context termination waits only until the kernel has the data, which it discards if the stall continues.
        while time.monotonic() < deadline:
            self._disconnect_unresponsive_peers()
            if not terminating_thread.is_alive():
                statuses = [tcp_status.read_tcp_status(peer.connection) for peer in self._tcp_peers.values()]
                unflushed = [status for status in statuses if status.unacknowledged_bytes]
                if not any(status.is_established for status in unflushed):
                    return not unflushed
            time.sleep(FLUSH_CHECK_INTERVAL_S)
        return False

    def _run(self) -> None:
        with self._event_socket:
            is_running = True
            while is_running:
                self._event_socket.poll(round(CHECK_INTERVAL_S * 1000))
                # All events come first, because the descriptor of a closed connection may now be an unrelated file's.
                is_running = self._read_events()
                if self._endpoint.host and tcp_status.IS_SUPPORTED:
                    for descriptor in self._descriptors - self._tcp_peers.keys():
                        with suppress(OSError):  # closed since; its event follows
                            self._tcp_peers[descriptor] = _TcpPeer(descriptor)
                self._disconnect_unresponsive_peers()

    def _read_events(self) -> bool:
        """Apply all pending events. Return False after the last one."""
        while self._event_socket.poll(0):
            message = recv_monitor_message(self._event_socket)
            event, descriptor = message["event"], int(message["value"])
            if event == zmq.EVENT_MONITOR_STOPPED:
                return False
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._handshake_count += 1
                self.connection_number = self._handshake_count
                self.handshake_event.set()
            elif event & _CONNECT_EVENTS:
                self._descriptors.add(descriptor)
            else:
                self._descriptors.discard(descriptor)
                if not self._descriptors:
                    self.connection_number = 0
                if peer := self._tcp_peers.pop(descriptor, None):
                    peer.connection.close()
        return True

    def _disconnect_unresponsive_peers(self) -> None:
        for peer in self._tcp_peers.values():
            with suppress(OSError):  # already disconnected
                if peer.measure_unresponsive_s() > PEER_TIMEOUT_S:
                    log.warning(
                        "disconnecting %s from %s: no TCP response for %g s; the messages in transit to it are lost",
                        peer.connection.getpeername()[0],
                        self._endpoint,
                        PEER_TIMEOUT_S,
                    )
                    peer.connection.shutdown(socket.SHUT_RDWR)  # ZeroMQ handles this like the peer's own close
