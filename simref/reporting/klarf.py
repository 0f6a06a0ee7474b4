"""Writes defect lists for yield systems: a KLARF, with a multi-page TIFF of close-ups in the same directory."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import tifffile

from simref.core.result import Result
from simref.core.wafer_context import WaferKey
from simref.reporting import klarf_files
from simref.reporting.class_numbers import (
    MISSING_FRAME,
    UNCLASSIFIED,
    ClassNumbering,
    assign_class_numbers,
)
from simref.reporting.klarf_format.files import parse_document, write_document
from simref.reporting.klarf_format.to_nested import convert_to_nested
from simref.reporting.klarf_options import DEFAULT_KLARF_OPTIONS, KlarfOptions
from simref.reporting.klarf_records import (
    DEFECT_TEST,
    GAP_TEST,
    NUISANCE_TEST,
    DefectRecord,
    InspectionTest,
    LotHeader,
    Setup,
    WaferHeader,
    build_missing_frame_record,
    write_file_header,
    write_wafer,
)
from simref.reporting.site_store import Site
from simref.reporting.thumbnails import CLOSE_UP_PX, Thumbnails
from simref.reporting.wafer_sites import WaferSites

log = logging.getLogger(__name__)

MAX_CLASSIC_TIFF_PAGES = 2**32 // (3 * CLOSE_UP_PX**2 + 512)  # the RGB pages that 32-bit offsets can address
MAX_MISSING_FRAME_RECORDS = 10_000  # for one wafer; a corrupt `seq` can make a gap of any size
UNKNOWN_SLOT = 0


class KlarfSummary(NamedTuple):
    paths: list[Path]  # of every KLARF and TIFF that was written
    warnings: list[str]
    is_complete: bool  # whether every result is in a file, and every site has an inspection


@dataclass(slots=True)
class _Section:
    """One wafer in one file."""

    header: WaferHeader
    store_keys: list[tuple[int, int]] = field(default_factory=list)  # (wafer index, setup index)
    missing_count: int = 0


def write_klarf(
    path: Path, outcomes: Iterable[tuple[Result, Thumbnails | None]], options: KlarfOptions = DEFAULT_KLARF_OPTIONS
) -> KlarfSummary:
    """Write only the KLARF of `outcomes`. Raises SimrefError if that would replace a file that simref did not write."""
    with closing(WaferSites(keep_close_ups=True)) as sites:
        for result, thumbnails in outcomes:
            sites.add_result(result, thumbnails)
        writer = KlarfWriter(path, sites, options)
        paths = writer.write_files()
        return KlarfSummary(paths, writer.warnings, bool(paths) and sites.is_complete())


class KlarfWriter:
    """Groups sites into files and wafers."""

    def __init__(self, path: Path, sites: WaferSites, options: KlarfOptions) -> None:
        """Plan the files of the complete `sites`, and check their paths. `warnings` says what they leave out."""
        self._path = path
        self._sites = sites
        self._version = options.version
        self._files: dict[tuple[LotHeader, Setup], dict[str, _Section]] = defaultdict(dict)
        self.warnings = [f"The KLARF ignores {description}" for description in sites.ignored_values]
        self._assign_sites()
        self._assign_missing_frames()
        klarf_files.check_klarf_series(path, len(self._files))
        self._numberings = {key: self._number_classes(sections, options) for key, sections in self._files.items()}
        self.warnings += dict.fromkeys(text for numbering in self._numberings.values() for text in numbering.warnings)
        if sites.store.superseded_count:
            self.warnings.append(
                f"The KLARF has only the latest inspection of each site, so it leaves out "
                f"{sites.store.superseded_count:,} earlier one(s) with {sites.store.superseded_defect_count:,} "
                "defect(s). Frames of different sites need different die_x, die_y, x_um or y_um"
            )
        if sites.omitted_count:
            self.warnings.append(f"The KLARF is incomplete, because {sites.describe_omitted_frames()}")
        elif not self._files:
            self.warnings.append("No KLARF was written, because no result has a wafer location")

    def write_files(self) -> list[Path]:
        """Write NAME, NAME-2 and so on, delete the rest of an earlier series, and return the paths written."""
        paths = [klarf_files.get_series_path(self._path, number) for number in range(1, len(self._files) + 1)]
        stale_paths = set(klarf_files.find_series_files(self._path)) - set(paths)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        written_paths = []
        for file_number, (path, (lot, setup)) in enumerate(zip(paths, self._files, strict=True), 1):
            written_paths += self._write_file(path, file_number, lot, setup)
            if len(paths) > 1:
                source = f", source {setup.source!r}" if setup.source else ""
                log.warning("wrote lot %r, step %r, recipe %r%s to %s", lot.lot, lot.step, setup.setup_id, source, path)
        for stale_path in stale_paths:
            stale_path.unlink()
            _delete_close_ups(stale_path)
        return written_paths

    def _assign_sites(self) -> None:
        wafers, setups = self._sites.list_wafers(), self._sites.list_setups()
        # An `error` result names no recipe, so it joins the file that has its wafer, or else its lot, from its source.
        for wafer_index, setup_index, is_inspected in sorted(
            self._sites.store.list_sections(), key=lambda section: not (section[2] or setups[section[1]].recipe_name)
        ):
            (lot, header), setup = wafers[wafer_index], setups[setup_index]
            if not (is_inspected or setup.recipe_name):
                candidates = [
                    other for other_lot, other in self._files if (other_lot, other.source) == (lot, setup.source)
                ]
                setup = max(candidates, key=lambda other: header.wafer_id in self._files[lot, other], default=setup)
            section = self._files[lot, setup].setdefault(header.wafer_id, _Section(header))
            section.store_keys.append((wafer_index, setup_index))

    def _assign_missing_frames(self) -> None:
        unlisted_wafers = []
        for wafer, frame_count in self._sites.missing_frames.count_by_wafer().items():
            sections = self._find_sections(wafer)
            for section in sections:
                section.missing_count += frame_count
            if not sections and all(wafer):
                unlisted_wafers.append(" ".join(wafer))
        if unlisted_wafers and self._files:
            self.warnings.append(
                f"The KLARF lacks {len(unlisted_wafers):,} wafer(s), such as {unlisted_wafers[0]}, "
                "because no frame of their lot and step has a location"
            )

    def _find_sections(self, wafer: WaferKey) -> list[_Section]:
        """Return the wafer's sections. One that has no located frame gets a section in the first file of its lot."""
        lot_files = [
            sections for (lot, _), sections in self._files.items() if (lot.lot, lot.step) == (wafer.lot, wafer.step)
        ]
        if lot_files and not any(wafer.wafer in sections for sections in lot_files):
            center_um = next(iter(lot_files[0].values())).header.center_um
            lot_files[0][wafer.wafer] = _Section(WaferHeader(wafer.wafer, UNKNOWN_SLOT, center_um))
        return [sections[wafer.wafer] for sections in lot_files if wafer.wafer in sections]

    def _number_classes(self, sections: dict[str, _Section], options: KlarfOptions) -> ClassNumbering:
        recipe_numbers: dict[str, int | None] = {UNCLASSIFIED: None}
        for section in sections.values():
            if section.missing_count:
                recipe_numbers.setdefault(MISSING_FRAME, None)
            for store_key in section.store_keys:
                for _, site in self._sites.store.read_sites(*store_key):
                    for record in site.records:
                        name = record.class_name
                        recipe_numbers[name] = recipe_numbers.get(name) or record.recipe_class_number
        return assign_class_numbers(recipe_numbers, options.class_numbers, {})

    def _read_sites(self, lot: LotHeader, section: _Section) -> Iterator[Site]:
        for store_key in section.store_keys:
            yield from self._sites.read_sites(*store_key)
        if section.missing_count:
            record = build_missing_frame_record(lot, section.header)
            yield Site(record.die, [record] * min(section.missing_count, MAX_MISSING_FRAME_RECORDS))

    def _write_file(self, path: Path, file_number: int, lot: LotHeader, setup: Setup) -> list[Path]:
        sections, tiff_path = self._files[lot, setup].values(), klarf_files.get_tiff_path(path)

        def read_file_sites() -> Iterator[Site]:
            return (site for section in sections for site in self._read_sites(lot, section))

        first_time = min(
            filter(None, (site.acquired_at or site.result_time for site in read_file_sites())), default=None
        )
        page_counts = [sum(len(site.list_windows()) for site in self._read_sites(lot, section)) for section in sections]
        page_count = sum(page_counts)
        with TemporaryDirectory(dir=path.parent, prefix=".simref-") as staging_directory:
            staged_klarf, staged_tiff = Path(staging_directory, "klarf"), Path(staging_directory, "tiff")
            image_class = _write_close_ups(staged_tiff, read_file_sites(), page_count) if page_count else None
            with staged_klarf.open("w", encoding="ascii", newline="\n") as file:
                inspection_time = datetime.fromtimestamp(first_time, UTC) if first_time else None
                write_file_header(file, lot, setup, inspection_time, image_class)
                page_numbers = count(1)
                for section, section_page_count in zip(sections, page_counts, strict=True):
                    tests = _summarise_sites(self._read_sites(lot, section))
                    records = _assign_pages(self._read_sites(lot, section), page_numbers)
                    tiff_name = tiff_path.name if section_page_count else None
                    write_wafer(file, section.header, tests, records, tiff_name, self._numberings[lot, setup])
                file.write("EndOfFile;\n")
            if self._version == "1.8":
                write_document(staged_klarf, convert_to_nested(parse_document(staged_klarf.read_text("ascii"))))
            if page_count:  # first, so that the KLARF never names an absent TIFF
                klarf_files.publish_file(staged_tiff, tiff_path)
            klarf_files.publish_klarf(staged_klarf, path, file_number)
        if page_count:
            return [path, tiff_path]
        _delete_close_ups(path)
        return [path]


def _summarise_sites(sites: Iterator[Site]) -> dict[int, InspectionTest]:
    tests = defaultdict(InspectionTest, {DEFECT_TEST: InspectionTest()})
    for site in sites:
        records = [record for record in site.records if record.test_number != NUISANCE_TEST]
        tests[DEFECT_TEST if site.is_inspected else GAP_TEST].add_site(site.die, site.area_um2, records)
        if len(records) < len(site.records):
            nuisances = [record for record in site.records if record.test_number == NUISANCE_TEST]
            tests[NUISANCE_TEST].add_site(site.die, 0.0, nuisances)
    return dict(sorted(tests.items()))


def _assign_pages(sites: Iterator[Site], page_numbers: Iterator[int]) -> Iterator[tuple[DefectRecord, int | None]]:
    return ((record, next(page_numbers) if record.window else None) for site in sites for record in site.records)


def _write_close_ups(path: Path, sites: Iterator[Site], page_count: int) -> str:
    """Write the TIFF, and return its image class."""
    image_class = "G"
    with tifffile.TiffWriter(path, bigtiff=page_count > MAX_CLASSIC_TIFF_PAGES) as tiff:
        for site in sites:
            for close_up in Thumbnails(atlas=site.atlas, windows=site.list_windows()).decode_close_ups():
                tiff.write(close_up, metadata=None, software=klarf_files.TIFF_SOFTWARE)
                if close_up.ndim == 3:
                    image_class = "R"
    return image_class


def _delete_close_ups(klarf_path: Path) -> None:
    if klarf_files.is_close_up_tiff(tiff_path := klarf_files.get_tiff_path(klarf_path)):
        tiff_path.unlink()
