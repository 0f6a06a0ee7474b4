import cv2
import numpy as np
import pytest
import torch

from simref.calibration.augmentation.examples import CropSampler, make_example
from simref.calibration.augmentation.synthetic_defects import FAMILIES, DefectRegion
from simref.calibration.data.layer_statistics import apply_gaussian_blur, denoise_image, measure_layer
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.export.quantisation import round_weights
from simref.calibration.training.base_model import load_base
from simref.calibration.training.batch_norm import insert_batch_norm
from simref.calibration.training.muon import orthogonalise
from simref.networks.generator import Inpainter
from simref.networks.graphs import Networks
from simref.networks.patchcore import compute_nearest_distance
from simref.networks.vae import Vae
from simref.simulator.sem import LAYERS, Simulator

PIXELS = Simulator("contacts", 0).generate_frame(0, (128, 128)).pixels[..., None] / np.float32(255)


@torch.no_grad()
def test_insert_batch_norm_preserves_the_output_and_the_state_keys():
    torch.manual_seed(0)
    network, x = Inpainter(1), torch.randn(8, 1, 191, 193)
    expected_residual, state_keys = network(x) - x, network.state_dict().keys()
    with insert_batch_norm(network, lambda: network(x)):
        pass

    assert network.state_dict().keys() == state_keys
    assert (network(x) - x - expected_residual).norm() < 0.02 * expected_residual.norm()


@torch.no_grad()
def test_base_model_has_active_channels_in_every_layer():
    networks, active_channels = Networks(1), {}
    load_base(networks)
    for name, module in networks.named_modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_pre_hook(
                lambda _, x, name=name: active_channels.update({name: x[0].std((0, 2, 3)) > 0})
            )
    frames = np.stack([Simulator(layer, 1).generate_frame(0, (256, 256), True).pixels for layer in LAYERS])
    x = torch.from_numpy((frames - frames.mean()) / frames.std()).float()[:, None]
    networks.segmenter(x, networks.generator(x))

    assert len(active_channels) > 30 and min(channels.float().mean() for channels in active_channels.values()) > 0.05


def test_compute_nearest_distance_matches_cdist():
    torch.manual_seed(0)
    patches, bank = torch.randn(1, 8, 3, 5), torch.randn(500, 8)
    expected = torch.cdist(patches[0].flatten(1).T, bank).amin(1)

    assert torch.allclose(compute_nearest_distance(patches, bank).flatten(), expected, atol=1e-4)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_span_defect_shorts_two_lines_or_opens_one(is_transposed):
    stripes = np.tile(np.arange(200) // 10 % 2, (200, 1)).astype(np.float32)
    pattern = np.ascontiguousarray(stripes.T if is_transposed else stripes)[..., None]
    layer, rng, is_joined = measure_layer([pattern]), np.random.default_rng(0), []
    for _ in range(60):
        frame = pattern.copy()
        defect = FAMILIES["span"][1](pattern, layer, rng)
        frame[defect.window] += defect.difference
        level = (frame - pattern).sum() > 0
        # For either added material, two of its ten stripes now form one connected component.
        is_joined.append(cv2.connectedComponents((np.abs(frame - level) < 0.75).astype(np.uint8))[0] - 1 == 9)

    assert np.mean(is_joined) > 0.8


@pytest.mark.parametrize("is_binary", [False, True])
def test_make_example_labels_the_pixels_that_the_synthetic_defect_changed(is_binary):
    pixels = (PIXELS.mean() < PIXELS).astype(np.float32) if is_binary else PIXELS
    layer, rng = measure_layer([pixels]), np.random.default_rng(0)
    examples = [make_example(CalibrationSample("", pixels), layer, rng, 1, strength=0) for _ in range(100)]

    assert layer.is_binary == is_binary
    assert sum(example.weight.any() for example in examples) > 90
    for example in examples:
        change, defect_mask = np.abs(example.frame - example.clean)[..., 0], example.weight > 0
        assert change[defect_mask].mean() > 3 * change[~defect_mask].mean() if defect_mask.any() else not change.any()


def test_blend_with_noise_matches_the_noise_of_the_surrounding_pixels():
    rng = np.random.default_rng(0)
    frame = 0.5 + 0.05 * rng.standard_normal((200, 200, 1), np.float32)
    layer = measure_layer([frame])
    region = DefectRegion(
        denoise_image(frame, layer.correlated_noise_std), np.s_[:, :], np.ones_like(frame), layer, rng
    )
    covered = frame + region.blend_with_noise(np.float32(0.2), min_opacity=1)

    assert covered.mean() == pytest.approx(0.2, abs=0.005)
    assert apply_gaussian_blur(covered, 1.5).std() == pytest.approx(apply_gaussian_blur(frame, 1.5).std(), rel=0.3)


def test_crop_sampler_oversamples_labels_and_keeps_masks_aligned():
    pixels, mask = np.tile(PIXELS, (8, 8, 1)), np.zeros((1024, 1024), bool)
    mask[900:904, 100:110], pixels[900:904, 100:110] = True, 1
    sampler, rng = (
        CropSampler([CalibrationSample("", pixels, mask=mask)], measure_layer([PIXELS])),
        np.random.default_rng(0),
    )
    labelled_crops = [crop for _ in range(300) if (crop := sampler.sample_crop((100, 90), rng)).mask.any()]

    assert len(labelled_crops) > 20 and all(
        np.array_equal(crop.mask, crop.pixels[..., 0] == 1) for crop in labelled_crops
    )
    example = make_example(labelled_crops[0], sampler.layer, rng, defect_count=0)
    assert (
        np.array_equal(example.weight > 0, labelled_crops[0].mask)
        and not example.valid_mask[labelled_crops[0].mask].any()
    )


@torch.no_grad()
def test_vae_is_stochastic_in_training_and_deterministic_at_inspection():
    torch.manual_seed(0)
    vae, x = Vae(1), torch.randn(2, 1, 67, 45)
    (first, divergence), (second, _) = vae.sample(x), vae.sample(x)

    assert first.shape == x.shape and not torch.equal(first, second) and divergence > 0
    assert torch.equal(vae(x), vae(x))


def test_orthogonalise_gives_singular_values_near_one():
    torch.manual_seed(0)
    singular_values = torch.linalg.svdvals(orthogonalise(torch.randn(48, 432) * torch.logspace(0, -0.7, 48)[:, None]))
    assert 0.6 < singular_values.min() < singular_values.max() < 1.3


def test_orthogonalise_zeroes_rows_whose_products_would_be_subnormal():
    torch.manual_seed(0)
    momentum = torch.randn(16, 144)
    momentum[0] *= 1e-20
    update = orthogonalise(momentum)
    assert not update[0].any() and update[1:].norm(dim=1).min() > 0.6


def test_round_weights_gives_exact_int8_levels():
    network = Inpainter(1)
    round_weights(network)
    kernel = network.unet.decoder.merge[0].weight.detach()
    levels = 63 * kernel / kernel.abs().amax((1, 2, 3), keepdim=True)

    assert torch.allclose(levels, levels.round(), atol=1e-3)
