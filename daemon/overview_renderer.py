"""Renders each result's overview, which takes most of the thumbnails' time, after its verdict has been published.

The mask and the close-ups are committed with the verdict, because a KLARF needs them even after a crash.
"""

import logging
from queue import SimpleQueue

import msgspec

from simref.core.frame import Frame
from simref.core.result import Result
from simref.daemon.background import BackgroundQueue
from simref.daemon.config import MB
from simref.daemon.message import ResultCallback
from simref.daemon.throttled_log import ThrottledLog
from simref.reporting.thumbnails import Thumbnails, render_overview

log = logging.getLogger(__name__)

QUEUE_BYTES = 32 * MB


class OverviewRenderer:
    """Any thread may call `add_overview`. One background thread calls `run_step`."""

    def __init__(self) -> None:
        self._queue, self._error_log = BackgroundQueue(QUEUE_BYTES), ThrottledLog(log)
        self._completed: SimpleQueue[tuple[int, bytes]] = SimpleQueue()
        self.run_step = self._queue.run_next_task

    def add_overview(
        self, thumbnails: Thumbnails, frame: Frame, result: Result
    ) -> tuple[Thumbnails, ResultCallback | None]:
        """Return the thumbnails to commit with the verdict, and a function to call once with the published result.

        If the queue is full, the overview is rendered at once, and there is no function.
        """

        def render_thumbnails() -> Thumbnails:
            try:
                return msgspec.structs.replace(thumbnails, overview=render_overview(frame, result))
            except Exception as error:  # the verdict does not depend on it
                self._error_log.log_error("cannot render an overview: %r", error)
                return thumbnails

        def complete_thumbnails(published: Result) -> None:
            assert published.result_seq
            self._completed.put((published.result_seq, msgspec.msgpack.encode(render_thumbnails())))

        size_bytes = sum(array.nbytes for array in (frame.pixels, result.mask, result.reference) if array is not None)
        callback = self._queue.reserve_task(complete_thumbnails, size_bytes)
        return (thumbnails, callback) if callback else (render_thumbnails(), None)

    @property
    def has_completed(self) -> bool:
        return not self._completed.empty()

    def take_completed(self) -> dict[int, bytes]:
        """Return the encoded thumbnails that now have an overview, by result_seq. Only one thread may call this."""
        return dict(self._completed.get() for _ in range(self._completed.qsize()))
