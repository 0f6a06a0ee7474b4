import socket
import threading

import fake_inspector
import numpy as np
import pytest
import zmq
from daemon_process import Daemon, find_free_address, wait_until

from simref.client import Sender, Subscriber
from simref.core.errors import SimrefError
from simref.core.frame import FileImageArea, Frame
from simref.core.result import Result
from simref.transport import wire


@pytest.mark.parametrize(
    ("frames_prefix", "sender_prefix", "results_prefix", "subscriber_prefix"),
    [
        ("sub+bind", "pub+connect", "pub+connect", "sub+bind"),
        ("pull+connect", "push+bind", "push+bind", "pull+connect"),
        ("sub+connect", "pub+bind", "push+connect", "pull+bind"),
    ],
)
def test_clients_survive_a_daemon_restart_and_time_out_without_a_daemon(
    tmp_path, frames_prefix, sender_prefix, results_prefix, subscriber_prefix
):
    frames_address, results_address = find_free_address(), find_free_address()
    recipes = [fake_inspector.make_recipe(tmp_path / "m1")]
    daemon = Daemon(
        tmp_path,
        fake_inspector.COMMAND,
        recipes=recipes,
        frames=f"{frames_prefix}:{frames_address}",
        results=f"{results_prefix}:{results_address}",
    )
    with (
        pytest.raises(TimeoutError, match="no daemon accepted"),
        Sender(f"{sender_prefix}:{frames_address}", timeout=3) as sender,
    ):
        for stop_daemon in daemon.kill, daemon.stop:
            with daemon, Subscriber(f"{subscriber_prefix}:{results_address}") as subscriber:
                subscriber.wait_connected(60)
                daemon.fetch("/readyz")  # a round trip, so that the subscription arrives after the handshake
                seq = sender.send(fake_inspector.make_frame())
                assert subscriber.receive(60).seq == seq
                stop_daemon()
        sender.send(fake_inspector.make_frame())
    assert sender.count == 2


def test_sender_close_raises_when_frames_cannot_be_flushed():
    address = find_free_address()
    with zmq.Context() as context, context.socket(zmq.PULL) as stalled_receiver:
        stalled_receiver.rcvhwm, stalled_receiver.rcvbuf = 1, 4096
        stalled_receiver.bind(address)
        sender = Sender(f"push+connect:{address}", timeout=2)
        for _ in range(6):
            sender.send(np.zeros((4096, 4096), np.uint8))
        with pytest.raises(TimeoutError, match="last frames"):
            sender.close()


@pytest.fixture
def create_socket():
    context = zmq.Context()
    context.rcvtimeo = context.sndtimeo = 20_000
    yield context.socket
    context.destroy(linger=0)


def test_sender_close_raises_when_frames_remain_in_the_kernel_buffer(create_socket):
    address = find_free_address()
    stalled_receiver = create_socket(zmq.PULL)
    stalled_receiver.rcvhwm, stalled_receiver.rcvbuf = 1, 1024
    stalled_receiver.bind(address)
    sender = Sender(f"push+connect:{address}", timeout=1)
    for _ in range(6):
        sender.send(fake_inspector.make_frame(side=64))
    with pytest.raises(TimeoutError, match="last frames"):
        sender.close()


@pytest.mark.timeout(30)
@pytest.mark.parametrize("prefix", ["pub+bind", "pub+connect", "push+bind", "push+connect"])
@pytest.mark.parametrize("transport", ["tcp", "ipc"])
def test_exception_in_a_sender_block_propagates_after_the_daemon_is_gone(tmp_path, prefix, transport):
    address = find_free_address() if transport == "tcp" else f"ipc://{tmp_path}/frames"
    with pytest.raises(KeyError, match="user error") as raised, Sender(f"{prefix}:{address}") as sender:
        with zmq.Context() as context, context.socket(zmq.SUB if "pub" in prefix else zmq.PULL) as receiver:
            if "pub" in prefix:
                receiver.subscribe(b"")
            (receiver.connect if "bind" in prefix else receiver.bind)(address)
            receiving_thread = threading.Thread(target=receiver.recv_multipart)
            receiving_thread.start()
            sender.send(fake_inspector.make_frame())
            receiving_thread.join()
        wait_until(lambda: not sender._monitor.is_connected, "the disconnect")
        raise KeyError("user error")
    assert "no daemon" in raised.value.__notes__[0]


def test_exception_in_a_sender_block_still_flushes_the_run_to_a_connected_daemon(create_socket):
    address = find_free_address()
    receiver = create_socket(zmq.PULL)
    receiver.bind(address)
    with pytest.raises(KeyError), Sender(f"push+connect:{address}") as sender:
        for _ in range(5):
            sender.send(fake_inspector.make_frame(side=2048))
        raise KeyError
    headers = [wire.read_header(receiver.recv_multipart(), 2**30) for _ in range(6)]
    assert [(header.seq, header.end) for header in headers] == [*((seq, None) for seq in range(5)), (None, 5)]


def test_flush_timeout_does_not_replace_the_exception_of_a_sender_block(create_socket):
    address = find_free_address()
    stalled_receiver = create_socket(zmq.PULL)
    stalled_receiver.rcvhwm = 1
    stalled_receiver.bind(address)
    with pytest.raises(KeyError) as raised, Sender(f"push+connect:{address}", timeout=1) as sender:
        for _ in range(6):
            sender.send(fake_inspector.make_frame(side=4096))
        raise KeyError
    assert "last frames" in raised.value.__notes__[0]


def test_subscriber_receives_from_its_2100th_connection():
    address = find_free_address()
    with Subscriber(f"pull+bind:{address}") as subscriber, zmq.Context() as context:
        for result_seq in range(2100):
            with context.socket(zmq.PUSH) as publisher:
                publisher.linger = 1000
                publisher.connect(address)
                publisher.send_multipart(
                    [b"clean", Result(verdict="clean", result_seq=result_seq).encode_header(), b""]
                )
                assert subscriber.receive(10).result_seq == result_seq
        subscriber.wait_connected(0)


def test_clients_leave_no_thread_after_a_close_a_failed_bind_or_garbage_collection():
    threads_before = set(threading.enumerate())
    Sender(find_free_address()).close()
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(SimrefError, match="cannot open"):
        Sender(f"tcp://127.0.0.1:{server.getsockname()[1]}")
    with pytest.warns(ResourceWarning):
        Subscriber(find_free_address())
        wait_until(lambda: set(threading.enumerate()) <= threads_before, "the monitor threads to exit")


@pytest.mark.parametrize("image_area", [(0, 0, 64, 40), FileImageArea(0, 0, 64, 40)], ids=["user", "file"])
def test_frame_keeps_its_pixel_aspect_ratio_and_the_origin_of_its_image_area(create_socket, image_area):
    address = find_free_address()
    receiver = create_socket(zmq.PULL)
    receiver.bind(address)
    with Sender(f"push+connect:{address}") as sender:
        sender.send(Frame(fake_inspector.make_frame(side=64), None, 2.0, image_area, pixel_aspect_ratio=1.5))

    parts = receiver.recv_multipart()
    frame = wire.read_frame(wire.read_header(parts, 2**20), parts[2])
    assert (frame.pixel_size_nm, frame.pixel_height_nm) == (2.0, 3.0)
    assert frame.image_area == image_area and type(frame.image_area) is type(image_area)


def test_publisher_does_not_drop_a_frame_after_its_daemon_was_killed(tmp_path):
    address, recipes = find_free_address(), [fake_inspector.make_recipe(tmp_path / "m1")]
    with (
        Daemon(tmp_path, fake_inspector.COMMAND, recipes=recipes, frames=address) as daemon,
        pytest.raises(TimeoutError, match="no daemon accepted"),
        Sender(address, timeout=2) as sender,
    ):
        daemon.wait_until(lambda: sender._monitor.connection_number, "the handshake")
        sender.send(fake_inspector.make_frame())
        daemon.kill()
        wait_until(lambda: not sender._monitor.is_connected, "the disconnect")
        sender.send(fake_inspector.make_frame())
    assert sender.count == 1
