import random

import pytest
from factories import WAFER_CONTEXT, make_inspected_frame
from wafer_factory import DIE_PITCH_UM, PLANS, SimulatedWafer

from simref.analysis.patterns import find_patterns, map_cluster_numbers
from simref.analysis.sites import Site, build_site
from simref.core.wafer_context import parse_wafer_location


def find_wafer_patterns(wafer, **options):
    return find_patterns(wafer.build_sites(), DIE_PITCH_UM, **options)


def test_site_has_the_inspected_box_and_defects_with_y_upwards():
    _, result = make_inspected_frame([(20, 40, 2, 2)], inspected=(10, 0, 290, 150), pixel_height_nm=20.0)

    site = build_site(result, parse_wafer_location(WAFER_CONTEXT))

    assert (*site.origin_um, *site.size_um) == pytest.approx((100.1, 97, 2.9, 3))
    assert site.defects_um[0] == pytest.approx((100.21, 99.18))


@pytest.mark.parametrize("fields", [{"pixel_size_nm": None}, {"verdict": "uninspectable"}])
def test_result_without_a_measured_area_is_no_site(fields):
    assert build_site(make_inspected_frame(**fields)[1], parse_wafer_location(WAFER_CONTEXT)) is None


@pytest.mark.parametrize("plan", PLANS)
def test_repeater_and_cluster_are_found_among_random_defects(plan):
    wafer = SimulatedWafer(plan, 20, seed=1)
    repeater_defects, cluster_defects = wafer.add_repeater(18, 0.1), wafer.add_cluster(60, 25_000, (-60_000, 30_000))

    repeater, cluster = find_wafer_patterns(wafer)

    assert (repeater.kind, repeater.number, cluster.kind, cluster.number) == ("repeater", 1, "cluster", 2)
    assert repeater_defects <= set(repeater.members) and len(repeater.members) <= 22
    assert len(cluster_defects & set(cluster.members)) >= 50 and len(cluster.members) <= 64
    assert abs(cluster.die[0] + 5) <= 1 and abs(cluster.die[1] - 2) <= 1
    assert len(map_cluster_numbers([repeater, cluster])) == len(repeater.members) + len(cluster.members)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(("defect_count", "fragment_mean"), [(30, 1), (300, 1), (30, 1.5)])
def test_random_defects_rarely_have_a_pattern_however_the_wafer_is_sampled(plan, defect_count, fragment_mean):
    wafers = [SimulatedWafer(plan, defect_count, seed, fragment_mean) for seed in range(8)]

    assert sum(bool(find_wafer_patterns(wafer)) for wafer in wafers) <= 1


def test_defects_that_avoid_the_edges_of_their_frames_are_no_repeater():
    wafer = SimulatedWafer("1 site a die", 0, seed=5)
    for site in range(0, len(wafer.dies), 2):
        wafer.add_defect(site, wafer.rng.uniform(0.8, 4.3, 2))

    assert find_wafer_patterns(wafer) == []


def test_two_distant_clusters_are_separate():
    wafer = SimulatedWafer("4 sites a die", 20, seed=2)
    wafer.add_cluster(40, 20_000, (-80_000, 0))
    wafer.add_cluster(30, 20_000, (80_000, 0))

    assert [pattern.die[0] < 0 for pattern in find_wafer_patterns(wafer)] == [True, False]


def test_many_defects_in_one_frame_are_a_cluster_and_no_repeater():
    wafer = SimulatedWafer("1 site a die", 10, seed=3)
    planted = {wafer.add_defect(7, (2 + index / 100, 2)) for index in range(12)}

    [cluster] = find_wafer_patterns(wafer)

    assert set(cluster.members) == planted and cluster.describe().startswith("Cluster of 12 defects, 0.1 µm across")


def test_repeater_needs_three_dies():
    sites = [Site((x, 0), (10, 10), (5, 5), ((12.0, 13.0),)) for x in range(3)]

    assert find_patterns(sites[:2], DIE_PITCH_UM) == []
    assert find_patterns(sites, DIE_PITCH_UM)[0].describe() == "Repeater in 3 dies, at (12.00, 13.00) µm"


def test_default_tolerance_grows_with_the_field_of_view():
    sites = [Site((x, 0), (0, 0), (500, 500), ((100.0 + 1.5 * x, 100.0),)) for x in range(6)]

    assert find_patterns(sites, DIE_PITCH_UM, tolerance_um=1) == []
    assert [pattern.die_count for pattern in find_patterns(sites, DIE_PITCH_UM)] == [6]


def test_repeater_is_found_whichever_die_its_frames_are_measured_from():
    sites = [Site((x, 0), (1, 10), (5, 5), ((2.0, 13.0),)) for x in range(2)]
    sites += [Site((x, 0), (12_001, 10), (5, 5), ((12_002.0, 13.0),)) for x in (4, 5)]

    assert [pattern.die_count for pattern in find_patterns(sites, DIE_PITCH_UM)] == [4]


def test_patterns_do_not_depend_on_the_order_of_sites():
    wafer = SimulatedWafer("Every third die", 20, seed=4)
    wafer.add_repeater(6, 0.02), wafer.add_repeater(6, 0.02)
    sites = wafer.build_sites()

    def list_positions(sites):
        numbers = map_cluster_numbers(find_patterns(sites, DIE_PITCH_UM))
        return {(sites[site].die, sites[site].defects_um[defect]): number for (site, defect), number in numbers.items()}

    assert set(list_positions(sites).values()) == {1, 2}
    assert list_positions(sites) == list_positions(random.Random(0).sample(sites, len(sites)))


@pytest.mark.parametrize("sites", [[], [Site((0, 0), (0, 0), (5, 5))], [Site((0, 0), (0, 0), (5, 5), ((1, 1),) * 3)]])
def test_wafer_with_hardly_any_sites_has_no_pattern(sites):
    assert find_patterns(sites, DIE_PITCH_UM) == []
