"""The files in STATE/pixels, each of which holds one frame losslessly. They are named by result_seq."""

import logging
from collections.abc import Iterator
from compression import zstd
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from simref.core.frame import Box, CareAreas, FileImageArea, Frame
from simref.core.result import Result

log = logging.getLogger(__name__)

PIXEL_DIRECTORY = "pixels"
FILE_SUFFIX = ".zst"
RESULTS_PER_DIRECTORY = 10_000
_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,  # higher levels gain nothing on noise
    zstd.CompressionParameter.checksum_flag: 1,
}

StorageReason = Literal["defective", "uninspectable", "nuisance", "near_threshold", "sample", "shadow"]
_ResultIdentity = tuple[str | None, str | None, str | int | None, int | None]


class StoredFrame(NamedTuple):
    frame: Frame  # as it was received
    reference: np.ndarray | None  # uint8, over the result's `inspected` box; only if something was detected
    mask: np.ndarray | None  # (h, w) uint8, 0 or 255; only if the frame is defective
    reason: StorageReason


class _Array(msgspec.Struct):
    shape: tuple[int, ...]
    dtype: Literal["|u1", "<u2"]
    data: memoryview


class _FileContents(msgspec.Struct, kw_only=True):
    """MessagePack, in one Zstandard frame with a checksum."""

    identity: _ResultIdentity  # another journal, or an earlier one in this directory, has the same result_seqs
    reason: StorageReason
    pixels: _Array
    reference: _Array | None
    mask: _Array | None
    bits: int | None
    pixel_size_nm: float | None
    pixel_aspect_ratio: float
    image_area: Box | None
    image_area_from_file: bool
    care: CareAreas


def get_pixel_path(state_directory: Path, result_seq: int) -> Path:
    return state_directory / PIXEL_DIRECTORY / str(result_seq // RESULTS_PER_DIRECTORY) / f"{result_seq}{FILE_SUFFIX}"


def list_stored_result_seqs(state_directory: Path, after: int = 0) -> Iterator[int]:
    """Yield, in ascending order, each result_seq above `after` that has a pixel file."""
    root = state_directory / PIXEL_DIRECTORY
    for number in _list_numbered_entries(root, ""):
        if number >= after // RESULTS_PER_DIRECTORY:
            yield from (seq for seq in _list_numbered_entries(root / str(number), FILE_SUFFIX) if seq > after)


def _list_numbered_entries(directory: Path, suffix: str) -> list[int]:
    try:
        stems = [path.stem for path in directory.iterdir() if path.suffix == suffix]
    except FileNotFoundError, NotADirectoryError:
        return []
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def encode_stored_frame(stored: StoredFrame, result: Result) -> bytes:
    frame = stored.frame
    contents = _FileContents(
        identity=_get_identity(result),
        reason=stored.reason,
        pixels=_encode_array(frame.pixels),
        reference=None if stored.reference is None else _encode_array(stored.reference),
        mask=None if stored.mask is None else _encode_array(stored.mask),
        bits=frame.bits,
        pixel_size_nm=frame.pixel_size_nm,
        pixel_aspect_ratio=frame.pixel_aspect_ratio,
        image_area=frame.image_area,
        image_area_from_file=isinstance(frame.image_area, FileImageArea),
        care=frame.care,
    )
    return zstd.compress(msgspec.msgpack.encode(contents), options=_ZSTD_OPTIONS)


def read_stored_frame(state_directory: Path, result: Result) -> StoredFrame | None:
    """Return the frame of a journaled `result`, with read-only arrays.

    Return None if it was not selected for storage, is not written yet, was pruned, or is damaged.
    """
    if result.result_seq is None:
        return None
    path = get_pixel_path(state_directory, result.result_seq)
    try:
        contents = msgspec.msgpack.decode(zstd.decompress(path.read_bytes()), type=_FileContents)
    except FileNotFoundError:
        return None
    except (OSError, zstd.ZstdError, msgspec.DecodeError) as error:
        log.warning("cannot read the stored frame %s: %s", path, error)
        return None
    if contents.identity != _get_identity(result):
        return None
    image_area = contents.image_area
    frame = Frame(
        _decode_array(contents.pixels),
        contents.bits,
        contents.pixel_size_nm,
        FileImageArea(*image_area) if image_area and contents.image_area_from_file else image_area,
        contents.care,
        pixel_aspect_ratio=contents.pixel_aspect_ratio,
    )
    reference, mask = (_decode_array(array) if array else None for array in (contents.reference, contents.mask))
    return StoredFrame(frame, reference, mask, contents.reason)


def _get_identity(result: Result) -> _ResultIdentity:
    return result.time, result.source, result.run, result.seq


def _encode_array(array: np.ndarray) -> _Array:
    dtype: Literal["|u1", "<u2"] = "|u1" if array.itemsize == 1 else "<u2"
    return _Array(array.shape, dtype, np.ascontiguousarray(array, dtype).data.cast("B"))


def _decode_array(array: _Array) -> np.ndarray:
    # The copy aligns the data, and releases the file's other arrays.
    return np.frombuffer(bytes(array.data), array.dtype).reshape(array.shape)
