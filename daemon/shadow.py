"""Runs candidate recipes on a sample of the frames, after their verdicts have been published."""

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from simref.core.frame import Frame
from simref.core.result import Result
from simref.daemon.background import BackgroundQueue
from simref.daemon.config import MB
from simref.daemon.message import ResultCallback
from simref.daemon.metrics import Metrics
from simref.daemon.pixel_archiver import PixelArchiver
from simref.daemon.recipe_registry import RecipeRegistry
from simref.daemon.sampler import Sampler
from simref.daemon.shadow_comparison import find_difference
from simref.daemon.throttled_log import ThrottledLog
from simref.daemon.work_queue import WorkQueue
from simref.journal.pixel_files import StoredFrame
from simref.journal.shadow_log import append_difference

if TYPE_CHECKING:
    from simref.inspection.inspector import Inspector

log = logging.getLogger(__name__)

QUEUE_BYTES = 64 * MB
MAX_WORK_QUEUE_FRACTION = 0.5  # above this, the serving recipes need all of the host


class ShadowRunner:
    """Any thread may call `reserve_if_selected`. One background thread calls `run_step`."""

    def __init__(
        self,
        state_directory: Path,
        recipes: RecipeRegistry,
        work_queue: WorkQueue,
        archiver: PixelArchiver,
        metrics: Metrics,
    ) -> None:
        self._directory, self._recipes, self._work_queue = state_directory, recipes, work_queue
        self._archiver, self._metrics = archiver, metrics
        self._queue, self._sampler, self._error_log = BackgroundQueue(QUEUE_BYTES), Sampler(), ThrottledLog(log)
        self.run_step = self._queue.run_next_task

    def reserve_if_selected(self, frame: Frame, result: Result) -> ResultCallback | None:
        """If a function is returned, call it once, with the published result."""
        served, recipe_name = self._recipes.served, result.recipe["name"] if result.recipe else ""
        if (candidate := served.candidates.get(recipe_name)) is None or result.verdict == "error":
            return None
        # Defects are rare, so a sample alone would seldom show that the candidate loses one.
        if not (result.defects or self._sampler.select_next(served.shadow_fraction)):
            return None
        callback = None
        if self._work_queue.used_bytes <= MAX_WORK_QUEUE_FRACTION * self._work_queue.limit_bytes:
            task = partial(self._compare_frame, recipe_name, candidate, frame)
            callback = self._queue.reserve_task(task, frame.pixels.nbytes)
        if callback is None:
            self._metrics.shadow_frames.labels(recipe_name, "skipped").inc()
        return callback

    def _compare_frame(self, recipe_name: str, candidate: Inspector, frame: Frame, published: Result) -> None:
        try:
            [result] = candidate.inspect_batch([frame])
            if difference := find_difference(published, result):
                if callback := self._archiver.reserve_frame(StoredFrame(frame, None, None, "shadow")):
                    callback(published)
                append_difference(self._directory, difference)
                self._metrics.observe_shadow_difference(recipe_name, difference)
            outcome = "different" if difference else "same"
        except Exception as error:  # even a DeviceError: if the device is lost, a worker finds that too
            self._error_log.log_error('cannot compare candidate "%s": %r', candidate.recipe.name, error)
            outcome = "failed"
        self._metrics.shadow_frames.labels(recipe_name, outcome).inc()
