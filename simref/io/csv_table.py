"""Reads a CSV table that has a file column, in the dialects that spreadsheets export."""

import csv
import io
import re
from collections.abc import Callable, Container, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from simref.core.context_keys import normalise_name
from simref.core.errors import SimrefError

FILE_COLUMNS = {"file", "filename", "file_name", "path", "frame_id"}
DELIMITERS = ",;\t|"
NUMBER_PATTERN_BY_DECIMAL_MARK = {
    ".": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}([,' ]\d{3})+)(\.\d*)?(?<=[\d.])(?<![-+]\.)([eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d*)?(?<=[\d,])(?<![-+],)([eE][-+]?\d+)?"),
}

Row = tuple[int, dict[str, Any]]  # (line number, cells by column name)


def read_table(
    path: Path,
    number_columns: Container[str],
    example_header: str,
    resolve_column_names: Callable[[list[str], list[str], int], list[str]] | None = None,
) -> list[Row]:
    """Return the rows, without their empty cells. Raises SimrefError, csv.Error or UnicodeDecodeError.

    The header, which sets the delimiter, is the first line with a file column. `resolve_column_names` maps its titles,
    their normalised names and its line number to the final names.
    """
    lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    for header_index, line_text in enumerate(lines):
        for delimiter in DELIMITERS:
            titles = [title.strip() for title in next(csv.reader([line_text], delimiter=delimiter), [])]
            column_names = [normalise_name(title) for title in titles]
            if len(column_names) > 1 and (file_columns := [name for name in column_names if name in FILE_COLUMNS]):
                column_names[column_names.index(file_columns[0] if "file" not in file_columns else "file")] = "file"
                line_number = header_index + 1
                if duplicates := [name for name in column_names if name and column_names.count(name) > 1]:
                    raise SimrefError(
                        f"line {line_number} has two columns called {duplicates[0]}; rename or remove one"
                    )
                if resolve_column_names:
                    column_names = resolve_column_names(titles, column_names, line_number)
                rows = list(_parse_rows(lines, header_index, delimiter, column_names))
                _convert_numbers(rows, delimiter, number_columns)
                return rows
    raise SimrefError(f'no line is a header with a "file" column; start the table with one such as {example_header}')


def parse_file_cell(cell: str) -> tuple[str, Path, int]:
    """Return the file name without its `#PAGE` suffix, its path on this system, and the page."""
    name, page = (match[1], int(match[2])) if (match := re.fullmatch(r"(.+)#(\d+)", cell)) else (cell, 0)
    return name, Path(PureWindowsPath(name).as_posix()), page


def _parse_rows(lines: list[str], header_index: int, delimiter: str, column_names: list[str]) -> Iterator[Row]:
    reader = csv.reader(lines[header_index + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    for cells in reader:
        line_number = header_index + 1 + reader.line_num
        cells = [cell.strip() for cell in cells]
        if any(cells[len(column_names) :]):
            raise SimrefError(
                f"line {line_number} has more cells than the header; quote any cell that contains {delimiter!r}"
            )
        row = {name: cell for name, cell in zip(column_names, cells, strict=False) if name and cell}
        if "file" in row and normalise_name(row["file"]) not in FILE_COLUMNS:
            # Normalise whitespace: a no-break space would split one lot into two with identical-looking names.
            yield (
                line_number,
                {name: cell if name == "file" else re.sub(r"\s", " ", cell) for name, cell in row.items()},
            )


def _convert_numbers(rows: list[Row], delimiter: str, number_columns: Container[str]) -> None:
    """Parse numeric cells in place. 1,234 and 1.234 are ambiguous, so one decimal mark must fit all `rows`."""
    cells = [(line_number, row, key) for line_number, row in rows for key in row if key in number_columns]
    decimal_marks = set(NUMBER_PATTERN_BY_DECIMAL_MARK)
    for line_number, row, key in cells:
        row[key] = row[key].replace("\N{MINUS SIGN}", "-")
        decimal_marks = {mark for mark in decimal_marks if NUMBER_PATTERN_BY_DECIMAL_MARK[mark].fullmatch(row[key])}
        if not decimal_marks:
            raise SimrefError(
                f"line {line_number}: {key} is {row[key]!r}; "
                "write a number with no unit, and one decimal mark in all rows"
            )
    for line_number, row, key in cells:
        text = row[key]
        # Spreadsheets that write a decimal comma do not use a comma as the delimiter.
        candidate_marks = {"."} if "." in decimal_marks and delimiter == "," and "," not in text else decimal_marks
        parsed_values = {float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", ".")) for mark in candidate_marks}
        if len(parsed_values) > 1:
            raise SimrefError(
                f"line {line_number}: {key} is {text!r}, "
                f"which may mean {min(parsed_values):g} or {max(parsed_values):g}; "
                "format the column with four decimals"
            )
        row[key] = parsed_values.pop()
