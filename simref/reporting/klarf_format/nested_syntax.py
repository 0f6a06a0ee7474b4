"""Parses and formats KLARF 1.8."""

import re
from collections.abc import Iterator
from itertools import batched

from simref.reporting.klarf_format.document import (
    CELL_SEPARATOR,
    COUNT_PATTERN,
    QUOTED_STRING,
    TERMINATED_TEXT_PATTERN,
    Column,
    Field,
    KlarfSyntaxError,
    Record,
    Table,
    format_excerpt,
    unquote_string,
)

MAX_DEPTH = 16
INDENT = "  "
VALUE = rf'{QUOTED_STRING}|[^\s"{{}},;]++'
VALUE_PATTERN = re.compile(VALUE)
TOKEN_PATTERN = re.compile(rf"\s*+({VALUE}|.?)")
IMAGE_LIST = rf'Images?\s*+[0-9]++\s*+\{{(?:[^"{{}}]++|{QUOTED_STRING})*+\}}'
CELL_PATTERN = re.compile(rf"{IMAGE_LIST}|{VALUE}|[{{}}]", re.IGNORECASE)
DELIMITER_PATTERN = re.compile('["{},]')
LINE_BREAK_PATTERN = re.compile(r"\n\s*+")
LIST_END_PATTERN = re.compile(r"\s*+\}")


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._offset = 0

    def parse_file(self) -> Record:
        self._expect_token("Record")
        record = self._parse_record(depth=1)
        if (version := unquote_string(record.identifier or "")) != "1.8":
            raise KlarfSyntaxError(self._text, 0, f"the version is {format_excerpt(version)}, but it must be 1.8")
        self._expect_token("EndOfFile")
        if self._text[self._offset :].strip() not in ("", ";"):
            raise self._build_error("there is text after EndOfFile; save each KLARF as its own file")
        return record

    def _parse_record(self, depth: int) -> Record:
        if depth > MAX_DEPTH:
            raise self._build_error(f"records are nested more than {MAX_DEPTH} deep")
        record = Record(self._read_value("a record's name"))
        if self._peek_token() != "{":
            record.identifier = self._read_value("a record's identifier or {")
        self._expect_token("{")
        while (keyword := self._expect_token("Record", "Field", "List", "}")) != "}":
            if keyword == "Record":
                record.items.append(self._parse_record(depth + 1))
            elif keyword == "Field":
                record.items.append(Field(self._read_value("a field's name"), self._read_counted_values()))
            else:
                record.items.append(self._parse_list())
        return record

    def _parse_list(self) -> Table:
        name = self._read_value("a list's name")
        self._expect_token("{")
        self._expect_token("Columns")
        words = self._read_counted_values()
        if not words or len(words) % 2:
            raise self._build_error(f"each column of {name} must have a type and a name")
        table = Table(name, [Column(column, type_name) for type_name, column in batched(words, 2, strict=True)], [])
        self._expect_token("Data")
        row_count = self._read_count()
        self._expect_token("{")
        while not LIST_END_PATTERN.match(self._text, self._offset):
            table.rows.append(self._parse_row(table))
        if len(table.rows) != row_count:
            raise self._build_error(f"{name} declares {row_count} rows, but has {len(table.rows)}")
        self._expect_token("}")
        self._expect_token("}")
        return table

    def _parse_row(self, table: Table) -> str:
        if not (match := TERMINATED_TEXT_PATTERN.match(self._text, self._offset)):
            raise self._build_error(f"a row of {table.name} has no end; the file may be truncated")
        row, self._offset = match[1], match.end()
        has_delimiters = DELIMITER_PATTERN.search(row)
        cells = CELL_PATTERN.findall(LINE_BREAK_PATTERN.sub(" ", row)) if has_delimiters else row.split()
        if len(cells) != len(table.columns) or "{" in cells or "}" in cells:
            problem = f"the row {format_excerpt(row)} does not fit the {len(table.columns)} columns of {table.name}"
            raise KlarfSyntaxError(self._text, match.start(1), problem)
        return CELL_SEPARATOR.join(cells)

    def _read_counted_values(self) -> list[str]:
        self._read_count()  # the braces make it redundant
        self._expect_token("{")
        values = []
        while (token := self._peek_token()) != "}":
            if token == ",":
                self._read_token()
            else:
                values.append(self._read_value("a value or }"))
        self._read_token()
        return values

    def _read_count(self) -> int:
        if not COUNT_PATTERN.fullmatch(token := self._read_token()):
            raise self._build_token_error("a count", token)
        return int(token)

    def _read_value(self, description: str) -> str:
        if not VALUE_PATTERN.fullmatch(token := self._read_token()):
            raise self._build_token_error(description, token)
        return token

    def _expect_token(self, *alternatives: str) -> str:
        token = self._read_token()
        for alternative in alternatives:
            if token.lower() == alternative.lower():
                return alternative
        raise self._build_token_error(" or ".join(alternatives), token)

    def _peek_token(self) -> str:
        offset, token = self._offset, self._read_token()
        self._offset = offset
        return token

    def _read_token(self) -> str:
        """Return the next token, which is empty at the end of the file."""
        match = TOKEN_PATTERN.match(self._text, self._offset)
        assert match is not None
        self._offset = match.end()
        return match[1]

    def _build_token_error(self, description: str, token: str) -> KlarfSyntaxError:
        found = format_excerpt(token) if token else "the end of the file; it may be truncated"
        return self._build_error(f"expected {description}, but found {found}")

    def _build_error(self, problem: str) -> KlarfSyntaxError:
        return KlarfSyntaxError(self._text, self._offset, problem)


def parse_nested_document(text: str) -> Record:
    return _Parser(text).parse_file()


def format_nested_document(file_record: Record) -> Iterator[str]:
    yield from _format_item(file_record, "")
    yield "EndOfFile;\n"


def _format_item(item: Field | Table | Record, indent: str) -> Iterator[str]:
    inner_indent = indent + INDENT
    if isinstance(item, Field):
        yield f"{indent}Field {item.name} {len(item.values)} {{{', '.join(item.values)}}}\n"
    elif isinstance(item, Table):
        columns = ", ".join(f"{column.type} {column.name}" for column in item.columns)
        yield f"{indent}List {item.name}\n{indent}{{\n{inner_indent}Columns {len(item.columns)} {{ {columns} }}\n"
        yield f"{inner_indent}Data {len(item.rows)}\n{inner_indent}{{\n"
        yield from (f"{inner_indent}{INDENT}{row.replace(CELL_SEPARATOR, ' ')} ;\n" for row in item.rows)
        yield f"{inner_indent}}}\n{indent}}}\n"
    else:
        yield f"{indent}Record {' '.join(filter(None, (item.name, item.identifier)))}\n{indent}{{\n"
        for child in item.items:
            yield from _format_item(child, inner_indent)
        yield f"{indent}}}\n"
