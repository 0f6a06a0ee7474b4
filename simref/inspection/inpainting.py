"""Replaces a region of a frame with copies of the pattern around it."""

import cv2
import numpy as np

from simref.core.care_areas import box_to_slices, compute_bounding_box, downsample_mask, pad_box
from simref.core.frame import Box
from simref.quality.statistics import convert_to_grey

RING_PX = 8  # the width of the border around a block on which copies are compared
SEARCH_RADIUS_PX = 96
MAX_MATCHED_BLOCKS = 256  # bounds the cost; the remaining blocks are mirrored
SUSPECT_PENALTY = 4.0
BLEND_SIGMAS_PX = (6.0, 1.5)


def inpaint_pixels(
    pixels: np.ndarray, target_mask: np.ndarray, source_mask: np.ndarray, suspect_mask: np.ndarray, block_px: int
) -> np.ndarray:
    """Return a copy of (h, w, c) `pixels` in which `target_mask` is filled from `source_mask`.

    Each square of `block_px` is filled with the shifted copy that best matches the known pixels around it, starting
    next to `source_mask`. Copies that include little of `suspect_mask` are preferred. The masks are (h, w) bool.
    """
    filled, is_known = pixels.copy(), source_mask.copy()
    for index, block in enumerate(_split_into_blocks(target_mask, source_mask, block_px)):
        window_box = pad_box(block, RING_PX, pixels.shape)
        window, block_slices = box_to_slices(window_box), box_to_slices(block)
        is_target = np.zeros_like(is_known[window])
        is_target[box_to_slices(block, window_box[:2])] = target_mask[block_slices]
        best_copy = None
        if index < MAX_MATCHED_BLOCKS and is_known[window].any():
            search = box_to_slices(pad_box(window_box, SEARCH_RADIUS_PX, pixels.shape))
            best_copy = _find_best_copy(
                filled[search], is_known[search], suspect_mask[search], filled[window], is_known[window], is_target
            )
        if best_copy is None:
            _mirror_known_pixels(filled, is_known, target_mask, block)
        else:
            blended = _blend_copy(best_copy, filled[window], is_known[window])
            filled[window][is_target] = blended[is_target].round().clip(0, np.iinfo(pixels.dtype).max)
        is_known[block_slices] |= target_mask[block_slices]
    return filled


def _split_into_blocks(target_mask: np.ndarray, source_mask: np.ndarray, block_px: int) -> list[Box]:
    """Return boxes that cover `target_mask`, in order of distance from `source_mask`."""
    x, y, _, _ = compute_bounding_box(target_mask, (0, 0, 0, 0))
    # One more block above and to the left makes the grid include the source pixels on those sides.
    x, y = (start - block_px if start >= block_px else 0 for start in (x, y))
    has_target, has_source = (downsample_mask(mask[y:, x:], block_px) for mask in (target_mask, source_mask))
    distances = cv2.distanceTransform((~has_source).view(np.uint8), cv2.DIST_L2, 3)[has_target]
    blocks = []
    for row, column in np.argwhere(has_target)[distances.argsort(kind="stable")].tolist():
        cell = x + column * block_px, y + row * block_px, block_px, block_px
        blocks.append(compute_bounding_box(target_mask[box_to_slices(cell)], cell))
    return blocks


def _find_best_copy(
    image: np.ndarray,
    is_source: np.ndarray,
    is_suspect: np.ndarray,
    template: np.ndarray,
    is_known: np.ndarray,
    is_target: np.ndarray,
) -> np.ndarray | None:
    """Return the view of `image` that best matches the known pixels of `template`, or None if none has only sources."""

    def correlate(plane: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        return cv2.matchTemplate(plane.astype(np.float32), kernel.astype(np.float32), cv2.TM_CCORR)

    is_valid = correlate(~is_source, is_known | is_target) < 0.5
    if not is_valid.any():
        return None
    grey, template_grey = convert_to_grey(image, 1.0), convert_to_grey(template, 1.0)
    # Subtracting the mean avoids cancellation in float32, and the mask keeps unknown pixels out of the rounding error.
    mean_level = template_grey[is_known].mean()
    grey, template_grey = (grey - mean_level) * is_source, (template_grey - mean_level) * is_known
    # The pixels next to the seam have the most weight.
    weights = is_known / np.maximum(cv2.distanceTransform((~is_target).view(np.uint8), cv2.DIST_L2, 3), 1)
    errors = correlate(grey**2, weights) - 2 * correlate(grey, weights * template_grey)
    errors = np.maximum(errors + (weights * template_grey**2).sum(), 1)
    if is_suspect.any():
        errors *= 1 + SUSPECT_PENALTY * np.sqrt(np.abs(correlate(is_suspect, is_target)) / is_target.sum())
    top, left = np.unravel_index(np.where(is_valid, errors, np.inf).argmin(), errors.shape)
    return image[top : top + template.shape[0], left : left + template.shape[1]]


def _blend_copy(copy: np.ndarray, template: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Return `copy` as float32, plus its difference from `template` extrapolated inwards, which hides the seam."""
    blended, weights = copy.astype(np.float32), is_known.astype(np.float32)[..., None]
    for sigma_px in BLEND_SIGMAS_PX:
        residual, total_weight = (
            np.atleast_3d(cv2.GaussianBlur(plane, (0, 0), sigma_px))
            for plane in ((template - blended) * weights, weights)
        )
        blended += residual / (total_weight + 0.05)
    return blended


def _mirror_known_pixels(filled: np.ndarray, is_known: np.ndarray, target_mask: np.ndarray, block: Box) -> None:
    """Fill the target pixels of `block` with their reflection about the nearest known pixel, or with that pixel."""
    window_box = pad_box(block, SEARCH_RADIUS_PX, filled.shape)
    pixels, is_source = filled[box_to_slices(window_box)], is_known[box_to_slices(window_box)]
    if not is_source.any():
        return
    _, labels = cv2.distanceTransformWithLabels(
        (~is_source).view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    targets = np.add(
        np.argwhere(target_mask[box_to_slices(block)]), (block[1] - window_box[1], block[0] - window_box[0])
    )
    nearest = np.argwhere(is_source)[labels[*targets.T] - 1]  # the labels number the known pixels in raster order
    mirrored = (2 * nearest - targets).clip(0, np.subtract(is_source.shape, 1))
    pixels[*targets.T] = pixels[*np.where(is_source[*mirrored.T][:, None], mirrored, nearest).T]
