"""The calibration report: the generator's output on the user's frames, and the recipe's measured sensitivity."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import cv2
import numpy as np

from simref.backends.base import Backend
from simref.calibration.data.dataset import CalibrationDataset
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.fitting.evidence import run_inference
from simref.calibration.fitting.sensitivity import SensitivityResult
from simref.recipe.graph_spec import SCORE_STRIDE_PX
from simref.recipe.manifest import RecipeManifest
from simref.reporting.html import write_page

MAX_SUSPECT_IMAGES = 24
VIEW_SIDE_PX = 256


@dataclass(frozen=True, slots=True, eq=False)
class SuspectLocation:
    """A location in a calibration frame whose score exceeds the recipe's threshold."""

    sample: CalibrationSample  # a crop around the location
    x: int
    y: int
    score: float


def find_suspects(cells: Sequence[tuple[CalibrationSample, np.ndarray]], threshold: float) -> list[SuspectLocation]:
    """Return the highest-scoring location of each frame that exceeds `threshold`, in descending order of score."""
    suspects_by_frame: dict[str, SuspectLocation] = {}
    for sample, scores in sorted(cells, key=lambda sample_cells: -sample_cells[1].max()):
        _, peak, _, cell = cv2.minMaxLoc(scores)
        if peak > threshold and sample.name not in suspects_by_frame:
            x, y = (index * SCORE_STRIDE_PX + SCORE_STRIDE_PX // 2 for index in cell)
            view = sample.crop(
                *(slice(max(centre - VIEW_SIDE_PX // 2, 0), centre + VIEW_SIDE_PX // 2) for centre in (y, x))
            )
            suspects_by_frame[sample.name] = SuspectLocation(
                view, sample.origin[0] + x, sample.origin[1] + y, peak / threshold
            )
    return list(suspects_by_frame.values())


def write_report(
    path: Path,
    recipe_name: str,
    manifest: RecipeManifest,
    backend: Backend,
    dataset: CalibrationDataset,
    sensitivity: SensitivityResult,
    suspects: list[SuspectLocation],
) -> None:
    def render_comparison(sample: CalibrationSample) -> bytes:
        reference = run_inference(backend, [sample], -np.inf)[0].reference
        assert reference is not None
        images = sample.pixels, reference.transpose(1, 2, 0) / 255
        low = max(manifest.levels.mean - 3 * manifest.levels.spread, 0)
        display_range = min(6 * manifest.levels.spread, 1)
        panels = [
            (images[0] - low) / display_range,
            (images[1] - low) / display_range,
            2 * np.abs(images[0] - images[1]) / display_range,
        ]
        row = np.hstack([np.pad(panel, ((0, 0), (2, 2), (0, 0)), constant_values=1) for panel in panels])
        image = row[..., ::-1] if row.shape[2] == 3 else row.mean(2)
        return cv2.imencode(".jpg", (image.clip(0, 1) * 255).astype(np.uint8))[1].tobytes()

    example_indices = np.argsort(sensitivity.scores)[np.linspace(0, len(sensitivity.scores) - 1, 6).astype(int)]
    write_page(
        path,
        "calibration.html",
        recipe_name=recipe_name,
        date=datetime.now(UTC).date().isoformat(),
        manifest=manifest,
        crops=dataset.crop_previews,
        clean=[
            (sample.name, render_comparison(sample.crop(slice(VIEW_SIDE_PX), slice(VIEW_SIDE_PX))))
            for sample in dataset.held_out[:3]
        ],
        synthetic_defects=[
            (float(sensitivity.scores[index]), render_comparison(sensitivity.samples[index]))
            for index in example_indices
        ],
        suspects=[(suspect, render_comparison(suspect.sample)) for suspect in suspects[:MAX_SUSPECT_IMAGES]],
    )
