"""Reads and writes KLARF files of any version."""

import os
import re
from pathlib import Path

from simref.reporting.klarf_format.document import CELL_SEPARATOR, Document, FlatDocument, KlarfError
from simref.reporting.klarf_format.flat_syntax import format_flat_document, parse_flat_document
from simref.reporting.klarf_format.nested_syntax import format_nested_document, parse_nested_document

MAX_KLARF_MIB = 128  # over a million defects
MAX_ROW_COUNT = 4_000_000  # memory use depends on the rows, which may be very short
SIGNATURE_PATTERN = re.compile(r"\s*+(?:(?P<flat>FileVersion)|Record\s++FileRecord)\b", re.IGNORECASE)
SIGNATURE_BYTES = 256
# No KLARF states its encoding. With this handler, bytes that are not UTF-8 are written back as they were read.
ENCODING_ERRORS = "surrogateescape"


def is_klarf(path: Path) -> bool:
    """Recognise a KLARF by its first record, as tools use many suffixes, or none."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        head = file.read(SIGNATURE_BYTES).replace(b"\0", b"")  # so that UTF-16 gets the reader's error message
    return SIGNATURE_PATTERN.match(head.decode("ascii", errors="ignore")) is not None


def read_document(path: Path) -> Document:
    if (size_mib := path.stat().st_size / 2**20) > MAX_KLARF_MIB:
        raise KlarfError(
            f"KLARF {path} is {size_mib:,.1f} MiB, over the limit of {MAX_KLARF_MIB} MiB; split it by wafer"
        )
    try:
        text = path.read_text(encoding="utf-8-sig", errors=ENCODING_ERRORS)
        if (row_count := max(text.count("\n"), text.count(";"))) > MAX_ROW_COUNT:
            raise KlarfError(f"it has {row_count:,} lines or records, over the limit of {MAX_ROW_COUNT:,}; split it")
        return parse_document(text)
    except KlarfError as error:
        raise KlarfError(f"KLARF {path}: {error}") from error


def parse_document(text: str) -> Document:
    text = text.rstrip("\x1a\0 \n")  # DOS's end-of-file mark, and block padding
    if CELL_SEPARATOR in text:
        raise KlarfError("it is UTF-16 or binary data; save it as ASCII or UTF-8 text")
    if not (signature := SIGNATURE_PATTERN.match(text)):
        raise KlarfError("it must begin with FileVersion or Record FileRecord")
    return parse_flat_document(text) if signature["flat"] else parse_nested_document(text)


def format_document(document: Document) -> str:
    if isinstance(document, FlatDocument):
        return "".join(format_flat_document(document))
    return "".join(format_nested_document(document))


def write_document(path: Path, document: Document) -> None:
    path.write_text(format_document(document), encoding="utf-8", errors=ENCODING_ERRORS, newline="\n")
