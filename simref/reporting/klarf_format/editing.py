"""Changes the classes and the header of a document in place, in either syntax."""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from urllib.parse import unquote

from simref.reporting.klarf_format.document import (
    CELL_SEPARATOR,
    COUNT_PATTERN,
    Column,
    Document,
    Field,
    FlatDocument,
    Record,
    Statement,
    Table,
    has_name,
    quote_string,
    unquote_string,
)
from simref.reporting.klarf_format.flat_syntax import CLASS_LOOKUP_COLUMNS
from simref.reporting.klarf_format.image_lists import find_image_columns
from simref.reporting.klarf_format.values import FLAT_DATE_FORMAT, NESTED_DATE_FORMAT
from simref.reporting.klarf_format.wafers import find_wafers


def find_defect_lists(document: Document) -> list[Table]:
    if isinstance(document, FlatDocument):
        return [item for item in document.items if isinstance(item, Table) and has_name(item, "DefectList")]
    return [table for wafer in find_wafers(document) for table in wafer.record.list_items(Table, "DefectList")]


def set_class_numbers(document: Document, class_numbers: Iterator[int]) -> None:
    """Set the CLASSNUMBER of each row, in order. A list that lacks the column gets it before its images."""
    for table in find_defect_lists(document):
        index, old_cell_count = table.find_column("CLASSNUMBER"), 1
        if index is None:
            image_indices = [*find_image_columns(table), *map(table.find_column, ("IMAGECOUNT", "IMAGELIST"))]
            index, old_cell_count = min(filter(None, image_indices), default=len(table.columns)), 0
            column = Column("CLASSNUMBER", "int32" if isinstance(document, Record) else "")
            table.columns = [*table.columns[:index], column, *table.columns[index:]]
        for row_index, cells in enumerate(table.iterate_cells()):
            cells[index : index + old_cell_count] = [str(next(class_numbers))]
            table.rows[row_index] = CELL_SEPARATOR.join(cells)


def read_class_lookup(document: Document) -> dict[int, str]:
    """Return the name of each class number that any of the document's lookups defines."""
    return {
        number: name for table in _find_class_lookups(document) for number, name in _read_class_entries(table).items()
    }


def add_class_entries(document: Document, names: Mapping[int, str]) -> None:
    """Make every wafer's lookup define the numbers in `names`. Existing entries are unchanged."""
    _create_missing_lookups(document)
    for table in _find_class_lookups(document):
        number_index, name_index = _find_lookup_columns(table)
        for number in sorted(names.keys() - _read_class_entries(table).keys()):
            cells = ['""' if column.type.lower() == "string" else "0" for column in table.columns]
            cells[number_index], cells[name_index] = str(number), quote_string(names[number])
            table.rows.append(CELL_SEPARATOR.join(cells))


def set_file_timestamp(document: Document, time: datetime) -> None:
    for item in document.items:
        if isinstance(item, Statement) and has_name(item, "FileTimestamp"):
            item.text = f"{time:{FLAT_DATE_FORMAT} %H:%M:%S}"
        elif isinstance(item, Field) and has_name(item, "FileTimestamp"):
            item.values = [f'"{time:{NESTED_DATE_FORMAT}}"', f'"{time:%H:%M:%S}"']


def update_results_id(document: Document, update_text: Callable[[str], str]) -> None:
    """Replace the text of the first ResultsID, which is added if the document has none."""
    if isinstance(document, FlatDocument):
        items = document.items
        statement = next((item for item in items if isinstance(item, Statement) and has_name(item, "ResultsID")), None)
        if statement is None:
            index = next((index + 1 for index, item in enumerate(items) if has_name(item, "StepID")), 0)
            items.insert(index, statement := Statement("ResultsID", ""))
        statement.text = f'"{update_text(" ".join(map(unquote_string, statement.split_values())))}"'
    else:
        record = next(iter(document.list_items(Record, "LotRecord")), document)
        if not record.list_items(Field, "ResultsID"):
            record.items.insert(0, Field("ResultsID", []))
        field = record.list_items(Field, "ResultsID")[0]
        field.values = [f'"{update_text(" ".join(map(unquote_string, field.values)))}"']


def _find_class_lookups(parent: Document) -> Iterator[Table]:
    for item in parent.items:
        if isinstance(item, Record):
            yield from _find_class_lookups(item)
        elif isinstance(item, Table) and item.name.lower() in ("classlookup", "classlookuplist") and item.columns[1:]:
            yield item


def _create_missing_lookups(document: Document) -> None:
    if isinstance(document, Record):
        for wafer in list(find_wafers(document)):
            if not any(record.list_items(Table, "ClassLookupList") for record in (wafer.record, wafer.lot)):
                wafer.lot.items.append(Table("ClassLookupList", CLASS_LOOKUP_COLUMNS, []))
    elif not any(_find_class_lookups(document)):
        names = ("inspectiontest", "defectlist")
        index = next((index for index, item in enumerate(document.items) if item.name.lower() in names), 0)
        document.items.insert(index, Table("ClassLookup", CLASS_LOOKUP_COLUMNS[:2], []))


def _find_lookup_columns(table: Table) -> tuple[int, int]:
    name_index = table.find_column("CLASSNAME")
    return table.find_column("CLASSNUMBER") or 0, 1 if name_index is None else name_index


def _read_class_entries(table: Table) -> dict[int, str]:
    number_index, name_index = _find_lookup_columns(table)
    return {
        int(cells[number_index]): unquote(unquote_string(cells[name_index]))
        for cells in table.iterate_cells()
        if COUNT_PATTERN.fullmatch(cells[number_index])  # simref assigns no negative number
    }
