"""Version 1 of the wire format: frames and results as three-part ZeroMQ messages. See docs/wire.md."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from simref.core.errors import FrameError
from simref.core.frame import WHOLE_FRAME, CareAreas, FileImageArea, Frame, check_layout
from simref.core.result import Result
from simref.core.wafer_context import parse_wafer_key

VERSION = 1
MAX_HEADER_BYTES = 64 * 1024
MAX_CONTEXT_DEPTH = 32  # results echo `context`, so its depth must stay well below any parser's recursion limit
MAX_SEQ = 2**53 - 1  # the largest integer that every JSON parser represents exactly

_DTYPES: dict[str, np.dtype] = {"uint8": np.dtype("u1"), "uint16": np.dtype("<u2")}

MessagePart = bytes | memoryview
_Name = Annotated[str, Meta(min_length=1, max_length=256)]
_Count = Annotated[int, Meta(ge=0, le=MAX_SEQ)]
_Offset = Annotated[int, Meta(ge=0, le=2**30)]
_Extent = Annotated[int, Meta(ge=1, le=2**30)]
_Box = tuple[_Offset, _Offset, _Extent, _Extent]


class _CareField(msgspec.Struct, forbid_unknown_fields=True):
    """A header's `care`. Unknown keys are rejected: ignoring a misspelt one would silently change the care mask."""

    inspect: tuple[_Box, ...] = ()
    ignore: tuple[_Box, ...] = ()


class FrameIdentity(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The fields of a frame's header that its result echoes."""

    source: _Name | None = None
    run: _Name | int | None = None
    seq: _Count | None = None
    frame_id: str | None = None
    acquired_at: str | None = None
    context: dict[str, Any] | None = None


class FrameHeader(FrameIdentity, kw_only=True, omit_defaults=True):
    """The header of a frame message, of an end-of-run message (`end`) or of an end-of-wafer message (`end_wafer`)."""

    v: int
    end: _Count | None = None
    end_wafer: _Count | None = None  # the number of frames that the run has sent; `context` names the wafer
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    encoding: Literal["raw", "file"] | None = None
    recipe: _Name | None = None
    bits: int | None = None
    pixel_size_nm: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    care: _CareField | None = None
    image_area: _Box | None = None
    image_area_from_file: bool | None = None
    pixel_aspect_ratio: Annotated[float, Meta(gt=0, le=1e3)] | None = None
    read_error: str | None = None  # why the sender has no pixels for this frame


_decode_header = msgspec.json.Decoder(FrameHeader).decode


def read_header(parts: Sequence[MessagePart], max_frame_bytes: int) -> FrameHeader:
    """Decode the header and validate the message, without reading the pixels. Raises FrameError."""
    if len(parts) != 3:
        raise FrameError(f"message has {len(parts)} part(s), but a frame has 3: topic, header and pixels")
    if len(parts[1]) > MAX_HEADER_BYTES:
        raise FrameError(f"header is {len(parts[1]):,} bytes, over the limit of {MAX_HEADER_BYTES:,}")
    try:
        header = _decode_header(parts[1])
    except msgspec.ValidationError as error:
        raise FrameError(f"header does not conform to version {VERSION} of the wire format: {error}") from None
    except (ValueError, RecursionError) as error:
        raise FrameError(f"header is not valid JSON in UTF-8: {error}") from None
    if header.v != VERSION:
        raise FrameError(f"header has v {header.v}, but this daemon supports only version {VERSION} of the wire format")
    if header.source is None or header.run is None or (header.seq, header.end, header.end_wafer).count(None) != 2:
        raise FrameError(
            "header needs `source`, `run`, and either `seq` (a frame), `end` (the end of a run)"
            " or `end_wafer` (the end of a wafer)"
        )
    if header.end_wafer is not None:
        _validate_wafer_context(header.context)
    if header.context and not _is_within_depth(header.context):
        raise FrameError(f"context is nested more than {MAX_CONTEXT_DEPTH} levels deep; flatten it")
    _validate_payload(header, len(parts[2]), max_frame_bytes)
    return header


def _validate_wafer_context(context: dict[str, Any] | None) -> None:
    if not parse_wafer_key(context).wafer:
        raise FrameError("end-of-wafer message has no `wafer` in its context; give its frames' lot, wafer and step")


def _validate_payload(header: FrameHeader, payload_bytes: int, max_frame_bytes: int) -> None:
    if payload_bytes > max_frame_bytes:
        raise FrameError(
            f"pixels are {payload_bytes:,} bytes, over the limit of {max_frame_bytes:,};"
            " increase the daemon's max_frame_mb"
        )
    if header.seq is None:
        if payload_bytes:
            kind = "end-of-wafer" if header.end is None else "end-of-run"
            raise FrameError(f"{kind} message has {payload_bytes:,} bytes of pixels; send an empty part")
    elif header.encoding != "file" and not header.read_error:
        if header.shape is None or header.dtype is None:
            raise FrameError('raw pixels need `shape` and `dtype`; for an image file, set `encoding` to "file"')
        if header.dtype not in _DTYPES:
            raise FrameError(f"dtype is {header.dtype!r}, but a frame must be uint8 or uint16")
        check_layout(header.shape, _DTYPES[header.dtype], header.bits)
        expected_bytes = math.prod(header.shape) * _DTYPES[header.dtype].itemsize
        if payload_bytes != expected_bytes:
            raise FrameError(
                f"pixels have a length of {payload_bytes:,} bytes, but shape {list(header.shape)} of {header.dtype}"
                f" needs {expected_bytes:,}"
            )


def _is_within_depth(value: Any, max_depth: int = MAX_CONTEXT_DEPTH) -> bool:
    children = value.values() if isinstance(value, dict) else value
    return max_depth > 0 and all(
        _is_within_depth(child, max_depth - 1) for child in children if isinstance(child, dict | list)
    )


def recover_identity(parts: Sequence[MessagePart]) -> FrameIdentity:
    """Return the valid identity fields of a rejected message, so that its `error` result identifies the frame."""
    identity = FrameIdentity()
    if len(parts) < 2 or len(parts[1]) > MAX_HEADER_BYTES:
        return identity
    try:
        fields = json.loads(bytes(parts[1]))  # unlike msgspec, json accepts the NaN that Python senders emit
    except ValueError, RecursionError:
        return identity
    for name in FrameIdentity.__struct_fields__:
        if isinstance(fields, dict) and name in fields and _is_within_depth([fields[name]], MAX_CONTEXT_DEPTH + 1):
            with suppress(ValueError):
                validated = msgspec.json.decode(msgspec.json.encode({name: fields[name]}), type=FrameIdentity)
                setattr(identity, name, getattr(validated, name))
    return identity


def read_frame(header: FrameHeader, payload: MessagePart) -> Frame:
    """Return the frame of a message that passed `read_header`. Raw pixels are not copied. Raises FrameError."""
    if header.read_error:
        raise FrameError(header.read_error)
    care = CareAreas(header.care.inspect, header.care.ignore) if header.care else CareAreas()
    image_area = header.image_area
    if image_area and header.image_area_from_file:
        image_area = FileImageArea(*image_area)
    if header.encoding == "file":
        from simref.io.image_files import decode_frame

        frame = decode_frame(bytes(payload))
        return replace(
            frame,
            bits=frame.bits if header.bits is None else header.bits,
            pixel_size_nm=header.pixel_size_nm or frame.pixel_size_nm,
            pixel_aspect_ratio=header.pixel_aspect_ratio or frame.pixel_aspect_ratio,
            image_area=image_area or frame.image_area,
            care=care,
        )
    assert header.shape and header.dtype
    pixels = np.ndarray(header.shape, _DTYPES[header.dtype], payload)
    if not pixels.flags.aligned:  # ZeroMQ stores small messages at arbitrary offsets
        pixels = pixels.copy()
    aspect_ratio = header.pixel_aspect_ratio or 1.0
    return Frame(pixels, header.bits, header.pixel_size_nm, image_area, care, pixel_aspect_ratio=aspect_ratio)


def encode_frame_message(image: np.ndarray | bytes, **fields: Any) -> list[MessagePart]:
    """Encode an array, or the bytes of an image file, with the header `fields`. The topic is `source`."""
    if isinstance(image, np.ndarray):
        check_layout(image.shape, image.dtype, fields.get("bits"))
        header = FrameHeader(v=VERSION, shape=image.shape, dtype=image.dtype.name, **fields)
        return _build_message(header, np.ascontiguousarray(image, _DTYPES[image.dtype.name]).data.cast("B"))
    return _build_message(FrameHeader(v=VERSION, encoding="file", **fields), image)


def encode_frame(frame: Frame, **fields: Any) -> list[MessagePart]:
    """Encode `frame` with its metadata. The header `fields` that are not None override that."""
    metadata = {
        "bits": frame.bits,
        "pixel_size_nm": frame.pixel_size_nm,
        "acquired_at": frame.acquired_at,
        "care": None if frame.care == WHOLE_FRAME else frame.care,
        "image_area": frame.image_area,
        "image_area_from_file": isinstance(frame.image_area, FileImageArea) or None,
        "pixel_aspect_ratio": None if frame.pixel_aspect_ratio == 1 else frame.pixel_aspect_ratio,
    }
    return encode_frame_message(
        frame.pixels, **metadata | {key: value for key, value in fields.items() if value is not None}
    )


def encode_unreadable_frame(reason: str, **fields: Any) -> list[MessagePart]:
    """Encode a frame that has no pixels, so that the daemon records an `error` with `reason`."""
    return _build_message(FrameHeader(v=VERSION, read_error=reason, **fields), b"")


def encode_end_message(source: str, run: str | int, frame_count: int) -> list[MessagePart]:
    return _build_message(FrameHeader(v=VERSION, source=source, run=run, end=frame_count), b"")


def encode_end_wafer_message(
    source: str, run: str | int, frame_count: int, context: dict[str, Any]
) -> list[MessagePart]:
    """Encode the end of the wafer that `context` names. The run has sent `frame_count` frames, of any wafer."""
    _validate_wafer_context(context)
    return _build_message(FrameHeader(v=VERSION, source=source, run=run, end_wafer=frame_count, context=context), b"")


def _build_message(header: FrameHeader, payload: MessagePart) -> list[MessagePart]:
    return [(header.source or "").encode(), _encode_header(header), payload]


def _convert_numpy_value(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):  # stage positions and die indices are often NumPy values
        return value.tolist()
    raise FrameError(f"header value {value!r} is not JSON-serialisable; convert it to a string or a number")


_encode_header = msgspec.json.Encoder(enc_hook=_convert_numpy_value).encode


def read_result(parts: Sequence[bytes]) -> Result:
    """Decode a result message, including its PNG mask."""
    _, header, mask_png = parts
    mask = None
    if mask_png:
        import cv2

        mask = cv2.imdecode(np.frombuffer(mask_png, np.uint8), cv2.IMREAD_GRAYSCALE)
    return Result.from_header(msgspec.json.decode(header), mask)
