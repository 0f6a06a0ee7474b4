"""`simref demo`."""

import shlex
import shutil
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import click

from simref.cli import options
from simref.core.errors import SimrefError

if TYPE_CHECKING:
    from simref.core.result import Result
    from simref.simulator.lot import LotFrame
    from simref.simulator.sem import SimulatedFrame

CALIBRATION_FRAME_COUNT = 32
EXAMPLE_COUNT_PER_CLASS = 10
MARKER_FILE = ".simref-demo"
LAYERS = click.Choice(["lines", "contacts", "logic"])


@click.command()
@click.option(
    "--out",
    "output_directory",
    type=options.OUTPUT_DIRECTORY,
    default="simref-demo",
    show_default=True,
    help="Output directory.",
)
@click.option("--layer", type=LAYERS, default="lines", show_default=True, help="Simulated layer pattern.")
@click.option(
    "--frames",
    "frame_count",
    type=click.IntRange(2),
    default=156,
    show_default=True,
    help="Number of frames to inspect; each wafer has 52.",
)
@click.option("--steps", type=click.IntRange(1), default=200, show_default=True, help="Training steps.")
@options.backend
def demo(output_directory: Path, layer: str, frame_count: int, steps: int, backend: str) -> None:
    """Calibrate on a simulated layer, and stream a lot through the daemon. No input data is required."""
    from simref.calibration.classes.learning import learn_classes
    from simref.calibration.pipeline import calibrate
    from simref.journal.reader import Selection, read_journals
    from simref.reporting.writer import write_output
    from simref.simulator.dataset import write_class_examples, write_dataset
    from simref.simulator.lot import generate_lot
    from simref.simulator.sem import Simulator

    simulator, frames_directory = Simulator(layer), output_directory / "frames"
    _prepare_output_directory(output_directory)
    click.secho(f"1/4 Calibrating on {CALIBRATION_FRAME_COUNT} clean, simulated frames of {layer}", bold=True)
    write_dataset(frames_directory, layer, train=CALIBRATION_FRAME_COUNT, good=0, defective=0)
    clean_directory = frames_directory / "train/good"
    calibrate([clean_directory], output_directory / "unclassified", steps=steps, progress=sys.stderr.isatty())
    click.secho(f"2/4 Learning defect classes from {EXAMPLE_COUNT_PER_CLASS} examples each", bold=True)
    classes_csv = write_class_examples(frames_directory / "classes", simulator, EXAMPLE_COUNT_PER_CLASS)
    click.echo(learn_classes(output_directory / "unclassified", output_directory / "recipe", classes_csv).describe())
    click.secho("3/4 Starting the daemon, and streaming a lot with a repeater and a cluster to it", bold=True)
    counts = _stream_frames(islice(generate_lot(simulator), frame_count), output_directory, backend)
    click.secho("4/4 Writing the report from the daemon's journal", bold=True)
    write_output(output_directory, read_journals([output_directory / "state"], Selection()))

    click.echo(
        f"\nCaught {counts['caught']} of {counts['defective']} defective frames, and passed {counts['passed']} of "
        f"{frame_count - counts['defective']} clean frames, after {steps} training steps.\n"
        f"Gave {counts['classified']} of those the correct class.\n"
        f"Open {click.format_filename(output_directory / 'report.html')}, or review the lot in a browser:\n"
        f"  {shlex.join([_get_program_name(), 'review', click.format_filename(output_directory / 'state')])}"
    )
    if counts["NOT INSPECTED"]:
        raise SystemExit(1)


def _get_program_name() -> str:
    """Return a name that runs simref in the user's shell, where `make demo` has activated no environment."""
    return "simref" if shutil.which("simref") else str(Path(sys.executable).with_name("simref"))


def _prepare_output_directory(directory: Path) -> None:
    """Create `directory`, or delete an earlier demo's output from it. Any other non-empty directory is rejected."""
    directory.mkdir(parents=True, exist_ok=True)
    if any(directory.iterdir()) and not (directory / MARKER_FILE).exists():
        raise SimrefError(f"{directory} contains files that the demo did not write; pass another directory as --out")
    (directory / MARKER_FILE).touch()
    for name in ("frames", "unclassified", "recipe", "state"):
        with suppress(FileNotFoundError):
            shutil.rmtree(directory / name)


def _stream_frames(lot_frames: Iterable[LotFrame], directory: Path, backend: str) -> Counter[str]:
    """Send `lot_frames` to a daemon, print each outcome but a passed frame's, and count the outcomes."""
    from simref.client import Sender, Subscriber
    from simref.simulator.lot import PIXEL_SIZE_NM

    frames_address, results_address, metrics_address = _find_free_addresses(3)
    frames_endpoint, results_endpoint = f"tcp://{frames_address}", f"tcp://{results_address}"
    arguments = ["--recipe", str(directory / "recipe"), "--state", str(directory / "state"), "--backend", backend]
    arguments += ["--frames", frames_endpoint, "--results", results_endpoint, "--metrics", metrics_address]
    click.echo(f"simref serve {shlex.join(arguments)}\n\n{'frame':<12}{'truth':<10}{'class':<10}{'verdict':<15}score")

    outcome_counts: Counter[str] = Counter()
    with (
        _run_daemon(arguments, directory / "daemon.log") as retry_on_timeout,
        Subscriber(results_endpoint) as subscriber,
        Sender(frames_endpoint, source="simulator", timeout=1) as sender,
    ):
        retry_on_timeout(subscriber.wait_connected, 1)
        for frame_id, context, frame in lot_frames:
            truth = frame.kind or "clean"
            settings = {"frame_id": frame_id, "pixel_size_nm": PIXEL_SIZE_NM, "context": context | {"truth": truth}}
            retry_on_timeout(sender.send, frame.pixels, **settings)
            result = retry_on_timeout(subscriber.receive, 1)
            outcome = _compare_with_truth(result, frame)
            class_name = result.defects[0].class_name if result.defects else ""
            outcome_counts[outcome] += 1
            outcome_counts["defective"] += frame.kind is not None
            outcome_counts["classified"] += outcome == "caught" and class_name == truth
            if outcome != "passed":
                score_text = result.reason if result.score is None else f"{result.score:5.2f}"
                styled_outcome = click.style(outcome, fg="red" if outcome.isupper() else "green")
                click.echo(
                    f"{frame_id:<12}{truth:<10}{class_name:<10}{result.verdict:<15}{score_text}  {styled_outcome}"
                )
    return outcome_counts


def _compare_with_truth(result: Result, frame: SimulatedFrame) -> str:
    if not result.is_inspected:
        return "NOT INSPECTED"
    if frame.kind is None:
        return "passed" if result.verdict == "clean" else "FALSE ALARM"
    return "caught" if result.mask is not None and (result.mask & frame.mask).any() else "MISSED"


def _find_free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:  # the listeners are open simultaneously, so that their ports are distinct
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]


@contextmanager
def _run_daemon(arguments: list[str], log_path: Path) -> Iterator[Callable]:
    """Run `simref serve`, and yield a function that retries a call on TimeoutError while the daemon is running."""
    with log_path.open("wb") as log_file:
        command = [sys.executable, "-m", "simref", "serve", *arguments]
        process = subprocess.Popen(command, stdout=log_file, stderr=log_file)

    def retry_on_timeout[T](function: Callable[..., T], *args: object, **kwargs: object) -> T:
        while process.poll() is None:
            with suppress(TimeoutError):
                return function(*args, **kwargs)
        raise TimeoutError  # this exception type also makes Sender.__exit__ skip its flush

    try:
        yield retry_on_timeout
    except TimeoutError:
        raise SimrefError(f"the daemon stopped responding. {log_path} ends:\n{log_path.read_text()[-2000:]}") from None
    finally:
        process.terminate()
        process.wait()
