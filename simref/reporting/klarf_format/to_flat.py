"""Converts a nested document to version 1.2."""

from collections.abc import Iterator

from simref.reporting.klarf_format.document import (
    CELL_SEPARATOR,
    Column,
    Document,
    Field,
    FlatDocument,
    KlarfError,
    Record,
    Statement,
    Table,
    has_name,
    unquote_string,
)
from simref.reporting.klarf_format.flat_syntax import CLASS_LOOKUP_COLUMNS
from simref.reporting.klarf_format.image_lists import encode_flat_images, find_image_columns
from simref.reporting.klarf_format.to_nested import NESTED_NAMES, WAFER_FIELDS
from simref.reporting.klarf_format.values import convert_cells, convert_to_flat_values
from simref.reporting.klarf_format.wafers import IMAGE_FILE_FIELDS, Wafer, find_wafers

# The usual order of a flat file's header, on which some readers depend.
HEADER_NAMES = [
    "FileTimestamp",
    "TiffSpec",
    "InspectionStationID",
    "SampleType",
    "ResultTimestamp",
    "LotID",
    "SampleSize",
    "DeviceID",
    "SetupID",
    "StepID",
    "ResultsID",
    "SampleOrientationMarkType",
    "OrientationMarkLocation",
    "DiePitch",
    "DieOrigin",
    "WaferID",
    "Slot",
    "SampleCenterLocation",
]
CONVERTED_LISTS = ("defectlist", "classlookuplist", "sampletestplanlist", "testsummarylist")


def convert_to_flat(document: Document) -> FlatDocument:
    if isinstance(document, FlatDocument):
        return document
    items: list[Statement | Table] = []
    texts_in_force: dict[str, str] = {}
    for wafer in find_wafers(document):
        for statement in _convert_header(wafer):
            is_wafer_record = NESTED_NAMES.get(name := statement.name.lower(), name).lower() in {
                "waferid",
                *WAFER_FIELDS,
            }
            if is_wafer_record or texts_in_force.get(name) != statement.text:
                items.append(statement)
            texts_in_force[name] = statement.text
        items += _convert_wafer(wafer)
    return FlatDocument(items)


def _convert_header(wafer: Wafer) -> Iterator[Statement]:
    fields = wafer.fields | {
        "lotid": Field("LotID", [wafer.lot.identifier or '""']),
        "waferid": Field("WaferID", [wafer.record.identifier or '""']),
    }
    for name in HEADER_NAMES:
        if field := fields.pop(NESTED_NAMES.get(name.lower(), name).lower(), None):
            yield _convert_field(field, name)
    yield from (_convert_field(field, field.name) for key, field in fields.items() if key not in IMAGE_FILE_FIELDS)


def _convert_wafer(wafer: Wafer) -> Iterator[Statement | Table]:
    lookups = [table for record in (wafer.lot, wafer.record) for table in record.list_items(Table, "ClassLookupList")]
    if class_rows := [CELL_SEPARATOR.join(cells[:2]) for table in lookups for cells in table.iterate_cells()]:
        yield Table("ClassLookup", CLASS_LOOKUP_COLUMNS[:2], class_rows)
    for test in wafer.record.list_items(Record, "TestRecord"):
        yield Statement("InspectionTest", unquote_string(test.identifier or "1"))
        for table in test.list_items(Table, "SampleTestPlanList"):
            yield Statement("SampleTestPlan", f"{len(table.rows)}{_format_rows(table)}")
        yield from (_convert_field(field, field.name) for field in test.list_items(Field, "AreaPerTest"))
    for table in wafer.record.list_items(Table, "DefectList"):
        yield from _convert_defect_list(table, wafer)
    for summary in wafer.record.list_items(Record, "SummaryRecord"):
        for table in summary.list_items(Table, "TestSummaryList"):
            yield Statement("SummarySpec", f"{len(table.columns)} {' '.join(column.name for column in table.columns)}")
            yield Statement("SummaryList", _format_rows(table))
    for item in (*wafer.lot.items, *wafer.record.items):
        if isinstance(item, Table) and not any(has_name(item, name) for name in CONVERTED_LISTS):
            yield Statement(item.name, f"{len(item.rows)}{_format_rows(item)}")


def _convert_defect_list(table: Table, wafer: Wafer) -> Iterator[Statement | Table]:
    """A new DefectList begins wherever the image file changes."""
    image_indices = {*find_image_columns(table), table.find_column("IMAGECOUNT")}
    kept_indices = [index for index in range(len(table.columns)) if index not in image_indices]
    columns = [Column(table.columns[index].name) for index in kept_indices] + [
        Column("IMAGECOUNT"),
        Column("IMAGELIST"),
    ]
    block, file_name = Table("DefectList", columns, []), None
    rows = convert_cells(table.columns, table.iterate_cells(), to_nested=False)
    for cells, images in zip(rows, wafer.decode_images(table), strict=True):
        if len({image.file_name for image in images}) > 1:
            raise KlarfError(f"defect {cells[0]} has images in several files, which version 1.2 cannot name; write 1.8")
        if images and images[0].file_name != file_name:
            if file_name is not None:
                yield block
                block = Table("DefectList", columns, [])
            file_name = images[0].file_name
            yield Statement("TiffFileName", f'"{file_name}"' if ";" in file_name or " " in file_name else file_name)
        kept_cells = [cells[index] for index in kept_indices]
        block.rows.append(CELL_SEPARATOR.join([*kept_cells, str(len(images)), encode_flat_images(images)]))
    yield block


def _convert_field(field: Field, name: str) -> Statement:
    return Statement(name, " ".join(convert_to_flat_values(field.name, field.values)))


def _format_rows(table: Table) -> str:
    rows = convert_cells(table.columns, table.iterate_cells(), to_nested=False)
    return "".join(f"\n{' '.join(cells)}" for cells in rows)
