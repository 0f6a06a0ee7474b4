"""Accumulates the data of the report's Pareto chart and control charts."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from simref.analysis.excursions import ControlPoint, WaferCount, find_excursions
from simref.core.context_keys import normalise_context
from simref.core.result import Result
from simref.core.wafer_context import WaferKey
from simref.reporting.wafer_sites import parse_time

MAX_PARETO_BARS = 30
NM2_PER_MM2 = 1e12


class ParetoBar(NamedTuple):
    name: str
    item_count: int
    fraction: float  # of the total, as is the next field
    cumulative_fraction: float


class ControlChart(NamedTuple):
    step: str  # with the device, if the frames name one
    unit: str  # of the exposure
    points: list[tuple[WaferKey, ControlPoint]]


@dataclass(slots=True)
class _WaferTotals:
    defect_count: int = 0
    frame_count: int = 0
    area_mm2: float = 0.0
    has_unknown_area: bool = False
    acquired_at: float | None = None  # of its first frame that has the time


def build_pareto_bars(counts: Mapping[str, int]) -> list[ParetoBar]:
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    if len(ranked) > MAX_PARETO_BARS:
        others = ranked[MAX_PARETO_BARS - 1 :]
        ranked[MAX_PARETO_BARS - 1 :] = [(f"{len(others):,} other classes", Counter(dict(others)).total())]
    total = sum(counts.values())
    return [
        ParetoBar(name, item_count, item_count / total, cumulative_count / total)
        for (name, item_count), cumulative_count in zip(ranked, accumulate(n for _, n in ranked), strict=True)
    ]


class DefectTrends:
    """Each wafer's defect density, by process step and device."""

    def __init__(self) -> None:
        self._wafers_by_step: dict[str, dict[WaferKey, _WaferTotals]] = defaultdict(lambda: defaultdict(_WaferTotals))

    def add_result(self, result: Result, wafer: WaferKey) -> None:
        if not (wafer.wafer and result.is_inspected):
            return
        device = normalise_context(result.context).get("device")
        totals = self._wafers_by_step[f"{wafer.step} {device}".lstrip() if device else wafer.step][wafer]
        totals.defect_count += len(result.defects)
        totals.frame_count += 1
        totals.acquired_at = totals.acquired_at or parse_time(result.acquired_at)
        pixel_area_nm2 = (result.pixel_size_nm or 0) * (result.pixel_height_nm or result.pixel_size_nm or 0)
        if result.inspected and 0 < pixel_area_nm2 < NM2_PER_MM2:
            totals.area_mm2 += result.inspected[2] * result.inspected[3] * pixel_area_nm2 / NM2_PER_MM2
        else:
            totals.has_unknown_area = True

    def build_charts(self) -> list[ControlChart]:
        """Return a chart for each step that has several wafers."""
        return [_build_chart(step, wafers) for step, wafers in self._wafers_by_step.items() if len(wafers) > 1]


def _build_chart(step: str, totals_by_wafer: dict[WaferKey, _WaferTotals]) -> ControlChart:
    wafers = list(totals_by_wafer.items())
    if all(totals.acquired_at for _, totals in wafers):  # otherwise the order of the results is the best guide
        wafers.sort(key=lambda item: item[1].acquired_at or 0)
    has_areas = not any(totals.has_unknown_area for _, totals in wafers)
    points = find_excursions(
        [WaferCount(totals.defect_count, totals.area_mm2 if has_areas else totals.frame_count) for _, totals in wafers]
    )
    wafer_points = [(wafer, point) for (wafer, _), point in zip(wafers, points, strict=True)]
    return ControlChart(step, "mm²" if has_areas else "frame", wafer_points)
