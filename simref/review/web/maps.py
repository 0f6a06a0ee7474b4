"""Lays out wafer maps and die maps. Their SVG coordinates are millimetres, with y downwards."""

import math
import sqlite3
from collections import defaultdict
from typing import Literal, NamedTuple

from simref.core.errors import SimrefError
from simref.review.store.defects import count_defects_by_die, list_defect_positions
from simref.review.store.geometry import WaferGeometry, decode_geometry
from simref.review.store.wafers import list_dies

MAX_POINT_COUNT = 10_000
MAX_GRID_LINE_COUNT = 400
MAX_DIE_COUNT = 20_000  # more dies than this are smaller than a pixel
HEAT_LEVEL_COUNT = 5

Stacking = Literal["wafer", "die"]


class PointLayer(NamedTuple):
    class_name: str
    pattern_number: int | None
    pattern_kind: str | None
    path: str
    defect_ids: str  # of the path's points, separated by spaces


class DieCell(NamedTuple):
    die: tuple[int, int]
    x: float
    y: float
    style: str  # a CSS class
    defect_count: int
    inspected_count: int
    uninspected_count: int


class WaferMap(NamedTuple):
    stacking: Stacking
    view_box: tuple[float, float, float, float]
    outline: str
    grid: str
    die_size: tuple[float, float]
    dies: list[DieCell]
    layers: list[PointLayer]
    wafer_ids: list[int]  # those that have the map's geometry
    point_count: int
    defect_count: int
    is_to_scale: bool  # False if the frames give only their dies

    def trace_dies(self) -> dict[str, str]:
        """Return one path for the dies of each style."""
        paths: dict[str, str] = defaultdict(str)
        width, height = self.die_size
        for cell in self.dies:
            paths[cell.style] += f"M{cell.x:g} {cell.y:g}h{width:g}v{height:g}h{-width:g}z"
        return paths


def build_wafer_map(
    connection: sqlite3.Connection,
    wafers: list[sqlite3.Row],
    stacking: Stacking = "wafer",
    max_point_count: int = MAX_POINT_COUNT,
) -> WaferMap | None:
    """Stack the `wafers` that have the die grid of the first. Return None if no frame has a die."""
    geometries = {wafer["id"]: decode_geometry(wafer["geometry"]) for wafer in wafers}
    geometry = next(filter(None, geometries.values()), None)
    wafer_ids = [key for key, other in geometries.items() if _get_grid(other) == _get_grid(geometry)]
    if not (dies := list_dies(connection, wafer_ids)):
        return None
    if geometry is None and stacking == "die":
        raise SimrefError("these frames have no x_um, y_um and die pitch, so they cannot be stacked by die")
    defect_counts = count_defects_by_die(connection, wafer_ids)
    points = list_defect_positions(connection, wafer_ids, max_point_count) if geometry else []
    is_to_scale, geometry = geometry is not None, geometry or _fit_geometry(dies)
    width, height = (pitch / 1000 for pitch in geometry.die_pitch_um)
    if stacking == "die":
        margin = 0.04 * max(width, height)
        view_box = -margin, -height - margin, width + 2 * margin, height + 2 * margin
        outline, grid, cells = f"M0 0h{width}v{-height}H0z", "", []
    else:
        cells = _build_die_cells(dies[:MAX_DIE_COUNT], defect_counts, geometry)
        # A wrong wafer centre puts dies outside the outline, and they must stay in view.
        extents = [max(abs(cell.x + width / 2) + width / 2, abs(cell.y + height / 2) + height / 2) for cell in cells]
        radius = 1.02 * max(geometry.diameter_mm / 2, *extents)
        view_box, outline, grid = (
            (-radius, -radius, 2 * radius, 2 * radius),
            _trace_outline(geometry),
            _trace_grid(geometry),
        )
    layers = _build_point_layers(points, geometry, stacking)
    point_count, defect_count = sum(point["x_um"] is not None for point in points), sum(defect_counts.values())
    return WaferMap(
        stacking,
        view_box,
        outline,
        grid,
        (width, height),
        cells,
        layers,
        wafer_ids,
        point_count,
        defect_count,
        is_to_scale,
    )


def _get_grid(geometry: WaferGeometry | None) -> tuple | None:
    return (geometry.die_pitch_um, geometry.centre_um, geometry.diameter_mm) if geometry else None


def _fit_geometry(dies: list[sqlite3.Row]) -> WaferGeometry:
    """Return a geometry of square dies that fill a nominal wafer."""
    x_indices, y_indices = [die["die_x"] for die in dies], [die["die_y"] for die in dies]
    centre_x, centre_y = ((min(indices) + max(indices) + 1) / 2 for indices in (x_indices, y_indices))
    radius = max(math.hypot(x + 0.5 - centre_x, y + 0.5 - centre_y) for x, y in zip(x_indices, y_indices, strict=True))
    pitch_um = 150_000 / max(radius + 1, 4)
    return WaferGeometry((pitch_um, pitch_um), (centre_x * pitch_um, centre_y * pitch_um), 300, "NOTCH", "")


def _trace_outline(geometry: WaferGeometry) -> str:
    radius = geometry.diameter_mm / 2
    # A real notch is 1 mm deep, which would not be visible.
    half_width = radius * (0.33 if geometry.orientation_mark == "FLAT" else 0.03)
    y = math.sqrt(radius**2 - half_width**2)
    mark = "" if geometry.orientation_mark == "FLAT" else f"L0 {y - 1.3 * half_width:.3f}"
    return f"M{half_width:.3f} {y:.3f}A{radius} {radius} 0 1 0 {-half_width:.3f} {y:.3f}{mark}z"


def _trace_grid(geometry: WaferGeometry) -> str:
    radius, segments = geometry.diameter_mm / 2, []
    for axis, (pitch_um, centre_um) in enumerate(zip(geometry.die_pitch_um, geometry.centre_um, strict=True)):
        indices = range(
            math.ceil((centre_um - 1000 * radius) / pitch_um), math.ceil((centre_um + 1000 * radius) / pitch_um)
        )
        for index in indices if len(indices) <= MAX_GRID_LINE_COUNT else ():
            offset = (index * pitch_um - centre_um) / 1000
            half = math.sqrt(max(radius**2 - offset**2, 0))
            segments.append(
                f"M{-half:.2f} {-offset:.3f}H{half:.2f}" if axis else f"M{offset:.3f} {-half:.2f}V{half:.2f}"
            )
    return "".join(segments)


def _build_die_cells(
    dies: list[sqlite3.Row], defect_counts: dict[tuple[int, int], int], geometry: WaferGeometry
) -> list[DieCell]:
    (pitch_x, pitch_y), (centre_x, centre_y) = geometry.die_pitch_um, geometry.centre_um
    log_highest = math.log(max(HEAT_LEVEL_COUNT, *defect_counts.values(), 0))
    cells = []
    for x, y, inspected_count, uninspected_count in dies:
        count = defect_counts.get((x, y), 0)
        level = 1 + int((HEAT_LEVEL_COUNT - 1) * math.log(count) / log_highest) if count else 0
        style = f"heat-{level}" + (" uninspected" if uninspected_count else "")
        left, top = round((x * pitch_x - centre_x) / 1000, 3), round((centre_y - (y + 1) * pitch_y) / 1000, 3)
        cells.append(DieCell((x, y), left, top, style, count, inspected_count, uninspected_count))
    return sorted(cells, key=lambda cell: cell.uninspected_count > 0)  # their borders are drawn last


def _build_point_layers(points: list[sqlite3.Row], geometry: WaferGeometry, stacking: Stacking) -> list[PointLayer]:
    (pitch_x, pitch_y), (centre_x, centre_y) = geometry.die_pitch_um, geometry.centre_um
    groups = defaultdict(list)
    for defect_id, class_name, pattern_number, pattern_kind, die_x, die_y, x_um, y_um in points:
        if x_um is not None:
            if stacking == "die":
                x_um, y_um = x_um % pitch_x, y_um % pitch_y
            else:
                x_um, y_um = x_um + die_x * pitch_x - centre_x, y_um + die_y * pitch_y - centre_y
            segment = f"M{x_um / 1000:.5f} {-y_um / 1000:.5f}h0"
            groups[class_name, pattern_number, pattern_kind].append((segment, str(defect_id)))
    return [
        PointLayer(*key, "".join(segment for segment, _ in items), " ".join(defect_id for _, defect_id in items))
        for key, items in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]
