"""The daemon's live state, which it writes to its state directory for readers on the same host."""

import time
from pathlib import Path
from typing import Literal

import msgspec

STATUS_FILE_NAME = "status.json"
STATUS_INTERVAL_S = 1.0
MAX_STATUS_AGE_S = 10.0

DaemonState = Literal["starting", "serving", "stopping", "stopped"]


class RecipeStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    path: str  # with symbolic links resolved
    sha256: str
    backend: str
    precision: str
    shadow_sha256: str | None = None  # of the candidate that runs beside it


class DaemonStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    time: float  # POSIX time of this status, as is `started_at`
    started_at: float
    state: DaemonState
    frames_per_second: float  # over the last few seconds, without missed frames
    queue_frames: int
    queue_bytes: int
    queue_limit_bytes: int
    frame_counts: dict[str, int]  # by verdict, since `started_at`
    recipes: tuple[RecipeStatus, ...]

    @property
    def is_live(self) -> bool:
        """False once the daemon has stopped, was killed, or cannot write to its disk."""
        return self.state != "stopped" and abs(time.time() - self.time) <= MAX_STATUS_AGE_S


def write_status(state_directory: Path, status: DaemonStatus) -> None:
    temporary_path = state_directory / f"{STATUS_FILE_NAME}.tmp"
    temporary_path.write_bytes(msgspec.json.encode(status))
    temporary_path.replace(state_directory / STATUS_FILE_NAME)


def read_status(state_directory: Path) -> DaemonStatus | None:
    """Return the latest status, or None if there is no readable one."""
    try:
        return msgspec.json.decode((state_directory / STATUS_FILE_NAME).read_bytes(), type=DaemonStatus)
    except OSError, msgspec.DecodeError:
        return None
