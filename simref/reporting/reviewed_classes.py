"""Overrides the automatic classes of a result with those that a person has assigned."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from simref.core.result import Defect, Result


class ReviewedClass(NamedTuple):
    name: str
    is_nuisance: bool
    number: int | None = None  # the KLARF's CLASSNUMBER


def apply_reviewed_classes(result: Result, classes_by_id: Mapping[int, ReviewedClass]) -> Result:
    """Return the result as reviewed. Detections keep their IDs, by which its thumbnails find their close-ups."""
    defects: list[Defect] = []
    nuisances: list[Defect] = []
    for index, detection in enumerate((*result.defects, *result.nuisances)):
        is_nuisance = index >= len(result.defects)
        if reviewed := classes_by_id.get(detection.id):
            name, is_nuisance, number = reviewed
            detection = replace(detection, class_name=name, class_number=number, class_confidence=None)
        (nuisances if is_nuisance else defects).append(detection)
    # A review never makes an uninspected frame clean.
    verdict = "defective" if defects else "clean" if result.is_inspected else result.verdict
    return result.copy_with(verdict=verdict, defects=tuple(defects), nuisances=tuple(nuisances))
