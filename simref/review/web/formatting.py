"""Formats values for the pages. Times are in the server's time zone."""

import math
import os
import sqlite3
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from simref.analysis.excursions import ControlPoint
from simref.reporting.wafer_sites import format_frame_name
from simref.review.store.wafers import compute_density, compute_exposure

ABSENT = "–"


def build_url(path: str, base: dict[str, Any] | None = None, /, **parameters: Any) -> str:
    """Return `path` with the parameters of `base` and `parameters` that are not None."""
    values = {name: value for name, value in ((base or {}) | parameters).items() if value not in (None, (), [])}
    return f"{path}?{urlencode(values, doseq=True)}" if values else path


def format_count(count: float, noun: str = "", plural: str = "") -> str:
    return f"{count:,.0f} {noun if count == 1 or not noun else plural or f'{noun}s'}".rstrip()


def format_number(value: float | None) -> str:
    """Round to three significant digits."""
    if value is None:
        return ABSENT
    for threshold, suffix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if abs(value) >= threshold * 0.9995:
            return f"{value / threshold:.3g}{suffix}"
    return f"{value:.3g}"


def format_rate(rate: float) -> str:
    """Format a false_alarm_rate as it is typed in a configuration file."""
    return f"{rate:.12f}".rstrip("0").rstrip(".")


def format_time(timestamp: float | None) -> str:
    return ABSENT if timestamp is None else f"{datetime.fromtimestamp(timestamp):%Y-%m-%d %H:%M:%S}"


def format_duration(seconds: float) -> str:
    for unit_s, unit in (86_400, "d"), (3600, "h"), (60, "min"):
        if seconds >= 2 * unit_s:
            return f"{math.floor(seconds / unit_s)} {unit}"
    return f"{max(seconds, 0):.0f} s"


def format_age(timestamp: float) -> str:
    return f"{format_duration(time.time() - timestamp)} ago"


def format_wafer_name(wafer: sqlite3.Row) -> str:
    if wafer["name"]:
        return " · ".join(filter(None, (wafer["lot"], wafer["name"])))
    return " · ".join(filter(None, (wafer["lot"], "No wafer ID", wafer["day"])))


def format_density(totals: sqlite3.Row) -> str:
    density = compute_density(totals)
    return ABSENT if density is None else f"{format_number(density)} /{compute_exposure(totals).unit}"


def format_defect_size(defect: sqlite3.Row) -> str:
    if (size_nm := defect["size_nm"]) is None:
        return f"{max(defect['box_width'], defect['box_height'])} px"
    return f"{size_nm / 1000:.3g} µm" if size_nm >= 999.5 else f"{size_nm:.3g} nm"


def describe_excursion(wafer: sqlite3.Row) -> str:
    point = ControlPoint(compute_density(wafer) or 0.0, wafer["centre"], wafer["upper_limit"], wafer["excursion"])
    return point.describe()


def format_path(path: bytes | os.PathLike[str]) -> str:
    return os.fsencode(path).decode(errors="replace")


FILTERS: dict[str, Callable[..., str]] = {
    "age": format_age,
    "defect_size": format_defect_size,
    "density": format_density,
    "duration": format_duration,
    "excursion": describe_excursion,
    "frame_name": format_frame_name,
    "number": format_number,
    "path": format_path,
    "quantity": format_count,
    "rate": format_rate,
    "time": format_time,
    "wafer_name": format_wafer_name,
}
