"""Keeps the context sources of a watched directory up to date, while its manifest grows."""

import logging
import os
import time
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from simref.core.errors import SimrefError
from simref.io.context_csv import ContextTable, read_context_table
from simref.io.context_sources import ContextSources

log = logging.getLogger(__name__)


class ManifestTracker:
    """Raises SimrefError if the manifest is invalid at first. Later, an invalid manifest only has no rows."""

    def __init__(self, sources: ContextSources, settle_s: float) -> None:
        self.sources = sources.load_manifest([])
        self._settle_s = settle_s
        self._version: tuple[int, int] | None = None
        self._changed_at = 0.0
        self._is_version_reported = False
        self._loaded_paths: set[str] = set()
        self._last_error = ""

    def is_loaded(self, path: str) -> bool:
        return self.sources.manifest is None or path in self._loaded_paths

    def has_row(self, path: str) -> bool:
        return self.sources.manifest is None or Path(path) in self.sources.table.contexts_by_file

    def poll_change(self) -> bool:
        """Return True once for each version of the manifest, when it can be read."""
        if (manifest := self.sources.manifest) is None:
            return False
        try:
            with manifest.open("rb") as stream:
                status = os.fstat(stream.fileno())
                stream.seek(max(0, status.st_size - 1))
                has_whole_last_line = stream.read() in (b"\n", b"\r")
        except OSError as error:
            self._log_error(f"manifest {manifest} cannot be read: {error.strerror}")
            return False
        if (version := (status.st_size, status.st_mtime_ns)) != self._version:
            self._version, self._changed_at, self._is_version_reported = version, time.monotonic(), False
            self._loaded_paths.clear()
        if self._is_version_reported or not (
            has_whole_last_line or time.monotonic() >= self._changed_at + self._settle_s
        ):
            return False
        self._is_version_reported = True
        self._loaded_paths.clear()
        return True

    def load_rows(self, paths: Collection[str], other_paths: Iterable[str]) -> None:
        """Make `sources` cover `paths`. A row that names one of `other_paths` must not be taken for one of theirs."""
        if (manifest := self.sources.manifest) is None or not paths:
            return
        self._loaded_paths, table = set(paths), ContextTable()
        if self._is_version_reported:
            names = {path.rpartition(os.sep)[2] for path in paths}
            same_name_paths = [path for path in other_paths if path.rpartition(os.sep)[2] in names]
            try:
                table = read_context_table(manifest, [Path(path) for path in {*paths, *same_name_paths}])
                self._last_error = ""
            except (SimrefError, OSError) as error:
                self._log_error(str(error))
        self.sources = replace(self.sources, table=table)

    def _log_error(self, message: str) -> None:
        if message != self._last_error:
            log.warning("%s", message)
        self._last_error = message
