"""Parses instrument metadata for the pixel size, the position of the data bar, and the acquisition's time and position.

A TIFF's resolution tags alone are ignored, because most programs set them to a print resolution in DPI.
"""

import math
import re
from dataclasses import dataclass, replace
from typing import Any
from xml.etree import ElementTree

import tifffile

from simref.core.frame import Acquisition, FileImageArea
from simref.io.acquisition import parse_fei_acquisition, parse_phenom_acquisition, parse_zeiss_acquisition

NM_PER_UNIT = {
    **dict.fromkeys(("pm", "picometer"), 1e-3),
    **dict.fromkeys(("å", "\\u00c5", "angstrom"), 0.1),
    **dict.fromkeys(("nm", "nanometer"), 1.0),
    **dict.fromkeys(("um", "μm", "\\u00b5m", "\\u03bcm", "micron", "micrometer"), 1e3),  # ImageJ escapes non-ASCII
    **dict.fromkeys(("mm", "millimeter"), 1e6),
    **dict.fromkeys(("m", "meter"), 1e9),
}
ZEISS_NOMINAL_WIDTH_PX = 1024
TESCAN_TAG = 50431
SQUARE_PIXEL_TOLERANCE = 1e-4  # the two sides are rounded separately


@dataclass(frozen=True, slots=True)
class VendorMetadata:
    pixel_size_nm: float | None = None  # along x
    image_area: FileImageArea | None = None
    pixel_height_nm: float | None = None
    acquisition: Acquisition | None = None

    @property
    def pixel_aspect_ratio(self) -> float:
        ratio = self.pixel_height_nm / self.pixel_size_nm if self.pixel_size_nm and self.pixel_height_nm else 1.0
        return 1.0 if abs(ratio - 1) < SQUARE_PIXEL_TOLERANCE else ratio

    def fill_from(self, fallback: VendorMetadata) -> VendorMetadata:
        """Return this metadata, with the pixel size or the image area of `fallback` if it has none."""
        return replace(
            self if self.pixel_size_nm else fallback,
            image_area=self.image_area or fallback.image_area,
            acquisition=self.acquisition,
        )


def read_tiff_metadata(page: tifffile.TiffPage) -> VendorMetadata:
    """Parse the tags of `page`, or else of the first page, as multi-page files often have vendor tags only there."""
    metadata, first_page = _read_vendor_tags(page.tags, page), page.parent.pages.first
    if metadata is None and page.index:
        # A later page of the same width may lack the first page's bar. A first page of another width is a thumbnail.
        metadata = _read_vendor_tags(first_page.tags, first_page if page.imagewidth == first_page.imagewidth else page)
        if metadata and metadata.image_area and metadata.image_area.height > page.imagelength:
            metadata = replace(metadata, image_area=None)
    metadata = metadata or VendorMetadata()
    if metadata.pixel_size_nm:
        return metadata
    return metadata.fill_from(_read_ome_metadata(page) if page.parent.is_ome else _read_imagej_metadata(page))


def _read_vendor_tags(tags: tifffile.TiffTags, page: tifffile.TiffPage) -> VendorMetadata | None:
    height, width = page.imagelength, page.imagewidth
    if fei_sections := tags.valueof("FEI_HELIOS") or tags.valueof("FEI_SFEG"):
        return _parse_fei_metadata(fei_sections, height, width)
    if zeiss_entries := tags.valueof("CZ_SEM"):
        return _parse_zeiss_metadata(zeiss_entries, height, width)
    if xml := tags.valueof("FEI_TITAN"):
        return parse_phenom_metadata(str(xml), height, width)
    if isinstance(header := tags.valueof(TESCAN_TAG), bytes | str):
        return parse_tescan_metadata(header.decode("latin-1") if isinstance(header, bytes) else header, height, width)
    if isinstance(comment := tags.valueof("XPComment"), bytes):
        return parse_hitachi_metadata(comment.decode("utf-16-le", errors="replace"), width)
    return None


def parse_phenom_metadata(text: str, height: int, width: int) -> VendorMetadata:
    """Parse the XML that a Phenom instrument writes to a TIFF tag or a JPEG segment."""
    sizes_nm = {
        side: convert_to_nanometres(value, unit)
        for side, unit, value in reversed(re.findall(r'<pixel(Width|Height) unit="(\w+)">([^<]+)<', text))
    }
    bar_match = re.search(r"<databarHeight>(\d{1,5})<", text)
    image_area = build_image_area(height - int(bar_match[1]), height, width) if bar_match else None
    acquisition = parse_phenom_acquisition(text, image_area.height if image_area else height, width)
    return VendorMetadata(sizes_nm.get("Width"), image_area, sizes_nm.get("Height"), acquisition)


def parse_tescan_metadata(text: str, height: int, width: int) -> VendorMetadata:
    """Parse a TESCAN header. In a TIFF tag, its lines are between binary blocks."""
    values = dict(re.findall(r"(PixelSize[XY]|ImageStripSize)[ \t]*=[ \t]*([-+.,\deE]+)", text))
    bar_height = values.get("ImageStripSize", "")
    return VendorMetadata(
        convert_to_nanometres(values.get("PixelSizeX"), "m"),
        build_image_area(height - int(bar_height), height, width) if bar_height.isdecimal() else None,
        convert_to_nanometres(values.get("PixelSizeY"), "m"),
    )


def parse_hitachi_metadata(text: str, width: int) -> VendorMetadata:
    """Parse a Hitachi comment tag or sidecar. Its `DataSize` includes the data bar, which no key locates."""
    values = dict(re.findall(r"\b(PixelSize|DataSize)[ \t]*=[ \t]*([-+.,\deE]+)", text))
    if values.get("DataSize", str(width)) != str(width):
        return VendorMetadata()  # resized or cropped after acquisition
    return VendorMetadata(convert_to_nanometres(values.get("PixelSize"), "nm"))


def _parse_fei_metadata(sections: dict[str, Any], height: int, width: int) -> VendorMetadata:
    image_section, scan_section = sections.get("Image", {}), sections.get("Scan", {})
    if image_section.get("ResolutionX", width) != width:
        return VendorMetadata()  # resized or cropped after acquisition, by a program that kept the tag
    image_area = build_image_area(image_section.get("ResolutionY"), height, width)
    return VendorMetadata(
        convert_to_nanometres(scan_section.get("PixelWidth"), "m"),
        image_area,
        convert_to_nanometres(scan_section.get("PixelHeight"), "m"),
        parse_fei_acquisition(sections, image_area.height if image_area else height, width),
    )


def _parse_zeiss_metadata(entries: dict[str, Any], height: int, width: int) -> VendorMetadata:
    acquisition = parse_zeiss_acquisition(entries, height, width)
    # Each entry is (label, value, unit). The bar is drawn over the image, and no entry gives its position.
    for key, factor in (("ap_image_pixel_size", 1.0), ("ap_pixel_size", ZEISS_NOMINAL_WIDTH_PX / width)):
        if len(entry := entries.get(key, ())) == 3 and (size_nm := convert_to_nanometres(entry[1], entry[2])):
            return VendorMetadata(pixel_size_nm=size_nm * factor, acquisition=acquisition)
    return VendorMetadata(acquisition=acquisition)


def _read_imagej_metadata(page: tifffile.TiffPage) -> VendorMetadata:
    description = page.parent.imagej_metadata or {}

    def read_pixel_side(tag_name: str, unit: Any) -> float | None:
        pixel_count, length = page.tags.valueof(tag_name, (0, 0))
        return convert_to_nanometres(length / pixel_count, str(unit)) if unit and pixel_count else None

    unit = description.get("unit")
    return VendorMetadata(
        read_pixel_side("XResolution", unit), None, read_pixel_side("YResolution", description.get("yunit", unit))
    )


def _read_ome_metadata(page: tifffile.TiffPage) -> VendorMetadata:
    try:
        images = ElementTree.fromstring(page.parent.ome_metadata or "").findall(".//{*}Pixels")
    except ElementTree.ParseError:
        return VendorMetadata()
    images = [image for image in images if image.get("SizeX") == str(page.imagewidth)]
    if not images:
        return VendorMetadata()
    # Each image's planes begin at an IFD, so the page belongs to the last image that begins at or before it.
    images_by_ifd = {
        int(ifd): image
        for image in reversed(images)
        for plane in image.findall("{*}TiffData")
        if (ifd := plane.get("IFD", "0")).isdecimal() and int(ifd) <= page.index
    }
    image = images_by_ifd[max(images_by_ifd)] if images_by_ifd else images[0]
    width_nm, height_nm = (
        convert_to_nanometres(image.get(f"PhysicalSize{axis}"), image.get(f"PhysicalSize{axis}Unit", "µm"))
        for axis in "XY"
    )
    return VendorMetadata(width_nm, None, height_nm)


def convert_to_nanometres(value: Any, unit: str, scale: float = 1.0) -> float | None:
    """Return `value` × `scale` in nm, or None if it is not a length. `value` may have a decimal comma."""
    unit = str(unit).strip().casefold().removesuffix("s").replace("metre", "meter")
    try:
        size_nm = float(str(value).replace(",", ".")) * scale * NM_PER_UNIT[unit]
    except KeyError, ValueError:
        return None  # instruments may leave fields empty; the pixels are still valid
    return float(f"{size_nm:.7g}") if 0 < size_nm < math.inf else None


def build_image_area(row_count: Any, height: int, width: int) -> FileImageArea | None:
    # A bar never covers half of the frame, so a `row_count` outside this range describes a different image.
    is_valid = isinstance(row_count, int) and height / 2 < row_count <= height
    return FileImageArea(0, 0, width, row_count) if is_valid else None
