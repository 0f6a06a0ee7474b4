"""Formats a result as one line for a terminal."""

from collections import Counter
from datetime import datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from simref.core.result import Defect, Result


def format_result(result: Result, shows_origin: bool = False) -> str:
    """With `shows_origin`, the line includes the verdict's local time, and the frame's lot and wafer."""
    from simref.core.wafer_context import parse_wafer_key

    columns = [f"{result.result_seq:>6}", f"{result.verdict:<13}"]
    columns.append(result.frame_id or ("-" if result.seq is None else f"{result.source}/{result.run}/{result.seq}"))
    if shows_origin:
        wafer_key = parse_wafer_key(result.context)
        columns += [_format_local_time(result.time), f"lot {wafer_key.lot or '-'}", f"wafer {wafer_key.wafer or '-'}"]
    if result.score is not None:
        columns.append(f"score {result.score:.2f}")
    if result.defects:
        columns.append(_format_detections(result.defects, "defect(s)"))
    if result.nuisances:
        columns.append(_format_detections(result.nuisances, "nuisance(s)"))
    if result.count:
        columns.append(f"{result.count} frame(s)")
    if result.reason:
        columns.append(result.reason)
    if not result.journaled:
        columns.append("NOT JOURNALED")
    return escape_control_characters("  ".join(columns))


def _format_local_time(time: str | None) -> str:
    return f"{datetime.fromisoformat(time).astimezone():%Y-%m-%d %H:%M:%S}" if time else "-"


def _format_detections(detections: tuple[Defect, ...], noun: str) -> str:
    class_counts = Counter(detection.class_name for detection in detections if detection.class_name)
    classes = ", ".join(f"{count} {name}" for name, count in class_counts.most_common())
    return f"{len(detections)} {noun}: {classes}" if classes else f"{len(detections)} {noun}"


def escape_control_characters(text: str) -> str:
    """Sender-supplied text must not inject terminal control sequences."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
