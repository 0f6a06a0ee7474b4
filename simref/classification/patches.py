"""Resamples each defect to a patch of one size and orientation, so that all later steps run on batches."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from simref.core.care_areas import box_to_slices
from simref.core.frame import Box

PATCH_SIDE_PX = 32
# A patch covers CONTEXT_RATIO times the defect's length plus CONTEXT_PX, but is never enlarged.
CONTEXT_RATIO, CONTEXT_PX = 1.4, 18
MAX_WARP_SCALE = 1.5  # above this many frame pixels per patch pixel, the source is area-averaged first
MIN_CONTRAST = 0.004  # of full scale; about one grey level in 8 bits


class FramePlanes(NamedTuple):
    """A frame's image area and its reference."""

    pixels: np.ndarray  # (h, w, c), uint8 or uint16
    scale: float  # multiplier that maps `pixels` to 0..1
    reference: np.ndarray  # (h, w, c) uint8
    origin: tuple[int, int] = (0, 0)  # x and y of their first pixel, in the frame


class DefectView(NamedTuple):
    planes: FramePlanes
    box: Box  # in frame pixels
    mask: np.ndarray  # uint8, 0 or 255, of the size of `box`


class Patches(NamedTuple):
    """Defects with their centroids at the centre, and their major axes horizontal."""

    planes: np.ndarray  # (n, 3, PATCH_SIDE_PX, PATCH_SIDE_PX) float32: the frame, the reference and the mask, in 0..1
    geometry: np.ndarray  # (n, 4): the mask's area, length and width in frame pixels, and its angle in radians
    colour: np.ndarray  # (n, c - 1): the change of each later channel within the mask, less that of the first


def extract_patches(views: Iterable[DefectView]) -> Patches:
    planes, geometry, colour = zip(*((*_extract_patch(view), _measure_colour(view)) for view in views), strict=True)
    channels_first = np.ascontiguousarray(np.array(planes).transpose(0, 3, 1, 2))
    return Patches(channels_first * np.float32(1 / 255), np.array(geometry, np.float32), np.array(colour, np.float32))


def normalise_planes(planes: np.ndarray) -> np.ndarray:
    """Return the embedding network's input: the frame, its difference from the reference, and the mask.

    The first two are in units of the frame patch's standard deviation, so that gain and offset have no effect.
    """
    frame = planes[:, 0] - planes[:, 0].mean((1, 2), keepdims=True)
    contrast = np.sqrt(np.square(frame).mean((1, 2), keepdims=True)) + MIN_CONTRAST
    return np.stack([frame / contrast, (planes[:, 0] - planes[:, 1]) / contrast, planes[:, 2]], axis=1)


def convert_to_grey(pixels: np.ndarray, scale: float = 1 / 255) -> np.ndarray:
    """Return the mean of the channels of `pixels`, (h, w, c), as (h, w) uint8. `scale` maps `pixels` to 0..1."""
    grey = pixels[..., 0] if pixels.shape[2] == 1 else pixels.mean(2, dtype=np.float32)
    return grey if grey.dtype == np.uint8 and scale == 1 / 255 else cv2.convertScaleAbs(grey, alpha=255 * scale)


def _measure_colour(view: DefectView) -> Sequence[float]:
    pixels, scale, reference, origin = view.planes
    if pixels.shape[2] == 1:
        return ()
    window, is_set = box_to_slices(view.box, origin), view.mask > 0
    change = pixels[window][is_set].mean(0) * scale - reference[window][is_set].mean(0) / 255
    return change[1:] - change[0]


def _extract_patch(view: DefectView) -> tuple[np.ndarray, tuple[float, float, float, float]]:
    planes, (x, y, width, height) = view.planes, view.box
    x, y = x - planes.origin[0], y - planes.origin[1]
    moments = cv2.moments(view.mask, binaryImage=True)
    area_px = moments["m00"]
    centre_x, centre_y = x + moments["m10"] / area_px, y + moments["m01"] / area_px
    mean_variance = (moments["mu20"] + moments["mu02"]) / (2 * area_px) + 1 / 12  # a pixel's own variance is 1/12
    anisotropy = math.hypot(moments["mu20"] - moments["mu02"], 2 * moments["mu11"]) / (2 * area_px)
    length_px, width_px = 4 * math.sqrt(mean_variance + anisotropy), 4 * math.sqrt(mean_variance - anisotropy)
    angle = math.atan2(2 * moments["mu11"], moments["mu20"] - moments["mu02"]) / 2
    step_px = max((CONTEXT_RATIO * length_px + CONTEXT_PX) / PATCH_SIDE_PX, 1)

    radius_px = math.ceil(step_px * PATCH_SIDE_PX / math.sqrt(2))
    left, top = max(min(int(centre_x) - radius_px, x), 0), max(min(int(centre_y) - radius_px, y), 0)
    window = np.s_[top : max(int(centre_y) + radius_px, y + height), left : max(int(centre_x) + radius_px, x + width)]
    pixels = convert_to_grey(planes.pixels[window], planes.scale)
    mask = np.zeros(pixels.shape, np.uint8)
    mask[y - top : y - top + height, x - left : x - left + width] = view.mask
    source = cv2.merge([pixels, convert_to_grey(planes.reference[window]), mask])
    reduction = step_px if step_px > MAX_WARP_SCALE else 1
    if reduction > 1:
        factor_y, factor_x = (1 / min(reduction, side) for side in pixels.shape)
        source = cv2.resize(source, None, None, factor_x, factor_y, cv2.INTER_AREA)
    if min(source.shape[:2]) > 4:  # the warp replicates the border, which must not extend the mask beyond the frame
        source[:: len(source) - 1, :, 2] = source[:, :: source.shape[1] - 1, 2] = 0

    cos, sin = math.cos(angle) * step_px / reduction, math.sin(angle) * step_px / reduction
    origin_x, origin_y = (centre_x - left + 0.5) / reduction - 0.5, (centre_y - top + 0.5) / reduction - 0.5
    half_side = (PATCH_SIDE_PX - 1) / 2
    matrix = np.array([[cos, -sin, origin_x - half_side * (cos - sin)], [sin, cos, origin_y - half_side * (sin + cos)]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    patch = cv2.warpAffine(source, matrix, (PATCH_SIDE_PX,) * 2, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return patch, (area_px, length_px, width_px, angle)
