"""Orders defects by their similarity to one of them."""

from typing import NamedTuple

import numpy as np

from simref.classification.similarity import SIMILARITY_LENGTH
from simref.core.errors import SimrefError
from simref.review.store.database import ReviewDatabase

ROWS_PER_LOAD = 20_000
MAX_VECTOR_COUNT = 500_000  # bounds the memory use; the newest are kept


class _Vectors(NamedTuple):
    defect_ids: np.ndarray  # ascending
    matrix: np.ndarray  # (at least len(defect_ids), SIMILARITY_LENGTH)


class SimilarityIndex:
    """`load_new_vectors` is for one thread. Any thread may call `sort_defects`."""

    def __init__(self) -> None:
        self._vectors = _Vectors(np.empty(0, np.int64), np.empty((0, SIMILARITY_LENGTH), np.float32))
        self._last_feature_id = 0

    def load_new_vectors(self, database: ReviewDatabase) -> bool:
        """Return whether there may be more to load."""
        with database.begin_read() as connection:
            query = "SELECT id, defect_id, vector FROM features WHERE id > ? ORDER BY id LIMIT ?"
            rows = connection.execute(query, (self._last_feature_id, ROWS_PER_LOAD)).fetchall()
        if usable := [row for row in rows if len(row["vector"]) == 2 * SIMILARITY_LENGTH]:
            defect_ids, matrix = self._vectors
            if len(defect_ids) + len(usable) > len(matrix):  # a reader may be using the old matrix
                kept = matrix[: len(defect_ids)][-MAX_VECTOR_COUNT:]
                defect_ids = defect_ids[-MAX_VECTOR_COUNT:]
                matrix = np.vstack([kept, np.zeros((len(kept) // 4 + len(usable), SIMILARITY_LENGTH), np.float32)])
            vectors = np.frombuffer(b"".join(row["vector"] for row in usable), "<f2").reshape(len(usable), -1)
            matrix[len(defect_ids) : len(defect_ids) + len(usable)] = vectors
            self._vectors = _Vectors(np.append(defect_ids, [row["defect_id"] for row in usable]), matrix)
        self._last_feature_id = rows[-1]["id"] if rows else self._last_feature_id
        return len(rows) == ROWS_PER_LOAD

    def sort_defects(self, defect_ids: list[int], example_id: int) -> list[int]:
        """Return `defect_ids`, most similar first. Those without a vector come last."""
        known_ids, matrix = self._vectors
        example_index = np.searchsorted(known_ids, example_id)
        if example_index == len(known_ids) or known_ids[example_index] != example_id:
            raise SimrefError(f"defect {example_id} cannot be compared: it has no stored pixels, or is not indexed yet")
        ids = np.array(defect_ids, np.int64)
        indices = np.minimum(np.searchsorted(known_ids, ids), len(known_ids) - 1)
        similarities = np.where(known_ids[indices] == ids, (matrix @ matrix[example_index])[indices], -np.inf)
        similarities[ids == example_id] = np.inf
        return ids[np.argsort(-similarities, kind="stable")].tolist()
