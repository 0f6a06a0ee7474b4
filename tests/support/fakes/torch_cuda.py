"""A fake `torch.cuda` on the CPU. A fake CUDA graph replays its operators on the tensors that it captured."""

from contextlib import contextmanager, nullcontext
from itertools import count
from types import SimpleNamespace
from weakref import WeakValueDictionary

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .driver import ApiMisuseError


class _ForceCpuMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = {key: value for key, value in (kwargs or {}).items() if key not in ("device", "pin_memory")}
        if func is torch.Tensor.to:
            args = [torch.device("cpu") if isinstance(arg, torch.device) else arg for arg in args]
        return func(*args, **kwargs)


class FakeCudaGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.replay_count = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags:
            raise ApiMisuseError(f"{func} synchronises with the device, which is illegal in a CUDA graph")
        result = func(*args, **(kwargs or {}))
        self.operations.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replay_count += 1
        for func, args, kwargs, result in self.operations:
            for captured, recomputed in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if captured.data_ptr() != recomputed.data_ptr():
                    captured.copy_(recomputed)


@contextmanager
def install_fake_cuda(monkeypatch):
    """Install the fake for the calling thread only. Yields the list of captured CUDA graphs."""
    cuda_graphs, stream_counter = [], count()

    def create_stream(priority=0):
        return SimpleNamespace(synchronize=lambda: None, cuda_stream=(max(priority, -3), next(stream_counter) % 32))

    def capture_graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        cuda_graphs.append(cuda_graph)
        return cuda_graph

    replacements = {
        "Stream": create_stream,
        "stream": nullcontext,
        "synchronize": lambda: None,
        "memory_reserved": lambda: 0,
        "graph_pool_handle": tuple,
        "CUDAGraph": FakeCudaGraph,
        "graph": capture_graph,
    }
    monkeypatch.setattr("simref.backends.torch_cuda._stream_owners", WeakValueDictionary())
    monkeypatch.setattr("simref.backends.torch_cuda.FUSION_SIDE_PX", 48)
    monkeypatch.setattr(torch, "compile", lambda function, fullgraph: function)  # compiling takes minutes
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    with _ForceCpuMode():
        yield cuda_graphs
