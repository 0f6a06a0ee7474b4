import csv
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace
from review_factory import append_to_journal, make_site, make_uninspected, query_database, synchronise_service

from simref.classification.labels import read_class_labels
from simref.core.errors import SimrefError
from simref.core.frame import Frame
from simref.io.image_files import read_frame, read_mask
from simref.journal.pixel_files import get_pixel_path
from simref.review.judging import Stroke, judge_defects, paint_miss, undo_action
from simref.review.labels import summarise_labels, write_labels
from simref.review.reviewed_results import read_reviewed_results
from simref.review.store.classes import add_class

BOXES = [(20, 30, 6, 4), (100, 100, 8, 8)]
STROKE = Stroke(3, [(200.5, 50.5), (210.5, 50.5)])
CLASSES = "SELECT class_name FROM defects WHERE is_current ORDER BY id"
COUNTS = "SELECT defect_count, nuisance_count, reviewed_count FROM wafers"


@pytest.fixture
def database(state, service):
    """Frame 1 has defects 1 and 2, and frame 2 is clean."""
    append_to_journal(state, make_site(0, BOXES), make_site(1))
    synchronise_service(service)
    with service.database.begin_write() as connection:
        add_class(connection, "bridge", False)
    return service.database


def export_labels(database, directory):
    with database.begin_read() as connection:
        write_labels(connection, "m1", directory)
        return summarise_labels(connection, "m1")


def test_undo_restores_the_previous_judgement_and_the_log_keeps_both(database, service):
    judge_defects(database, "reviewer1", [1], "bridge")
    action = judge_defects(database, " reviewer  two ", [1, 2], "nuisance")
    assert action.overruled_reviewers == ("reviewer1",) and query_database(service, COUNTS) == [(0, 2, 2)]

    undo_action(database, "reviewer1", action.action_id)

    assert query_database(service, CLASSES) == [("bridge",), ("unknown",)]
    assert query_database(service, COUNTS) == [(2, 0, 1)]
    assert query_database(service, "SELECT reviewer, undone_by FROM actions") == [
        ("reviewer1", None),
        ("reviewer two", "reviewer1"),
    ]


def test_undo_leaves_a_colleagues_later_judgement(database, service):
    action = judge_defects(database, "reviewer1", [1, 2], "nuisance")
    judge_defects(database, "reviewer2", [2], "bridge")

    undo_action(database, "reviewer1", action.action_id)

    assert query_database(service, CLASSES) == [("unknown",), ("bridge",)]


def test_concurrent_judgements_are_all_logged_and_the_last_stands(database, service):
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda name: judge_defects(database, name, [1, 2], name), ["bridge", "nuisance"] * 10))

    reviewers = query_database(service, "SELECT reviewer FROM actions ORDER BY id")
    assert len(reviewers) == 20 and query_database(service, CLASSES) == [reviewers[-1]] * 2
    assert query_database(service, "SELECT sum(defect_count) FROM class_counts") == [(2,)]


@pytest.mark.parametrize(
    ("reviewer", "defect_ids", "class_name", "message"),
    [
        (" ", [1], "bridge", "1 to 64 printable characters"),
        ("=1+1", [1], "bridge", "spreadsheet"),
        ("reviewer1", [1, 99], "bridge", "no defect 99"),
        ("reviewer1", [1], "brige", "no class 'brige'"),
        ("reviewer1", range(5001), "bridge", "5,001 defects are selected"),
    ],
)
def test_invalid_judgement_changes_nothing(database, service, reviewer, defect_ids, class_name, message):
    with pytest.raises(SimrefError, match=message):
        judge_defects(database, reviewer, defect_ids, class_name)

    assert query_database(service, "SELECT * FROM actions") == []


@pytest.mark.parametrize("name", ["Bridge", "unknown", "Unclassified", "NUISANCE"])
def test_class_name_that_exists_is_refused(database, name):
    with database.begin_write() as connection, pytest.raises(SimrefError, match="exists already"):
        add_class(connection, name, False)


def test_painted_miss_is_a_defect_until_the_painting_is_undone(database, service):
    action = paint_miss(database, "reviewer1", 2, [STROKE], "unknown")
    judge_defects(database, "reviewer2", action.defect_ids, "bridge")
    assert query_database(service, "SELECT x, y, box_x, box_width, die_x FROM defects WHERE id = 3") == [
        (205, 50, 197, 17, 1)
    ]
    assert query_database(service, COUNTS) == [(3, 0, 1)]

    undo_action(database, "reviewer1", action.action_id)

    assert query_database(service, COUNTS) == [(2, 0, 0)]


def test_miss_needs_pixels_under_its_strokes(database, state, service):
    append_to_journal(state, make_site(2, BOXES), with_pixels=False)
    synchronise_service(service)

    with pytest.raises(SimrefError, match="outside the frame"):
        paint_miss(database, "reviewer1", 2, [Stroke(3, [(-50, 50)])], "unknown")
    with pytest.raises(SimrefError, match="not stored"):
        paint_miss(database, "reviewer1", 3, [STROKE], "unknown")


def test_labels_outlive_the_journal_and_have_the_masks_as_reviewed(database, state, tmp_path):
    judge_defects(database, "reviewer1", [1], "nuisance")
    paint_miss(database, "reviewer1", 2, [STROKE], "bridge")
    shutil.rmtree(state)

    summary = export_labels(database, tmp_path / "labels")

    assert summary == (2, 0, 0, 1, 1, 1, {"nuisance": 1, "bridge": 1})
    first_mask, second_mask = map(read_mask, sorted((tmp_path / "labels" / "masks").iterdir()))
    assert np.array_equal(first_mask, make_site(0, BOXES[1:])[1].mask > 0) and second_mask[50, 197:214].all()
    labels = read_class_labels(tmp_path / "labels" / "classes.csv")
    assert [(point.x, point.y, point.class_name) for point in labels.points] == [
        (22, 31, "nuisance"),
        (205, 50, "bridge"),
    ]
    assert labels.nuisance_flags == {"nuisance": True, "bridge": False}
    assert np.array_equal(read_frame(labels.points[0].path).pixels, make_site(0, BOXES)[0].pixels)


def test_erasing_a_nuisance_spares_a_defect_inside_its_box(state, service, tmp_path):
    frame, result = make_site(0, [(10, 10, 40, 40), (25, 25, 4, 4)])
    result.mask[14:46, 14:46] = 0
    result.mask[25:29, 25:29] = 255
    append_to_journal(state, (frame, result))
    synchronise_service(service)
    judge_defects(service.database, "reviewer1", [1], "nuisance")

    export_labels(service.database, tmp_path / "labels")

    assert read_mask(tmp_path / "labels" / "masks" / "frame-000000001.png").sum() == 16


def test_label_of_a_16_bit_frame_is_its_image_area(state, service, tmp_path):
    frame, result = make_site(0, BOXES, inspected=(0, 10, 300, 150))
    pixels = frame.pixels.astype(np.uint16) * 16
    outcome = Frame(pixels, 12, 10.0, (0, 10, 300, 150)), result.copy_with(reference=result.reference[10:160])
    append_to_journal(state, outcome)
    synchronise_service(service)
    judge_defects(service.database, "reviewer1", [2], "nuisance")
    shutil.rmtree(state)

    export_labels(service.database, tmp_path / "labels")

    label = read_frame(tmp_path / "labels" / "images" / "frame-000000001.tif")
    assert np.array_equal(label.pixels, pixels[10:160]) and (label.bits, label.pixel_size_nm) == (12, 10)
    [row] = csv.DictReader((tmp_path / "labels" / "classes.csv").read_text("utf-8-sig").splitlines())
    assert (row["x"], row["y"], row["reviewer"]) == ("103", "93", "reviewer1")


def test_labels_say_which_judged_frames_have_no_pixels(database, state, service, tmp_path):
    append_to_journal(state, make_site(2, BOXES[:1]), with_pixels=False)
    synchronise_service(service)

    assert judge_defects(database, "reviewer1", [1, 3], "bridge").frames_without_pixels == 1

    assert export_labels(database, tmp_path / "labels")[:2] == (1, 1)
    assert (tmp_path / "labels" / "INCOMPLETE.txt").read_text().endswith(": 3\n")


def test_reviewed_results_override_the_automatic_classes(database, state, service):
    frame, result = make_site(2, BOXES[:1])
    nuisance = replace(result.defects[0], class_name="charging", class_number=9)
    filtered = result.copy_with(verdict="clean", defects=(), nuisances=(nuisance,), mask=None)
    append_to_journal(state, (frame, filtered), make_uninspected("missed"))
    synchronise_service(service)
    judge_defects(database, "reviewer1", [1, 2], "charging")
    judge_defects(database, "reviewer1", [3], "bridge")
    paint_miss(database, "reviewer1", 2, [STROKE], "bridge")

    with database.begin_read() as connection:
        outcomes = list(read_reviewed_results(connection, 1))

    assert [(result.verdict, [defect.class_name for defect in result.defects]) for result, _ in outcomes] == [
        ("clean", []),
        ("defective", ["bridge"]),
        ("defective", ["bridge"]),
        ("missed", []),
    ]
    assert [nuisance.class_number for nuisance in outcomes[0][0].nuisances] == [9, 9]
    assert [len(thumbnails.windows) for _, thumbnails in outcomes[:3]] == [2, 1, 1]


def test_pixels_that_the_daemon_writes_after_the_judgement_are_retained(database, state, service, tmp_path):
    late_path = get_pixel_path(state, 1).rename(tmp_path / "late")
    assert judge_defects(database, "reviewer1", [1], "bridge").frames_without_pixels == 1
    late_path.rename(get_pixel_path(state, 1))
    synchronise_service(service)

    service.apply_retention()
    shutil.rmtree(state)

    assert export_labels(database, tmp_path / "labels")[:2] == (1, 0)
