"""Serves images of frames and defects."""

import sqlite3
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import Annotated

import imagecodecs
import msgspec
import numpy as np
from starlette.responses import Response

from simref.core.care_areas import pad_box
from simref.core.errors import SimrefError
from simref.core.frame import Box
from simref.reporting.thumbnails import CLOSE_UP_PX, Thumbnails, encode_jpeg
from simref.review import rendering
from simref.review.defect_masks import read_defect_mask
from simref.review.frame_images import read_frame_images
from simref.review.store.database import NotFoundError
from simref.review.store.defects import get_box, get_defect, list_frame_defects
from simref.review.store.frames import FrameRecord, get_frame
from simref.review.web.requests import ReadRequest

MAX_SIDE_PX = 2048
CACHEABLE = {"Cache-Control": "private, max-age=3600"}

NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]


class _ImageQuery(msgspec.Struct):
    layer: rendering.Layer = "frame"
    box: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None
    size: Annotated[int, msgspec.Meta(ge=1, le=MAX_SIDE_PX)] = MAX_SIDE_PX


def send_frame_image(request: ReadRequest) -> Response:
    return _render_image(request, get_frame(request.connection, request.row_id), request.parse_query(_ImageQuery))


def send_defect_image(request: ReadRequest) -> Response:
    defect = get_defect(request.connection, request.row_id)
    record = get_frame(request.connection, defect["frame_id"])
    return _render_image(request, record, request.parse_query(_ImageQuery), get_box(defect))


def send_thumbnail(request: ReadRequest) -> Response:
    defect = get_defect(request.connection, request.row_id)
    record = get_frame(request.connection, defect["frame_id"])
    if (thumbnails := record.thumbnails) and defect["score"] is not None:
        close_ups = _encode_close_ups(thumbnails.atlas, thumbnails.windows, thumbnails.defect_ids)
        if close_up := close_ups.get(defect["number"]):
            return Response(close_up, headers=CACHEABLE, media_type="image/jpeg")
    return _render_image(request, record, _ImageQuery(size=2 * CLOSE_UP_PX), get_box(defect))


@lru_cache(maxsize=32)  # a frame with many defects has a large atlas, which each of them needs
def _encode_close_ups(atlas: bytes, windows: tuple[Box, ...], defect_ids: tuple[int, ...]) -> dict[int, bytes]:
    close_ups = Thumbnails(atlas=atlas, windows=windows).decode_close_ups()
    return dict(zip(defect_ids or count(1), map(encode_jpeg, close_ups), strict=False))


def _render_image(
    request: ReadRequest, record: FrameRecord, query: _ImageQuery, defect_box: Box | None = None
) -> Response:
    if (images := read_frame_images(request.connection, record)) is None:
        raise NotFoundError(f"the pixels of frame {record.row['id']} are not stored")
    shape = images.frame.pixels.shape
    box = rendering.compute_crop_box(defect_box, shape) if defect_box else query.box or (0, 0, shape[1], shape[0])
    if min((box := pad_box(box, 0, shape))[2:]) <= 0:
        raise SimrefError(f"box is {query.box}, which is outside the frame of {shape[1]}×{shape[0]} px")
    overlays = _read_overlays(request.connection, record.row["id"], images.mask)
    image = rendering.FrameRenderer(images, record.result.inspected).render_layer(
        query.layer, box, query.size, overlays
    )
    if image is None:
        raise NotFoundError(f"frame {record.row['id']} has no stored reference")
    headers = None if query.layer == "mask" or images.is_preview else CACHEABLE  # a judgement changes the mask
    return Response(bytes(imagecodecs.png_encode(image, level=1)), headers=headers, media_type="image/png")


def _read_overlays(
    connection: sqlite3.Connection, frame_id: int, frame_mask: np.ndarray | None
) -> Iterator[tuple[Box, np.ndarray, rendering.Colour]]:
    for defect in list_frame_defects(connection, frame_id):
        colour = rendering.PAINTED_COLOUR if defect["score"] is None else rendering.DEFECT_COLOUR
        mask = read_defect_mask(connection, defect, frame_mask)
        yield get_box(defect), mask, rendering.NUISANCE_COLOUR if defect["is_nuisance"] else colour
