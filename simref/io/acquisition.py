"""Parses when and where a frame was acquired, from Thermo Fisher and Zeiss metadata."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any

from simref.core.frame import Acquisition

UM_PER_UNIT = {"nm": 1e-3, "um": 1.0, "μm": 1.0, "mm": 1e3, "m": 1e6}
MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


def parse_fei_acquisition(sections: dict[str, Any], row_count: int, width: int) -> Acquisition:
    """Parse the sections of an FEI tag. `row_count` excludes the data bar, which is appended to the scan."""
    stage, user = sections.get("Stage", {}), sections.get("User", {})
    time_candidates = [
        (str(sections.get("PrivateFei", {}).get("TimeOfCreation")), "%d.%m.%Y %H:%M:%S"),
        (f"{user.get('Date')} {user.get('Time')}", "%m/%d/%Y %I:%M:%S %p"),
    ]
    return Acquisition(
        _parse_local_time(time_candidates),
        _parse_position((stage.get("StageX"), "m"), (stage.get("StageY"), "m")),
        (width / 2, row_count / 2),
        math.degrees(_parse_number(sections.get("Beam", {}).get("ScanRotation")) or 0.0),
    )


def parse_zeiss_acquisition(entries: dict[str, Any], height: int, width: int) -> Acquisition:
    """Parse the entries of a Zeiss tag, each of which is (label, value) or (label, value, unit)."""

    def get_value(key: str) -> Any:
        return entry[1] if len(entry := entries.get(key, ())) > 1 else None

    date = str(get_value("ap_date")).lower()
    for number, name in enumerate(MONTH_NAMES, 1):  # %b would depend on the locale
        date = date.replace(name, str(number))
    is_rotated = get_value("dp_scan_rot") is not False
    return Acquisition(
        _parse_local_time([(f"{date} {get_value('ap_time')}", "%d %m %Y %H:%M:%S")]),
        _parse_position(entries.get("ap_stage_at_x", ())[1:], entries.get("ap_stage_at_y", ())[1:]),
        (width / 2, height / 2),
        (_parse_number(get_value("ap_scanrotation")) or 0.0) if is_rotated else 0.0,
    )


def parse_phenom_acquisition(text: str, row_count: int, width: int) -> Acquisition | None:
    time_match = re.search(r"<time>([^<]+)<", text)
    position_match = re.search(r"<samplePosition>\s*<x>([^<]+)</x>\s*<y>([^<]+)<", text)
    if not (time_match or position_match):
        return None
    return Acquisition(
        _parse_local_time([(time_match[1], "%Y-%m-%dT%H:%M:%S")]) if time_match else None,
        _parse_position((position_match[1], "m"), (position_match[2], "m")) if position_match else None,
        (width / 2, row_count / 2),
    )


def _parse_number(value: Any) -> float | None:
    with suppress(ValueError):
        if math.isfinite(number := float(str(value).replace(",", "."))):
            return number
    return None


def _parse_position(*coordinates: tuple[Any, ...]) -> tuple[float, float] | None:
    """Convert the x and y `coordinates`, each (value, unit), to µm. Return None unless both are lengths."""
    position_um = []
    for coordinate in coordinates:
        scale = UM_PER_UNIT.get(str(coordinate[1]).casefold()) if len(coordinate) == 2 else None
        if scale is None or (value := _parse_number(coordinate[0])) is None or abs(value * scale) > 1e9:
            return None
        position_um.append(round(value * scale, 4))
    return position_um[0], position_um[1]


def _parse_local_time(candidates: Iterable[tuple[str, str]]) -> str | None:
    """Return the first valid (text, format) as RFC 3339. Instruments write no time zone, so this host's is assumed."""
    for text, time_format in candidates:
        with suppress(ValueError, OverflowError, OSError):
            return datetime.strptime(text, time_format).astimezone().isoformat()
    return None
