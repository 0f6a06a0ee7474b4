"""Finds the pixels of a frame: in the review database, in its source, or else in the journal's lossy overview."""

import io
import logging
import sqlite3
from collections.abc import Iterable
from compression import zstd
from dataclasses import replace
from typing import NamedTuple

import cv2
import imagecodecs
import msgspec
import numpy as np

from simref.core.care_areas import box_to_slices
from simref.core.errors import SimrefError
from simref.core.frame import Box, Frame
from simref.io.image_files import read_mask
from simref.journal.pixel_files import read_stored_frame
from simref.journal.tail import open_tail
from simref.reporting.result_frames import ResultRecord, read_result_frame
from simref.reporting.thumbnails import GUTTER_PX
from simref.review.store.database import ReviewDatabase
from simref.review.store.disk_space import require_database_space
from simref.review.store.frames import FrameRecord, get_frame

log = logging.getLogger(__name__)

MAX_PENDING_BYTES = 32 * 2**20


class FrameImages(NamedTuple):
    """The arrays all have the frame's height and width."""

    frame: Frame
    reference: np.ndarray | None  # uint8; 0 outside the inspected box
    mask: np.ndarray | None
    is_preview: bool = False  # enlarged from a JPEG, and so unfit for training


class _Metadata(msgspec.Struct):
    """The JSON in `retained_frames.metadata`."""

    bits: int | None
    pixel_size_nm: float | None
    pixel_aspect_ratio: float
    image_area: Box | None
    is_preview: bool


def read_frame_images(connection: sqlite3.Connection, record: FrameRecord) -> FrameImages | None:
    """Return None if nothing of the frame is left to see."""
    if row := connection.execute("SELECT * FROM retained_frames WHERE frame_id = ?", (record.row["id"],)).fetchone():
        metadata = msgspec.json.decode(row["metadata"], type=_Metadata)
        pixels, reference, mask = (row[name] and _decode_array(row[name]) for name in ("pixels", "reference", "mask"))
        frame = Frame(
            pixels,
            metadata.bits,
            metadata.pixel_size_nm,
            metadata.image_area,
            pixel_aspect_ratio=metadata.pixel_aspect_ratio,
        )
        retained = FrameImages(frame, reference, mask, metadata.is_preview)
        return (_read_source_images(record) or retained) if retained.is_preview else retained
    return _read_source_images(record)


def retain_frames(database: ReviewDatabase, frame_ids: Iterable[int]) -> int:
    """Copy the frames' pixels into the database. Return the number of frames that have at most a preview."""
    missing_count, pending_bytes = 0, 0
    pending: list[tuple] = []
    for frame_id in frame_ids:
        with database.begin_read() as connection:
            query = "SELECT 1 FROM retained_frames WHERE frame_id = ? AND NOT json_extract(metadata, '$.is_preview')"
            if connection.execute(query, (frame_id,)).fetchone():
                continue
            images = read_frame_images(connection, get_frame(connection, frame_id))
        missing_count += images is None or images.is_preview
        if images:
            frame = images.frame
            metadata = msgspec.json.encode(
                _Metadata(
                    frame.bits, frame.pixel_size_nm, frame.pixel_aspect_ratio, frame.image_area, images.is_preview
                ),
                enc_hook=int,  # a box may hold NumPy integers
            )
            arrays = [_encode_array(array) for array in (frame.pixels, images.reference, images.mask)]
            pending.append((frame_id, metadata.decode(), *arrays))
            pending_bytes += sum(len(array or b"") for array in arrays)
        if pending_bytes > MAX_PENDING_BYTES:
            _store_retained_frames(database, pending, pending_bytes)
            pending, pending_bytes = [], 0
    if pending:
        _store_retained_frames(database, pending, pending_bytes)
    return missing_count


def retain_late_pixels(database: ReviewDatabase) -> None:
    """Copy the frames that were judged before the daemon had written their pixels."""
    with database.begin_read() as connection:
        rows = connection.execute(
            "SELECT id FROM frames WHERE id IN (SELECT frame_id FROM defects WHERE judgement_id IS NOT NULL)"
            " AND has_pixels AND NOT EXISTS (SELECT 1 FROM retained_frames WHERE frame_id = frames.id"
            " AND NOT json_extract(metadata, '$.is_preview'))"
        ).fetchall()
    retain_frames(database, [frame_id for (frame_id,) in rows])


def _store_retained_frames(database: ReviewDatabase, rows: list[tuple], byte_count: int) -> None:
    require_database_space(database, byte_count)
    with database.begin_write() as connection:
        connection.executemany("INSERT OR REPLACE INTO retained_frames VALUES (?, ?, ?, ?, ?)", rows)
        query = "UPDATE frames SET has_pixels = NOT json_extract(?, '$.is_preview') WHERE id = ?"
        connection.executemany(query, [(metadata, frame_id) for frame_id, metadata, *_ in rows])


def _encode_array(array: np.ndarray | None) -> bytes | None:
    if array is None:
        return None
    stream = io.BytesIO()
    np.save(stream, array, allow_pickle=False)
    return zstd.compress(stream.getbuffer(), level=1)


def _decode_array(data: bytes) -> np.ndarray:
    return np.load(io.BytesIO(zstd.decompress(data)), allow_pickle=False)


def _read_source_images(record: FrameRecord) -> FrameImages | None:
    try:
        if record.row["source_kind"] == "journal":
            return _read_journal_images(record) or _read_overview(record)
        return _read_output_images(record) if record.row["has_pixels"] else None
    except (SimrefError, OSError, ValueError, sqlite3.Error, imagecodecs.Jpeg8Error) as error:
        log.debug("cannot read the pixels of frame %d: %s", record.row["id"], error)
        return None


def _embed_image(image: np.ndarray, box: Box, shape: tuple[int, ...]) -> np.ndarray:
    """Return an image of `shape` (height, width) that has `image` at `box`, and is 0 elsewhere."""
    if image.shape[:2] == shape[:2]:
        return image
    canvas = np.zeros((*shape[:2], *image.shape[2:]), image.dtype)
    canvas[box_to_slices(box)] = image
    return canvas


def _read_journal_images(record: FrameRecord) -> FrameImages | None:
    if (stored := read_stored_frame(record.source_path, record.result)) is None:
        return None
    reference = stored.reference
    if reference is not None and record.result.inspected:
        reference = _embed_image(reference, record.result.inspected, stored.frame.pixels.shape)
    return FrameImages(stored.frame, reference, stored.mask)


def _read_overview(record: FrameRecord) -> FrameImages | None:
    result, box = record.result, record.result.inspected
    if not (record.thumbnails and box and result.result_seq):
        return None
    with open_tail(record.source_path) as tail:
        stored_result, thumbnails = tail.read_entry(result.result_seq) or (None, None)
    if not (stored_result and stored_result.time == result.time and thumbnails and thumbnails.overview):
        return None
    mask = imagecodecs.png_decode(thumbnails.mask) if thumbnails.mask else None
    shape = (box[1] + box[3], box[0] + box[2]) if mask is None else mask.shape
    overview = imagecodecs.jpeg8_decode(thumbnails.overview)
    width = (overview.shape[1] - 2 * GUTTER_PX) // 3
    pixels, reference = (
        _embed_image(cv2.resize(overview[:, left : left + width], box[2:]), box, shape)
        for left in (0, width + GUTTER_PX)
    )
    return FrameImages(Frame(pixels), reference, mask, is_preview=True)


def _read_output_images(record: FrameRecord) -> FrameImages:
    directory, files = record.source_path, msgspec.convert({"mask": None} | record.fields, ResultRecord)
    frame = read_result_frame(directory, files).frame
    mask = read_mask(directory / files.mask) * np.uint8(255) if files.mask else None
    if area := files.frame_image_area:
        shape = (area[1] + area[3], area[0] + area[2]) if mask is None else mask.shape
        frame = replace(frame, pixels=_embed_image(frame.pixels, area, shape), image_area=area)
    # A later run may have reused the mask's name.
    if mask is not None and (
        mask.shape != frame.pixels.shape[:2]
        or np.count_nonzero(mask) != sum(defect.area_px for defect in record.result.defects)
    ):
        mask = None
    reference = None
    if files.reference_image and record.result.inspected and (directory / files.reference_image).is_file():
        reference = imagecodecs.jpeg8_decode((directory / files.reference_image).read_bytes())
        reference = _embed_image(reference, record.result.inspected, frame.pixels.shape)
    return FrameImages(frame, reference, mask)
