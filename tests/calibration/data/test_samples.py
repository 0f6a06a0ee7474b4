"""A sample's `ignore_mask`, through each stage that would otherwise take its pixels for clean pattern."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from simref import Inspector
from simref.calibration.augmentation.examples import CropSampler, make_example
from simref.calibration.data.layer_statistics import measure_layer
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.data.stored_frames import load_frames, save_frames
from simref.calibration.fitting.evidence import compute_clean_scores
from simref.calibration.training.trainer import collate_examples, compute_generator_loss, compute_segmenter_loss
from simref.recipe.manifest import FRAMES_FILE, MANIFEST_FILE, Recipe, compute_sha256
from simref.simulator.sem import Simulator

IGNORE_MASK = np.zeros((128, 128), bool)
IGNORE_MASK[20:40, 70:100] = True
CLEAN_PIXELS = Simulator("lines", 0).generate_frame(0, (128, 128)).pixels[..., None] / np.float32(255)
SAMPLE = CalibrationSample("a", np.maximum(CLEAN_PIXELS, IGNORE_MASK[..., None]), ignore_mask=IGNORE_MASK)


@pytest.mark.parametrize("seed", range(4))
def test_ignored_pixels_give_neither_network_a_gradient(seed):
    layer, rng = measure_layer([CLEAN_PIXELS]), np.random.default_rng(seed)
    crops = [CropSampler([SAMPLE], layer).sample_crop((128, 128), rng), replace(SAMPLE, ignore_mask=None)]
    batch = collate_examples([make_example(crop, layer, rng, 0) for crop in crops], lambda images: images)
    logit, reference = (torch.full((2, 1, side, side), 2.0, requires_grad=True) for side in (64, 128))

    (compute_segmenter_loss(logit, batch) + compute_generator_loss(reference, torch.zeros(()), batch)).backward()

    is_ignored = crops[0].ignore_mask
    assert (crops[0].pixels[is_ignored] == 1).all()
    assert np.array_equal(logit.grad[0, 0] == 0, is_ignored[::2, ::2]) and not reference.grad[0, 0, is_ignored].any()
    assert logit.grad[1].all() and reference.grad[1].all()


def test_ignored_pixels_do_not_count_as_clean_scores(recipe_path):
    backend = Inspector(recipe_path, "openvino").backend
    with_mask, without_mask = (
        compute_clean_scores(backend, sample).max() for sample in (SAMPLE, replace(SAMPLE, ignore_mask=None))
    )
    assert with_mask < 0.7 * without_mask


def test_ignore_mask_is_stored_for_later_updates(recipe_path, tmp_path):
    directory = shutil.copytree(recipe_path, tmp_path / "recipe")
    save_frames(directory, replace(load_frames(Recipe.load(directory)), train=[SAMPLE]))
    manifest = json.loads((directory / MANIFEST_FILE).read_bytes())
    manifest["files"][FRAMES_FILE] = compute_sha256(directory / FRAMES_FILE)
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest))

    dataset = load_frames(Recipe.load(directory))

    assert np.array_equal(dataset.train[0].ignore_mask, IGNORE_MASK) and dataset.held_out[0].ignore_mask is None
