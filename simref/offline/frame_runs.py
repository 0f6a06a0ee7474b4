"""Inspects a sequence of frames through a checkpoint, so that an interrupted run can resume."""

import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from simref.io.image_files import format_frame_id
from simref.offline.checkpoint import Checkpoint
from simref.offline.executors import TaskExecutor, open_cluster_executor, open_local_executor
from simref.offline.tasks import FileTask, InspectionSettings, Outcome, make_error_outcome
from simref.reporting.class_numbers import BUILT_IN_NUMBERS, normalise_class_name
from simref.reporting.output_files import CHECKPOINT_FILE_NAME
from simref.routing.router import select_routing_context

log = logging.getLogger(__name__)

# The first frames get an overview thumbnail even if clean, so that a small run's report shows every reference.
OVERVIEW_FRAME_COUNT = 24


class FrameSource(NamedTuple):
    file: Path
    page: int
    context: dict[str, Any] | None
    reference: Path | None = None
    error: str = ""  # if set, the file is not read, and this is the reason of its result
    is_extra: bool = False  # whether `expected_count` omits it, as it does the later pages of a stack


class FrameRun:
    """The outcomes of a run's frames."""

    def __init__(self, executor: TaskExecutor, checkpoint: Checkpoint, *, is_routed: bool) -> None:
        self._executor, self._checkpoint, self._is_routed = executor, checkpoint, is_routed
        self._frames: list[tuple[bytes, dict[str, Any] | None]] = []  # the key in the checkpoint, and the context

    def inspect_frames(self, frames: Iterable[FrameSource], expected_count: int) -> None:
        # With `disable=None`, there is no bar unless standard error is a terminal.
        with tqdm(total=expected_count, unit="frame", desc="inspecting", disable=None) as progress:
            for batch in _run_batches(self._executor, self._generate_pending_tasks(frames, progress)):
                self._checkpoint.store_outcomes(batch)
                progress.update(len(batch))

    def load_outcomes(self) -> Iterator[Outcome]:
        """Yield the outcomes in the order of the frames."""
        for key, context in self._frames:
            result, thumbnails = self._checkpoint.load_outcome(key)
            acquired_at = (context or {}).get("acquired_at", result.acquired_at)
            yield result.copy_with(context=context, acquired_at=acquired_at), thumbnails

    def delete_checkpoint(self) -> None:
        self._checkpoint.delete_file()

    def warn_about_unknown_classes(self, names: Iterable[str]) -> None:
        known_names = [*self._executor.backend_info.class_names, *BUILT_IN_NUMBERS]
        for name in names:
            if normalise_class_name(name) not in map(normalise_class_name, known_names):
                log.warning("the class number of %r is unused, as the classes are: %s", name, ", ".join(known_names))

    def _generate_pending_tasks(
        self, frames: Iterable[FrameSource], progress: tqdm
    ) -> Iterator[tuple[bytes, FileTask]]:
        resumed_count = 0
        for file, page, context, reference, error, is_extra in frames:
            task = FileTask(
                format_frame_id(file, page),
                file.absolute(),
                page,
                reference and reference.absolute(),
                overview=len(self._frames) < OVERVIEW_FRAME_COUNT,
                routing_context=select_routing_context(context) if self._is_routed else None,
            )
            key = f"error {len(self._frames)}".encode() if error else self._checkpoint.compute_key(task)
            self._frames.append((key, context))
            progress.total += is_extra
            if error:
                self._checkpoint.store_outcomes([(key, make_error_outcome(task, error))])
            elif self._checkpoint.has_outcome(key):
                resumed_count += 1
            else:
                yield key, task
                continue
            progress.update()
        if resumed_count:
            log.info("resumed: %d of %d frames were already inspected", resumed_count, len(self._frames))


@contextmanager
def run_frames(
    settings: InspectionSettings,
    frames: Iterable[FrameSource],
    expected_count: int,
    output_directory: Path,
    scheduler: str | None,
) -> Iterator[FrameRun]:
    """Inspect `frames`, and yield their outcomes. Until the block ends, no other run can use `output_directory`."""
    settings = replace(settings, recipe=settings.recipe.absolute())
    with open_cluster_executor(settings, scheduler) if scheduler else open_local_executor(settings) as executor:
        output_directory.mkdir(parents=True, exist_ok=True)
        info = executor.backend_info
        common_inputs = version("simref"), settings, info.recipe_sha256, info.backend, info.precision
        with closing(Checkpoint(output_directory / CHECKPOINT_FILE_NAME, common_inputs)) as checkpoint:
            run = FrameRun(executor, checkpoint, is_routed=bool(settings.routes))
            run.inspect_frames(frames, expected_count)
            yield run


def _run_batches(
    executor: TaskExecutor, tasks: Iterator[tuple[bytes, FileTask]]
) -> Iterator[list[tuple[bytes, Outcome]]]:
    """Yield batches of outcomes as they complete. The number in flight is bounded, whatever the archive's size."""
    pending: dict[Future[list[Outcome]], list[bytes]] = {}
    while True:
        while len(pending) < executor.max_pending_batches and (
            batch := dict(islice(tasks, executor.backend_info.batch_size))
        ):
            pending[executor.submit_batch(list(batch.values()))] = list(batch)
        if not pending:
            return
        for future in wait(pending, return_when=FIRST_COMPLETED).done:
            yield list(zip(pending.pop(future), future.result(), strict=True))
