"""Writes inspectors' KLARFs as text, without simref's own formatter."""

from typing import NamedTuple

FLAT_HEADER = """FileVersion 1 2;
FileTimestamp 03-01-26 06:00:00;
InspectionStationID "maker" "model" "tool";
SampleType WAFER;
ResultTimestamp 03-01-26 05:00:00;
LotID "L1";
SampleSize 1 300;
DeviceID "D1";
SetupID "scan" 03-01-26 05:00:00;
StepID "M1";
SampleOrientationMarkType NOTCH;
OrientationMarkLocation DOWN;
DiePitch 1.000000e+003 2.000000e+003;
DieOrigin 0 0;
"""
FLAT_COLUMNS = "DEFECTID XREL YREL XINDEX YINDEX XSIZE YSIZE DEFECTAREA DSIZE CLASSNUMBER TEST VENDORSCORE"
NESTED_COLUMNS = (
    "int32 DEFECTID, int32 XREL, int32 YREL, int32 XINDEX, int32 YINDEX, ImageList IMAGEINFO,\n"
    "int32 CLASSNUMBER, float VENDORSCORE"
)


class Row(NamedTuple):
    defect_id: int
    file_name: str = ""
    pages: tuple[int, ...] = ()
    x_nm: int = 100_250
    die_x: int = -3
    vendor_score: str = "0.1250"


def format_flat_klarf(rows_by_wafer, *, image_layout="counted", separator=" ", lookup=' 0 "Unclassified"\n 1 "NV"'):
    """`separator` precedes each image entry, so a line break wraps the image lists."""
    text = FLAT_HEADER
    for slot, (wafer, rows) in enumerate(rows_by_wafer.items(), 1):
        text += f'WaferID "{wafer}";\nSlot {slot:02};\nSampleCenterLocation 500 1000;\n'
        text += f"ClassLookup {lookup.count('\n') + 1}\n{lookup};\n" if lookup else ""
        text += "InspectionTest 1;\nSampleTestPlan 2\n-3 4\n0 0;\nAreaPerTest 4.0e+06;\n"
        text += f"DefectRecordSpec 14 {FLAT_COLUMNS} IMAGECOUNT IMAGELIST;\nDefectList"
        file_name = ""
        for row in rows:
            if row.pages and row.file_name != file_name:
                file_name = row.file_name
                text += f";\nTiffFilename {file_name};\nDefectList"
            entries = "".join(f"{separator}{page} 0" for page in row.pages)
            image_list = {"counted": f" {len(row.pages)}{entries}", "zero": entries or " 0", "absent": entries}
            text += f"\n{row.defect_id} {row.x_nm / 1000:.9e} 250.5 {row.die_x} 4 0.2 0.1 0.02 0.22 0 1"
            text += f" {row.vendor_score} {len(row.pages)}{image_list[image_layout]}"
        text += (
            ';\nSummarySpec 5 TESTNO NDEFECT DEFDENSITY NDIE NDEFDIE;\nSummaryList\n 1 2 50 2 1;\nVendorNote "a;b";\n'
        )
    return text + "EndOfFile;\n"


def format_nested_klarf(rows_by_wafer, *, separator=" "):
    text = 'Record FileRecord "1.8" {\nRecord LotRecord "L1"\n{\n'
    for slot, (wafer, rows) in enumerate(rows_by_wafer.items(), 1):
        text += f'Record WaferRecord "{wafer}" {{\nField SlotNumber 1 {{{slot}}}\n'
        text += "Field SampleCenterLocation 2 {500000, 1000000}\n"
        text += f"List DefectList {{ Columns 8 {{ {NESTED_COLUMNS} }}\nData {len(rows)} {{\n"
        for row in rows:
            entries = f",{separator}".join(f'"{row.file_name}" "TIFF" {page} "Top"' for page in row.pages)
            images = f"Images {len(row.pages)} {{{entries}}}" if row.pages else "N"
            text += f"{row.defect_id} {row.x_nm} 250500 {row.die_x} 4{separator}{images} 0 {row.vendor_score};\n"
        text += "} }\n}\n"
    text += 'Field DeviceID 1 {"D1"}\nField StepID 1 {"M1"}\nField DiePitch 2 {1000000, 2000000}\n'
    text += 'Field SampleSize 2 {300000000, 0}\nField VendorNote 1 {"a;}b"}\n}\n'
    return text + 'Field FileTimestamp 2 {"03-01-2026", "06:00:00"}\n}\nEndOfFile;\n'
