from review_factory import append_to_journal, make_site, synchronise_service

from simref.inspection.inspector import Inspector
from simref.review.judging import Stroke, judge_defects, paint_miss
from simref.review.sensitivity import Sensitivity
from simref.review.store.recipes import list_recipes
from simref.simulator.sem import Simulator

BOX = (20, 30, 6, 4)


def compute_steps(service):
    with service.database.begin_read() as connection:
        return {step.value: step for step in Sensitivity(connection, list_recipes(connection)[0]).compute_steps()}


def test_each_step_flags_the_frames_that_inspection_at_its_rate_would(state, open_service, recipe_path):
    simulator = Simulator("lines", 0)
    frames = [
        simulator.generate_frame(index, (128, 128 + 64 * (index % 2)), defective=index % 3 == 0).pixels
        for index in range(24)
    ]
    inspector = Inspector(recipe_path, "openvino", "fp32", false_alarm_rate=0.01)
    append_to_journal(state, *((None, result) for result in inspector.inspect_batch(frames)))
    synchronise_service(service := open_service(state, recipes=[recipe_path]))

    steps = compute_steps(service)

    for rate in 1e-8, 0.01, 0.2:
        inspector.false_alarm_rate = rate
        assert steps[rate].flagged == sum(result.verdict == "defective" for result in inspector.inspect_batch(frames))
    assert (steps[0.01].gained, steps[0.01].lost) == (0, 0) and steps[1e-8].flagged < steps[0.2].flagged


def test_steps_count_the_judged_frames_that_they_gain_and_lose(state, service):
    scores = [(1.12, [BOX]), (1.35, [BOX]), (2.0, [BOX]), (0.93, []), (0.82, [])]
    append_to_journal(state, *(make_site(x, boxes, score=score) for x, (score, boxes) in enumerate(scores)))
    synchronise_service(service)
    judge_defects(service.database, "reviewer1", [1], "nuisance")
    judge_defects(service.database, "reviewer1", [2], None)
    paint_miss(service.database, "reviewer1", 4, [Stroke(3, [(50, 50)])], "unknown")

    steps = compute_steps(service)

    assert [steps[threshold][1:] for threshold in (1.5, 1.2, 1, 0.9, 0.8)] == [
        (1, 0, 2, 0, 1, 1),
        (2, 0, 1, 0, 0, 1),
        (3, 0, 0, 0, 0, 0),
        (4, 1, 0, 1, 0, 0),
        (5, 2, 0, 1, 0, 0),
    ]
