"""The pixels that belong to each defect of a frame."""

import sqlite3

import cv2
import imagecodecs
import numpy as np

from simref.core.care_areas import box_to_slices
from simref.review.store.defects import get_box, list_frame_defects


def read_defect_mask(connection: sqlite3.Connection, defect: sqlite3.Row, frame_mask: np.ndarray | None) -> np.ndarray:
    """Return a bool mask of the defect's box. A detection that is not in `frame_mask` fills its box."""
    if defect["score"] is None:
        query = "SELECT mask FROM judgements WHERE defect_id = ? AND mask IS NOT NULL"
        return imagecodecs.png_decode(connection.execute(query, (defect["id"],)).fetchone()[0]) > 0
    if frame_mask is None or defect["automatic_nuisance"]:
        return np.ones((defect["box_height"], defect["box_width"]), bool)
    # The box may include parts of other defects. The defect's own component is the one that spans it.
    crop = np.ascontiguousarray(frame_mask[box_to_slices(get_box(defect))])
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(crop)
    spanning = np.flatnonzero((statistics[1:, 2:4] == crop.shape[::-1]).all(axis=1))
    return labels == spanning[0] + 1 if len(spanning) else crop > 0


def compose_reviewed_mask(
    connection: sqlite3.Connection, frame_id: int, frame_mask: np.ndarray | None, shape: tuple[int, ...]
) -> np.ndarray:
    """Return the frame's uint8 mask without its nuisances, and with its painted misses."""
    mask = np.zeros(shape[:2], np.uint8)
    for defect in list_frame_defects(connection, frame_id):
        if not defect["is_nuisance"]:
            mask[box_to_slices(get_box(defect))][read_defect_mask(connection, defect, frame_mask)] = 255
    return mask
