"""Selects the frames whose pixels are kept, and stores them after their verdicts have been published."""

import logging
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from simref.core.frame import Frame
from simref.core.result import Result
from simref.daemon.background import BackgroundQueue
from simref.daemon.config import MB, Config
from simref.daemon.message import ResultCallback
from simref.daemon.metrics import Metrics
from simref.daemon.sampler import Sampler
from simref.daemon.throttled_log import ThrottledLog
from simref.journal.pixel_files import StorageReason, StoredFrame, encode_stored_frame, get_pixel_path
from simref.journal.pixel_store import PixelStore
from simref.journal.schema import FILE_NAME
from simref.journal.writer import Journal

log = logging.getLogger(__name__)

PRUNE_INTERVAL_S = 1.0
# Of `journal_mb`. Without it, no frame could be kept once results had filled the journal.
MIN_PIXEL_FRACTION = 0.1


class PixelArchiver:
    """Any thread may call the `reserve_` methods. One background thread calls `run_step`."""

    def __init__(self, config: Config, journal: Journal, metrics: Metrics) -> None:
        self._config, self._journal, self._directory = config, journal, Path(config.state)
        self._store, self._queue = PixelStore(self._directory), BackgroundQueue(int(config.pixel_queue_mb * MB))
        self._sampler, self._error_log = Sampler(), ThrottledLog(log)
        self._next_prune_at = 0.0
        self._stored_frames, self._dropped_frames = map(metrics.pixel_frames.labels, ("stored", "dropped"))
        metrics.add_gauge("pixel_bytes", "Size of the stored frames.", lambda: self._store.used_bytes)

    def reserve_if_selected(self, frame: Frame, result: Result) -> ResultCallback | None:
        """`result` has its mask and reference. If a function is returned, call it once, with the published result."""
        reason = self._select_reason(result)
        return reason and self.reserve_frame(StoredFrame(frame, result.reference, result.mask, reason))

    def reserve_frame(self, stored: StoredFrame) -> ResultCallback | None:
        if self._config.pixels_mb == 0:
            return None
        arrays = stored.frame.pixels, stored.reference, stored.mask
        size_bytes = sum(array.nbytes for array in arrays if array is not None)
        callback = self._queue.reserve_task(partial(self._write_frame, stored), size_bytes)
        if callback is None:
            self._dropped_frames.inc()  # not logged, because a worker must not wait for the log
        return callback

    def _select_reason(self, result: Result) -> StorageReason | None:
        if result.verdict == "defective" or result.verdict == "uninspectable":
            return result.verdict
        if result.verdict != "clean":
            return None
        if result.nuisances:
            return "nuisance"
        if (result.score or 0.0) >= self._config.near_threshold_score:
            return "near_threshold"
        return "sample" if self._sampler.select_next(self._config.clean_sample_fraction) else None

    def run_step(self) -> bool:
        if time.monotonic() >= self._next_prune_at:
            self._next_prune_at = time.monotonic() + PRUNE_INTERVAL_S
            cutoff_time = self._config.compute_cutoff_time()
            self._store.prune_files(self._compute_max_bytes(), cutoff_time, self._journal.pruned_result_seq)
        return self._queue.run_next_task()

    def _compute_max_bytes(self) -> int:
        if self._config.pixels_mb is not None:
            return int(self._config.pixels_mb * MB)
        unused_bytes = limit_bytes = self._config.journal_mb * MB
        with suppress(FileNotFoundError):  # a damaged file is being replaced
            unused_bytes -= (self._directory / FILE_NAME).stat().st_size
        return int(max(unused_bytes, MIN_PIXEL_FRACTION * limit_bytes))

    def _write_frame(self, stored: StoredFrame, result: Result) -> None:
        assert result.result_seq
        if stored.reason == "shadow" and get_pixel_path(self._directory, result.result_seq).exists():
            return
        try:
            contents = encode_stored_frame(stored, result)
            if self._store.write_file(result.result_seq, contents, self._compute_max_bytes()):
                self._stored_frames.inc()
                return
            cause = f"its {len(contents):,} bytes exceed pixels_mb, or the disk is nearly full"
        except OSError as error:
            cause = str(error)
        self._dropped_frames.inc()
        self._error_log.log_error("cannot store the pixels of result %d: %s", result.result_seq, cause)
