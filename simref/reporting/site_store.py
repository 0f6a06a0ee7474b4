"""Keeps the effective result at each site of a wafer. Sites are spooled to disk, so memory use is bounded."""

import sqlite3
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from simref.analysis.sites import Point
from simref.core.frame import Box
from simref.reporting import site_rules
from simref.reporting.klarf_records import DEFECT_TEST, DefectRecord, Die
from simref.reporting.site_rules import SiteVisit


class Site(msgspec.Struct, frozen=True, array_like=True):
    """One result at one position."""

    die: Die
    records: list[DefectRecord]  # the defects, and then the nuisances
    is_inspected: bool = False
    acquired_at: float | None = None  # POSIX time, as is `result_time`
    result_time: float | None = None
    anchor_um: Point = (0.0, 0.0)  # from the lower left corner of die (0, 0)
    origin_um: Point = (0.0, 0.0)  # the lower left corner of the inspected box, from that of `die`
    size_um: Point = (0.0, 0.0)
    offsets_um: tuple[Point, ...] = ()  # of `records`, from `origin_um`
    is_superseded: bool = False  # if so, it has only the detections that the later frame does not cover
    candidate_id: str | None = None  # of the inspector's defect that the frame shows
    atlas: bytes = b""

    @property
    def area_um2(self) -> float:
        return 0.0 if self.is_superseded else self.size_um[0] * self.size_um[1]

    def describe_visit(self, recipe_name: str = "") -> SiteVisit:
        size_um = self.size_um if self.is_inspected else None
        return SiteVisit(self.anchor_um, size_um, self.is_inspected, recipe_name, self.acquired_at)

    def count_defects(self) -> int:
        return sum(record.test_number == DEFECT_TEST for record in self.records)

    def list_windows(self) -> tuple[Box, ...]:
        return tuple(record.window for record in self.records if record.window)


class SiteStore:
    """Sites by wafer and setup. The caller numbers the wafers and the setups."""

    def __init__(self) -> None:
        self.superseded_count = 0  # inspections only
        self.superseded_defect_count = 0
        self._max_tolerance_um = site_rules.MIN_TOLERANCE_UM
        self._database = sqlite3.connect("")  # an empty name opens a temporary on-disk database
        self._database.executescript(
            "CREATE TABLE sites (wafer, setup, recipe_name, anchor_px, strip, x_um, y_um, is_inspected, site);"
            "CREATE INDEX positions ON sites (wafer, strip, y_um, x_um);"
            "CREATE INDEX sections ON sites (wafer, setup)"
        )

    def close(self) -> None:
        self._database.close()

    def add_site(self, wafer: int, setup: int, recipe_name: str, anchor_px: str, site: Site) -> None:
        """Store `site`, and resolve supersession if the wafer has another result of `recipe_name` there."""
        visit = site.describe_visit(recipe_name)
        self._max_tolerance_um = max(self._max_tolerance_um, *site_rules.compute_tolerances(visit))
        free_row_id = None
        for row_id, stored_visit, stored_site in self._find_sites_at(wafer, anchor_px, visit):
            is_view = site.candidate_id is not None and site.candidate_id == stored_site.candidate_id
            if is_view and site.is_inspected and stored_site.is_inspected:  # views of one defect are not repeats
                is_newer = site.count_defects() > stored_site.count_defects()
            else:
                is_newer = site_rules.supersedes(visit, stored_visit, is_later=True)
            if not is_newer:
                site = self._supersede_site(site, stored_site)
            elif (remainder := self._supersede_site(stored_site, site)).records:
                update = "UPDATE sites SET site = ? WHERE rowid = ?"
                self._database.execute(update, (msgspec.msgpack.encode(remainder), row_id))
            else:
                self._database.execute("DELETE FROM sites WHERE rowid = ?", (row_id,))
                free_row_id = row_id  # reusing it keeps the order in which sites first appeared
        if site.records or not site.is_superseded:
            position = _get_strip(site.anchor_um[0]), *site.anchor_um
            self._database.execute(
                "INSERT INTO sites (rowid, wafer, setup, recipe_name, anchor_px, strip, x_um, y_um, is_inspected, site)"
                " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (
                    free_row_id,
                    wafer,
                    setup,
                    recipe_name,
                    anchor_px,
                    *position,
                    site.is_inspected,
                    msgspec.msgpack.encode(site),
                ),
            )

    def has_uninspected_site(self) -> bool:
        return self._database.execute("SELECT 1 FROM sites WHERE NOT is_inspected").fetchone() is not None

    def list_sections(self) -> list[tuple[int, int, bool]]:
        """Return each (wafer, setup) that has sites, in order of appearance, and whether any site was inspected."""
        query = "SELECT wafer, setup, max(is_inspected) FROM sites GROUP BY wafer, setup ORDER BY min(rowid)"
        return self._database.execute(query).fetchall()

    def read_sites(self, wafer: int, setup: int) -> Iterator[tuple[int, Site]]:
        """Yield each site with its ID."""
        query = "SELECT rowid, site FROM sites WHERE wafer = ? AND setup = ? ORDER BY rowid"
        for row_id, site in self._database.execute(query, (wafer, setup)):
            yield row_id, _SITE_DECODER.decode(site)

    def _find_sites_at(self, wafer: int, anchor_px: str, visit: SiteVisit) -> Iterator[tuple[int, SiteVisit, Site]]:
        (x_um, y_um), radius_um = visit.anchor_um, self._max_tolerance_um
        rows = self._database.execute(
            "SELECT rowid, recipe_name, site FROM sites INDEXED BY positions WHERE wafer = ? AND strip IN (?, ?)"
            " AND y_um BETWEEN ? AND ? AND abs(x_um - ?) <= ? AND anchor_px = ?",
            (
                wafer,
                _get_strip(x_um - radius_um),
                _get_strip(x_um + radius_um),
                y_um - radius_um,
                y_um + radius_um,
                x_um,
                radius_um,
                anchor_px,
            ),
        ).fetchall()
        for row_id, recipe_name, encoded_site in rows:
            stored_site = _SITE_DECODER.decode(encoded_site)
            if site_rules.is_same_inspection(visit, stored_visit := stored_site.describe_visit(recipe_name)):
                yield row_id, stored_visit, stored_site

    def _supersede_site(self, site: Site, later_site: Site) -> Site:
        """Return `site` with only the detections that lie outside its own box once that is moved to `later_site`."""
        visit, later = site.describe_visit(), later_site.describe_visit()
        indices = [
            index for index, offset in enumerate(site.offsets_um) if not site_rules.is_covered(offset, visit, later)
        ]
        remainder = replace(
            site,
            is_superseded=True,
            records=[site.records[index] for index in indices],
            offsets_um=tuple(site.offsets_um[index] for index in indices),
        )
        self.superseded_count += site.is_inspected and not site.is_superseded
        self.superseded_defect_count += site.count_defects() - remainder.count_defects()
        return remainder


_SITE_DECODER = msgspec.msgpack.Decoder(Site)


def _get_strip(x_um: float) -> int:
    """Strips make the index two-dimensional. They are so wide that a site's neighbourhood spans at most two."""
    return int(x_um // (2 * site_rules.MAX_TOLERANCE_UM))
