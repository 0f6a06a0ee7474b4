"""Loads an engine onto the GPU, and creates its execution contexts."""

import logging
from typing import Any

from simref.trt_builders.cache import CachedEngine, read_cache_file, write_cache_file
from simref.trt_builders.library import EngineError

log = logging.getLogger(__name__)


class LoadedEngine:
    """An engine and its runtime configuration. Use it only while the CUDA context that loaded it is current.

    TensorRT for RTX compiles an engine's kernels when it creates a context. They are cached beside the engine.
    """

    def __init__(self, cached_engine: CachedEngine, runtime: Any) -> None:
        self._library, self._kernel_cache_path = cached_engine.library, cached_engine.path.with_suffix(".kernels")
        self._engine, trt = cached_engine.load(runtime), self._library.trt
        self.activation_bytes: int = self._engine.device_memory_size_v2
        self._config = self._engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._kernel_cache, self._stored_kernels = None, None
        if self._library.is_rtx:
            # By default, it would later swap in kernels for each shape, which the start-up check has not run.
            self._config.dynamic_shapes_kernel_specialization_strategy = (
                trt.DynamicShapesKernelSpecializationStrategy.NONE
            )
            self._kernel_cache = self._config.create_runtime_cache()
            self._stored_kernels = read_cache_file(self._kernel_cache_path)
            if self._stored_kernels and not self._kernel_cache.deserialize(self._stored_kernels):
                log.info("%s is for another GPU or driver: %s", self._kernel_cache_path, self._library.pop_errors())
            self._config.set_runtime_cache(self._kernel_cache)

    def create_context(self, activation_address: int, activation_bytes: int) -> Any:
        """Return an `IExecutionContext` that keeps its activations in the given device memory."""
        if (context := self._engine.create_execution_context(self._config)) is None:
            raise EngineError(f"TensorRT cannot create an execution context: {self._library.pop_errors()}")
        context.set_device_memory(activation_address, activation_bytes)
        return context

    def save_kernel_cache(self) -> None:
        if self._kernel_cache is None or (kernels := bytes(self._kernel_cache.serialize())) == self._stored_kernels:
            return
        try:
            write_cache_file(self._kernel_cache_path, kernels)
        except OSError as error:  # a read-only directory of engines is usable
            log.warning("cannot write the kernel cache %s: %s", self._kernel_cache_path, error.strerror)
