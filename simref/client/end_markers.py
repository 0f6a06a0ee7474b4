"""Ends the wafers of a directory when a marker file appears in it."""

import logging
import math
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from simref.client.absent_files import AbsentFiles
from simref.client.change_detector import ChangeDetector
from simref.client.delivery import Delivery
from simref.client.manifest_tracker import ManifestTracker
from simref.client.send_state import FileVersion, SendState
from simref.core.wafer_context import WaferKey, parse_wafer_key
from simref.io.image_files import format_frame_id
from simref.transport import wire

log = logging.getLogger(__name__)

# The message has no result. It is sent again unless the daemon's connection outlasts it by this long.
CONFIRMATION_S = 10.0
RETRY_INTERVAL_S = 0.5


@dataclass(frozen=True, slots=True)
class _SentMarker:
    version: FileVersion
    file_versions: dict[str, FileVersion]
    sent_at: float
    connection_number: int


def list_wafer_keys(contexts: Iterable[dict[str, Any] | None]) -> list[WaferKey]:
    """Return the distinct wafers that `contexts` name, in order."""
    return [key for key in dict.fromkeys(map(parse_wafer_key, contexts)) if key.wafer]


class EndMarkers:
    """A marker ends the wafers that have an older file under its directory. The next wafer's files may follow it."""

    def __init__(
        self,
        state: SendState,
        detector: ChangeDetector,
        manifest: ManifestTracker,
        delivery: Delivery,
        absent_files: AbsentFiles,
    ) -> None:
        self._manifest, self._absent_files = manifest, absent_files
        self._state, self._detector, self._delivery = state, detector, delivery
        self._sent_markers: dict[str, _SentMarker] = {}

    def handle_marker(self, path: str, source: str, run: str, frame_count: int) -> None:
        """End the marker's wafers if all of their files have verdicts. Otherwise it stays a candidate."""
        if not self._detector.is_unchanged(path):
            return
        candidate = self._detector.candidates[path]
        candidate.due_at = time.monotonic() + RETRY_INTERVAL_S
        if (version := candidate.version) is None:
            del self._detector.candidates[path]
            return
        if self._detector.full_scan_at <= candidate.changed_at:  # only a full scan finds an overwritten image
            self._detector.request_full_scan()
            return
        prefix = path.rpartition(os.sep)[0] + os.sep
        listing = self._detector.listing
        # A share that is failing may list a file, and then not give its attributes.
        unknown_paths = listing.images - self._state.versions.keys() - self._detector.candidates.keys()
        if any((other + os.sep).startswith(prefix) for other in (*listing.errors, *unknown_paths)):
            return  # they may be, or have, more files of these wafers
        unsent_mtimes = self._get_unsent_mtimes(prefix)
        if any(mtime_ns <= version.mtime_ns for mtime_ns in unsent_mtimes.values()):
            return
        frames = self._state.list_unended_frames(prefix)
        wafer_keys = list_wafer_keys(record.context for _, record in frames if record.mtime_ns <= version.mtime_ns)
        # A parallel copy can finish a wafer's last files after its marker.
        frames = [
            frame
            for frame in frames
            if frame[1].mtime_ns <= version.mtime_ns or parse_wafer_key(frame[1].context) in wafer_keys
        ]
        sources = replace(self._manifest.sources, stage_map=None)  # the unsent files may not be readable yet
        if not all(record.verdict for _, record in frames) or any(
            parse_wafer_key(sources.get_context(Path(file), 0)) in wafer_keys for file in unsent_mtimes
        ):
            return
        if self._absent_files.add_files(wafer_keys):
            return  # their errors must precede the end
        for wafer_key in wafer_keys:
            message = wire.encode_end_wafer_message(source, run, frame_count, wafer_key.to_context())
            if not self._delivery.try_send_message(message):
                return
            log.info("ending %s", wafer_key.describe())
        if frames and not wafer_keys:
            log.warning("%s ends no wafer, because no frame beside it has one in its context", format_frame_id(path))
        file_versions = {file: self._state.versions[file] for file, _ in frames}
        self._sent_markers[path] = _SentMarker(
            version, file_versions, time.monotonic(), self._delivery.connection_number
        )
        candidate.due_at = math.inf

    def _get_unsent_mtimes(self, prefix: str) -> dict[str, int]:
        return {
            path: candidate.version.mtime_ns if candidate.version else 0
            for path, candidate in self._detector.candidates.items()
            if path.startswith(prefix) and not (candidate.is_reported or path in self._detector.listing.markers)
        }

    def confirm_markers(self, is_flushed: bool = False) -> None:
        """Record the markers whose messages have arrived, and make those that may have been lost due again."""
        for path, marker in list(self._sent_markers.items()):
            candidate = self._detector.candidates.get(path)
            if marker.connection_number != self._delivery.connection_number:
                del self._sent_markers[path]
                if candidate:
                    candidate.due_at = 0.0
            elif is_flushed or (self._delivery.is_connected and time.monotonic() > marker.sent_at + CONFIRMATION_S):
                del self._sent_markers[path]
                versions = self._state.versions
                self._state.mark_ended(
                    [file for file, sent in marker.file_versions.items() if versions.get(file) == sent]
                )
                self._state.store_versions({path: marker.version})
                if candidate and candidate.version == marker.version:
                    del self._detector.candidates[path]
