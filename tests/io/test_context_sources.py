import time
from pathlib import Path

import numpy as np
import pytest
from instrument_files import encode_fei_tiff, encode_tiff, encode_zeiss_tiff

from simref.core.errors import SimrefError
from simref.core.stage_map import StageMap
from simref.io.context_sources import ContextSources
from simref.io.image_files import read_acquisition, read_frame
from simref.io.path_pattern import PathPattern

PIXELS = np.full((110, 128), 100, np.uint8)
PITCH = {"die_pitch_x_um": 5000.0, "die_pitch_y_um": 4000.0}


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        (
            "{lot}/{wafer}/{die_x}_{die_y}.tif",
            "/a/L.1/07/-2_+03.TIF",
            {"lot": "L.1", "wafer": "07", "die_x": -2, "die_y": 3},
        ),
        (r"{Lot ID}\**\W{wafer}_*", "/L1/W7_a_b.png", {"lot": "L1", "wafer": "7"}),
        ("lots/{lot}/**/{x_um}-{y_um}.*", "/lots/L1/a/b/1.5--2.tif", {"lot": "L1", "x_um": 1.5, "y_um": -2}),
        ("{wafer}/{wafer}_{note} (1).tif", "/a_b/a_b_c (1).tif", {"wafer": "a_b", "note": "c"}),
    ],
)
def test_path_pattern_reads_typed_context(pattern, path, expected):
    assert PathPattern(pattern).parse_path(Path(path)) == expected


@pytest.mark.parametrize(
    ("pattern", "path", "message"),
    [
        ("{lot}_{wafer}.tif", "/A_1_07.tif", "may be 'A' or 'A_1'"),
        ("{die_x}_{die_y}.tif", "/x1_2.tif", "does not match"),
        ("{die_x}_{die_y}.tif", "/1.5_2.tif", "die_x is 1.5"),
        ("*.tif", "", "no field"),
        ("{lot}/{wafer", "", "unbalanced"),
        ("{lot}{wafer}", "", "adjacent"),
        ("{die_x:d}", "", "not a context key in braces"),
        ("{waffer}/*", "", "resembles wafer"),
    ],
)
def test_path_pattern_refuses_invalid_patterns_and_ambiguous_paths(pattern, path, message):
    with pytest.raises(SimrefError, match=message):
        PathPattern(pattern).parse_path(Path(path))


@pytest.mark.parametrize(
    ("stage_map", "stage_um", "expected"),
    [
        (StageMap((1000, 2000)), (7000, 1000), (1, 1000, -1, 3000)),
        (StageMap((1000, 2000), "-x+y"), (7000, 1000), (-2, 4000, -1, 3000)),
        (StageMap((1000, 2000), "+x-y"), (7000, 1000), (1, 1000, 0, 1000)),
        (StageMap((0, 0), rotation_degrees=90), (-4100, 5000), (1, 0, 1, 100)),
        (StageMap((0.3, 0), rotation_degrees=180), (5000.3, 0), (-1, 0, 0, 0)),
    ],
)
def test_stage_map_locates_die_and_position(stage_map, stage_um, expected):
    location = stage_map.locate_position(stage_um, (5000, 4000))
    assert tuple(location[key] for key in ("die_x", "x_um", "die_y", "y_um")) == expected


@pytest.fixture
def set_time_zone(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("set_time_zone")
@pytest.mark.parametrize(
    ("data", "acquired_at", "anchor_y_px"),
    [
        (encode_zeiss_tiff(PIXELS, (7000.5, -1000)), "2026-07-06T08:20:26+09:00", 55),
        (encode_fei_tiff(PIXELS, (7000.5, -1000), bar_height=10), "2026-07-06T17:06:40+09:00", 50),
    ],
    ids=["zeiss", "fei"],
)
def test_context_has_position_anchor_and_local_time_of_vendor_file(tmp_path, data, acquired_at, anchor_y_px):
    (path := tmp_path / "a.tif").write_bytes(data)
    assert ContextSources(PITCH, stage_map=StageMap((1000, 2000))).get_context(path, 0) == PITCH | {
        **{"acquired_at": acquired_at, "stage_x_um": 7000.5, "stage_y_um": -1000},
        **{"die_x": 1, "x_um": 1000.5, "die_y": -1, "y_um": 1000, "anchor_x_px": 64, "anchor_y_px": anchor_y_px},
    }
    assert read_frame(path).acquired_at == acquired_at


def test_context_ranks_manifest_over_path_over_stage_over_options(tmp_path):
    (path := tmp_path / "8_9.tif").write_bytes(encode_zeiss_tiff(PIXELS, (1, 2)))
    (tmp_path / "m.csv").write_text("file,die_y\n8_9.tif,5\n")
    sources = ContextSources(
        PITCH | {"x_um": 77, "lot": "A"}, tmp_path / "m.csv", PathPattern("{die_x}_{die_y}.tif"), StageMap((0, 0))
    )
    context = sources.load_manifest([path]).get_context(path, 0)
    assert [context[key] for key in ("lot", "x_um", "die_x", "die_y")] == ["A", 1, 8, 5]


def test_context_omits_failing_sources_and_warns_once_for_each(tmp_path, caplog):
    (tmp_path / "m.csv").write_text("file,lot\nother.tif,A\n")
    paths = [tmp_path / f"{name}.tif" for name in "abc"]
    for path, data in zip(
        paths, (encode_tiff(PIXELS), b"II*\0", encode_zeiss_tiff(PIXELS, (1, 2), 10, 91.2)), strict=True
    ):
        path.write_bytes(data)
    sources = ContextSources(PITCH, tmp_path / "m.csv", PathPattern("{die_x}.tif"), StageMap((0, 0))).load_manifest(
        paths
    )
    assert [sources.get_context(path, 0) for path in paths][:2] == [PITCH, PITCH]
    causes = "no row for 3 of 3 files", "does not match", "no Zeiss or Thermo Fisher stage", "scan rotation of 91.2"
    assert [cause in message for cause, message in zip(causes, caplog.messages, strict=True)] == [True] * 4


@pytest.mark.parametrize(
    ("name", "local_time", "stage_um", "centre_px"),
    [
        ("fei_16bit.tif", "2016-06-13T17:06:40", (25.76, -194.177), (256, 221)),
        ("zeiss_holes_clean.tif", "2018-07-26T08:20:26", (79420.5, 63281.3), (512, 384)),
        ("phenom_bar.jpg", "2024-03-27T15:09:48", (322, -65), (1024, 1024)),
    ],
)
def test_read_acquisition_reads_real_instrument_files(shared_data, name, local_time, stage_um, centre_px):
    acquisition = read_acquisition(shared_data / "vendor" / name)
    assert (acquisition.time[:19], acquisition.stage_um, acquisition.centre_px) == (local_time, stage_um, centre_px)
