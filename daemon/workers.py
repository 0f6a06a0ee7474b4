"""Worker threads: every queued frame gets a result, with the verdict `error` if it cannot be processed."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from simref.core.errors import DeviceError
from simref.core.frame import Frame
from simref.core.result import Result
from simref.daemon.message import QueuedMessage, ResultCallback, ResultRecord
from simref.daemon.metrics import Metrics
from simref.daemon.overview_renderer import OverviewRenderer
from simref.daemon.recipe_registry import RecipeRegistry
from simref.daemon.work_queue import WorkQueue
from simref.inspection.fault_isolation import report_frame_failure, run_with_fault_isolation
from simref.reporting.thumbnails import render_close_ups
from simref.transport import wire

if TYPE_CHECKING:
    from simref.inspection.inspector import Inspector

# With a back end that takes batches, one worker prepares frames while the other waits for the device. More would
# only contend for the GIL.
BATCH_WORKER_COUNT = 2

type _DecodedMessage = tuple[QueuedMessage, Frame]
type _Outcome = tuple[ResultRecord, Result | None]  # the result still has its arrays; None if there was a failure
type FrameConsumer = Callable[[Frame, Result], ResultCallback | None]


class WorkerPool:
    """The workers' shared state. Call `run` from `thread_count` threads.

    Each of `consumers` is offered every frame with its result, and must not block. It returns a callback to keep it.
    """

    def __init__(
        self,
        queue: WorkQueue,
        recipes: RecipeRegistry,
        metrics: Metrics,
        overviews: OverviewRenderer,
        consumers: Sequence[FrameConsumer],
    ) -> None:
        self.device_error: str | None = None
        backends = [inspector.backend for inspector in recipes.served.inspectors.values()]
        concurrency = max(backend.concurrency for backend in backends)
        batch_size = max(backend.batch_size for backend in backends)
        self.thread_count = concurrency if batch_size == 1 else min(concurrency, BATCH_WORKER_COUNT)
        self._batch_size = batch_size * math.ceil(concurrency / self.thread_count)
        self._queue, self._recipes, self._metrics = queue, recipes, metrics
        self._overviews, self._consumers = overviews, consumers

    def run(self) -> None:
        while batch := self._queue.take_batch(self._batch_size):
            batch_index, messages = batch
            started_at = time.monotonic()
            self._process_messages(messages)
            self._metrics.observe_batch(started_at - messages[0].received_at, time.monotonic() - started_at)
            self._queue.finish_batch(batch_index, messages)

    def _process_messages(self, messages: list[QueuedMessage]) -> None:
        groups: dict[Inspector, list[_DecodedMessage]] = defaultdict(list)
        for message in messages:
            if not isinstance(message.identity, wire.FrameHeader):
                message.record = _make_error_record(message, str(message.rejection_reason))
            elif message.identity.seq is not None:
                try:
                    frame = wire.read_frame(message.identity, message.payload)
                    inspector = self._recipes.served.select_inspector(message.identity, frame.pixel_size_nm)
                except Exception as error:
                    message.record = _make_error_record(message, report_frame_failure(error, _describe_frame(message)))
                else:
                    groups[inspector].append((message, frame))
            message.payload = b""  # a frame's pixels are then freed as soon as its batch is processed
        for inspector, group in groups.items():
            for (message, frame), (record, result) in zip(group, self._inspect_group(inspector, group), strict=True):
                if result:
                    self._defer_work(record, frame, result)
                message.record = record

    def _defer_work(self, record: ResultRecord, frame: Frame, result: Result) -> None:
        """Reserve the background work on an outcome that is final. A reservation cannot be withdrawn."""
        callbacks = [consumer(frame, result) for consumer in self._consumers]
        if record.thumbnails:
            record.thumbnails, callback = self._overviews.add_overview(record.thumbnails, frame, result)
            callbacks.append(callback)
        record.callbacks = tuple(filter(None, callbacks))

    def _inspect_group(self, inspector: Inspector, group: list[_DecodedMessage]) -> list[_Outcome]:
        try:
            outcomes = run_with_fault_isolation(
                group,
                partial(self._inspect_batch, inspector),
                lambda item, reason: (_make_error_record(item[0], reason), None),
                lambda item: _describe_frame(item[0]),
            )
        except DeviceError as error:
            self.device_error = self.device_error or f"the device failed, and the daemon is stopping: {error}"
        if self.device_error:  # a failure in another worker meanwhile also invalidates these results
            return [(_make_error_record(message, self.device_error), None) for message, _ in group]
        return outcomes

    def _inspect_batch(self, inspector: Inspector, batch: list[_DecodedMessage]) -> list[_Outcome]:
        if self.device_error:
            raise DeviceError(self.device_error)
        results = inspector.inspect_batch([frame for _, frame in batch])
        return [
            (_make_record(message, result, frame), result)
            for (message, frame), result in zip(batch, results, strict=True)
        ]


def _describe_frame(message: QueuedMessage) -> str:
    return f"frame {message.identity.seq} of run {message.run_key}"


def _make_error_record(message: QueuedMessage, reason: str) -> ResultRecord:
    # `reason` may quote a lone surrogate, which JSON in UTF-8 cannot encode.
    return _make_record(message, Result(verdict="error", reason=reason.encode(errors="replace").decode()), None)


def _make_record(message: QueuedMessage, result: Result, frame: Frame | None) -> ResultRecord:
    thumbnails = render_close_ups(frame, result) if frame else None
    identity = message.identity
    result = result.copy_with(
        source=identity.source,
        run=identity.run,
        seq=identity.seq,
        frame_id=identity.frame_id,
        acquired_at=identity.acquired_at,
        context=identity.context,
        latency_ms=round((time.monotonic() - message.received_at) * 1000, 3),
        mask=None,
        reference=None,
    )
    return ResultRecord(message.run_key, result, thumbnails)
