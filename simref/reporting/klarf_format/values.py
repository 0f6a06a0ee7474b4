"""Converts the values whose unit or notation differs between the flat and the nested syntax.

A value that is not of the expected form, such as NA, is left as it is.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from decimal import Decimal

from simref.reporting.klarf_format.document import Column, unquote_string

NUMBER_PATTERN = re.compile(r"[-+]?(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,3})?")
INTEGER_PATTERN = re.compile(r"[-+]?[0-9]{1,18}")
COLUMN_PATTERNS = {
    name: re.compile(rf"(?:(?:{value_pattern})(?:\n|\Z))*+")
    for name, value_pattern in {
        "int32": r"[-+]?(?:[0-9]{1,9}+|1[0-9]{9})",
        "int64": INTEGER_PATTERN.pattern,
        "float": NUMBER_PATTERN.pattern,
    }.items()
}
LENGTHS = {"XREL", "YREL", "XSIZE", "YSIZE", "DSIZE", "DIEPITCH", "DIEORIGIN", "SAMPLECENTERLOCATION"}
AREAS = {"DEFECTAREA", "AREAPERTEST"}
DATE_INDICES = {"FILETIMESTAMP": 0, "RESULTTIMESTAMP": 0, "RECIPEID": 1}  # the index of the date among the values
MARK_ANGLES = {"DOWN": "0", "LEFT": "90", "UP": "180", "RIGHT": "270"}
MARK_SIDES = {angle: side for side, angle in MARK_ANGLES.items()}
FLAT_DATE_FORMAT, NESTED_DATE_FORMAT = "%m-%d-%y", "%m-%d-%Y"
# A flat file quotes names, but not these keywords, dates and times.
UNQUOTED_FIELDS = {"SAMPLETYPE", "SAMPLEORIENTATIONMARKTYPE", "COORDINATESMIRRORED", "TIFFSPEC"}

Converter = Callable[[str], str]


def convert_to_nested_values(name: str, values: list[str]) -> list[str]:
    """Convert the values of the flat record that becomes the field `name`."""
    key = name.upper()
    if key == "SAMPLESIZE" and len(values) == 2:
        return [_scale_to_integer(values[1], 6), "0"]
    if key == "ORIENTATIONMARKLOCATION":
        values = [MARK_ANGLES.get(unquote_string(value).upper(), value) for value in values]
    if key in DATE_INDICES:
        values = _convert_date(values, DATE_INDICES[key], NESTED_DATE_FORMAT)
    if key == "TIFFSPEC":
        return [f'"{unquote_string(value)}"' for value in values]
    return [_quote_unless_number(value) for value in map(_find_converter(key, to_nested=True) or str, values)]


def convert_to_flat_values(name: str, values: list[str]) -> list[str]:
    key = name.upper()
    if key == "SAMPLESIZE" and values:
        return ["1", _scale_number(values[0], -6)]
    if key == "ORIENTATIONMARKLOCATION":
        return [MARK_SIDES.get(value, value) for value in values]
    if (index := DATE_INDICES.get(key)) is not None:
        return [*values[:index], *map(_remove_needless_quotes, _convert_date(values, index, FLAT_DATE_FORMAT)[index:])]
    if key in UNQUOTED_FIELDS:
        return list(map(_remove_needless_quotes, values))
    return list(map(_find_converter(key, to_nested=False) or str, values))


def convert_cells(columns: list[Column], rows: Iterable[list[str]], *, to_nested: bool) -> Iterator[list[str]]:
    converters = [
        (index, converter)
        for index, column in enumerate(columns)
        if (converter := _find_converter(column.name.upper(), to_nested=to_nested))
    ]
    for cells in rows:
        for index, converter in converters:
            cells[index] = converter(cells[index])
        yield cells


def _find_converter(key: str, *, to_nested: bool) -> Converter | None:
    if key in LENGTHS:
        return (lambda value: _scale_to_integer(value, 3)) if to_nested else (lambda value: _scale_number(value, -3))
    if key in AREAS:
        return lambda value: _scale_number(value, 6 if to_nested else -6)
    return None


def _quote_unless_number(value: str) -> str:
    if INTEGER_PATTERN.fullmatch(value):
        return str(int(value))
    return value if NUMBER_PATTERN.fullmatch(value) else f'"{value.strip('"')}"'


def infer_column_type(values: Iterable[str]) -> str:
    """Return the narrowest 1.8 type for a column that a flat file does not type."""
    text = "\n".join(values)  # one match of the whole column is several times faster than one of each value
    return next((name for name, pattern in COLUMN_PATTERNS.items() if pattern.fullmatch(text)), "string")


def parse_number(value: str) -> float | None:
    return float(value) if NUMBER_PATTERN.fullmatch(value) else None


def _scale_number(value: str, exponent: int) -> str:
    if not NUMBER_PATTERN.fullmatch(value):
        return value
    number = Decimal(value).scaleb(exponent).normalize()  # decimal arithmetic, so that no digit changes
    return f"{number:f}" if abs(number.adjusted()) < 20 else f"{number:e}"


def _scale_to_integer(value: str, exponent: int) -> str:
    return f"{float(value) * 10**exponent:z.0f}" if NUMBER_PATTERN.fullmatch(value) else value


def _convert_date(values: list[str], index: int, date_format: str) -> list[str]:
    for source_format in FLAT_DATE_FORMAT, NESTED_DATE_FORMAT, "%Y-%m-%d":
        with suppress(ValueError, IndexError):
            date = datetime.strptime(unquote_string(values[index]), source_format)
            return [*values[:index], date.strftime(date_format), *values[index + 1 :]]
    return values


def _remove_needless_quotes(value: str) -> str:
    return value[1:-1] if re.fullmatch(r'"[\w.:-]+"', value) else value
