"""Measures frames per second from socket to socket: the real daemon, the daemon with no inference, and a plain relay.

    python benchmarks/stream.py RECIPE

Each measurement runs from the first frame sent to the last verdict received, after a warm-up, with the journal on.
"""

import argparse
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import zmq
from daemon_process import SIMREF, TIMEOUT_S, Daemon, find_free_address
from msgspec import Struct
from msgspec.structs import replace

from simref.backends.base import Tile, TileOutputs
from simref.backends.batching import BATCH_PIXELS
from simref.backends.cuda_streams import STREAM_SLOT_COUNT
from simref.backends.selection import open_backend
from simref.recipe.manifest import Recipe
from simref.transport import wire

WARM_UP_PX = 64 * 512 * 512  # twice the pixel count at which the CPU back end compiles its graphs for a shape


class Timing(Struct, frozen=True):
    frames_per_s: float
    verdicts: Counter[str]
    first_verdict_s: float  # from the start of the process
    peak_mb: float  # resident, queue included
    unstored_count: int = 0  # frames whose pixels were selected for storage, but dropped


def time_daemon(recipe: Path, frames: Sequence[np.ndarray], frame_count: int, **settings: Any) -> Timing:
    """Time `simref serve` on `frame_count` frames, cycling through `frames`. `settings` are configuration keys."""
    return _time_command(SIMREF, recipe, frames, frame_count, settings)


def time_without_backend(
    recipe: Path, frames: Sequence[np.ndarray], frame_count: int, with_review: bool = False, **settings: Any
) -> Timing:
    """Time the daemon with a back end that takes no time: all of the host's work, quality checks included."""
    command = sys.executable, __file__, "--without-backend"
    return _time_command(command, recipe, frames, frame_count, settings, with_review)


def time_relay(frames: Sequence[np.ndarray], frame_count: int) -> Timing:
    """Time a pyzmq loop that only publishes each frame's header."""
    frames_address, results_address, start_time = find_free_address(), find_free_address(), time.perf_counter()
    with subprocess.Popen([sys.executable, __file__, "--relay", frames_address, results_address]) as process:
        try:
            return _time_stream(frames_address, results_address, frames, frame_count, process.pid, start_time)
        finally:
            process.kill()


def _time_command(
    command: Sequence[str],
    recipe: Path,
    frames: Sequence[np.ndarray],
    frame_count: int,
    settings: dict[str, Any],
    with_review: bool = False,
) -> Timing:
    with ExitStack() as stack:
        directory, start_time = Path(stack.enter_context(tempfile.TemporaryDirectory())), time.perf_counter()
        daemon = stack.enter_context(Daemon(directory, command, recipes=[recipe.absolute()], **settings))
        if with_review:
            arguments = "review", daemon.state, "--listen", "127.0.0.1:0", "--database", directory / "review"
            review = stack.enter_context(
                subprocess.Popen([*SIMREF, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            )
            stack.callback(review.kill)
            if not review.stdout.readline():
                raise RuntimeError(f"simref review exited with status {review.wait()}")
        timing = _time_stream(
            daemon.frames_address, daemon.results, frames, frame_count, daemon.process.pid, start_time
        )
        return replace(timing, unstored_count=int(daemon.get_metric("simref_pixel_frames_total", outcome="dropped")))


def _time_stream(
    frames_address: str,
    results_address: str,
    frames: Sequence[np.ndarray],
    frame_count: int,
    pid: int,
    start_time: float,
) -> Timing:
    with zmq.Context() as context, context.socket(zmq.PUSH) as sender, context.socket(zmq.SUB) as results:
        sender.linger, sender.sndtimeo, results.rcvtimeo, results.rcvhwm = 0, TIMEOUT_S * 1000, TIMEOUT_S * 1000, 0
        results.subscribe(b"")
        with results.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED) as handshake:
            results.connect(results_address)
            handshake.poll(TIMEOUT_S * 1000)
        sender.connect(frames_address)

        def send_and_receive(run: str, frame_count: int) -> tuple[float, Counter[str]]:
            messages = [
                wire.encode_frame_message(frames[seq % len(frames)], source="bench", run=run, seq=seq)
                for seq in range(frame_count)
            ]
            sender_thread = threading.Thread(
                target=lambda: [sender.send_multipart(parts, copy=False) for parts in messages]
            )
            start = time.perf_counter()
            sender_thread.start()
            verdicts = Counter(results.recv_multipart()[0].decode() for _ in range(frame_count))
            sender_thread.join()
            return time.perf_counter() - start, verdicts

        send_and_receive("first", 1)
        first_verdict_s = time.perf_counter() - start_time
        send_and_receive("warm-up", max(frame_count // 10, WARM_UP_PX // frames[0].size))
        seconds, verdicts = send_and_receive("timed", frame_count)
    if verdicts.keys() - {"clean", "defective"}:
        raise RuntimeError(f"the timing is invalid because some frames were not inspected; verdicts: {dict(verdicts)}")
    peak_kb = int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    return Timing(frame_count / seconds, verdicts, first_verdict_s, peak_kb / 1024)


class _ReplayBackend:
    """Runs each distinct tile once on the CPU, and then repeats its outputs. It takes batches as a GPU does."""

    name, precision = "replay", "int8"
    concurrency, batch_size = STREAM_SLOT_COUNT, BATCH_PIXELS // 512**2

    def __init__(self, recipe: Recipe, *_: object) -> None:
        self._backend = open_backend(recipe, "openvino")
        self._outputs: dict[bytes, TileOutputs] = {}

    def run(self, tiles: list[Tile]) -> list[TileOutputs]:
        return [self._replay_tile(tile) for tile in tiles]

    def _replay_tile(self, tile: Tile) -> TileOutputs:
        key = tile.pixels[0, :16].tobytes()  # detector noise makes it unique
        if key not in self._outputs:
            [self._outputs[key]] = self._backend.run([tile])
        outputs = self._outputs[key]
        # The inspector changes `detail` in place.
        return outputs if outputs.detail is None else replace(outputs, detail=outputs.detail.copy())


def _serve_without_backend(arguments: list[str]) -> None:
    from simref import cli
    from simref.inspection import inspector

    inspector.open_backend = _ReplayBackend
    cli.main(arguments)


def _run_relay(frames_address: str, results_address: str) -> None:
    context = zmq.Context()
    frames, results = context.socket(zmq.PULL), context.socket(zmq.PUB)
    results.sndhwm = 0
    results.bind(results_address)
    frames.bind(frames_address)
    while True:
        results.send_multipart([b"clean", frames.recv_multipart(copy=False)[1], b""])


def select_frames(recipe: Path, side_px: int = 512) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return eight simulated frames that `recipe` calls clean, and eight of which it calls one defective."""
    from simref import Inspector
    from simref.simulator.sem import Simulator

    inspector, simulator = Inspector(recipe, "openvino"), Simulator("lines", 0)

    def find_frames(verdict: str, frame_count: int) -> list[np.ndarray]:
        samples = (simulator.generate_frame(index, (side_px, side_px), verdict == "defective") for index in range(100))
        matches = (sample.pixels for sample in samples if inspector.inspect(sample.pixels).verdict == verdict)
        if len(frames := list(islice(matches, frame_count))) < frame_count:
            raise SystemExit(f"{recipe} calls too few frames {verdict}; calibrate it on the simulator's lines")
        return frames

    clean_frames = find_frames("clean", 8)
    return clean_frames, find_frames("defective", 1) + clean_frames[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", type=Path, help="calibrated on the simulator's lines, with seed 0")
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--frames", type=int, default=10_000, help="a twentieth of them go through the real back end")
    arguments = parser.parse_args()
    recipe, frame_count = arguments.recipe, arguments.frames
    clean_frames, mixed_frames = select_frames(recipe, arguments.side)
    timings = {
        "bare relay": time_relay(clean_frames, frame_count),
        "daemon, no back end": time_without_backend(recipe, clean_frames, frame_count),
        "with defects": time_without_backend(recipe, mixed_frames, frame_count // 2),
        "daemon": time_daemon(recipe, mixed_frames, max(1, frame_count // 20)),
    }
    for name, timing in timings.items():
        relay_fraction = timing.frames_per_s / timings["bare relay"].frames_per_s
        print(
            f"{name:<22}{timing.frames_per_s:>8,.0f} frames/s {relay_fraction:>7.1%} of the relay"
            f" {timing.peak_mb:>6.0f} MB   first verdict in {timing.first_verdict_s:.1f} s"
        )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--relay", frames_address, results_address]:
            _run_relay(frames_address, results_address)
        case ["--without-backend", *arguments]:
            _serve_without_backend(arguments)
        case _:
            main()
