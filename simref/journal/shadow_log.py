"""STATE/shadow.jsonl: one line for each frame on which a candidate recipe differed from the serving one."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from simref.core.result import Defect, Verdict

FILE_NAMES = ("shadow.1.jsonl", "shadow.jsonl")  # oldest first
MAX_FILE_BYTES = 32 * 2**20


class RecipeOutcome(msgspec.Struct, frozen=True):
    name: str
    sha256: str
    verdict: Verdict
    score: float | None
    reason: str | None


class Reclassification(msgspec.Struct, frozen=True):
    serving: Defect
    candidate: Defect


class ShadowDifference(msgspec.Struct, frozen=True, kw_only=True):
    result_seq: int
    time: str  # of the published result
    frame_id: str | None
    serving: RecipeOutcome
    candidate: RecipeOutcome
    gained: list[Defect]  # defects of the candidate only
    lost: list[Defect]  # defects of the serving recipe only
    reclassified: list[Reclassification]


def append_difference(state_directory: Path, difference: ShadowDifference) -> None:
    """Append a line. A file that has reached MAX_FILE_BYTES replaces the older one first."""
    older_path, path = (state_directory / name for name in FILE_NAMES)
    with suppress(FileNotFoundError):
        if path.stat().st_size >= MAX_FILE_BYTES:
            path.replace(older_path)
    with path.open("a+b") as file:
        if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":  # a full disk truncated the last line
            file.write(b"\n")
        file.write(msgspec.json.encode(difference) + b"\n")


def read_differences(state_directory: Path) -> Iterator[ShadowDifference]:
    """Yield the differences, oldest first. Truncated lines are skipped."""
    for name in FILE_NAMES:
        with suppress(FileNotFoundError), (state_directory / name).open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    yield msgspec.json.decode(line, type=ShadowDifference)
