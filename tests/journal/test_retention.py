from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

from fake_inspector import query_journal
from journal_factory import make_transaction, prune_journal, read_results, read_verdicts, write_results

from simref.journal import retention
from simref.journal.schema import FILE_NAME, RunState, make_run_key
from simref.journal.writer import Journal


def write_wafers(state_directory):
    """Write wafers 1 and 2 of 10 frames each, one frame a second, and prune the first 14 frames."""
    for seq in range(20):
        context = {"lot": "A", "wafer": seq // 10 + 1, "die_x": seq}
        write_results(state_directory, 100 + seq, {"seq": seq, "context": context}, runs={"r": RunState(seq + 1)})
    for cutoff_time in 105, 112, 114:
        prune_journal(state_directory, 2**30, cutoff_time)


def read_losses(state_directory, **selection):
    results = read_results(state_directory, **selection)
    return [(result.seq, result.count, result.context) for result in results if result.verdict == "missed"]


def test_pruned_results_are_missed_with_their_wafer_in_every_selection_that_reaches_them(tmp_path):
    write_wafers(tmp_path)
    first, second = (0, 10, {"lot": "A", "wafer": 1}), (10, 4, {"lot": "A", "wafer": 2})

    assert read_losses(tmp_path) == read_losses(tmp_path, after=0) == read_losses(tmp_path, run="r") == [first, second]
    assert read_losses(tmp_path, context={"wafer": "1"}) == [first]
    assert read_losses(tmp_path, context={"wafer": "2", "die_x": "12"}) == [second]
    assert read_losses(tmp_path, since=datetime.fromtimestamp(113, UTC)) == [second]
    assert read_losses(tmp_path, after=12) == [(12, 2, {"lot": "A", "wafer": 2})]
    assert "retention" in read_results(tmp_path)[-1].reason
    for selection in (
        {"after": 14},
        {"since": datetime.fromtimestamp(114, UTC)},
        {"context": {"lot": "B"}},
        {"run": "x"},
    ):
        assert read_losses(tmp_path, **selection) == []


def test_a_new_inspection_supersedes_a_pruned_result(tmp_path):
    write_wafers(tmp_path)
    write_results(tmp_path, 200, *({"seq": seq} for seq in range(13)))
    assert read_losses(tmp_path) == [(13, 1, {"lot": "A", "wafer": 2})]


def test_pruning_a_whole_run_keeps_its_losses_and_result_seq(tmp_path):
    write_wafers(tmp_path)
    prune_journal(tmp_path, 2**30, cutoff_time=250)

    assert read_verdicts(tmp_path, context={"lot": "A"}) == [("missed", 0, 10), ("missed", 10, 10)]
    with closing(Journal(tmp_path)) as journal:
        assert journal.last_result_seq == 20 and journal.get_run_state(make_run_key("sem", "r")) is None


def test_results_pruned_by_a_release_without_losses_are_missed_once(tmp_path):
    write_results(tmp_path, 1, {"seq": 0, "run": "old"}, runs={"old": RunState(1)})
    write_wafers(tmp_path)
    for table in "losses", "contexts":
        query_journal(tmp_path, f"DROP TABLE {table}")

    assert read_losses(tmp_path) == [(0, 14, None), (None, 1, None)]
    assert read_losses(tmp_path, context={"wafer": "2"})[0] == (0, 14, None)
    assert read_losses(tmp_path, after=0) == [(None, 15, None)]
    assert read_losses(tmp_path, since=datetime.fromtimestamp(115, UTC)) == []


def test_losses_are_bounded_and_expired_ones_are_still_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "MAX_LOSS_ROWS", 10)
    write_results(tmp_path, 1, *({"seq": 0, "run": run} for run in range(50)))
    prune_journal(tmp_path, 2**30, cutoff_time=2)

    assert query_journal(tmp_path, "SELECT count(*) FROM losses") == [(9,)]
    assert read_losses(tmp_path) == [(0, 1, None)] * 9 + [(None, 41, None)]


def test_a_shared_stream_needs_one_loss_for_each_wafer(tmp_path):
    write_results(tmp_path, 1, *({"seq": seq} for seq in range(0, 100, 2)), runs={"r": RunState(99, shared=True)})
    prune_journal(tmp_path, 2**30, cutoff_time=2)
    assert read_verdicts(tmp_path) == [("missed", 0, 99)]


def test_pruning_by_size_keeps_the_newest_results_and_reuses_the_file(tmp_path):
    for batch in range(8):
        results = ({"seq": seq, "frame_id": "x" * 1500} for seq in range(300 * batch, 300 * batch + 300))
        write_results(tmp_path, batch, *results, runs={"r": RunState(300 * batch + 300)})
        used_bytes = prune_journal(tmp_path, 2**20, cutoff_time=0)
    *retained, loss = read_verdicts(tmp_path)

    assert 0.8 * 2**20 < used_bytes <= 2**20 and (tmp_path / FILE_NAME).stat().st_size < 2 * 2**20
    assert retained == [("clean", seq, None) for seq in range(2400 - len(retained), 2400)]
    assert loss == ("missed", 0, 2400 - len(retained))


def test_pruning_by_size_deletes_runs_without_frames(tmp_path):
    write_results(tmp_path, 1, runs={f"{run:0200}": RunState(total=0) for run in range(6000)})
    assert prune_journal(tmp_path, 2**20, cutoff_time=0) <= 2**20


def test_results_are_committed_while_another_thread_plans_pruning(tmp_path, monkeypatch):
    write_results(tmp_path, 100.0, *({"seq": seq} for seq in range(3)))
    plan_pruning = retention.plan_pruning

    def plan_and_commit(*arguments):
        plan = plan_pruning(*arguments)
        with ThreadPoolExecutor(1) as executor:
            executor.submit(journal.commit, make_transaction(3, 300.0, {"seq": 3})).result(timeout=60)
        return plan

    monkeypatch.setattr(retention, "plan_pruning", plan_and_commit)
    with closing(Journal(tmp_path)) as journal:
        assert journal.prune_oldest(2**30, cutoff_time=200.0)
        assert journal.pruned_result_seq == 3

    assert read_verdicts(tmp_path) == [("clean", 3, None), ("missed", 0, 3)]
