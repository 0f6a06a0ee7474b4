"""Times simref from socket to socket on frames of many sizes, and measures its memory use and its graphs.

python benchmarks/speed.py WORK
"""

from collections import defaultdict
from pathlib import Path
from statistics import median

import cv2
import numpy as np
from operations import build_graph_rows
from runs import create_timing_parser, format_range, get_dataset, get_default_run, print_table, run_simref
from stream import time_daemon

from simref import Inspector
from simref.backends.base import Tile
from simref.backends.benchmark import measure_speed
from simref.calibration.pipeline import calibrate
from simref.daemon.config import MB
from simref.simulator.sem import Simulator

SIMULATOR = Simulator("lines", 0)
FRAME_FORMATS = (
    (256, 256, "uint8"),
    (701, 1333, "uint16"),
    (2048, 2048, "uint8"),
    (2447, 2447, "uint8"),  # about the largest tiles
    (5983, 5983, "uint8"),  # the most overlap
    (8192, 8192, "uint16"),
)
BASELINE_AREA_PX = 512**2
PX_PER_DEFECT = 8 * BASELINE_AREA_PX  # each defect adds the cost of a mask and thumbnails
DENSE_SIDE_PX, DENSE_PARTICLE_COUNT = 2048, 1100  # some of the particles merge


def draw_particles(pixels: np.ndarray, particle_count: int) -> np.ndarray:
    for y, x in np.random.default_rng(0).integers(pixels.shape, size=(particle_count, 2)).tolist():
        cv2.circle(pixels, (x, y), 3, 230, -1)
    return pixels


def generate_frames(height: int, width: int, dtype: str) -> list[np.ndarray]:
    """Return frames to send cyclically, with the same number of defects per pixel as the 512×512 frames."""
    frame_count = max(1, round(PX_PER_DEFECT / (height * width)))
    frames = [SIMULATOR.generate_frame(index, (height, width)).pixels for index in range(frame_count)]
    draw_particles(frames[0], round(frame_count * height * width / PX_PER_DEFECT))
    return frames if dtype == "uint8" else [pixels * np.uint16(257) for pixels in frames]


def get_large_recipe(work_directory: Path) -> Path:
    """Return a recipe from ten times as many frames. It trains briefly: `steps` does not affect inference time."""
    if not (recipe := work_directory / "lines-tenfold/recipe").exists():
        calibrate([SIMULATOR.generate_frame(300_000 + index).pixels for index in range(2000)], recipe, steps=300)
    return recipe


def main() -> None:
    parser = create_timing_parser(__doc__)
    arguments = parser.parse_args()
    work_directory, seconds = arguments.work, arguments.seconds
    recipe, large_recipe = (
        get_default_run(work_directory, get_dataset(work_directory, "lines")).recipe,
        get_large_recipe(work_directory),
    )
    inspector = Inspector(recipe)
    backend = inspector.backend
    frames = [
        SIMULATOR.generate_frame(index, defective=index % (PX_PER_DEFECT // BASELINE_AREA_PX) == 0).pixels
        for index in range(16)
    ]
    other_inputs = {
        f"{height:,}×{width:,} {dtype}": (recipe, generate_frames(height, width, dtype))
        for height, width, dtype in FRAME_FORMATS
    }
    dense_frame = draw_particles(
        SIMULATOR.generate_frame(1, (DENSE_SIDE_PX, DENSE_SIDE_PX)).pixels, DENSE_PARTICLE_COUNT
    )
    defect_count = len(inspector.inspect(dense_frame).defects)
    other_inputs[f"{DENSE_SIDE_PX:,}×{DENSE_SIDE_PX:,} with {defect_count:,} defects"] = recipe, [dense_frame]
    other_inputs["512×512, with a recipe from 2,000 frames, not 200"] = large_recipe, frames

    tile, graph_speeds, timings = Tile(frames[1][..., None], 1 / 255, np.inf), [], defaultdict(list)
    for _ in range(arguments.rounds):
        graph_speeds.append(measure_speed(backend.run, tile, 1, backend.concurrency, seconds))
        frame_count = round(seconds * graph_speeds[-1].frames_per_s)
        timings["daemon"].append(time_daemon(recipe, frames, frame_count))
        for name, (input_recipe, input_frames) in other_inputs.items():
            input_frame_count = max(3, round(frame_count * BASELINE_AREA_PX / input_frames[0].size))
            timings[name].append(time_daemon(input_recipe, input_frames, input_frame_count))
    rates = {
        name: np.array([timing.frames_per_s for timing in round_timings]) for name, round_timings in timings.items()
    }
    peaks_mb = {name: max(timing.peak_mb for timing in round_timings) for name, round_timings in timings.items()}
    # With a capacity of one frame per worker plus one, the queue's size is known, and can be subtracted.
    non_queue_mb = {}
    for name, (input_recipe, input_frames) in ({"daemon": (recipe, frames)} | other_inputs).items():
        queue_mb = (backend.concurrency + 1) * input_frames[0].nbytes / MB
        input_frame_count = max(backend.concurrency + 1, round(frame_count * BASELINE_AREA_PX / input_frames[0].size))
        non_queue_mb[name] = (
            time_daemon(input_recipe, input_frames, input_frame_count, queue_mb=queue_mb).peak_mb - queue_mb
        )
    memory = {name: f"{peaks_mb[name]:,.0f} MB; {mb:,.0f} MB" for name, mb in non_queue_mb.items()}
    baseline_rates, graph_rates = rates["daemon"], np.array([speed.frames_per_s for speed in graph_speeds])

    title = f"simref in {backend.precision.upper()}, socket to socket, journal on"
    rows = {title: f"{format_range(baseline_rates, '.0f')} frames/s"}
    rows["simref's graphs, bare"] = (
        f"{median(graph_rates):.0f} frames/s; the daemon keeps {format_range(baseline_rates / graph_rates, '.0%')}"
    )
    rows["One frame alone through the graphs"] = f"{median(speed.median_ms for speed in graph_speeds):.0f} ms"
    rows["Peak memory; beside the queue"] = memory["daemon"]
    first_verdict_s = median(timing.first_verdict_s for timing in timings["daemon"])
    rows["`simref --help`; start to first verdict"] = f"{run_simref('--help'):.2f} s; {first_verdict_s:.1f} s"
    print_table(["What", "Measured"], list(rows.items()))
    relative_costs = {
        name: baseline_rates * BASELINE_AREA_PX / (rates[name] * input_frames[0].size)
        for name, (_, input_frames) in other_inputs.items()
    }
    titles = ["Frames", "Time per pixel, over that at 512×512", "Peak memory; beside the queue"]
    print_table(
        titles,
        [(name, format_range(ratios, ".2f"), memory[name]) for name, ratios in relative_costs.items()],
    )
    titles = ["Graph at 512×512", "Multiply-adds", "On one core", "Of that core's INT8 peak"]
    print_table(titles, build_graph_rows(inspector.recipe, backend.precision, frames[1], seconds / 4))


if __name__ == "__main__":
    main()
