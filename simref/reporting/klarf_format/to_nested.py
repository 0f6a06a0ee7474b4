"""Converts a flat document to version 1.8."""

from collections import defaultdict
from itertools import batched

from simref.reporting.klarf_format.document import (
    CELL_SEPARATOR,
    Column,
    Document,
    Field,
    Record,
    Statement,
    Table,
    has_name,
    unquote_string,
)
from simref.reporting.klarf_format.flat_syntax import CLASS_LOOKUP_COLUMNS
from simref.reporting.klarf_format.image_lists import (
    IMAGE_LIST_TYPE,
    PageCounter,
    decode_flat_images,
    encode_nested_images,
)
from simref.reporting.klarf_format.values import (
    convert_cells,
    convert_to_nested_values,
    infer_column_type,
)

NESTED_NAMES = {"setupid": "RecipeID", "slot": "SlotNumber"}
LOT_FIELDS = {
    *("deviceid", "diepitch", "inspectionstationid", "orientationmarklocation", "recipeid", "resultsid"),
    *("resulttimestamp", "sampleorientationmarktype", "samplesize", "sampletype", "stepid", "tiffspec"),
}
WAFER_FIELDS = {"dieorigin", "samplecenterlocation", "slotnumber"}
DIE_COLUMNS = [Column("XINDEX"), Column("YINDEX")]


def convert_to_nested(document: Document) -> Record:
    if isinstance(document, Record):
        return document
    builder = _NestedDocumentBuilder()
    for item in document.items:
        if isinstance(item, Statement):
            builder.add_statement(item)
        elif has_name(item, "ClassLookup"):
            builder.add_class_lookup(item)
        else:
            builder.add_defect_list(item)
    return builder.finish_document()


class _NestedDocumentBuilder:
    """Header records hold until they are repeated. A wafer takes those in force at its first DefectList."""

    def __init__(self) -> None:
        self._file = Record("FileRecord", '"1.8"')
        self._lot: Record | None = None
        self._lot_id = '""'
        self._lot_fields: list[Field] = []
        self._header: dict[str, Field] = {}
        self._class_rows: dict[str, str] = {}  # by class number
        self._wafer: Record | None = None
        self._is_wafer_attached = False
        self._test: Record | None = None
        self._summary_columns: list[Column] = []
        self._image_file_name = ""
        self._page_counters: dict[str, PageCounter] = defaultdict(PageCounter)
        self._defect_list: Table | None = None
        self._untyped_tables: list[Table] = []

    def add_statement(self, statement: Statement) -> None:
        name, values = NESTED_NAMES.get(statement.name.lower(), statement.name), statement.split_values()
        match name.lower():
            case "lotid":
                self._lot_id = _quote_identifier(statement)
            case "waferid":
                self._attach_wafer()
                self._wafer, self._is_wafer_attached = Record("WaferRecord", _quote_identifier(statement)), False
                self._test = self._defect_list = None
            case "tifffilename":
                self._image_file_name = unquote_string(statement.text)
            case "inspectiontest":
                self._test = Record("TestRecord", _quote_identifier(statement))
                self._get_wafer().items.append(self._test)
            case "areapertest":
                self._get_test().items.append(_build_field(name, values))
            case "sampletestplan" if len(values) % 2:
                self._get_test().items.append(self._build_table("SampleTestPlanList", DIE_COLUMNS, values[1:]))
            case "summaryspec":
                self._summary_columns = list(map(Column, values[1:]))
            case "summarylist" if self._summary_columns and len(values) % len(self._summary_columns) == 0:
                table = self._build_table("TestSummaryList", self._summary_columns, values)
                self._get_wafer().items.append(Record("SummaryRecord", None, [table]))
            case key if key in LOT_FIELDS | WAFER_FIELDS:
                self._header[key] = _build_field(name, values)
            case key:
                is_file_field = key == "filetimestamp" or self._wafer is None
                (self._file if is_file_field else self._get_wafer()).items.append(_build_field(name, values))

    def add_class_lookup(self, table: Table) -> None:
        for number, name, *code in table.iterate_cells():
            strings = (f'"{unquote_string(text)}"' for text in (name, "".join(code)))
            self._class_rows[number] = CELL_SEPARATOR.join([number, *strings])

    def add_defect_list(self, table: Table) -> None:
        wafer, columns = self._get_wafer(), list(table.columns)
        self._attach_wafer()
        has_images = table.find_column("IMAGECOUNT") is not None
        if (list_index := table.find_column("IMAGELIST")) is not None or has_images:
            list_index = len(columns) if list_index is None else list_index
            columns[list_index : list_index + 1] = [Column("IMAGEINFO", IMAGE_LIST_TYPE)]
        if self._defect_list is None or self._defect_list.columns != columns:
            self._defect_list = Table("DefectList", columns, [])
            wafer.items.append(self._defect_list)
            self._untyped_tables.append(self._defect_list)
        image_lists = decode_flat_images(table, self._image_file_name, self._page_counters[self._image_file_name])
        rows = convert_cells(table.columns, table.iterate_cells(), to_nested=True)
        for cells, images in zip(rows, image_lists, strict=True):
            if list_index is not None:
                cells[list_index : list_index + 1] = [encode_nested_images(images)]
            self._defect_list.rows.append(CELL_SEPARATOR.join(cells))

    def finish_document(self) -> Record:
        self._get_wafer()
        self._attach_wafer()
        self._finish_lot()
        for table in self._untyped_tables:
            _assign_column_types(table)
        return self._file

    def _get_wafer(self) -> Record:
        self._wafer = self._wafer or Record("WaferRecord", '""')
        return self._wafer

    def _get_test(self) -> Record:
        if self._test is None:
            self.add_statement(Statement("InspectionTest", "1"))
        assert self._test is not None
        return self._test

    def _attach_wafer(self) -> None:
        if self._wafer is None or self._is_wafer_attached:
            return
        if self._lot is None or self._lot.identifier != self._lot_id:
            self._finish_lot()
            self._lot_fields = [field for key, field in self._header.items() if key in LOT_FIELDS]
            self._lot = Record("LotRecord", self._lot_id, [*self._lot_fields])
            self._file.items.append(self._lot)
        # A field of the lot that has changed since its first wafer is repeated in the wafer, where it takes precedence.
        self._wafer.items[:0] = [field for field in self._header.values() if field not in self._lot_fields]
        self._lot.items.append(self._wafer)
        self._is_wafer_attached = True

    def _finish_lot(self) -> None:
        if self._lot and self._class_rows:
            self._lot.items.append(Table("ClassLookupList", CLASS_LOOKUP_COLUMNS, list(self._class_rows.values())))

    def _build_table(self, name: str, columns: list[Column], values: list[str]) -> Table:
        rows = convert_cells(columns, map(list, batched(values, len(columns), strict=True)), to_nested=True)
        self._untyped_tables.append(table := Table(name, columns, list(map(CELL_SEPARATOR.join, rows))))
        return table


def _build_field(name: str, values: list[str]) -> Field:
    return Field(name, convert_to_nested_values(name, values))


def _quote_identifier(statement: Statement) -> str:
    return f'"{" ".join(value.strip('"') for value in statement.split_values())}"'


def _assign_column_types(table: Table) -> None:
    types = [column.type or ("float" if "AREA" in column.name.upper() else "int32") for column in table.columns]
    precedence = ["int32", "int64", "float", "string", IMAGE_LIST_TYPE]
    for rows in batched(table.iterate_cells(), 10_000, strict=False):
        types = [
            max(type_name, infer_column_type(values), key=precedence.index)
            for type_name, values in zip(types, zip(*rows, strict=True), strict=True)
        ]
    table.columns = [Column(column.name, type_name) for column, type_name in zip(table.columns, types, strict=True)]
    if "string" in types:
        table.rows = [
            CELL_SEPARATOR.join(
                f'"{cell.strip('"')}"' if type_name == "string" else cell
                for cell, type_name in zip(cells, types, strict=True)
            )
            for cells in table.iterate_cells()
        ]
