"""What an export shows after a full disk, a kill or damage, with a real daemon process."""

import pytest
from daemon_process import wait_until
from fake_inspector import CLEAN, DEFECTIVE, WAIT, make_frame, query_journal
from journal_factory import damage_page, read_results, read_verdicts

from simref.transport import wire


def make_wafer(wafer, lot="A1"):
    return {"lot": lot, "wafer": wafer, "step": "m1"}


@pytest.fixture
def send_frames(connect_push_socket):
    def send_and_wait(daemon, seqs, instruction, wafer, run="r"):
        metric = "simref_queue_frames" if instruction == WAIT else "simref_frames_total"
        expected_count = daemon.get_metric(metric) + len(seqs)
        socket = connect_push_socket(daemon)
        for seq in seqs:
            fields = {"source": "sem", "run": run, "seq": seq, "frame_id": f"frame-{seq}"}
            socket.send_multipart(
                wire.encode_frame_message(make_frame(instruction), context=wafer | {"die_x": seq}, **fields)
            )
        daemon.wait_until(lambda: daemon.get_metric(metric) >= expected_count, metric)

    return send_and_wait


def summarise_losses(daemon, **selection):
    results = read_results(daemon.state, **selection)
    return [(result.seq, result.count, result.context) for result in results if result.verdict == "missed"]


@pytest.mark.parametrize("when", ["idle", "stopping"])
def test_results_of_a_full_disk_period_are_stored_once_there_is_space(
    start_daemon, connect_subscriber, send_frames, when
):
    daemon = start_daemon()
    subscriber = connect_subscriber(daemon)
    send_frames(daemon, range(10), CLEAN, make_wafer("01"))
    daemon.set_disk_full(True)
    send_frames(daemon, range(10, 30), DEFECTIVE, make_wafer("01"))

    assert [subscriber.receive(60).journaled for _ in range(30)] == [True] * 10 + [False] * 20
    assert daemon.get_metric("simref_unjournaled_results_total") == daemon.get_metric("simref_retry_results") == 20
    assert "NOT JOURNALED" in daemon.log
    assert summarise_losses(daemon) == [(10, 20, make_wafer("01"))]

    daemon.set_disk_full(False)
    if when == "idle":
        daemon.wait_until(lambda: not daemon.get_metric("simref_retry_results"), "the retry")
        daemon.kill()
    else:
        assert daemon.stop() == 0
    assert [result.verdict for result in read_results(daemon.state)] == ["clean"] * 10 + ["defective"] * 20
    assert query_journal(daemon.state, "SELECT count(pictures) FROM results WHERE verdict = 'defective'") == [(20,)]


def test_results_beyond_retry_mb_are_missed(start_daemon, send_frames):
    daemon = start_daemon(retry_mb=0.02)
    daemon.set_disk_full(True)
    for seq in range(20):
        send_frames(daemon, [seq], DEFECTIVE, make_wafer("01"))
    retained_count = int(daemon.get_metric("simref_retry_results"))
    daemon.set_disk_full(False)
    assert daemon.stop() == 0

    assert 0 < retained_count < 20
    assert read_verdicts(daemon.state) == [
        *(("defective", seq, None) for seq in range(20 - retained_count, 20)),
        ("missed", 0, 20 - retained_count),
    ]


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_results_unstored_at_the_end_are_missed_before_and_after_a_restart(start_daemon, send_frames, ending):
    daemon = start_daemon()
    send_frames(daemon, range(2), CLEAN, make_wafer("01", lot="B"), run="earlier")
    daemon.set_disk_full(True)
    send_frames(daemon, range(3), DEFECTIVE, make_wafer("01"))
    send_frames(daemon, range(3, 8), DEFECTIVE, make_wafer("02"))
    if ending == "stop":
        assert daemon.stop() == 1 and "8 frames could not be stored" in daemon.log
    else:
        daemon.kill()
    expected = [(0, 3, make_wafer("01")), (3, 5, make_wafer("02"))]
    assert summarise_losses(daemon) == expected

    daemon.start()
    send_frames(daemon, [8], CLEAN, make_wafer("03"))
    assert daemon.stop() == 0
    assert summarise_losses(daemon, context={"lot": "A1"}) == summarise_losses(daemon, after=2) == expected
    assert summarise_losses(daemon, context={"lot": "B"}) == []
    *_, inspected, _, missed = read_results(daemon.state)
    assert inspected.result_seq == 11 and "not stored" in missed.reason


@pytest.mark.parametrize("shared_stream", [False, True])
def test_run_wholly_queued_at_sigkill_is_missed_with_its_wafers(start_daemon, send_frames, shared_stream):
    daemon = start_daemon(shared_stream=shared_stream)
    send_frames(daemon, range(2), CLEAN, make_wafer("01"), run="earlier")
    send_frames(daemon, range(3), WAIT, make_wafer("02"))
    send_frames(daemon, range(3, 5), WAIT, make_wafer("03"))
    wait_until(lambda: query_journal(daemon.state, "SELECT max(received) FROM runs") == [(5,)], "their receipt")
    daemon.kill()
    expected = [(0, 3, make_wafer("02")), (3, 2, make_wafer("03"))]
    assert summarise_losses(daemon, context={"lot": "A1"}) == expected

    assert daemon.start().stop() == 0
    assert summarise_losses(daemon, context={"lot": "A1"}) == expected
    assert summarise_losses(daemon, context={"wafer": "01"}) == summarise_losses(daemon, context={"lot": "B"}) == []


def test_daemon_continues_a_damaged_journal_in_a_new_file(start_daemon, send_frames):
    daemon = start_daemon()
    send_frames(daemon, range(40), CLEAN, make_wafer("01"))
    assert daemon.stop() == 0
    damage_page(daemon.state, b'"frame-20"')
    send_frames(daemon.start(), [40], DEFECTIVE, make_wafer("02"))

    assert daemon.get_metric("simref_journal_damaged_files") == 1 and "is damaged" in daemon.log
    assert query_journal(daemon.state, "SELECT result_seq, verdict FROM results") == [(41, "defective")]
    *inspected, missed = read_results(daemon.state)
    assert missed.seq <= 20 < missed.seq + missed.count and missed.context == make_wafer("01")
    assert len(inspected) == 41 - missed.count > 30
