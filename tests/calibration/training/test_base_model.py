import pytest
import torch
from safetensors.torch import load_file, save_file

from simref import SimrefError
from simref.calibration.training.base_model import BASE_WEIGHTS, load_base, save_base
from simref.networks.graphs import Networks

GENERATORS = ["inpaint", "vae"]


@pytest.mark.parametrize("generator", GENERATORS)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_load_base_sets_every_generator_and_segmenter_weight_except_the_vae_latents(generator, channel_count):
    networks = Networks(channel_count, generator=generator)
    state = networks.state_dict()
    for value in state.values():
        value.fill_(torch.nan)

    load_base(networks)

    loaded_keys = {key for key, value in state.items() if value.isfinite().all()}
    assert loaded_keys == {
        key for key in state if key.startswith(("generator.", "segmenter.")) and "latents" not in key
    }


@pytest.mark.parametrize("generator", GENERATORS)
def test_load_base_rejects_a_weight_that_matches_no_layer(generator, tmp_path):
    path = tmp_path / "base.safetensors"
    save_file(load_file(BASE_WEIGHTS) | {"segmenter.unet.extra.bias": torch.zeros(4)}, path)

    with pytest.raises(SimrefError, match=r"\(weights with no layer: segmenter\.unet\.extra\.bias\)"):
        load_base(Networks(1, generator=generator), path)


@pytest.mark.parametrize("generator", GENERATORS)
@pytest.mark.parametrize("key", ["generator.unet.decoder.merge.0.weight", "segmenter.unet.encoder.stem.bias"])
def test_load_base_rejects_a_layer_without_weights(generator, key, tmp_path):
    path, weights = tmp_path / "base.safetensors", load_file(BASE_WEIGHTS)
    del weights[key]
    save_file(weights, path)

    with pytest.raises(SimrefError, match=rf"\(layers with no weights: {key}\)"):
        load_base(Networks(1, generator=generator), path)


def test_load_base_reports_both_names_of_a_renamed_layer():
    networks = Networks(1)
    decoder = networks.segmenter.unet.decoder
    decoder.output = decoder.head
    del decoder.head

    with pytest.raises(SimrefError, match=r"no layer: .*decoder\.head\.weight.*no weights: .*decoder\.output\.weight"):
        load_base(networks)


def test_save_base_reproduces_the_weights_that_load_base_read(tmp_path):
    networks, path = Networks(1), tmp_path / "base.safetensors"
    load_base(networks)
    save_base(networks, path)

    torch.testing.assert_close(load_file(path), load_file(BASE_WEIGHTS), rtol=0, atol=0)
