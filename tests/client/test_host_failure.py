"""A `Sender` and a daemon must disconnect a peer whose host lost power, and never one that is only stalled."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import fake_inspector
import pytest
from daemon_process import Daemon, wait_until

from simref.client import Sender, Subscriber
from simref.transport import connection_monitor

PEER_TIMEOUT_S = 2
INSTRUMENT_IP, SERVER_IP = "10.0.0.1", "10.0.0.2"  # both exist only in the test's own network namespaces
LARGE_FRAME = fake_inspector.make_frame(side=1024)
FRAME_COUNT = 100  # of LARGE_FRAME: more than the daemon's, ZeroMQ's and the kernel's buffers hold together


@pytest.fixture(autouse=True)
def shorten_peer_timeout(monkeypatch):
    monkeypatch.setattr(connection_monitor, "PEER_TIMEOUT_S", PEER_TIMEOUT_S)
    monkeypatch.setattr(connection_monitor, "CHECK_INTERVAL_S", 0.1)


@contextmanager
def enter_namespace(namespace_file=None):
    """Move this thread, and what it starts, into a network namespace: by default, a new one."""
    with Path("/proc/thread-self/ns/net").open() as previous_file:
        if namespace_file:
            os.setns(namespace_file)
        else:
            os.unshare(os.CLONE_NEWNET)
        try:
            yield
        finally:
            os.setns(previous_file)


def run_ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@pytest.fixture
def server_namespace():
    """Run the test in the instrument's namespace. Yields the server's, which a veth pair connects to it."""
    if not shutil.which("ip") or os.geteuid():
        pytest.skip("needs root and iproute2")
    with ExitStack() as exit_stack:
        try:
            exit_stack.enter_context(enter_namespace())
        except PermissionError:
            pytest.skip("needs CAP_SYS_ADMIN to create a network namespace")
        with enter_namespace():
            namespace_file = exit_stack.enter_context(Path("/proc/thread-self/ns/net").open())
        namespace_path = f"/proc/{os.getpid()}/fd/{namespace_file.fileno()}"
        run_ip(f"link add instrument type veth peer name server netns {namespace_path}")
        run_ip("link set lo up", f"address add {INSTRUMENT_IP}/24 dev instrument", "link set instrument up")
        with enter_namespace(namespace_file):
            run_ip("link set lo up", f"address add {SERVER_IP}/24 dev server", "link set server up")
        yield namespace_file


@pytest.fixture
def start_daemon(tmp_path):
    with ExitStack() as exit_stack:

        def start_named_daemon(name, frames):
            settings = {"recipes": [fake_inspector.make_recipe(tmp_path / "m1")], "queue_mb": 2, "insecure": True}
            return exit_stack.enter_context(Daemon(tmp_path / name, fake_inspector.COMMAND, frames=frames, **settings))

        yield start_named_daemon


def cut_power(daemon, namespace_file):
    """Remove the host's address first, so that it sends neither FIN nor RST."""
    with enter_namespace(namespace_file):
        run_ip("address flush dev server")
    daemon.kill()


def wait_for_frame_count(daemon, frame_count):
    query = "SELECT coalesce(sum(count), 0) FROM results"
    wait_until(lambda: fake_inspector.query_journal(daemon.state, query) == [(frame_count,)], "the verdicts")


def get_inspected_seqs(daemon):
    query = "SELECT seq FROM results WHERE verdict = 'clean' ORDER BY seq"
    return [seq for (seq,) in fake_inspector.query_journal(daemon.state, query)]


def has_zero_window():
    return "persist" in subprocess.run(["ss", "-tno"], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("stalls_first", [False, True])
def test_publisher_resumes_with_a_replacement_after_a_power_loss(server_namespace, start_daemon, stalls_first):
    address = f"tcp://{INSTRUMENT_IP}:5555"
    with enter_namespace(server_namespace):
        daemon = start_daemon("failed", address)
    with Sender(address, insecure=True, timeout=20) as sender:
        sender.send(LARGE_FRAME)
        wait_for_frame_count(daemon, 1)
        if stalls_first:
            daemon.process.send_signal(signal.SIGSTOP)
            sender.send(fake_inspector.make_frame(side=8192))
            wait_until(has_zero_window, "a zero TCP window")
        cut_power(daemon, server_namespace)
        replacement = start_daemon("replacement", address)
        while sender.count < FRAME_COUNT:
            sender.send(LARGE_FRAME)

    wait_for_frame_count(replacement, FRAME_COUNT)
    inspected_seqs = get_inspected_seqs(replacement)
    assert inspected_seqs == list(range(inspected_seqs[0], FRAME_COUNT))
    assert inspected_seqs[0] < 20


@pytest.mark.parametrize("frame_side", [32, 4096], ids=["in the kernel's buffer", "in ZeroMQ's queue"])
@pytest.mark.parametrize(
    ("daemon_endpoint", "sender_endpoint"),
    [
        (f"sub+connect:tcp://{INSTRUMENT_IP}:5555", f"pub+bind:tcp://{INSTRUMENT_IP}:5555"),
        (f"pull+bind:tcp://{SERVER_IP}:5555", f"push+connect:tcp://{SERVER_IP}:5555"),
    ],
    ids=["pub+bind", "push+connect"],
)
def test_close_without_a_timeout_reports_frames_lost_in_a_power_loss(
    server_namespace, start_daemon, daemon_endpoint, sender_endpoint, frame_side
):
    with enter_namespace(server_namespace):
        daemon = start_daemon("failed", daemon_endpoint)
    sender = Sender(sender_endpoint, insecure=True)
    sender.send(LARGE_FRAME)
    wait_for_frame_count(daemon, 1)
    cut_power(daemon, server_namespace)
    for _ in range(3):
        sender.send(fake_inspector.make_frame(side=frame_side))

    with pytest.raises(TimeoutError, match="last frames"):
        sender.close()


@pytest.mark.parametrize("frame_count", [FRAME_COUNT, 3], ids=["blocked in send", "blocked in close"])
def test_stall_longer_than_the_peer_timeout_loses_no_frame(server_namespace, start_daemon, frame_count):
    address = f"tcp://{INSTRUMENT_IP}:5555"
    with enter_namespace(server_namespace):
        daemon = start_daemon("stalled", address)

    def resume_after_stall():
        try:
            wait_until(has_zero_window, "a zero TCP window")
            # Long enough for the interval between window probes, which doubles, to exceed the timeout too.
            time.sleep(4 * PEER_TIMEOUT_S)
        finally:
            daemon.process.send_signal(signal.SIGCONT)

    with ThreadPoolExecutor() as executor, Sender(address, insecure=True, timeout=30) as sender:
        sender.send(fake_inspector.make_frame())
        wait_for_frame_count(daemon, 1)
        daemon.process.send_signal(signal.SIGSTOP)
        resumed = executor.submit(resume_after_stall)
        while sender.count < frame_count:
            sender.send(LARGE_FRAME)

    resumed.result()
    wait_for_frame_count(daemon, frame_count)
    assert get_inspected_seqs(daemon) == list(range(frame_count))


def test_daemon_disconnects_a_result_consumer_after_its_power_loss(server_namespace, tmp_path):
    launcher = tmp_path / "launcher.py"
    launcher.write_text(
        "import runpy\nfrom simref.transport import connection_monitor\n"
        f"connection_monitor.PEER_TIMEOUT_S = {PEER_TIMEOUT_S}\n"
        f"runpy.run_path({fake_inspector.__file__!r}, run_name='__main__')\n"
    )
    address, recipes = f"tcp://{INSTRUMENT_IP}:5556", [fake_inspector.make_recipe(tmp_path / "m1")]
    command = [sys.executable, launcher]
    with (
        Daemon(tmp_path, command, recipes=recipes, results=f"push+bind:{address}", insecure=True) as daemon,
        Sender(daemon.frames, timeout=60) as sender,
        ExitStack() as exit_stack,
    ):
        with enter_namespace(server_namespace):
            exit_stack.enter_context(Subscriber(f"pull+connect:{address}", insecure=True)).wait_connected(60)
            run_ip("address flush dev server")
        survivor = exit_stack.enter_context(Subscriber(f"pull+connect:{address}", insecure=True))
        survivor.wait_connected(60)
        for _ in range(4):  # every other result goes to the dead host, and none blocks the daemon
            sender.send(fake_inspector.make_frame())
        wait_for_frame_count(daemon, 4)
        daemon.wait_until(lambda: f"disconnecting {SERVER_IP}" in daemon.log, "the disconnect")
        assert len(list(survivor.receive_available(60))) == 2

        def are_consecutive_results_received():
            seqs = [sender.send(fake_inspector.make_frame()) for _ in range(2)]
            wait_for_frame_count(daemon, sender.count)
            return [result.seq for result in survivor.receive_available(1)] == seqs

        wait_until(are_consecutive_results_received, "every result to reach the other consumer")
