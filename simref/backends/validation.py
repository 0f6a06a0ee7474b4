"""Validates a back end: it must reproduce the scores that calibration recorded for the recipe's probe frames."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from simref.backends.base import Backend, Tile, TileOutputs
from simref.backends.cuda_streams import StreamBackend
from simref.recipe.manifest import PROBES_FILE, Recipe

# Maximum probe error, relative to the threshold or to the expected score, whichever is higher.
TOLERANCE = {"fp32": 0.01, "fp16": 0.03, "int8": 0.1}


@dataclass(frozen=True, slots=True)
class ValidationResult:
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance  # false for NaN


def compute_peak_scores(backend: Backend, frames: np.ndarray) -> np.ndarray:
    """Return each frame's peak score from each detector and from their fusion: (N, H, W, C) uint16 -> (N, 4)."""
    return _run_frames(backend.run, frames)


def _run_frames(run: Callable[[list[Tile]], list[TileOutputs]], frames: np.ndarray) -> np.ndarray:
    outputs = run([Tile(frame, 1 / 65535, np.inf) for frame in frames])
    return np.stack([output.cells.max((1, 2)) for output in outputs])


def write_probes(directory: Path, frames: np.ndarray, expected: np.ndarray) -> None:
    np.savez(directory / PROBES_FILE, frames=frames, expected=expected)


def read_probes(directory: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the frames and their expected scores."""
    with np.load(directory / PROBES_FILE) as probes:
        return probes["frames"], probes["expected"]


def compute_probe_error(backend: Backend, directory: Path) -> float:
    """Return the largest error. On a GPU, each optimisation profile has its own kernels, and runs all the probes."""
    frames, expected = read_probes(directory)
    if isinstance(backend, StreamBackend):  # the last profile's small batches are also replayed as a CUDA graph
        scores = np.stack([_run_frames(run, frames) for run in backend.list_profile_runners()])
    else:
        scores = compute_peak_scores(backend, frames)
    errors = np.abs(scores - expected) / np.maximum(expected, 1)
    errors[..., :-1] /= 2  # double tolerance for the detectors: only the fused score decides the verdict
    return float(errors.max())


def compute_map_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest error in (C, H, W) maps, relative to 1 or to the channel's peak, whichever is higher."""
    return float((np.abs(actual - expected) / np.maximum(np.abs(expected).max((1, 2), keepdims=True), 1)).max())


def validate_backend(backend: Backend, recipe: Recipe) -> ValidationResult:
    return ValidationResult(compute_probe_error(backend, recipe.path), TOLERANCE[backend.precision])
