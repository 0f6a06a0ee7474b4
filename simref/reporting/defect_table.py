"""Formats defects.csv, which has one row for each defect and each nuisance."""

import codecs
import csv
import io
import re
from collections.abc import Iterable
from typing import Any, BinaryIO

from simref.core.context_keys import normalise_context
from simref.core.result import Defect, Result
from simref.reporting.thumbnails import list_defect_ids
from simref.reporting.wafer_sites import CANDIDATE_KEY, format_frame_name

CONTEXT_COLUMNS = ("lot", "wafer", "step", "die_x", "die_y")
DEFECT_COLUMNS = ("x", "y", "left", "top", "width_px", "height_px", "area_px", "score")
SIZE_COLUMNS = ("width_nm", "height_nm", "area_nm2")
# The columns of the releases without classes. Later ones are appended, so that no column moves.
LEGACY_COLUMNS = ("frame_id", *CONTEXT_COLUMNS, *DEFECT_COLUMNS, *SIZE_COLUMNS, "mask")
COLUMNS = (*LEGACY_COLUMNS, "id", "class", "class_confidence", "nuisance", CANDIDATE_KEY)
NEGATIVE_INTEGER_PATTERN = re.compile(r"-[0-9]+")


def write_defect_table(file: BinaryIO, results: Iterable[Result]) -> None:
    """Write a table that is not part of an output directory, and so names no masks."""
    file.write(encode_table_header())
    file.writelines(encode_defect_rows(result, None) for result in results)


def encode_table_header(columns: tuple[str, ...] = COLUMNS) -> bytes:
    # Without the byte order mark, Excel decodes the file in a legacy code page.
    return codecs.BOM_UTF8 + _encode_rows([columns])


def encode_defect_rows(result: Result, mask_path: str | None) -> bytes:
    """Return the rows of `result`. An existing table is recognised as unedited by comparing it with these bytes."""
    if not (result.defects or result.nuisances):
        return b""
    context = normalise_context(result.context)
    *frame_cells, candidate_id = (
        value if NEGATIVE_INTEGER_PATTERN.fullmatch(str(value)) else _escape_formula(value)
        for value in (format_frame_name(result), *map(context.get, (*CONTEXT_COLUMNS, CANDIDATE_KEY)))
    )
    defect_ids = iter(list_defect_ids(result))
    return _encode_rows(
        (
            *frame_cells,
            *_list_defect_cells(defect),
            None if is_nuisance else mask_path,
            next(defect_ids),
            _escape_formula(defect.class_name),
            defect.class_confidence,
            "yes" if is_nuisance else "no",
            candidate_id,
        )
        for is_nuisance, detections in ((False, result.defects), (True, result.nuisances))
        for defect in detections
    )


def encode_legacy_rows(result: Result, mask_path: str | None) -> bytes:
    """Return the rows of a table with LEGACY_COLUMNS, so that it too can be recognised as unedited."""
    values = format_frame_name(result), *map((result.context or {}).get, CONTEXT_COLUMNS)
    return _encode_rows(
        (*map(_escape_formula, values), *_list_defect_cells(defect), mask_path) for defect in result.defects
    )


def _list_defect_cells(defect: Defect) -> tuple[Any, ...]:
    size_cells = defect.width_nm, defect.height_nm, defect.area_nm2
    return defect.x, defect.y, *defect.box, defect.area_px, defect.score, *size_cells


def _encode_rows(rows: Iterable[tuple[Any, ...]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _escape_formula(value: Any) -> Any:
    """Prefix text that a spreadsheet would evaluate as a formula with an apostrophe."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
