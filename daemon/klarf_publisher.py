"""Writes each wafer's KLARF to `klarf_directory` when the wafer ends, exactly once."""

import errno
import hashlib
import logging
import os
import re
import shutil
import sqlite3
import time
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from simref.core.errors import SimrefError
from simref.daemon.config import Config
from simref.daemon.metrics import Metrics
from simref.daemon.mount_check import MountCheck
from simref.daemon.throttled_log import ThrottledLog
from simref.daemon.wafer_results import WaferResults
from simref.daemon.wafer_state import CONTINUATION_S, PendingWafer, Progress, Publication, WaferState
from simref.daemon.wafer_tracker import WaferTracker
from simref.daemon.work_queue import WorkQueue
from simref.journal.tail import open_tail
from simref.journal.writer import Journal
from simref.reporting.klarf import write_klarf

log = logging.getLogger(__name__)

RESEND_TIMEOUT_S = 10.0  # an ended wafer that lacks frames waits this long for its sender to send them again
RETRY_INTERVAL_S = 5.0
EXPIRY_INTERVAL_S = 3600.0
MAX_NAME_PART_LENGTH = 48
STAGING_DIRECTORY, MOUNT_FILE_NAME = "klarf-staging", "klarf-mount"
KLARF_SUFFIX, INCOMPLETE_MARKER = ".klarf", "_incomplete"


class KlarfPublisher:
    """Create it before the recorder starts. One background thread calls `run_step`.

    The files are copied to `klarf_directory` under hidden names. One transaction then marks the wafer as published and
    records the renames. A restart repeats only the renames whose source still exists, so a file that a consumer has
    already taken away does not appear again.
    """

    def __init__(self, config: Config, journal: Journal, queue: WorkQueue, metrics: Metrics) -> None:
        assert config.klarf_directory
        self._config, self._journal, self._queue = config, journal, queue
        self._state_directory, self._output_directory = Path(config.state), Path(config.klarf_directory)
        # Several daemons may share the output directory.
        self._daemon_id = hashlib.sha256(os.fsencode(f"{config.name}/{config.state}")).hexdigest()[:12]
        self._outcome_counts, self._error_log = metrics.klarf_wafers, ThrottledLog(log)
        self._retry_times: dict[int, float] = {}
        self._mount_check = MountCheck(self._output_directory, self._state_directory / MOUNT_FILE_NAME)
        self._next_expiry_at = 0.0
        self._is_failing = self._is_directory_created = False
        metrics.add_gauge(
            "klarf_failing", "1 while a KLARF cannot be written.", lambda: self._is_failing or bool(self._retry_times)
        )
        try:
            self._state = WaferState(self._state_directory, config.wafer_continuation_s)
            self._progress = self._read_or_create_progress()
        except (sqlite3.Error, OSError) as error:
            raise SimrefError(f"cannot track wafers in {config.state}: {error}; free disk space") from error
        self._tracker = WaferTracker(self._state)

    def _read_or_create_progress(self) -> Progress:
        progress, last_result_seq = self._state.read_progress(), self._journal.last_result_seq
        if progress is None or progress.result_seq > last_result_seq:  # the latter if the journal was replaced
            # Recent results are read too, so that a wafer that is in progress gets a whole KLARF.
            with open_tail(self._state_directory) as tail:
                first_seq = min(tail.find_result_seq_before(time.time() - CONTINUATION_S), last_result_seq)
            progress = Progress(first_seq, last_result_seq + 1)
            with self._state.database:
                self._state.delete_wafers()
                self._state.write_progress(progress)
        return progress

    def close(self) -> None:
        self._state.database.close()

    def run_step(self) -> bool:
        try:
            has_more = self._follow_and_publish()
        except Exception:
            self._is_failing = True
            raise
        self._is_failing = False
        return has_more

    def _follow_and_publish(self) -> bool:
        # In this order, every message that was received before `settled_at` has its result in the journal.
        settled_at, last_result_seq = self._queue.get_oldest_receipt_time(), self._journal.last_result_seq
        if not self._journal.retry_buffer.is_empty:
            return False  # results wait in memory for disk space
        with open_tail(self._state_directory) as tail:
            self._progress = self._tracker.follow_journal(tail, self._progress, last_result_seq)
        is_behind = self._progress.result_seq < last_result_seq
        self._require_output_directory()
        self._finish_renames()
        for wafer in self._state.list_pending_wafers():
            idle_s = 0.0 if is_behind else settled_at - self._state.get_change_time(wafer.wafer_id)
            if self._is_due(wafer, idle_s):
                self._try_publishing(wafer)
                return True
        if not is_behind and time.monotonic() >= self._next_expiry_at:
            self._next_expiry_at = time.monotonic() + EXPIRY_INTERVAL_S
            with self._state.database:
                self._state.delete_expired_rows(time.time())
        return is_behind

    def _require_output_directory(self) -> None:
        """Create it only once. If its share is unmounted later, files written to a new one would never be collected."""
        self._mount_check.require_mounted()
        if not self._is_directory_created:
            self._output_directory.mkdir(parents=True, exist_ok=True)
            self._is_directory_created = True
        self._output_directory.stat()

    def _is_due(self, wafer: PendingWafer, idle_s: float) -> bool:
        if time.monotonic() < self._retry_times.get(wafer.wafer_id, 0.0):
            return False
        if idle_s >= self._config.wafer_idle_s:
            return True
        return wafer.is_ended and (idle_s >= RESEND_TIMEOUT_S or not self._state.list_gaps(wafer.wafer_id))

    def _try_publishing(self, wafer: PendingWafer) -> None:
        staging_directory = self._state_directory / STAGING_DIRECTORY
        shutil.rmtree(staging_directory, ignore_errors=True)  # a kill can leave it behind
        try:
            staging_directory.mkdir()
            self._publish_wafer(wafer, staging_directory)
            self._retry_times.pop(wafer.wafer_id, None)
        except Exception as error:  # one wafer's failure must not block the others
            self._retry_times[wafer.wafer_id] = time.monotonic() + RETRY_INTERVAL_S
            self._error_log.log_error(
                "cannot write the KLARF of %s, and will try again: %s", _describe_wafer(wafer), error
            )
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        self._finish_renames()

    def _publish_wafer(self, wafer: PendingWafer, staging_directory: Path) -> None:
        progress = replace(self._progress, klarf_count=self._progress.klarf_count + 1)
        with open_tail(self._state_directory) as tail:
            results = WaferResults(tail, self._state, wafer)
            if publication := results.find_repeated_inspection(self._state.list_publications(wafer.wafer_id)):
                with self._state.database:
                    self._state.forget_inspection(wafer.wafer_id, publication)
                results = WaferResults(tail, self._state, wafer)
            if results.digest == wafer.digest:
                with self._state.database:
                    self._state.mark_published(wafer.wafer_id, wafer.digest)
                return
            path = staging_directory / _format_file_name(wafer, progress.klarf_count)
            summary = write_klarf(path, results.read_entries(), self._config.klarf_options)
        is_complete = summary.is_complete and not results.missing_count
        progress = replace(progress, renames=self._copy_files(summary.paths, is_complete))
        with self._state.database:
            self._state.mark_published(wafer.wafer_id, results.digest)
            self._state.add_publication(wafer.wafer_id, Publication(progress.result_seq, time.time()))
            self._state.write_progress(progress)
        self._progress = progress

        outcome = "unlocated" if not summary.paths else "complete" if is_complete else "incomplete"
        self._outcome_counts.labels(outcome).inc()
        cause = "by its message" if wafer.is_ended else f"after {self._config.wafer_idle_s:g} s without a frame"
        message = "%s ended %s, and is %s; %d frames have a result, and %d are missed"
        level = logging.INFO if outcome == "complete" else logging.WARNING
        log.log(level, message, _describe_wafer(wafer), cause, outcome, results.frame_count, results.missing_count)
        for warning in summary.warnings:
            log.warning("%s: %s", _describe_wafer(wafer), warning)

    def _copy_files(self, paths: list[Path], is_complete: bool) -> tuple[tuple[str, str], ...]:
        """Copy `paths` to hidden files in the output directory, and return their renames, with the images first."""
        renames = []
        for index, path in enumerate(sorted(paths, key=lambda path: path.suffix == KLARF_SUFFIX)):
            hidden_path = self._output_directory / f".simref-{self._daemon_id}-{index}.part"
            with path.open("rb") as source, hidden_path.open("wb") as destination:
                shutil.copyfileobj(source, destination)
                destination.flush()
                os.fsync(destination.fileno())
            is_marked = path.suffix == KLARF_SUFFIX and not is_complete
            name = f"{path.stem}{INCOMPLETE_MARKER}{KLARF_SUFFIX}" if is_marked else path.name
            renames.append((str(hidden_path), str(self._output_directory / name)))
        _sync_directory(self._output_directory)
        return tuple(renames)

    def _finish_renames(self) -> None:
        if not self._progress.renames:
            return
        for source, destination in ((Path(source), Path(name)) for source, name in self._progress.renames):
            try:
                source.stat()
            except FileNotFoundError:  # renamed before a restart
                continue
            if os.path.lexists(destination):
                raise SimrefError(f"{destination} exists already; move it")
            source.rename(destination)
            _sync_directory(destination.parent)
            log.info("wrote %s", destination)
        progress = replace(self._progress, renames=())
        with self._state.database:
            self._state.write_progress(progress)
        self._progress = progress


def _describe_wafer(wafer: PendingWafer) -> str:
    return "lot {!r:.100}, wafer {!r:.100}, step {!r:.100}".format(*wafer.key)


def _format_file_name(wafer: PendingWafer, klarf_number: int) -> str:
    """The names come from the wire, so only letters, digits and hyphens are kept."""
    parts = [re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[:MAX_NAME_PART_LENGTH] for name in wafer.key]
    return f"{'_'.join(parts)}_{datetime.now(UTC):%Y%m%dT%H%M%SZ}_{klarf_number:06}{KLARF_SUFFIX}"


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a directory
            raise
    finally:
        os.close(descriptor)
