"""CUDA graphs for the TensorRT back end. pycuda does not bind them."""

import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from simref.core.errors import DeviceError


class CudaGraph:
    """The work that `enqueue` puts on a stream. It keeps `enqueue` alive, with the objects that it uses."""

    def __init__(self, stream_handle: int, enqueue: Callable[[], None]) -> None:
        self._stream, self._enqueue = driver.CUstream(stream_handle), enqueue
        # The global mode would make the other slots' calls fail during this capture.
        _call(driver.cuStreamBeginCapture, self._stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue()
        finally:
            (graph,) = _call(driver.cuStreamEndCapture, self._stream)
        try:
            (self._executable,) = _call(driver.cuGraphInstantiate, graph, 0)
        finally:
            driver.cuGraphDestroy(graph)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable)

    def replay(self) -> None:
        _call(driver.cuGraphLaunch, self._executable, self._stream)


def _call(function: Any, *arguments: object) -> list[Any]:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"CUDA failed: {function.__name__} returned {status.name}")
    return results
