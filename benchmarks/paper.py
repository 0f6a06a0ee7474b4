"""Reproduces the paper's four tables: each detector separately, with simulated and with captured references.

    python benchmarks/paper.py WORK [SET...] [--toothbrush SET] [--steps N]

A SET is a layer of the simulator, or a directory in the MVTec AD layout that also has labelled/ and reference/. The
first three tables share one recipe, because labels train only the segmenter.
"""

from collections.abc import Callable
from pathlib import Path

from runs import InspectionResults, RecipeRun, create_parser, get_dataset, print_table

from simref.simulator.sem import LAYERS

TEST_FRAME_COUNT = 200
REFERENCES = ("inpaint", "vae", "captured")


def format_f_scores(results: InspectionResults) -> str:
    return "{f1:.3f}; {best_f1:.3f}".format(**results.compute_metrics("patchcore"))


TABLES: dict[str, Callable[[InspectionResults], str]] = {
    "1. Classic, capture/filter": lambda results: results.format_rates("difference"),
    "2. Supervised, capture/filter": lambda results: results.format_rates("segmenter"),
    "3. PatchCore, F-score; best F-score": format_f_scores,
    "Fused, capture/filter": lambda results: results.format_rates(),
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("sets", nargs="*", default=LAYERS)
    parser.add_argument("--toothbrush", type=Path, help="MVTec AD's toothbrush, for Table 4")
    parser.add_argument("--steps", type=int, help="training steps for every recipe, instead of the default")
    arguments = parser.parse_args()

    def calibrate_and_inspect(
        dataset: Path, reference: str, captured_directories: tuple[Path, Path], *options: object
    ) -> InspectionResults:
        """`captured_directories` holds the references of the training frames, and those of the test frames."""
        training_options, test_options = (
            ("--references", directory) if reference == "captured" else () for directory in captured_directories
        )
        options += training_options or ("--generator", reference)
        options += ("--steps", arguments.steps) if arguments.steps else ()
        run = RecipeRun(arguments.work / f"{dataset.name}-paper-{reference}").ensure_recipe(
            "calibrate", dataset / "train/good", *options
        )
        return run.inspect(dataset / "test", *test_options)

    results = {}
    for name in arguments.sets:
        dataset = get_dataset(arguments.work, name, TEST_FRAME_COUNT)
        captured_directories = (dataset / "reference",) * 2
        results[dataset.name] = [
            calibrate_and_inspect(dataset, reference, captured_directories, "--labels", dataset / "labelled")
            for reference in REFERENCES
        ]
    for title, format_cell in TABLES.items():
        print_table([title, *REFERENCES], [[name, *map(format_cell, row)] for name, row in results.items()])
    if dataset := arguments.toothbrush:
        # This set has no captured references. Each frame is its own reference, so PatchCore's bank holds real frames.
        row = [
            format_f_scores(calibrate_and_inspect(dataset, reference, (dataset / "train/good", dataset / "test")))
            for reference in REFERENCES
        ]
        print_table(["4. PatchCore, F-score; best F-score", *REFERENCES], [[dataset.name, *row]])


if __name__ == "__main__":
    main()
