"""Converts the fused score map to a defect mask and a list of defects."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product

import cv2
import msgspec
import numpy as np

from simref.core.care_areas import box_to_slices
from simref.core.frame import Box
from simref.core.result import Defect, number_defects
from simref.inspection.connected_components import ConnectedComponents
from simref.inspection.tiling import split_axis

# A pixel with a positive logit is included if its score exceeds this fraction of the threshold and of the local peak.
LOW_THRESHOLD_RATIO = 0.6
CONFIDENT_LOGIT = 3.0  # above this the local peak is ignored, so that a strong defect does not suppress its neighbour
LARGE_DEFECT_LOGIT = -1.0  # exceeded throughout a very large defect, but not between many small ones
FRAGMENT_RATIO = 0.4  # an unconfident response below this fraction of a peak within 40 px is a side effect of it
PEAK_RATIO = 0.8  # scores below this fraction of the local peak are the tail of a broad response, not the defect
STRONG_SCORE = 2.0  # above this score, a pixel need not reach PEAK_RATIO
CHUNK_SIZE = 640  # side of the part of a map that is segmented at a time
CHUNK_HALO = 64  # exceeds the receptive radius of `segment_defects`
HALO_KERNEL = np.ones((2 * CHUNK_HALO + 1, 1), np.uint8)
DILATION_KERNEL = np.ones((21, 21), np.uint8)  # PatchCore's response spreads about 20 px around a defect
CLOSING_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))  # joins the fragments of one defect


class Detections(msgspec.Struct, frozen=True, eq=False):
    defects: tuple[Defect, ...]  # in descending order of score
    mask: np.ndarray | None
    score: float
    nuisances: tuple[Defect, ...] = ()


ClassifiedDetections = tuple[tuple[Defect, ...], tuple[Defect, ...]]  # the defects and the nuisances
# Takes detections, and the mask of each over its box. The detections keep their ids and their order.
ClassifyFunction = Callable[[Sequence[Defect], Iterable[np.ndarray]], ClassifiedDetections]


def segment_defects(fused: np.ndarray, logit: np.ndarray) -> np.ndarray:
    """Return the bool defect mask for the `fused` scores and the segmenter's `logit`.

    The segmenter's map is the sharper one, so it delineates the defects that it detects. The fused map delineates the
    others.
    """
    above_threshold, local_peak = fused > 1, cv2.dilate(fused, DILATION_KERNEL)
    # The logit is weakly positive for some distance around a strong defect, so there it must exceed half of its local
    # maximum. It is also weakly positive on some good features, and a small defect that touches one must not absorb it.
    in_defect_body = (
        (local_peak > 1)
        & (fused > LOW_THRESHOLD_RATIO * local_peak)
        & ((local_peak < STRONG_SCORE) | (2 * logit > cv2.dilate(logit, DILATION_KERNEL)))
    )
    # Inside a very large defect the segmenter has no good pattern to compare with, so any positive logit suffices.
    is_suspect = above_threshold & (logit > LARGE_DEFECT_LOGIT)
    in_large_defect = cv2.morphologyEx(
        is_suspect.view(np.uint8), cv2.MORPH_OPEN, DILATION_KERNEL, iterations=2, borderValue=(0,)
    ).view(bool)
    wide_peak = cv2.dilate(local_peak, DILATION_KERNEL)
    in_small_defect = (logit > CONFIDENT_LOGIT) | (in_defect_body & (fused > FRAGMENT_RATIO * wide_peak))
    segmented = (logit > 0) & (fused > LOW_THRESHOLD_RATIO) & (in_small_defect | in_large_defect)
    near_segmented = cv2.dilate((segmented & above_threshold).view(np.uint8), DILATION_KERNEL).view(bool)
    # The stronger a defect, the further the tail of its response stays above the threshold.
    near_peak = ((fused > PEAK_RATIO * local_peak) | (fused > STRONG_SCORE)) & (fused > LOW_THRESHOLD_RATIO * wide_peak)
    mask = segmented | (above_threshold & ~near_segmented & near_peak)
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_CLOSE, CLOSING_KERNEL).view(bool)


def _segment_defects_sparse(fused: np.ndarray, logit: np.ndarray) -> np.ndarray:
    """Equivalent to `segment_defects`, but skips the rows and columns that are far from every candidate pixel."""
    # Every pixel of the mask is near one of these. Clean pattern often exceeds LOW_THRESHOLD_RATIO, but has none.
    candidates = (fused > 1) | ((fused > LOW_THRESHOLD_RATIO) & (logit > CONFIDENT_LOGIT))
    mask = np.zeros(fused.shape, bool)
    rows, columns = (
        cv2.dilate(candidates.any(axis).view(np.uint8)[:, None], HALO_KERNEL).ravel().view(bool) for axis in (1, 0)
    )
    if rows.any():
        compacted = (plane[rows].compress(columns, 1) for plane in (fused, logit))
        mask[rows[:, None] & columns] = segment_defects(*compacted).ravel()
    return mask


def find_defects(
    fused: np.ndarray,
    logit: np.ndarray,
    area: Box,
    shape: tuple[int, ...],
    care_mask: np.ndarray | None = None,
    min_defect_px: int = 0,
    pixel_size_nm: float | None = None,
    pixel_height_nm: float | None = None,
    frame_threshold: float = 1.0,
    classify: ClassifyFunction | None = None,
) -> Detections:
    """Extract the defects from half-resolution maps that cover `area` of a frame of `shape`.

    `fused` is normalised so that a defect is listed above 1. None is listed unless one exceeds `frame_threshold`, to
    which the returned scores are relative.
    """
    coarse_mask = np.empty(fused.shape, bool)
    # Segment in chunks to bound the memory use.
    for rows, columns in product(*(split_axis(side, CHUNK_SIZE, CHUNK_HALO) for side in fused.shape)):
        window = rows.input_range, columns.input_range
        chunk_mask = _segment_defects_sparse(fused[window], logit[window])
        coarse_mask[rows.output_range, columns.output_range] = chunk_mask[
            rows.get_tile_slice(1), columns.get_tile_slice(1)
        ]
    components = ConnectedComponents(coarse_mask, (area[3], area[2]), care_mask)
    peaks, (centroids, boxes, areas_px) = components.compute_peaks(fused), components.measure_geometry()
    keep = (peaks > 1) & (boxes[:, 2:].max(1) >= min_defect_px)

    def build_clean_detections(nuisances: tuple[Defect, ...]) -> Detections:
        # Every component above the threshold is a nuisance or is smaller than min_defect_px, so the score is the
        # maximum outside them and the tails of their responses.
        background = (cv2.dilate(coarse_mask.view(np.uint8), DILATION_KERNEL) == 0) & (fused <= frame_threshold)
        peak = max(fused.max(initial=0, where=background), peaks[keep].max(initial=0))
        return Detections((), None, float(peak / frame_threshold), number_defects(nuisances))

    if not (peaks[keep] > frame_threshold).any():
        return build_clean_detections(())

    mask = np.zeros(shape[:2], np.uint8)
    components.draw_mask(keep, mask[box_to_slices(area)])
    order = np.flatnonzero(keep)[np.argsort(-peaks[keep], kind="stable")]
    fields = (centroids + area[:2]).round(2), np.add(boxes, (*area[:2], 0, 0)), areas_px, peaks / frame_threshold
    rows_by_score = zip(*(field[order].tolist() for field in fields), strict=True)
    pixel_dimensions_nm = pixel_size_nm, pixel_height_nm
    defects = tuple(
        Defect(cx, cy, (x, y, w, h), area_px, score, *_convert_size_to_nm(w, h, area_px, *pixel_dimensions_nm), number)
        for number, ((cx, cy), (x, y, w, h), area_px, score) in enumerate(rows_by_score, 1)
    )
    if classify is None:
        return Detections(defects, mask, defects[0].score)

    def extract_mask(defect: Defect) -> np.ndarray:
        index, box_mask = order[defect.id - 1], mask[box_to_slices(defect.box)]
        is_alone = cv2.countNonZero(box_mask) == defect.area_px
        return box_mask if is_alone else components.extract_mask(index, boxes[index].tolist())

    defects, nuisances = classify(defects, map(extract_mask, defects))
    if nuisances:
        keep[order[[nuisance.id - 1 for nuisance in nuisances]]] = False
        if not (peaks[keep] > frame_threshold).any():
            return build_clean_detections(nuisances)
        components.draw_mask(keep, mask[box_to_slices(area)])
        defects, nuisances = number_defects(defects), number_defects(nuisances, len(defects) + 1)
    return Detections(defects, mask, defects[0].score, nuisances)


def _convert_size_to_nm(
    width: int, height: int, area_px: int, pixel_size_nm: float | None, pixel_height_nm: float | None
) -> tuple[float | None, float | None, float | None]:
    if pixel_size_nm is None:
        return None, None, None
    pixel_height_nm = pixel_height_nm or pixel_size_nm
    return width * pixel_size_nm, height * pixel_height_nm, area_px * (pixel_size_nm * pixel_height_nm)
