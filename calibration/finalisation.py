"""The stages that calibration and update share: train until gross defects are detected, then export and report."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from simref.backends.base import Backend
from simref.backends.openvino import OpenVinoBackend
from simref.calibration.augmentation.examples import CropSampler
from simref.calibration.data.dataset import CalibrationDataset
from simref.calibration.data.layer_statistics import LayerStatistics
from simref.calibration.data.stored_frames import save_frames
from simref.calibration.export.onnx_graphs import export_float
from simref.calibration.export.quantisation import round_weights
from simref.calibration.export.recipe_files import write_manifest, write_model_files
from simref.calibration.fitting.evidence import bypass_fusion
from simref.calibration.fitting.gross_defects import MIN_GROSS_CAPTURE_RATE, measure_gross_capture
from simref.calibration.fitting.noise_response import fit_noise_compensation
from simref.calibration.fitting.readiness import MIN_PRODUCTION_GROSS_CAPTURE_RATE, assess_readiness
from simref.calibration.fitting.sensitivity import (
    MIN_CAPTURE_RATE,
    SensitivityResult,
    compute_defect_evidence,
    convert_to_sample,
    measure_sensitivity,
    sample_test_defects,
)
from simref.calibration.fitting.thresholds import ThresholdFit, fit_thresholds
from simref.calibration.report import find_suspects, write_report
from simref.calibration.training.devices import train_on_device
from simref.calibration.training.memory_bank import fit_memory_bank
from simref.core.errors import SimrefError
from simref.networks.fusion import Fusion
from simref.networks.graphs import Networks
from simref.recipe.manifest import TailModels

log = logging.getLogger(__name__)

LARGE_RANGE_SAMPLE_COUNT = 8
EXTRA_STEPS = 500  # of further training, if gross defects are missed


@dataclass(frozen=True, slots=True, eq=False)
class _FittedModel:
    """The thresholds of trained networks, and what the networks detect with them."""

    backend: Backend  # runs the final FP32 graphs
    threshold_fit: ThresholdFit
    threshold: float  # of the fused map, for the typical frame
    sensitivity: SensitivityResult
    gross_capture_rates: dict[str, float]

    @property
    def worst_gross_result(self) -> tuple[str, float]:
        return min(self.gross_capture_rates.items(), key=lambda item: item[1])


@dataclass(frozen=True, slots=True, eq=False)
class RecipeBuilder:
    """Turns `networks`, which it modifies, into a recipe in `directory`."""

    directory: Path
    recipe_name: str
    networks: Networks
    dataset: CalibrationDataset
    layer: LayerStatistics
    settings: dict[str, Any]  # the manifest fields that do not depend on the networks
    rng: np.random.Generator
    progress: bool
    device: str = "cpu"  # only for training

    def build(self, steps: int, earlier_steps: int, provenance: dict[str, Any]) -> None:
        """Train for `steps`, and write the recipe. Raises SimrefError if it would pass obvious defects as clean.

        `earlier_steps` is how long the networks have already been trained on this layer. `provenance` is stored in the
        manifest's `calibration` field.
        """
        model, total_steps = self._train_and_fit(steps), earlier_steps + steps
        kind, capture_rate = model.worst_gross_result
        if capture_rate < MIN_PRODUCTION_GROSS_CAPTURE_RATE:
            log.info("%s capture rate is %.2f; training for %d more steps", kind, capture_rate, EXTRA_STEPS)
            model, total_steps = self._train_and_fit(EXTRA_STEPS), total_steps + EXTRA_STEPS
        _check_capture_rates(model)
        self._write_recipe(model, provenance, total_steps)

    def _train_and_fit(self, steps: int) -> _FittedModel:
        networks, dataset, layer, rng = self.networks, self.dataset, self.layer, self.rng
        sampler = CropSampler(dataset.train, layer)
        train_on_device(networks, sampler, steps, rng, self.device, self.progress)
        for trunk in (networks.generator, networks.segmenter, networks.patchcore.backbone):
            round_weights(trunk)
        log.info("building the memory bank")
        fit_memory_bank(networks, sampler, rng, batch_count=min(max(steps // 6, 12), 80))

        log.info("fitting the thresholds")
        evidence_backend = OpenVinoBackend(export_float(bypass_fusion(networks), self.directory))
        defects = sample_test_defects(CropSampler(dataset.held_out, layer), rng)
        defect_evidence = compute_defect_evidence(evidence_backend, defects)
        networks.fusion = fusion = Fusion(networks.spec.window_sizes)
        threshold_fit = fit_thresholds(fusion, evidence_backend, dataset, layer, defect_evidence, rng)
        fused_tail = threshold_fit.fits[-1].tail
        threshold = fused_tail.compute_threshold(dataset.frame_area_px, self.settings["false_alarm_rate"])
        backend = OpenVinoBackend(export_float(networks, self.directory))
        sensitivity = measure_sensitivity(fusion, defects, defect_evidence, threshold)
        # All samples, because the held-out strips of a few frames can be too narrow for a gross defect.
        gross_capture_rates = measure_gross_capture(backend, dataset.samples, layer, threshold, rng)
        return _FittedModel(backend, threshold_fit, threshold, sensitivity, gross_capture_rates)

    def _write_recipe(self, model: _FittedModel, provenance: dict[str, Any], total_steps: int) -> None:
        log.info("exporting the graphs")
        directory, dataset, sensitivity = self.directory, self.dataset, model.sensitivity
        # Large, drifted crops extend the INT8 ranges to the activations in a frame's interior.
        sampler = CropSampler(dataset.samples, self.layer)
        large_examples = sampler.sample_examples(sampler.large_shape, LARGE_RANGE_SAMPLE_COUNT, self.rng)
        range_samples = [*map(convert_to_sample, large_examples), *sensitivity.samples]
        int8_graphs = write_model_files(
            directory, self.networks, model.backend, sensitivity.select_probe_frames(), range_samples
        )
        save_frames(directory, dataset)
        fused_fit, false_alarm_rate = model.threshold_fit.fits[-1], self.settings["false_alarm_rate"]
        min_rate, max_rate = fused_fit.compute_rate_range(dataset.frame_area_px, false_alarm_rate)
        suspects = find_suspects(model.threshold_fit.fused_cells, model.threshold)
        readiness = assess_readiness(
            fused_fit, dataset.frame_area_px, false_alarm_rate, model.gross_capture_rates, total_steps
        )
        metrics = {
            "total_steps": total_steps,
            "readiness": msgspec.to_builtins(readiness),
            "threshold_px": fused_fit.area_px,
            "false_alarm_range": [min_rate, max_rate],
            "int8_graphs": int8_graphs,
            "gross_capture_rates": model.gross_capture_rates,
            "implants": sensitivity.count_by_size(),  # the stored key for synthetic defects
            "smallest_defect_px": sensitivity.find_min_detected_size(),
            "suspects": [
                {"frame": suspect.sample.name, "x": suspect.x, "y": suspect.y, "score": round(suspect.score, 3)}
                for suspect in suspects
            ],
        }
        tails = TailModels(*(fit.tail for fit in model.threshold_fit.fits))
        compensation = fit_noise_compensation(
            model.backend, dataset.samples, self.layer, self.settings["imaging"], self.rng
        )
        settings = self.settings | {"noise_compensation": compensation}
        manifest = write_manifest(directory, self.networks, dataset, tails, settings, provenance, metrics)
        write_report(
            directory / "report.html", self.recipe_name, manifest, model.backend, dataset, sensitivity, suspects
        )

        log.info(
            "capture rate on held-out synthetic defects, faint ones included: %.0f%%", 100 * sensitivity.capture_rate
        )
        log.info("estimated false-alarm rate: %.2g%% to %.3g%%", 100 * min_rate, 100 * max_rate)
        if suspects:
            frame_name = suspects[0].sample.name
            log.warning(
                "%d calibration frames exceed the threshold, such as %s: see the report", len(suspects), frame_name
            )
        if not readiness.fit_for_production:
            log.warning("the recipe is unfit for production: %s", "; ".join(readiness.problems))


def _check_capture_rates(model: _FittedModel) -> None:
    remedy = (
        "check that the frames are clean and of one layer, then add frames, or increase --steps or --false-alarm-rate"
    )
    if model.sensitivity.is_below_minimum:
        raise SimrefError(
            f"synthetic-defect capture rate {model.sensitivity.capture_rate:.3g} is below the minimum of "
            f"{MIN_CAPTURE_RATE}; {remedy}"
        )
    kind, capture_rate = model.worst_gross_result
    if capture_rate < MIN_GROSS_CAPTURE_RATE:
        raise SimrefError(
            f"capture rate {capture_rate:.3g} on gross defects of kind '{kind}' is below the minimum of "
            f"{MIN_GROSS_CAPTURE_RATE}; {remedy}"
        )
