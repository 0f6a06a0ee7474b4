"""Lists the wafers of a nested document, with the fields that each inherits."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from simref.reporting.klarf_format.document import Field, Record, Table, has_name, unquote_string
from simref.reporting.klarf_format.image_lists import ImageReference, PageCounter, decode_nested_images

IMAGE_FILE_FIELDS = ("imagefilename", "tifffilename")


class Wafer(NamedTuple):
    record: Record
    lot: Record  # the file's record, if the wafer is in no lot
    fields: dict[str, Field]  # by lower-case name
    page_counters: dict[str, PageCounter]  # by image file, which several wafers may share

    def get_values(self, name: str) -> list[str]:
        field = self.fields.get(name.lower())
        return [unquote_string(value) for value in field.values] if field else []

    def decode_images(self, defect_list: Table) -> list[list[ImageReference]]:
        """Call this once for each of the document's defect lists, in order."""
        file_name = next((value for name in IMAGE_FILE_FIELDS for value in self.get_values(name)), "")
        return decode_nested_images(defect_list, file_name, self.page_counters[file_name])


def find_wafers(file_record: Record) -> Iterator[Wafer]:
    """Yield every WaferRecord, and any other record that has a DefectList."""
    page_counters: dict[str, PageCounter] = defaultdict(PageCounter)

    def visit_record(record: Record, parent: Record, inherited_fields: dict[str, Field]) -> Iterator[Wafer]:
        fields = inherited_fields | _index_fields(record)
        if has_name(record, "WaferRecord") or record.list_items(Table, "DefectList"):
            yield Wafer(record, parent, fields, page_counters)
        for child in record.items:
            if isinstance(child, Record):
                yield from visit_record(child, record, fields)

    return visit_record(file_record, file_record, {})


def _index_fields(record: Record) -> dict[str, Field]:
    return {item.name.lower(): item for item in record.items if isinstance(item, Field)}
