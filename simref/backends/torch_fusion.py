"""Fuses the torch graphs' kernels with `torch.compile`, once, before any frame is inspected."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch._dynamo
from torch import Tensor, nn

from simref.backends import validation
from simref.backends.torch import Graph, run_graphs
from simref.core.errors import BackendError

DYNAMIC_AXES = (0, 2, 3)


@torch.no_grad()
def fuse_graphs(modules: Mapping[str, nn.Module], frames: Tensor, tolerance: float) -> dict[str, Graph]:
    """Compile `modules` on (B, C, H, W) `frames`. Raises BackendError unless they agree with the originals on those.

    The returned functions never compile again, so no unchecked kernel can be swapped in. A shape that the compiled
    code does not cover runs unfused.
    """
    compiling_graphs: dict[str, Graph] = {
        name: partial(_call_with_dynamic_shapes, torch.compile(module.forward, fullgraph=True))
        for name, module in modules.items()
    }
    for batch in (frames, frames[:1]):  # a batch size of 1 is compiled separately
        expected = run_graphs(modules, {"frame": batch.clone()})
        try:
            actual = run_graphs(compiling_graphs, {"frame": batch.clone()})
        except Exception as error:  # the compiler has many failure types, such as that of a missing C compiler
            raise BackendError(f"torch.compile failed: {error}") from error
        for name in ("cells", "detail", "reference"):
            maps = (tensors[name].flatten(0, 1).float().cpu().numpy() for tensors in (actual, expected))
            if not (map_error := validation.compute_map_error(*maps)) <= tolerance:
                raise BackendError(f"fused kernels change {name} by {map_error:.3g} (tolerance {tolerance:.3g})")
    return {name: torch._dynamo.run(module.forward) for name, module in modules.items()}


def _call_with_dynamic_shapes(function: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> tuple[Tensor, ...]:
    for tensor in inputs:
        for axis in DYNAMIC_AXES:
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
    return function(*inputs)
