"""Finds the detections in a crop, in the form that the classifier takes."""

from collections.abc import Iterable, Sequence

import numpy as np

from simref.classification.patches import FramePlanes
from simref.core.frame import Frame
from simref.core.result import Defect
from simref.inspection.inspector import Inspector
from simref.inspection.postprocessing import ClassifiedDetections


def detect_in_crop(inspector: Inspector, crop: Frame) -> tuple[FramePlanes, dict[Defect, np.ndarray]]:
    """Return the planes of `crop`, and each unclassified detection's mask over its box. Raises FrameError."""
    masks_by_detection: dict[Defect, np.ndarray] = {}

    def collect_masks(detections: Sequence[Defect], masks: Iterable[np.ndarray]) -> ClassifiedDetections:
        masks_by_detection.update(zip(detections, masks, strict=True))
        return tuple(detections), ()

    return inspector.inspect_example(crop, collect_masks), masks_by_detection
