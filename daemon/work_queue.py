"""Holds every message from its receipt until its result is published. Thread-safe."""

import threading
import time
from collections import OrderedDict, deque

from simref.daemon.message import QueuedMessage


class WorkQueue:
    """A queue that is bounded in bytes, serves sources round-robin, and returns each source's messages in order.

    Because the order is preserved, a gap in `seq` means a loss, and one hung worker is detected as a stall.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.message_count = 0
        self._pending_by_source: OrderedDict[str | None, deque[QueuedMessage]] = OrderedDict()
        self._new_messages: list[QueuedMessage] = []
        self._receipt_times: dict[int, float] = {}  # by the id of each unreleased message, oldest first
        self._finished_batches: dict[int, list[QueuedMessage]] = {}
        self._next_take_index = self._next_collect_index = 0
        self._last_progress_at = time.monotonic()
        self._closed = False
        self._lock = threading.Lock()
        self._has_capacity, self._has_work, self._has_results = (threading.Condition(self._lock) for _ in range(3))

    def wait_for_capacity(self, timeout: float) -> int:
        """Return the free bytes, or 0 on timeout. While any byte is free, a message of any size is accepted."""
        with self._lock:
            self._has_capacity.wait_for(lambda: self.used_bytes < self.limit_bytes, timeout)
            return max(0, self.limit_bytes - self.used_bytes)

    def put_messages(self, messages: list[QueuedMessage]) -> None:
        with self._lock:
            if not self.message_count:
                self._last_progress_at = time.monotonic()
            for message in messages:
                self._pending_by_source.setdefault(message.identity.source, deque()).append(message)
                self.used_bytes += message.size_bytes
                self._receipt_times[id(message)] = message.received_at
            self._new_messages += messages
            self.message_count += len(messages)
            self._has_work.notify(len(messages))

    def take_batch(self, max_count: int) -> tuple[int, list[QueuedMessage]] | None:
        """Wait for messages, and return them with a batch index for `finish_batch`; None once closed and empty."""
        with self._lock:
            while not self._pending_by_source:
                if self._closed:
                    return None
                self._has_work.wait()
            messages: list[QueuedMessage] = []
            while self._pending_by_source and len(messages) < max_count:
                source, pending = self._pending_by_source.popitem(last=False)
                messages.append(pending.popleft())
                if pending:
                    self._pending_by_source[source] = pending
            self._next_take_index += 1
            return self._next_take_index - 1, messages

    def finish_batch(self, batch_index: int, messages: list[QueuedMessage]) -> None:
        with self._lock:
            self._finished_batches[batch_index] = messages
            if batch_index == self._next_collect_index:
                self._has_results.notify()

    def collect_finished(self, target_count: int, timeout: float) -> tuple[list[QueuedMessage], list[QueuedMessage]]:
        """Return the finished messages, and the messages that were queued since the last call.

        Finished messages are returned in whole batches, until there are `target_count`.
        """
        with self._lock:
            if self._next_collect_index not in self._finished_batches:
                self._has_results.wait(timeout)
            messages: list[QueuedMessage] = []
            while self._next_collect_index in self._finished_batches and len(messages) < target_count:
                messages += self._finished_batches.pop(self._next_collect_index)
                self._next_collect_index += 1
            new_messages, self._new_messages = self._new_messages, []
            return messages, new_messages

    def release_messages(self, messages: list[QueuedMessage]) -> None:
        """Free the capacity of `messages`, whose results have been published."""
        with self._lock:
            for message in messages:
                self.used_bytes -= message.size_bytes
                del self._receipt_times[id(message)]
            self.message_count -= len(messages)
            self._last_progress_at = time.monotonic()
            self._has_capacity.notify()

    def close(self) -> None:
        """Signal that `put_messages` will not be called again."""
        with self._lock:
            self._closed = True
            self._has_work.notify_all()

    @property
    def is_drained(self) -> bool:
        return self._closed and not self.message_count

    def get_oldest_receipt_time(self) -> float:
        """Return the `time.monotonic()` before which every queued message has been released."""
        with self._lock:
            return next(iter(self._receipt_times.values()), time.monotonic())

    def get_stall_seconds(self) -> float:
        """Return how long messages have been queued with no result published; 0 if the queue is empty."""
        with self._lock:
            return time.monotonic() - self._last_progress_at if self.message_count else 0.0
