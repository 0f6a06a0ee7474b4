"""Runs the GPU benchmark's scripts end to end on the fake GPU, where the timings are not meaningful."""

import subprocess
import sys
from pathlib import Path

import cv2

from simref.simulator.sem import Simulator

ROOT = Path(__file__).resolve().parents[2]
LAUNCHER = ROOT / "tests/support/fake_gpu_launcher.py"


def run_script(*arguments):
    """Return the lines that the Python script writes to stdout."""
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout.splitlines()


def test_gpu_peers_return_score_maps_of_their_published_sizes():
    shapes = [line.partition(": ")[2] for line in run_script(ROOT / "benchmarks/gpu_peers.py")]
    assert shapes == ["(2, 1, 64, 64)", "(2, 1, 64, 64)", "(2, 1, 120, 120)"]


def test_gpu_benchmark_prints_rows_for_both_back_ends_and_the_peers(recipe_path, tmp_path):
    frame_path = tmp_path / "frame.png"
    cv2.imwrite(str(frame_path), Simulator("lines").generate_frame(0, (64, 64)).pixels)
    lines = run_script(LAUNCHER, ROOT / "benchmarks/gpu.py", recipe_path, "--frame", frame_path, "--seconds", "0")
    labels = [line.split(" | ")[0] for line in lines if line.startswith("| ")]
    assert [label.removeprefix("| ") for label in labels[1:]] == [
        *(
            f"simref, {name} fp16, {row}"
            for name in ("tensorrt", "torch")
            for row in ("frame to result", "graphs only", "graphs only, plain")
        ),
        "Tiny, graphs only, plain",
        "Tiny, graphs only, fused",
    ]
