"""Matches a result's detections with the regions of a ground-truth mask."""

from dataclasses import dataclass

import cv2
import numpy as np

from simref.core.care_areas import box_to_slices, pad_box
from simref.core.frame import Box
from simref.core.result import DETECTORS, Defect, Result

SCORERS = (*DETECTORS, "fused")
LABEL_TOLERANCE_PX = 32  # a defect raises the scores this far from its label


@dataclass(frozen=True, slots=True)
class Label:
    """One connected region of a ground-truth mask."""

    defect: Defect  # its score is the maximum fused score in the region
    found_by: frozenset[str]
    detection: Defect | None  # the defect that covers most of the region, or else such a nuisance


class LabelRegions:
    """The connected regions of a ground-truth mask."""

    def __init__(self, truth_mask: np.ndarray) -> None:
        x, y, width, height = cv2.boundingRect(truth_mask.view(np.uint8))
        self._origin, self._window = (x, y), box_to_slices((x, y, width or 1, height or 1))
        self._mask = truth_mask[self._window]
        self._count, self._indices, self._stats, centroids = cv2.connectedComponentsWithStats(self._mask.view(np.uint8))
        self._stats[:, :2] += self._origin
        self._centroids = centroids + self._origin
        self._index_of_pixel = self._indices[self._mask]

    def select_pixels(self, image: np.ndarray) -> np.ndarray:
        return image[self._window][self._mask]

    def get_area_of_each_pixel(self) -> np.ndarray:
        """Return the area of the region of each of the pixels that `select_pixels` returns."""
        return self._stats[self._index_of_pixel, cv2.CC_STAT_AREA]

    def match_labels(self, result: Result, score_maps: dict[str, np.ndarray]) -> tuple[Label, ...]:
        """A detector finds a region if its score map exceeds 1 there, and the fusion if `result.mask` overlaps it."""
        scores = {scorer: self._compute_maxima(image) for scorer, image in score_maps.items()}
        found = {scorer: maxima > 1 for scorer, maxima in scores.items()}
        found["fused"] = np.zeros(self._count, bool) if result.mask is None else self._compute_maxima(result.mask) > 0
        detections = self._match_detections(result.nuisances, None) | self._match_detections(
            result.defects, result.mask
        )
        return tuple(
            Label(
                Defect(x, y, (left, top, width, height), area_px, float(scores["fused"][index])),
                frozenset(scorer for scorer, is_found in found.items() if is_found[index]),
                detections.get(index),
            )
            for index, ((x, y), (left, top, width, height, area_px)) in enumerate(
                zip(self._centroids[1:].tolist(), self._stats[1:].tolist(), strict=True), 1
            )
        )

    def _compute_maxima(self, image: np.ndarray) -> np.ndarray:
        maxima = np.zeros(self._count)
        np.maximum.at(maxima, self._index_of_pixel, self.select_pixels(image))
        return maxima

    def _match_detections(self, detections: tuple[Defect, ...], mask: np.ndarray | None) -> dict[int, Defect]:
        """Map each region's index to the detection whose box, within `mask` if there is one, overlaps it most."""
        indices: np.ndarray = self._indices if mask is None else self._indices * (mask[self._window] > 0)
        matches: dict[int, Defect] = {}
        max_overlaps_px = np.zeros(self._count, int)
        for detection in detections:
            overlaps_px = np.bincount(
                indices[box_to_slices(detection.box, self._origin)].ravel(), minlength=self._count
            )
            matches |= dict.fromkeys(np.flatnonzero(overlaps_px > max_overlaps_px).tolist(), detection)
            np.maximum(max_overlaps_px, overlaps_px, out=max_overlaps_px)
        return matches


def is_near_mask(box: Box, mask: np.ndarray | None, distance_px: int) -> bool:
    return mask is not None and bool(mask[box_to_slices(pad_box(box, distance_px, mask.shape))].any())


def list_false_detections(detections: tuple[Defect, ...], truth_mask: np.ndarray) -> list[Defect]:
    return [detection for detection in detections if not is_near_mask(detection.box, truth_mask, LABEL_TOLERANCE_PX)]
