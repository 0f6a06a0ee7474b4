"""Calibrates on each data set's clean frames with the default settings, and scores the recipe on its test frames.

    python benchmarks/accuracy.py WORK [SET...] [--scorer SCRIPT] [--peer PEER/bin/python]

A SET is a directory in the MVTec AD layout, or one of the simulator's layers. Each metric is the median over the seeds,
with the range. `peer.py` explains how to create PEER.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from runs import SCORERS, InspectionResults, create_parser, get_dataset, get_default_run, print_table

from simref.io.image_files import read_mask
from simref.simulator.sem import LAYERS

COLUMNS = {"auroc": "AUROC", "best_f1": "Best F", "f1": "F", "capture": "Capture", "filter": "Filter"}
SCORER_COLUMNS = {"found": "Found", "nuisance": "Nuisances", "spill": "Spill"}


def format_range(values: Sequence[float], digits: int = 3) -> str:
    """Format `values` as "median (minimum–maximum)", or as one number if they round to the same."""
    low, median, high = (f"{value:.{digits}f}" for value in np.quantile(values, (0, 0.5, 1)))
    return median if low == high else f"{median} ({low}–{high})"


def compute_mask_area_ratio(dataset: Path, results: InspectionResults) -> float:
    """Return the median ratio of mask area to label area, over the frames whose mask overlaps their label."""
    ratios = []
    for record in results.records:
        frame_path = Path(record["frame_id"])
        label_path = dataset / "ground_truth" / frame_path.parent.name / f"{frame_path.stem}_mask.png"
        if record["mask"] and label_path.exists():
            mask, truth_mask = read_mask(results.directory / record["mask"]), read_mask(label_path)
            ratios += [mask.sum() / truth_mask.sum()] if (mask & truth_mask).any() else []
    return float(np.median(ratios)) if ratios else np.nan


def run_scorer(scorer: Path, dataset: Path, results: InspectionResults) -> dict[str, float]:
    command = [sys.executable, scorer, dataset, results.directory]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def get_peer_results(peer_python: Path, work_directory: Path, dataset: Path) -> InspectionResults:
    directory = work_directory / f"{dataset.name}-peer"
    if not (directory / "results.jsonl").exists():
        subprocess.run(
            [peer_python, Path(__file__).with_name("peer_accuracy.py"), dataset, directory],
            check=True,
            stdout=sys.stderr,
        )
    return InspectionResults.read(directory)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("sets", nargs="*", default=LAYERS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--variant", choices=["vae", "labels"], help="calibrate with the VAE, or with SET/labelled/")
    parser.add_argument("--scorer", type=Path, help="a script that takes SET and the output of `simref inspect`")
    parser.add_argument(
        "--peer", type=Path, help="the interpreter of an environment with anomalib, for the simulated layers"
    )
    arguments = parser.parse_args()
    overall_rows, detector_rows, peer_rows = [], [], []
    for name in arguments.sets:
        dataset = get_dataset(arguments.work, name)
        runs = [get_default_run(arguments.work, dataset, seed, arguments.variant) for seed in arguments.seeds]
        seed_results = [run.inspect(dataset / "test") for run in runs]
        seed_metrics = [
            run_scorer(arguments.scorer, dataset, results) if arguments.scorer else results.compute_metrics()
            for results in seed_results
        ]
        row = [dataset.name, *(format_range([metrics[key] for metrics in seed_metrics]) for key in COLUMNS)]
        if arguments.scorer:
            found_counts = [metrics["found"][0] for metrics in seed_metrics]
            row.append(f"{format_range(found_counts, 0)} of {seed_metrics[0]['found'][1]}")
            row += [
                format_range([metrics[key] for metrics in seed_metrics], digits)
                for key, digits in (("nuisance", 0), ("spill", 3))
            ]
        row += [
            format_range([compute_mask_area_ratio(dataset, results) for results in seed_results], 2),
            format_range([run.calibration_seconds for run in runs], 0),
        ]
        overall_rows.append(row)
        aurocs = [[results.compute_metrics(scorer)["auroc"] for results in seed_results] for scorer in SCORERS]
        detector_rows.append([dataset.name, *map(format_range, aurocs)])
        if arguments.peer and name in LAYERS:
            peer_metrics = get_peer_results(arguments.peer, arguments.work, dataset).compute_metrics()
            peer_rows.append([name, *(f"{peer_metrics[key]:.3f}" for key in COLUMNS)])

    scorer_titles = SCORER_COLUMNS.values() if arguments.scorer else ()
    print_table(["Set", *COLUMNS.values(), *scorer_titles, "Mask area", "Calibration, s"], overall_rows)
    print_table(["AUROC on", *SCORERS], detector_rows)
    if peer_rows:
        print_table(["anomalib PatchCore on", *COLUMNS.values()], peer_rows)


if __name__ == "__main__":
    main()
