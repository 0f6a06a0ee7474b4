"""Locates results on their wafers, and finds the patterns among their defects, for the report and the KLARF."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from simref.analysis import sites as analysis
from simref.analysis.patterns import Pattern, find_patterns, map_cluster_numbers
from simref.core.context_keys import check_context_keys
from simref.core.errors import SimrefError
from simref.core.result import UNKNOWN_CLASS, Result
from simref.core.wafer_context import WaferKey, WaferLocation, parse_wafer_key, parse_wafer_location
from simref.reporting.class_numbers import NOT_INSPECTED, UNCLASSIFIED
from simref.reporting.klarf_records import (
    DEFECT_TEST,
    GAP_TEST,
    NUISANCE_TEST,
    DefectRecord,
    Die,
    LotHeader,
    Setup,
    WaferHeader,
    split_position,
)
from simref.reporting.missing_frames import MissingFrames
from simref.reporting.site_store import Site, SiteStore
from simref.reporting.thumbnails import Thumbnails

CANDIDATE_KEY = "klarf_defect_id"  # the context key of the inspector's defect that a frame shows


class WaferPattern(NamedTuple):
    wafer: WaferKey
    pattern: Pattern
    dies: set[Die]  # of the frames that have its defects


class _PatternIndex(NamedTuple):
    patterns: list[WaferPattern]
    cluster_numbers: dict[int, dict[int, int]]  # by site ID, and then by record index


class WaferSites:
    """Call `add_result` for every result, in order, before any other method."""

    def __init__(self, *, keep_close_ups: bool) -> None:
        self.store = SiteStore()
        self.missing_frames = MissingFrames()
        self.omitted_count = 0  # frames that were inspected, but have no valid location
        self.ignored_values: dict[str, None] = {}  # an ordered set of descriptions
        self._keep_close_ups = keep_close_ups
        self._has_missing_frame = False
        self._first_error = ""
        self._wafers: dict[tuple[LotHeader, str], tuple[int, WaferHeader]] = {}  # the values have the wafer's index
        self._setup_indices: dict[Setup, int] = {}
        self._checked_names: set[tuple[str, ...]] = set()

    def close(self) -> None:
        self.store.close()

    def add_result(self, result: Result, thumbnails: Thumbnails | None) -> None:
        self._check_context_keys(tuple(result.context or ()))
        try:
            self._store_result(result, thumbnails if thumbnails and self._keep_close_ups else Thumbnails())
            is_missing = False
        except SimrefError as error:
            is_missing = not result.is_inspected or bool(parse_wafer_key(result.context).wafer)
            self._has_missing_frame = True
            if result.is_inspected:
                self.omitted_count += 1
                self._first_error = self._first_error or f"{format_frame_name(result)}: {error}"
        self.missing_frames.add_result(result, is_missing=is_missing)

    def is_complete(self) -> bool:
        return not (self._has_missing_frame or self.store.has_uninspected_site())

    def describe_omitted_frames(self) -> str:
        return (
            f"{self.omitted_count:,} inspected frame(s) have no valid wafer location. "
            f"The first is {self._first_error}. docs/klarf.md lists the context keys"
        )

    def list_wafers(self) -> list[tuple[LotHeader, WaferHeader]]:
        """Return the wafers in the order of their indices in `store`."""
        return [(lot, header) for (lot, _), (_, header) in self._wafers.items()]

    def list_setups(self) -> list[Setup]:
        return list(self._setup_indices)

    def list_patterns(self) -> list[WaferPattern]:
        return self._pattern_index.patterns

    def read_sites(self, wafer_index: int, setup_index: int) -> Iterator[Site]:
        """Yield the sites of one section of `store`, with the cluster number of each record."""
        for site_id, site in self.store.read_sites(wafer_index, setup_index):
            if numbers := self._pattern_index.cluster_numbers.get(site_id):
                records = [record._replace(cluster_number=numbers.get(n, 0)) for n, record in enumerate(site.records)]
                site = replace(site, records=records)
            yield site

    @cached_property
    def _pattern_index(self) -> _PatternIndex:
        # Two recipes may inspect the same site, so each is analysed alone. Versions and sources of one are pooled.
        wafers, setups = self.list_wafers(), self.list_setups()
        setups_by_inspection = defaultdict(list)
        for wafer_index, setup_index, _ in self.store.list_sections():
            setups_by_inspection[wafer_index, setups[setup_index].recipe_name].append(setup_index)
        index = _PatternIndex([], defaultdict(dict))
        for (wafer_index, _), setup_indices in setups_by_inspection.items():
            lot, header = wafers[wafer_index]
            sites_by_id = {
                site_id: _convert_to_analysis_site(site)
                for setup_index in setup_indices
                for site_id, site in self.store.read_sites(wafer_index, setup_index)
                if site.size_um[0] * site.size_um[1] > 0
            }
            site_ids, sites = list(sites_by_id), list(sites_by_id.values())
            patterns = find_patterns(sites, lot.die_pitch_um)
            for (site_index, defect_index), number in map_cluster_numbers(patterns).items():
                index.cluster_numbers[site_ids[site_index]][defect_index] = number
            wafer = WaferKey(lot.lot, header.wafer_id, lot.step)
            index.patterns.extend(
                WaferPattern(wafer, pattern, {sites[site_index].die for site_index, _ in pattern.members})
                for pattern in patterns
            )
        return index

    def _check_context_keys(self, names: tuple[str, ...]) -> None:
        """A journal cannot be corrected, so a near miss in it is reported, where one in a manifest is refused."""
        if names not in self._checked_names:
            self._checked_names.add(names)
            try:
                check_context_keys(names)
            except SimrefError as error:
                self.ignored_values[f"part of the frames' context: {error}"] = None

    def _store_result(self, result: Result, thumbnails: Thumbnails) -> None:
        if (result.count or 1) > 1:
            raise SimrefError(f"it represents {result.count} frames, which have no one position")
        location = parse_wafer_location(result.context)
        site = _build_site(result, location, thumbnails)
        header = WaferHeader(location.wafer, location.slot, (location.center_x_um, location.center_y_um))
        wafer_key = LotHeader.from_location(location), location.wafer
        wafer_index, first_header = self._wafers.setdefault(wafer_key, (len(self._wafers), header))
        if header != first_header:
            raise SimrefError(
                f"its slot, center_x_um and center_y_um are {(header.slot, *header.center_um)}, "
                f"but an earlier frame of wafer {location.wafer!r} has {(first_header.slot, *first_header.center_um)}"
            )
        if result.acquired_at and site.acquired_at is None:
            self.ignored_values["each acquired_at that is not a time like 2026-03-01T06:00:00Z"] = None
        recipe = result.recipe or {"name": "", "sha256": ""}
        setup = Setup(result.source or "", recipe["name"], recipe["sha256"])
        setup_index = self._setup_indices.setdefault(setup, len(self._setup_indices))
        # The images of one candidate are centred on it, whatever their sizes.
        anchor_px = "" if site.candidate_id else f"{location.anchor_x_px:z.4f} {location.anchor_y_px:z.4f}"
        self.store.add_site(wafer_index, setup_index, setup.recipe_name, anchor_px, site)


def format_frame_name(result: Result) -> str:
    """Return the frame's display name. A streamed frame may have no `frame_id`."""
    if result.frame_id is not None:
        return result.frame_id
    return "unidentified message" if result.source is None else f"{result.source}/{result.run}/{result.seq}"


def parse_time(text: str | None) -> float | None:
    """Return the POSIX time, or None if `text` is not ISO 8601. A time without a UTC offset is local."""
    if text:
        with suppress(ValueError, OverflowError):
            return datetime.fromisoformat(text.upper()).astimezone(UTC).timestamp()
    return None


def _build_site(result: Result, location: WaferLocation, thumbnails: Thumbnails) -> Site:
    die, die_pitch_um = (location.die_x, location.die_y), (location.die_pitch_x_um, location.die_pitch_y_um)
    candidate_id = (result.context or {}).get(CANDIDATE_KEY)
    site = Site(
        die,
        [DefectRecord(die, (location.x_um, location.y_um), test_number=GAP_TEST, class_name=NOT_INSPECTED)],
        acquired_at=parse_time(result.acquired_at),
        result_time=parse_time(result.time),
        anchor_um=location.anchor_um,
        candidate_id=None if candidate_id is None else str(candidate_id),
    )
    if not result.is_inspected:
        return site
    scale = pixel_size_um, pixel_height_um = _get_pixel_scale(result, die_pitch_um)
    field = analysis.build_site(result, location) or analysis.Site(die, (0.0, 0.0), (0.0, 0.0))
    records: list[DefectRecord] = []
    offsets_um = []
    for defect, window in zip((*result.defects, *result.nuisances), thumbnails.find_windows(result), strict=True):
        x_um, y_um = analysis.locate_pixel(location, defect.x, defect.y, *scale)
        offsets_um.append((x_um - field.origin_um[0], y_um - field.origin_um[1]))
        # It may be in the next die.
        (die_offset_x, die_offset_y), position_um = split_position((x_um, y_um), die_pitch_um)
        records.append(
            DefectRecord(
                die=(die[0] + die_offset_x, die[1] + die_offset_y),
                position_um=position_um,
                size_um=(defect.box[2] * pixel_size_um, defect.box[3] * pixel_height_um),
                area_um2=defect.area_px * (pixel_size_um * pixel_height_um),
                test_number=DEFECT_TEST if len(records) < len(result.defects) else NUISANCE_TEST,
                class_name=UNCLASSIFIED if defect.class_name in (None, UNKNOWN_CLASS) else defect.class_name,
                recipe_class_number=defect.class_number,
                window=window,
            )
        )
    return replace(
        site,
        is_inspected=True,
        records=records,
        origin_um=field.origin_um,
        size_um=field.size_um,
        offsets_um=tuple(offsets_um),
        atlas=thumbnails.atlas,
    )


def _get_pixel_scale(result: Result, die_pitch_um: analysis.Point) -> analysis.Point:
    """Return a pixel's width and height in µm."""
    if result.pixel_size_nm is None:
        raise SimrefError("its pixel_size_nm is unknown; pass --pixel-size-nm, or set it in the frame's header")
    sides_nm = {
        "pixel_size_nm": result.pixel_size_nm,
        "pixel_height_nm": result.pixel_height_nm or result.pixel_size_nm,
    }
    for name, side_nm in sides_nm.items():
        if not 0 < side_nm / 1000 < min(die_pitch_um):
            raise SimrefError(
                f"its {name} is {side_nm:g}, but it must be positive and less than the die pitch; check the units"
            )
    return sides_nm["pixel_size_nm"] / 1000, sides_nm["pixel_height_nm"] / 1000


def _convert_to_analysis_site(site: Site) -> analysis.Site:
    left, bottom = site.origin_um
    defects_um = tuple((left + x, bottom + y) for x, y in site.offsets_um[: site.count_defects()])
    return analysis.Site(site.die, site.origin_um, site.size_um, defects_um)
