"""Combines a frame's context from the options, its stage position, its path and a manifest, in rising precedence."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from simref.core.errors import SimrefError
from simref.core.frame import Acquisition
from simref.core.stage_map import StageMap
from simref.io.context_csv import ContextTable, read_context_table
from simref.io.image_files import format_frame_id, read_acquisition
from simref.io.path_pattern import PathPattern

log = logging.getLogger(__name__)

PITCH_KEYS = ("die_pitch_x_um", "die_pitch_y_um")
MAX_REMEMBERED_WARNINGS = 1000
MIN_REPORTED_ROTATION_DEGREES = 2.0


@dataclass(frozen=True, slots=True)
class ContextSources:
    """If there is a `manifest`, `get_context` needs the copy that `load_manifest` returns."""

    constants: dict[str, Any] = field(default_factory=dict)
    manifest: Path | None = None
    path_pattern: PathPattern | None = None
    stage_map: StageMap | None = None
    table: ContextTable = field(default_factory=ContextTable)
    _warning_keys: set[tuple[Path, str]] = field(default_factory=set)

    def load_manifest(self, files: Sequence[Path]) -> ContextSources:
        """Return a copy with the manifest's rows for `files`. Raises SimrefError if the manifest is invalid."""
        if self.manifest is None:
            return self
        table = read_context_table(self.manifest, list(files))
        if unmatched_files := [file for file in files if file not in table.contexts_by_file]:
            log.warning(
                "manifest %s has no row for %d of %d files, such as %s",
                self.manifest,
                len(unmatched_files),
                len(files),
                unmatched_files[0],
            )
        return replace(self, table=table)

    def get_context(self, file: Path, page: int) -> dict[str, Any] | None:
        """Return the frame's context. A source that fails is omitted, with one warning for each directory."""
        overrides: dict[str, Any] = {}
        if self.path_pattern:
            try:
                overrides = self.path_pattern.parse_path(file)
            except SimrefError as error:
                self._warn_once(file, "path", f"has no context from its path: {error}")
        overrides |= self.table.get_context(file, page)
        context = self.constants | overrides
        if self.stage_map:
            try:
                context = self.constants | self._read_stage_context(self.stage_map, file, page, context) | overrides
            except SimrefError as error:
                self._warn_once(file, "stage", f"has no position on the wafer: {error}")
        return context or None

    def _read_stage_context(
        self, stage_map: StageMap, file: Path, page: int, context: dict[str, Any]
    ) -> dict[str, Any]:
        acquisition = read_acquisition(file, page)
        if acquisition is None or acquisition.stage_um is None:
            raise SimrefError("it has no Zeiss or Thermo Fisher stage position")
        if missing_keys := [key for key in PITCH_KEYS if key not in context]:
            raise SimrefError(f"its context lacks {', '.join(missing_keys)}; pass --die-pitch")
        if abs((acquisition.scan_rotation_degrees + 180) % 360 - 180) >= MIN_REPORTED_ROTATION_DEGREES:
            self._warn_once(
                file,
                "rotation",
                f"has a scan rotation of {acquisition.scan_rotation_degrees:g}°; its defects' positions within the"
                " field are right only if that shows the wafer upright",
            )
        pitch_um = context[PITCH_KEYS[0]], context[PITCH_KEYS[1]]
        anchor = dict(zip(("anchor_x_px", "anchor_y_px"), acquisition.centre_px, strict=True))
        location = stage_map.locate_position(acquisition.stage_um, pitch_um)
        return describe_acquisition(acquisition) | location | {key: context.get(key, anchor[key]) for key in anchor}

    def _warn_once(self, file: Path, topic: str, message: str) -> None:
        if (file.parent, topic) not in self._warning_keys:
            if len(self._warning_keys) >= MAX_REMEMBERED_WARNINGS:
                self._warning_keys.clear()
            self._warning_keys.add((file.parent, topic))
            log.warning("%s %s (reported once for each directory)", format_frame_id(file), message)


def describe_acquisition(acquisition: Acquisition | None) -> dict[str, Any]:
    """Return the context that a file supplies by itself."""
    context: dict[str, Any] = {}
    if acquisition and acquisition.time:
        context["acquired_at"] = acquisition.time
    if acquisition and acquisition.stage_um:
        context["stage_x_um"], context["stage_y_um"] = acquisition.stage_um
    return context
