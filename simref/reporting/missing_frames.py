"""Attributes frames that are missing from an output to the wafers that they may belong to."""

from collections import Counter, defaultdict

from simref.core.result import Result
from simref.core.wafer_context import WaferKey, parse_wafer_key

RunKey = tuple[str | None, str | int | None]  # source and run


class MissingFrames:
    """A missing frame counts against every wafer of its run that its context does not rule out."""

    def __init__(self) -> None:
        self._wafers_by_run: dict[RunKey, dict[WaferKey, None]] = defaultdict(dict)  # dicts as ordered sets
        self._frame_counts: Counter[tuple[RunKey, WaferKey, bool]] = Counter()  # the bool is whether it was `missed`

    def add_result(self, result: Result, *, is_missing: bool) -> None:
        """Pass every result, since those that are not missing show which wafers each run has."""
        run, wafer = (result.source, result.run), parse_wafer_key(result.context)
        if wafer.wafer:
            self._wafers_by_run[run][wafer] = None
        if is_missing:
            self._frame_counts[run, wafer, result.verdict == "missed"] += result.count or 1

    def count_by_wafer(self) -> Counter[WaferKey]:
        """Return the number of frames that each wafer may lack."""
        all_wafers = {wafer: None for wafers in self._wafers_by_run.values() for wafer in wafers}
        counts: Counter[WaferKey] = Counter()
        for (run, known_names, is_missed), frame_count in self._frame_counts.items():
            if all(known_names):
                counts[known_names] += frame_count
                continue
            # If no result of a lost run names a wafer, the run may have been of any of them.
            for wafer in self._wafers_by_run.get(run, all_wafers if is_missed else {}):
                if all(known_name in ("", name) for known_name, name in zip(known_names, wafer, strict=True)):
                    counts[wafer] += frame_count
        return counts
