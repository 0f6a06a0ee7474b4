"""Starts and supervises the pipeline's threads, and handles signals, reloads, health checks and the watchdog.

receiver ─► work queue ─► workers ─► work queue ─► recorder ─► journal, then subscribers

Background threads then store pixels, render overviews, prune the journal, run candidate recipes, and write KLARFs
and the status file.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import zmq

from simref.daemon.authentication import authenticate_clients
from simref.daemon.background import run_in_background
from simref.daemon.config import MB, Config
from simref.daemon.health import serve_health_endpoints
from simref.daemon.klarf_publisher import KlarfPublisher
from simref.daemon.metrics import Metrics
from simref.daemon.overview_renderer import OverviewRenderer
from simref.daemon.pixel_archiver import PixelArchiver
from simref.daemon.pruner import PRUNE_INTERVAL_S, JournalPruner
from simref.daemon.receiver import Receiver
from simref.daemon.recipe_registry import RecipeRegistry
from simref.daemon.recorder import Recorder
from simref.daemon.shadow import ShadowRunner
from simref.daemon.status_writer import StatusWriter
from simref.daemon.systemd import extend_timeout, keep_extending_timeout, notify_systemd
from simref.daemon.work_queue import WorkQueue
from simref.daemon.workers import FrameConsumer, WorkerPool
from simref.journal.schema import list_damaged_files
from simref.journal.status import STATUS_INTERVAL_S
from simref.journal.writer import Journal

if TYPE_CHECKING:
    from simref.inspection.inspector import Inspector

log = logging.getLogger(__name__)

SUPERVISION_INTERVAL_S = 0.1
WATCHDOG_INTERVAL_S = 1.0  # the watchdog is notified at this interval, unless the queue has stalled this long
STALL_TIMEOUT_S = 120  # equals WatchdogSec in the systemd unit
RELOADABLE_KEYS = ("recipes", "backend", "precision", "false_alarm_rate", "routes", "shadow", "shadow_fraction")
TASK_POLL_INTERVAL_S = 0.05
KLARF_POLL_INTERVAL_S = 0.5


class Service:
    """`run` installs signal handlers, so it must be called from the main thread."""

    def __init__(self, read_config: Callable[[], Config], open_inspector: Callable[..., Inspector]) -> None:
        self._read_config, self._open_inspector = read_config, open_inspector
        self._config = read_config()
        self._queue = WorkQueue(max(1, int(self._config.queue_mb * MB)))
        self._metrics = Metrics()
        self._status = StatusWriter(self._config, self._queue, self._metrics)
        self._stop_requested = self._reload_requested = False

    def run(self) -> int:
        """Serve until SIGTERM or SIGINT, and return the exit status."""
        config, queue, metrics = self._config, self._queue, self._metrics
        signal.signal(signal.SIGHUP, self._handle_signal)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # there is no queue to drain until the receiver starts
        log.info("configuration: %s", msgspec.json.encode(config).decode())
        with ExitStack() as stack:
            journal = stack.enter_context(closing(Journal(Path(config.state), int(config.retry_mb * MB))))
            checks = {"/healthz": self._check_stall, "/readyz": self._check_readiness}
            stack.enter_context(serve_health_endpoints(config.metrics_address, metrics.registry, checks))
            stack.enter_context(run_in_background("status", self._status.run_step, STATUS_INTERVAL_S))
            stack.callback(setattr, self._status, "state", "stopped")
            context = zmq.Context()
            context.linger = 0
            stack.callback(context.destroy)
            keys = stack.enter_context(authenticate_clients(context, config))
            # The results socket opens first, so that subscribers have connected before the first result. The frames
            # socket opens last, so that no frame waits in a buffer during an engine build.
            overviews = OverviewRenderer()
            recorder = stack.enter_context(closing(Recorder(context, config, keys, journal, queue, metrics, overviews)))
            # OpenVINO installs a signal stack on the thread that loads it, and frees that stack from whichever thread
            # releases it. If the main thread loaded it, the first signal after a reload would crash the process.
            with keep_extending_timeout(), ThreadPoolExecutor(1) as loader:
                recipes = loader.submit(RecipeRegistry, config, self._open_inspector).result()
            metrics.set_served_recipes(recipes.served)
            metrics.last_reload_successful.set(recipes.started_all_candidates)
            consumers = self._start_background_threads(stack, journal, recipes)
            stack.callback(recorder.commit_pending)  # after the last overview, and before the last KLARF
            stack.enter_context(run_in_background("overviews", overviews.run_step, TASK_POLL_INTERVAL_S))
            workers = WorkerPool(queue, recipes, metrics, overviews, consumers)
            signal.signal(signal.SIGTERM, self._handle_signal)
            signal.signal(signal.SIGINT, self._handle_signal)
            receiver = Receiver(context, config, keys, queue)
            self._add_gauges(receiver, journal)
            threads = [_start_thread("receiver", receiver.run), _start_thread("recorder", recorder.run)]
            threads += [_start_thread("worker", workers.run) for _ in range(workers.thread_count)]
            self._status.state, self._status.recipes = "serving", recipes
            log.info("ready: frames on %s, results on %s", config.frames_endpoint, config.results_endpoint)
            notify_systemd("READY=1", "STATUS=serving")
            self._supervise_threads(threads, receiver, workers, recipes)
        if workers.device_error:
            log.critical(workers.device_error)
        if lost_count := sum(loss.stop - loss.start for loss in journal.retry_buffer.get_summary().losses):
            log.critical(
                "the results of %d frames could not be stored in %s; exports show them as missed",
                lost_count,
                config.state,
            )
        return 1 if workers.device_error or lost_count else 0

    def _start_background_threads(
        self, stack: ExitStack, journal: Journal, recipes: RecipeRegistry
    ) -> list[FrameConsumer]:
        config, queue, metrics = self._config, self._queue, self._metrics
        stack.enter_context(
            run_in_background("pruner", JournalPruner(config, journal, metrics).run_step, PRUNE_INTERVAL_S)
        )
        if config.klarf_directory:
            publisher = stack.enter_context(closing(KlarfPublisher(config, journal, queue, metrics)))
            stack.enter_context(run_in_background("klarf", publisher.run_step, KLARF_POLL_INTERVAL_S))
        archiver = PixelArchiver(config, journal, metrics)
        stack.enter_context(run_in_background("pixels", archiver.run_step, TASK_POLL_INTERVAL_S))
        shadow = ShadowRunner(Path(config.state), recipes, queue, archiver, metrics)  # it stops before its archiver
        stack.enter_context(run_in_background("shadow", shadow.run_step, TASK_POLL_INTERVAL_S))
        return [archiver.reserve_if_selected, shadow.reserve_if_selected]

    def _handle_signal(self, signal_number: int, stack_frame: object) -> None:
        if signal_number == signal.SIGHUP:
            self._reload_requested = True
        else:
            self._stop_requested = True
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C exits without draining the queue

    def _supervise_threads(
        self, threads: list[threading.Thread], receiver: Receiver, workers: WorkerPool, recipes: RecipeRegistry
    ) -> None:
        reload_thread: threading.Thread | None = None
        watchdog_notified_at = 0.0
        while any(thread.is_alive() for thread in threads):
            is_stopping = receiver.stop_event.is_set()
            if not is_stopping and (self._stop_requested or workers.device_error):
                self._status.state = "stopping"
                log.info("stopping after the %d queued messages are processed", self._queue.message_count)
                notify_systemd("STOPPING=1", "STATUS=draining the queue")
                receiver.stop_event.set()
            elif not is_stopping and self._reload_requested and not (reload_thread and reload_thread.is_alive()):
                self._reload_requested = False
                reload_thread = _start_thread("reload", lambda: self._reload_recipes(recipes))
            if (
                time.monotonic() - watchdog_notified_at >= WATCHDOG_INTERVAL_S
                and self._queue.get_stall_seconds() < WATCHDOG_INTERVAL_S
            ):
                watchdog_notified_at = time.monotonic()
                notify_systemd("WATCHDOG=1")
                if is_stopping:
                    extend_timeout()
            time.sleep(SUPERVISION_INTERVAL_S)
        if reload_thread:
            reload_thread.join()  # the interpreter must not shut down while a back end is compiling

    def _reload_recipes(self, recipes: RecipeRegistry) -> None:
        notify_systemd("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}", "STATUS=reloading")
        try:
            config = self._read_config()
            for key in Config.__struct_fields__:
                if key not in RELOADABLE_KEYS and getattr(config, key) != getattr(self._config, key):
                    log.warning("the new value of %s takes effect at the next restart", key)
            with keep_extending_timeout():
                succeeded = recipes.reload_recipes(config)
        except Exception as error:  # no error in the configuration or a recipe may stop inspection
            log.error("cannot reload, so the previous recipes stay in service: %s", error)
            succeeded = False
        self._metrics.set_served_recipes(recipes.served)
        self._metrics.last_reload_successful.set(succeeded)
        self._metrics.reloads.inc()
        log.info("reload finished; serving %s", ", ".join(recipes.served.inspectors))
        if self._status.state == "serving":
            notify_systemd(
                "READY=1", "STATUS=serving" if succeeded else "STATUS=serving; the last reload failed, see the log"
            )

    def _check_readiness(self) -> str | None:
        if self._status.state == "serving":
            return self._check_stall()
        return "loading recipes" if self._status.state == "starting" else "stopping"

    def _check_stall(self) -> str | None:
        stall_s = self._queue.get_stall_seconds()
        return f"frames are waiting, and no verdict for {stall_s:.0f} s" if stall_s > STALL_TIMEOUT_S else None

    def _add_gauges(self, receiver: Receiver, journal: Journal) -> None:
        add_gauge, queue = self._metrics.add_gauge, self._queue
        add_gauge("queue_bytes", "Size of the messages that await a verdict.", lambda: queue.used_bytes)
        add_gauge("queue_limit_bytes", "Queue size at which the daemon stops reading.", lambda: queue.limit_bytes)
        add_gauge("queue_frames", "Messages that await a verdict.", lambda: queue.message_count)
        add_gauge("stalled_seconds", "How long frames have waited with no verdict published.", queue.get_stall_seconds)
        add_gauge(
            "last_frame_age_seconds",
            "Time since the last message, or since start-up.",
            lambda: time.monotonic() - receiver.last_message_at,
        )
        retry_buffer, state_directory = journal.retry_buffer, Path(self._config.state)
        add_gauge("retry_results", "Results that wait in memory to be stored.", lambda: retry_buffer.result_count)
        add_gauge(
            "journal_damaged_files",
            "Damaged journal files in the state directory.",
            lambda: len(list_damaged_files(state_directory)),
        )


def _start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    def run_or_exit() -> None:
        try:
            target()
        except BaseException:
            # The queue cannot drain without this thread. The journal is crash-safe, so the next start reports the
            # queued frames as missed.
            log.critical("the %s thread failed", name, exc_info=True)
            os._exit(1)

    thread = threading.Thread(target=run_or_exit, name=name, daemon=True)
    thread.start()
    return thread
