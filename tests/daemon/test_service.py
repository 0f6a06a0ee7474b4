"""End-to-end tests of the daemon, run as a real process with a fake inspector."""

import json
import os
import signal
import socket
import threading
from collections import Counter

import fake_inspector
import imagecodecs
import numpy as np
import pytest
import zmq
from daemon_process import Daemon, find_free_address, wait_until
from fake_inspector import CLEAN, DEFECTIVE, DEVICE_FAULT, RAISE, UNENCODABLE, WAIT, make_frame

from simref.client import Keys, Sender, Subscriber
from simref.daemon.message import OVERHEAD_BYTES
from simref.journal.reader import read_journals
from simref.transport import wire
from simref.transport.keys import create_keys


def encode_frame(seq, instruction=CLEAN, source="sem", run="r", side=32, **fields):
    return wire.encode_frame_message(make_frame(instruction, side), source=source, run=run, seq=seq, **fields)


def receive_results(subscriber, count):
    return [subscriber.receive(60) for _ in range(count)]


def summarise_results(results):
    return [(result.verdict, result.seq, result.count) for result in results]


def read_journal_results(*daemons):
    return [result for result, _ in read_journals([daemon.state for daemon in daemons])]


def test_result_has_the_frames_identity_and_mask_and_is_journaled_before_publication(start_daemon, connect_subscriber):
    endpoint = find_free_address()
    daemon = start_daemon(frames=endpoint, name="tool-7")
    subscriber = connect_subscriber(daemon)
    with Sender(endpoint, source="sem", run=7, timeout=60) as sender:
        sender.send(make_frame(DEFECTIVE), frame_id="é/1", context={"lot": "<A>", "die": np.array([1, 2])})
        sender.send(imagecodecs.png_encode(make_frame()))
    defective, clean = receive_results(subscriber, 2)

    assert (defective.daemon, defective.result_seq, defective.source, defective.run, defective.seq) == (
        "tool-7",
        1,
        "sem",
        7,
        0,
    )
    assert (defective.frame_id, defective.context, defective.journaled) == ("é/1", {"lot": "<A>", "die": [1, 2]}, True)
    assert defective.mask.shape == (32, 32) and np.count_nonzero(defective.mask) == 24
    assert (clean.verdict, clean.mask) == ("clean", None)
    (stored, thumbnails), _ = read_journals([daemon.state])
    assert stored == defective and len(list(thumbnails.decode_close_ups())) == 1
    assert (
        daemon.get_metric("simref_frames_total", verdict="defective") == daemon.get_metric("simref_defects_total") == 1
    )
    assert [daemon.fetch(path)[0] for path in ("/healthz", "/readyz", "/other")] == [200, 200, 404]


def test_published_header_has_the_documented_keys_in_order_and_equals_the_journaled_text(
    start_daemon, connect_push_socket, create_socket
):
    daemon = start_daemon(results=f"push+bind:{(address := find_free_address())}")
    reader = create_socket(zmq.PULL)
    monitor = reader.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED)
    reader.connect(address)
    assert monitor.poll(60_000)
    daemon.fetch("/readyz")  # a round trip gives the daemon time to complete its side of the handshake
    connect_push_socket(daemon).send_multipart(encode_frame(0, DEFECTIVE))
    _, header, _ = reader.recv_multipart()

    assert " ".join(json.loads(header)) == (
        "v daemon result_seq time source run seq frame_id acquired_at context verdict score detectors defects"
        " nuisances inspected imaging recipe backend pixel_size_nm pixel_height_nm latency_ms journaled reason"
        " count settings"
    )
    assert fake_inspector.query_journal(daemon.state, "SELECT header FROM results") == [(header.decode(),)]


def test_malformed_message_or_inspector_bug_fails_only_its_frame(start_daemon, connect_subscriber, connect_push_socket):
    daemon = start_daemon()
    subscriber, sender = connect_subscriber(daemon), connect_push_socket(daemon)
    for parts in (
        [b"junk"],
        [*encode_frame(0)[:2], b"short"],
        encode_frame(1, recipe="../../etc"),
        wire.encode_frame_message(bytes(imagecodecs.png_encode(make_frame()))[:50], source="sem", run="r", seq=2),
        *(encode_frame(seq, RAISE if seq == 4 else CLEAN) for seq in (3, 4, 5)),
        encode_frame(6, UNENCODABLE),
    ):
        sender.send_multipart(parts)
    by_seq = {result.seq: result for result in receive_results(subscriber, 8)}

    for seq, expected_reason in {
        None: "1 part",
        0: "5 bytes",
        1: "is unknown",
        2: "image",
        4: "a bug",
        6: "float32",
    }.items():
        assert by_seq[seq].verdict == "error" and expected_reason in by_seq[seq].reason
    assert by_seq[3].verdict == by_seq[5].verdict == "clean"


def test_gaps_late_join_lost_tail_and_resent_frame_are_reported(start_daemon, connect_subscriber, connect_push_socket):
    daemon = start_daemon()
    subscriber, sender = connect_subscriber(daemon), connect_push_socket(daemon)
    end = wire.encode_end_message("sem", "r", 9)
    for parts in encode_frame(2), encode_frame(6), end, end, encode_frame(4, DEFECTIVE):
        sender.send_multipart(parts)
    published = summarise_results(receive_results(subscriber, 6))

    expected_head = [("missed", 0, 2), ("clean", 2, None)]
    expected_tail = [("clean", 6, None), ("missed", 7, 2), ("defective", 4, None)]
    assert published == [*expected_head, ("missed", 3, 3), *expected_tail]
    assert summarise_results(read_journal_results(daemon)) == [
        *expected_head,
        ("missed", 3, 1),
        ("missed", 5, 1),
        *expected_tail,
    ]
    assert daemon.get_metric("simref_frames_total", verdict="missed") == 7


def test_full_queue_blocks_the_sender_and_loses_no_frames(start_daemon, recipe_directory):
    endpoint = find_free_address()
    daemon = start_daemon(frames=endpoint, queue_mb=4)
    sender = Sender(endpoint, timeout=2)
    with pytest.raises(TimeoutError):
        while sender.count < 500:
            sender.send(make_frame(WAIT, 1024))
    daemon.wait_until(lambda: daemon.get_metric("simref_queue_bytes") >= 4 * 2**20, "a full queue")
    assert daemon.get_metric("simref_queue_bytes") < 5 * 2**20 + 2 * OVERHEAD_BYTES
    assert sender.count < 70  # the queue, 8 in ZeroMQ at each end, and the kernel's buffers

    (recipe_directory / "unblock_inspect").touch()
    daemon.wait_until(lambda: daemon.get_metric("simref_frames_total") == sender.count, "the verdicts")
    sender.close()
    assert summarise_results(read_journal_results(daemon)) == [("clean", seq, None) for seq in range(sender.count)]


def test_frames_dropped_by_a_plain_publisher_are_reported_as_missed(start_daemon, recipe_directory, create_socket):
    endpoint = find_free_address()
    publisher = create_socket(zmq.XPUB)
    publisher.sndhwm = 2
    publisher.bind(endpoint)
    daemon = start_daemon(frames=endpoint, queue_mb=1)
    publisher.recv()
    for seq in range(200):
        publisher.send_multipart(encode_frame(seq, WAIT, side=1024))
    (recipe_directory / "unblock_inspect").touch()

    def resend_end_and_check_count():
        publisher.send_multipart(wire.encode_end_message("sem", "r", 200))
        return daemon.get_metric("simref_frames_total") == 200

    daemon.wait_until(resend_end_and_check_count, "200 verdicts")
    results = read_journal_results(daemon)
    assert {result.verdict for result in results} == {"clean", "missed"}
    assert [result.seq + offset for result in results for offset in range(result.count or 1)] == list(range(200))


def test_oversized_frame_is_rejected_and_the_receiver_reconnects_after_one_above_the_hard_limit(
    start_daemon, connect_subscriber, create_socket
):
    endpoint = find_free_address()
    publisher = create_socket(zmq.XPUB)
    publisher.bind(endpoint)
    daemon = start_daemon(frames=endpoint, max_frame_mb=0.25)
    subscriber = connect_subscriber(daemon)
    publisher.recv()
    publisher.send_multipart(encode_frame(0, side=600))
    assert "max_frame_mb" in subscriber.receive(60).reason

    publisher.send_multipart(encode_frame(1, side=1100))
    assert [publisher.recv(), publisher.recv()] == [b"\x00", b"\x01"]
    publisher.send_multipart(encode_frame(2))
    assert summarise_results(receive_results(subscriber, 2)) == [("missed", 1, 1), ("clean", 2, None)]


def test_frames_in_flight_at_sigkill_are_reported_as_missed_without_further_messages(
    start_daemon, connect_subscriber, connect_push_socket
):
    daemon = start_daemon()
    subscriber, sender = connect_subscriber(daemon), connect_push_socket(daemon)
    sender.send_multipart(encode_frame(0))
    subscriber.receive(60)
    for seq in range(1, 6):
        sender.send_multipart(encode_frame(seq, WAIT))
    daemon.wait_until(lambda: daemon.get_metric("simref_queue_frames") == 5, "five queued frames")
    wait_until(
        lambda: fake_inspector.query_journal(daemon.state, "SELECT received FROM runs") == [(6,)], "their receipt"
    )
    daemon.kill()
    daemon.start()
    assert daemon.stop() == 0

    _, missed = read_journal_results(daemon)
    assert (missed.verdict, missed.seq, missed.count, missed.result_seq) == ("missed", 1, 5, 2)
    assert "in flight" in missed.reason


def test_sigterm_drains_the_queue_and_a_restart_loses_no_frames(start_daemon, recipe_directory):
    endpoint = find_free_address()
    daemon = start_daemon(frames=endpoint, queue_mb=1)

    def send_frames():
        with Sender(endpoint, timeout=120) as sender:
            for _ in range(600):
                sender.send(make_frame(WAIT, 512))

    sender_thread = threading.Thread(target=send_frames, daemon=True)
    sender_thread.start()
    daemon.wait_until(lambda: daemon.get_metric("simref_queue_frames") >= 4, "a full queue")
    daemon.process.terminate()
    daemon.wait_until(lambda: daemon.fetch("/readyz") == (503, "stopping\n"), "the stop to begin")
    (recipe_directory / "unblock_inspect").touch()
    assert daemon.process.wait(120) == 0
    assert 4 <= len(read_journal_results(daemon)) < 600

    daemon.start()
    sender_thread.join(120)
    daemon.wait_until(
        lambda: fake_inspector.query_journal(daemon.state, "SELECT total FROM runs") == [(600,)], "the run's end"
    )
    assert summarise_results(read_journal_results(daemon)) == [("clean", seq, None) for seq in range(600)]


def test_device_error_fails_its_frames_and_stops_the_daemon(start_daemon, connect_push_socket):
    daemon = start_daemon()
    connect_push_socket(daemon).send_multipart(encode_frame(0, DEVICE_FAULT))
    assert daemon.process.wait(120) == 1
    (result,) = read_journal_results(daemon)
    assert result.verdict == "error" and "the GPU is lost" in result.reason


@pytest.mark.parametrize("pattern", ["pub", "push"])
def test_blocked_result_reader_does_not_stall_inspection(start_daemon, connect_push_socket, create_socket, pattern):
    address = find_free_address()
    daemon = start_daemon(results=f"{pattern}+bind:{address}")
    reader = create_socket(zmq.SUB if pattern == "pub" else zmq.PULL)
    reader.rcvhwm, reader.rcvbuf = 1, 4096
    if pattern == "pub":
        reader.subscribe(b"")
    reader.connect(address)
    sender = connect_push_socket(daemon)
    for seq in range(16_000):  # more than ZeroMQ and the kernel can buffer
        sender.send_multipart(encode_frame(seq, frame_id="x" * 500))
    daemon.wait_until(lambda: daemon.get_metric("simref_frames_total", verdict="clean") == 16_000, "every verdict")


def test_reload_swaps_recipes_after_loading_and_keeps_the_previous_version_on_failure(
    start_daemon, connect_subscriber, connect_push_socket, recipe_directory, tmp_path
):
    second_recipe = fake_inspector.make_recipe(tmp_path / "m2", "m2", "x")
    daemon = start_daemon(recipes=[recipe_directory, second_recipe])
    subscriber, sender = connect_subscriber(daemon), connect_push_socket(daemon)
    seqs = iter(range(100))

    def inspect_frame(name):
        sender.send_multipart(encode_frame(next(seqs), recipe=name))
        return subscriber.receive(60)

    assert "one of: m1, m2" in inspect_frame(None).reason
    fake_inspector.make_recipe(recipe_directory, sha256="b")
    (recipe_directory / "block_load").touch()
    (second_recipe / "sha256").unlink()
    daemon.configure(false_alarm_rate=0.125, precision="int8")
    daemon.process.send_signal(signal.SIGHUP)
    assert inspect_frame("m1").recipe["sha256"] == "a"

    (recipe_directory / "unblock_load").touch()
    daemon.wait_until(lambda: daemon.get_metric("simref_reloads_total"), "the reload")
    assert (inspect_frame("m1").recipe["sha256"], inspect_frame("m1").score, inspect_frame("m2").recipe["sha256"]) == (
        "b",
        0.125,
        "x",
    )
    assert (
        daemon.get_metric("simref_recipe_info", recipe="m1")
        == daemon.get_metric("simref_recipe_info", precision="int8")
        == 1
    )
    assert daemon.get_metric("simref_last_reload_successful") == 0

    daemon.configure(typo=1)
    daemon.reload()
    assert "typo" in daemon.log and inspect_frame("m2").verdict == "clean"

    del daemon.settings["typo"]
    daemon.configure(recipes=[recipe_directory])
    daemon.reload()
    assert daemon.get_metric("simref_last_reload_successful") == 1 and inspect_frame("m2").verdict == "error"


def test_only_listed_keys_can_send_frames_and_read_results(
    start_daemon, connect_subscriber, connect_push_socket, tmp_path, exit_stack
):
    (server, server_secret), (listed, listed_secret), (_, unlisted_secret) = (
        create_keys(tmp_path / name) for name in ("daemon", "listed", "unlisted")
    )
    daemon = start_daemon(secret_key=server_secret, client_keys=[listed])
    listed_keys, unlisted_keys = Keys.load(listed_secret, server), Keys.load(unlisted_secret, server)
    unauthorised_subscribers = [
        exit_stack.enter_context(Subscriber(daemon.results, keys=keys)) for keys in (unlisted_keys, None)
    ]
    subscriber = connect_subscriber(daemon, keys=listed_keys)

    connect_push_socket(daemon).send_multipart(encode_frame(0, source="plain"))
    with pytest.raises(TimeoutError), Sender(daemon.frames, source="unlisted", keys=unlisted_keys, timeout=1) as sender:
        sender.send(make_frame())
    daemon.wait_until(lambda: unlisted_keys.public.decode() in daemon.log, "the rejection")
    with Sender(daemon.frames, source="listed", keys=listed_keys, timeout=60) as sender:
        sender.send(make_frame())

    assert subscriber.receive(60).source == "listed"
    assert [result.source for result in read_journal_results(daemon)] == ["listed"]
    for unauthorised_subscriber in unauthorised_subscribers:
        with pytest.raises(TimeoutError):
            unauthorised_subscriber.receive(0.2)


def test_systemd_is_notified_of_each_state_and_a_hung_worker_stops_watchdog_notifications(
    start_daemon, connect_push_socket, recipe_directory, exit_stack
):
    name = f"simref-test-{os.getpid()}"
    systemd = exit_stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    systemd.bind(f"\0{name}")
    systemd.settimeout(120)

    def receive_notifications_until(variable):
        return list(iter(lambda: systemd.recv(4096).decode().partition("=")[0], variable))

    (recipe_directory / "block_load").touch()
    daemon = start_daemon(wait=False, popen={"env": os.environ | {"NOTIFY_SOCKET": f"@{name}"}})
    assert receive_notifications_until("EXTEND_TIMEOUT_USEC") == []
    assert (daemon.fetch("/healthz")[0], daemon.fetch("/readyz")[0]) == (200, 503)
    (recipe_directory / "unblock_load").touch()
    receive_notifications_until("READY")
    receive_notifications_until("WATCHDOG")

    connect_push_socket(daemon).send_multipart(encode_frame(0, WAIT))
    daemon.wait_until(lambda: daemon.get_metric("simref_stalled_seconds") > 1.5, "a stall")
    daemon.process.send_signal(signal.SIGHUP)
    receive_notifications_until("RELOADING")
    receive_notifications_until("READY")
    daemon.wait_until(lambda: daemon.get_metric("simref_stalled_seconds") > 3.5, "a longer stall")
    daemon.process.terminate()
    assert "WATCHDOG" not in receive_notifications_until("STOPPING")
    (recipe_directory / "unblock_inspect").touch()
    assert daemon.process.wait(120) == 0


def test_merged_journals_of_a_shared_stream_report_missed_frames(start_daemon, create_socket):
    daemons = [start_daemon(name, name=name, shared_stream=True) for name in ("a", "b")]
    sender = create_socket(zmq.PUSH)
    for daemon in daemons:
        sender.connect(daemon.frames_address)
    lost_seqs = {17, 18, 99}
    for seq in sorted(set(range(100)) - lost_seqs):
        sender.send_multipart(encode_frame(seq))
    sender.send_multipart(wire.encode_end_message("sem", "r", 100))
    wait_until(lambda: sum(daemon.get_metric("simref_frames_total") for daemon in daemons) >= 97, "the verdicts")
    assert [daemon.get_metric("simref_frames_total", verdict="missed") for daemon in daemons] == [0, 0]
    assert [daemon.stop() for daemon in daemons] == [0, 0]

    results = read_journal_results(*daemons)
    assert summarise_results(results[97:]) == [("missed", 17, 2), ("missed", 99, 1)]
    assert sorted(result.seq for result in results[:97]) == sorted(set(range(100)) - lost_seqs)
    assert min(Counter(result.daemon for result in results[:97])[name] for name in "ab") > 40


def test_second_daemon_cannot_use_the_same_state_directory_or_port(start_daemon):
    first = start_daemon()
    for setting, expected_message in (
        ("state", "own --state"),
        ("results", "Address already in use"),
        ("metrics", "--metrics"),
    ):
        second = start_daemon(setting, wait=False, **{setting: first.settings[setting]})
        assert second.process.wait(120) == 2 and expected_message in second.log


def test_daemon_matches_the_python_api_and_stops_cleanly_after_a_reload(recipe_path, tmp_path, connect_subscriber):
    from simref import Inspector
    from simref.core.frame import CareAreas, Frame
    from simref.simulator.sem import Simulator

    images = [Simulator("lines", 0).generate_frame(900 + index, (256, 256), index > 0).pixels for index in range(4)]
    frames = [Frame(image) for image in images] + [Frame(images[1], care=CareAreas(inspect=((0, 0, 64, 128),)))]
    with Daemon(tmp_path, recipes=[recipe_path], backend="openvino") as daemon:
        subscriber = connect_subscriber(daemon)
        with Sender(daemon.frames, timeout=60) as sender:
            for frame in frames:
                sender.send(frame)
        published = receive_results(subscriber, len(frames))
        daemon.reload()
        assert daemon.stop() == 0

    inspector = Inspector(recipe_path, "openvino")
    assert "defective" in {result.verdict for result in published} and published[-1].inspected == (0, 0, 64, 128)
    for frame, result in zip(frames, published, strict=True):
        expected = inspector.inspect(frame)
        for field in ("verdict", "score", "detectors", "defects", "inspected", "recipe"):
            assert json.dumps(result.to_header()[field]) == json.dumps(expected.to_header()[field])
        assert np.array_equal(result.mask, expected.mask)
