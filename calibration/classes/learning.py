"""Learns a recipe's defect classes from a few labelled points. Detection is not changed."""

import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec
import numpy as np

from simref.calibration.classes.examples import ClassExample, ExampleSet, pair_references
from simref.calibration.data.crop_detections import detect_in_crop
from simref.classification.classifier import DefectClassifier
from simref.classification.features import FeatureExtractor, get_default_extractor
from simref.classification.labels import match_point, read_class_labels
from simref.classification.model import UNKNOWN_INDEX, fit_class_model
from simref.classification.outlines import outline_point
from simref.classification.patches import DefectView
from simref.core.atomic_directory import create_atomic_directory
from simref.core.errors import FrameError, SimrefError
from simref.core.frame import Box
from simref.core.result import UNKNOWN_CLASS
from simref.inspection.inspector import Inspector
from simref.io.discovery import AnyPath
from simref.recipe.defect_classes import DefectClass
from simref.recipe.manifest import CLASS_EXAMPLES_FILE, CLASSIFIER_FILE, MANIFEST_FILE, Recipe, compute_sha256

MAX_EXAMPLE_COUNT, MAX_CLASS_COUNT = 3000, 100
RECOMMENDED_EXAMPLE_COUNT = 10  # for each class


class ClassStatistics(NamedTuple):
    defect_class: DefectClass
    example_count: int
    undetected_count: int
    correct_count: int  # when each example in turn is left out


@dataclass(frozen=True, slots=True)
class ClassSummary:
    statistics: list[ClassStatistics]
    unlearned: list[str]  # one line for each new point to which the recipe does not give its class

    def describe(self) -> str:
        width = max(len("class"), *(len(row.defect_class.name) for row in self.statistics))
        lines = [f"{'class':<{width}}  number  examples  cross-validated"]
        for defect_class, example_count, undetected_count, correct_count in self.statistics:
            notes = {
                "nuisance": defect_class.nuisance,
                f"{undetected_count} not detected": undetected_count > 0,
                f"{RECOMMENDED_EXAMPLE_COUNT} examples are recommended": example_count < RECOMMENDED_EXAMPLE_COUNT,
            }
            cells = f"{defect_class.number:>6}  {example_count:>8}  {correct_count / example_count:>15.0%}"
            note_text = "; ".join(note for note, applies in notes.items() if applies)
            lines.append(f"{defect_class.name:<{width}}  {cells}  {note_text}")
        return "\n".join(line.rstrip() for line in lines)


class MeasuredExample(NamedTuple):
    example: ClassExample
    box: Box  # of its detection or outline, in the frame
    is_detected: bool
    features: np.ndarray


def learn_classes(
    recipe_path: AnyPath, output: AnyPath, classes_csv: AnyPath, references: AnyPath | None = None
) -> ClassSummary:
    """Write to the new directory `output` a copy of a recipe that also has the classes of `classes_csv`."""
    recipe = Recipe.load(recipe_path)
    with create_atomic_directory(Path(output)) as directory:
        copy_recipe(recipe, directory)
        summary = write_classifier(directory, recipe, classes_csv, references)
    assert summary is not None
    return summary


def copy_recipe(recipe: Recipe, directory: Path) -> None:
    """Copy the files of `recipe`. Its subdirectories describe the update that made it, and are omitted."""
    for path in recipe.path.iterdir():
        if path.is_file():
            shutil.copyfile(path, directory / path.name)


def write_classifier(
    directory: Path, old_recipe: Recipe, classes_csv: AnyPath | None = None, references: AnyPath | None = None
) -> ClassSummary | None:
    """Fit the examples of `old_recipe` and of `classes_csv` with the recipe in `directory`, and add the result to it.

    Returns None if there are no examples. Raises SimrefError.
    """
    if classes_csv is None and not old_recipe.manifest.classes:
        return None
    example_set, classes = load_examples(old_recipe, classes_csv, references)
    _write_manifest_classes(directory, ())
    extractor = get_default_extractor()
    measured = measure_examples(example_set, Inspector(directory, "openvino"), extractor)
    measured, unlearned = _remove_duplicates(measured, classes)
    example_set.examples = [item.example for item in measured]

    used_names = {example.class_name for example in example_set.examples}
    classes = tuple(defect_class for defect_class in classes if defect_class.name in used_names)
    names = [defect_class.name for defect_class in classes]
    labels = np.array([names.index(example.class_name) for example in example_set.examples])
    features = np.array([item.features for item in measured])
    is_detected = np.array([item.is_detected for item in measured])
    model, left_out_evidence = fit_class_model(features, labels, is_detected, extractor.group_sizes)
    classifier = DefectClassifier(extractor, model, classes)
    classifier.save(directory / CLASSIFIER_FILE)
    example_set.save(directory / CLASS_EXAMPLES_FILE)
    _write_manifest_classes(directory, classes)

    predicted_indices = classifier.select_classes(model.compute_evidence(features))[0]
    for (example, _, has_detection, _), index in zip(measured, predicted_indices, strict=True):
        name = UNKNOWN_CLASS if index == UNKNOWN_INDEX else names[index]
        if example.line_number is not None and has_detection and name != example.class_name:
            unlearned.append(f'{_describe_example(example)} is classified as "{name}"')
    is_correct = classifier.select_classes(left_out_evidence)[0] == labels
    counts = (np.bincount(labels, weights).astype(int).tolist() for weights in (None, ~is_detected, is_correct))
    return ClassSummary([ClassStatistics(*row) for row in zip(classes, *counts, strict=True)], unlearned)


def measure_examples(
    example_set: ExampleSet, inspector: Inspector, extractor: FeatureExtractor
) -> list[MeasuredExample]:
    """Inspect each crop, and return the features of each example, in the order of the examples."""
    get_crop_key = attrgetter("crop_key")
    groups = [list(group) for _, group in groupby(sorted(example_set.examples, key=get_crop_key), get_crop_key)]
    with ThreadPoolExecutor(inspector.backend.concurrency) as pool:
        batches = pool.map(lambda examples: _measure_crop(examples, example_set, inspector, extractor), groups)
        measured_by_example = {item.example: item for batch in batches for item in batch}
    return [measured_by_example[example] for example in example_set.examples]


@contextmanager
def open_with_classes(
    inspector: Inspector, classes_csv: AnyPath | None, references: AnyPath | None, scratch_directory: Path
) -> Iterator[Inspector]:
    """Yield an inspector for a temporary copy of the recipe of `inspector` that also has the classes of `classes_csv`.

    Raises SimrefError if a new or a stored example cannot be read or inspected.
    """
    recipe = inspector.recipe
    if classes_csv is None and not recipe.manifest.classes:
        yield inspector
        return
    with TemporaryDirectory(dir=scratch_directory) as parent:
        directory = Path(parent, recipe.name)  # error messages give the recipe's name
        directory.mkdir()
        copy_recipe(recipe, directory)
        write_classifier(directory, recipe, classes_csv, references)
        yield Inspector(directory, "openvino")


def load_examples(
    recipe: Recipe, classes_csv: AnyPath | None, references: AnyPath | None
) -> tuple[ExampleSet, tuple[DefectClass, ...]]:
    """Return the examples and the classes of `recipe`, with those of `classes_csv` added. Raises SimrefError."""
    example_set, old_classes = ExampleSet.load(recipe), recipe.manifest.classes
    if classes_csv is None:
        return example_set, old_classes
    labels = read_class_labels(classes_csv, (defect_class.name for defect_class in old_classes))
    if not labels.points:
        raise SimrefError(f"classes file {classes_csv} has no row with a class; add a row for each example defect")
    classes = labels.merge_classes(old_classes)
    if len(classes) > MAX_CLASS_COUNT or len(labels.points) > MAX_EXAMPLE_COUNT:
        raise SimrefError(
            f"there are {len(classes):,} classes and {len(labels.points):,} points, but the limits are "
            f"{MAX_CLASS_COUNT} and {MAX_EXAMPLE_COUNT:,}; remove rows from classes file {classes_csv}"
        )
    reference_paths = pair_references(labels.points, Path(classes_csv), Path(references) if references else None)
    example_set.add_points(labels.points, recipe, reference_paths)
    return example_set, classes


def _measure_crop(
    examples: list[ClassExample], example_set: ExampleSet, inspector: Inspector, extractor: FeatureExtractor
) -> list[MeasuredExample]:
    """Measure `examples`, which share one crop."""
    crop_key = examples[0].crop_key
    origin_x, origin_y = example_set.crops[crop_key].origin
    try:
        planes, masks_by_detection = detect_in_crop(inspector, example_set.get_crop(crop_key))
    except FrameError as error:
        raise SimrefError(f"{_describe_example(examples[0])}: {error}") from error
    points = [(example.x - origin_x, example.y - origin_y) for example in examples]
    detections = [match_point(masks_by_detection, *point) for point in points]
    views = [
        DefectView(planes, detection.box, masks_by_detection[detection]) if detection else outline_point(planes, *point)
        for detection, point in zip(detections, points, strict=True)
    ]
    features = extractor.compute_features(views)
    return [
        MeasuredExample(example, (view.box[0] + origin_x, view.box[1] + origin_y, *view.box[2:]), bool(detection), row)
        for example, view, detection, row in zip(examples, views, detections, features, strict=True)
    ]


def _remove_duplicates(
    measured: list[MeasuredExample], classes: Sequence[DefectClass]
) -> tuple[list[MeasuredExample], list[str]]:
    """Keep the newest example of each defect, and describe the examples that contradict each other.

    Only a new point relabels a stored example. Two stored examples can share a detection after the networks change.
    """
    nuisance_names = {defect_class.name for defect_class in classes if defect_class.nuisance}
    kept: dict[tuple[str, Box], MeasuredExample] = {}
    contradictions = []
    for item in measured:
        key = item.example.frame_digest, item.box
        earlier = kept.get(key, item)
        is_relabelled = earlier.example.line_number is None and item.example.line_number is not None
        if earlier.example.class_name != item.example.class_name and not is_relabelled:
            if item.example.class_name in nuisance_names:  # a doubtful detection must stay a defect
                item, earlier = earlier, item
            contradictions.append(
                f"{_describe_example(earlier.example)} is in the same detection as {_describe_example(item.example)}"
            )
        kept[key] = item
    if len(kept) > MAX_EXAMPLE_COUNT:
        raise SimrefError(
            f"the recipe would have {len(kept):,} class examples, but the limit is {MAX_EXAMPLE_COUNT:,}; "
            "update a recipe without classes, from one shorter classes file"
        )
    return list(kept.values()), contradictions


def _describe_example(example: ClassExample) -> str:
    line = "" if example.line_number is None else f" (line {example.line_number})"
    return f'"{example.class_name}" at ({example.x:g}, {example.y:g}) in {example.frame_name}{line}'


def _write_manifest_classes(directory: Path, classes: Sequence[DefectClass]) -> None:
    """Set the classes and their files' hashes. The manifest is edited as plain JSON, so that it keeps its format."""
    path = directory / MANIFEST_FILE
    manifest = msgspec.json.decode(path.read_text(encoding="utf-8-sig"))
    manifest["classes"] = classes
    if classes:
        manifest["files"] |= {name: compute_sha256(directory / name) for name in (CLASSIFIER_FILE, CLASS_EXAMPLES_FILE)}
    path.write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
