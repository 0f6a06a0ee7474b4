"""Describes a defect with a vector by which defects can be sorted by similarity. It needs no recipe."""

import cv2
import numpy as np

from simref.classification.features import get_default_extractor
from simref.classification.patches import DefectView, FramePlanes, convert_to_grey, extract_patches
from simref.core.care_areas import box_to_slices, pad_box
from simref.core.frame import Box

SIMILARITY_LENGTH = 67
MIN_MARGIN_PX = 32  # with the box's longer side, it covers any patch
POLARITY_WEIGHT, SIZE_WEIGHT = 0.3, 0.4  # relative to the embedding's 1


def compute_similarity_vector(
    pixels: np.ndarray, reference: np.ndarray | None, mask: np.ndarray | None, box: Box
) -> np.ndarray:
    """Return a float32 unit vector for the defect in `box`. The dot product of two vectors is their similarity.

    The arrays have one height and width. Without `reference`, the local median replaces it. Without `mask`, or if
    it is empty in `box`, as it is for a nuisance, the whole box is used.
    """
    box = pad_box(box, 0, pixels.shape)
    area = pad_box(box, MIN_MARGIN_PX + max(box[2:]), pixels.shape)
    frame = _crop_to_uint8(pixels, area)
    background = np.full_like(frame, np.median(frame)) if reference is None else _crop_to_uint8(reference, area)
    if pixels.dtype != np.uint8 or (reference is not None and reference.dtype != np.uint8):
        # The bit depth is unknown, so the reference is scaled to the frame's brightness.
        background = cv2.convertScaleAbs(background, alpha=float(np.median(frame) / max(np.median(background), 1)))
    is_set = np.zeros(box[:1:-1], bool) if mask is None else mask[box_to_slices(box)] > 0
    planes = FramePlanes(np.atleast_3d(frame), 1 / 255, np.atleast_3d(background), area[:2])
    patches = extract_patches([DefectView(planes, box, (is_set | ~is_set.any()) * np.uint8(255))])
    hidden, _, polarity = (group[0] for group in get_default_extractor().compute_embeddings(patches))
    size_angle = np.log(patches.geometry[0, 0]) / 3  # a circle turns a difference in size into a dot product
    size = np.array([np.cos(size_angle), np.sin(size_angle)])
    vector = np.r_[hidden / np.linalg.norm(hidden), POLARITY_WEIGHT * polarity, SIZE_WEIGHT * size]
    return (vector / np.linalg.norm(vector)).astype(np.float32)


def _crop_to_uint8(pixels: np.ndarray, area: Box) -> np.ndarray:
    crop = np.atleast_3d(pixels[box_to_slices(area)])
    return convert_to_grey(crop, 1 / (255 if crop.dtype == np.uint8 else max(int(crop.max()), 1)))
