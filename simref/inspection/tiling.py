"""Splits a frame into overlapping tiles, and stitches their output maps together."""

import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise, product, repeat

import cv2
import numpy as np

from simref.backends.base import Backend, Tile, TileOutputs
from simref.backends.batching import BATCH_PIXELS
from simref.recipe.graph_spec import MAX_TILE_PX, SCORE_STRIDE_PX, compute_tensor_shapes

HALO_PX = 48  # context on each side of a seam; the scores within it are discarded

type _TileTask = tuple[TiledFrame, tuple[Span, Span], Tile]


@dataclass(frozen=True, slots=True)
class Span:
    """A tile's extent along one axis: it takes the pixels of `read` as input, and supplies the output for `own`."""

    input_range: slice
    output_range: slice

    def get_frame_slice(self, stride: int) -> slice:
        return slice(self.output_range.start // stride, math.ceil(self.output_range.stop / stride))

    def get_tile_slice(self, stride: int) -> slice:
        offset, own = self.input_range.start // stride, self.get_frame_slice(stride)
        return slice(own.start - offset, own.stop - offset)


@lru_cache(maxsize=64)
def split_axis(length: int, max_size: int = MAX_TILE_PX, halo: int = HALO_PX) -> tuple[Span, ...]:
    """Split `length` into spans of equal input size, so that a frame's tiles share a compiled shape and batches."""
    if length <= max_size:
        return (Span(slice(0, length), slice(0, length)),)
    # Tiles start at multiples of SCORE_STRIDE_PX, and the last one ends at the frame's edge, so the overlap includes
    # the remainder.
    overlap = 2 * halo + length % SCORE_STRIDE_PX

    def count_tiles(step: int) -> int:
        return math.ceil((length - overlap) / step)

    # Minimise the total pixel count. Ties go to the smallest tile, which has the best cache locality.
    steps = range(SCORE_STRIDE_PX, max_size - overlap + 1, SCORE_STRIDE_PX)
    step = min(steps, key=lambda step: count_tiles(step) * (step + overlap))
    tile_size = step + overlap
    starts = [min(index * step, length - tile_size) for index in range(count_tiles(step))]
    seams = [0, *(start + halo for start in starts[1:]), length]
    return tuple(
        Span(slice(start, start + tile_size), slice(*own)) for start, own in zip(starts, pairwise(seams), strict=True)
    )


class TiledFrame:
    """One frame's tiles, and the full-frame maps that are stitched from their outputs."""

    def __init__(
        self, pixels: np.ndarray, scale: float, download_threshold: float, captured_reference: np.ndarray | None = None
    ) -> None:
        """`pixels` is (h, w, c). `captured_reference` is registered to it, in 0..1, with NaN where it has no data."""
        self._pixels, self._scale, self._captured_reference = pixels, scale, captured_reference
        self._spans = list(product(split_axis(pixels.shape[0]), split_axis(pixels.shape[1])))
        self._download_threshold = download_threshold
        self._cells: np.ndarray | None = None
        self.detail: np.ndarray | None = None
        self.reference: np.ndarray | None = None  # (c, h, w) uint8
        if len(self._spans) > 1:
            # A defect in one tile needs the `detail` map of the neighbouring tiles, and the whole reference.
            self._download_threshold = -np.inf
            height, width, channels = pixels.shape
            shapes = compute_tensor_shapes(1, channels, height, width)
            self._cells, self.detail = (np.empty(shapes[name][1:], np.float32) for name in ("cells", "detail"))
            self.reference = np.empty(shapes["reference"][1:], np.uint8)

    @property
    def cells(self) -> np.ndarray:
        assert self._cells is not None, "call run_tiled_inference before reading `cells`"
        return self._cells

    def complete_reference(self, backend: Backend) -> None:
        """Fill the NaN pixels of the captured reference from the simulated reference."""
        if self._captured_reference is not None and (uncovered := np.isnan(self._captured_reference)).any():
            simulated = TiledFrame(self._pixels, self._scale, -np.inf)
            run_tiled_inference([simulated], backend)
            assert simulated.reference is not None
            self._captured_reference = np.where(
                uncovered, simulated.reference.transpose(1, 2, 0) / np.float32(255), self._captured_reference
            )

    def iter_tiles(self) -> Iterator[tuple[tuple[Span, Span], Tile]]:
        for rows, columns in self._spans:
            window = rows.input_range, columns.input_range
            captured_reference = (
                None if self._captured_reference is None else self._captured_reference[window].transpose(2, 0, 1)
            )
            yield (rows, columns), Tile(self._pixels[window], self._scale, self._download_threshold, captured_reference)

    def store_outputs(self, spans: tuple[Span, Span], outputs: TileOutputs) -> None:
        """Copy one tile's `outputs` into the full-frame maps. Threads may store different tiles concurrently."""
        self._cells = self._stitch_map(self._cells, outputs.cells, spans, SCORE_STRIDE_PX)
        if outputs.detail is None or outputs.reference is None:
            return
        self.detail = self._stitch_map(self.detail, outputs.detail, spans, 2)
        # cv2.multiply scales, rounds and saturates in one pass.
        reference_uint8 = cv2.multiply(outputs.reference.reshape(-1, outputs.reference.shape[2]), 255, dtype=cv2.CV_8U)
        self.reference = self._stitch_map(self.reference, reference_uint8.reshape(outputs.reference.shape), spans, 1)

    @staticmethod
    def _stitch_map(
        frame_map: np.ndarray | None, tile_map: np.ndarray, spans: tuple[Span, Span], stride: int
    ) -> np.ndarray:
        if frame_map is None:  # the frame has a single tile
            return tile_map
        rows, columns = spans
        owned_region = tile_map[:, rows.get_tile_slice(stride), columns.get_tile_slice(stride)]
        frame_map[:, rows.get_frame_slice(stride), columns.get_frame_slice(stride)] = owned_region
        return frame_map


def run_tiled_inference(tiled_frames: Sequence[TiledFrame], backend: Backend) -> None:
    """Run all tiles of `tiled_frames`, and wait for their outputs."""
    batches = _split_into_batches(tiled_frames, backend)
    if len(batches) == 1:  # a switch of threads would only add latency
        _run_batch(batches[0], backend)
    else:
        list(_get_thread_pool(backend.concurrency).map(_run_batch, batches, repeat(backend)))


def submit_tiled_inference(tiled_frames: Sequence[TiledFrame], backend: Backend) -> list[Future[None]]:
    """Like `run_tiled_inference`, but return at once. The maps are complete when all the futures are done."""
    pool = _get_thread_pool(backend.concurrency)
    return [pool.submit(_run_batch, batch, backend) for batch in _split_into_batches(tiled_frames, backend)]


def _split_into_batches(tiled_frames: Sequence[TiledFrame], backend: Backend) -> list[list[_TileTask]]:
    for tiled_frame in tiled_frames:
        tiled_frame.complete_reference(backend)
    tasks = [(tiled_frame, spans, tile) for tiled_frame in tiled_frames for spans, tile in tiled_frame.iter_tiles()]
    max_tile_area_px = max((math.prod(tile.pixels.shape[:2]) for _, _, tile in tasks), default=1)
    batch_size = min(backend.batch_size, BATCH_PIXELS // max_tile_area_px)
    return [tasks[start : start + batch_size] for start in range(0, len(tasks), batch_size)]


def _run_batch(batch: list[_TileTask], backend: Backend) -> None:
    """Each batch is stitched on completion, which bounds the memory use."""
    for (tiled_frame, spans, _), outputs in zip(batch, backend.run([tile for _, _, tile in batch]), strict=True):
        tiled_frame.store_outputs(spans, outputs)


@cache
def _get_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return the pool that all callers share, so that large frames finish in turn instead of all occupying memory."""
    return ThreadPoolExecutor(thread_count, "tiles")


os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)
