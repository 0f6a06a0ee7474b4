"""Outlines a defect that has no mask, from its difference to the reference."""

import cv2
import numpy as np

from simref.classification.patches import DefectView, FramePlanes, convert_to_grey
from simref.core.care_areas import box_to_slices, pad_box

SEARCH_RADIUS_PX = 24
PEAK_DISTANCE_SIGMA_PX = 6  # how far from the point the defect's strongest difference is expected
OUTLINE_RATIO = 0.4  # of that difference


def outline_point(planes: FramePlanes, x: float, y: float) -> DefectView:
    """Return the connected region of strongest difference near the frame position (x, y)."""
    x, y = x - planes.origin[0], y - planes.origin[1]
    box = left, top, width, height = pad_box((round(x), round(y), 1, 1), SEARCH_RADIUS_PX, planes.pixels.shape)
    window = box_to_slices(box)
    difference = convert_to_grey(planes.pixels[window], planes.scale).astype(np.float32)
    difference = cv2.GaussianBlur(difference - convert_to_grey(planes.reference[window]), (0, 0), 1.5)
    rows, columns = np.ogrid[top : top + height, left : left + width]
    proximity = np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * PEAK_DISTANCE_SIGMA_PX**2))
    peak = np.unravel_index((np.abs(difference) * proximity).argmax(), difference.shape)
    is_changed = difference * np.sign(difference[peak]) >= OUTLINE_RATIO * np.abs(difference[peak])
    labels = cv2.connectedComponents(is_changed.view(np.uint8))[1]
    mask = (labels == labels[peak]) * np.uint8(255)
    mask_x, mask_y, mask_width, mask_height = cv2.boundingRect(mask)
    frame_box = planes.origin[0] + left + mask_x, planes.origin[1] + top + mask_y, mask_width, mask_height
    return DefectView(planes, frame_box, mask[box_to_slices((mask_x, mask_y, mask_width, mask_height))])
