"""Writes the judgements on one recipe's frames as a labels directory with a classes file."""

import csv
import sqlite3
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from simref.core.care_areas import box_to_slices
from simref.core.errors import SimrefError
from simref.core.result import UNKNOWN_CLASS
from simref.reporting.output_images import encode_frame_tiff
from simref.reporting.thumbnails import encode_mask
from simref.review.defect_masks import compose_reviewed_mask, read_defect_mask
from simref.review.frame_images import read_frame_images
from simref.review.store.classes import list_classes
from simref.review.store.defects import get_box, list_frame_defects
from simref.review.store.disk_space import require_file_space
from simref.review.store.frames import get_frame

CLASSES_FILE_NAME = "classes.csv"
CLASS_COLUMNS = ("file", "x", "y", "class", "nuisance", "reviewer", "time")

# A recipe's name stands for a layer, so the judgements on every version of it apply.
_JUDGED_FRAMES = """
    SELECT frames.id, frames.is_inspected AND coalesce(NOT json_extract(metadata, '$.is_preview'), 0) AS is_usable
    FROM frames JOIN setups ON setups.id = setup_id JOIN recipes ON recipes.id = recipe_id
    LEFT JOIN retained_frames ON retained_frames.frame_id = frames.id
    WHERE frames.id IN (SELECT frame_id FROM defects WHERE judgement_id IS NOT NULL) AND recipes.name = ?
"""


class LabelSummary(NamedTuple):
    frame_count: int
    omitted_frame_count: int  # judged frames that have no lossless pixels, or could not be inspected
    confirmed_count: int
    nuisance_count: int
    painted_count: int
    unjudged_count: int  # detections in the labelled frames that keep their automatic verdict
    class_counts: dict[str, int]


def summarise_labels(connection: sqlite3.Connection, recipe_name: str) -> LabelSummary:
    frames = connection.execute(_JUDGED_FRAMES, (recipe_name,)).fetchall()
    counts = dict.fromkeys(("confirmed", "nuisance", "painted", "unjudged"), 0)
    class_counts: dict[str, int] = {}
    for kind, class_name, count in connection.execute(
        "SELECT CASE WHEN judgement_id IS NULL THEN 'unjudged' WHEN is_nuisance THEN 'nuisance'"
        " WHEN score IS NULL THEN 'painted' ELSE 'confirmed' END, class_name, count(*) FROM defects"
        f" WHERE frame_id IN (SELECT id FROM ({_JUDGED_FRAMES}) WHERE is_usable)"
        " AND (score IS NOT NULL OR judgement_id IS NOT NULL) GROUP BY 1, 2 ORDER BY 3 DESC",
        (recipe_name,),
    ):
        counts[kind] += count
        if kind != "unjudged" and class_name != UNKNOWN_CLASS:
            class_counts[class_name] = class_counts.get(class_name, 0) + count
    frame_count = sum(frame["is_usable"] for frame in frames)
    confirmed, nuisance, painted, unjudged = counts.values()
    return LabelSummary(frame_count, len(frames) - frame_count, confirmed, nuisance, painted, unjudged, class_counts)


def write_labels(connection: sqlite3.Connection, recipe_name: str, directory: Path) -> None:
    """Write `images/`, `masks/` and classes.csv into the new `directory`, and INCOMPLETE.txt if frames are omitted."""
    frames = connection.execute(f"{_JUDGED_FRAMES} ORDER BY frames.id", (recipe_name,)).fetchall()
    if not any(frame["is_usable"] for frame in frames):
        raise SimrefError(f"no frame of recipe {recipe_name!r} has both a judgement and stored pixels")
    for name in "images", "masks":
        (directory / name).mkdir(parents=True)
    with (directory / CLASSES_FILE_NAME).open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(CLASS_COLUMNS)
        for frame_id, is_usable in frames:
            if is_usable:
                writer.writerows(_write_frame(connection, frame_id, directory))
    if omitted_ids := [str(frame["id"]) for frame in frames if not frame["is_usable"]]:
        (directory / "INCOMPLETE.txt").write_text(
            "These judged frames are omitted, because they have no lossless pixels or were not inspected: "
            f"{', '.join(omitted_ids)}\n"
        )


def _write_frame(connection: sqlite3.Connection, frame_id: int, directory: Path) -> list[tuple]:
    """Write the frame and its mask, and return its rows of the classes file."""
    images = read_frame_images(connection, get_frame(connection, frame_id))
    assert images is not None
    require_file_space(directory, images.frame.pixels.nbytes)
    mask = compose_reviewed_mask(connection, frame_id, images.mask, images.frame.pixels.shape)
    area = images.frame.image_area or (0, 0, mask.shape[1], mask.shape[0])  # the part that the TIFF has
    image_name, classes, rows = f"images/frame-{frame_id:09}.tif", list_classes(connection), []
    for defect in list_frame_defects(connection, frame_id):
        if defect["judgement_id"] and defect["class_name"] != UNKNOWN_CLASS:
            # The centroid of a ring or an arc is outside it.
            points = np.argwhere(read_defect_mask(connection, defect, images.mask))[:, ::-1] + get_box(defect)[:2]
            x, y = points[np.hypot(*(points - (defect["x"], defect["y"])).T).argmin()] - area[:2]
            nuisance = "yes" if classes[defect["class_name"]].is_nuisance else "no"
            judged_at = datetime.fromtimestamp(defect["judged_at"], UTC).isoformat(timespec="seconds")
            if 0 <= x < area[2] and 0 <= y < area[3]:
                rows.append((image_name, x, y, defect["class_name"], nuisance, defect["reviewer"], judged_at))
    (directory / image_name).write_bytes(encode_frame_tiff(images.frame))
    mask_png = encode_mask(np.ascontiguousarray(mask[box_to_slices(area)]))
    (directory / "masks" / f"frame-{frame_id:09}.png").write_bytes(mask_png)
    return rows
