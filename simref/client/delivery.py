"""Sends recorded frames to a daemon, and tracks each one until it has a verdict or must be sent again."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from simref.client.frame_socket import FrameSocket
from simref.client.send_state import FrameKey, FrameRecord, SendState
from simref.client.subscriber import Subscriber
from simref.core.result import Result
from simref.transport import wire

log = logging.getLogger(__name__)

MAX_IN_FLIGHT_FRAMES = 64
# A frame that crashes the daemon also loses the others in flight, so after this many losses a frame is sent alone.
ISOLATION_LOSS_COUNT = 2
MAX_VERDICT_TIMEOUT_S = 3600.0
UNCHECKED_VERDICT = "sent"  # recorded in place of a verdict if there is no subscriber


class OutgoingFrame(NamedTuple):
    path: str
    page: int
    record: FrameRecord
    message: list[wire.MessagePart]


class Delivery:
    """Without a `subscriber`, a frame is done once the socket has accepted it."""

    def __init__(
        self,
        socket: FrameSocket,
        subscriber: Subscriber | None,
        state: SendState,
        verdict_timeout_s: float,
        report_result: Callable[[Result], None],
    ) -> None:
        self.verdict_counts: Counter[str] = Counter()
        self.loss_counts: Counter[FrameKey] = Counter()  # of frames that have no verdict yet
        self.in_flight: dict[FrameKey, OutgoingFrame] = {}  # in the order of sending, without their messages
        self.progress_at = time.monotonic()  # when a frame last had its verdict
        self.connection_number = 0  # of the subscriber's connection, when it was last checked
        self._socket, self._subscriber, self._state, self._report_result = socket, subscriber, state, report_result
        self._initial_timeout_s = self._timeout_s = max(1.0, verdict_timeout_s)
        self._first_frame_since = 0.0
        self._has_out_of_order_result = False
        self._lost_paths: list[str] = []
        self._unjournaled_paths: dict[FrameKey, str] = {}

    @property
    def has_subscriber(self) -> bool:
        return self._subscriber is not None

    @property
    def is_connected(self) -> bool:
        """Whether a result would be received, and no earlier connection has frames that are not yet marked lost."""
        return self._subscriber is None or 0 < self._subscriber.connection_number == self.connection_number

    def is_lost(self, record: FrameRecord) -> bool:
        return not (record.verdict or record.key in self.in_flight or record.key in self._unjournaled_paths)

    def is_in_flight(self, path: str) -> bool:
        return any(frame.path == path for frame in self.in_flight.values())

    def try_send_message(self, message: list[wire.MessagePart]) -> bool:
        """Return whether the message was sent. It is not if its result could be published before the subscription."""
        if not self.is_connected:
            return False
        try:
            self._socket.send_message(message)
        except TimeoutError:
            return False
        return True

    def try_send_frame(self, frame: OutgoingFrame) -> bool:
        keys = [frame.record.key, *self.in_flight]
        is_isolated = bool(self.loss_counts) and any(self.loss_counts[key] >= ISOLATION_LOSS_COUNT for key in keys)
        if len(keys) > (1 if is_isolated else MAX_IN_FLIGHT_FRAMES) or not self.try_send_message(frame.message):
            return False
        if not self._subscriber:
            has_pixels = frame.record.digest and frame.record.condition != "lost"
            self._store_verdict(frame, UNCHECKED_VERDICT if has_pixels else "error")
            return True
        if not self.in_flight:
            self._restart_timeout()
        self.in_flight[frame.record.key] = frame._replace(message=[])
        return True

    def poll_results(self, timeout: float) -> list[str]:
        """Record the results that arrive within `timeout` seconds. Return the files that must be sent again."""
        if not self._subscriber:
            time.sleep(timeout)
            return []
        connection_number = self._subscriber.connection_number
        for result in self._subscriber.receive_available(timeout):
            self._apply_result(result)
        if connection_number and connection_number != self.connection_number:
            # Results that were published while the subscriber was disconnected never arrive.
            self.connection_number = connection_number
            self._mark_lost(list(self.in_flight), "the daemon's connection was lost")
            self._release_unjournaled_paths()
        elif connection_number and self.in_flight and time.monotonic() > self._first_frame_since + self._timeout_s:
            self._expire_frames()
        lost_paths, self._lost_paths = self._lost_paths, []
        return lost_paths

    def _apply_result(self, result: Result) -> None:
        if result.seq is None:
            return
        if result.verdict == "missed":
            seqs = range(result.seq, result.seq + (result.count or 1))
            # A frame that has been lost before has already been sent again, and this result describes the earlier loss.
            keys = [key for key in self.in_flight if key[:2] == (result.source, result.run) and key.seq in seqs]
            self._mark_lost([key for key in keys if key not in self.loss_counts], "the daemon reported them missed")
        elif (key := FrameKey(str(result.source), str(result.run), result.seq)) in self.in_flight:
            if key == next(iter(self.in_flight)):
                self._restart_timeout()
            else:
                self._has_out_of_order_result = True
            frame, self._timeout_s = self.in_flight.pop(key), self._initial_timeout_s
            self.loss_counts.pop(key, None)
            if result.journaled is False:  # the daemon loses it if it stops before its disk has space
                self._unjournaled_paths[key], self.progress_at = frame.path, time.monotonic()
            else:
                self._store_verdict(frame, result.verdict)
                self._release_unjournaled_paths()
            self._report_result(result)

    def _store_verdict(self, frame: OutgoingFrame, verdict: str) -> None:
        frame.record.verdict, self.progress_at = verdict, time.monotonic()
        self._state.store_frame(frame.path, frame.page, frame.record)
        self.verdict_counts[verdict] += 1

    def _release_unjournaled_paths(self) -> None:
        self._lost_paths += self._unjournaled_paths.values()
        self._unjournaled_paths.clear()

    def _restart_timeout(self) -> None:
        self._first_frame_since, self._has_out_of_order_result = time.monotonic(), False

    def _expire_frames(self) -> None:
        first_key, reason = next(iter(self.in_flight)), f"no verdict arrived within {math.ceil(self._timeout_s)} s"
        if self._has_out_of_order_result or self.loss_counts[first_key] >= ISOLATION_LOSS_COUNT:
            self._mark_lost([first_key], reason)
        else:  # the daemon may only be stalled, so the frames' loss counts do not increase
            self._mark_lost(list(self.in_flight), reason, increment=0)
            self._timeout_s = min(2 * self._timeout_s, max(self._initial_timeout_s, MAX_VERDICT_TIMEOUT_S))

    def _mark_lost(self, keys: list[FrameKey], reason: str, increment: int = 1) -> None:
        if keys:
            log.warning("sending %d frame(s) again: %s", len(keys), reason)
            self._restart_timeout()
        for key in keys:
            self.loss_counts[key] += increment
            self._lost_paths.append(self.in_flight.pop(key).path)
