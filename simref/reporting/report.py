"""Builds report.html: charts, patterns, wafer maps, the highest-scoring frames and a table. Its size is bounded."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from simref.core.result import INSPECTED_VERDICTS, Result
from simref.core.wafer_context import WaferKey, parse_die_index, parse_wafer_key
from simref.reporting.html import MAX_TEXT_LENGTH, format_utc_time, format_wafer_name, write_page
from simref.reporting.klarf_review import ReviewSummary
from simref.reporting.missing_frames import MissingFrames
from simref.reporting.report_charts import DefectTrends, build_pareto_bars
from simref.reporting.thumbnails import Thumbnails, encode_jpeg
from simref.reporting.wafer_sites import WaferPattern, WaferSites, format_frame_name

MAX_FRAME_CARDS = 100
MAX_CLOSE_UPS_PER_CARD = 8
MAX_TABLE_ROWS = 100_000
MAX_WAFER_MAPS = 50
MAX_PATTERN_ROWS = 200
MAX_CONTROL_CHARTS, MAX_CHART_POINTS = 12, 200
NO_CLASS = "no class"  # of a defect whose recipe has no classes


class _TopK[T]:
    """Keeps the `capacity` items with the highest scores. Ties are resolved in favour of the earliest item."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._heap: list[tuple[float, int, T]] = []
        self._tie_breaker = count(0, -1)

    def add(self, score: float, item: T) -> None:
        push = heapq.heappush if len(self._heap) < self._capacity else heapq.heappushpop
        push(self._heap, (score, next(self._tie_breaker), item))

    def get_sorted_items(self) -> list[T]:
        return [item for _, _, item in sorted(self._heap, reverse=True)]


class _Configuration(NamedTuple):
    recipe_name: str
    recipe_sha256: str
    backend: str | None
    settings: tuple[tuple[str, float], ...]  # empty if the results do not record them


@dataclass(slots=True)
class _Period:
    """The times of some results. They are ISO 8601 in UTC, so they sort as text."""

    frame_count: int = 0
    first_time: str = ""
    last_time: str = ""

    def add_result(self, result: Result) -> None:
        self.frame_count += 1
        if result.time:
            self.first_time = min(self.first_time or result.time, result.time)
            self.last_time = max(self.last_time, result.time)


@dataclass(slots=True)
class _DieCounts:
    frame_count: int = 0
    defect_count: int = 0
    uninspected_count: int = 0


class Report:
    """Accumulates results one at a time, and retains only the data that the page displays."""

    def __init__(self) -> None:
        self.verdict_counts: Counter[str] = Counter()
        self._result_count = 0
        self._defect_counts: Counter[str] = Counter()  # by class, as are the nuisances
        self._nuisance_counts: Counter[str] = Counter()
        self._trends = DefectTrends()
        self._periods: dict[_Configuration, _Period] = defaultdict(_Period)
        self._missing_frames = MissingFrames()
        self._card_frames: _TopK[tuple[Result, Thumbnails]] = _TopK(MAX_FRAME_CARDS)
        self._table_rows: _TopK[tuple[Any, ...]] = _TopK(MAX_TABLE_ROWS)
        self._wafers: dict[WaferKey, dict[tuple[int, int], _DieCounts]] = defaultdict(lambda: defaultdict(_DieCounts))

    def add_result(self, result: Result, thumbnails: Thumbnails | None) -> None:
        frame_count = result.count or 1
        self.verdict_counts[result.verdict] += frame_count
        self._result_count += 1
        class_names = [defect.class_name or NO_CLASS for defect in (*result.defects, *result.nuisances)]
        if class_names:
            self._defect_counts.update(class_names[: len(result.defects)])
            self._nuisance_counts.update(class_names[len(result.defects) :])
        if result.recipe:
            settings = tuple((result.settings or {}).items())
            configuration = _Configuration(result.recipe["name"], result.recipe["sha256"], result.backend, settings)
            self._periods[configuration].add_result(result)
        self._missing_frames.add_result(result, is_missing=not result.is_inspected)

        wafer = parse_wafer_key(result.context)
        self._trends.add_result(result, wafer)
        location = format_wafer_name(wafer)
        if die := parse_die_index(result.context):
            counts = self._wafers[wafer][die.die_x, die.die_y]
            counts.frame_count += frame_count
            counts.defect_count += len(result.defects)
            counts.uninspected_count += frame_count * (not result.is_inspected)
            location = _format_die_location(wafer, die.die_x, die.die_y)

        score = None if result.score is None else round(result.score, 3)
        reason = f"{frame_count:,} frames: {result.reason}" if frame_count > 1 else result.reason or ""
        row = (
            format_frame_name(result)[:MAX_TEXT_LENGTH],
            result.verdict,
            score,
            len(result.defects),
            ", ".join(sorted(set(class_names) - {NO_CLASS}))[:MAX_TEXT_LENGTH],
            location,
            reason[:MAX_TEXT_LENGTH],
            format_utc_time(result.time),
        )
        # An uninspected frame may contain defects, so it ranks at the threshold, just above the clean frames.
        ranking_score = 1.0 if result.score is None else result.score
        self._table_rows.add(ranking_score, row)
        if thumbnails and (thumbnails.overview or thumbnails.atlas):
            without_arrays = replace(result, mask=None, reference=None)
            without_mask = msgspec.structs.replace(thumbnails, mask=b"", reference=b"")
            self._card_frames.add(ranking_score, (without_arrays, without_mask))

    def write(self, path: Path, sites: WaferSites, klarf_warnings: Sequence[str], review: ReviewSummary | None) -> None:
        """`sites` must have the same results."""
        patterns = sorted(sites.list_patterns(), key=lambda item: -len(item.pattern.members))
        # An inspector chose the sites of a review, so their density says nothing about the wafer's.
        charts = [] if review else self._trends.build_charts()
        excursions = [(wafer, point) for chart in charts for wafer, point in chart.points if point.excursion]
        charts.sort(key=lambda chart: not any(point.excursion for _, point in chart.points))
        missing_counts = self._missing_frames.count_by_wafer()
        wafers = sorted(self._wafers.items(), key=lambda item: -sum(die.defect_count for die in item[1].values()))
        write_page(
            path,
            "report.html",
            verdict_counts=self.verdict_counts,
            result_count=self._result_count,
            defect_count=self._defect_counts.total(),
            defect_bars=build_pareto_bars(self._defect_counts) if self._defect_counts.keys() - {NO_CLASS} else [],
            nuisance_count=self._nuisance_counts.total(),
            nuisance_bars=build_pareto_bars(self._nuisance_counts),
            review=review and _build_review_section(review),
            pattern_count=len(patterns),
            patterns=patterns[:MAX_PATTERN_ROWS],
            excursion_count=len(excursions),
            excursions=excursions[-MAX_PATTERN_ROWS:],
            charts=[chart._replace(points=chart.points[-MAX_CHART_POINTS:]) for chart in charts[:MAX_CONTROL_CHARTS]],
            is_located=bool(sites.list_wafers()),
            unlocated_count=sites.omitted_count,
            periods=self._periods.items(),
            uninspected_count=sum(n for verdict, n in self.verdict_counts.items() if verdict not in INSPECTED_VERDICTS),
            incomplete_wafer_count=len(missing_counts),
            incomplete_wafers=[
                (format_wafer_name(wafer), n) for wafer, n in missing_counts.most_common(MAX_WAFER_MAPS)
            ],
            klarf_warnings=[warning[: 2 * MAX_TEXT_LENGTH] for warning in klarf_warnings],
            cards=[build_frame_card(*item) for item in self._card_frames.get_sorted_items()],
            wafer_count=len(wafers),
            maps=[
                _build_wafer_map(wafer, dies, missing_counts[wafer], patterns)
                for wafer, dies in wafers[:MAX_WAFER_MAPS]
            ],
            rows=self._table_rows.get_sorted_items(),
        )


def _format_die_location(wafer: WaferKey, die_x: int, die_y: int) -> str:
    return f"{format_wafer_name(wafer)} die ({die_x}, {die_y})".lstrip()


def build_frame_card(result: Result, thumbnails: Thumbnails) -> dict[str, Any]:
    """Return the `card` argument of the macro in `templates/frame.html`."""
    detections = zip((*result.defects, *result.nuisances), thumbnails.find_windows(result), strict=True)
    ranked = sorted(
        ((index >= len(result.defects), defect, window) for index, (defect, window) in enumerate(detections) if window),
        key=lambda item: (item[0], -item[1].score),  # nuisances last
    )[:MAX_CLOSE_UPS_PER_CARD]
    windows = tuple(window for *_, window in ranked)
    close_ups = Thumbnails(atlas=thumbnails.atlas, windows=windows).decode_close_ups()
    return {
        "name": format_frame_name(result)[:MAX_TEXT_LENGTH],
        "result": result,
        "context": [f"{key} {value}"[:MAX_TEXT_LENGTH] for key, value in islice((result.context or {}).items(), 20)],
        "overview": thumbnails.overview,
        "close_ups": [
            (defect, is_nuisance, encode_jpeg(image))
            for (is_nuisance, defect, _), image in zip(ranked, close_ups, strict=True)
        ],
    }


def _build_review_section(review: ReviewSummary) -> dict[str, Any]:
    counts = review.count_by_name()
    return {
        "candidate_count": counts.total(),
        "uninspected_count": review.count_uninspected(),
        "bars": build_pareto_bars(counts),
        "muted_names": {
            candidate_class.name for candidate_class in review.class_counts if not candidate_class.is_defect
        },
    }


def _build_wafer_map(
    wafer: WaferKey, dies: dict[tuple[int, int], _DieCounts], missing_count: int, patterns: list[WaferPattern]
) -> dict[str, Any]:
    patterns = [item for item in patterns if item.wafer == wafer]
    x_indices, y_indices = zip(*dies, strict=True)
    max_die_defects = max(die.defect_count for die in dies.values())
    log_max = math.log1p(max_die_defects or 1)
    return {
        "name": format_wafer_name(wafer) or "Unnamed wafer",
        "missing_count": missing_count,
        "pattern_counts": Counter(item.pattern.kind for item in patterns),
        "pattern_kinds": {die: item.pattern.kind for item in patterns for die in item.dies},
        "defect_count": sum(die.defect_count for die in dies.values()),
        "max_die_defects": max_die_defects,
        "x_range": (min(x_indices), max(x_indices)),
        "y_range": (min(y_indices), max(y_indices)),
        "dies": [
            (x, y, die, _format_die_location(wafer, x, y), math.log1p(die.defect_count) / log_max)
            for (x, y), die in dies.items()
        ],
    }
