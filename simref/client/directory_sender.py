"""The loop of `simref send --watch` and `--state`: scan, send what has settled, and record verdicts."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from simref.client.absent_files import IDLE_WAIT_FACTOR, AbsentFiles
from simref.client.change_detector import ChangeDetector
from simref.client.delivery import Delivery, OutgoingFrame
from simref.client.end_markers import EndMarkers, list_wafer_keys
from simref.client.frame_planner import FramePlanner, PlanSettings
from simref.client.frame_socket import FrameSocket
from simref.client.manifest_tracker import ManifestTracker
from simref.client.send_state import UNKNOWN_VERSION, SendState
from simref.client.subscriber import Subscriber
from simref.core.result import Result
from simref.io.context_sources import ContextSources
from simref.io.directory_listing import DirectoryLister
from simref.transport import wire

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.1
MAX_SEND_BURST_S = 0.5  # between checks for results, changes and a stop request
STOP_TIMEOUT_S = 5.0  # for the verdicts of frames in flight, and again for the flush


@dataclass(frozen=True, slots=True)
class WatchSettings:
    plan: PlanSettings
    settle_s: float
    timeout_s: float
    excludes: tuple[str, ...] = ()
    end_marker: str | None = None


class DirectorySender:
    """Sends each file until it has a verdict. Call `run_forever` or `run_once`, and then `close`."""

    def __init__(
        self,
        settings: WatchSettings,
        sources: ContextSources,
        state: SendState,
        socket: FrameSocket,
        subscriber: Subscriber | None,
        report_result: Callable[[Result], None],
    ) -> None:
        self._settings, self._state, self._socket = settings, state, socket
        lister = DirectoryLister(list(settings.plan.roots), settings.excludes, settings.end_marker)
        self.detector = ChangeDetector(lister, state, settings.settle_s)
        self.delivery = Delivery(socket, subscriber, state, settings.timeout_s, report_result)
        self._manifest = ManifestTracker(sources, settings.settle_s)
        idle_s = IDLE_WAIT_FACTOR * settings.plan.incomplete_timeout_s
        self.absent_files = AbsentFiles(settings.plan.roots, idle_s, state, self.detector, self._manifest)
        parts = state, self.detector, self._manifest, self.delivery, self.absent_files
        self._planner, self._markers = FramePlanner(settings.plan, *parts), EndMarkers(*parts)
        self._queued_paths: deque[str] = deque()
        self._planned_frames: Iterator[OutgoingFrame] = iter(())
        self._next_frame: OutgoingFrame | None = None
        self._blocked_since: float | None = None
        self._is_block_reported = False
        if sources.manifest:
            self._planner.rowless_paths |= {
                path for path, _, record in state.list_frames() if not record.is_context_final
            }
            for wafer_key in list_wafer_keys(record.context for _, record in state.list_unended_frames("")):
                self.absent_files.record_frame(wafer_key)
        self._scan_if_due()
        self._requeue_paths(state.list_pending_paths())

    def skip_existing_files(self) -> int:
        """Record the candidates as handled, and return their count."""
        candidates = self.detector.candidates
        self._state.store_versions({path: item.version or UNKNOWN_VERSION for path, item in candidates.items()})
        file_count = len(candidates)
        candidates.clear()
        return file_count

    def retry_errors(self) -> None:
        """Send each frame whose verdict is `error` again, with the present options."""
        for path, page, record in self._state.list_frames():
            if record.verdict == "error" and path in self.detector.listing.images:
                record.verdict, record.is_context_final = None, False
                self._state.store_frame(path, page, record)
                self.detector.add_candidate(path)

    def run_forever(self, stop_event: threading.Event) -> None:
        while not stop_event.is_set():
            self.run_step()
            if self._get_blocked_s() > self._settings.timeout_s and not self._is_block_reported:
                log.warning("%s; the files wait", self._describe_block())
                self._is_block_reported = True

    def run_once(self, stop_event: threading.Event) -> None:
        """Handle the files that the first scan found. Raises TimeoutError if the daemon stops responding."""
        while not stop_event.is_set() and self._has_work():
            self._poll_manifest()
            self._exchange_messages()
            if self._get_blocked_s() > self._settings.timeout_s:
                raise TimeoutError(self._describe_block())

    def _has_work(self) -> bool:
        candidates = self.detector.candidates.values()
        return bool(self._next_frame or self.delivery.in_flight or not all(item.is_reported for item in candidates))

    def _get_blocked_s(self) -> float:
        """Return for how long frames have waited for the daemon, without any verdict."""
        if not (self._next_frame or self.delivery.in_flight):
            self._blocked_since, self._is_block_reported = None, False
            return 0.0
        self._blocked_since = max(self._blocked_since or time.monotonic(), self.delivery.progress_at)
        return time.monotonic() - self._blocked_since

    def _describe_block(self) -> str:
        return (
            f"no frame on {self._socket.endpoint} has had a verdict for {self._settings.timeout_s:g} s;"
            " check that a daemon is running, with matching --frames, --results and keys"
        )

    def _scan_if_due(self) -> None:
        if self.detector.scan_if_due():
            self._poll_manifest()
            self.absent_files.add_files_of_idle_wafers()
            self._end_runs(keeps_current_run=True)

    def _poll_manifest(self) -> None:
        if self._manifest.poll_change():
            rowless_paths = self._planner.rowless_paths
            rowless_paths -= {
                path
                for path in rowless_paths
                if path not in self._state.versions and path not in self.detector.candidates
            }
            self._manifest.load_rows(rowless_paths, self.detector.listing.images)
            for path in list(filter(self._manifest.has_row, rowless_paths)):
                rowless_paths.remove(path)
                self.detector.add_candidate(path)
                candidate = self.detector.candidates[path]
                candidate.due_at = min(candidate.due_at, candidate.changed_at + self._settings.settle_s)

    def run_step(self) -> None:
        self._scan_if_due()
        self._exchange_messages()

    def _exchange_messages(self) -> None:
        is_busy = self._send_frames()
        self._requeue_paths(self.delivery.poll_results(0 if is_busy else POLL_INTERVAL_S))
        self._markers.confirm_markers()

    def _requeue_paths(self, paths: list[str]) -> None:
        for path in paths:
            self.detector.add_candidate(path)
        self._queued_paths.extendleft(reversed(paths))

    def _send_frames(self) -> bool:
        """Send until the daemon, or the supply of settled files, falls behind. Return whether neither did."""
        deadline = time.monotonic() + MAX_SEND_BURST_S
        if not self._queued_paths:
            self._queued_paths.extend(self.detector.list_due_paths())
        while time.monotonic() < deadline:
            if frame := self._next_frame or next(self._planned_frames, None):
                self._next_frame = None if self.delivery.try_send_frame(frame) else frame
                if self._next_frame:
                    return False
            elif self._queued_paths:
                self._begin_file(self._queued_paths.popleft())
            else:
                return False
        return True

    def _begin_file(self, path: str) -> None:
        candidate, planner = self.detector.candidates.get(path), self._planner
        if not candidate or candidate.due_at > time.monotonic() or self.delivery.is_in_flight(path):
            return
        if self.detector.is_marker(path):
            self._markers.handle_marker(path, self._settings.plan.source, planner.run, planner.frame_count)
        else:
            if not self._manifest.is_loaded(path):
                self._manifest.load_rows([path, *self._queued_paths], self.detector.listing.images)
            self._planned_frames = planner.plan_file(path)

    def end_wafers(self) -> None:
        """End every wafer that has had a frame since it was last ended. Raises TimeoutError."""
        if self.detector.listing.errors:
            log.error("no wafer is ended, because a directory that cannot be listed may have more of its files")
            return
        frames = self._state.list_unended_frames("")
        source, run, frame_count = self._settings.plan.source, self._planner.run, self._planner.frame_count
        for wafer_key in list_wafer_keys(record.context for _, record in frames):
            message = wire.encode_end_wafer_message(source, run, frame_count, wafer_key.to_context())
            deadline = time.monotonic() + self._settings.timeout_s
            while not self.delivery.try_send_message(message):
                self.delivery.poll_results(POLL_INTERVAL_S)
                if time.monotonic() > deadline:
                    raise TimeoutError(
                        f"no daemon on {self._socket.endpoint} accepted the end of {wafer_key.describe()}"
                    )
        self._state.mark_ended({path for path, _ in frames})

    def _end_runs(self, keeps_current_run: bool) -> None:
        """Send the end of each run whose frames all have verdicts, including the runs of earlier processes."""
        runs = [run for run in self._state.list_open_runs() if not (keeps_current_run and run[1] == self._planner.run)]
        pending_runs = {record.key[:2] for _, record in self._state.list_pending_frames()} if runs else set()
        for source, run, frame_count in runs:
            if (source, run) not in pending_runs:
                if not self.delivery.try_send_message(wire.encode_end_message(source, run, frame_count)):
                    return
                self._state.close_run(source, run)

    def close(self) -> bool:
        """Wait briefly for the frames in flight, end the run and flush. Return whether every frame has its verdict."""
        deadline = time.monotonic() + STOP_TIMEOUT_S
        while self.delivery.in_flight and self.delivery.is_connected and time.monotonic() < deadline:
            self.delivery.poll_results(POLL_INTERVAL_S)
        self._end_runs(keeps_current_run=False)
        try:
            self._socket.flush_and_close(STOP_TIMEOUT_S if self.delivery.has_subscriber else self._settings.timeout_s)
        except TimeoutError as error:
            log.warning("%s", error)
            return False
        self._markers.confirm_markers(is_flushed=self.delivery.is_connected)
        return not self._state.list_pending_frames()
