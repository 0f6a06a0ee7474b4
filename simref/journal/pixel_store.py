"""Writes the files in STATE/pixels, and deletes the oldest to keep them within their limits."""

import os
import shutil
import time
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

from simref.journal.pixel_files import PIXEL_DIRECTORY, RESULTS_PER_DIRECTORY, get_pixel_path, list_stored_result_seqs

BLOCK_BYTES = 4096
# Pixels leave this much of the disk, or this fraction of a small one, free for results.
MIN_FREE_BYTES, MIN_FREE_FRACTION = 2**30, 0.1
RESCAN_INTERVAL_S = 3600.0  # the total size is then correct again after a user has deleted files
TEMPORARY_FILE_NAME = "incoming.tmp"


class PixelStore:
    """Call it from one thread, while the state directory is locked. Its methods may raise OSError."""

    def __init__(self, state_directory: Path) -> None:
        self.used_bytes = 0
        self._directory = state_directory
        self._oldest_result_seqs: deque[int] = deque()
        self._next_scan_at = 0.0

    def write_file(self, result_seq: int, contents: bytes, max_bytes: int) -> bool:
        """Delete the oldest files as necessary, and write the new one. Return False if it exceeds the limits alone."""
        size_bytes = _round_up_to_blocks(len(contents))
        allowed_bytes = self._compute_allowed_bytes(max_bytes)
        if size_bytes > allowed_bytes:
            return False
        self._delete_oldest_files(allowed_bytes - size_bytes)
        path = get_pixel_path(self._directory, result_seq)
        temporary_path = self._directory / PIXEL_DIRECTORY / TEMPORARY_FILE_NAME
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary_path.write_bytes(contents)  # not synced: after a power failure, readers see a wrong checksum
        except OSError:
            temporary_path.unlink(missing_ok=True)
            raise
        temporary_path.replace(path)
        self.used_bytes += size_bytes
        return True

    def prune_files(self, max_bytes: int, cutoff_time: float, pruned_result_seq: int) -> None:
        """Delete the files in excess of `max_bytes`, older than `cutoff_time`, or up to `pruned_result_seq`."""
        self._delete_oldest_files(self._compute_allowed_bytes(max_bytes), cutoff_time, pruned_result_seq)

    def _compute_allowed_bytes(self, max_bytes: int) -> int:
        if time.monotonic() >= self._next_scan_at:
            self.used_bytes = sum(map(self._get_file_bytes, list_stored_result_seqs(self._directory)))
            self._next_scan_at = time.monotonic() + RESCAN_INTERVAL_S
        disk = shutil.disk_usage(self._directory)
        return min(max_bytes, self.used_bytes + disk.free - min(MIN_FREE_BYTES, int(disk.total * MIN_FREE_FRACTION)))

    def _stat_file(self, result_seq: int) -> os.stat_result | None:
        try:
            return get_pixel_path(self._directory, result_seq).stat()
        except FileNotFoundError:
            return None

    def _get_file_bytes(self, result_seq: int) -> int:
        stat = self._stat_file(result_seq)
        return _round_up_to_blocks(stat.st_size) if stat else 0

    def _delete_oldest_files(self, max_bytes: int, cutoff_time: float = 0.0, pruned_result_seq: int = 0) -> None:
        oldest = self._oldest_result_seqs
        while True:
            if not oldest:
                oldest.extend(islice(list_stored_result_seqs(self._directory), RESULTS_PER_DIRECTORY))
            if not oldest:
                self.used_bytes = 0
                return
            if (stat := self._stat_file(oldest[0])) is None:
                self._next_scan_at = 0.0  # a user has deleted files, so `used_bytes` is too high
                oldest.clear()
                return
            if self.used_bytes <= max_bytes and stat.st_mtime >= cutoff_time and oldest[0] > pruned_result_seq:
                return
            path = get_pixel_path(self._directory, oldest[0])
            path.unlink()
            oldest.popleft()
            self.used_bytes -= _round_up_to_blocks(stat.st_size)
            with suppress(OSError):  # it has more files
                path.parent.rmdir()


def _round_up_to_blocks(size_bytes: int) -> int:
    return -(-size_bytes // BLOCK_BYTES) * BLOCK_BYTES
