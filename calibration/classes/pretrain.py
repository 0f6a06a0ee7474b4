"""Pretrains the embedding network of classification, on synthetic defects only.

python -m simref.calibration.classes.pretrain simref/classification/embedding.onnx
"""

import math
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

from simref.calibration.classes.synthetic_defects import MORPHOLOGIES, PATTERN_MORPHOLOGIES, draw_defect
from simref.calibration.export.tracing import bind_weights, trace_module
from simref.calibration.training.muon import Muon
from simref.classification.patches import PATCH_SIDE_PX, extract_patches, normalise_planes

BATCH_SIZE = 128
CHUNK_SIZE = 500  # the examples that one task draws, from one seed
HIDDEN_SIZE = 64
LAYERS = ((16, 2), (32, 1), (48, 2), (48, 1), (64, 2), (64, 1))  # each convolution's channel count and stride


class EmbeddingNetwork(nn.Module):
    """(n, 3, PATCH_SIDE_PX, PATCH_SIDE_PX) -> the hidden layer, and the logits of MORPHOLOGIES and of `is_brighter`."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        input_count, side = 3, PATCH_SIDE_PX
        for output_count, stride in LAYERS:
            convolution = nn.Conv2d(input_count, output_count, 4 if input_count == 3 else 3, stride, 1, bias=False)
            layers += [convolution, nn.BatchNorm2d(output_count), nn.ReLU()]
            input_count, side = output_count, side // stride
        self.body = nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(input_count * side**2, HIDDEN_SIZE), nn.BatchNorm1d(HIDDEN_SIZE)
        )
        self.head = nn.Linear(HIDDEN_SIZE, len(MORPHOLOGIES) + 1)

    def forward(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.body(patches)
        return hidden, self.head(hidden.relu())


def draw_examples(example_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the network's inputs in float16, the morphology indices, and `is_brighter`."""
    with ProcessPoolExecutor() as pool:
        chunks = list(pool.map(_draw_chunk, range(math.ceil(example_count / CHUNK_SIZE))))
    inputs, morphologies, is_brighter = (
        torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*chunks, strict=True)
    )
    return inputs, morphologies, is_brighter


def _draw_chunk(seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    views, morphologies, is_brighter = zip(*(draw_defect(rng) for _ in range(CHUNK_SIZE)), strict=True)
    inputs = normalise_planes(extract_patches(views).planes)
    return inputs.astype(np.float16), np.array(morphologies), np.array(is_brighter)


def train_network(inputs: Tensor, morphologies: Tensor, is_brighter: Tensor, step_count: int) -> EmbeddingNetwork:
    network = EmbeddingNetwork().to(memory_format=torch.channels_last)
    kernels = [parameter for parameter in network.body.parameters() if parameter.ndim > 1]
    other_parameters = [parameter for parameter in network.body.parameters() if parameter.ndim == 1]
    muon = Muon(kernels, weight_decay=0.05)
    adam = torch.optim.AdamW([*other_parameters, *network.head.parameters()], fused=True)
    for step in trange(step_count, desc="training", disable=None):
        indices = torch.randint(len(inputs), (BATCH_SIZE,))
        batch = inputs[indices].float().flip([[], [2], [3], [2, 3]][step % 4])
        # Inversion would turn a shadow into a highlight, so only pattern defects are inverted.
        is_inverted = (torch.rand(BATCH_SIZE) < 0.3) & (morphologies[indices] < len(PATTERN_MORPHOLOGIES))
        batch[is_inverted, :2] *= -1
        with torch.autocast("cpu", torch.bfloat16):
            logits = network(batch.contiguous(memory_format=torch.channels_last))[1].float()
        loss = functional.cross_entropy(logits[:, :-1], morphologies[indices], label_smoothing=0.03)
        polarities = (is_brighter[indices] ^ is_inverted).float()
        loss += 0.3 * functional.binary_cross_entropy_with_logits(logits[:, -1], polarities)
        network.zero_grad()
        loss.backward()
        rate_factor = min((step + 1) / 50, 1 - step / step_count)
        adam.param_groups[0]["lr"] = 5e-3 * rate_factor
        adam.step()
        muon.step(0.03 * rate_factor)
    return network.eval()


def export_network(network: EmbeddingNetwork, path: Path) -> None:
    inputs = {"patches": torch.zeros(2, 3, PATCH_SIDE_PX, PATCH_SIDE_PX)}
    onnx.save(bind_weights(trace_module(network, inputs, ["hidden", "logits"], dynamic_axes=[0]), network), path)


@click.command(help=__doc__)
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--examples", "example_count", default=60_000, show_default=True, help="Synthetic defects to draw.")
@click.option("--steps", "step_count", default=3_600, show_default=True, help="Training steps.")
def pretrain(output: Path, example_count: int, step_count: int) -> None:
    torch.manual_seed(0)
    export_network(train_network(*draw_examples(example_count), step_count), output)


if __name__ == "__main__":
    pretrain()
