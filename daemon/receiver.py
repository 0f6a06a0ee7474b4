"""Reads messages into the work queue, and applies backpressure by not reading while the queue is full."""

import logging
import threading
import time

import zmq
from zmq.utils.monitor import recv_monitor_message

from simref.core.errors import FrameError
from simref.daemon.config import MB, Config
from simref.daemon.message import OVERHEAD_BYTES, QueuedMessage
from simref.daemon.work_queue import WorkQueue
from simref.journal.schema import make_run_key
from simref.transport import wire
from simref.transport.keys import Keys

log = logging.getLogger(__name__)

RECEIVE_HIGH_WATER_MARK = 8  # messages that ZeroMQ buffers for each peer
HARD_LIMIT_FACTOR = 4  # times max_frame_mb: ZeroMQ drops the connection instead of buffering a larger part
MAX_BURST_MESSAGES = 32
POLL_TIMEOUT_S = 0.2
# How much is still read after a stop request. It exceeds what a sender's buffers and the kernel's hold.
DRAIN_BYTES, DRAIN_MESSAGES = 64 * MB, 4 * RECEIVE_HIGH_WATER_MARK


class Receiver:
    def __init__(self, context: zmq.Context, config: Config, keys: Keys | None, queue: WorkQueue) -> None:
        self.stop_event = threading.Event()
        self.last_message_at = time.monotonic()
        self._queue = queue
        self._endpoint = config.frames_endpoint
        self._max_frame_bytes = int(config.max_frame_mb * MB)
        self._disconnected = False
        self._last_warning_at = 0.0
        self._keys = keys
        # Unlike SUB, XSUB still delivers the messages that were in transit when it unsubscribed.
        self._is_subscriber = self._endpoint.pattern == "sub"
        self._socket = context.socket(zmq.XSUB if self._is_subscriber else zmq.PULL)
        self._socket.rcvhwm = RECEIVE_HIGH_WATER_MARK
        self._socket.maxmsgsize = HARD_LIMIT_FACTOR * max(self._max_frame_bytes, wire.MAX_HEADER_BYTES)
        events = 0 if self._endpoint.binds else zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        self._monitor = self._socket.get_monitor_socket(events)
        self._endpoint.attach_socket(self._socket, keys)
        if self._is_subscriber:
            self._socket.send(b"\x01")

    def run(self) -> None:
        while not self.stop_event.is_set():
            messages = self._receive_burst()
            if not self._endpoint.binds:
                self._maintain_connection(is_idle=messages == [])
        # Writing to a sender that has already closed resets the connection, so its last frames are read first.
        self._drain_socket()
        if self._is_subscriber:
            self._socket.send(b"\x00")  # unsubscribe, so that simref.client holds its frames for the next daemon
            self._drain_socket()
        self._monitor.close()
        self._socket.close()
        self._queue.close()

    def _receive_burst(self) -> list[QueuedMessage] | None:
        """Queue and return the available messages: [] if the poll timed out, and None if the queue stayed full."""
        free_bytes = self._queue.wait_for_capacity(POLL_TIMEOUT_S)
        if not free_bytes:
            return None
        messages: list[QueuedMessage] = []
        if self._socket.poll(int(POLL_TIMEOUT_S * 1000)):
            while free_bytes > 0 and len(messages) < MAX_BURST_MESSAGES and (parts := self._receive_parts()):
                messages.append(self._parse_message(parts))
                free_bytes -= messages[-1].size_bytes
            self._queue.put_messages(messages)
            self.last_message_at = time.monotonic()
        return messages

    def _receive_parts(self) -> list[memoryview]:
        # zmq.Frame.more avoids the socket option look-up that recv_multipart makes for each part.
        try:
            parts = [self._socket.recv(zmq.DONTWAIT, copy=False)]
        except zmq.Again:
            return []
        while parts[-1].more:
            parts.append(self._socket.recv(copy=False))
        return [part.buffer for part in parts]

    def _parse_message(self, parts: list[memoryview]) -> QueuedMessage:
        identity: wire.FrameIdentity
        payload: wire.MessagePart
        try:
            identity, payload, rejection_reason = wire.read_header(parts, self._max_frame_bytes), parts[2], None
        except FrameError as error:
            identity, payload, rejection_reason = wire.recover_identity(parts), b"", str(error)
        run_key = None
        if identity.source is not None and identity.run is not None and not (rejection_reason and identity.seq is None):
            run_key = make_run_key(identity.source, identity.run)
        header_bytes = min(len(parts[1]), wire.MAX_HEADER_BYTES) if len(parts) > 1 else 0
        size_bytes = OVERHEAD_BYTES + len(payload) + 32 * header_bytes  # JSON can expand 32-fold as Python objects
        return QueuedMessage(identity, run_key, size_bytes, time.monotonic(), payload, rejection_reason)

    def _maintain_connection(self, is_idle: bool) -> None:
        """Reconnect after a disconnect event that no retry event follows.

        ZeroMQ does not reconnect by itself after an oversized part or a rejected handshake.
        """
        if is_idle and self._disconnected and not self._monitor.poll(0):
            if self._last_warning_at < self.last_message_at:  # warn once, however long the keys stay wrong
                log.warning("reconnecting to %s after an oversized message or a CURVE key mismatch", self._endpoint)
                self._last_warning_at = time.monotonic()
            self._socket.disconnect(self._endpoint.address)
            self._endpoint.attach_socket(self._socket, self._keys)
            self._disconnected = False
        while self._monitor.poll(0):
            self._disconnected = recv_monitor_message(self._monitor)["event"] == zmq.EVENT_DISCONNECTED

    def _drain_socket(self) -> None:
        byte_count = message_count = 0
        while (byte_count < DRAIN_BYTES or message_count < DRAIN_MESSAGES) and (
            messages := self._receive_burst()
        ) != []:
            byte_count += sum(message.size_bytes for message in messages or ())
            message_count += len(messages or ())
