"""Executors for the tasks of `inspect`: a local thread pool, or a Dask cluster."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from uuid import uuid4

from simref.core.errors import BackendError, RecipeError, SimrefError
from simref.offline.tasks import BackendInfo, FileInspector, FileTask, InspectionSettings, Outcome, make_error_outcome

CLUSTER_BATCHES_PER_THREAD = 2
MIN_CLUSTER_BATCHES = 64  # so that workers that join later have tasks to run

_inspector_load_lock = threading.Lock()


class ClusterError(SimrefError):
    """The cluster became unavailable during a run."""


@dataclass(frozen=True, slots=True)
class TaskExecutor:
    backend_info: BackendInfo
    max_pending_batches: int  # the maximum number of batches in flight
    submit_batch: Callable[[list[FileTask]], Future[list[Outcome]]]


@contextmanager
def open_local_executor(settings: InspectionSettings) -> Iterator[TaskExecutor]:
    inspector = FileInspector(settings)
    # The extra thread decodes files while the others keep the device busy.
    thread_count = inspector.backend_info.concurrency + 1
    thread_pool = ThreadPoolExecutor(thread_count, thread_name_prefix="inspect")
    try:
        yield TaskExecutor(
            inspector.backend_info, 2 * thread_count, lambda tasks: thread_pool.submit(inspector.run_tasks, tasks)
        )
    finally:
        thread_pool.shutdown(cancel_futures=True)


@contextmanager
def open_cluster_executor(settings: InspectionSettings, scheduler: str) -> Iterator[TaskExecutor]:
    """Workers read the recipe and the frames themselves, at the same paths. Dask reruns a dead worker's tasks."""
    try:
        from distributed import Client, KilledWorker
    except ModuleNotFoundError as error:
        raise SimrefError('--scheduler needs Dask: in the checkout, run pip install ".[cluster]"') from error

    def run_remote_batch(tasks: list[FileTask]) -> list[Outcome]:
        try:
            return client.submit(_run_on_worker, settings, run_id, backend_info, tasks, pure=False).result()
        except KilledWorker:
            return [
                make_error_outcome(task, "every worker that ran this frame's task died; check their memory limit")
                for task in tasks
            ]
        except SimrefError:
            raise
        except Exception as error:  # Dask reports a lost scheduler with several unrelated exception types
            raise ClusterError(f"the cluster at {scheduler} failed: {error!r}") from error

    try:
        client = Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SimrefError(f"no Dask scheduler answers at {scheduler} ({error}); check the address") from error
    with closing(client):
        try:
            client.wait_for_workers(1, timeout=60)
        except TimeoutError as error:
            raise BackendError(f"the scheduler at {scheduler} has no workers; start some with `dask worker`") from error
        run_id = uuid4().hex
        backend_info = client.submit(_set_up_worker, settings, run_id, pure=False).result()
        max_pending_batches = max(MIN_CLUSTER_BATCHES, CLUSTER_BATCHES_PER_THREAD * sum(client.nthreads().values()))
        # Dask's own executor is unsuitable: its futures never complete if fetching a result fails.
        thread_pool = ThreadPoolExecutor(max_pending_batches, thread_name_prefix="cluster")
        try:
            yield TaskExecutor(
                backend_info, max_pending_batches, lambda tasks: thread_pool.submit(run_remote_batch, tasks)
            )
        finally:
            thread_pool.shutdown(wait=False)  # closing the client releases the threads


@lru_cache(maxsize=2)  # two runs may share a cluster
def _load_inspector(settings: InspectionSettings, run_id: str) -> FileInspector:
    """`run_id` is in the cache key because the recipe at the same path may have been replaced between runs."""
    return FileInspector(settings)


def _get_worker_inspector(settings: InspectionSettings, run_id: str) -> FileInspector:
    with _inspector_load_lock:  # otherwise each of a worker's threads would load the recipe
        return _load_inspector(settings, run_id)


def _set_up_worker(settings: InspectionSettings, run_id: str) -> BackendInfo:
    return _get_worker_inspector(settings, run_id).backend_info


def _run_on_worker(
    settings: InspectionSettings, run_id: str, expected: BackendInfo, tasks: list[FileTask]
) -> list[Outcome]:
    inspector = _get_worker_inspector(settings, run_id)
    if inspector.backend_info.recipe_sha256 != expected.recipe_sha256:
        raise RecipeError(f"workers see different recipes at {settings.recipe}; put the recipe on a shared file system")
    return inspector.run_tasks(tasks)
