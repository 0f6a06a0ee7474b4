"""A simulated GPU host: strict fakes of pycuda's driver and of TensorRT.

They run the ONNX graphs on the CPU, and raise `ApiMisuseError` where the real libraries would crash or return wrong
values.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import torch

from simref.backends import device, selection, stream_capture
from simref.trt_builders.library import Gpu

from . import driver, graph_api, runtime

GPU = Gpu("Fake GPU", (8, 9))


def install_fake_gpu(monkeypatch, cache_directory):
    """Install a new fake GPU, pycuda and TensorRT until `monkeypatch` is undone. Return the GPU's state."""
    monkeypatch.setattr(driver, "state", driver.DeviceState())
    monkeypatch.setattr(torch.version, "cuda", None)  # a CUDA build of torch would load the real driver
    monkeypatch.setattr(stream_capture, "driver", graph_api)
    monkeypatch.setenv("SIMREF_CACHE", str(cache_directory))
    modules = {"pycuda": module_from_spec(ModuleSpec("pycuda", None)), "pycuda.driver": driver, "tensorrt": runtime}
    # The back end's module binds the driver at import, so it is re-imported here and unloaded afterwards.
    for name, module in {**modules, "simref.backends.tensorrt": None}.items():
        monkeypatch.setitem(sys.modules, name, module)
    del sys.modules["simref.backends.tensorrt"]
    for module in (selection, device):
        monkeypatch.setattr(module, "find_gpu", lambda: GPU)
    return driver.state
