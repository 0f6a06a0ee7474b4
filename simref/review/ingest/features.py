"""Computes each defect's similarity vector, and the close-ups that an `inspect` output lacks."""

import time
from itertools import groupby

import msgspec
import numpy as np

from simref.classification.similarity import compute_similarity_vector
from simref.review.frame_images import read_frame_images
from simref.review.rendering import lacks_close_ups, render_close_ups
from simref.review.store.database import ReviewDatabase
from simref.review.store.defects import get_box
from simref.review.store.disk_space import require_database_space
from simref.review.store.frames import get_frame

DEFECTS_PER_CALL = 50
PIXEL_DELAY_S = 2.0  # a daemon writes the pixels after the result


def discard_stale_features(database: ReviewDatabase) -> None:
    """Delete the stored vectors if this release computes different ones."""
    pixels = (np.arange(64 * 64).reshape(64, 64) % 251).astype(np.uint8)
    probe = compute_similarity_vector(pixels, pixels.T.copy(), None, (24, 24, 16, 16)).astype("<f2")
    with database.begin_write() as connection:
        for (vector,) in connection.execute("DELETE FROM feature_probe RETURNING vector").fetchall():
            if len(vector) != probe.nbytes or not np.allclose(np.frombuffer(vector, "<f2"), probe, atol=0.02):
                connection.execute("DELETE FROM features")
        connection.execute("INSERT INTO feature_probe VALUES (?)", (probe.tobytes(),))


def compute_missing_features(database: ReviewDatabase) -> bool:
    """Process some of the defects that have no vector, oldest first. Return whether there were any."""
    vectors, thumbnails = [], []
    with database.begin_read() as connection:
        defects = connection.execute(
            "SELECT * FROM defects WHERE id > (SELECT coalesce(max(defect_id), 0) FROM features) ORDER BY id LIMIT ?",
            (DEFECTS_PER_CALL,),
        ).fetchall()
        for frame_id, frame_defects in groupby(defects, lambda defect: defect["frame_id"]):
            record = get_frame(connection, frame_id)
            images = read_frame_images(connection, record)
            if (images is None or images.is_preview) and abs(time.time() - record.row["time"]) < PIXEL_DELAY_S:
                break
            for defect in frame_defects:
                vector = b""
                if images:
                    arrays = images.frame.pixels, images.reference, images.mask
                    vector = compute_similarity_vector(*arrays, get_box(defect)).astype("<f2").tobytes()
                vectors.append((vector, defect["id"]))
            if images and lacks_close_ups(record.result, record.thumbnails):
                thumbnails.append((msgspec.msgpack.encode(render_close_ups(images, record.result)), frame_id))
    if vectors:
        require_database_space(database, sum(len(data) for data, _ in (*vectors, *thumbnails)))
        with database.begin_write() as connection:
            connection.executemany("INSERT INTO features (vector, defect_id) VALUES (?, ?)", vectors)
            connection.executemany("UPDATE records SET thumbnails = ? WHERE frame_id = ?", thumbnails)
    return bool(vectors)
