"""Runs `simref.analysis` on the wafers that have changed, and stores what it finds."""

import sqlite3
from collections import defaultdict

from msgspec.structs import replace

from simref.analysis.excursions import BASELINE_HORIZON, MIN_BASELINE_LENGTH, WaferCount, find_excursions
from simref.analysis.patterns import Pattern, find_patterns
from simref.analysis.sites import Site
from simref.review.store.database import JSON_LIST, ReviewDatabase, encode_list
from simref.review.store.geometry import decode_geometry
from simref.review.store.wafers import UNATTRIBUTED_FRAMES, compute_exposure

MAX_WAFERS_PER_CALL = 10


def analyse_changed_wafers(database: ReviewDatabase) -> bool:
    """Analyse some of the stale wafers, newest first. Return whether there were any."""
    with database.begin_read() as connection:
        query = "SELECT * FROM wafers WHERE revision != analysed_revision ORDER BY last_time DESC LIMIT ?"
        wafers = connection.execute(query, (MAX_WAFERS_PER_CALL,)).fetchall()
    if not wafers:
        return False
    for wafer in wafers:
        _refresh_patterns(database, wafer)
    for step in {wafer["step"] for wafer in wafers}:
        _refresh_excursions(database, step, {wafer["id"] for wafer in wafers})
    _refresh_unattributed_counts(database)
    with database.begin_write() as connection:
        query = "UPDATE wafers SET analysed_revision = ? WHERE id = ?"
        connection.executemany(query, [(wafer["revision"], wafer["id"]) for wafer in wafers])
    return True


def _refresh_patterns(database: ReviewDatabase, wafer: sqlite3.Row) -> None:
    if (geometry := decode_geometry(wafer["geometry"])) is None:
        return
    with database.begin_read() as connection:
        query = "SELECT id, pattern_number FROM defects WHERE wafer_id = ? AND pattern_number IS NOT NULL"
        old_numbers = dict(connection.execute(query, (wafer["id"],)).fetchall())
        inspections = _read_inspections(connection, wafer["id"]) if wafer["defect_count"] else []
    numbers: dict[int, int | None] = dict.fromkeys(old_numbers)
    patterns: list[Pattern] = []
    for sites, defect_ids in inspections:  # each has its own KLARF, in which the numbers start from 1
        for pattern in find_patterns(sites, geometry.die_pitch_um):
            patterns.append(replace(pattern, number=len(patterns) + 1))
            numbers |= {defect_ids[site][defect]: len(patterns) for site, defect in pattern.members}
    with database.begin_write() as connection:
        connection.execute("DELETE FROM patterns WHERE wafer_id = ?", (wafer["id"],))
        connection.executemany(
            "INSERT INTO patterns VALUES (?, ?, ?, ?, ?)",
            [(wafer["id"], item.number, item.kind, len(item.members), item.describe()) for item in patterns],
        )
        connection.executemany(
            "UPDATE defects SET pattern_number = ? WHERE id = ?",
            [(number, defect_id) for defect_id, number in numbers.items() if old_numbers.get(defect_id) != number],
        )


def _read_inspections(connection: sqlite3.Connection, wafer_id: int) -> list[tuple[list[Site], list[list[int]]]]:
    """For each recipe name, return the wafer's sites, with the defects as reviewed, and each site's defect ids."""
    defects_by_frame = defaultdict(list)
    for frame_id, *defect in connection.execute(
        "SELECT frame_id, id, x_um, y_um FROM defects WHERE wafer_id = ? AND is_current AND NOT is_nuisance",
        (wafer_id,),
    ):
        defects_by_frame[frame_id].append(defect)
    recipe_names = dict(connection.execute("SELECT setups.id, name FROM setups JOIN recipes ON recipes.id = recipe_id"))
    inspections: dict[str, tuple[list[Site], list[list[int]]]] = defaultdict(lambda: ([], []))
    for frame_id, setup_id, die_x, die_y, left, bottom, width, height in connection.execute(
        "SELECT id, setup_id, die_x, die_y, left_um, bottom_um, width_um, height_um FROM frames"
        f" WHERE wafer_id = ? AND (is_current OR id IN {JSON_LIST}) AND left_um IS NOT NULL",
        (wafer_id, encode_list(defects_by_frame)),
    ):
        defects = defects_by_frame.get(frame_id, [])
        sites, defect_ids = inspections[recipe_names.get(setup_id, "")]
        sites.append(Site((die_x, die_y), (left, bottom), (width, height), tuple((x, y) for _, x, y in defects)))
        defect_ids.append([defect[0] for defect in defects])
    return [inspections[name] for name in sorted(inspections)]


def _refresh_excursions(database: ReviewDatabase, step: str, changed_ids: set[int]) -> None:
    """A series is the wafers of one step and device, whose densities have the same unit."""
    series = defaultdict(list)
    with database.begin_read() as connection:
        for wafer in connection.execute(
            "SELECT id, defect_count, inspected_count, area_um2, json_extract(geometry, '$.device') AS device"
            " FROM wafers WHERE step = ? ORDER BY first_time, id",
            (step,),
        ):
            exposure, unit = compute_exposure(wafer)
            series[wafer["device"] or "", unit].append((wafer["id"], WaferCount(wafer["defect_count"], exposure)))
    updates = []
    for wafers in series.values():
        changed = [index for index, (wafer_id, _) in enumerate(wafers) if wafer_id in changed_ids]
        if changed:
            # A wafer is in the baseline of a few wafers before it, and of BASELINE_HORIZON after it.
            first, stop = max(changed[0] - MIN_BASELINE_LENGTH, 0), changed[-1] + BASELINE_HORIZON + 1
            start = max(first - 2 * BASELINE_HORIZON, 0)
            points = find_excursions([count for _, count in wafers[start:stop]])[first - start :]
            updates += [(*point[1:], wafer[0]) for point, wafer in zip(points, wafers[first:stop], strict=True)]
    with database.begin_write() as connection:
        connection.executemany("UPDATE wafers SET centre = ?, upper_limit = ?, excursion = ? WHERE id = ?", updates)


def _refresh_unattributed_counts(database: ReviewDatabase) -> None:
    with database.begin_read() as connection:
        query = f"SELECT wafer_runs.wafer_id, sum(frame_count) FROM {UNATTRIBUTED_FRAMES} GROUP BY 1"
        counts = dict(connection.execute(query).fetchall())
        old_counts = dict(connection.execute("SELECT id, unattributed_count FROM wafers WHERE unattributed_count"))
    if counts != old_counts:
        with database.begin_write() as connection:
            query = "UPDATE wafers SET unattributed_count = ? WHERE id = ?"
            connection.executemany(query, [(counts.get(wafer_id, 0), wafer_id) for wafer_id in counts | old_counts])
