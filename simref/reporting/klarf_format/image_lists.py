"""Decodes and encodes the cells in which a defect names its images."""

import re
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

from simref.reporting.klarf_format.document import (
    COUNT_PATTERN,
    ImageListLayout,
    KlarfError,
    Table,
    format_excerpt,
    unquote_string,
)
from simref.reporting.klarf_format.nested_syntax import VALUE_PATTERN

IMAGE_LIST_TYPE = "ImageList"
NO_IMAGES = "N"
MAX_IMAGES_PER_DEFECT = 100  # for a bare IMAGECOUNT, which a few bytes can make arbitrarily large
IMAGE_LIST_PATTERN = re.compile(r"Images?\s*([0-9]{1,9})\s*\{(.*)\}", re.IGNORECASE)
IMAGE_FORMATS = {"tif": "TIFF", "tiff": "TIFF", "jpg": "JPG", "jpeg": "JPG", "png": "PNG", "bmp": "BMP"}


class ImageReference(NamedTuple):
    file_name: str  # as the KLARF spells it; empty if no record names the file
    page_number: int  # from 1
    label: str = "0"


class PageCounter:
    """Numbers the pages of a file whose defects give only their image counts, so that their pages are consecutive."""

    def __init__(self) -> None:
        self._page_count = 0

    def take_pages(self, count: int) -> range:
        self._page_count += count
        return range(self._page_count - count + 1, self._page_count + 1)


def decode_flat_images(table: Table, file_name: str, page_counter: PageCounter) -> Iterator[list[ImageReference]]:
    """Yield the images of each row of a flat DefectList, for which TiffFileName is `file_name`."""
    list_index, count_index = table.find_column("IMAGELIST"), table.find_column("IMAGECOUNT")
    for cells in table.iterate_cells():
        if list_index is not None:
            tokens = cells[list_index].split()
            if table.image_list_layout is ImageListLayout.COUNTED or len(tokens) == 1:
                del tokens[0]
            entries = batched(tokens, 2, strict=True)
            yield [
                ImageReference(file_name, _parse_count(page, cells), unquote_string(label)) for page, label in entries
            ]
        elif count_index is not None and file_name:
            if (image_count := _parse_count(cells[count_index], cells)) > MAX_IMAGES_PER_DEFECT:
                raise KlarfError(f"defect {cells[0]} has {image_count} images; the limit is {MAX_IMAGES_PER_DEFECT}")
            yield [ImageReference(file_name, page) for page in page_counter.take_pages(image_count)]
        else:
            yield []


def decode_nested_images(table: Table, file_name: str, page_counter: PageCounter) -> list[list[ImageReference]]:
    """Return the images of each row of a nested DefectList. `file_name` applies to those that name no file."""
    indices = find_image_columns(table)
    rows = [
        [image for index in indices for image in _decode_image_cell(cells[index], cells)]
        for cells in table.iterate_cells()
    ]
    if not any(image.file_name or image.page_number != n for row in rows for n, image in enumerate(row, 1)):
        # The numbers count each defect's own images, and so are not pages.
        rows = [
            [image._replace(page_number=n) for image, n in zip(row, page_counter.take_pages(len(row)), strict=True)]
            for row in rows
        ]
    return [[image if image.file_name else image._replace(file_name=file_name) for image in row] for row in rows]


def find_image_columns(table: Table) -> list[int]:
    return [index for index, column in enumerate(table.columns) if column.type.lower() == IMAGE_LIST_TYPE.lower()]


def encode_flat_images(images: Sequence[ImageReference]) -> str:
    entries = (f"{image.page_number} {image.label if image.label.isdecimal() else 0}" for image in images)
    return " ".join([str(len(images)), *entries])


def encode_nested_images(images: Sequence[ImageReference]) -> str:
    entries = (
        f'"{name}" "{IMAGE_FORMATS.get(name.rpartition(".")[2].lower(), "TIFF")}" {page_number} "{label}"'
        for name, page_number, label in images
    )
    return f"Images {len(images)} {{ {', '.join(entries)} }}" if images else NO_IMAGES


def _decode_image_cell(cell: str, cells: list[str]) -> Iterator[ImageReference]:
    """An entry is a file name, a format, a page and a label, or only the last two."""
    if not (match := IMAGE_LIST_PATTERN.fullmatch(cell)):
        return
    image_count, tokens = int(match[1]), VALUE_PATTERN.findall(match[2])
    if len(tokens) == 4 * image_count:
        for name, image_format, page, label in batched(tokens, 4, strict=True):
            # Some tools count a defect's images here even if each has a file of its own.
            is_single_page = IMAGE_FORMATS.get(unquote_string(image_format).lower(), "TIFF") != "TIFF"
            page_number = 1 if is_single_page else _parse_count(page, cells)
            yield ImageReference(unquote_string(name), page_number, unquote_string(label))
    elif len(tokens) == 2 * image_count:
        for page, label in batched(tokens, 2, strict=True):
            yield ImageReference("", _parse_count(page, cells), unquote_string(label))
    else:
        raise KlarfError(
            f"defect {format_excerpt(cells[0])} declares {image_count} images, but lists {len(tokens)} values"
        )


def _parse_count(token: str, cells: list[str]) -> int:
    if not COUNT_PATTERN.fullmatch(token):
        raise KlarfError(f"defect {format_excerpt(cells[0])} has {format_excerpt(token)} as an image's page or count")
    return int(token)
