import threading

from simref.daemon.background import BackgroundQueue, run_in_background
from simref.daemon.sampler import Sampler


def test_queue_refuses_tasks_while_full_and_a_failed_task_frees_its_capacity(caplog):
    queue, results, is_done = BackgroundQueue(100_000), [], threading.Event()
    queue.reserve_task(lambda result: 1 / 0, 10)("first")
    queue.reserve_task(lambda result: results.append(result) or is_done.set(), 10**9)("second")
    assert queue.reserve_task(results.append, 1) is None

    with run_in_background("test", queue.run_next_task, 0.01):
        assert is_done.wait(60)
    assert results == ["second"] and "ZeroDivisionError" in caplog.text
    assert queue.reserve_task(results.append, 1)


def test_exit_runs_the_queued_tasks():
    queue, results = BackgroundQueue(10**6), []
    with run_in_background("test", queue.run_next_task, 3600):
        for index in range(3):
            queue.reserve_task(results.append, 1)(index)
    assert results == [0, 1, 2]


def test_sampler_selects_its_fraction_from_every_site_of_a_die():
    sampler = Sampler()
    indices = [index for index in range(10_000) if sampler.select_next(0.01)]
    assert indices[0] == 0 and 98 <= len(indices) <= 102 and {index % 10 for index in indices} == set(range(10))
