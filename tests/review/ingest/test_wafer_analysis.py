from review_factory import append_to_journal, make_site, query_database, synchronise_service

from simref.review.judging import judge_defects, undo_action

BOX = (20, 30, 6, 4)
PATTERNS = "SELECT kind, defect_count FROM patterns"


def test_repeater_follows_the_judgements(state, service):
    append_to_journal(
        state, *(make_site(x, [BOX] if x < 4 else []) for x in range(8)), make_site(8, [(250, 150, 4, 4)])
    )
    synchronise_service(service)
    assert query_database(service, PATTERNS) == [("repeater", 4)]
    assert query_database(service, "SELECT pattern_number FROM defects") == [(1,)] * 4 + [(None,)]

    action = judge_defects(service.database, "reviewer1", [1, 2], "nuisance")
    synchronise_service(service)
    assert query_database(service, PATTERNS) == []
    assert query_database(service, "SELECT count(pattern_number) FROM defects") == [(0,)]

    undo_action(service.database, "reviewer1", action.action_id)
    synchronise_service(service)
    assert query_database(service, PATTERNS) == [("repeater", 4)]


def test_wafer_is_compared_only_with_wafers_of_its_step(state, service):
    def make_wafer(name, step, defect_count):
        boxes = [(5 + 7 * index, 30, 3, 3) for index in range(defect_count)]
        return make_site(0, boxes, context={"wafer": name, "step": step})

    wafers = [make_wafer(f"W{index}", step, count) for index in range(12) for step, count in [("M1", 2), ("M2", 35)]]
    append_to_journal(state, *wafers, make_wafer("bad", "M1", 35), with_pixels=False)
    synchronise_service(service)

    excursions = query_database(service, "SELECT name, excursion, round(centre) FROM wafers WHERE excursion NOTNULL")
    assert excursions == [("bad", "high", round(2 / 6e-8))]


def test_two_recipes_that_inspect_the_same_sites_are_analysed_apart(state, service):
    for name in "m1", "m2":
        recipe = {"name": name, "sha256": "ab"}
        append_to_journal(state, *(make_site(x, [BOX] if x < 4 else [], recipe=recipe) for x in range(8)))
    synchronise_service(service)

    assert query_database(service, PATTERNS) == [("repeater", 4)] * 2
    assert query_database(service, "SELECT pattern_number FROM defects") == [(1,)] * 4 + [(2,)] * 4
