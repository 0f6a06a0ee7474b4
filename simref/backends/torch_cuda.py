"""The torch back end on a GPU: channels-last modules with fused kernels, replayed as CUDA graphs."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn

from simref.backends import validation
from simref.backends.batching import BatchLimit, compute_batch_limits, compute_tensor_capacities
from simref.backends.cuda_streams import HOST_TENSORS, STREAM_SLOT_COUNT, Launch, StreamBackend, StreamSlot
from simref.backends.pixel_conversion import get_tensor_dtype
from simref.backends.torch import Graph, run_graphs
from simref.backends.torch_fusion import fuse_graphs
from simref.core.errors import BackendError, DeviceError
from simref.networks.graphs import load_graphs
from simref.recipe.manifest import Recipe

# torch does not create streams on demand. It assigns them round-robin from a fixed pool for each priority.
STREAMS_PER_PRIORITY, PRIORITY_COUNT = 32, 4
FUSION_SIDE_PX = 512  # the tile size for which the fused kernels are tuned

_capture_lock = threading.Lock()  # torch captures only one CUDA graph at a time per process
_stream_owners: WeakValueDictionary[int, StreamSlot] = WeakValueDictionary()  # by stream handle


def open_torch_backend(recipe: Recipe, precision: str, optimised: bool) -> TorchCudaBackend:
    """With `optimised`, fuse the kernels, and check them on frames that repeat the recipe's probes."""
    modules, fusion_frames = load_graphs(recipe, half=precision == "fp16"), None
    limits = compute_batch_limits(recipe.manifest.bank_size)
    if optimised:
        probes = validation.read_probes(recipe.path)[0]
        shape = limits[0].batch_size, FUSION_SIDE_PX, FUSION_SIDE_PX
        fusion_frames = probes[np.ix_(*(np.arange(size) % probes.shape[axis] for axis, size in enumerate(shape)))]
    return TorchCudaBackend(modules, limits, recipe.manifest.channels, precision, fusion_frames)


class TorchCudaBackend(StreamBackend):
    name = "torch"

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        limits: list[BatchLimit],
        channels: int,
        precision: str,
        fusion_frames: np.ndarray | None = None,
    ) -> None:
        """Move `modules`, one per graph of GRAPHS, to the GPU. Fuse them on (B, H, W, C) uint16 `fusion_frames`."""
        # TF32 has the same 10-bit mantissa as FP16, which is too coarse for the nearest-neighbour search.
        torch.backends.cudnn.allow_tf32 = False
        graphs: Mapping[str, Graph] = modules
        try:
            with _capture_lock:  # device-wide synchronisation is an error while another back end captures
                for module in modules.values():
                    module.to("cuda", memory_format=torch.channels_last)  # type: ignore[call-overload]
                if fusion_frames is not None:
                    pixels = torch.tensor(fusion_frames.astype("<u2")[..., None].view(np.uint8), device="cuda")
                    frames = convert_pixels(pixels, torch.tensor([1 / 65535, 256 / 65535], device="cuda"))
                    graphs = fuse_graphs(modules, frames, validation.TOLERANCE[precision])
                capacities = compute_tensor_capacities(limits, channels)
                slots = [_TorchSlot(graphs, capacities) for _ in range(STREAM_SLOT_COUNT)]
                torch.cuda.synchronize()  # the slots' streams do not wait for the weights to be copied
        except RuntimeError as error:
            raise BackendError(f"torch cannot initialise the GPU ({error}); check it with nvidia-smi") from error
        super().__init__(slots, limits, precision)

    def get_memory_bytes(self) -> int:
        return torch.cuda.memory_reserved()  # of all the recipes in this process


def convert_pixels(pixels: Tensor, byte_weights: Tensor) -> Tensor:
    """Compute the graph of `pixel_conversion`. The result is channels-last."""
    frame = pixels[..., 0] * byte_weights[..., 0]
    if pixels.shape[-1] == 2:
        frame = frame + pixels[..., 1] * byte_weights[..., 1]
    return frame.permute(0, 3, 1, 2)


def _claim_stream(slot: StreamSlot) -> torch.cuda.Stream:
    """Return an unowned stream. On a shared stream, another slot's work would be captured instead of executed."""
    for attempt in range(STREAMS_PER_PRIORITY * PRIORITY_COUNT):
        stream = torch.cuda.Stream(priority=-(attempt // STREAMS_PER_PRIORITY))
        if _stream_owners.setdefault(stream.cuda_stream, slot) is slot:
            return stream
    raise BackendError(
        f"torch has CUDA streams for only {len(_stream_owners) // STREAM_SLOT_COUNT} recipes per process; "
        "load fewer recipes, or use TensorRT"
    )


class _TorchSlot(StreamSlot):
    def __init__(self, graphs: Mapping[str, Graph], capacities: dict[str, int]) -> None:
        super().__init__()
        self._graphs = graphs
        self._stream = _claim_stream(self)
        self._pinned_buffers = {
            name: torch.empty(capacities[name], dtype=getattr(torch, get_tensor_dtype(name).name), pin_memory=True)
            for name in HOST_TENSORS
        }
        self._device_buffers = {
            name: torch.empty(len(buffer), dtype=buffer.dtype, device="cuda")
            for name, buffer in self._pinned_buffers.items()
        }
        self.host_buffers = {name: tensor.numpy() for name, tensor in self._pinned_buffers.items()}
        # The CUDA graphs read and write only the buffers above and never run concurrently, so they share a memory pool.
        self._memory_pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def activate(self) -> Iterator[None]:
        try:
            with torch.no_grad(), torch.cuda.stream(self._stream):
                yield
        except RuntimeError as error:
            raise DeviceError(f"CUDA failed: {error}") from error

    def upload_tensor(self, name: str, stop: int) -> None:
        self._device_buffers[name][:stop].copy_(self._pinned_buffers[name][:stop], non_blocking=True)

    def download_tensor(self, name: str, start: int, stop: int) -> None:
        self._pinned_buffers[name][start:stop].copy_(self._device_buffers[name][start:stop], non_blocking=True)

    def synchronise(self) -> None:
        self._stream.synchronize()

    def launch_graphs(self, launch: Launch) -> None:
        shapes = launch.shapes
        buffers = {
            name: flat[: math.prod(shapes[name])].view(shapes[name]) for name, flat in self._device_buffers.items()
        }
        inputs = {"frame": convert_pixels(buffers.pop("pixels"), buffers.pop("byte_weights"))}
        if launch.has_reference:
            inputs["reference"] = buffers.pop("reference").contiguous(memory_format=torch.channels_last)
        tensors = run_graphs(self._graphs, inputs)
        for name, buffer in buffers.items():
            buffer.copy_(tensors[name])

    def capture_graphs(self, launch: Launch) -> Callable[[], None]:
        cuda_graph = torch.cuda.CUDAGraph()
        # The default error mode would make the other slots' calls fail during this capture.
        with (
            _capture_lock,
            torch.cuda.graph(cuda_graph, self._memory_pool, self._stream, capture_error_mode="thread_local"),
        ):
            self.launch_graphs(launch)
        return cuda_graph.replay
