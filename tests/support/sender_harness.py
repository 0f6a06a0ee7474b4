"""Runs a `DirectorySender` on real files and a real state file, with a fake daemon and a fake clock."""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
from instrument_files import encode_tiff

from simref.client import (
    absent_files,
    change_detector,
    delivery,
    directory_sender,
    end_markers,
    frame_planner,
    manifest_tracker,
    send_state,
)
from simref.core.result import Result
from simref.io.context_sources import ContextSources
from simref.transport import wire

SETTLE_S, INCOMPLETE_TIMEOUT_S, TIMEOUT_S = 1, 30, 20
TIMED_MODULES = absent_files, change_detector, delivery, directory_sender, end_markers, frame_planner, manifest_tracker


def make_pixels(seed=0):
    return np.random.default_rng(seed).integers(1, 256, (96, 96), np.uint8)


class FakeClock:
    now = 1000.0

    def monotonic(self):
        return self.now

    time = monotonic

    def sleep(self, seconds):
        self.now += seconds


class FakeDaemon:
    """Both the frame socket and the subscriber. `get_fields` gives a frame's result fields, or None to lose it."""

    endpoint = "fake"

    def __init__(self, clock):
        self.connection_number, self.clock = 1, clock
        self.headers, self.results = [], []
        self.get_fields = lambda header: {}

    def send_message(self, message):
        self.headers.append(header := wire.read_header(message, 2**20))
        if header.seq is not None and (fields := self.get_fields(header)) is not None:
            fields = {"verdict": "error" if header.read_error else "clean", "journaled": True} | fields
            self.results.append(Result(source=header.source, run=header.run, seq=header.seq, **fields))

    def receive_available(self, timeout):
        results, self.results = self.results, []
        self.clock.sleep(0 if results else 3 * timeout)
        return results

    def flush_and_close(self, timeout):
        pass


class Harness:
    def __init__(self, directory, exit_stack):
        self.root, self.state_directory, self.exit_stack = directory / "in", directory / "state", exit_stack
        self.root.mkdir()
        self.clock = FakeClock()
        self.daemon = FakeDaemon(self.clock)

    def start(self, sources=None, **settings):
        """Start a sender. An earlier one is abandoned, as if it had been killed."""
        self.exit_stack.close()
        self.daemon.results.clear()
        self.state = self.exit_stack.enter_context(send_state.open_send_state(self.state_directory))
        plan = frame_planner.PlanSettings("sem", {self.root: Path()}, INCOMPLETE_TIMEOUT_S)
        self.sender = directory_sender.DirectorySender(
            directory_sender.WatchSettings(plan, SETTLE_S, TIMEOUT_S, **settings),
            sources or ContextSources(),
            self.state,
            self.daemon,
            self.daemon,
            lambda result: None,
        )

    def write_file(self, name, data=None, mtime_s=None):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_tiff(make_pixels(sum(os.fsencode(name)))) if data is None else data)
        if mtime_s is not None:
            os.utime(path, (mtime_s, mtime_s))
        return path

    def run(self, seconds=3 * SETTLE_S):
        """Return the headers of the frames that are sent meanwhile."""
        header_count, deadline = len(self.daemon.headers), self.clock.now + seconds
        while self.clock.now < deadline:
            self.sender.run_step()
        return [header for header in self.daemon.headers[header_count:] if header.seq is not None]

    def list_ended_wafers(self):
        return [header.context["wafer"] for header in self.daemon.headers if header.end_wafer is not None]


@contextmanager
def open_harness(directory):
    with ExitStack() as patch_stack, ExitStack() as exit_stack:
        harness = Harness(directory, exit_stack)
        for module in TIMED_MODULES:
            patch_stack.enter_context(patch.object(module, "time", harness.clock))
        yield harness
