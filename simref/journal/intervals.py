"""Sets of sequence numbers, stored as intervals."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from simref.journal.schema import ContextSpan

Interval = tuple[int, int]  # a half-open range: [start, stop)


class IntervalSet:
    """A set of integers, stored as merged intervals so that its size does not grow with a run's length."""

    def __init__(self) -> None:
        self._bounds: list[int] = []  # start, stop, start, stop...

    def find_missing(self, start: int, stop: int) -> list[Interval]:
        """Return the parts of [start, stop) that are not in the set."""
        if start >= stop:
            return []
        low, high = bisect_right(self._bounds, start), bisect_left(self._bounds, stop)
        bounds = [start] * (1 - low % 2) + self._bounds[low:high] + [stop] * (1 - high % 2)
        return list(zip(bounds[::2], bounds[1::2], strict=True))

    def add_interval(self, start: int, stop: int) -> list[Interval]:
        """Add [start, stop), and return the parts of it that were not in the set."""
        if missing_intervals := self.find_missing(start, stop):
            low, high = bisect_left(self._bounds, start), bisect_right(self._bounds, stop)
            self._bounds[low:high] = [start] * (1 - low % 2) + [stop] * (1 - high % 2)
        return missing_intervals


def split_by_wafer(start: int, stop: int, spans: Iterable[ContextSpan]) -> list[tuple[int, int, str | None]]:
    """Partition [start, stop) into (start, stop, wafer key), with the key None where no span applies."""
    covered = IntervalSet()
    parts: list[tuple[int, int, str | None]] = []
    overlapping_spans = [span for span in spans if span.start < stop and span.stop > start]
    # On a shared stream, a span also covers the frames that other daemons received, so the shortest is the most exact.
    for span in sorted(overlapping_spans, key=lambda span: span.stop - span.start):
        intervals = covered.add_interval(max(start, span.start), min(stop, span.stop))
        parts += [(*interval, span.wafer_key) for interval in intervals]
    parts += [(*interval, None) for interval in covered.find_missing(start, stop)]
    return sorted(parts, key=lambda part: part[0])
