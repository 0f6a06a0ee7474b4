"""Formats the records of a KLARF 1.2 file."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple, Self, TextIO

from simref.core.frame import Box
from simref.core.wafer_context import WaferLocation
from simref.reporting.class_numbers import MISSING_FRAME, UNCLASSIFIED, ClassNumbering
from simref.reporting.klarf_format.document import quote_string

DEFECT_RECORD_COLUMNS = (
    "DEFECTID XREL YREL XINDEX YINDEX XSIZE YSIZE DEFECTAREA DSIZE CLASSNUMBER TEST CLUSTERNUMBER "
    "ROUGHBINNUMBER FINEBINNUMBER REVIEWSAMPLE IMAGECOUNT IMAGELIST"
)
TIME_FORMAT = "%m-%d-%y %H:%M:%S"
RESULTS_ID_PLACEHOLDER = f"{0:06}-{0:016}"
UM2_PER_CM2 = 1e8

# Records that are not defects have tests of their own, so that they add nothing to the defect count and density.
DEFECT_TEST, GAP_TEST, NUISANCE_TEST = 1, 2, 3

Die = tuple[int, int]


class LotHeader(NamedTuple):
    """The context that a file states once for all of its wafers."""

    lot: str
    step: str
    device: str
    die_pitch_um: tuple[float, float]
    wafer_diameter_mm: int
    orientation_mark: str

    @classmethod
    def from_location(cls, location: WaferLocation) -> Self:
        die_pitch_um = location.die_pitch_x_um, location.die_pitch_y_um
        return cls(
            location.lot,
            location.step,
            location.device,
            die_pitch_um,
            location.wafer_diameter_mm,
            location.orientation_mark,
        )


class Setup(NamedTuple):
    """The instrument and the recipe, which a file also states once. Empty where a result does not name them."""

    source: str
    recipe_name: str
    recipe_sha256: str

    @property
    def setup_id(self) -> str:
        return f"{self.recipe_name}@{self.recipe_sha256[:12]}" if self.recipe_name else ""


class WaferHeader(NamedTuple):
    wafer_id: str
    slot: int
    center_um: tuple[float, float]


class DefectRecord(NamedTuple):
    die: Die
    position_um: tuple[float, float]
    size_um: tuple[float, float] = (0.0, 0.0)
    area_um2: float = 0.0
    test_number: int = DEFECT_TEST
    class_name: str = UNCLASSIFIED
    recipe_class_number: int | None = None
    window: Box | None = None  # of its close-up, in its site's atlas
    cluster_number: int = 0


@dataclass(slots=True)
class InspectionTest:
    """The totals of one of a wafer's tests."""

    area_um2: float = 0.0
    record_count: int = 0
    dies: set[Die] = field(default_factory=set)
    dies_with_records: set[Die] = field(default_factory=set)

    def add_site(self, die: Die, area_um2: float, records: Sequence[DefectRecord]) -> None:
        self.area_um2 += area_um2
        self.record_count += len(records)
        self.dies.update([die, *(record.die for record in records)])
        self.dies_with_records.update(record.die for record in records)


def build_missing_frame_record(lot: LotHeader, wafer: WaferHeader) -> DefectRecord:
    """The frame's position is unknown, so its record is at the wafer's centre."""
    die, position_um = split_position(wafer.center_um, lot.die_pitch_um)
    return DefectRecord(die, position_um, test_number=GAP_TEST, class_name=MISSING_FRAME)


def write_file_header(
    file: TextIO, lot: LotHeader, setup: Setup, inspection_time: datetime | None, image_class: str | None
) -> None:
    """`image_class` is that of the file's TIFF: G for greyscale, R for RGB, or None if there is no TIFF."""
    now = datetime.now(UTC)
    tiff_spec = f"TiffSpec 6.0 G {image_class};\n" if image_class else ""
    file.write(
        "FileVersion 1 2;\n"
        f"FileTimestamp {now:{TIME_FORMAT}};\n"
        f"{tiff_spec}"
        f'InspectionStationID "simref" "simref" {quote_string(setup.source or "simref")};\n'
        "SampleType WAFER;\n"
        f"ResultTimestamp {inspection_time or now:{TIME_FORMAT}};\n"
        f"LotID {quote_string(lot.lot)};\n"
        f"SampleSize 1 {lot.wafer_diameter_mm};\n"
        f"DeviceID {quote_string(lot.device)};\n"
        f"SetupID {quote_string(setup.setup_id)} {inspection_time or now:{TIME_FORMAT}};\n"
        f"StepID {quote_string(lot.step)};\n"
        f'ResultsID "{RESULTS_ID_PLACEHOLDER}";\n'
        f"SampleOrientationMarkType {lot.orientation_mark};\n"
        "OrientationMarkLocation DOWN;\n"
        f"DiePitch {lot.die_pitch_um[0]:.4f} {lot.die_pitch_um[1]:.4f};\n"
        "DieOrigin 0.0000 0.0000;\n"
    )


def write_wafer(
    file: TextIO,
    wafer: WaferHeader,
    tests: dict[int, InspectionTest],
    records: Iterable[tuple[DefectRecord, int | None]],
    tiff_name: str | None,
    numbering: ClassNumbering,
) -> None:
    """Write one wafer. Each of `records` comes with its close-up's page in the TIFF, counted from 1."""
    file.write(f"WaferID {quote_string(wafer.wafer_id)};\nSlot {wafer.slot};\n")
    if tiff_name:
        file.write(f"TiffFileName {tiff_name};\n")
    file.write(f"SampleCenterLocation {wafer.center_um[0]:.4f} {wafer.center_um[1]:.4f};\n")
    lookup_rows = [f"{number} {quote_string(name)}" for number, name in numbering.new_lookup.items()]
    _write_list(file, f"ClassLookup {len(lookup_rows)}", lookup_rows)
    for test_number, test in tests.items():
        file.write(f"InspectionTest {test_number};\n")
        _write_list(file, f"SampleTestPlan {len(test.dies)}", (f"{x} {y}" for x, y in sorted(test.dies)))
        file.write(f"AreaPerTest {test.area_um2:.6e};\n")
    file.write(f"DefectRecordSpec {len(DEFECT_RECORD_COLUMNS.split())} {DEFECT_RECORD_COLUMNS} ;\n")
    rows = (
        _format_record(defect_id, record, numbering.numbers[record.class_name], tiff_page)
        for defect_id, (record, tiff_page) in enumerate(records, 1)
    )
    _write_list(file, "DefectList", rows)
    file.write("SummarySpec 5 TESTNO NDEFECT DEFDENSITY NDIE NDEFDIE ;\n")  # some parsers need it on one line
    _write_list(file, "SummaryList", (_format_summary(*item) for item in tests.items()))


def split_position(
    position_um: tuple[float, float], die_pitch_um: tuple[float, float]
) -> tuple[Die, tuple[float, float]]:
    """Split a position from the corner of die (0, 0) into a die and the position in it."""
    (die_x, x_um), (die_y, y_um) = map(divmod, position_um, die_pitch_um, strict=True)
    return (int(die_x), int(die_y)), (x_um, y_um)


def _write_list(file: TextIO, first_line: str, rows: Iterable[str]) -> None:
    file.write(first_line)
    file.writelines(f"\n {row}" for row in rows)  # some parsers skip a row that does not begin with a space
    file.write(";\n")


def _format_record(defect_id: int, record: DefectRecord, class_number: int, tiff_page: int | None) -> str:
    (x, y), (width, height) = record.position_um, record.size_um
    image_columns = "0 0" if tiff_page is None else f"1 1 {tiff_page} 0"
    return (
        f"{defect_id} {x:.5f} {y:.5f} {record.die[0]} {record.die[1]} {width:.5f} {height:.5f} "
        f"{record.area_um2:.6e} {math.hypot(width, height):.5f} {class_number} {record.test_number} "
        f"{record.cluster_number} 0 0 0 {image_columns}"
    )


def _format_summary(test_number: int, test: InspectionTest) -> str:
    density = test.record_count / test.area_um2 * UM2_PER_CM2 if test.area_um2 else 0.0
    return f"{test_number} {test.record_count} {density:.6e} {len(test.dies)} {len(test.dies_with_records)}"
