"""The position of a frame and of its defects on the wafer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np

from simref.core.result import Result
from simref.core.wafer_context import WaferLocation

Point = tuple[float, float]


class Site(msgspec.Struct, frozen=True, array_like=True):
    """One inspected frame. Positions are in µm from its die's lower left corner, and may lie beyond that die."""

    die: tuple[int, int]
    origin_um: Point  # the lower left corner of the inspected box
    size_um: Point
    defects_um: tuple[Point, ...] = ()


def locate_pixel(
    location: WaferLocation, x_px: float, y_px: float, pixel_size_um: float, pixel_height_um: float
) -> Point:
    """Return the position of a pixel's centre, in µm from the lower left corner of the frame's die."""
    # The frame's y axis points down, and the die's points up.
    return (
        location.x_um + (x_px + 0.5 - location.anchor_x_px) * pixel_size_um,
        location.y_um - (y_px + 0.5 - location.anchor_y_px) * pixel_height_um,
    )


def build_site(result: Result, location: WaferLocation) -> Site | None:
    """Return None unless `result` is an inspection with a known pixel size."""
    if not (result.is_inspected and result.inspected and result.pixel_size_nm and result.pixel_size_nm > 0):
        return None
    scale = result.pixel_size_nm / 1000, (result.pixel_height_nm or result.pixel_size_nm) / 1000
    left, top, width, height = result.inspected
    return Site(
        (location.die_x, location.die_y),
        locate_pixel(location, left - 0.5, top + height - 0.5, *scale),
        (width * scale[0], height * scale[1]),
        tuple(locate_pixel(location, defect.x, defect.y, *scale) for defect in result.defects),
    )


@dataclass(frozen=True, slots=True)
class SiteArrays:
    """A wafer's S sites and D defects. Each site belongs to the die that contains its centre."""

    die_pitch_um: np.ndarray  # (2,)
    dies: np.ndarray  # (S, 2)
    boxes_um: np.ndarray  # (S, 4): left, bottom, right and top, within the die
    defects_um: np.ndarray  # (D, 2), within the die
    site_indices: np.ndarray  # (D,), ascending

    @classmethod
    def from_sites(cls, sites: Sequence[Site], die_pitch_um: Point) -> Self:
        values = np.array([(*site.die, *site.origin_um, *site.size_um) for site in sites], float).reshape(-1, 6)
        pitch, (dies, origins, sizes) = np.array(die_pitch_um, float), np.hsplit(values, 3)
        die_offsets = np.floor((origins + sizes / 2) / pitch)
        origins = origins - die_offsets * pitch
        site_indices = np.repeat(np.arange(len(sites)), [len(site.defects_um) for site in sites])
        defects_um = np.array([point for site in sites for point in site.defects_um], float).reshape(-1, 2)
        return cls(
            pitch,
            (dies + die_offsets).astype(np.int64),
            np.hstack([origins, origins + sizes]),
            defects_um - die_offsets[site_indices] * pitch,
            site_indices,
        )

    def compute_areas(self) -> np.ndarray:
        return (self.boxes_um[:, 2:] - self.boxes_um[:, :2]).prod(axis=1)

    def compute_wafer_centres(self) -> np.ndarray:
        """Return each site's centre, from the lower left corner of die (0, 0): (S, 2)."""
        return self.dies * self.die_pitch_um + (self.boxes_um[:, :2] + self.boxes_um[:, 2:]) / 2
