from collections import Counter
from urllib.parse import unquote

import numpy as np
import pytest
import tifffile
from classified_outcomes import CLUSTER_DIE, REPEATER_DIES, generate_patterned_wafer, make_classified_outcome
from factories import WAFER_CONTEXT, make_inspected_frame, make_outcome, read_results
from klarf_reader.klarf import Klarf
from msgspec.structs import replace

from simref.core.errors import SimrefError
from simref.core.frame import Frame
from simref.core.result import Result
from simref.core.wafer_context import REQUIRED_KEYS
from simref.reporting import klarf as klarf_module
from simref.reporting.klarf_format.candidates import list_candidates
from simref.reporting.klarf_format.files import read_document
from simref.reporting.klarf_options import KlarfOptions
from simref.reporting.thumbnails import render_thumbnails
from simref.reporting.writer import write_output

BOX = (10, 20, 4, 6)
RECIPE = {"name": "m1", "sha256": "a" * 64}
NEW_RECIPE = {"name": "m1", "sha256": "b" * 64}


@pytest.fixture
def write_klarf(tmp_path):
    def write_and_parse(*outcomes, name="lot.klarf"):
        write_output(tmp_path, outcomes, tmp_path / name)
        return Klarf.load_from_file(tmp_path / name)

    return write_and_parse


def test_klarf_positions_match_the_documented_example(write_klarf):
    context = WAFER_CONTEXT | {
        "die_x": -2,
        "die_y": 3,
        "x_um": 400,
        "y_um": 1500,
        "center_x_um": 500,
        "center_y_um": 1000,
    }
    klarf = write_klarf(
        make_outcome([(100, 40, 20, 10)], context=context | {"slot": 7}, time="2026-03-01T08:30:00+02:00")
    )
    assert (klarf.file_version, klarf.lot_id, klarf.step_id, klarf.sample_size) == (1.2, "L1", "M1", 300)
    assert klarf.result_timestamp == "03-01-26 06:30:00"
    (wafer,) = klarf.wafers
    assert (wafer.id, wafer.slot) == ("W1", 7)
    (defect,) = wafer.defects
    # The box's centre is 110 px right of the frame's corner and 45 px down: 1.10 µm and 0.45 µm.
    assert (defect.x_index, defect.y_index, defect.x_rel, defect.y_rel) == (-2, 3, 401.10, 1499.55)
    assert (defect.x_size, defect.y_size, defect.area) == (0.2, 0.1, 0.02)
    assert defect.point == pytest.approx((-2 * 1000 + 401.10 - 500, 3 * 2000 + 1499.55 - 1000))
    assert wafer.tests[0].area == 6.0  # 3 µm by 2 µm
    assert wafer.summary.defect_density == pytest.approx(1 / 6e-8)  # per cm²


def test_anchor_may_be_the_frame_centre(write_klarf):
    klarf = write_klarf(
        make_outcome([(145, 95, 10, 10)], context=WAFER_CONTEXT | {"anchor_x_px": 150, "anchor_y_px": 100})
    )
    (defect,) = klarf.wafers[0].defects
    assert (defect.x_rel, defect.y_rel) == (100, 100)


def test_defect_beyond_the_die_edge_is_assigned_to_the_adjacent_die(write_klarf):
    klarf = write_klarf(make_outcome([(195, 95, 10, 10)], context=WAFER_CONTEXT | {"x_um": 999, "y_um": 0.25}))
    (defect,) = klarf.wafers[0].defects
    assert (defect.x_index, defect.y_index, defect.x_rel, defect.y_rel) == (1, -1, 1.0, 1999.25)


def test_interleaved_wafers_are_grouped_and_each_defect_references_its_tiff_page(write_klarf, tmp_path):
    klarf = write_klarf(
        make_outcome([(50, 50, 6, 6), (200, 100, 10, 10)], context=WAFER_CONTEXT),
        make_outcome([(50, 50, 20, 20)], context=WAFER_CONTEXT | {"wafer": 2}),
        make_outcome(context=WAFER_CONTEXT | {"wafer": "clean"}),
        make_outcome([(50, 50, 14, 14)], context=WAFER_CONTEXT | {"die_x": "1"}),
        make_outcome(context=WAFER_CONTEXT | {"die_x": 2}),
        name="my lot;.001",
    )
    assert {wafer.id: len(wafer.defects) for wafer in klarf.wafers} == {"W1": 3, "2": 1, "clean": 0}
    summary = klarf.wafers[0].summary
    assert (summary.number_of_defects, summary.number_of_dies, summary.number_of_def_dies) == (3, 3, 2)

    lines = [line.rstrip(";").split() for line in (tmp_path / "my lot;.001").read_text().splitlines()]
    (name,) = {line[1] for line in lines if line[0] == "TiffFileName"}
    rows = [line for line in lines if line[0].isdigit() and len(line) == 19]
    assert len(rows) == 4
    for row in rows:
        close_up = tifffile.imread(tmp_path / name, key=int(row[-2]) - 1)
        assert (close_up[48, 30:66] > 190).sum() == round(float(row[5]) / 0.01)


def test_each_lot_is_written_to_its_own_file(write_klarf, tmp_path):
    klarf = write_klarf(
        make_outcome([BOX], context=WAFER_CONTEXT), make_outcome([BOX], context=WAFER_CONTEXT | {"lot": "L2"})
    )
    assert (klarf.lot_id, Klarf.load_from_file(tmp_path / "lot-2.klarf").lot_id) == ("L1", "L2")


def test_text_cannot_terminate_a_string_or_record(write_klarf):
    text = 'a";\nWaferID "b%41 µ\\'
    klarf = write_klarf(make_outcome([BOX], context=WAFER_CONTEXT | {"lot": text, "wafer": text}))
    (wafer,) = klarf.wafers
    assert unquote(klarf.lot_id) == unquote(wafer.id) == text


def count_classes(wafer):
    return Counter(defect.class_number for defect in wafer.defects)


def make_uninspected(verdict, **fields):
    return Result(verdict=verdict, **fields), None


@pytest.mark.parametrize("key", REQUIRED_KEYS)
def test_frame_without_a_context_key_is_reported_and_the_other_wafers_are_written(tmp_path, caplog, key):
    context = {name: value for name, value in (WAFER_CONTEXT | {"wafer": "W2"}).items() if name != key}
    outcomes = [make_outcome([BOX], context=WAFER_CONTEXT), make_outcome([BOX], context=context, frame_id="b.tif")]
    assert write_output(tmp_path, outcomes, tmp_path / "lot.klarf") == {"defective": 2, "omitted from the KLARF": 1}
    assert count_classes(Klarf.load_from_file(tmp_path / "lot.klarf").wafers[0]) == {0: 1}
    for text in caplog.text, (tmp_path / "report.html").read_text(encoding="utf-8"):
        assert f"b.tif: its context lacks {key}." in text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pixel_size_nm": None}, "pixel_size_nm is unknown"),
        ({"pixel_size_nm": 1e308}, "pixel_size_nm is 1e"),
        ({"context": WAFER_CONTEXT | {"x_um": 400_000}}, "x_um is 400000, outside a die"),
        ({"context": WAFER_CONTEXT | {"die_x": 1.5}}, "die_x is 1.5"),
        ({"context": WAFER_CONTEXT | {"y_um": "nan"}}, "y_um is 'nan'"),
        ({"context": WAFER_CONTEXT | {"slot": 2}}, "an earlier frame of wafer 'W1'"),
    ],
)
def test_frame_with_an_invalid_location_is_a_missing_frame_of_its_wafer(write_klarf, caplog, fields, message):
    klarf = write_klarf(make_outcome(context=WAFER_CONTEXT), make_outcome([BOX], **{"context": WAFER_CONTEXT} | fields))
    assert count_classes(klarf.wafers[0]) == {254: 1}
    assert message in caplog.text


def test_klarf_is_refused_if_no_frame_has_a_location_and_other_output_is_written(write_klarf, tmp_path):
    with pytest.raises(SimrefError, match="lot is"):
        write_klarf(make_outcome([BOX], context=WAFER_CONTEXT | {"lot": ["a"]}))
    assert len(read_results(tmp_path)) == 1
    assert not (tmp_path / "lot.klarf").exists()


def test_latest_inspection_of_a_site_stands(write_klarf, tmp_path, caplog):
    klarf = write_klarf(
        make_outcome([BOX, (50, 50, 6, 6)], context=WAFER_CONTEXT),
        make_outcome(context=WAFER_CONTEXT | {"x_um": "100.0"}),
        make_outcome([(100, 40, 20, 10)], context=WAFER_CONTEXT),
        make_uninspected("error", context=WAFER_CONTEXT),
    )
    (wafer,) = klarf.wafers
    assert [(defect.x_rel, defect.class_number) for defect in wafer.defects] == [(101.1, 0)]
    assert [test.area for test in wafer.tests] == [6.0]
    assert tifffile.imread(tmp_path / "lot.klarf.tif").shape == (96, 96)
    assert "2 earlier one(s) with 2 defect(s)" in caplog.text


def test_acquisition_time_decides_which_inspection_is_latest_and_dates_the_file(write_klarf):
    klarf = write_klarf(
        make_outcome([BOX], context=WAFER_CONTEXT, acquired_at="2026-03-01T07:00:00Z", time="2026-04-01T00:00:00Z"),
        make_outcome(context=WAFER_CONTEXT, acquired_at="2026-03-01T08:30:00+02:00", time="2026-04-02T00:00:00Z"),
    )
    assert (len(klarf.wafers[0].defects), klarf.result_timestamp) == (1, "03-01-26 07:00:00")


@pytest.mark.parametrize("acquired_at", ["yesterday", "0001-01-01T00:00:00+23:00"])
def test_invalid_acquisition_time_is_reported_and_the_result_time_is_used(write_klarf, caplog, acquired_at):
    klarf = write_klarf(make_outcome(context=WAFER_CONTEXT, acquired_at=acquired_at, time="2026-04-01T00:00:00Z"))
    assert klarf.result_timestamp == "04-01-26 00:00:00"
    assert "acquired_at" in caplog.text


@pytest.mark.parametrize("change", [{"x_um": 103}, {"anchor_x_px": -300}, {"die_y": 1}])
def test_other_positions_are_other_sites(write_klarf, change):
    klarf = write_klarf(make_outcome([BOX], context=WAFER_CONTEXT), make_outcome([BOX], context=WAFER_CONTEXT | change))
    assert (len(klarf.wafers[0].defects), klarf.wafers[0].tests[0].area) == (2, 12.0)


def test_each_recipe_version_and_source_has_its_own_file(write_klarf, tmp_path):
    write_klarf(
        *(
            make_outcome([BOX], context=WAFER_CONTEXT | {"die_x": index}, source=source, recipe=recipe)
            for index, (source, recipe) in enumerate([("sem-1", RECIPE), ("sem-1", NEW_RECIPE), ("sem-2", RECIPE)])
        )
    )
    klarfs = [Klarf.load_from_file(tmp_path / name) for name in ("lot.klarf", "lot-2.klarf", "lot-3.klarf")]
    assert [(klarf.inspection_station_id.id, klarf.setup_id.name) for klarf in klarfs] == [
        ("sem-1", "m1@aaaaaaaaaaaa"),
        ("sem-1", "m1@bbbbbbbbbbbb"),
        ("sem-2", "m1@aaaaaaaaaaaa"),
    ]
    assert [klarf.wafers[0].defects[0].x_index for klarf in klarfs] == [0, 1, 2]


def test_new_version_supersedes_a_site_but_another_recipe_does_not(write_klarf, tmp_path):
    recipes = RECIPE, NEW_RECIPE, RECIPE | {"name": "zoom"}
    klarf = write_klarf(*(make_outcome([BOX], context=WAFER_CONTEXT, recipe=recipe) for recipe in recipes))
    assert klarf.setup_id.name == "m1@bbbbbbbbbbbb"
    assert Klarf.load_from_file(tmp_path / "lot-2.klarf").setup_id.name == "zoom@aaaaaaaaaaaa"
    assert not (tmp_path / "lot-3.klarf").exists()


@pytest.mark.parametrize(("channel_count", "record"), [(1, "TiffSpec 6.0 G G;"), (3, "TiffSpec 6.0 G R;")])
def test_tiff_spec_gives_the_image_class_of_the_close_ups(write_klarf, tmp_path, channel_count, record):
    frame, result = make_inspected_frame([BOX], context=WAFER_CONTEXT, reference=None)
    write_klarf((result, render_thumbnails(Frame(np.dstack([frame.pixels] * channel_count)), result)))
    assert record in (tmp_path / "lot.klarf").read_text().splitlines()


def test_uninspected_sites_have_their_own_class_and_add_no_area_or_density(write_klarf, tmp_path):
    klarf = write_klarf(
        make_uninspected("error", context=WAFER_CONTEXT | {"die_x": 1}),
        make_uninspected("error", context=WAFER_CONTEXT),  # superseded by the next
        make_outcome([BOX], context=WAFER_CONTEXT, recipe=RECIPE),
        make_uninspected("uninspectable", context=WAFER_CONTEXT | {"die_x": 2, "x_um": 7}, recipe=RECIPE),
    )
    (wafer,) = klarf.wafers
    assert [(defect.class_number, defect.test_id, defect.x_index, defect.x_rel) for defect in wafer.defects[1:]] == [
        (255, 2, 2, 7),
        (255, 2, 1, 100),
    ]
    assert [(test.id, test.area) for test in wafer.tests] == [(1, 6.0), (2, 0.0)]
    assert (wafer.summary.number_of_defects, wafer.summary.number_of_dies) == (1, 1)
    assert ' 255 "Not inspected";' in (tmp_path / "lot.klarf").read_text()
    assert not (tmp_path / "lot-2.klarf").exists()


@pytest.mark.parametrize(
    ("fields", "expected_counts"),
    [
        ({"run": "a", "context": {"lot": "L1", "wafer": 2, "step": "M1"}}, {"2": 176}),
        ({"run": "a"}, {"1": 176, "2": 176}),
        ({"run": "a", "context": {"lot": "L1"}}, {"1": 176, "2": 176}),
        ({"run": "lost", "context": {"lot": "L1", "wafer": 9, "step": "M1"}}, {"9": 176}),
        ({"run": "lost"}, {"1": 176, "2": 176, "3": 176}),
        ({"run": "lost", "context": {"lot": "L2"}}, {}),
    ],
)
def test_missed_frames_mark_each_wafer_that_they_may_belong_to(write_klarf, fields, expected_counts):
    context = WAFER_CONTEXT | {"center_x_um": 1500, "center_y_um": -10}
    klarf = write_klarf(
        make_uninspected("missed", source="sem", count=176, **fields),
        *(
            make_outcome(context=context | {"wafer": index}, source="sem", run=run)
            for index, run in enumerate("aab", 1)
        ),
    )
    assert {wafer.id: count_classes(wafer)[254] for wafer in klarf.wafers if wafer.defects} == expected_counts
    assert all(defect.point == (0, 0) for wafer in klarf.wafers for defect in wafer.defects)


def test_missing_frame_records_are_bounded(write_klarf, monkeypatch):
    monkeypatch.setattr("simref.reporting.klarf.MAX_MISSING_FRAME_RECORDS", 3)
    klarf = write_klarf(make_outcome(context=WAFER_CONTEXT), make_uninspected("missed", count=2**60))
    assert count_classes(klarf.wafers[0]) == {254: 3}


def test_streamed_context_may_use_other_spellings_and_a_near_miss_is_named(write_klarf, caplog):
    context = {"Wafer ID" if key == "wafer" else key: value for key, value in WAFER_CONTEXT.items()}
    klarf = write_klarf(make_outcome([(145, 95, 10, 10)], context=context | {"anchor_x": 150, "ancor_y_px": 100}))
    assert (klarf.wafers[0].id, klarf.wafers[0].defects[0].x_rel) == ("W1", 100)
    assert "'ancor_y_px' is not a context key, but resembles anchor_y_px" in caplog.text


def test_tall_pixels_scale_y_positions_sizes_and_areas(write_klarf):
    klarf = write_klarf(make_outcome([(100, 40, 20, 10)], context=WAFER_CONTEXT, pixel_height_nm=25.0))
    (defect,) = klarf.wafers[0].defects
    assert (defect.x_rel, defect.y_rel) == (100 + 110 * 0.01, 100 - 45 * 0.025)
    assert (defect.x_size, defect.y_size, defect.area, klarf.wafers[0].tests[0].area) == (0.2, 0.25, 0.05, 15.0)


@pytest.mark.parametrize(
    ("change", "expected_count"),
    [({"x_um": 100.29, "y_um": 99.81}, 1), ({"x_um": 99.8}, 1), ({"x_um": 100.31}, 2), ({"y_um": 100.21}, 2)],
)
def test_site_tolerance_is_a_tenth_of_the_field(write_klarf, change, expected_count):
    klarf = write_klarf(
        make_uninspected("error", context=WAFER_CONTEXT | {"x_um": 100.01}),
        *(make_outcome([(150, 100, 4, 4)], context=WAFER_CONTEXT | fields, recipe=RECIPE) for fields in ({}, change)),
    )
    assert count_classes(klarf.wafers[0]) == {0: expected_count}
    assert klarf.wafers[0].tests[0].area == 6.0 * expected_count


@pytest.mark.parametrize("is_reversed", [False, True])
def test_defect_that_a_shifted_reinspection_does_not_cover_is_kept(write_klarf, tmp_path, is_reversed):
    outcomes = [
        make_outcome([(150, 100, 4, 4), BOX], context=WAFER_CONTEXT, acquired_at="2026-03-01T06:00:00Z"),
        make_outcome(context=WAFER_CONTEXT | {"x_um": 100.2}, acquired_at="2026-03-01T07:00:00Z"),
    ]
    (wafer,) = write_klarf(*outcomes[:: -1 if is_reversed else 1]).wafers
    assert ([defect.x_rel for defect in wafer.defects], wafer.tests[0].area) == ([100.12], 6.0)
    assert (tifffile.imread(tmp_path / "lot.klarf.tif") > 190).sum() == 4 * 6


def test_classes_have_their_numbers_and_nuisances_have_their_own_test(tmp_path):
    outcomes = [
        make_classified_outcome(["bridge", "unknown", "particle"], ["grain"], context=WAFER_CONTEXT),
        make_classified_outcome([], ["grain"], context=WAFER_CONTEXT | {"wafer": "W2"}),
    ]
    write_output(tmp_path, outcomes, tmp_path / "lot.klarf", KlarfOptions(class_numbers={"Particle": 41}))
    first, second = Klarf.load_from_file(tmp_path / "lot.klarf").wafers
    classes = [(defect.class_number, defect.test_id, defect.image_count) for defect in first.defects + second.defects]
    assert classes == [(3, 1, 1), (0, 1, 1), (41, 1, 1), (9, 3, 1), (9, 3, 1)]
    assert (first.summary.number_of_defects, second.summary.number_of_defects) == (3, 0)
    lookup = 'ClassLookup 4\n 0 "Unclassified"\n 3 "bridge"\n 9 "grain"\n 41 "particle";'
    assert (tmp_path / "lot.klarf").read_text().count(lookup) == 2


def test_close_ups_follow_their_detections_when_a_review_moves_or_adds_some(tmp_path):
    result, thumbnails = make_classified_outcome(["bridge", "particle"], ["grain"], context=WAFER_CONTEXT)
    (first, second), (third,) = result.defects, result.nuisances
    reviewed = result.copy_with(defects=(third, replace(second, id=4), second), nuisances=(first,))
    klarf_module.write_klarf(tmp_path / "lot.klarf", [(reviewed, thumbnails)])
    defects = Klarf.load_from_file(tmp_path / "lot.klarf").wafers[0].defects
    assert [defect.image_count for defect in defects] == [1, 0, 1, 1]
    close_ups = tifffile.imread(tmp_path / "lot.klarf.tif", key=slice(None))
    assert (close_ups[:, 48] > 190).sum(axis=1).tolist() == [10, 8, 6]


def test_cluster_number_marks_repeaters_and_clusters(write_klarf):
    (wafer,) = write_klarf(*generate_patterned_wafer()).wafers
    dies = {n: [(d.x_index, d.y_index) for d in wafer.defects if d.cluster_number == n] for n in range(3)}
    assert dies == {0: [(6, 4)], 1: REPEATER_DIES, 2: [CLUSTER_DIE] * 10}


def test_version_1_8_has_the_same_defects_and_replaces_version_1_2(tmp_path):
    outcomes = [make_classified_outcome(["bridge"], context=WAFER_CONTEXT | {"wafer": name}) for name in ("W1", "W2")]
    path, documents = tmp_path / "lot.klarf", []
    for version in "1.2", "1.8", "1.8":
        summary = klarf_module.write_klarf(path, outcomes, KlarfOptions(version))
        documents.append(read_document(path))
    assert summary == ([path, tmp_path / "lot.klarf.tif"], [], True)
    assert list_candidates(documents[0]) == list_candidates(documents[2])
    assert (
        '1 100630 99070 0 0 60 60 3600 85 3 1 0 0 0 0 1 Images 1 { "lot.klarf.tif" "TIFF" 2 "0" } ;' in path.read_text()
    )


@pytest.mark.parametrize("fields", [{"context": WAFER_CONTEXT | {"die_x": 1}}, {}])
def test_write_klarf_reports_an_incomplete_wafer_and_one_without_locations(tmp_path, fields):
    outcomes = [make_outcome(context=WAFER_CONTEXT), make_uninspected("missed", **fields)]
    assert not klarf_module.write_klarf(tmp_path / "a.klarf", outcomes).is_complete
    paths, (warning,), is_complete = klarf_module.write_klarf(tmp_path / "b.klarf", [make_outcome([BOX])])
    assert (paths, is_complete) == ([], False) and "its context lacks" in warning
