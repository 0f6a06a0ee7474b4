"""Prints the speed targets beside what this host measures, at 512×512. The GPU rows need an NVIDIA GPU.

    python benchmarks/targets.py WORK --peer PEER/bin/python

`peer.py` explains how to create PEER.
"""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import TemporaryDirectory

import numpy as np
from runs import create_timing_parser, format_range, get_dataset, get_default_run, print_table, run_simref
from stream import select_frames, time_daemon, time_relay, time_without_backend

from simref import Inspector
from simref.backends.benchmark import measure_speed
from simref.backends.device import find_gpu

# Rates in frames/s that only convert `--seconds` to frame counts.
RELAY_RATE, HOST_RATE, DEFECT_RATE, GPU_RATE, CPU_RATE_PER_CORE = 8000, 3000, 1200, 5000, 30
GPU_PEER = "PatchCore, ResNet-18, 1% bank"
GPU_TARGETS = {
    "GPU: socket to socket; one frame at the 99th percentile": "10,000 frames/s; 2 ms",
    f"GPU: against {GPU_PEER}": "2×",
    "GPU: a default calibration": "60 s",
}

type Row = tuple[str, str, str]


@contextmanager
def open_peer_timer(python: Path | None) -> Iterator[Callable[[float], dict[str, float]]]:
    """Yield a function from seconds to each model's frames/s. Between calls, the peer's process is idle."""
    if python is None:
        yield lambda _: {}
        return
    with Popen([python, Path(__file__).with_name("peer.py")], stdin=PIPE, stdout=PIPE, text=True) as process:
        if not process.stdout.readline():
            raise SystemExit(f"{python} cannot run anomalib's models")

        def measure_rates(seconds: float) -> dict[str, float]:
            print(seconds, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield measure_rates


def measure_cpu_rows(recipe: Path, peer: Path | None, round_count: int, seconds: float) -> list[Row]:
    clean_frames, mixed_frames = select_frames(recipe)
    cpu_frame_count = round(seconds * CPU_RATE_PER_CORE * (os.process_cpu_count() or 1))
    rates, peer_rates, unstored_count = defaultdict(list), defaultdict(list), 0
    with open_peer_timer(peer) as time_peer:
        for _ in range(round_count):
            timings = {
                "relay": time_relay(clean_frames, round(seconds * RELAY_RATE)),
                "host": time_without_backend(recipe, clean_frames, round(seconds * HOST_RATE)),
                "defects": time_without_backend(recipe, mixed_frames, round(seconds * DEFECT_RATE), with_review=True),
                "cpu": time_daemon(recipe, mixed_frames, cpu_frame_count, backend="openvino"),
            }
            unstored_count += timings["defects"].unstored_count
            for name, timing in timings.items():
                rates[name].append(timing.frames_per_s)
            for name, rate in time_peer(seconds).items():
                peer_rates[name].append(rate)
    relay, host, defects, cpu = map(np.array, rates.values())
    rows = [
        (
            "The daemon around a back end that takes no time, against a bare pyzmq relay",
            f"{np.median(host):,.0f} frames/s; {format_range(host / relay, '.0%')} of {np.median(relay):,.0f}",
            "60% on 2 cores; 10,000 frames/s on 16",
        ),
        (
            "The same with one frame in eight defective, pixels stored and `simref review` following",
            f"{np.median(defects):,.0f} frames/s; {format_range(defects / host, '.0%')} of that rate; "
            f"{unstored_count} frames not stored",
            "50%",
        ),
        ("CPU: socket to socket, one frame in eight defective", f"{format_range(cpu, '.0f')} frames/s", ""),
    ]
    return rows + [
        (
            f"CPU: against {name}",
            f"{format_range(cpu / values, '.1f')} times its {np.median(values):.3g} frames/s",
            "2×",
        )
        for name, values in peer_rates.items()
    ]


def measure_gpu_cells(recipe: Path, dataset: Path, seconds: float) -> list[str]:
    from gpu import create_peer_backend, time_graphs
    from gpu_peers import PEERS

    _, frames = select_frames(recipe)
    daemon_rate = time_daemon(recipe, frames, round(seconds * GPU_RATE)).frames_per_s
    inspector, clean_frame = Inspector(recipe), frames[-1]
    p99_ms = measure_speed(inspector.inspect_batch, clean_frame, 1, 1, seconds).p99_ms
    backends = inspector.backend, create_peer_backend(PEERS[GPU_PEER](), len(clean_frame), channels=1)
    rate, peer_rate = (time_graphs(backend, clean_frame, seconds).frames_per_s for backend in backends)
    with TemporaryDirectory() as directory:
        calibration_s = run_simref("calibrate", dataset / "train/good", "-o", Path(directory, "recipe"))
    return [f"{daemon_rate:,.0f} frames/s; {p99_ms:.1f} ms", f"{rate / peer_rate:.2f}×", f"{calibration_s:.0f} s"]


def main() -> None:
    parser = create_timing_parser(__doc__)
    parser.add_argument("--peer", type=Path, help="the interpreter of an environment with anomalib")
    arguments = parser.parse_args()
    dataset = get_dataset(arguments.work, "lines")
    recipe = get_default_run(arguments.work, dataset).recipe
    rows = measure_cpu_rows(recipe, arguments.peer, arguments.rounds, arguments.seconds)
    gpu_cells = measure_gpu_cells(recipe, dataset, arguments.seconds) if find_gpu() else ["No GPU"] * len(GPU_TARGETS)
    rows += zip(GPU_TARGETS, gpu_cells, GPU_TARGETS.values(), strict=True)
    print_table(["What", "Measured", "Target"], rows)


if __name__ == "__main__":
    main()
