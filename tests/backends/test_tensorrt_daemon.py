"""The real daemon on the TensorRT back end, with the fake GPU."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from daemon_process import Daemon

from simref.client import Sender
from simref.journal.reader import read_journals
from simref.simulator.sem import Simulator

LAUNCHER = """
import os, pytest, signal, fakes
from simref.cli import main
patch = pytest.MonkeyPatch()
device = fakes.install_fake_gpu(patch, os.environ["SIMREF_CACHE"])
def inject_fault(*_):
    device.fault = "uncorrectable ECC error"
    os.write(2, b"the GPU is now faulty\\n")
signal.signal(signal.SIGUSR1, inject_fault)
if os.environ["ENGINE_MODE"] == "no-op":
    patch.setattr(fakes.runtime.IExecutionContext, "execute_async_v3", lambda *_: True)
main()
"""


@pytest.fixture
def start_daemon(recipe_path, tmp_path):
    daemon = Daemon(tmp_path, (sys.executable, "-c", LAUNCHER), recipes=[recipe_path], backend="tensorrt")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / "support"), "SIMREF_CACHE": str(tmp_path)}
    yield lambda engine_mode, wait=True: daemon.start(wait, env=environment | {"ENGINE_MODE": engine_mode})
    daemon.kill()


def test_daemon_exports_its_backend_and_exits_with_an_error_result_on_a_cuda_fault(start_daemon):
    daemon, pixels = start_daemon("working"), Simulator("lines").generate_frame(0, (128, 128)).pixels
    assert daemon.get_metric("simref_recipe_info", backend="tensorrt", precision="fp16") == 1
    with Sender(daemon.frames, timeout=60) as sender:
        sender.send(pixels)
    daemon.wait_until(lambda: daemon.get_metric("simref_frames_total"), "the first verdict")
    daemon.process.send_signal(signal.SIGUSR1)
    daemon.wait_until(lambda: "now faulty" in daemon.log, "the fault")
    with suppress(TimeoutError), Sender(daemon.frames, timeout=5) as sender:  # it may exit before the end of the run
        sender.send(pixels)
    assert daemon.process.wait(120) == 1
    before, after = (result for result, _ in read_journals([daemon.state]))
    assert before.score is not None
    assert after.verdict == "error" and "uncorrectable ECC error" in after.reason


def test_daemon_does_not_start_with_engines_that_fail_validation(start_daemon):
    daemon = start_daemon("no-op", wait=False)
    assert daemon.process.wait(120) == 2
    assert "tensorrt disagrees with the probes" in daemon.log and "ready:" not in daemon.log
