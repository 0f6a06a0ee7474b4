"""The production GPU back end: a recipe's engines, chained on the device through pycuda."""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pycuda.driver as cuda

from simref.backends.batching import compute_batch_limits, compute_tensor_capacities
from simref.backends.cuda_streams import HOST_TENSORS, STREAM_SLOT_COUNT, Launch, StreamBackend, StreamSlot
from simref.backends.pixel_conversion import DEVICE_GRAPHS, get_tensor_dtype
from simref.backends.tensorrt_engines import get_recipe_engines, translate_engine_errors
from simref.core.errors import BackendError, DeviceError
from simref.recipe.manifest import Recipe
from simref.trt_builders.library import EngineError, Gpu, TensorRtLibrary
from simref.trt_builders.loading import LoadedEngine

log = logging.getLogger(__name__)

NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING, which pycuda does not define: never wait for the default stream
ACTIVATIONS = "activations"  # the name of the device buffer that is not a tensor


class TensorRtBackend(StreamBackend):
    """Runs on CUDA device 0, which `gpu` describes. All buffers are allocated here, once."""

    name = "tensorrt"

    def __init__(self, recipe: Recipe, precision: str, optimised: bool, gpu: Gpu) -> None:
        """With `optimised`, a batch whose shape repeats is replayed as one CUDA graph."""
        limits = compute_batch_limits(recipe.manifest.bank_size)
        capacities = compute_tensor_capacities(limits, recipe.manifest.channels)
        slots: list[_TensorRtSlot] = []
        engines: dict[str, LoadedEngine] = {}
        try:
            cuda.init()
            # TensorRT and torch also use the primary context, and memory is not valid across contexts.
            context = cuda.Device(0).retain_primary_context()
            with translate_engine_errors(), _push_context(context):
                library = TensorRtLibrary(gpu)
                runtime = library.trt.Runtime(library.logger)
                weakref.finalize(self, _release_resources, context, slots, engines, runtime)
                for graph, cached_engine in get_recipe_engines(library, recipe, precision).items():
                    engines[graph] = LoadedEngine(cached_engine, runtime)
                for _ in range(STREAM_SLOT_COUNT):
                    slots.append(_TensorRtSlot(context, library, engines, capacities, optimised))
                for graph in engines:
                    engines[graph].save_kernel_cache()
        except cuda.Error as error:
            raise BackendError(f"{gpu.name} cannot be initialised ({error}); check it with nvidia-smi") from error
        super().__init__(slots, limits, precision)
        self._memory_bytes = sum(slot.memory_bytes for slot in slots)
        log.info('recipe "%s" takes %d MiB of GPU memory', recipe.name, self._memory_bytes >> 20)

    def get_memory_bytes(self) -> int:
        return self._memory_bytes


class _TensorRtSlot(StreamSlot):
    def __init__(
        self,
        context: Any,
        library: TensorRtLibrary,
        engines: dict[str, LoadedEngine],
        capacities: dict[str, int],
        use_cuda_graphs: bool,
    ) -> None:
        super().__init__(use_cuda_graphs)
        self._context, self._stream = context, cuda.Stream(NON_BLOCKING)
        self.host_buffers = {
            name: cuda.pagelocked_empty(capacities[name], get_tensor_dtype(name)) for name in HOST_TENSORS
        }
        sizes = {name: capacity * get_tensor_dtype(name).itemsize for name, capacity in capacities.items()}
        # The engines of one stream never run concurrently, so they share one block for their activations.
        sizes[ACTIVATIONS] = max(1, *(engine.activation_bytes for engine in engines.values()))
        self.memory_bytes = sum(sizes.values())
        self._device_buffers = {name: cuda.mem_alloc(size) for name, size in sizes.items()}
        addresses = {name: int(buffer) for name, buffer in self._device_buffers.items()}
        self._create_chain = partial(_EngineChain, library, engines, addresses, sizes[ACTIVATIONS], self._stream.handle)
        self._chain = self._create_chain()

    @contextmanager
    def activate(self) -> Iterator[None]:
        try:
            with _push_context(self._context):
                yield
        except (cuda.Error, EngineError) as error:
            raise DeviceError(f"CUDA failed: {error}") from error

    def upload_tensor(self, name: str, stop: int) -> None:
        cuda.memcpy_htod_async(int(self._device_buffers[name]), self.host_buffers[name][:stop], self._stream)

    def download_tensor(self, name: str, start: int, stop: int) -> None:
        host_buffer = self.host_buffers[name]
        address = int(self._device_buffers[name]) + host_buffer.itemsize * start
        cuda.memcpy_dtoh_async(host_buffer[start:stop], address, self._stream)

    def synchronise(self) -> None:
        self._stream.synchronize()

    def launch_graphs(self, launch: Launch) -> None:
        self._chain.enqueue_launch(launch)

    def capture_graphs(self, launch: Launch) -> Callable[[], None]:
        from simref.backends.stream_capture import CudaGraph

        # A CUDA graph is invalid once its execution contexts get other shapes, so it keeps the present ones. They have
        # already run with these shapes, which TensorRT requires before a capture.
        self.synchronise()
        chain, self._chain = self._chain, self._create_chain()
        return CudaGraph(self._stream.handle, partial(chain.enqueue_launch, launch)).replay


class _EngineChain:
    """One execution context for each engine, bound to a slot's buffers. Since TensorRT 10, they may share a profile."""

    def __init__(
        self,
        library: TensorRtLibrary,
        engines: dict[str, LoadedEngine],
        addresses: dict[str, int],
        activation_bytes: int,
        stream_handle: int,
    ) -> None:
        self._library, self._addresses, self._stream_handle = library, addresses, stream_handle
        self._execution_contexts = {
            graph: engine.create_context(addresses[ACTIVATIONS], activation_bytes) for graph, engine in engines.items()
        }
        self._bound_launch: Launch | None = None

    def enqueue_launch(self, launch: Launch) -> None:
        for graph in launch.graphs:
            if launch != self._bound_launch:
                self._bind_tensors(graph, launch)
            self._check_success(
                self._execution_contexts[graph].execute_async_v3(self._stream_handle), f"run the {graph}"
            )
        self._bound_launch = launch

    def _bind_tensors(self, graph: str, launch: Launch) -> None:
        execution_context, (inputs, outputs) = self._execution_contexts[graph], DEVICE_GRAPHS[graph]
        shapes, action = launch.shapes, f"switch the {graph} to profile {launch.profile}"
        if execution_context.active_optimization_profile != launch.profile:
            try:
                switched = execution_context.set_optimization_profile_async(launch.profile, self._stream_handle)
            except RuntimeError:  # the bindings raise where the C++ API returns false
                switched = False
            self._check_success(switched, action)
        for name in inputs:
            self._check_success(
                execution_context.set_input_shape(name, shapes[name]),
                f"set the {graph}'s input {name} to shape {shapes[name]}",
            )
        # A graph's output and the next graph's input have the same name, and therefore the same buffer.
        for name in inputs + outputs:
            self._check_success(
                execution_context.set_tensor_address(name, self._addresses[name]), f"bind the {graph}'s {name}"
            )
        for name in outputs:
            # TensorRT is given only the address, so a larger output would overflow the buffer.
            if (shape := tuple(execution_context.get_tensor_shape(name))) != shapes[name]:
                raise DeviceError(f"the {graph} engine's output {name} has shape {shape}, expected {shapes[name]}")

    def _check_success(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise DeviceError(f"TensorRT could not {action}: {self._library.pop_errors()}")


@contextmanager
def _push_context(context: Any) -> Iterator[None]:
    """Make `context` current. Context stacks are per thread, and pycuda aborts if a thread exits with one pushed."""
    context.push()
    try:
        yield
    finally:
        context.pop()


def _release_resources(context: Any, slots: list[_TensorRtSlot], engines: dict[str, Any], _runtime: Any) -> None:
    """Free the slots, then the engines, while `_runtime` keeps the TensorRT runtime alive.

    A reload may drop a back end on any thread, and pycuda leaks memory whose context is not current in that thread.
    """
    with suppress(cuda.Error), _push_context(context):
        slots.clear()
        engines.clear()
