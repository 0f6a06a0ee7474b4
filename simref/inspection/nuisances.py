"""Inspects a frame again without its nuisances, so that they neither hide a defect nor cause one.

A detector's response spreads up to 40 px around a strong detection. Segmentation takes a faint defect there for part of
that response, and can take part of the response for a defect. Once the strong detection is a nuisance, either error
changes the verdict.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import cv2
import numpy as np
from msgspec.structs import replace

from simref.backends.base import Backend
from simref.core.care_areas import box_to_slices
from simref.core.result import Defect, number_defects
from simref.inspection.excluded_pixels import FrameInputs, inpaint_and_rerun
from simref.inspection.postprocessing import ClassifiedDetections, ClassifyFunction, Detections
from simref.inspection.tiling import TiledFrame

MARGIN_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (7, 7))  # a nuisance's blurred edge lies outside its mask
MAX_INPAINTED_FRACTION = 0.5  # a detection with more of its area inpainted is a residue of the nuisance
MAX_DEFECT_COUNT = 100  # a frame with more is defective whatever lies near its nuisances, and is not run again


@dataclass(frozen=True, slots=True, eq=False)
class NuisanceFilter:
    """Separates one frame's nuisances from its defects."""

    tiled_frame: TiledFrame
    inputs: FrameInputs
    origin: tuple[int, int]  # x and y of the first pixel of `inputs`, in the frame
    care_mask: np.ndarray | None
    backend: Backend

    def extract_detections(
        self, extract: Callable[[ClassifyFunction], Detections], classify: ClassifyFunction
    ) -> Detections:
        """Return the nuisances, and the defects that the frame has once those are inpainted.

        `extract` segments the `detail` map of `tiled_frame`, whose scores it may overwrite.
        """
        assert self.tiled_frame.detail is not None
        fused = self.tiled_frame.detail[0].copy()
        is_nuisance = np.zeros(self.inputs[0].shape[:2], bool)

        def classify_and_mark(detections: Sequence[Defect], masks: Iterable[np.ndarray]) -> ClassifiedDetections:
            masks_by_id = {detection.id: mask for detection, mask in zip(detections, masks, strict=True)}
            defects, nuisances = classify(detections, masks_by_id.values())
            for nuisance in nuisances:
                is_nuisance[box_to_slices(nuisance.box, self.origin)] |= masks_by_id[nuisance.id] > 0
            return defects, nuisances

        first_pass = extract(classify_and_mark)
        if not first_pass.nuisances or len(first_pass.defects) > MAX_DEFECT_COUNT:
            return first_pass
        self.tiled_frame.detail[0] = fused
        is_inpainted = cv2.dilate(is_nuisance.view(np.uint8), MARGIN_KERNEL).view(bool)
        is_source = ~is_inpainted if self.care_mask is None else ~is_inpainted & self.care_mask
        inpaint_and_rerun(self.tiled_frame, self.inputs, is_inpainted, is_source, self.backend)
        nuisances = list(first_pass.nuisances)

        def classify_remainder(detections: Sequence[Defect], masks: Iterable[np.ndarray]) -> ClassifiedDetections:
            residues, remaining = [], {}
            for detection, mask in zip(detections, masks, strict=True):
                if is_inpainted[box_to_slices(detection.box, self.origin)][mask > 0].mean() > MAX_INPAINTED_FRACTION:
                    residues.append(detection)
                else:
                    remaining[detection] = mask
            defects, further_nuisances = classify(list(remaining), remaining.values())
            nuisances.extend(further_nuisances)
            return defects, (*further_nuisances, *residues)

        second_pass = extract(classify_remainder)
        nuisances.sort(key=attrgetter("score"), reverse=True)
        return replace(second_pass, nuisances=number_defects(nuisances, len(second_pass.defects) + 1))
