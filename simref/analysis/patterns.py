"""Names the repeaters and clusters of one wafer at one step."""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
import numpy as np

from simref.analysis.clusters import find_clusters
from simref.analysis.repeaters import find_repeaters
from simref.analysis.sites import Point, Site, SiteArrays

# A repeater's default tolerance allows for a stage's error, and for a few pixels at low magnification.
MIN_TOLERANCE_UM, TOLERANCE_IN_FRAME_SIDES = 1.0, 0.01

PatternKind = Literal["repeater", "cluster"]
DefectIndex = tuple[int, int]  # the index of a site, and of a defect within it


class Pattern(msgspec.Struct, frozen=True):
    number: int  # from 1; a KLARF's CLUSTERNUMBER
    kind: PatternKind
    members: tuple[DefectIndex, ...]
    die_count: int
    die: tuple[int, int] | None  # of a cluster's centre
    position_um: Point  # of the centre, within the die
    size_um: Point  # of the members' bounding box: within the die for a repeater, and on the wafer for a cluster

    def describe(self) -> str:
        if self.die is None:
            return f"Repeater in {self.die_count:,} dies, at ({self.position_um[0]:.2f}, {self.position_um[1]:.2f}) µm"
        extent_um = max(self.size_um)
        extent = f"{extent_um / 1000:.1f} mm" if extent_um >= 1000 else f"{extent_um:.1f} µm"
        return f"Cluster of {len(self.members):,} defects, {extent} across, at die ({self.die[0]}, {self.die[1]})"


def find_patterns(sites: Sequence[Site], die_pitch_um: Point, tolerance_um: float | None = None) -> list[Pattern]:
    """Return the repeaters and then the clusters, each largest first. No defect is in two patterns.

    `sites` must include the clean ones, because a pattern is judged against the area that was inspected.
    """
    if sum(len(site.defects_um) for site in sites) < 2:
        return []
    # A canonical order makes the patterns and their numbers independent of the order of `sites`.
    site_order = sorted(range(len(sites)), key=lambda index: (sites[index].die, sites[index].origin_um))
    arrays = SiteArrays.from_sites([sites[index] for index in site_order], die_pitch_um)
    frame_side_um = float(np.sqrt(np.median(arrays.compute_areas())))
    repeaters = find_repeaters(arrays, tolerance_um or max(MIN_TOLERANCE_UM, TOLERANCE_IN_FRAME_SIDES * frame_side_um))
    is_candidate = np.ones(len(arrays.site_indices), bool)
    for members in repeaters:
        is_candidate[members] = False
    groups: dict[PatternKind, list[np.ndarray]] = {
        "repeater": repeaters,
        "cluster": find_clusters(arrays, is_candidate),
    }
    patterns: list[Pattern] = []
    for kind, member_lists in groups.items():
        for members in sorted(member_lists, key=lambda members: (-len(members), members[0])):
            patterns.append(_build_pattern(len(patterns) + 1, kind, members, arrays, site_order))
    return patterns


def map_cluster_numbers(patterns: Iterable[Pattern]) -> dict[DefectIndex, int]:
    return {member: pattern.number for pattern in patterns for member in pattern.members}


def _build_pattern(
    number: int, kind: PatternKind, members: np.ndarray, arrays: SiteArrays, site_order: list[int]
) -> Pattern:
    site_indices = arrays.site_indices[members]
    defect_indices = members - np.searchsorted(arrays.site_indices, site_indices)
    dies, points = arrays.dies[site_indices], arrays.defects_um[members]
    if kind == "repeater":
        die, position_um = None, np.median(points, axis=0)
    else:
        points = points + dies * arrays.die_pitch_um
        die_index, position_um = np.divmod(points.mean(axis=0), arrays.die_pitch_um)
        die = int(die_index[0]), int(die_index[1])
    return Pattern(
        number,
        kind,
        tuple((site_order[site], defect) for site, defect in zip(site_indices, defect_indices.tolist(), strict=True)),
        len(np.unique(dies, axis=0)),
        die,
        tuple(position_um.tolist()),
        tuple(np.ptp(points, axis=0).tolist()),
    )
