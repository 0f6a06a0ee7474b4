"""Finds the files of a watched directory that are new or have changed, and tells when they have stopped changing.

It polls, because network shares do not report other hosts' changes. Every wait is measured on this host's monotonic
clock, from when a change was seen.
"""

import logging
import os
import time
from dataclasses import dataclass

from simref.client.send_state import FileVersion, SendState
from simref.io.directory_listing import DirectoryLister, Listing
from simref.io.image_files import format_frame_id
from simref.io.sidecars import build_sidecar_paths

log = logging.getLogger(__name__)

MIN_SCAN_INTERVAL_S = 0.25
# The pause after a scan, as a multiple of its duration. Only a full scan reads the times of files that were handled.
QUICK_SCAN_PAUSE_FACTOR, FULL_SCAN_PAUSE_FACTOR = 10, 30
MAX_QUICK_SCAN_PAUSE_S, MAX_FULL_SCAN_PAUSE_S = 30.0, 120.0  # one scan takes minutes if its share hangs


@dataclass(slots=True)
class Candidate:
    """A file that has yet to be handled."""

    version: FileVersion | None  # None if it is missing
    changed_at: float
    due_at: float
    is_reported: bool = False  # it cannot be opened, which has been reported, and is only being retried


class ChangeDetector:
    def __init__(self, lister: DirectoryLister, state: SendState, settle_s: float) -> None:
        self.candidates: dict[str, Candidate] = {}
        self.listing = Listing()
        self.full_scan_at = -1.0  # when the last full scan began
        self._lister, self._state, self._settle_s = lister, state, settle_s
        self._next_scan_at = self._next_full_scan_at = 0.0

    def is_marker(self, path: str) -> bool:
        return self._lister.is_marker(path.rpartition(os.sep)[2])

    def request_full_scan(self) -> None:
        self._next_scan_at = self._next_full_scan_at = 0.0

    def scan_if_due(self) -> bool:
        """Update `listing` and `candidates`, unless the last scan was too recent. Return whether it scanned."""
        started_at = time.monotonic()
        if started_at < self._next_scan_at:
            return False
        previous_errors, self.listing = self.listing.errors, self._lister.list_files()
        self._log_errors(previous_errors)
        paths = self.listing.images | self.listing.markers
        listing_s = time.monotonic() - started_at
        is_full = started_at >= self._next_full_scan_at
        self._add_changed_files(paths if is_full else paths - self._state.versions.keys() - self.candidates.keys())
        if is_full:
            self._record_missing_files(paths)
            self.full_scan_at = started_at
            pause_s = min(FULL_SCAN_PAUSE_FACTOR * (time.monotonic() - started_at), MAX_FULL_SCAN_PAUSE_S)
            self._next_full_scan_at = time.monotonic() + pause_s
        pause_s = min(QUICK_SCAN_PAUSE_FACTOR * listing_s, MAX_QUICK_SCAN_PAUSE_S)
        self._next_scan_at = time.monotonic() + max(MIN_SCAN_INTERVAL_S, pause_s)
        return True

    def _log_errors(self, previous_errors: dict[str, str]) -> None:
        for path in sorted(self.listing.errors.keys() - previous_errors.keys()):
            log.warning("%s cannot be listed: %s; retrying", format_frame_id(path), self.listing.errors[path])
        for path in sorted(previous_errors.keys() - self.listing.errors.keys()):
            log.info("%s no longer has an error", format_frame_id(path))

    def _add_changed_files(self, paths: set[str]) -> None:
        for path in paths:
            version, known_version = self.read_version(path), self._state.versions.get(path)
            if path in self.candidates or (
                version
                and not (
                    known_version
                    and version[:3] == known_version[:3]
                    and version.sidecars in ((), known_version.sidecars)
                )
            ):
                self._observe_version(path, version)

    def _record_missing_files(self, paths: set[str]) -> None:
        if paths:  # an empty listing may be the mount point of a share that is down
            unlisted_prefixes = tuple(directory + os.sep for directory in self.listing.errors)
            missing_paths = self._state.versions.keys() - paths
            self._state.store_missing_paths({path for path in missing_paths if not path.startswith(unlisted_prefixes)})

    def read_version(self, path: str) -> FileVersion | None:
        """Return None if the file is missing, or its share does not respond."""
        sidecar_paths = filter(self.listing.sidecars.__contains__, build_sidecar_paths(path))
        try:
            status, *sidecars = map(os.stat, [path, *sidecar_paths] if self.listing.sidecars else [path])
        except OSError:
            return None
        sidecar_versions = tuple((sidecar.st_size, sidecar.st_mtime_ns) for sidecar in sidecars)
        return FileVersion(status.st_size, status.st_mtime_ns, status.st_ctime_ns, sidecar_versions)

    def _observe_version(self, path: str, version: FileVersion | None) -> bool:
        """Return whether the candidate is unchanged. Otherwise, begin its wait again."""
        if (candidate := self.candidates.get(path)) and candidate.version == version:
            return True
        now = time.monotonic()
        self.candidates[path] = Candidate(version, now, now + self._settle_s)
        return False

    def is_unchanged(self, path: str) -> bool:
        return self._observe_version(path, self.read_version(path))

    def add_candidate(self, path: str, delay_s: float = 0.0) -> None:
        """Have a file handled again. If it has not changed since it was last handled, it need not settle."""
        if path not in self.candidates:
            version, now = self.read_version(path), time.monotonic()
            is_known = version is not None and version == self._state.versions.get(path)
            self.candidates[path] = Candidate(version, now, now + max(delay_s, 0.0 if is_known else self._settle_s))

    def list_due_paths(self) -> list[str]:
        """Return the candidates whose wait is over, in the order in which they were written."""
        now = time.monotonic()
        return [
            path
            for _, path in sorted(
                (candidate.version.mtime_ns if candidate.version else 0, path)
                for path, candidate in self.candidates.items()
                if candidate.due_at <= now
            )
        ]
