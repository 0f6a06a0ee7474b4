"""Decodes the stored samples of a TIFF, PNG, JPEG or BMP file. Dimensions are validated before decoding."""

import json
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import BinaryIO, cast

import imagecodecs
import numpy as np
import tifffile
from PIL import BmpImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin
from tifffile import PHOTOMETRIC

from simref.core.errors import FrameError
from simref.core.frame import check_layout
from simref.io.annotated_copies import is_annotated_copy
from simref.io.vendor_metadata import VendorMetadata, parse_phenom_metadata, read_tiff_metadata

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Instantiated directly, because `Image.open` has a size limit below MAX_PIXELS that can only be raised process-wide.
PILLOW_FORMATS: dict[bytes, type[ImageFile.ImageFile]] = {
    b"\x89P": PngImagePlugin.PngImageFile,
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
}
MAX_THUMBNAIL_PX = 256
MISSING_PAGE = -1  # sentinel index for all the pages missing from a truncated multi-page TIFF


@dataclass(frozen=True, slots=True, eq=False)
class DecodedImage:
    samples: np.ndarray  # (h, w, channels), uint8 or uint16, with 0 for black
    palette: np.ndarray | None = None  # (entries, 3), if `samples` are palette indices
    alpha: np.ndarray | None = None  # (h, w)
    bits: int | None = None
    lossy: bool = False
    metadata: VendorMetadata = field(default_factory=VendorMetadata)
    is_min_white: bool = False  # whether the file stores the complement of `samples`
    is_imagej: bool = False

    def apply_palette(self) -> np.ndarray:
        """Return the (h, w, channels) pixel values. Without a palette, these are `samples`."""
        if self.palette is None:
            return self.samples
        is_grey = (self.palette == self.palette[:, :1]).all()
        return np.take(self.palette[:, :1] if is_grey else self.palette, self.samples[..., 0], axis=0, mode="clip")


@contextmanager
def translate_decode_errors(source_name: str) -> Iterator[None]:
    """Convert any exception that a decoder raises into a `FrameError` whose message starts with `source_name`."""
    try:
        yield
    except FrameError as error:
        raise FrameError(f"{source_name}: {error}") from error
    except Image.DecompressionBombError as error:  # Pillow's JPEG reader applies its limit even without `Image.open`
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise FrameError(
            f"{source_name} is over the limit of {limit:,} pixels in a JPEG; save it as TIFF or PNG"
        ) from error
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else f"it is corrupt ({error})"
        raise FrameError(f"{source_name} cannot be read: {cause}") from error


def list_pages(stream: BinaryIO) -> list[int]:
    """Return the `decode_page` indices of the pages that are frames, then MISSING_PAGE if the file is truncated."""
    if not is_tiff(stream):
        return [0]
    with tifffile.TiffFile(stream) as tiff:
        pages = [page.aspage() for page in tiff.pages]
        if not pages:
            raise FrameError("the TIFF is truncated before its first page; copy it again")
        if len(pages) == 1 and (plane_count := _count_contiguous_planes(tiff)) > 1:
            stored_count = (tiff.filehandle.size - pages[0].dataoffsets[0]) // pages[0].nbytes
            return list(range(plane_count)) if stored_count >= plane_count else [*range(stored_count), MISSING_PAGE]
        largest_page = max(pages, key=lambda page: page.imagelength * page.imagewidth)
        indices = [index for index, page in enumerate(pages) if not _is_thumbnail(page, largest_page)]
        indices = _remove_annotated_copy(indices, pages)
        return [*indices, MISSING_PAGE] if _has_missing_pages(tiff) else indices


def decode_page(stream: BinaryIO, index: int) -> DecodedImage:
    if index == MISSING_PAGE:
        raise FrameError("the TIFF is truncated, and this page and any later pages are missing; copy or save it again")
    if not is_tiff(stream):
        return _decode_single_page(stream)
    with tifffile.TiffFile(stream) as tiff:
        if index and not tiff.pages.is_multipage:
            return _decode_tiff(tiff.pages.first, plane_index=index)
        return _decode_tiff(tiff.pages[index].aspage())


def read_metadata(stream: BinaryIO, index: int) -> VendorMetadata:
    """Return the metadata of the page that `decode_page` would decode, without decoding its pixels."""
    if not is_tiff(stream):
        return _read_segment_metadata(_open_single_page(stream))
    with tifffile.TiffFile(stream) as tiff:
        return read_tiff_metadata(tiff.pages[index if index > 0 and tiff.pages.is_multipage else 0].aspage())


def _peek_bytes(stream: BinaryIO, byte_count: int) -> bytes:
    stream.seek(0)
    prefix = stream.read(byte_count)
    stream.seek(0)
    return prefix


def is_tiff(stream: BinaryIO) -> bool:
    return _peek_bytes(stream, 4) in TIFF_SIGNATURES


def _is_thumbnail(page: tifffile.TiffPage, largest_page: tifffile.TiffPage) -> bool:
    if page.is_mask:
        return page is not largest_page
    if page.is_reduced:
        return page.imagewidth < largest_page.imagewidth
    # Some instruments do not flag their thumbnail, so detect a small page with the same aspect ratio.
    scale_factor = page.imagewidth / largest_page.imagewidth
    is_small = scale_factor <= 1 / 4 and max(page.imagewidth, page.imagelength) <= MAX_THUMBNAIL_PX
    return is_small and abs(page.imagelength - scale_factor * largest_page.imagelength) <= 1


def _remove_annotated_copy(indices: list[int], pages: list[tifffile.TiffPage]) -> list[int]:
    """Return `indices` without whichever of the first two pages is an annotated copy of the other."""
    if len(indices) < 2:
        return indices
    first, second = (pages[index] for index in indices[:2])
    if len(indices) > 2 and (first.shape, first.dtype) == (second.shape, second.dtype):
        return indices  # a stack
    if first.imagewidth != second.imagewidth or min(first.bitspersample, second.bitspersample) > 8:
        return indices
    with suppress(Exception):  # an unreadable page stays a frame, and reading it reports the cause
        images = [_decode_tiff(page).apply_palette() for page in (first, second)]
        for position in 0, 1:
            if is_annotated_copy(images[position], images[1 - position]):
                return indices[:position] + indices[position + 1 :]
    return indices


def _count_contiguous_planes(tiff: tifffile.TiffFile) -> int:
    """Return the number of images that follow the first page's tags as one array, as in a large ImageJ stack."""
    page = tiff.pages.first
    plane_count = int((tiff.imagej_metadata or {}).get("images", 1))
    if '"truncated": true' in (page.shaped_description or ""):  # tifffile's form of the same layout
        plane_count = math.prod(json.loads(page.description)["shape"]) // page.size
    if plane_count <= 1 or not (page.is_final and page.nbytes):
        return 1
    # A next page inside the array shows that the file has another layout, and is truncated.
    return 1 if 0 < _read_next_page_offset(tiff) < page.dataoffsets[0] + plane_count * page.nbytes else plane_count


def _read_contiguous_plane(page: tifffile.TiffPage, plane_index: int) -> np.ndarray:
    tiff = page.parent
    tiff.filehandle.seek(page.dataoffsets[0] + plane_index * page.nbytes)
    dtype = np.dtype(page.dtype)
    stored = np.frombuffer(tiff.filehandle.read(page.nbytes), dtype.newbyteorder(tiff.byteorder))
    return stored.astype(dtype).reshape(page.shaped)


def _read_next_page_offset(tiff: tifffile.TiffFile) -> int:
    tiff.filehandle.seek(cast(int, tiff.pages.next_page_offset))
    return int(struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize))[0])


def _has_missing_pages(tiff: tifffile.TiffFile) -> bool:
    # tifffile only logs a broken IFD chain, which would leave the missing pages with no verdict.
    return _read_next_page_offset(tiff) != 0 or (tiff.imagej_metadata or {}).get("images", 1) > len(tiff.pages)


def _decode_tiff(page: tifffile.TiffPage, plane_index: int = 0) -> DecodedImage:
    bit_depth = page.bitspersample
    dtype = np.dtype(np.uint8 if bit_depth == 1 else page.dtype)
    check_layout((page.imagelength, page.imagewidth, page.samplesperpixel), dtype)
    if page.is_tiled:
        check_layout((page.tilelength * page.tiledepth, page.tilewidth, page.samplesperpixel), dtype)
    if page.imagedepth != 1:
        raise FrameError(f"the page is a volume of {page.imagedepth} slices; save one slice per page")
    decodes_to_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS
    if page.photometric > PHOTOMETRIC.PALETTE and not decodes_to_rgb:
        raise FrameError(f"the colour space is {PHOTOMETRIC(page.photometric).name}; save it as grey or RGB")
    # tifffile fills missing strips with zeros.
    strips = zip(page.dataoffsets, page.databytecounts, strict=True)
    if len(page.dataoffsets) < np.prod(page.chunked) or any(
        not 0 < offset < offset + byte_count <= page.parent.filehandle.size for offset, byte_count in strips
    ):
        raise FrameError("the TIFF is truncated; copy it again")

    stored = _read_contiguous_plane(page, plane_index) if plane_index else page.asarray(squeeze=False, maxworkers=1)
    planes = stored[:, 0]  # (separate channels, h, w, interleaved channels)
    samples = np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1).astype(dtype, copy=False)
    metadata, is_imagej = read_tiff_metadata(page), page.parent.is_imagej
    if page.photometric == PHOTOMETRIC.PALETTE:
        return DecodedImage(samples[..., :1], palette=_read_tiff_palette(page), metadata=metadata, is_imagej=is_imagej)

    alpha = None
    if page.extrasamples and page.extrasamples[-1] != tifffile.EXTRASAMPLE.UNSPECIFIED:
        samples, alpha = samples[..., :-1], samples[..., -1]
    elif page.photometric == PHOTOMETRIC.RGB:
        samples = samples[..., :3]
    if bit_depth < 8:
        samples, bit_depth = (samples * (255 / (2**bit_depth - 1))).round().astype(np.uint8), 8
    bits = bit_depth if bit_depth % 8 else _read_significant_bits(page, samples)
    if is_min_white := page.photometric == PHOTOMETRIC.MINISWHITE:
        samples = 2 ** (bits or bit_depth) - 1 - samples
    lossy = page.compression == tifffile.COMPRESSION.JPEG
    return DecodedImage(
        samples, alpha=alpha, bits=bits, lossy=lossy, metadata=metadata, is_min_white=is_min_white, is_imagej=is_imagej
    )


def _read_tiff_palette(page: tifffile.TiffPage) -> np.ndarray:
    palette = np.asarray(page.colormap, np.uint16).T
    if page.bitspersample > 8:
        return palette
    # The TIFF specification requires 16-bit entries, but some writers store 8-bit values.
    return (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)


def _read_significant_bits(page: tifffile.TiffPage, samples: np.ndarray) -> int | None:
    # Some writers store the image's maximum in this tag, so only the full scale of a 10, 12 or 14-bit ADC is accepted.
    full_scale = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    is_plausible = samples.dtype == np.uint16 and full_scale in (1023, 4095, 16383) and samples.max() <= full_scale
    return full_scale.bit_length() if is_plausible else None


def _open_single_page(stream: BinaryIO) -> ImageFile.ImageFile:
    prefix = _peek_bytes(stream, 8)
    if prefix[:2] not in PILLOW_FORMATS:
        description = f"begins with {prefix!r}" if prefix else "is empty"
        raise FrameError(f"the file {description}, but it must be a TIFF, PNG, JPEG or BMP")
    return PILLOW_FORMATS[prefix[:2]](stream)


def _read_segment_metadata(image: ImageFile.ImageFile) -> VendorMetadata:
    segments = b"".join(content for _, content in getattr(image, "applist", ()))
    return parse_phenom_metadata(segments.decode("latin-1"), image.height, image.width)


def _decode_single_page(stream: BinaryIO) -> DecodedImage:
    image = _open_single_page(stream)
    check_layout((image.height, image.width, len(image.getbands())), np.dtype(np.uint8))
    if image.mode == "CMYK":
        raise FrameError("the colour space is CMYK; save it as grey or RGB")
    if image.mode == "P":
        indices = np.asarray(image)[..., None]
        return DecodedImage(indices, palette=np.array(image.getpalette(), np.uint8).reshape(-1, 3))

    if image.format == "PNG":  # Pillow would keep only the high byte of 16-bit colour
        samples = np.atleast_3d(imagecodecs.png_decode(_peek_bytes(stream, -1)))
    else:
        samples = np.atleast_3d(np.asarray(image.convert("L") if image.mode == "1" else image))
    if samples.shape[2] in (2, 4):
        return DecodedImage(samples[..., :-1], alpha=samples[..., -1])
    return DecodedImage(samples, lossy=image.format == "JPEG", metadata=_read_segment_metadata(image))
