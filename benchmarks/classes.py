"""Measures the accuracy of classification, how much of an unlabelled class is `unknown`, and the time that it adds.

A DATASET is a layer of the simulator, or a directory in the MVTec AD layout whose truth.json gives each defect's kind.
If it has labelled/classes.csv, those points are the examples. Otherwise, they are drawn from the test defects,
and the other defects are the test. DATASET=RECIPE uses an existing recipe.
"""

import json
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from runs import create_parser, get_dataset, get_default_run, print_table
from speed import DENSE_PARTICLE_COUNT, DENSE_SIDE_PX, SIMULATOR, draw_particles

from simref.calibration.classes.examples import ExampleSet
from simref.calibration.classes.learning import learn_classes, measure_examples
from simref.classification.features import get_default_extractor
from simref.classification.labels import ClassPoint, read_class_labels
from simref.classification.model import UNKNOWN_INDEX, fit_class_model
from simref.core.result import UNKNOWN_CLASS
from simref.inspection.inspector import Inspector
from simref.simulator.dataset import write_class_examples

EXAMPLE_COUNT_PER_CLASS, DRAW_COUNT, ROUND_COUNT = 10, 20, 3


class Defects(NamedTuple):
    features: np.ndarray
    names: np.ndarray
    is_detected: np.ndarray

    def select_rows(self, rows: np.ndarray) -> Defects:
        return Defects(*(array[rows] for array in self))


def list_test_points(dataset: Path) -> list[ClassPoint]:
    """Return the centre of each test defect's box."""
    truth = json.loads((dataset / "truth.json").read_text())
    return [
        ClassPoint(path, 0, x + (width - 1) / 2, y + (height - 1) / 2, defect["kind"], 0)
        for path in sorted((dataset / "test/defect").iterdir())
        for defect in truth[path.stem]["defects"]
        for x, y, width, height in [defect["box"]]
    ]


def measure_points(points: list[ClassPoint], inspector: Inspector) -> Defects:
    example_set = ExampleSet([], {}, {})
    example_set.add_points(points, inspector.recipe, {})
    measured = measure_examples(example_set, inspector, get_default_extractor())
    rows = [(item.features, item.example.class_name, item.is_detected) for item in measured]
    return Defects(*map(np.array, zip(*rows, strict=True)))


def predict_names(examples: Defects, features: np.ndarray) -> np.ndarray:
    names, labels = np.unique(examples.names, return_inverse=True)
    model, _ = fit_class_model(examples.features, labels, examples.is_detected, get_default_extractor().group_sizes)
    indices, _ = model.select_classes(model.compute_evidence(features))
    return np.where(indices == UNKNOWN_INDEX, UNKNOWN_CLASS, names[indices])


def measure_accuracy(dataset: Path, inspector: Inspector) -> list[object]:
    defects = measure_points(list_test_points(dataset), inspector)
    defects = defects.select_rows(defects.is_detected)
    if (classes_csv := dataset / "labelled/classes.csv").exists():
        splits = [(measure_points(read_class_labels(classes_csv).points, inspector), defects)]
    else:
        rng, splits = np.random.default_rng(0), []
        for _ in range(DRAW_COUNT):
            is_drawn = np.zeros(len(defects.names), bool)
            for name in np.unique(defects.names):
                is_drawn[rng.permutation(np.flatnonzero(defects.names == name))[:EXAMPLE_COUNT_PER_CLASS]] = True
            splits.append((defects.select_rows(is_drawn), defects.select_rows(~is_drawn)))

    accuracies, unknown_fractions, rejection_rates = [], [], defaultdict(list)
    for examples, tests in splits:
        predicted = predict_names(examples, tests.features)
        accuracies.append(np.mean(predicted == tests.names))
        unknown_fractions.append(np.mean(predicted == UNKNOWN_CLASS))
        for name in np.unique(defects.names):
            other_examples = examples.select_rows(examples.names != name)
            predicted = predict_names(other_examples, defects.features[defects.names == name])
            rejection_rates[name].append(np.mean(predicted == UNKNOWN_CLASS))
    rates = {name: np.mean(class_rates) for name, class_rates in rejection_rates.items()}
    lowest_name = min(rates, key=rates.get)
    return [
        *(len(part.names) for part in splits[0]),
        f"{np.mean(accuracies):.3f}" + (f" ± {np.std(accuracies):.3f}" if len(splits) > 1 else ""),
        f"{np.mean(unknown_fractions):.3f}",
        f"{np.mean(list(rates.values())):.2f}; {rates[lowest_name]:.2f} ({lowest_name})",
    ]


def measure_time(recipe: Path) -> None:
    """Print the CPU time of a frame with many defects, without classes and with them. `recipe` is for lines."""
    pixels = draw_particles(SIMULATOR.generate_frame(1, (DENSE_SIDE_PX,) * 2).pixels, DENSE_PARTICLE_COUNT)
    with TemporaryDirectory() as name:
        classes_csv = write_class_examples(Path(name, "examples"), SIMULATOR, EXAMPLE_COUNT_PER_CLASS)
        learn_classes(recipe, Path(name, "recipe"), classes_csv)
        inspectors = [Inspector(path, "openvino") for path in (recipe, Path(name, "recipe"))]
    seconds = np.empty((ROUND_COUNT, len(inspectors)))
    for round_index, inspector_index in np.ndindex(seconds.shape):
        start = time.process_time()
        result = inspectors[inspector_index].inspect(pixels)
        seconds[round_index, inspector_index] = time.process_time() - start
    without_classes, with_classes = seconds.min(0)
    print(
        f"\n{DENSE_SIDE_PX:,}×{DENSE_SIDE_PX:,} with {len(result.defects):,} defects: {without_classes:.2f} s of CPU "
        f"time without classes, {with_classes:.2f} s with them ({with_classes / without_classes:.2f}×)"
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("datasets", nargs="+", metavar="DATASET[=RECIPE]")
    arguments = parser.parse_args()
    rows, recipes = [], {}
    for name, _, recipe in (argument.partition("=") for argument in arguments.datasets):
        dataset = get_dataset(arguments.work, name)
        recipes[dataset.name] = Path(recipe) if recipe else get_default_run(arguments.work, dataset).recipe
        rows.append([dataset.name, *measure_accuracy(dataset, Inspector(recipes[dataset.name], "openvino"))])
    print_table(["Set", "Examples", "Test defects", "Accuracy", "`unknown`", "Left-out class: mean; lowest"], rows)
    if "lines" in recipes:
        measure_time(recipes["lines"])


if __name__ == "__main__":
    main()
