import shutil
import time
from collections import Counter
from contextlib import closing

import pytest
from factories import read_file_contents
from hypothesis import given, settings
from hypothesis import strategies as st
from journal_factory import damage_page, prune_journal, read_results
from klarf_reader.klarf import Klarf
from review_factory import (
    START_TIME,
    append_to_journal,
    make_site,
    make_uninspected,
    query_database,
    synchronise_service,
)

from simref.core.errors import SimrefError
from simref.journal.pixel_files import get_pixel_path
from simref.journal.reader import read_journals
from simref.reporting.klarf import write_klarf
from simref.review.ingest import sources
from simref.review.ingest.retention import delete_expired_frames
from simref.review.judging import judge_defects
from simref.review.reviewed_results import read_reviewed_results
from simref.review.service import ReviewService, ReviewSettings

BOX = (20, 30, 6, 4)
WAFER_COUNTS = "SELECT name, inspected_count, uninspected_count, defect_count FROM wafers ORDER BY id"


def count_verdicts(service):
    synchronise_service(service)
    return dict(query_database(service, "SELECT verdict, sum(frame_count) FROM frames WHERE is_current GROUP BY 1"))


def test_results_are_imported_once_across_polls_and_restarts(state, open_service, monkeypatch):
    monkeypatch.setattr(sources, "BATCH_LENGTH", 2)
    append_to_journal(state, make_site(0, [BOX]), make_site(1), make_site(2))
    assert open_service(state).follower.poll_sources()
    service = open_service(state)
    append_to_journal(state, make_site(3, [BOX, (50, 50, 3, 3)]))
    synchronise_service(service)

    assert query_database(service, "SELECT source_index, has_pixels FROM frames") == [(1, 1), (2, 1), (3, 1), (4, 1)]
    assert query_database(service, WAFER_COUNTS) == [("W1", 4, 0, 3)]
    [(x_um, y_um, size_nm)] = query_database(service, "SELECT x_um, y_um, size_nm FROM defects WHERE id = 1")
    assert (x_um, y_um, size_nm) == pytest.approx((100.23, 99.68, 60))


def test_following_changes_no_stored_file(state, open_service):
    append_to_journal(state, make_site(0, [BOX]))
    contents = read_file_contents(state)

    synchronise_service(service := open_service(state))
    judge_defects(service.database, "reviewer1", [1], "nuisance")

    assert read_file_contents(state).items() >= contents.items()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.sampled_from(["clean", "defective", "error", "missed"]), st.integers(0, 5), st.integers(1, 3)),
        min_size=1,
        max_size=10,
    ).filter(lambda results: sum(verdict == "missed" for verdict, _, _ in results) <= 1)
)
def test_standing_verdicts_of_resent_frames_are_those_of_export(tmp_path_factory, results):
    directory = tmp_path_factory.mktemp("resent")
    outcomes = [
        make_uninspected(verdict, seq=seq, count=count if verdict == "missed" else None)
        for verdict, seq, count in results
    ]
    append_to_journal(directory / "state", *outcomes)
    expected = Counter()
    for result in read_results(directory / "state"):
        expected[result.verdict] += result.count or 1

    with closing(ReviewService(ReviewSettings(sources=[directory / "state"], database_directory=directory))) as service:
        assert count_verdicts(service) == expected


def test_latest_inspection_of_a_site_stands_and_an_error_does_not_replace_it(state, service):
    error = make_uninspected("error", context=make_site()[1].context)
    append_to_journal(state, error, make_site(0, [BOX, (50, 50, 3, 3)]), make_site(0, [BOX]), error)

    assert count_verdicts(service) == {"defective": 1}
    assert query_database(service, WAFER_COUNTS) == [("W1", 1, 0, 1)]
    assert query_database(service, "SELECT area_um2 FROM wafers") == [(pytest.approx(6),)]


@pytest.mark.parametrize("is_later_first", [False, True])
def test_site_imaged_again_with_a_stage_error_has_the_defects_of_its_klarf(state, service, tmp_path, is_later_first):
    earlier = make_site(0, [(2, 50, 4, 4), (100, 50, 4, 4)], {"x_um": 99.9}, acquired_at="2026-01-01T00:00:00Z")
    later = make_site(0, [(80, 50, 4, 4)], {"x_um": 100.1}, acquired_at="2026-01-01T01:00:00Z")
    neighbour = make_site(0, [BOX], {"x_um": 103})
    append_to_journal(state, *[earlier, later][:: -1 if is_later_first else 1], neighbour)
    write_klarf(tmp_path / "export.klarf", read_journals([state]))

    assert count_verdicts(service) == {"defective": 2}
    with service.database.begin_read() as connection:
        write_klarf(tmp_path / "review.klarf", read_reviewed_results(connection, 1))
    positions = [x_um for (x_um,) in query_database(service, "SELECT x_um FROM defects WHERE is_current ORDER BY 1")]
    assert positions == pytest.approx([99.94, 100.92, 103.23])
    for name in "export.klarf", "review.klarf":
        [wafer] = Klarf.load_from_file(str(tmp_path / name)).wafers
        assert sorted(defect.x_rel for defect in wafer.defects) == pytest.approx(positions)


def test_similarity_vectors_of_another_release_are_computed_again(state, service, open_service):
    append_to_journal(state, make_site(0, [BOX]))
    synchronise_service(service)
    vectors = query_database(service, "SELECT vector FROM features")
    with service.database.begin_write() as connection:
        for table in "features", "feature_probe":
            connection.execute(f"UPDATE {table} SET vector = zeroblob(length(vector))")

    synchronise_service(service := open_service(state))

    assert query_database(service, "SELECT vector FROM features") == vectors


def test_inspections_of_a_site_by_two_recipes_both_stand(state, service):
    versions = [("m1", "1"), ("m1", "2"), ("m2", "3")]
    append_to_journal(state, *(make_site(recipe={"name": name, "sha256": sha256}) for name, sha256 in versions))

    assert count_verdicts(service) == {"clean": 2}


def test_missed_frames_count_against_the_wafers_beside_them_until_they_are_sent_again(state, service):
    wafers = [make_site(0, context={"wafer": name}, seq=seq) for name, seq in [("A", 0), ("B", 1), ("C", 4)]]
    append_to_journal(state, *wafers, make_uninspected("missed", seq=2, count=2))
    query = "SELECT name, unattributed_count FROM wafers WHERE name != ''"
    synchronise_service(service)
    assert dict(query_database(service, query)) == {"A": 0, "B": 2, "C": 2}

    append_to_journal(state, *(make_site(seq, context={"wafer": "B"}, seq=seq) for seq in (2, 3)))

    assert count_verdicts(service) == {"clean": 5}
    assert dict(query_database(service, query)) == {"A": 0, "B": 0, "C": 0}


def test_results_that_were_pruned_before_they_were_imported_are_missed(state, service):
    append_to_journal(state, make_site(0), make_site(1))
    synchronise_service(service)
    append_to_journal(state, make_site(2), make_site(3), make_site(4))
    prune_journal(state, 2**30, START_TIME + 4.5)

    assert count_verdicts(service) == {"clean": 3, "missed": 2}
    assert query_database(service, WAFER_COUNTS) == [("W1", 3, 2, 0)]


def test_results_on_a_damaged_page_are_missed(state, open_service):
    append_to_journal(state, *(make_site(index, frame_id=f"site-{index:03}") for index in range(40)), with_pixels=False)
    damage_page(state, b"site-020")

    counts = count_verdicts(open_service(state))

    assert counts["missed"] > 0 and counts["clean"] + counts["missed"] == 40


def test_new_journal_in_the_same_directory_adds_to_the_history(state, service):
    append_to_journal(state, make_site(0), make_site(1))
    synchronise_service(service)
    shutil.rmtree(state)
    synchronise_service(service)
    assert service.follower.states[0].error == "the journal is missing"

    append_to_journal(state, *(make_site(x, [BOX], run="second") for x in (2, 3, 4)), start_time=START_TIME + 100)

    assert count_verdicts(service) == {"clean": 2, "defective": 3}
    assert service.follower.states[0].error is None


def test_moved_journal_keeps_its_frames_and_judgements(state, service, open_service):
    append_to_journal(state, make_site(0, [BOX]))
    synchronise_service(service)
    judge_defects(service.database, "reviewer1", [1], "nuisance")

    service = open_service(state.rename(state.with_name("moved")))

    assert count_verdicts(service) == {"defective": 1}
    assert query_database(service, "SELECT id, class_name, is_current FROM defects") == [(1, "nuisance", 1)]


def test_two_daemons_add_to_one_wafer(state, open_service, tmp_path):
    append_to_journal(state, make_site(0, [BOX], seq=0))
    append_to_journal(tmp_path / "other", make_site(1, [BOX], seq=1))

    synchronise_service(service := open_service(state, tmp_path / "other"))

    assert query_database(service, WAFER_COUNTS) == [("W1", 2, 0, 2)]


@pytest.mark.parametrize(
    "context",
    [None, {"wafer": ["W", 1], "die_x": "left"}, {"lot": "L" * 10_000, "wafer": 7, "die_x": 10**30, "die_y": 0}],
)
def test_result_with_unusable_context_is_still_imported(state, service, context):
    frame, result = make_site(0, [BOX])
    append_to_journal(state, (frame, result.copy_with(context=context)), make_uninspected("missed", count=2**62))

    assert count_verdicts(service).keys() == {"defective", "missed"}


def test_absurd_pixel_size_counts_as_unknown(state, service):
    append_to_journal(state, *(make_site(x % 3, [BOX], pixel_size_nm=1e300) for x in range(4)), with_pixels=False)

    assert count_verdicts(service) == {"defective": 3}
    assert query_database(service, "SELECT area_um2 FROM wafers") == [(0,)]


def test_directory_that_is_no_source_is_refused(tmp_path, open_service):
    with pytest.raises(SimrefError, match=r"has neither a journal nor results\.jsonl"):
        open_service(tmp_path)


def test_retention_deletes_only_old_wafers_without_judgements(state, service):
    append_to_journal(state, *(make_site(0, [BOX], context={"wafer": name}) for name in "AB"))
    synchronise_service(service)
    judge_defects(service.database, "reviewer1", [2], "nuisance")
    assert not service.apply_retention()

    while delete_expired_frames(service.database, time.time() + 1):
        pass

    assert count_verdicts(service) == {"defective": 1}
    assert query_database(service, "SELECT name FROM wafers") == [("B",)]
    assert query_database(service, "SELECT frame_count FROM setups") == [(1,)]
    assert query_database(service, "PRAGMA foreign_key_check") == []


def test_full_database_pauses_the_import_until_the_oldest_wafer_is_deleted(state, open_service, monkeypatch):
    service = open_service(state, database_mb=1)
    append_to_journal(state, make_site(0, context={"wafer": "A", "note": "x" * 2**20}))
    synchronise_service(service)
    append_to_journal(state, make_site(0, context={"wafer": "B"}))
    assert count_verdicts(service) == {"clean": 1} and "--database-mb" in service.follower.states[0].error
    assert not service.apply_retention()

    monkeypatch.setattr("simref.review.service.MIN_IDLE_S", 0)
    while service.apply_retention():
        pass
    synchronise_service(service)

    assert query_database(service, WAFER_COUNTS) == [("B", 1, 0, 0)] and service.follower.states[0].error is None


def test_pruned_pixels_are_no_longer_listed_unless_a_judgement_retained_them(state, service):
    append_to_journal(state, *(make_site(x, [BOX]) for x in range(3)))
    synchronise_service(service)
    judge_defects(service.database, "reviewer1", [1], "nuisance")
    for result_seq in 1, 2:
        get_pixel_path(state, result_seq).unlink()

    service.apply_retention()

    assert query_database(service, "SELECT id FROM frames WHERE has_pixels ORDER BY id") == [(1,), (3,)]
