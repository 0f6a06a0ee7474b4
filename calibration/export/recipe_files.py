"""Writes a recipe's files, and the manifest that holds their hashes."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors.torch import save

from simref.backends import validation
from simref.backends.base import Backend
from simref.calibration.data.dataset import CalibrationDataset
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.export.onnx_graphs import export_float, export_int8, revert_inaccurate_int8_graphs
from simref.networks.graphs import Networks
from simref.recipe.graph_spec import GRAPHS
from simref.recipe.manifest import (
    FRAMES_FILE,
    MANIFEST_FILE,
    REQUIRED_FILES,
    WEIGHTS_FILE,
    RecipeManifest,
    TailModels,
    compute_sha256,
)

INITIAL_RANGE_SAMPLE_COUNT = 48


def write_model_files(
    directory: Path,
    networks: Networks,
    backend: Backend,
    probe_frames: np.ndarray,
    range_samples: Sequence[CalibrationSample],
) -> list[str]:
    """Write the FP16 and INT8 graphs, the probes and the weights. Return the names of the graphs that stay INT8.

    `directory` must already contain the final FP32 graphs of `networks`, and `backend` must run them. `range_samples`
    set the INT8 activation ranges, so they should include defects.
    """
    export_float(networks, directory, "fp16")
    validation.write_probes(directory, probe_frames, validation.compute_peak_scores(backend, probe_frames))
    # Wider ranges quantise more coarsely, so all the samples are used only if the initial ranges clip the probes.
    for samples in (range_samples[:INITIAL_RANGE_SAMPLE_COUNT], range_samples):
        export_int8(networks, directory, samples)
        if len(int8_graphs := revert_inaccurate_int8_graphs(directory)) == len(GRAPHS):
            break
    (directory / WEIGHTS_FILE).write_bytes(save(networks.state_dict()))
    return int8_graphs


def write_manifest(
    directory: Path,
    networks: Networks,
    dataset: CalibrationDataset,
    tails: TailModels,
    settings: dict[str, Any],
    provenance: dict[str, Any],
    metrics: dict[str, Any],
) -> RecipeManifest:
    """Write and return the manifest. Call it after the model files and the frames are written, since it hashes them.

    `settings` are manifest fields. `provenance` and `metrics` are stored in its `calibration` field.
    """
    manifest = RecipeManifest(
        **settings,
        channels=dataset.channels,
        reference="captured" if dataset.has_captured_references else "simulated",
        bank_size=len(networks.patchcore.bank),
        networks=networks.spec,
        tails=tails,
        calibration={
            **provenance,
            "simref": version("simref"),
            "frames_given": dataset.frames_given,
            "frames_read": dataset.frames_read,
            "frames_overlapping": dataset.overlapping_count,
            "frames_labelled": len({sample.name for sample in dataset.samples if sample.mask is not None}),
            "frame_area_px": dataset.frame_area_px,
            **metrics,
            "frame_digests": dataset.frame_digests,
        },
        files={name: compute_sha256(directory / name) for name in (*REQUIRED_FILES, FRAMES_FILE)},
    )
    (directory / MANIFEST_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
    return manifest
