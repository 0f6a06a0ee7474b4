import json
import shutil

import msgspec
import numpy as np
import pytest

from simref import Inspector
from simref.calibration.data.layer_statistics import measure_layer
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.fitting.noise_response import fit_noise_compensation
from simref.recipe.noise_compensation import NoiseCompensation
from simref.simulator.sem import Simulator

SIMULATOR = Simulator("lines", 0)


def generate_frames(indices, noise_ratio=1.0, defective=False):
    noise_std = SIMULATOR.process.noise_std * (noise_ratio**2 - 1) ** 0.5
    frames = np.stack([SIMULATOR.generate_frame(index, (256, 256), defective=defective).pixels for index in indices])
    return list(
        (frames + np.random.default_rng(0).normal(0, noise_std, frames.shape)).round().clip(0, 255).astype("u1")
    )


def fit_on_frames(inspector, frames):
    images = [frame[..., None] / np.float32(255) for frame in frames]
    samples = [CalibrationSample(str(index), image) for index, image in enumerate(images)]
    limits = inspector.recipe.manifest.imaging
    return fit_noise_compensation(inspector.backend, samples, measure_layer(images), limits, np.random.default_rng(0))


def open_with_compensation(recipe_path, directory, compensation):
    manifest_path = shutil.copytree(recipe_path, directory) / "recipe.json"
    fields = json.loads(manifest_path.read_text()) | {"noise_compensation": msgspec.to_builtins(compensation)}
    manifest_path.write_text(json.dumps(fields))
    return Inspector(directory)


def get_scores(inspector, frames):
    return np.array([result.score for result in inspector.inspect_batch(frames)])


@pytest.mark.parametrize(("noise", "expected"), [(0, 1), (0.02, 1), (0.025, 1.1), (0.03, 1.2), (0.5, 1.2)])
def test_compute_factor_ramps_between_its_noise_levels(noise, expected):
    assert NoiseCompensation(0.02, 0.03, 1.2).compute_factor(noise) == pytest.approx(expected)


def test_compensation_keeps_the_scores_of_noisy_clean_frames_at_their_calibrated_level(recipe_path, tmp_path):
    uncompensated = open_with_compensation(recipe_path, tmp_path / "uncompensated", None)
    compensation = fit_on_frames(uncompensated, generate_frames(range(100, 124)))
    compensated = open_with_compensation(recipe_path, tmp_path / "compensated", compensation)
    frames, noisy_frames = generate_frames(range(24)), generate_frames(range(24), 1.5)

    scores = get_scores(uncompensated, frames)
    assert get_scores(compensated, frames) == pytest.approx(scores, rel=0.02)
    assert get_scores(uncompensated, noisy_frames).mean() > 1.08 * scores.mean()
    assert get_scores(compensated, noisy_frames).mean() == pytest.approx(scores.mean(), rel=0.08)
    results = compensated.inspect_batch(generate_frames(range(24), 1.5, defective=True))
    assert sum(result.verdict == "defective" for result in results) >= 18
    assert all((result.verdict == "defective") == (result.score > 1) for result in results)


def test_fit_gives_no_compensation_if_the_calibration_frames_already_vary_in_noise(recipe_path):
    frames = generate_frames(range(10)) + generate_frames(range(10, 12), 2.0)
    assert fit_on_frames(Inspector(recipe_path), frames) is None
