"""Times the Python API and the commands on few, many and large frames, of shapes that nothing was tuned for.

python benchmarks/interfaces.py WORK
"""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from daemon_process import Daemon
from runs import create_parser, get_dataset, get_default_run, print_table, run_simref

from simref import Inspector
from simref.io.discovery import find_images
from simref.io.image_files import read_frame
from simref.simulator.dataset import write_dataset

INPUTS = ((10, (480, 640)), (400, (480, 640)), (8, (2900, 4100)))  # (frame count, shape)


def time_interfaces(recipe: Path, dataset: Path, temporary_directory: Path) -> dict[str, float]:
    frames = [read_frame(path) for path in find_images(dataset / "test")]
    start = time.perf_counter()
    inspector = Inspector(recipe)
    with ThreadPoolExecutor(inspector.backend.concurrency) as executor:
        list(executor.map(inspector.inspect, frames))
    seconds = {"Python API, frames in memory": time.perf_counter() - start}
    seconds["`inspect`"] = run_simref("inspect", recipe, dataset / "test", "--out", temporary_directory / "inspect")
    with Daemon(temporary_directory / "daemon", recipes=[recipe.absolute()]) as daemon:
        start = time.perf_counter()
        run_simref("send", dataset / "test", "--to", daemon.frames)
        daemon.wait_until(lambda: daemon.get_metric("simref_frames_total") >= len(frames), "the last verdict")
        seconds["`send`, to the last verdict"] = time.perf_counter() - start
        seconds["`export`"] = run_simref("export", daemon.state, "--out", temporary_directory / "export")
    seconds["`evaluate`"] = run_simref("evaluate", recipe, dataset, "--out", temporary_directory / "evaluate")
    seconds["`calibrate`, on the clean half"] = run_simref(
        "calibrate", dataset / "test/good", "-o", temporary_directory / "recipe"
    )
    return seconds


def main() -> None:
    work_directory, columns = create_parser(__doc__).parse_args().work, []
    recipe = get_default_run(work_directory, get_dataset(work_directory, "logic")).recipe
    for frame_count, shape in INPUTS:
        dataset = work_directory / f"interfaces-{frame_count}"
        if not (dataset / "truth.json").exists():
            write_dataset(dataset, "logic", train=0, good=frame_count // 2, defective=frame_count // 2, shape=shape)
        with TemporaryDirectory() as temporary_directory:
            columns.append(time_interfaces(recipe, dataset, Path(temporary_directory)))
    rows = [[name, *(f"{column[name]:.1f} s" for column in columns)] for name in columns[0]]
    print_table(
        [
            "Start to end, reports included",
            *(f"{frame_count} of {height:,}×{width:,}" for frame_count, (height, width) in INPUTS),
        ],
        rows,
    )


if __name__ == "__main__":
    main()
