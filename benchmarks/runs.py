"""Creates and caches the benchmarks' data sets, recipes and results, through the command line."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from simref.core.result import DETECTORS
from simref.evaluation import metrics
from simref.simulator.dataset import write_dataset
from simref.simulator.sem import LAYERS

SIMREF = (sys.executable, "-m", "simref")
SCORERS = (*DETECTORS, "fused")


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="directory that caches data sets, recipes and results between runs")
    return parser


def create_timing_parser(description: str | None) -> argparse.ArgumentParser:
    parser = create_parser(description)
    parser.add_argument("--seconds", type=float, default=6, help="duration of each measurement")
    # The speed of shared cores drifts, so ratios are taken within a round.
    parser.add_argument("--rounds", type=int, default=5, help="each round takes every measurement once")
    return parser


def run_simref(*arguments: object, command: Sequence[str] = SIMREF) -> float:
    """Run the `simref` command, and return its wall time in seconds."""
    start = time.perf_counter()
    # Exit status 1 means that some frames were not inspected, which the metrics count as misclassified.
    process = subprocess.run([*command, *map(str, arguments)], stdout=sys.stderr)
    if process.returncode not in (0, 1):
        raise SystemExit(process.returncode)
    return time.perf_counter() - start


def get_dataset(work_directory: Path, name: str, frame_count: int = 500) -> Path:
    """Return the directory of a data set in the MVTec AD layout.

    `name` is such a directory, or a layer to simulate with `frame_count` clean and as many defective test frames.
    """
    if name not in LAYERS:
        return Path(name)
    dataset = work_directory / f"data-{frame_count}" / name
    if not (dataset / "truth.json").exists():
        write_dataset(dataset, name, train=2 * frame_count // 5, good=frame_count, defective=frame_count, labelled=40)
    return dataset


@dataclass(frozen=True, slots=True)
class InspectionResults:
    """The output of `simref inspect` on a data set's test frames."""

    directory: Path
    records: list[dict[str, Any]]

    @classmethod
    def read(cls, directory: Path) -> InspectionResults:
        return cls(directory, [json.loads(line) for line in (directory / "results.jsonl").read_text().splitlines()])

    @property
    def defective(self) -> np.ndarray:
        return np.array([Path(record["frame_id"]).parent.name != "good" for record in self.records])

    def get_scores(self, scorer: str = "fused") -> np.ndarray:
        """Return the frames' scores. A missing score is misclassified at any threshold."""
        scores = [
            record["score"] if scorer == "fused" else (record["detectors"] or {}).get(scorer) for record in self.records
        ]
        fallback_scores = np.where(self.defective, -np.inf, np.inf)
        return np.where([score is None for score in scores], fallback_scores, scores).astype(float)

    def compute_metrics(self, scorer: str = "fused") -> dict[str, float]:
        scores, defective = self.get_scores(scorer), self.defective
        roc = metrics.compute_roc(scores, defective)
        return {
            "auroc": metrics.compute_area_under_curve(roc),
            "best_f1": metrics.compute_best_f_score(roc, defective),
            "capture": (scores[defective] > 1).mean(),
            "filter": (scores[~defective] <= 1).mean(),
            "f1": metrics.compute_f_score(scores > 1, defective),
        }

    def format_rates(self, scorer: str = "fused") -> str:
        return "{capture:.3f}/{filter:.3f}".format(**self.compute_metrics(scorer))


@dataclass(frozen=True, slots=True)
class RecipeRun:
    """The directory of one recipe and its inspection results."""

    directory: Path

    @property
    def recipe(self) -> Path:
        return self.directory / "recipe"

    @property
    def calibration_seconds(self) -> float:
        return float((self.directory / "seconds").read_text())

    def ensure_recipe(self, *arguments: object, command: Sequence[str] = SIMREF) -> RecipeRun:
        """Create the recipe unless it is cached. `arguments` are for `simref calibrate` or `update`, without `-o`."""
        if not self.recipe.exists():
            seconds = run_simref(*arguments, "-o", self.recipe, command=command)
            (self.directory / "seconds").write_text(f"{seconds:.1f}")
        return self

    def inspect(self, frame_directory: Path, *options: object, name: str = "inspect") -> InspectionResults:
        if not (self.directory / name / "results.jsonl").exists():
            run_simref("inspect", self.recipe, frame_directory, "--out", self.directory / name, *options)
        return InspectionResults.read(self.directory / name)


def get_default_run(work_directory: Path, dataset: Path, seed: int = 0, variant: str | None = None) -> RecipeRun:
    """Return the run that is calibrated on the clean frames of `dataset` with the default settings."""
    options = {None: (), "vae": ("--generator", "vae"), "labels": ("--labels", dataset / "labelled")}[variant]
    directory = work_directory / "-".join(filter(None, (dataset.name, variant, str(seed))))
    return RecipeRun(directory).ensure_recipe("calibrate", dataset / "train/good", "--seed", seed, *options)


def format_range(values: Iterable[float], format_spec: str) -> str:
    """Format `values` as "median (minimum–maximum)"."""
    sorted_values = sorted(values)
    return f"{median(sorted_values):{format_spec}} ({sorted_values[0]:{format_spec}}–{sorted_values[-1]:{format_spec}})"


def print_table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print("", *("| " + " | ".join(map(str, row)) + " |" for row in (titles, ["---"] * len(titles), *rows)), sep="\n")
    sys.stdout.flush()
