"""Measures the effect of `simref update` with reviewed frames, and of defects in the calibration frames.

    python benchmarks/review.py WORK [LAYER...] [--labelled SET]

The nuisance is a small cross that no calibration frame contains. SET has a labelled/ directory, for an update.
"""

import shutil
from pathlib import Path

import cv2
import numpy as np
from runs import RecipeRun, create_parser, get_dataset, get_default_run, print_table

from simref.recipe.manifest import Recipe
from simref.simulator.sem import Simulator

FIRST_SITE_INDEX = 200_000  # above the site indices of every data set
REVIEWED_FRAME_COUNTS, HELD_OUT_FRAME_COUNT = (8, 32), 200
DEFECTIVE_FRAME_INTERVAL = 10


def write_marked_frames(directory: Path, layer: str, site_indices: range) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    for site_index in site_indices:
        pixels = Simulator(layer).generate_frame(FIRST_SITE_INDEX + site_index).pixels
        position = np.random.default_rng(site_index).integers(16, 496, 2).tolist()
        mark = cv2.drawMarker(np.zeros(pixels.shape, np.float32), position, 45, cv2.MARKER_CROSS, 13, 2)
        cv2.imwrite(
            str(directory / f"m{site_index:04}.png"),
            cv2.add(pixels, cv2.GaussianBlur(mark, (0, 0), 0.9), dtype=cv2.CV_8U),
        )
    return directory


def build_nuisance_row(work_directory: Path, layer: str, frame_count: int) -> list[str]:
    dataset = get_dataset(work_directory, layer)
    reviewed = write_marked_frames(work_directory / f"marked/{layer}/reviewed-{frame_count}", layer, range(frame_count))
    held_out = write_marked_frames(
        work_directory / f"marked/{layer}/good",
        layer,
        range(max(REVIEWED_FRAME_COUNTS), max(REVIEWED_FRAME_COUNTS) + HELD_OUT_FRAME_COUNT),
    )
    base_run = get_default_run(work_directory, dataset)
    updated_run = RecipeRun(work_directory / f"{layer}-reviewed-{frame_count}").ensure_recipe(
        "update", base_run.recipe, "--clean", reviewed
    )
    row = [layer, str(frame_count)]
    for run in (base_run, updated_run):
        filter_rate = (run.inspect(held_out, name="marked").get_scores() <= 1).mean()
        row += [f"{filter_rate:.3f}", run.inspect(dataset / "test").format_rates()]
    return [*row, f"{updated_run.calibration_seconds:.0f}"]


def build_contamination_row(work_directory: Path, layer: str) -> list[str]:
    dataset, frame_directory = get_dataset(work_directory, layer), work_directory / f"dirty/{layer}"
    shutil.copytree(dataset / "train/good", frame_directory, dirs_exist_ok=True)
    defective_paths = sorted(frame_directory.iterdir())[::DEFECTIVE_FRAME_INTERVAL]
    for site_index, path in enumerate(defective_paths):
        cv2.imwrite(
            str(path), Simulator(layer).generate_frame(2 * FIRST_SITE_INDEX + site_index, defective=True).pixels
        )
    contaminated_run = RecipeRun(work_directory / f"{layer}-dirty").ensure_recipe("calibrate", frame_directory)
    suspect_paths = {
        Path(suspect["frame"]) for suspect in Recipe.load(contaminated_run.recipe).manifest.calibration["suspects"]
    }
    rates = [
        run.inspect(dataset / "test").format_rates()
        for run in (get_default_run(work_directory, dataset), contaminated_run)
    ]
    return [
        layer,
        *rates,
        f"{len(suspect_paths & set(defective_paths))} of {len(defective_paths)}",
        str(len(suspect_paths - set(defective_paths))),
    ]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("layers", nargs="*", default=["logic"])
    parser.add_argument("--labelled", type=Path, metavar="SET")
    arguments = parser.parse_args()
    work_directory = arguments.work
    titles = [
        "Layer",
        "Frames reviewed",
        "Marked frames passed, before",
        "Capture/filter, before",
        "Passed, after",
        "Capture/filter, after",
    ]
    print_table(
        [*titles, "Update, s"],
        [
            build_nuisance_row(work_directory, layer, frame_count)
            for layer in arguments.layers
            for frame_count in REVIEWED_FRAME_COUNTS
        ],
    )
    if dataset := arguments.labelled:
        base_run = get_default_run(work_directory, dataset)
        updated_run = RecipeRun(work_directory / f"{dataset.name}-taught").ensure_recipe(
            "update", base_run.recipe, "--labels", dataset / "labelled"
        )
        rates = [run.inspect(dataset / "test").format_rates() for run in (base_run, updated_run)]
        print_table(["Set", "Capture/filter, before", "After an update with labels"], [[dataset.name, *rates]])
    titles = ["Layer", "Capture/filter, clean calibration", "With defects in 10%", "Dirty frames named", "Others named"]
    print_table(titles, [build_contamination_row(work_directory, layer) for layer in arguments.layers])


if __name__ == "__main__":
    main()
