"""Lists the defects of a document, with their images and their positions as frame context."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from simref.reporting.klarf_format.document import (
    CELL_SEPARATOR,
    Document,
    FlatDocument,
    Statement,
    Table,
    has_name,
    unquote_string,
)
from simref.reporting.klarf_format.files import ENCODING_ERRORS
from simref.reporting.klarf_format.image_lists import ImageReference
from simref.reporting.klarf_format.to_nested import convert_to_nested
from simref.reporting.klarf_format.values import parse_number
from simref.reporting.klarf_format.wafers import Wafer, find_wafers

# The context keys of each field's values and of each column, with the divisor that converts from nm. 1 is an index.
FIELD_KEYS = {
    "DiePitch": (("die_pitch_x_um", "die_pitch_y_um"), 1000),
    "SampleCenterLocation": (("center_x_um", "center_y_um"), 1000),
    "SlotNumber": (("slot",), 1),
    "SampleSize": (("wafer_diameter_mm",), 1_000_000),
}
COLUMN_KEYS = {"XINDEX": ("die_x", 1), "YINDEX": ("die_y", 1), "XREL": ("x_um", 1000), "YREL": ("y_um", 1000)}


class Candidate(NamedTuple):
    defect_id: str
    images: list[ImageReference]
    context: dict[str, Any]  # without the position if there are no images


def list_candidates(document: Document) -> list[Candidate]:
    """Return the rows of every DefectList, in the order of `find_defect_lists`."""
    if isinstance(document, FlatDocument):
        document = FlatDocument(list(map(_drop_unused_columns, document.items)))  # converting them is slow
    return [
        candidate
        for wafer in find_wafers(convert_to_nested(document))
        for table in wafer.record.list_items(Table, "DefectList")
        for candidate in _read_candidates(table, wafer)
    ]


def decode_text(text: str) -> str:
    """Return text from a KLARF in a form that JSON can encode. Bytes that are not UTF-8 are escaped."""
    return unquote_string(text).encode(errors=ENCODING_ERRORS).decode(errors="backslashreplace")


def _drop_unused_columns(item: Statement | Table) -> Statement | Table:
    if not (isinstance(item, Table) and has_name(item, "DefectList")):
        return item
    used_names = {"DEFECTID", "IMAGECOUNT", "IMAGELIST", *COLUMN_KEYS}
    indices = [index for index, column in enumerate(item.columns) if index == 0 or column.name.upper() in used_names]
    rows = [CELL_SEPARATOR.join([cells[index] for index in indices]) for cells in item.iterate_cells()]
    return Table(item.name, [item.columns[index] for index in indices], rows, item.image_list_layout)


def _read_candidates(table: Table, wafer: Wafer) -> Iterator[Candidate]:
    wafer_context, id_index = _build_wafer_context(wafer), table.find_column("DEFECTID") or 0
    columns = [(index, *keys) for name, keys in COLUMN_KEYS.items() if (index := table.find_column(name)) is not None]
    for cells, images in zip(table.iterate_cells(), wafer.decode_images(table), strict=True):
        context = wafer_context
        if images:
            position = {key: _scale_value(cells[index], divisor) for index, key, divisor in columns}
            context = context | {key: value for key, value in position.items() if value is not None}
        yield Candidate(decode_text(cells[id_index]), images, context)


def _build_wafer_context(wafer: Wafer) -> dict[str, Any]:
    names = {
        "lot": wafer.lot.identifier or "",
        "wafer": wafer.record.identifier or "",
        "step": " ".join(wafer.get_values("StepID")),
        "device": " ".join(wafer.get_values("DeviceID")),
    }
    context: dict[str, Any] = {key: decode_text(name) for key, name in names.items()}
    for name, (keys, divisor) in FIELD_KEYS.items():
        context |= {key: _scale_value(value, divisor) for key, value in zip(keys, wafer.get_values(name), strict=False)}
    if not context["wafer"] and context.get("slot") is not None:
        context["wafer"] = f"slot {context['slot']}"
    return {key: value for key, value in context.items() if value not in (None, "")}


def _scale_value(text: str, divisor: int) -> float | int | None:
    number = parse_number(text)
    if number is None or abs(number) > 1e15:
        return None
    return int(number / divisor) if number % divisor == 0 else number / divisor
