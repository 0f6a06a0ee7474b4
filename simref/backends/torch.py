"""The reference back end: a recipe's torch modules, in FP32 on the CPU. The others are tested against it."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from simref.backends.base import Tile, TileOutputs
from simref.networks.graphs import load_graphs
from simref.recipe.graph_spec import GRAPHS
from simref.recipe.manifest import Recipe

Graph = Callable[..., tuple[torch.Tensor, ...]]


def run_graphs(modules: Mapping[str, Graph], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return `tensors` plus the outputs of every graph. A graph is skipped if `tensors` already has its outputs."""
    tensors = dict(tensors)
    for graph, (inputs, outputs) in GRAPHS.items():
        if not tensors.keys() >= set(outputs):
            tensors.update(zip(outputs, modules[graph](*(tensors[name] for name in inputs)), strict=True))
    return tensors


class TorchBackend:
    name = "torch"
    precision = "fp32"
    concurrency = 1  # torch parallelises one tile across the cores
    batch_size = 1

    def __init__(self, recipe: Recipe) -> None:
        self._modules = load_graphs(recipe)

    @torch.inference_mode()
    def run(self, tiles: list[Tile]) -> list[TileOutputs]:
        return [self._run_tile(tile) for tile in tiles]

    def _run_tile(self, tile: Tile) -> TileOutputs:
        height, width, channels = tile.pixels.shape
        frame = np.empty((channels, height, width), np.float32)
        tile.write_pixels(frame)
        input_tensors = {"frame": torch.from_numpy(frame)[None]}
        if tile.reference is not None:
            input_tensors["reference"] = torch.tensor(tile.reference)[None]
        arrays = {name: tensor[0].numpy() for name, tensor in run_graphs(self._modules, input_tensors).items()}
        if tile.needs_detail(arrays["cells"]):
            return TileOutputs(arrays["cells"], arrays["detail"], arrays["reference"])
        return TileOutputs(arrays["cells"], None, None)
