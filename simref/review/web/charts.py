"""Lays out the trend chart, in the coordinates of its SVG."""

import math
import sqlite3
from typing import NamedTuple

from simref.review.store.wafers import compute_density, compute_exposure

WIDTH, HEIGHT = 800, 230
LEFT, RIGHT, TOP, BOTTOM = 52, 790, 12, 202
MAX_LABEL_COUNT = 7


class TrendChart(NamedTuple):
    step: str
    unit: str
    points: list[tuple[float, float, sqlite3.Row]]
    ticks: list[tuple[float, float]]  # y and value
    labels: list[tuple[float, sqlite3.Row]]
    line: str  # this and the next two are SVG paths
    centre_line: str
    limit_line: str


def build_trend_chart(wafers: list[sqlite3.Row]) -> TrendChart | None:
    """Chart the wafers that have the same step and unit as the latest."""
    wafers = sorted(
        (wafer for wafer in wafers if wafer["inspected_count"]), key=lambda row: (row["first_time"], row["id"])
    )
    if not wafers:
        return None
    step, unit = wafers[-1]["step"], compute_exposure(wafers[-1]).unit
    wafers = [wafer for wafer in wafers if (wafer["step"], compute_exposure(wafer).unit) == (step, unit)]
    densities = [compute_density(wafer) or 0.0 for wafer in wafers]
    # A wafer that has only just started has a very wide limit, which must not flatten the chart.
    limits = sorted(wafer["upper_limit"] or 0.0 for wafer in wafers)
    highest = 1.05 * max(*densities, limits[len(limits) * 3 // 4]) or 1.0
    magnitude = 10 ** math.floor(math.log10(highest / 4))
    tick_step = next(factor * magnitude for factor in (1, 2, 2.5, 5, 10) if factor * magnitude * 5 >= highest)
    tick_count = math.ceil(highest / tick_step)
    slot_width = (RIGHT - LEFT) / len(wafers)

    def scale_value(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * min(value / (tick_count * tick_step), 1), 1)

    def trace_steps(column: str) -> str:
        segments = [
            f"{LEFT + index * slot_width:.1f} {scale_value(wafer[column])}h{slot_width:.2f}"
            for index, wafer in enumerate(wafers)
            if wafer[column] is not None
        ]
        return f"M{'L'.join(segments)}" if segments else ""

    points = [
        (round(LEFT + (index + 0.5) * slot_width, 1), scale_value(density), wafer)
        for index, (density, wafer) in enumerate(zip(densities, wafers, strict=True))
    ]
    label_stride = math.ceil(len(points) / MAX_LABEL_COUNT)
    return TrendChart(
        step,
        unit,
        points,
        [(scale_value(index * tick_step), index * tick_step) for index in range(tick_count + 1)],
        [(x, wafer) for x, _, wafer in points[label_stride // 2 :: label_stride]],
        "M" + "L".join(f"{x} {y}" for x, y, _ in points),
        trace_steps("centre"),
        trace_steps("upper_limit"),
    )
