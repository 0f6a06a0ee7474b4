"""Writes the daemon's live state to its state directory."""

import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from simref.daemon.config import Config
from simref.daemon.metrics import Metrics
from simref.daemon.recipe_registry import RecipeRegistry
from simref.daemon.work_queue import WorkQueue
from simref.journal.status import DaemonState, DaemonStatus, RecipeStatus, write_status

RATE_SAMPLE_COUNT = 6


class StatusWriter:
    """The service sets `state` and `recipes`. One background thread calls `run_step`."""

    def __init__(self, config: Config, queue: WorkQueue, metrics: Metrics) -> None:
        self.state: DaemonState = "starting"
        self.recipes: RecipeRegistry | None = None
        self._config, self._queue, self._metrics = config, queue, metrics
        self._started_at = time.time()
        self._samples = deque([(time.monotonic(), 0)], maxlen=RATE_SAMPLE_COUNT)  # a time, and a frame count

    def run_step(self) -> bool:
        frame_counts = dict(self._metrics.frame_counts)
        self._samples.append((time.monotonic(), sum(frame_counts.values()) - frame_counts["missed"]))
        (first_time, first_count), (last_time, last_count) = self._samples[0], self._samples[-1]
        status = DaemonStatus(
            name=self._config.name,
            time=time.time(),
            started_at=self._started_at,
            state=self.state,
            frames_per_second=(last_count - first_count) / (last_time - first_time),
            queue_frames=self._queue.message_count,
            queue_bytes=self._queue.used_bytes,
            queue_limit_bytes=self._queue.limit_bytes,
            frame_counts=frame_counts,
            recipes=self._describe_recipes(),
        )
        with suppress(OSError):  # the recorder reports a failing disk
            write_status(Path(self._config.state), status)
        return False

    def _describe_recipes(self) -> tuple[RecipeStatus, ...]:
        if self.recipes is None:
            return ()
        served = self.recipes.served
        return tuple(
            RecipeStatus(
                name=name,
                path=str(inspector.recipe.path),
                sha256=inspector.recipe.sha256,
                backend=inspector.backend.name,
                precision=inspector.backend.precision,
                shadow_sha256=served.candidates[name].recipe.sha256 if name in served.candidates else None,
            )
            for name, inspector in served.inspectors.items()
        )
