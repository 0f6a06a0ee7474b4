"""Keeps the pixels that care areas exclude from affecting the verdict.

Masking the scores is not enough, because a detector's response to an excluded caption spreads into the care area.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import product

import cv2
import numpy as np

from simref.backends.base import Backend
from simref.core.care_areas import build_care_mask, downsample_mask, split_mask_into_boxes
from simref.core.frame import Box, CareAreas
from simref.inspection.inpainting import inpaint_pixels
from simref.inspection.tiling import TiledFrame, run_tiled_inference, split_axis
from simref.quality.statistics import STATISTICS_BLOCK_PX
from simref.recipe.graph_spec import SCORE_STRIDE_PX

RESPONSE_RADIUS_PX = 96  # exceeds the distance over which a strong response stays above the threshold
MIN_CAUSE_SCORE = 0.8  # an excluded region that scores less did not cause a detection
MIN_QUALITY_SIDE_PX = 2 * STATISTICS_BLOCK_PX  # the smallest region whose focus can be checked
MAX_QUALITY_REGIONS = 16
# One attempt each. A seam that scores as a defect moves with the block size, whereas a real defect stays.
INPAINTING_BLOCK_SIDES_PX = (32, 48, 20)

type FrameInputs = tuple[np.ndarray, float, np.ndarray | None]  # pixels, scale and captured reference, as in TiledFrame


def select_quality_regions(area: Box, *care_areas: CareAreas) -> tuple[Box, ...]:
    """Return the boxes, relative to `area`, that the quality checks measure. No boxes means all of `area`."""
    if not any(care.inspect or care.ignore for care in care_areas):
        return ()
    # A caller may have built the boxes from lists, which are not hashable.
    return _find_quality_regions(
        area, *(CareAreas(_convert_to_tuples(care.inspect), _convert_to_tuples(care.ignore)) for care in care_areas)
    )


def _convert_to_tuples(boxes: Iterable[Box]) -> tuple[Box, ...]:
    return tuple((x, y, width, height) for x, y, width, height in boxes)


@lru_cache(maxsize=64)
def _find_quality_regions(area: Box, *care_areas: CareAreas) -> tuple[Box, ...]:
    # Care boxes that are too small to show the focus are checked together with their surroundings.
    ignored = [CareAreas(ignore=care.ignore) for care in care_areas]
    for candidate_areas, min_side_px in (care_areas, MIN_QUALITY_SIDE_PX), (ignored, MIN_QUALITY_SIDE_PX), (ignored, 1):
        mask = build_care_mask(area, *candidate_areas)
        if mask is not None and (boxes := split_mask_into_boxes(mask, min_side_px, MAX_QUALITY_REGIONS)):
            return boxes
    return ()


def suppress_excluded_responses(
    tiled_frame: TiledFrame,
    inputs: FrameInputs,
    care_mask: np.ndarray,
    threshold: float,
    backend: Backend,
) -> None:
    """Remove from the maps of `tiled_frame` the responses that pixels outside `care_mask` caused inside it.

    Excluded pixels near a detection are inpainted, and the tiles that contain them run again. Each map keeps its lowest
    score, so that inpainting cannot add a detection. A frame with no detection near an excluded pixel runs only once.
    """
    assert tiled_frame.detail is not None
    fused, logit = tiled_frame.detail  # views, which each iteration updates
    for block_px in INPAINTING_BLOCK_SIDES_PX:
        target_mask = _select_target_pixels(fused, care_mask, threshold)
        if target_mask is None:
            return
        suspect_mask = _upsample_mask((fused > threshold) & (logit > 0), 2, care_mask.shape) & care_mask
        inputs = inpaint_and_rerun(tiled_frame, inputs, target_mask, care_mask, backend, suspect_mask, block_px)


def inpaint_and_rerun(
    tiled_frame: TiledFrame,
    inputs: FrameInputs,
    target_mask: np.ndarray,
    source_mask: np.ndarray,
    backend: Backend,
    suspect_mask: np.ndarray | None = None,
    block_px: int = INPAINTING_BLOCK_SIDES_PX[0],
) -> FrameInputs:
    """Inpaint `target_mask`, run the tiles that intersect it, and lower the maps of `tiled_frame` to theirs.

    Returns the inpainted inputs. The masks are as `inpaint_pixels` takes them.
    """
    assert tiled_frame.detail is not None
    pixels, scale, captured_reference = inputs
    suspect_mask = np.zeros_like(target_mask) if suspect_mask is None else suspect_mask
    pixels = inpaint_pixels(pixels, target_mask, source_mask, suspect_mask, block_px)
    if captured_reference is not None:
        captured_reference = np.where(target_mask[..., None], pixels * np.float32(scale), captured_reference)
    reruns = []
    for rows, columns in product(*map(split_axis, target_mask.shape)):
        window = rows.input_range, columns.input_range
        if target_mask[window].any():
            reference = None if captured_reference is None else captured_reference[window]
            reruns.append((rows, columns, TiledFrame(pixels[window], scale, -np.inf, reference)))
    run_tiled_inference([rerun for _, _, rerun in reruns], backend)
    for rows, columns, rerun in reruns:
        assert rerun.detail is not None
        for frame_map, tile_map, stride in (
            (tiled_frame.cells, rerun.cells, SCORE_STRIDE_PX),
            (tiled_frame.detail, rerun.detail, 2),
        ):
            scores = frame_map[:, rows.get_frame_slice(stride), columns.get_frame_slice(stride)]
            np.minimum(scores, tile_map[:, rows.get_tile_slice(stride), columns.get_tile_slice(stride)], out=scores)
    return pixels, scale, captured_reference


def _select_target_pixels(fused: np.ndarray, care_mask: np.ndarray, threshold: float) -> np.ndarray | None:
    """Return the mask of the excluded pixels near detections that they may have caused, or None if there are none."""
    if not fused.max() > threshold:
        return None
    kernel = np.ones((2 * RESPONSE_RADIUS_PX // SCORE_STRIDE_PX + 1,) * 2, np.uint8)
    is_cause, is_detection = (
        downsample_mask((fused > min_score * threshold) & downsample_mask(mask, 2), SCORE_STRIDE_PX // 2)
        for min_score, mask in ((MIN_CAUSE_SCORE, ~care_mask), (1, care_mask))
    )
    is_detection &= cv2.dilate(is_cause.view(np.uint8), kernel).view(bool)
    if not is_detection.any():
        return None
    is_near = cv2.dilate(is_detection.view(np.uint8), kernel).view(bool)
    return _upsample_mask(is_near, SCORE_STRIDE_PX, care_mask.shape) & ~care_mask


def _upsample_mask(mask: np.ndarray, stride: int, shape: tuple[int, ...]) -> np.ndarray:
    return mask.repeat(stride, 0).repeat(stride, 1)[: shape[0], : shape[1]]
