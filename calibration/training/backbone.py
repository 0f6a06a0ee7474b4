"""Loads pretrained ResNet-18 weights into PatchCore's backbone."""

from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from simref.core.errors import SimrefError
from simref.networks.patchcore import Backbone

HUB_MODEL = "timm/resnet18.tv_in1k"
HUB_REVISION = "bbd144b3e5565108aad885f145491d11bc6ce807"
HUB_FILE = "model.safetensors"
_REMEDY = f"pass a copy of {HUB_MODEL}'s model.safetensors with --backbone"


def find_weights(path: Path | None = None) -> Path:
    """Return `path` if it is given, or else the Hugging Face Hub's file. No request is made once that is cached."""
    if path is not None:
        return path
    if isinstance(cached_path := try_to_load_from_cache(HUB_MODEL, HUB_FILE, revision=HUB_REVISION), str):
        return Path(cached_path)
    try:
        return Path(hf_hub_download(HUB_MODEL, HUB_FILE, revision=HUB_REVISION))
    except Exception as error:  # huggingface_hub also propagates its HTTP library's exceptions
        raise SimrefError(f"cannot download {HUB_MODEL} ({error}); {_REMEDY}") from error


@torch.no_grad()
def load_backbone(backbone: Backbone, path: Path) -> None:
    try:
        weights = load_file(path)
        for name, layer in backbone.named_modules():
            if isinstance(layer, nn.Conv2d):
                kernel, bias = _fold_batch_norm(weights, name)
                if name == "stem" and layer.in_channels != 3:
                    kernel = kernel.sum(1, keepdim=True).expand(-1, layer.in_channels, -1, -1) / layer.in_channels
                layer.load_state_dict({"weight": kernel, "bias": bias})
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise SimrefError(f"{path} does not contain ResNet-18 weights ({error}); {_REMEDY}") from error


def _fold_batch_norm(weights: dict[str, Tensor], name: str) -> tuple[Tensor, Tensor]:
    """Return the kernel and bias of layer `name`, by folding torchvision's batch normalisation into its convolution."""
    conv_name = name.replace("stem", "conv1").replace("shortcut", "downsample.0")
    norm_name = conv_name.replace("conv", "bn").replace("downsample.0", "downsample.1")
    gain = weights[f"{norm_name}.weight"] / (weights[f"{norm_name}.running_var"] + 1e-5).sqrt()
    bias = weights[f"{norm_name}.bias"] - weights[f"{norm_name}.running_mean"] * gain
    return weights[f"{conv_name}.weight"] * gain[:, None, None, None], bias
