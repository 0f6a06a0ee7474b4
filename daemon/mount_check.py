"""Detects a directory whose share is not mounted. Its mount point still accepts files, which nobody would collect."""

import os
import re
from contextlib import suppress
from pathlib import Path

from simref.core.errors import SimrefError

FSTAB_PATH = Path("/etc/fstab")


class MountCheck:
    """A mount point is expected if fstab lists it, or if the directory was on it before, as `record_path` remembers."""

    def __init__(self, directory: Path, record_path: Path) -> None:
        self._directory, self._record_path = directory, record_path

    def require_mounted(self) -> None:
        directory = self._directory.resolve()
        recorded = Path(os.fsdecode(self._record_path.read_bytes())) if self._record_path.exists() else None
        expected = {recorded: f"delete {self._record_path}"} | dict.fromkeys(_read_fstab(), f"edit {FSTAB_PATH}")
        for path in directory, *directory.parents:
            if path.is_mount():
                if path != recorded:
                    self._record_path.write_bytes(os.fsencode(path))
                return
            if path in expected:
                raise SimrefError(
                    f"klarf_directory {self._directory} is on {path}, which is not mounted; mount it, or"
                    f" {expected[path]} if it is now a local directory"
                )


def _read_fstab() -> list[Path]:
    """Return the mount points, but for those of bind mounts, which `is_mount` may not detect."""
    with suppress(OSError):
        rows = [line.split() for line in FSTAB_PATH.read_bytes().splitlines() if not line.lstrip().startswith(b"#")]
        return [
            Path(os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda match: bytes([int(match[1], 8)]), row[1])))
            for row in rows
            if len(row) > 1 and not any(b"bind" in options for options in row[3:4])
        ]
    return []
