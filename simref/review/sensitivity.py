"""Computes which frames another false_alarm_rate would flag, from their stored scores."""

import math
import sqlite3
from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from simref.recipe.tail_model import TailModel

RATES = [float(f"{digit}e{exponent}") for exponent in range(-8, 0) for digit in (1, 2, 5)][:-1]
# For a recipe whose directory is unknown, as multiples of the threshold in force.
SCORE_THRESHOLDS = [3, 2.5, 2, 1.75, 1.5, 1.4, 1.3, 1.2, 1.15, 1.1, 1.05, 1, 0.95, 0.9, 0.85, 0.8]
SAMPLE_LENGTH = 24


class Step(NamedTuple):
    """One position of the slider. Counts are of frames, and changes are relative to the stored verdicts."""

    value: float  # a false_alarm_rate, or a score threshold if the recipe has no tail model
    flagged: int
    gained: int
    lost: int
    gained_misses: int  # gained frames on which a miss was painted
    lost_defects: int  # lost frames with a detection that was judged to be a defect
    lost_nuisances: int  # lost frames whose detections were all judged to be nuisance


class Sensitivity:
    """A stored score is relative to its frame's threshold, which depends on the rate in force and on its area."""

    def __init__(self, connection: sqlite3.Connection, recipe: sqlite3.Row) -> None:
        self._connection = connection
        query = "SELECT * FROM setups WHERE recipe_id = ? AND area_px > 0 ORDER BY id"
        setups = connection.execute(query, (recipe["id"],)).fetchall()
        self.frame_count = sum(setup["frame_count"] for setup in setups)
        self.has_rates = recipe["tail_model"] is not None
        self._thresholds: dict[int, list[float]]  # by setup, for each of `values`; descending
        if self.has_rates:
            tail = msgspec.json.decode(recipe["tail_model"], type=TailModel)
            rates = {setup["id"]: setup["false_alarm_rate"] or recipe["false_alarm_rate"] for setup in setups}
            self.current_value = next(reversed(rates.values()), recipe["false_alarm_rate"])
            self.values = sorted({*RATES, self.current_value})
            self._thresholds = {}
            for setup in setups:
                in_force = tail.compute_threshold(setup["area_px"], rates[setup["id"]])
                thresholds = (tail.compute_threshold(setup["area_px"], rate) for rate in self.values)
                self._thresholds[setup["id"]] = [threshold / in_force for threshold in thresholds]
        else:
            self.current_value, self.values = 1.0, SCORE_THRESHOLDS
            self._thresholds = {setup["id"]: SCORE_THRESHOLDS for setup in setups}

    def find_step_index(self, value: float | None) -> int:
        value = value or self.current_value
        return min(range(len(self.values)), key=lambda index: abs(math.log(self.values[index] / value)))

    def compute_steps(self) -> list[Step]:
        counts = np.zeros((len(self.values), len(Step._fields) - 1), np.int64)
        query = "SELECT count(*) FROM frames WHERE is_current AND setup_id = ? AND score > ? AND score <= ?"
        for setup_id, thresholds in self._thresholds.items():
            # Each range is counted once, so the cost is one pass over the index above the lowest threshold.
            bounds = sorted({*thresholds, 1.0, math.inf})
            range_counts = [
                self._connection.execute(query, (setup_id, *pair)).fetchone()[0] for pair in pairwise(bounds)
            ]
            *flagged, flagged_now = (sum(range_counts[bisect_left(bounds, bound) :]) for bound in [*thresholds, 1.0])
            changes = np.subtract(flagged, flagged_now)
            counts[:, :3] += np.column_stack([flagged, changes.clip(0), (-changes).clip(0)])
        for setup_id, score, has_miss, has_defect, is_all_nuisance in self._connection.execute(
            "SELECT setup_id, frames.score, max(defects.score IS NULL AND NOT is_nuisance),"
            " max(judgement_id IS NOT NULL AND NOT is_nuisance), min(is_nuisance)"
            " FROM frames JOIN defects ON frame_id = frames.id WHERE defects.is_current AND frames.score IS NOT NULL"
            " AND frames.id IN (SELECT frame_id FROM defects WHERE judgement_id IS NOT NULL) GROUP BY frames.id"
        ):
            if setup_id in self._thresholds:
                is_flagged = score > np.array(self._thresholds[setup_id])
                if score <= 1:
                    counts[:, 3] += is_flagged * has_miss
                else:
                    counts[:, 4:] += np.outer(~is_flagged, [has_defect, is_all_nuisance])
        return [Step(value, *row) for value, row in zip(self.values, counts.tolist(), strict=True)]

    def list_changed_frames(self, step_index: int, *, is_gained: bool) -> list[sqlite3.Row]:
        """Return the highest-scoring frames that the step gains or loses. Those with pixels come first."""
        frames: list[sqlite3.Row] = []
        for setup_id, thresholds in self._thresholds.items():
            bounds = (thresholds[step_index], 1.0) if is_gained else (1.0, thresholds[step_index])
            frames += self._connection.execute(
                "SELECT id, score, has_pixels FROM frames WHERE is_current AND setup_id = ?"
                " AND score > ? AND score <= ? ORDER BY score DESC LIMIT ?",
                (setup_id, *bounds, 10 * SAMPLE_LENGTH),
            )
        return sorted(frames, key=lambda frame: (not frame["has_pixels"], -frame["score"]))[:SAMPLE_LENGTH]
