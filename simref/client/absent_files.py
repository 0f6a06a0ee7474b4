"""Finds the files that the manifest names and that have never arrived, so that their wafers do not pass as complete."""

import logging
import os
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from simref.client.change_detector import ChangeDetector
from simref.client.manifest_tracker import ManifestTracker
from simref.client.send_state import SendState
from simref.core.errors import SimrefError
from simref.core.wafer_context import WaferKey, parse_wafer_key
from simref.io.context_csv import read_context_table

log = logging.getLogger(__name__)

# Of `incomplete_timeout_s`. With the defaults, it is half of the idle time after which the daemon ends a wafer.
IDLE_WAIT_FACTOR = 5


class AbsentFiles:
    """Each of `paths` is made a candidate, and gets an `error` if it is still missing when it is handled."""

    def __init__(
        self,
        roots: Collection[Path],
        idle_s: float,
        state: SendState,
        detector: ChangeDetector,
        manifest: ManifestTracker,
    ) -> None:
        self.paths: set[str] = set()
        self._roots, self._idle_s = roots, idle_s
        self._state, self._detector, self._manifest = state, detector, manifest
        self._frame_times: dict[WaferKey, float] = {}  # of each wafer's last frame, until its files have been checked

    def record_frame(self, wafer_key: WaferKey) -> None:
        if wafer_key.wafer and self._manifest.sources.manifest:
            self._frame_times[wafer_key] = time.monotonic()

    def add_files_of_idle_wafers(self) -> None:
        cutoff_time = time.monotonic() - self._idle_s
        idle_keys = {key for key, frame_time in self._frame_times.items() if frame_time < cutoff_time}
        if idle_keys and self._detector.listing.images and not self._detector.listing.errors:  # the share is up
            self.add_files(idle_keys)
            self._frame_times = {key: value for key, value in self._frame_times.items() if key not in idle_keys}

    def add_files(self, wafer_keys: Collection[WaferKey] | None = None) -> bool:
        """Add the absent files of these wafers, or of all. Return whether there were any."""
        sources = self._manifest.sources
        if sources.manifest is None:
            return False
        try:
            table = read_context_table(sources.manifest, list(map(Path, self._detector.listing.images)))
        except (SimrefError, OSError) as error:
            if wafer_keys is None:
                raise
            log.warning("cannot check whether the manifest's files have all arrived: %s", error)
            return False
        sources = replace(sources, table=table, stage_map=None)
        paths = {
            path
            for file in table.find_absent_files(self._roots)
            if (path := os.path.normpath(file.absolute())) not in self._state.versions
            and (
                wafer_keys is None or parse_wafer_key(sources.get_context(file, table.get_pages(file)[0])) in wafer_keys
            )
        }
        self.paths |= paths
        for path in paths:
            self._detector.add_candidate(path)
        return bool(paths)
