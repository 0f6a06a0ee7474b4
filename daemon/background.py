"""Work that follows a verdict, on threads of its own. It can neither delay a verdict nor stop the daemon."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from simref.core.result import Result
from simref.daemon.message import OVERHEAD_BYTES, ResultCallback
from simref.daemon.throttled_log import ThrottledLog

log = logging.getLogger(__name__)

DRAIN_TIMEOUT_S = 16.0  # for each thread; their sum is below the unit's TimeoutStopSec


class BackgroundQueue:
    """Tasks that hold pixels until they have run. It refuses tasks beyond `limit_bytes`, and never blocks."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes, self._used_bytes = limit_bytes, 0
        self._tasks: deque[tuple[ResultCallback, Result, int]] = deque()
        self._lock = threading.Lock()

    def reserve_task(self, task: ResultCallback, size_bytes: int) -> ResultCallback | None:
        """Return a function that queues `task` with the published result, or None if the queue is full.

        The function must be called exactly once. While any byte is free, a task of any size is accepted.
        """
        size_bytes += OVERHEAD_BYTES
        with self._lock:
            if self._used_bytes >= self._limit_bytes:
                return None
            self._used_bytes += size_bytes
        return lambda result: self._tasks.append((task, result, size_bytes))

    def run_next_task(self) -> bool:
        """Return False if there is no task. Only one thread may call this."""
        if not self._tasks:
            return False
        task, result, size_bytes = self._tasks.popleft()
        try:
            task(result)
        finally:
            with self._lock:
                self._used_bytes -= size_bytes
        return True


@contextmanager
def run_in_background(name: str, run_step: Callable[[], bool], interval_s: float) -> Iterator[None]:
    """Call `run_step` repeatedly, and wait for `interval_s` whenever it returns False, which means that it is idle.

    On exit, it is called until it is idle, or for DRAIN_TIMEOUT_S.
    """
    stop_event, error_log, deadline = threading.Event(), ThrottledLog(log), math.inf

    def run_steps() -> None:
        while time.monotonic() < deadline:
            is_stopping = stop_event.is_set()
            try:
                if run_step():
                    continue
            except Exception as error:
                error_log.log_error("the %s thread failed, and will try again: %r", name, error)
            if is_stopping:
                return
            stop_event.wait(interval_s)

    thread = threading.Thread(target=run_steps, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        deadline = time.monotonic() + DRAIN_TIMEOUT_S / 2  # the other half is for the step that is then running
        stop_event.set()
        thread.join(DRAIN_TIMEOUT_S)
        if thread.is_alive():
            log.warning("the %s thread did not finish within %g s", name, DRAIN_TIMEOUT_S)
