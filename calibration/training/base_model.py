"""The base model: a generator and a segmenter pretrained on the simulator, from which every recipe starts."""

from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor

from simref.core.errors import SimrefError
from simref.networks.graphs import Networks

BASE_WEIGHTS = Path(__file__).with_name("base.safetensors")
BASE_KEY_PREFIXES = ("generator.", "segmenter.")
VAE_LATENT_KEY_PREFIX = "generator.unet.decoder.latents."


def save_base(networks: Networks, path: Path) -> None:
    state = networks.state_dict()
    path.write_bytes(save({key: value.half() for key, value in state.items() if key.startswith(BASE_KEY_PREFIXES)}))


def load_base(networks: Networks, path: Path = BASE_WEIGHTS) -> None:
    """Load the base weights into the generator and the segmenter of `networks`.

    The base model has one channel. With more, the stems start with the mean of the channels, and the generator's head
    with the same output for each. A VAE loads the layers that it shares with the inpainter.

    Raises SimrefError if a weight matches no layer, or if a generator or segmenter layer other than the VAE's latent
    layers has no weights.
    """
    weights: dict[str, Tensor] = {key: value.float() for key, value in load_file(path).items()}
    channel_count = networks.channels
    for key in weights:
        if key.endswith("stem.weight"):
            weights[key] = weights[key].repeat_interleave(channel_count, 1) / channel_count
        elif key.startswith("generator.") and ".head." in key:
            weights[key] = weights[key].repeat(channel_count, *[1] * (weights[key].ndim - 1))
    # The base model covers only part of `networks`, so strict=True cannot be used and the keys are checked here.
    missing_keys, unexpected_keys = networks.load_state_dict(weights, strict=False)
    missing_keys = [
        key for key in missing_keys if key.startswith(BASE_KEY_PREFIXES) and not key.startswith(VAE_LATENT_KEY_PREFIX)
    ]
    mismatches = [
        f"{description}: {', '.join(sorted(keys))}"
        for description, keys in (("weights with no layer", unexpected_keys), ("layers with no weights", missing_keys))
        if keys
    ]
    if mismatches:
        raise SimrefError(
            f"base model {path} does not match the networks ({'; '.join(mismatches)}); "
            "reinstall simref or, if the networks were changed, run `python -m simref.calibration.pretrain`"
        )
