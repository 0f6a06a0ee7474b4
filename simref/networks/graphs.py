"""A recipe's networks, and their composition into the three graphs that back ends run."""

from copy import deepcopy

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from simref.networks.detectors import Segmenter, compute_difference
from simref.networks.fusion import Fusion
from simref.networks.generator import Inpainter
from simref.networks.normaliser import Normaliser
from simref.networks.patchcore import Backbone, PatchCore
from simref.networks.pixel_fusion import PixelFusion
from simref.networks.unet import UNet
from simref.networks.vae import Vae
from simref.recipe.manifest import WEIGHTS_FILE, GeneratorKind, Recipe
from simref.recipe.network_spec import DEFAULT_NETWORKS, NetworkSpec


class Networks(nn.Module):
    """All the modules whose parameters and buffers calibration fits."""

    def __init__(
        self,
        channels: int,
        bank_size: int = 1,
        generator: GeneratorKind = "inpaint",
        spec: NetworkSpec = DEFAULT_NETWORKS,
    ) -> None:
        super().__init__()
        self.channels, self.spec = channels, spec
        self.normaliser = Normaliser(channels)
        self.generator = Vae(channels, spec.generator) if generator == "vae" else Inpainter(channels, spec.generator)
        self.segmenter = Segmenter(channels, spec.segmenter)
        self.patchcore = PatchCore(channels, bank_size, spec.embedding_dimensions)
        self.fusion = PixelFusion() if spec.fusion == "pixel" else Fusion(spec.window_sizes)


class _Graph(nn.Module):
    def __init__(self, networks: Networks) -> None:
        super().__init__()
        self.nets = networks


class _GeneratorGraph(_Graph):
    def forward(self, frame: Tensor) -> tuple[Tensor]:
        return (self.nets.normaliser.denormalise(self.nets.generator(self.nets.normaliser(frame))),)


class _SegmenterGraph(_Graph):
    def forward(self, frame: Tensor, reference: Tensor) -> tuple[Tensor]:
        normalised_pair = self.nets.normaliser(frame), self.nets.normaliser(reference)
        return (torch.cat([compute_difference(*normalised_pair), self.nets.segmenter(*normalised_pair)], 1),)


class _PatchCoreGraph(_Graph):
    def forward(self, frame: Tensor, evidence: Tensor) -> tuple[Tensor, Tensor]:
        return self.nets.fusion(evidence, self.nets.patchcore(self.nets.normaliser(frame)))


def build_graphs(networks: Networks, half: bool = False) -> dict[str, nn.Module]:
    """Build the graphs of `GRAPHS` on a copy of `networks`. With `half`, only the U-Nets and the backbone are FP16."""
    networks = deepcopy(networks).requires_grad_(False)
    for module in networks.modules():
        if half and isinstance(module, UNet | Backbone):
            module.half()
    return {
        "generator": _GeneratorGraph(networks).eval(),
        "segmenter": _SegmenterGraph(networks).eval(),
        "patchcore": _PatchCoreGraph(networks).eval(),
    }


def load_networks(recipe: Recipe) -> Networks:
    manifest = recipe.manifest
    networks = Networks(manifest.channels, manifest.bank_size, manifest.generator, manifest.networks)
    networks.load_state_dict(load_file(recipe.path / WEIGHTS_FILE))
    return networks


def load_graphs(recipe: Recipe, half: bool = False) -> dict[str, nn.Module]:
    return build_graphs(load_networks(recipe), half)
