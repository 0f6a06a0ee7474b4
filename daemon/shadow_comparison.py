"""Compares a candidate recipe's result for a frame with the published one."""

from collections.abc import Sequence

import numpy as np

from simref.core.result import Defect, Result
from simref.journal.shadow_log import RecipeOutcome, Reclassification, ShadowDifference

MATCH_MARGIN_PX = 8  # two recipes outline one defect differently


def find_difference(serving: Result, candidate: Result) -> ShadowDifference | None:
    """Return None if the results have the same verdict, defects and classes. Scores and outlines may differ.

    A defect that becomes a nuisance is lost, and a nuisance that becomes a defect is gained.
    """
    assert serving.result_seq and serving.time
    serving_matches = _match_defects(serving.defects, candidate.defects)
    candidate_matches = _match_defects(candidate.defects, serving.defects)
    difference = ShadowDifference(
        result_seq=serving.result_seq,
        time=serving.time,
        frame_id=serving.frame_id,
        serving=_summarise_result(serving),
        candidate=_summarise_result(candidate),
        gained=[defect for defect, match in candidate_matches if match is None],
        lost=[defect for defect, match in serving_matches if match is None],
        reclassified=[
            Reclassification(defect, match)
            for defect, match in serving_matches
            # A recipe's first classes would otherwise make every defective frame differ.
            if match and defect.class_name not in (None, match.class_name)
        ],
    )
    differs = serving.verdict != candidate.verdict or difference.gained or difference.lost or difference.reclassified
    return difference if differs else None


def _summarise_result(result: Result) -> RecipeOutcome:
    recipe = result.recipe or {"name": "", "sha256": ""}
    return RecipeOutcome(recipe["name"], recipe["sha256"], result.verdict, result.score, result.reason)


def _match_defects(defects: Sequence[Defect], others: Sequence[Defect]) -> list[tuple[Defect, Defect | None]]:
    """Pair each of `defects` with the nearest of the `others` whose box is within MATCH_MARGIN_PX of its own."""
    boxes = np.array([other.box for other in others]).reshape(-1, 4)
    starts, stops = boxes[:, :2] - MATCH_MARGIN_PX, boxes[:, :2] + boxes[:, 2:] + MATCH_MARGIN_PX

    def find_match(defect: Defect) -> Defect | None:
        x, y, width, height = defect.box
        indices = np.flatnonzero(((starts < (x + width, y + height)) & (stops > (x, y))).all(axis=1))
        matches = (others[index] for index in indices.tolist())
        return min(matches, key=lambda other: (other.x - defect.x) ** 2 + (other.y - defect.y) ** 2, default=None)

    return [(defect, find_match(defect)) for defect in defects]
