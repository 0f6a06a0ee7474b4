from contextlib import ExitStack

import fake_inspector
import pytest
import zmq
from daemon_process import Daemon

from simref.client import Subscriber


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def recipe_directory(tmp_path):
    return fake_inspector.make_recipe(tmp_path / "m1")


@pytest.fixture
def start_daemon(tmp_path, recipe_directory, exit_stack):
    """Return a function that starts a real daemon process with the fake inspector."""

    def start_process(directory_name="daemon", wait=True, popen=None, **settings):
        daemon = Daemon(
            tmp_path / directory_name, fake_inspector.COMMAND, **{"recipes": [recipe_directory], **settings}
        )
        exit_stack.callback(daemon.kill)
        return daemon.start(wait, **(popen or {}))

    return start_process


@pytest.fixture
def connect_subscriber(exit_stack):
    def connect_to_daemon(daemon, **options):
        subscriber = exit_stack.enter_context(Subscriber(daemon.results, **options))
        subscriber.wait_connected(60)
        daemon.fetch("/readyz")  # a round trip gives the subscription time to follow the handshake
        return subscriber

    return connect_to_daemon


@pytest.fixture
def create_socket(exit_stack):
    context = zmq.Context()
    context.sndtimeo = context.rcvtimeo = 60_000
    exit_stack.callback(context.destroy, linger=0)
    sockets = []  # a garbage-collected socket loses its unsent messages

    def open_socket(socket_type):
        sockets.append(context.socket(socket_type))
        return sockets[-1]

    return open_socket


@pytest.fixture
def connect_push_socket(create_socket):
    def connect_to_daemon(daemon):
        socket = create_socket(zmq.PUSH)
        socket.connect(daemon.frames_address)
        return socket

    return connect_to_daemon
