"""Reads frames and masks from the image files that instruments and labelling tools write."""

import io
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from simref.core.errors import FrameError
from simref.core.frame import Acquisition, FileImageArea, Frame
from simref.io.databar import find_image_area
from simref.io.decoders import (
    MISSING_PAGE,
    DecodedImage,
    decode_page,
    list_pages,
    read_metadata,
    translate_decode_errors,
)
from simref.io.discovery import AnyPath, find_link_error
from simref.io.sidecars import read_sidecar_metadata

MAX_ANNOTATED_FRACTION = 0.02  # of a grey image's pixels; a colour camera's noise alone colours far more
MAX_MASK_FRACTION = 0.9  # a mask that marks more of its frame is probably inverted


def format_frame_id(path: AnyPath, page: int = 0) -> str:
    """Return `path`, with `#PAGE` appended if `page` > 0. Non-UTF-8 bytes are escaped, so that JSON can encode it."""
    name = os.fsencode(path).decode(errors="backslashreplace")
    return f"{name}#{page}" if page else name


def count_pages(path: AnyPath) -> int:
    """Return the file's frame count. The missing pages of a truncated TIFF count as one page, which fails to read."""
    with translate_decode_errors(format_frame_id(path)):
        return len(_get_page_indices(Path(path)))


def read_frame(path: AnyPath, page: int = 0) -> Frame:
    with translate_decode_errors(format_frame_id(path, page)):
        image = _read_page(Path(path), page)
        if not (image.metadata.pixel_size_nm and image.metadata.image_area):
            sidecar_metadata = read_sidecar_metadata(Path(path), *image.samples.shape[:2])
            image = replace(image, metadata=image.metadata.fill_from(sidecar_metadata))
        return _convert_to_frame(image)


def read_acquisition(path: AnyPath, page: int = 0) -> Acquisition | None:
    """Return the `acquisition` of the frame that `read_frame` would return, without decoding it."""
    with translate_decode_errors(format_frame_id(path, page)), Path(path).open("rb") as stream:
        return read_metadata(stream, _get_page_index(Path(path), page)).acquisition


def read_frames(path: AnyPath) -> Iterator[tuple[str, Frame]]:
    """Yield (frame ID, frame) for each page of the file."""
    for page in range(count_pages(path)):
        yield format_frame_id(path, page), read_frame(path, page)


def read_reference(path: AnyPath, page: int) -> np.ndarray:
    """Return the captured reference for `page`. A single-page reference file applies to every page."""
    return read_frame(path, page if count_pages(path) > 1 else 0).pixels


def decode_frame(data: bytes) -> Frame:
    """Decode the bytes of a single-page image file."""
    with translate_decode_errors("the encoded image"):
        stream = io.BytesIO(data)
        *leading_indices, last_index = list_pages(stream)
        if leading_indices and last_index != MISSING_PAGE:
            raise FrameError(f"it has {1 + len(leading_indices)} pages; send each page as a separate frame")
        return _convert_to_frame(decode_page(stream, last_index))


def read_mask(path: AnyPath) -> np.ndarray:
    """Return the labelled pixels as (h, w) bool. The background is black, transparent or palette index 0."""
    with translate_decode_errors(format_frame_id(path)):
        image = _read_page(Path(path), 0)
        pixels = image.apply_palette()
        max_channel = pixels.max(axis=2)
        if image.alpha is not None and not image.alpha.all():
            return image.alpha > 0
        if (mask := _read_inverted_mask(image, max_channel)) is not None:
            return mask
        if image.lossy:
            return max_channel > max_channel.max() // 2
        if image.palette is not None and (max_channel.all() or not max_channel.any()):
            return image.samples[..., 0] > 0
        if max_channel.all() and (pixels != pixels[0, 0]).any():
            raise FrameError("the mask has no black pixel, so its background is unknown; save the background as 0")
        return max_channel > 0


def _read_inverted_mask(image: DecodedImage, max_channel: np.ndarray) -> np.ndarray | None:
    """Return the mask of an image that displays a stored 0 as white, or None for any other image.

    ImageJ stores the object as 255 and displays it as black. Other writers may mean the stored or the displayed
    values, so the less usual meaning is taken if the usual one would mark nearly all of the frame.
    """
    palette = image.palette
    if image.is_min_white and not image.lossy:
        stored_mask, is_ramp = max_channel < 2 ** (image.bits or 8 * max_channel.itemsize) - 1, False
    elif palette is not None and len(palette) > 1 and (palette[0] == 255).all() and not palette[-1].any():
        stored_mask, is_ramp = image.samples[..., 0] > 0, np.array_equal(palette[::-1, 0], np.arange(256))
        if not is_ramp and len(palette) > 2:
            return None
    else:
        return None
    if image.is_imagej:
        return stored_mask
    usual_mask, other_mask = (stored_mask, max_channel > 0) if is_ramp else (max_channel > 0, stored_mask)
    return other_mask if usual_mask.mean() > MAX_MASK_FRACTION else usual_mask


def _get_page_indices(path: Path) -> list[int]:
    if not path.is_file() and (link_error := find_link_error(path)):
        raise FrameError(link_error)
    file_stat = path.stat()
    return _list_pages_cached(path, (file_stat.st_ino, file_stat.st_size, file_stat.st_ctime_ns))


@lru_cache(maxsize=16)
def _list_pages_cached(path: Path, version: tuple[int, ...]) -> list[int]:
    # Listing parses every page, so reading a multi-page file page by page would take quadratic time uncached.
    # `version` is only part of the cache key: it invalidates the entry when the file changes.
    with path.open("rb") as stream:
        return list_pages(stream)


def _get_page_index(path: Path, page: int) -> int:
    page_indices = _get_page_indices(path)
    if not 0 <= page < len(page_indices):
        raise FrameError(f"there is no page {page}; the file has pages 0 to {len(page_indices) - 1}")
    return page_indices[page]


def _read_page(path: Path, page: int) -> DecodedImage:
    page_index = _get_page_index(path, page)
    with path.open("rb") as stream:
        return decode_page(stream, page_index)


def _convert_to_frame(image: DecodedImage) -> Frame:
    pixels = np.ascontiguousarray(image.apply_palette())
    if image.alpha is not None and image.alpha.min() == 0 < image.alpha.max():
        raise FrameError("part of the image is transparent, and may contain no data; save it without an alpha channel")
    metadata = image.metadata
    frame = Frame(
        pixels,
        image.bits,
        metadata.pixel_size_nm,
        metadata.image_area,
        pixel_aspect_ratio=metadata.pixel_aspect_ratio,
        acquisition=metadata.acquisition,
    )
    if pixels.shape[2] == 1:
        return replace(frame, pixels=pixels[..., 0])
    if pixels.shape[2] == 3 and _is_grey(pixels[: (image_area := find_image_area(frame))[3]]):
        # A coloured caption may be undetectable in grey, so the area that was found in colour is kept.
        if image_area[3] < len(pixels):
            frame = replace(frame, image_area=FileImageArea(*image_area))
        return replace(frame, pixels=cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))
    return frame


def _is_grey(pixels: np.ndarray) -> bool:
    """Return whether the RGB `pixels` have colour only in annotations."""
    red, green, blue = cv2.split(pixels)
    coloured_count = np.count_nonzero((red != green) | (green != blue))
    # A clipped background is neutral in a colour image too, so it is excluded from the count.
    unclipped_count = np.count_nonzero((green > green.min()) & (green < green.max()))
    return bool(coloured_count <= MAX_ANNOTATED_FRACTION * unclipped_count)
