"""Assigns a recipe's classes to the detections of a frame."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from simref.classification.features import FEATURE_VERSION, FeatureExtractor
from simref.classification.model import UNKNOWN_INDEX, ClassModel, Evidence
from simref.classification.patches import DefectView, FramePlanes
from simref.core.errors import RecipeError
from simref.core.result import UNKNOWN_CLASS, Defect
from simref.recipe.defect_classes import DefectClass
from simref.recipe.manifest import CLASSIFIER_FILE, MANIFEST_FILE, Recipe

# A real defect that is taken for a nuisance is lost, so a nuisance needs more confidence than any other class, and
# must be near that class's examples however varied they are.
MIN_NUISANCE_CONFIDENCE, MAX_NUISANCE_DISTANCE = 0.8, 0.9


class DefectClassifier:
    """It is thread-safe."""

    def __init__(self, extractor: FeatureExtractor, model: ClassModel, classes: Sequence[DefectClass]) -> None:
        """`classes` are in the order of the class indices of `model`."""
        self._extractor, self._model, self._classes = extractor, model, classes
        self._is_nuisance = np.array([defect_class.nuisance for defect_class in classes])
        limits = np.where(self._is_nuisance, MAX_NUISANCE_DISTANCE, np.inf)
        self._limited_model = dataclasses.replace(model, max_distances=np.minimum(model.max_distances, limits))

    @property
    def has_nuisance_classes(self) -> bool:
        return bool(self._is_nuisance.any())

    @classmethod
    def load(cls, recipe: Recipe) -> DefectClassifier:
        with np.load(recipe.path / CLASSIFIER_FILE) as archive:
            arrays = dict(archive)
        if (version := int(arrays.pop("feature_version"))) != FEATURE_VERSION:
            raise RecipeError(
                f'recipe "{recipe.name}" has classes of feature version {version}, but the newest known is '
                f"{FEATURE_VERSION}; upgrade simref"
            )
        names = arrays.pop("class_names").tolist()
        classes_by_name = {defect_class.name: defect_class for defect_class in recipe.manifest.classes}
        if classes_by_name.keys() != set(names):
            raise RecipeError(
                f'recipe "{recipe.name}" learned the classes {names}, but its {MANIFEST_FILE} lists '
                f"{list(classes_by_name)}; edit only `number` and `nuisance` there"
            )
        extractor = FeatureExtractor(arrays.pop("network").tobytes())
        return cls(extractor, ClassModel(**arrays), [classes_by_name[name] for name in names])

    def save(self, path: Path) -> None:
        np.savez(
            path,
            allow_pickle=False,
            feature_version=FEATURE_VERSION,
            class_names=[defect_class.name for defect_class in self._classes],
            network=np.frombuffer(self._extractor.network, np.uint8),
            **self._model.to_arrays(),
        )

    def select_classes(self, evidence: Evidence, allow_nuisances: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's class index or UNKNOWN_INDEX, and the confidence in its most probable class."""
        indices, confidences = self._limited_model.select_classes(evidence)
        is_doubtful = confidences < (MIN_NUISANCE_CONFIDENCE if allow_nuisances else np.inf)
        return np.where(is_doubtful & self._is_nuisance[indices], UNKNOWN_INDEX, indices), confidences

    def classify(
        self, planes: FramePlanes, detections: Sequence[Defect], masks: Iterable[np.ndarray], allow_nuisances: bool
    ) -> tuple[tuple[Defect, ...], tuple[Defect, ...]]:
        """Return `detections` with their classes, split into (defects, nuisances).

        Without `allow_nuisances`, a detection of a nuisance class is `unknown`.
        """
        views = (DefectView(planes, detection.box, mask) for detection, mask in zip(detections, masks, strict=True))
        predictions: list[tuple[int, float]] = []
        for features in self._extractor.iter_batches(views):
            indices, confidences = self.select_classes(self._model.compute_evidence(features), allow_nuisances)
            predictions += zip(indices.tolist(), confidences.tolist(), strict=True)
        defects: list[Defect] = []
        nuisances: list[Defect] = []
        for detection, (index, confidence) in zip(detections, predictions, strict=True):
            defect_class = None if index == UNKNOWN_INDEX else self._classes[index]
            classified = replace(
                detection,
                class_name=defect_class.name if defect_class else UNKNOWN_CLASS,
                class_confidence=round(confidence, 3),
                class_number=defect_class.number if defect_class else None,
            )
            (nuisances if defect_class and defect_class.nuisance else defects).append(classified)
        return tuple(defects), tuple(nuisances)
