"""A fake of the CUDA graph functions in `cuda.bindings.driver`. Its types and enumerations are the real ones."""

from cuda.bindings.driver import CUresult, CUstream, CUstreamCaptureMode

from . import driver

__all__ = ["CUresult", "CUstream", "CUstreamCaptureMode"]


def _get_stream(handle):
    driver.state.require_context()
    return driver.state.streams[int(handle)]


def cuStreamBeginCapture(hStream, mode):
    if mode != CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL:
        raise driver.ApiMisuseError("the capture would make other threads' calls fail")
    _get_stream(hStream).captured_operations = []
    return (CUresult.CUDA_SUCCESS,)


def cuStreamEndCapture(hStream):
    stream = _get_stream(hStream)
    graph, stream.captured_operations = stream.captured_operations, None
    return CUresult.CUDA_SUCCESS, graph


def cuGraphInstantiate(hGraph, flags):
    return CUresult.CUDA_SUCCESS, list(hGraph)


def cuGraphLaunch(hGraphExec, hStream):
    driver.state.counts["replays"] += 1
    _get_stream(hStream).pending_operations.extend(hGraphExec)
    return (CUresult.CUDA_SUCCESS,)


def cuGraphDestroy(hGraph):
    hGraph.clear()
    return (CUresult.CUDA_SUCCESS,)


def cuGraphExecDestroy(hGraphExec):
    return cuGraphDestroy(hGraphExec)
