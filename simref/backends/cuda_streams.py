"""Batch transfer and execution, shared by the two GPU back ends.

A stream slot is a CUDA stream with its own buffers, used by one thread at a time. With several slots, one batch is
staged and copied while another is computed.
"""

import math
import queue
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import numpy as np

from simref.backends.base import Tile, TileOutputs
from simref.backends.batching import BatchLimit, find_limit_index, group_into_batches
from simref.backends.pixel_conversion import DEVICE_GRAPHS, DeviceShapes, compute_device_shapes
from simref.core.errors import DeviceError

STREAM_SLOT_COUNT = 3  # one staging on the host, one copying, one computing
HOST_TENSORS = ("pixels", "byte_weights", "reference", "cells", "detail")
MAX_CUDA_GRAPHS = 48  # per slot: enough for every batch size of a few tile shapes


class Launch(NamedTuple):
    """Everything that determines the kernels of a batch."""

    batch_size: int
    channel_count: int
    height: int
    width: int
    value_bytes: int
    has_reference: bool
    profile: int  # the index of the batch limit, which is also that of TensorRT's optimisation profile

    @property
    def shapes(self) -> DeviceShapes:
        return compute_device_shapes(self.batch_size, self.channel_count, self.height, self.width, self.value_bytes)

    @property
    def graphs(self) -> list[str]:
        return [graph for graph in DEVICE_GRAPHS if not (self.has_reference and graph == "generator")]


class StreamSlot(ABC):
    """One CUDA stream and its buffers.

    `upload_tensor`, `launch_graphs` and `download_tensor` only enqueue work on the stream. Offsets are in elements.
    """

    host_buffers: dict[str, np.ndarray]  # flat and page-locked, for each of HOST_TENSORS

    def __init__(self, use_cuda_graphs: bool = True) -> None:
        self._use_cuda_graphs = use_cuda_graphs
        self._replay_functions: OrderedDict[Launch, Callable[[], None]] = OrderedDict()  # least recently used first
        self._previous_launch: Launch | None = None

    @abstractmethod
    def activate(self) -> AbstractContextManager[None]:
        """Make the slot current in the calling thread, and translate device failures to DeviceError."""

    @abstractmethod
    def upload_tensor(self, name: str, stop: int) -> None: ...

    @abstractmethod
    def launch_graphs(self, launch: Launch) -> None: ...

    @abstractmethod
    def capture_graphs(self, launch: Launch) -> Callable[[], None]:
        """Record `launch`, which has just been enqueued, as a CUDA graph. Return the function that enqueues that."""

    @abstractmethod
    def download_tensor(self, name: str, start: int, stop: int) -> None: ...

    @abstractmethod
    def synchronise(self) -> None: ...

    def run_batch(self, tiles: list[Tile], profile: int) -> list[TileOutputs]:
        """Run one batch from `group_into_batches`, and block until its outputs are on the host."""
        (height, width, channels), value_bytes = tiles[0].pixels.shape, tiles[0].pixels.itemsize
        has_reference = tiles[0].reference is not None
        launch = Launch(len(tiles), channels, height, width, value_bytes, has_reference, profile)
        shapes = launch.shapes
        views = {
            name: buffer[: math.prod(shapes[name])].reshape(shapes[name]) for name, buffer in self.host_buffers.items()
        }
        values = views["pixels"].view(f"<u{value_bytes}")[..., 0]
        for index, tile in enumerate(tiles):
            np.copyto(values[index], tile.pixels, casting="equiv")
            if has_reference:
                views["reference"][index] = tile.reference
        views["byte_weights"].flat = [tile.scale * 256**index for tile in tiles for index in range(value_bytes)]

        with self.activate():
            for name in ("pixels", "byte_weights", "reference") if has_reference else ("pixels", "byte_weights"):
                self.upload_tensor(name, views[name].size)
            self._launch_or_replay(launch)
            self.download_tensor("cells", 0, views["cells"].size)
            self.synchronise()
            cells = views["cells"].copy()

            # Most tiles are clean, so their large maps are never downloaded.
            needs_detail = cells[:, -1].max((1, 2)) > [tile.download_threshold for tile in tiles]
            detail_indices = np.flatnonzero(needs_detail).tolist()
            for index in detail_indices:
                for name in ("detail",) if has_reference else ("detail", "reference"):
                    element_count = math.prod(shapes[name][1:])
                    self.download_tensor(name, index * element_count, (index + 1) * element_count)
            if detail_indices:
                self.synchronise()
        outputs = [TileOutputs(tile_cells, None, None) for tile_cells in cells]
        for index in detail_indices:
            outputs[index] = TileOutputs(cells[index], views["detail"][index].copy(), views["reference"][index].copy())
        return outputs

    def _launch_or_replay(self, launch: Launch) -> None:
        if replay := self._replay_functions.get(launch):
            self._replay_functions.move_to_end(launch)
            replay()
        else:
            self.launch_graphs(launch)
            # Capturing costs as much as many runs, so do it only when a tile shape repeats: an archive of frames of
            # varied sizes would never amortise it.
            if self._use_cuda_graphs and self._previous_launch and self._previous_launch[1:] == launch[1:]:
                self._replay_functions[launch] = self.capture_graphs(launch)
                if len(self._replay_functions) > MAX_CUDA_GRAPHS:
                    self._replay_functions.popitem(last=False)
        self._previous_launch = launch


class StreamBackend(ABC):
    """A back end that assigns each batch to an idle stream slot, blocking while all are in use."""

    name: str

    def __init__(self, slots: Sequence[StreamSlot], limits: list[BatchLimit], precision: str) -> None:
        self.precision, self.concurrency, self.batch_size = precision, len(slots), limits[0].batch_size
        self._slots, self._limits = slots, limits
        self._fault_message: str | None = None
        # LIFO, so that a single caller keeps reusing one warmed-up slot.
        self._idle_slots: queue.LifoQueue[int] = queue.LifoQueue()
        for index in range(len(slots)):
            self._idle_slots.put(index)

    def run(self, tiles: list[Tile]) -> list[TileOutputs]:
        return self._run_from_profile(0, tiles)

    @abstractmethod
    def get_memory_bytes(self) -> int:
        """Return the GPU memory in use, without the CUDA context's own."""

    def list_profile_runners(self) -> list[Callable[[list[Tile]], list[TileOutputs]]]:
        """Return a `run` function for each optimisation profile, which uses that profile even for small tiles."""
        return [partial(self._run_from_profile, profile) for profile in range(len(self._limits))]

    def _run_from_profile(self, first_profile: int, tiles: list[Tile]) -> list[TileOutputs]:
        outputs: dict[int, TileOutputs] = {}
        limits = self._limits[first_profile:]
        for indices in group_into_batches(tiles, limits):
            batch = [tiles[index] for index in indices]
            profile = first_profile + find_limit_index(limits, *batch[0].pixels.shape[:2])
            slot_index = self._idle_slots.get()
            try:
                self._raise_if_faulted()
                outputs.update(zip(indices, self._slots[slot_index].run_batch(batch, profile), strict=True))
            except DeviceError as error:
                self._fault_message = self._fault_message or str(error)
                raise
            finally:
                self._idle_slots.put(slot_index)
        self._raise_if_faulted()  # another slot may have failed while these tiles ran
        return [outputs[index] for index in range(len(tiles))]

    def _raise_if_faulted(self) -> None:
        if self._fault_message:
            raise DeviceError(f"the GPU failed, so this process must restart: {self._fault_message}")
