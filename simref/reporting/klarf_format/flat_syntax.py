"""Parses KLARF 1.1 and 1.2, and formats 1.2."""

import re
from collections.abc import Iterator
from itertools import batched
from typing import NamedTuple

from simref.reporting.klarf_format.document import (
    CELL_SEPARATOR,
    COUNT_PATTERN,
    TERMINATED_TEXT_PATTERN,
    TOKEN_PATTERN,
    Column,
    FlatDocument,
    ImageListLayout,
    KlarfSyntaxError,
    Statement,
    Table,
    format_excerpt,
    has_name,
)

READABLE_VERSIONS = (["1", "1"], ["1", "2"])
CLASS_LOOKUP_COLUMNS = [Column("CLASSNUMBER", "int32"), Column("CLASSNAME", "string"), Column("CLASSCODE", "string")]
KEYWORD_PATTERN = re.compile(r"[A-Za-z_]\w*+")
LINE_PATTERN = re.compile(r"\S[^\n]*+")
END_PATTERN = re.compile(r"\s*+EndOfFile\s*+;?", re.IGNORECASE)
# If a record that lacks its semicolon absorbed one of these, defects would be lost or get the wrong wafer or image.
ABSORBED_RECORD_PATTERN = re.compile(
    r"\n[ \t]*+(DefectList|DefectRecordSpec|TiffFileName|WaferID|LotID|StepID|EndOfFile)\b", re.IGNORECASE
)


class _UnparsedRows(NamedTuple):
    table: Table
    start: int  # offsets in the file's text
    end: int


def parse_flat_document(text: str) -> FlatDocument:
    items: list[Statement | Table] = []
    defect_lists: list[_UnparsedRows] = []
    columns: list[Column] = []
    for keyword, start, end in _split_records(text):
        match keyword.lower():
            case "fileversion":
                if re.findall(r"\d+", text[start:end]) not in READABLE_VERSIONS:
                    problem = f"FileVersion is {format_excerpt(text[start:end])}, but simref reads 1 1, 1 2 and 1.8"
                    raise KlarfSyntaxError(text, start, problem)
            case "defectrecordspec":
                columns = _parse_columns(text, start, end)
            case "defectlist":
                if not columns:
                    raise KlarfSyntaxError(text, start, "DefectList has no DefectRecordSpec before it")
                items.append(table := Table(keyword, columns, []))
                defect_lists.append(_UnparsedRows(table, start, end))
            case "classlookup":
                items.append(_parse_class_lookup(text, start, end))
            case _:
                first_line, *other_lines = (line.strip() for line in text[start:end].split("\n"))
                items.append(Statement(keyword, "\n".join([first_line, *filter(None, other_lines)])))
    _parse_defect_lists(text, defect_lists)
    return FlatDocument(items)


def format_flat_document(document: FlatDocument) -> Iterator[str]:
    """Yield the file's text in parts. Every continuation line is indented, as some readers skip any other."""
    yield "FileVersion 1 2;\n"
    declared_columns = None
    for item in document.items:
        if isinstance(item, Statement):
            separator = " " if item.text[:1].strip() else ""
            yield f"{item.name}{separator}{item.text.replace('\n', '\n ')};\n"
            if has_name(item, "WaferID"):
                declared_columns = None
            continue
        if has_name(item, "ClassLookup"):
            yield f"ClassLookup {len(item.rows)}"
        else:
            if item.columns != declared_columns:
                declared_columns = item.columns
                yield f"DefectRecordSpec {len(item.columns)} {' '.join(column.name for column in item.columns)} ;\n"
            yield item.name
        yield from (f"\n {row.replace(CELL_SEPARATOR, ' ')}" for row in item.rows)
        yield ";\n"
    yield "EndOfFile;\n"


def _split_records(text: str) -> Iterator[tuple[str, int, int]]:
    """Yield each record's keyword, and the start and end of the rest of it."""
    offset = 0
    while not (end_match := END_PATTERN.match(text, offset)):
        if not (record := TERMINATED_TEXT_PATTERN.match(text, offset)):
            line = LINE_PATTERN.search(text, offset)
            problem = "a record lacks its semicolon or a closing quote" if line else "EndOfFile is missing"
            raise KlarfSyntaxError(text, line.start() if line else offset, f"{problem}; the file may be truncated")
        (start, end), offset = record.span(1), record.end()
        if start == end:
            continue
        if not (keyword := KEYWORD_PATTERN.match(text, start, end)):
            problem = (
                f"a record begins with {format_excerpt(record[1])}, not with a keyword; look for a stray semicolon"
            )
            raise KlarfSyntaxError(text, start, problem)
        if absorbed := ABSORBED_RECORD_PATTERN.search(text, start, end):
            raise KlarfSyntaxError(text, start, f"{keyword[0]} lacks its semicolon before {absorbed[1]}")
        yield keyword[0], keyword.end(), end
    if line := LINE_PATTERN.search(text, end_match.end()):
        raise KlarfSyntaxError(text, line.start(), "there is text after EndOfFile; save each KLARF as its own file")


def _parse_columns(text: str, start: int, end: int) -> list[Column]:
    count, *names = text[start:end].split() or [""]
    if not (names and COUNT_PATTERN.fullmatch(count) and int(count) == len(names)):
        problem = f"DefectRecordSpec declares {format_excerpt(count)} columns, but names {len(names)}"
        raise KlarfSyntaxError(text, start, problem)
    return [Column(name) for name in names]


def _parse_class_lookup(text: str, start: int, end: int) -> Table:
    count, *tokens = TOKEN_PATTERN.findall(text, start, end) or ["0"]
    width = 3 if tokens and COUNT_PATTERN.fullmatch(count) and len(tokens) == 3 * int(count) else 2
    if len(tokens) % width or not all(COUNT_PATTERN.fullmatch(number.removeprefix("-")) for number in tokens[::width]):
        raise KlarfSyntaxError(text, start, "each entry of ClassLookup must be a number and a quoted name")
    rows = [CELL_SEPARATOR.join(cells) for cells in batched(tokens, width, strict=True)]
    return Table("ClassLookup", CLASS_LOOKUP_COLUMNS[:width], rows)


def _parse_defect_lists(text: str, defect_lists: list[_UnparsedRows]) -> None:
    """No record states the layout of IMAGELIST, so use the first in which every row of the file ends a line."""
    errors = []
    for layout in ImageListLayout:
        try:
            for table, start, end in defect_lists:
                table.image_list_layout = layout
                table.rows = list(_parse_rows(text, start, end, table))
            return
        except KlarfSyntaxError as error:
            errors.append(error)
    raise errors[0]


def _parse_rows(text: str, start: int, end: int, table: Table) -> Iterator[str]:
    """A row begins on a new line, and may continue on any number of lines."""
    column_count = len(table.columns)
    list_index, count_index = table.find_column("IMAGELIST"), table.find_column("IMAGECOUNT")
    tokens: list[str] = []
    row_start = start
    for line in LINE_PATTERN.finditer(text, start, end):
        if not tokens:
            row_start = line.start()
        tokens += TOKEN_PATTERN.findall(line[0]) if '"' in line[0] else line[0].split()
        list_length = 1 if list_index is None else _get_image_list_length(tokens, list_index, count_index, table)
        if list_length is None or len(tokens) > column_count - 1 + list_length:
            break
        if len(tokens) == column_count - 1 + list_length:
            if list_index is not None:
                tokens[list_index : list_index + list_length] = [" ".join(tokens[list_index:][:list_length])]
            yield CELL_SEPARATOR.join(tokens)
            tokens = []
    if tokens:
        problem = f"the row of defect {format_excerpt(tokens[0])} does not fit the {column_count} columns"
        raise KlarfSyntaxError(text, row_start, f"{problem} of DefectRecordSpec")


def _get_image_list_length(tokens: list[str], list_index: int, count_index: int | None, table: Table) -> int | None:
    """Return the number of tokens in the IMAGELIST of the row that begins with `tokens`, or None if it is invalid."""
    is_counted = table.image_list_layout is ImageListLayout.COUNTED
    index = list_index if is_counted else count_index
    if index is None or index > list_index:
        return None
    if index >= len(tokens):
        return 1  # the row continues on the next line
    if not COUNT_PATTERN.fullmatch(tokens[index]):
        return None
    if is_counted:
        return 1 + 2 * int(tokens[index])
    return 2 * int(tokens[index]) or int(table.image_list_layout is ImageListLayout.UNCOUNTED)
