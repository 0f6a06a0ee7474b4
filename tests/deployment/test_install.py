"""The base install: no torch, no network, no telemetry."""

import subprocess
import sys

import numpy as np

from simref.simulator.sem import Simulator

SCRIPT = """
import sys

for name in ("torch", "onnx", "onnxruntime", "safetensors", "huggingface_hub", "matplotlib", "distributed"):
    sys.modules[name] = None
network_events = []
audited_events = ("socket.connect", "socket.getaddrinfo", "os.fork")
sys.addaudithook(lambda event, _: event in audited_events and network_events.append(event))

import numpy as np
import simref

print(simref.Inspector(sys.argv[1]).inspect(np.load(sys.argv[2])).backend, network_events)
"""


def test_inspector_needs_no_extra_opens_no_connection_and_writes_no_client_id(recipe_path, tmp_path):
    np.save(tmp_path / "frame.npy", Simulator("lines", 0).generate_frame(0).pixels)
    (tmp_path / "home").mkdir()
    # Omits the CI variable, which would itself disable OpenVINO's telemetry.
    environment = {"HOME": str(tmp_path / "home"), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", SCRIPT, recipe_path, tmp_path / "frame.npy"]

    assert subprocess.run(command, env=environment, capture_output=True, text=True).stdout == "openvino []\n"
    assert not any((tmp_path / "home").iterdir())
