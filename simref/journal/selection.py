"""Selects the results of an export, including the lost frames that may belong to it."""

import math
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from simref.core.context_keys import normalise_context
from simref.core.result import Result
from simref.core.wafer_context import IDENTIFIER_KEYS

# A loss that cannot be attributed to a lot or run is selected if it is at most this far from the selected results.
UNATTRIBUTED_LOSS_MARGIN_S = 86_400


class TimedResult(NamedTuple):
    """A result for frames that were processed at some time in [first_time, last_time]."""

    result: Result
    first_time: float
    last_time: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Selection:
    """A filter on results. Values are compared as text, so "7" also matches the number 7."""

    after: int | None = None  # a result_seq: selects every later result, including superseded ones
    since: datetime | None = None
    until: datetime | None = None
    source: str | None = None
    run: str | None = None
    context: dict[str, str] = field(default_factory=dict)

    def matches_time(self, first_time: float, last_time: float) -> bool:
        return (self.since is None or last_time >= self.since.timestamp()) and (
            self.until is None or first_time < self.until.timestamp()
        )

    def matches_run(self, source: str | None, run: str | int | None) -> bool:
        return self.source in (None, source) and (self.run is None or self.run == _format_value(run))


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _matches_context(context: dict[str, Any] | None, expected: dict[str, str]) -> bool:
    context = normalise_context(context)
    return all(key in context and _format_value(context[key]) == value for key, value in expected.items())


class ResultFilter:
    """Applies a selection in one pass. A lost frame's context is partly unknown, so its run decides at the end."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._context = normalise_context(selection.context)
        self._identifiers = {key: value for key, value in self._context.items() if key in IDENTIFIER_KEYS}
        self._run_matches: dict[tuple[str | None, str | int | None], bool] = {}  # for runs with a known context
        self._deferred: list[TimedResult] = []
        self._first_time, self._last_time = math.inf, -math.inf  # of the selected results

    def select_result(self, entry: TimedResult) -> bool:
        """Return whether `entry` is selected now. If not, `select_deferred` may still return it."""
        result, selection = entry.result, self._selection
        if not selection.matches_run(result.source, result.run):
            return False
        matches = self._match_context(result) if selection.context else True
        if not selection.matches_time(entry.first_time, entry.last_time):
            return False
        if matches is None:
            self._deferred.append(entry)
        elif matches:
            self._first_time = min(self._first_time, entry.first_time)
            self._last_time = max(self._last_time, entry.last_time)
        return bool(matches)

    def _match_context(self, result: Result) -> bool | None:
        """Return None if the context of `result` does not decide."""
        if result.verdict != "missed":
            matches = _matches_context(result.context, self._context)
        elif result.context and self._identifiers:
            matches = _matches_context(result.context, self._identifiers)
        else:
            return None if result.run is not None else False
        run = result.source, result.run
        self._run_matches[run] = matches or self._run_matches.get(run, False)
        has_unreadable_context = result.verdict == "error" and result.context is None and result.run is not None
        return None if has_unreadable_context else matches

    def add_received_context(self, source: str, run: str | int, context: dict[str, Any] | None) -> None:
        """Record that the run had a frame with these identifiers, whether or not it has a result."""
        if self._identifiers and not _matches_context(context, self._identifiers):
            self._run_matches.setdefault((source, run), False)

    def select_deferred(self) -> list[Result]:
        return [
            entry.result
            for entry in self._deferred
            if self._run_matches.get((entry.result.source, entry.result.run), self._is_near_results(entry))
        ]

    def select_unattributed(self, entry: TimedResult) -> bool:
        """Return whether to select a loss whose source, run and context are all unknown."""
        selection = self._selection
        selects_all_frames = selection.source is None and selection.run is None and not selection.context
        return selection.matches_time(entry.first_time, entry.last_time) and (
            selects_all_frames or self._is_near_results(entry)
        )

    def _is_near_results(self, entry: TimedResult) -> bool:
        return self._first_time > self._last_time or (
            entry.last_time >= self._first_time - UNATTRIBUTED_LOSS_MARGIN_S
            and entry.first_time <= self._last_time + UNATTRIBUTED_LOSS_MARGIN_S
        )
