"""The calibration pipeline, which builds a recipe from clean frames."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import torch

from simref.backends.openvino import OpenVinoBackend
from simref.calibration.augmentation.examples import CropSampler
from simref.calibration.data.dataset import CalibrationDataset, load_dataset
from simref.calibration.data.layer_statistics import LayerStatistics, measure_layer
from simref.calibration.data.sources import Source, list_entries
from simref.calibration.export.onnx_graphs import export_float
from simref.calibration.finalisation import RecipeBuilder
from simref.calibration.fitting.evidence import bypass_fusion, compute_clean_evidence
from simref.calibration.fitting.quality_limits import fit_quality_limits
from simref.calibration.fitting.thresholds import find_defective_samples
from simref.calibration.training.backbone import find_weights, load_backbone
from simref.calibration.training.base_model import load_base
from simref.calibration.training.devices import DeviceName, select_device, train_on_device
from simref.core.atomic_directory import create_atomic_directory
from simref.core.errors import SimrefError
from simref.core.frame import WHOLE_FRAME, Box, CareAreas
from simref.networks.graphs import Networks
from simref.recipe.manifest import GeneratorKind, IntensityLevels, Recipe

log = logging.getLogger(__name__)

DEFAULT_STEPS = 1500
LABELLED_STEPS = 4500  # real defects vary more than synthetic ones, and have not converged after `DEFAULT_STEPS`


def calibrate(
    clean: Sequence[Source],
    output: str | os.PathLike[str],
    *,
    generator: GeneratorKind = "inpaint",
    labels: str | os.PathLike[str] | None = None,
    references: str | os.PathLike[str] | None = None,
    false_alarm_rate: float = 0.01,
    steps: int | None = None,
    seed: int = 0,
    bits: int | None = None,
    pixel_size_nm: float | None = None,
    image_area: Box | None = None,
    care: CareAreas = WHOLE_FRAME,
    min_defect_px: int = 0,
    backbone: Path | None = None,
    device: DeviceName = "auto",
    progress: bool = False,
) -> Recipe:
    """Build a recipe from `clean`: arrays, files or directories. The directory `output` must be new or empty."""
    if not 0 < false_alarm_rate < 1:
        raise SimrefError(f"false_alarm_rate is {false_alarm_rate}, but it must be greater than 0 and less than 1")
    if generator not in get_args(GeneratorKind):
        raise SimrefError(f'unknown generator "{generator}": choose from {", ".join(get_args(GeneratorKind))}')
    if steps is None:
        steps = DEFAULT_STEPS if labels is None else LABELLED_STEPS
    rng, training_device = np.random.default_rng(seed), select_device(device)
    gpu_indices = [torch.cuda.current_device()] if training_device == "cuda" else []
    with create_atomic_directory(Path(output)) as directory, torch.random.fork_rng(devices=gpu_indices):
        torch.manual_seed(seed)
        dataset = load_dataset(
            list_entries(clean, labels, references), rng, bits, progress, image_area=image_area
        ).split()
        if dataset.overlapping_count:
            log.warning(
                "%d frames overlap other frames and add little information; use frames of other sites",
                dataset.overlapping_count,
            )
        layer = measure_layer(dataset.get_unlabelled_pixels())
        if layer.contrast == 0 and layer.noise_std == 0:
            raise SimrefError(
                f"the frames are blank, such as {dataset.samples[0].name}: calibrate on frames of the layer"
            )

        networks = Networks(dataset.channels, generator=generator)
        load_base(networks)
        load_backbone(networks.patchcore.backbone, find_weights(backbone))
        networks.normaliser.fit(layer.mean, layer.std)
        screening_steps = steps // 10
        dataset = (
            _hold_out_defective_samples(networks, dataset, layer, screening_steps, directory, rng, training_device)
            if screening_steps
            else dataset
        )
        settings = {
            "false_alarm_rate": false_alarm_rate,
            "pixel_size_nm": pixel_size_nm or dataset.pixel_size_nm,
            "pixel_aspect_ratio": dataset.pixel_aspect_ratio,
            "image_area": dataset.image_area,
            "care": care,
            "min_defect_px": min_defect_px,
            "generator": generator,
            "levels": IntensityLevels(float(layer.mean.mean()), layer.std, dataset.bits),
            "imaging": fit_quality_limits(dataset.get_unlabelled_pixels()),
        }
        builder = RecipeBuilder(
            directory, Path(output).resolve().name, networks, dataset, layer, settings, rng, progress, training_device
        )
        builder.build(
            steps - screening_steps, screening_steps, {"steps": steps, "seed": seed, "device": training_device}
        )
    return Recipe.load(output)


def _hold_out_defective_samples(
    networks: Networks,
    dataset: CalibrationDataset,
    layer: LayerStatistics,
    steps: int,
    directory: Path,
    rng: np.random.Generator,
    device: str,
) -> CalibrationDataset:
    """Train for `steps` to detect defects in the clean frames, and hold out those samples to avoid overfitting."""
    log.info("screening the clean frames for defects")
    train_on_device(networks, CropSampler(dataset.train, layer), steps, rng, device)
    samples = [sample for sample in dataset.samples if sample.mask is None]
    evidence = compute_clean_evidence(OpenVinoBackend(export_float(bypass_fusion(networks), directory)), samples)
    defective_samples = find_defective_samples(dict(zip(samples, evidence, strict=True))) if samples else set()
    defective_train, clean_train = (
        [sample for sample in dataset.train if (sample in defective_samples) == is_defective]
        for is_defective in (True, False)
    )
    return replace(dataset, train=clean_train, held_out=dataset.held_out + defective_train)
