"""Records and undoes judgements. Each is committed, with the pixels that it rests on, before it is acknowledged."""

import sqlite3
import time
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

import cv2
import msgspec
import numpy as np

from simref.core.care_areas import box_to_slices
from simref.core.errors import SimrefError
from simref.core.result import Defect
from simref.core.wafer_context import find_wafer_location
from simref.reporting.thumbnails import encode_mask
from simref.review.frame_images import read_frame_images, retain_frames
from simref.review.store.classes import ReviewClass, list_classes, validate_name
from simref.review.store.database import JSON_LIST, NotFoundError, ReviewDatabase, encode_list, fetch_row
from simref.review.store.defect_rows import insert_defect
from simref.review.store.defects import get_defects
from simref.review.store.frames import get_frame

MAX_DEFECTS_PER_ACTION = 5000
MAX_REVIEWER_LENGTH = 64
SUBPIXEL_BITS = 4

Coordinate = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]


class Stroke(msgspec.Struct, frozen=True):
    """A brush stroke, in frame pixels from the top left corner of the first pixel."""

    radius: Annotated[float, msgspec.Meta(ge=0.5, le=2000)]
    points: Annotated[list[tuple[Coordinate, Coordinate]], msgspec.Meta(min_length=1, max_length=10_000)]


class ActionOutcome(NamedTuple):
    action_id: int
    defect_ids: list[int]
    overruled_reviewers: tuple[str, ...] = ()  # whose differing judgements the action replaced
    frames_without_pixels: int = 0  # these cannot become labels


def judge_defects(
    database: ReviewDatabase, reviewer: str, defect_ids: Sequence[int], class_name: str | None
) -> ActionOutcome:
    """Give the defects a class. With None, accept the class that each has."""
    reviewer, ids = validate_reviewer(reviewer), list(dict.fromkeys(defect_ids))
    if not 0 < len(ids) <= MAX_DEFECTS_PER_ACTION:
        raise SimrefError(f"{len(ids):,} defects are selected; select from 1 to {MAX_DEFECTS_PER_ACTION:,} at a time")
    with database.begin_read() as connection:
        chosen = None if class_name is None else _get_class(connection, class_name)
        frame_ids = {defect["frame_id"] for defect in _get_judgeable_defects(connection, ids)}
    frames_without_pixels = retain_frames(database, frame_ids)
    with database.begin_write() as connection:
        action_id = _insert_action(connection, reviewer, "classify" if chosen else "accept")
        overruled = set()
        for defect in _get_judgeable_defects(connection, ids):
            present = defect["class_name"], defect["is_nuisance"]
            judged = (chosen.name, chosen.is_nuisance) if chosen else present
            connection.execute(
                "INSERT INTO judgements VALUES (NULL, ?, ?, ?, ?, NULL)", (action_id, defect["id"], *judged)
            )
            if judged != present and defect["reviewer"] not in (None, reviewer):
                overruled.add(defect["reviewer"])
        _apply_judgements(connection, ids)
    return ActionOutcome(action_id, ids, tuple(sorted(overruled)), frames_without_pixels)


def paint_miss(
    database: ReviewDatabase, reviewer: str, frame_id: int, strokes: Iterable[Stroke], class_name: str
) -> ActionOutcome:
    """Add the area under `strokes` to the frame, as one defect."""
    reviewer = validate_reviewer(reviewer)
    with database.begin_read() as connection:
        chosen, record = _get_class(connection, class_name), get_frame(connection, frame_id)
        images = read_frame_images(connection, record)
    if chosen.is_nuisance:
        raise SimrefError(f"{chosen.name!r} is a nuisance class, but a miss is a defect; choose another class")
    if images is None or images.is_preview:
        raise SimrefError(f"the pixels of frame {frame_id} are not stored, so a miss cannot be painted on it")
    mask = _rasterise_strokes(strokes, images.frame.pixels.shape[:2])
    if not mask.any():
        raise SimrefError("the strokes lie outside the frame; paint over the defect")
    frames_without_pixels = retain_frames(database, [frame_id])
    left, top, width, height = cv2.boundingRect(mask)
    box = left, top, width, height
    box_mask = np.ascontiguousarray(mask[box_to_slices(box)])
    centre_y, centre_x = (round(float(indices.mean()), 2) for indices in np.nonzero(box_mask))
    with database.begin_write() as connection:
        record = get_frame(connection, frame_id)
        query = "SELECT coalesce(max(number), 0) + 1 FROM defects WHERE frame_id = ?"
        (number,) = connection.execute(query, (frame_id,)).fetchone()
        defect = Defect(left + centre_x, top + centre_y, box, int(np.count_nonzero(box_mask)), 0.0, id=number)
        location = find_wafer_location(record.result.context)
        defect_id = insert_defect(connection, record.row, record.result, location, defect, is_painted=True)
        action_id = _insert_action(connection, reviewer, "paint")
        query = "INSERT INTO judgements VALUES (NULL, ?, ?, ?, 0, ?)"
        connection.execute(query, (action_id, defect_id, chosen.name, encode_mask(box_mask)))
        _apply_judgements(connection, [defect_id])
    return ActionOutcome(action_id, [defect_id], frames_without_pixels=frames_without_pixels)


def undo_action(database: ReviewDatabase, reviewer: str, action_id: int) -> ActionOutcome:
    """Retract an action. Later judgements stand, but undoing a painting removes its defect. The log keeps both."""
    reviewer = validate_reviewer(reviewer)
    with database.begin_write() as connection:
        fetch_row(connection, "action", "SELECT 1 FROM actions WHERE id = ?", action_id)
        query = "UPDATE actions SET undone_by = ?, undone_at = ? WHERE id = ? AND undone_at IS NULL"
        connection.execute(query, (reviewer, time.time(), action_id))
        ids = [
            row[0] for row in connection.execute("SELECT defect_id FROM judgements WHERE action_id = ?", (action_id,))
        ]
        _apply_judgements(connection, ids)
    return ActionOutcome(action_id, ids)


def validate_reviewer(reviewer: str) -> str:
    return validate_name("reviewer's name", reviewer, MAX_REVIEWER_LENGTH)


def _get_class(connection: sqlite3.Connection, class_name: str) -> ReviewClass:
    if chosen := list_classes(connection).get(class_name):
        return chosen
    raise SimrefError(f"there is no class {class_name[:100]!r}; add it first")


def _get_judgeable_defects(connection: sqlite3.Connection, defect_ids: list[int]) -> list[sqlite3.Row]:
    defects = [row for row in get_defects(connection, defect_ids) if row["score"] is not None or row["judgement_id"]]
    if missing_ids := set(defect_ids) - {defect["id"] for defect in defects}:
        raise NotFoundError(f"there is no defect {min(missing_ids)}, so nothing was judged; reload the page")
    return defects


def _insert_action(connection: sqlite3.Connection, reviewer: str, kind: str) -> int:
    query = "INSERT INTO actions (reviewer, time, kind) VALUES (?, ?, ?)"
    return connection.execute(query, (reviewer, time.time(), kind)).lastrowid or 0


def _apply_judgements(connection: sqlite3.Connection, defect_ids: list[int]) -> None:
    """Derive the defects' classes from the log."""
    standing = (
        "FROM judgements JOIN actions ON actions.id = action_id WHERE defect_id = defects.id AND undone_at IS NULL"
    )
    connection.execute(
        f"""
        UPDATE defects SET
            judgement_id = latest.judgement_id,
            class_name = coalesce(judgements.class_name, automatic_class),
            is_nuisance = coalesce(judgements.is_nuisance, automatic_nuisance),
            is_current = is_current AND (score IS NOT NULL OR latest.judgement_id IS NOT NULL)
        FROM (
            SELECT id, iif(
                score IS NOT NULL OR EXISTS (SELECT 1 {standing} AND kind = 'paint'),
                (SELECT max(judgements.id) {standing}),
                NULL
            ) AS judgement_id
            FROM defects WHERE id IN {JSON_LIST}
        ) AS latest LEFT JOIN judgements ON judgements.id = latest.judgement_id
        WHERE defects.id = latest.id
        """,
        (encode_list(defect_ids),),
    )


def _rasterise_strokes(strokes: Iterable[Stroke], shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape, np.uint8)
    for stroke in strokes:
        # OpenCV's coordinates refer to pixel centres. A repeated point makes a click a dot.
        points = np.round((np.array([stroke.points[0], *stroke.points]) - 0.5) * 2**SUBPIXEL_BITS).astype(np.int32)
        cv2.polylines(mask, [points], False, (255,), round(2 * stroke.radius), cv2.LINE_8, SUBPIXEL_BITS)
    return mask
