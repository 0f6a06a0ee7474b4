"""A KLARF in memory. Every value is kept as the text that the file has, with its quotes."""

import re
import string
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple
from urllib.parse import quote

from simref.core.errors import SimrefError

# A row is one string, which takes a tenth of the memory of a list of cells. No KLARF contains the separator.
CELL_SEPARATOR = "\0"
QUOTED_STRING = r'"[^"\n]*+"'
TERMINATED_TEXT_PATTERN = re.compile(rf'\s*+((?:[^";]++|{QUOTED_STRING})*+);')
TOKEN_PATTERN = re.compile(rf'{QUOTED_STRING}|[^\s"]++')
COUNT_PATTERN = re.compile(r"[0-9]{1,9}")
SAFE_CHARACTERS = " " + string.punctuation.translate(str.maketrans("", "", '";%\\'))
MAX_QUOTED_LENGTH = 40  # of the file's text in an error message


class KlarfError(SimrefError):
    """A KLARF is malformed, or cannot be expressed in another version."""


class KlarfSyntaxError(KlarfError):
    def __init__(self, text: str, offset: int, problem: str) -> None:
        super().__init__(f"line {text.count('\n', 0, offset) + 1}: {problem}")


class ImageListLayout(Enum):
    """How a flat file writes a defect's images, each of which is a page and a type."""

    COUNTED = auto()  # the number of images comes first
    UNCOUNTED = auto()  # IMAGECOUNT has their number, and an empty list is 0
    UNCOUNTED_OR_ABSENT = auto()  # likewise, but an empty list is omitted


class Column(NamedTuple):
    name: str
    type: str = ""  # only in a nested file


@dataclass(slots=True)
class Table:
    """A List of a nested file, or a DefectList or ClassLookup of a flat one."""

    name: str
    columns: list[Column]
    rows: list[str]
    image_list_layout: ImageListLayout = ImageListLayout.COUNTED

    def find_column(self, name: str) -> int | None:
        return next((index for index, column in enumerate(self.columns) if column.name.upper() == name), None)

    def iterate_cells(self) -> Iterator[list[str]]:
        return (row.split(CELL_SEPARATOR) for row in self.rows)


@dataclass(slots=True)
class Statement:
    """Any other record of a flat file."""

    name: str
    text: str  # between the keyword and the semicolon; some readers depend on its line breaks

    def split_values(self) -> list[str]:
        return TOKEN_PATTERN.findall(self.text)


@dataclass(slots=True)
class Field:
    """A Field of a nested file."""

    name: str
    values: list[str]


@dataclass(slots=True)
class Record:
    """A Record of a nested file. `name` is its kind, such as LotRecord."""

    name: str
    identifier: str | None = None
    items: list[Field | Table | Record] = field(default_factory=list)

    def list_items[T: (Field, Table, Record)](self, item_type: type[T], name: str) -> list[T]:
        return [item for item in self.items if isinstance(item, item_type) and has_name(item, name)]


@dataclass(slots=True)
class FlatDocument:
    """Version 1.1 or 1.2: a sequence of records, each of which holds until it is repeated. Lengths are in µm."""

    items: list[Statement | Table]  # without FileVersion, DefectRecordSpec and EndOfFile, which the writer derives


# Version 1.8 is a tree under one FileRecord. Its lengths are in nm.
Document = FlatDocument | Record


def has_name(item: Statement | Field | Table | Record, name: str) -> bool:
    return item.name.lower() == name.lower()  # tools differ in case: TiffFileName and TiffFilename


def quote_string(text: str) -> str:
    """Quote `text`. KLARF has no escapes, so string and record terminators and non-ASCII text are percent-encoded."""
    return f'"{quote(text, safe=SAFE_CHARACTERS)}"'


def unquote_string(token: str) -> str:
    return token.strip().strip('"')


def format_excerpt(text: str) -> str:
    return repr(text.strip()[:MAX_QUOTED_LENGTH])
