"""Decides which pages of a settled file to send, and under which key and context."""

import errno
import hashlib
import logging
import os
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from simref.client.absent_files import AbsentFiles
from simref.client.change_detector import Candidate, ChangeDetector
from simref.client.delivery import Delivery, OutgoingFrame
from simref.client.manifest_tracker import ManifestTracker
from simref.client.send_state import UNKNOWN_VERSION, FileVersion, FrameKey, FrameRecord, SendState
from simref.core.errors import FrameError
from simref.core.frame import Box, Frame
from simref.core.result import INSPECTED_VERDICTS
from simref.core.wafer_context import parse_wafer_key
from simref.io.completeness import check_tiff_tags, has_unwritten_tail
from simref.io.image_files import count_pages, format_frame_id, read_frame
from simref.transport import wire

log = logging.getLogger(__name__)

# Of `incomplete_timeout_s`, for a file that is readable but may lack something. An early send is corrected later.
SHORT_WAIT_FRACTION = 1 / 3
ACCESS_RETRY_INTERVAL_S = 1.0
MAX_LOSS_COUNT = 5
MAX_RUN_IDLE_S = 86_400  # the daemon prunes old runs, and would then report all of their frames as missed
TIME_ZONE_STEP_NS = 900 * 10**9
SITE_KEYS = ("die_x", "die_y", "x_um", "y_um")


@dataclass(frozen=True, slots=True)
class PlanSettings:
    source: str
    roots: dict[Path, Path]  # each absolute root, and the path that the user gave for it
    incomplete_timeout_s: float
    image_area: Box | None = None
    header_fields: dict[str, Any] = field(default_factory=dict)  # recipe, bits and pixel_size_nm


class _NotReadyError(Exception):
    """The file must be read again, once it has changed or has been unchanged for `wait_s` seconds."""

    def __init__(self, wait_s: float) -> None:
        self.wait_s = wait_s


class FramePlanner:
    def __init__(
        self,
        settings: PlanSettings,
        state: SendState,
        detector: ChangeDetector,
        manifest: ManifestTracker,
        delivery: Delivery,
        absent_files: AbsentFiles,
    ) -> None:
        self.run, self.frame_count = uuid.uuid4().hex, 0
        self.rowless_paths: set[str] = set()  # files that wait for, or were sent without, a manifest row
        self._settings, self._state, self._detector = settings, state, detector
        self._manifest, self._delivery, self._absent_files = manifest, delivery, absent_files
        self._last_key_at = 0.0
        self._expects_sidecar = False

    def plan_file(self, path: str) -> Iterator[OutgoingFrame]:
        """Yield the frames to send, each already recorded as pending. A file that is not whole stays a candidate."""
        if not self._detector.is_unchanged(path):
            return
        candidate, records = self._detector.candidates[path], self._state.read_frames(path)
        try:
            if candidate.version is None:
                if path in self._absent_files.paths and not records:
                    yield from self._plan_absent_file(path)
                elif not all(record.verdict for record in records.values()):
                    self._require_unchanged_time(candidate, self._settings.incomplete_timeout_s)
                    yield from self._plan_lost_frames(path, records, "it was removed, or its share is down")
                self._absent_files.paths.discard(path)
                del self._detector.candidates[path]
            else:
                yield from self._plan_pages(path, candidate, candidate.version, records)
        except _NotReadyError as error:
            candidate.due_at = max(candidate.changed_at + error.wait_s, time.monotonic())

    def _plan_absent_file(self, path: str) -> Iterator[OutgoingFrame]:
        error = FrameError(f"{format_frame_id(path)} is in the manifest, but does not exist")
        if frame := self._plan_page(path, 0, error, self._describe_page(error, UNKNOWN_VERSION, is_partial=True), None):
            yield frame

    def _require_unchanged_time(self, candidate: Candidate, wait_s: float) -> None:
        if time.monotonic() < candidate.changed_at + wait_s:
            raise _NotReadyError(wait_s)

    def _plan_pages(
        self, path: str, candidate: Candidate, version: FileVersion, records: dict[int, FrameRecord]
    ) -> Iterator[OutgoingFrame]:
        is_partial = self._wait_for_missing_parts(path, candidate, version, is_new=not records)
        timeout_s = self._settings.incomplete_timeout_s
        for page, content in enumerate(self._read_pages(Path(path))):
            if not self._detector.is_unchanged(path):
                return
            if isinstance(content, FrameError):
                if _is_access_error(content):
                    yield from self._plan_inaccessible_page(path, page, content, candidate, version, records)
                self._require_unchanged_time(candidate, timeout_s)
            record, previous = self._describe_page(content, version, is_partial), records.pop(page, None)
            if (
                previous
                and previous.condition != "partial"
                and not previous.verdict
                and previous.digest != record.digest
            ):
                yield from self._plan_lost_frames(path, {page: previous}, "it was overwritten")
                return  # the file is still a candidate, and is read again after that error's verdict
            if frame := self._plan_page(path, page, content, record, previous):
                yield frame
        yield from self._plan_lost_frames(path, records, "it was overwritten")
        self._expects_sidecar = bool(version.sidecars)
        if self._detector.candidates[path] is candidate:
            self._state.store_versions({path: version})
            # A page may have been lost while a later one was waiting to be sent.
            if not any(map(self._delivery.is_lost, self._state.read_frames(path).values())):
                del self._detector.candidates[path]

    def _plan_inaccessible_page(
        self,
        path: str,
        page: int,
        error: FrameError,
        candidate: Candidate,
        version: FileVersion,
        records: dict[int, FrameRecord],
    ) -> Iterator[OutgoingFrame]:
        """Always raises _NotReadyError in the end, as a lock or an I/O error can end without a change to the file."""
        unchanged_s, timeout_s = time.monotonic() - candidate.changed_at, self._settings.incomplete_timeout_s
        if unchanged_s < timeout_s:
            raise _NotReadyError(unchanged_s + ACCESS_RETRY_INTERVAL_S)
        previous, record = records.get(page), self._describe_page(error, version, is_partial=True)
        if previous and previous.digest and (previous.size, previous.mtime_ns) == (version.size, version.mtime_ns):
            yield from self._plan_lost_frames(path, records, str(error))
        elif frame := self._plan_page(path, page, error, record, previous):
            yield frame
        candidate.is_reported = True
        raise _NotReadyError(unchanged_s + max(ACCESS_RETRY_INTERVAL_S, timeout_s))

    def _wait_for_missing_parts(self, path: str, candidate: Candidate, version: FileVersion, is_new: bool) -> bool:
        """Raise _NotReadyError for a while if the file seems to lack something. Return whether that is its own data."""
        try:
            check_tiff_tags(Path(path))
            is_partial = has_unwritten_tail(Path(path))
            wait_s = self._settings.incomplete_timeout_s * SHORT_WAIT_FRACTION
        except FrameError as error:
            if _is_access_error(error):
                return False  # reading its pages reports the cause
            is_partial, wait_s = True, self._settings.incomplete_timeout_s
        lacks_row, lacks_sidecar = not self._manifest.has_row(path), self._expects_sidecar and not version.sidecars
        if lacks_row:
            self.rowless_paths.add(path)
        if version != self._state.versions.get(path) and (is_partial or (is_new and (lacks_row or lacks_sidecar))):
            self._require_unchanged_time(candidate, wait_s)
        return is_partial

    def _read_pages(self, file: Path) -> Iterator[Frame | FrameError]:
        try:
            page_count = count_pages(file)
        except FrameError as error:
            yield error
            return
        for page in range(page_count):
            content: Frame | FrameError
            try:
                content = read_frame(file, page)
            except FrameError as error:
                content = error
            yield content

    def _describe_page(self, content: Frame | FrameError, version: FileVersion, is_partial: bool) -> FrameRecord:
        """Return a record that still needs its key and context."""
        record = FrameRecord(FrameKey("", "", 0), "", "", version.size, version.mtime_ns, None, "partial")
        if isinstance(content, Frame):
            digest = hashlib.sha256(msgspec.json.encode([content.pixels.shape, _get_stage_position(content)]))
            digest.update(np.ascontiguousarray(content.pixels).data)
            record.digest, record.condition = digest.hexdigest()[:24], "partial" if is_partial else "whole"
            metadata = content.bits, content.pixel_size_nm, content.pixel_height_nm, content.image_area
            record.metadata = msgspec.json.encode(metadata).decode()
        return record

    def _plan_page(
        self, path: str, page: int, content: Frame | FrameError, record: FrameRecord, previous: FrameRecord | None
    ) -> OutgoingFrame | None:
        record.context = self._manifest.sources.get_context(Path(path), page)
        record.is_context_final = self._manifest.has_row(path)
        previous_path, key = None, None
        if previous is None:
            previous_path, key = self._find_renamed_frame(page, record)
        elif previous.digest == record.digest and not (previous.verdict and _is_rewritten(previous, record)):
            if previous.is_context_final or not record.is_context_final:
                # The options may have changed since, for the next lot. A frame keeps the context that it was sent with.
                record.context, record.is_context_final = previous.context, previous.is_context_final
            is_unchanged = (previous.metadata, previous.context) == (record.metadata, record.context)
            if is_unchanged and previous.verdict and previous.condition != "lost":
                return None
            key = previous.key
        elif _is_correction(previous, record):
            key = previous.key
        if not record.is_context_final:
            log.warning("the manifest has no row for %s; it is sent again if a row is added", format_frame_id(path))
        record.key = key or self._allocate_key()
        self._state.store_frame(path, page, record, previous_path)
        self._absent_files.record_frame(parse_wafer_key(record.context))
        return OutgoingFrame(path, page, record, self._encode_message(path, page, record, content))

    def _find_renamed_frame(self, page: int, record: FrameRecord) -> tuple[str | None, FrameKey | None]:
        for path, other in self._state.find_frames(record.digest, page) if record.digest else ():
            is_same_file = (other.size, other.mtime_ns) == (record.size, record.mtime_ns)
            if is_same_file and other.key not in self._delivery.in_flight and not os.path.lexists(path):
                return path, other.key
        return None, None

    def _plan_lost_frames(self, path: str, records: dict[int, FrameRecord], cause: str) -> Iterator[OutgoingFrame]:
        """Give the pending `records` an `error`, so that their wafer shows as incomplete unless they were inspected."""
        for page, record in records.items():
            if record.verdict:
                continue
            record.condition = "lost"
            self._state.store_versions({path: UNKNOWN_VERSION})  # so that the file is sent if it returns
            self._state.store_frame(path, page, record)
            error = FrameError(f"{format_frame_id(path, page)} had no verdict, and cannot be sent again: {cause}")
            yield OutgoingFrame(path, page, record, self._encode_message(path, page, record, error))

    def _allocate_key(self) -> FrameKey:
        # Wall-clock time, because the monotonic clock stops while the host is suspended.
        if self.frame_count and time.time() - self._last_key_at > MAX_RUN_IDLE_S:
            self.run, self.frame_count = uuid.uuid4().hex, 0
        if not self.frame_count:
            self._state.open_run(self._settings.source, self.run)
            log.info("sending as source %s, run %s", self._settings.source, self.run)
        self.frame_count, self._last_key_at = self.frame_count + 1, time.time()
        return FrameKey(self._settings.source, self.run, self.frame_count - 1)

    def _encode_message(
        self, path: str, page: int, record: FrameRecord, content: Frame | FrameError
    ) -> list[wire.MessagePart]:
        fields = record.key._asdict() | self._settings.header_fields
        fields |= {"frame_id": format_frame_id(self._get_given_path(Path(path)), page), "context": record.context}
        fields["acquired_at"] = (record.context or {}).get("acquired_at")
        if (loss_count := self._delivery.loss_counts[record.key]) >= MAX_LOSS_COUNT:
            content = FrameError(f"the frame was sent {loss_count} times, and got no verdict; see the daemon's log")
        if isinstance(content, Frame):
            try:
                frame = replace(content, image_area=self._settings.image_area or content.image_area)
                return wire.encode_frame(frame, **fields)
            except FrameError as error:
                content = error
        return wire.encode_unreadable_frame(str(content), **fields)

    def _get_given_path(self, file: Path) -> Path:
        roots = self._settings.roots.items()
        return next((given / file.relative_to(root) for root, given in roots if file.is_relative_to(root)), file)


def _is_access_error(error: FrameError) -> bool:
    """Return whether the OS refused to read the file. Decoders raise OSError too, but without an errno."""
    cause = error.__cause__
    while isinstance(cause, FrameError):
        cause = cause.__cause__
    return isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL)  # EINVAL is a seek to a bad offset


def _get_stage_position(frame: Frame) -> tuple[float, float] | None:
    return frame.acquisition.stage_um if frame.acquisition else None


def _is_rewritten(previous: FrameRecord, record: FrameRecord) -> bool:
    """Return whether a file with the same pixels was written again, not extended or seen in another time zone."""
    return previous.size == record.size and (record.mtime_ns - previous.mtime_ns) % TIME_ZONE_STEP_NS != 0


def _is_correction(previous: FrameRecord, record: FrameRecord) -> bool:
    """Return whether `record` may supersede `previous`. An instrument may instead reuse one name for every site."""
    if previous.digest == record.digest:
        return previous.context == record.context
    previous_site, site = ([(item.context or {}).get(key) for key in SITE_KEYS] for item in (previous, record))
    is_located = any(value is not None for value in previous_site)
    is_same_site = previous_site == site or not is_located or previous.verdict not in INSPECTED_VERDICTS
    is_same_wafer = parse_wafer_key(previous.context) == parse_wafer_key(record.context)
    return previous.condition == "partial" and is_same_wafer and is_same_site
