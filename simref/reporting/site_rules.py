"""Decides whether two results show one site of a wafer, and which of them stands."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from simref.analysis.sites import Point

# A stage does not return to exactly the same position. Frames that are further apart than this are other sites.
TOLERANCE_FRACTION = 0.1  # of the inspected box, along each axis
MIN_TOLERANCE_UM, MAX_TOLERANCE_UM = 1e-4, 50.0


class SiteVisit(NamedTuple):
    """One result, among those of one wafer that have the same anchor pixel."""

    anchor_um: Point  # from the lower left corner of die (0, 0)
    size_um: Point | None  # of the inspected box; None if there is none
    is_inspected: bool
    recipe_name: str  # empty for an `error`
    acquired_at: float | None = None


def compute_tolerances(*visits: SiteVisit) -> Point:
    """Return the tolerance along each axis, from the smallest inspected box."""
    widths, heights = zip(*[visit.size_um for visit in visits if visit.size_um] or [(0.0, 0.0)], strict=True)
    x_um, y_um = (
        min(max(TOLERANCE_FRACTION * min(sides), MIN_TOLERANCE_UM), MAX_TOLERANCE_UM) for sides in (widths, heights)
    )
    return x_um, y_um


def is_same_inspection(first: SiteVisit, second: SiteVisit) -> bool:
    """Return whether only one of the two can stand. A recipe of another name makes another inspection of a site."""
    is_recipe_unknown = any(not (visit.recipe_name or visit.is_inspected) for visit in (first, second))
    axes = zip(first.anchor_um, second.anchor_um, compute_tolerances(first, second), strict=True)
    return (is_recipe_unknown or first.recipe_name == second.recipe_name) and all(
        abs(first_um - second_um) <= tolerance_um for first_um, second_um, tolerance_um in axes
    )


def supersedes(visit: SiteVisit, other: SiteVisit, *, is_later: bool) -> bool:
    """Only an inspection supersedes an inspection. `is_later` decides unless both have an acquisition time."""
    if visit.is_inspected != other.is_inspected:
        return visit.is_inspected
    if visit.recipe_name != other.recipe_name:  # any other result supersedes an `error`
        return bool(visit.recipe_name)
    if visit.acquired_at is None or other.acquired_at is None or visit.acquired_at == other.acquired_at:
        return is_later
    return visit.acquired_at > other.acquired_at


def is_covered(offset_um: Point, visit: SiteVisit, later: SiteVisit) -> bool:
    """Return whether `offset_um`, from the corner of `visit`'s box, is in that box once it is moved to `later`."""
    axes = zip(offset_um, visit.anchor_um, later.anchor_um, visit.size_um or (0.0, 0.0), strict=True)
    return visit.anchor_um == later.anchor_um or all(
        0 <= offset - (later_um - own_um) <= side for offset, own_um, later_um, side in axes
    )


def are_all_revisited(visits: Iterable[SiteVisit], later_visits: Iterable[SiteVisit]) -> bool:
    candidates = sorted(later_visits, key=lambda visit: visit.anchor_um)
    x_values = [visit.anchor_um[0] for visit in candidates]

    def is_revisited(visit: SiteVisit) -> bool:
        x_um = visit.anchor_um[0]
        start, stop = bisect_left(x_values, x_um - MAX_TOLERANCE_UM), bisect_right(x_values, x_um + MAX_TOLERANCE_UM)
        return any(
            abs(other.anchor_um[1] - visit.anchor_um[1]) <= MAX_TOLERANCE_UM and is_same_inspection(visit, other)
            for other in candidates[start:stop]
        )

    return all(map(is_revisited, visits))
