from contextlib import closing

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from review_factory import append_to_journal, make_site, make_uninspected, query_database, synchronise_service

from simref.journal.reader import read_journals
from simref.reporting.wafer_sites import WaferSites
from simref.review.reviewed_results import read_reviewed_results
from simref.review.service import ReviewService, ReviewSettings

EDGE_BOXES = [(2, 50, 4, 4), (140, 90, 4, 4), (290, 150, 4, 4)]
# Frames are 3 × 2 µm, so the tolerance is 0.3 µm along x. 100 µm is the border between two strips of the index.
VISITS = st.tuples(
    st.sampled_from(["defective", "defective", "clean", "uninspectable", "error"]),
    st.sampled_from([99.75, 99.9, 100, 100.125, 100.375, 103]),
    st.sampled_from(["m1", "m1", "m2"]),
    st.sampled_from([None, 1, 2]),
)


def make_visit(verdict, x_um, recipe_name, hour):
    fields = {"recipe": {"name": recipe_name, "sha256": "ab"}, "acquired_at": hour and f"2026-01-01T0{hour}:00:00Z"}
    _, result = make_site(0, EDGE_BOXES if verdict == "defective" else [], {"x_um": x_um}, **fields)
    if verdict in ("defective", "clean"):
        return None, result
    return make_uninspected(
        verdict, context=result.context, **fields | ({"recipe": None} if verdict == "error" else {})
    )


def summarise_klarf_sites(outcomes):
    """Return the sorted x_um of the defects, the inspected area, and the number of uninspected sites."""
    with closing(WaferSites(keep_close_ups=False)) as sites:
        for outcome in outcomes:
            sites.add_result(*outcome)
        stored = [site for wafer, setup, _ in sites.store.list_sections() for site in sites.read_sites(wafer, setup)]
    positions = sorted(record.position_um[0] for site in stored if site.is_inspected for record in site.records)
    return positions, sum(site.area_um2 for site in stored), sum(not site.is_inspected for site in stored)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(VISITS, min_size=2, max_size=7))
@example([("uninspectable", 100, "m1", None), ("clean", 100, "m2", None)])
@example([("defective", 99.9, "m1", None), ("clean", 100.125, "m1", None), ("defective", 99.9, "m1", None)])
def test_wafer_has_the_defects_area_and_gaps_of_its_klarf(tmp_path_factory, visits):
    directory = tmp_path_factory.mktemp("sites")
    append_to_journal(directory / "state", *(make_visit(*visit) for visit in visits))
    positions, area_um2, uninspected_count = summarise_klarf_sites(read_journals([directory / "state"]))

    with closing(ReviewService(ReviewSettings(sources=[directory / "state"], database_directory=directory))) as service:
        service.follower.poll_sources()
        rows = query_database(service, "SELECT x_um FROM defects WHERE is_current ORDER BY 1")
        [totals] = query_database(service, "SELECT area_um2, uninspected_count FROM wafers")
        with service.database.begin_read() as connection:
            downloaded_positions, *downloaded_totals = summarise_klarf_sites(read_reviewed_results(connection, 1))

    assert [x_um for (x_um,) in rows] == pytest.approx(positions) == downloaded_positions
    assert list(totals) == pytest.approx([area_um2, uninspected_count]) == downloaded_totals


def test_frame_that_is_sent_again_with_another_position_leaves_no_defect_behind(state, service):
    append_to_journal(state, make_site(0, EDGE_BOXES, seq=0), make_site(5, EDGE_BOXES, seq=0))
    synchronise_service(service)

    assert query_database(service, "SELECT die_x FROM defects WHERE is_current") == [(5,)] * 3
