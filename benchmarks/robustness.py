"""Measures, on held-out simulated frames, the false-alarm rate, the filter rate under drift, and capture by position.

python benchmarks/robustness.py WORK [LAYER...]
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from pathlib import Path

import cv2
import numpy as np
from runs import RecipeRun, create_parser, get_dataset, get_default_run, print_table

from simref import Inspector
from simref.inspection.tiling import split_axis
from simref.simulator.sem import LAYERS, Simulator

FIRST_SITE_INDEX = 100_000  # above the site indices of every data set
SIDES_PX, FALSE_ALARM_RATES = (256, 512), (0.01, 0.05)
STRIP_SHAPE = (128, 1408)  # wide enough for two tiles
SEAM_PX = split_axis(STRIP_SHAPE[1])[1].output_range.start
CALIBRATION_FRAME_COUNTS = (1, 6)
POSITIONS = ("Interior", "On a tile seam", "Touching the border")

# Each function takes a frame's pixels, and independent noise with the same standard deviation as the frame's.
DRIFTS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "Gain +20%": lambda x, _: 1.2 * x,
    "Gain −20%": lambda x, _: 0.8 * x,
    "Offset +10%": lambda x, _: x + 25.5,
    "Offset −10%": lambda x, _: x - 25.5,
    "1.5× the noise": lambda x, noise: x + 1.25**0.5 * noise,
    "Defocus of 0.7 px": lambda x, noise: cv2.GaussianBlur(x, (0, 0), 0.7) + 0.9 * noise,
}


def compute_mean_outcomes[T](
    inspector: Inspector, evaluate_case: Callable[[T], list[bool]], cases: Iterable[T]
) -> list[float]:
    """Return the mean over `cases` of each flag that `evaluate_case` returns."""
    with ThreadPoolExecutor(inspector.backend.concurrency) as executor:
        return np.mean(list(executor.map(evaluate_case, cases)), axis=0).tolist()


def measure_false_alarm_rates(
    inspector: Inspector, simulator: Simulator, side_px: int, frame_count: int
) -> list[float]:
    tail = inspector.recipe.manifest.tails.fused
    thresholds = [
        tail.compute_threshold(side_px**2, rate) / tail.compute_threshold(side_px**2, inspector.false_alarm_rate)
        for rate in FALSE_ALARM_RATES
    ]

    def evaluate_case(index: int) -> list[bool]:
        score = inspector.inspect(simulator.generate_frame(FIRST_SITE_INDEX + index, (side_px, side_px)).pixels).score
        return [score is None or score > threshold for threshold in thresholds]

    return compute_mean_outcomes(inspector, evaluate_case, range(frame_count))


def evaluate_small_calibration(work_directory: Path, layer: str, calibration_frame_count: int, frame_count: int) -> str:
    dataset = get_dataset(work_directory, layer)
    run = RecipeRun(work_directory / f"{layer}-from-{calibration_frame_count}").ensure_recipe(
        "calibrate", *sorted((dataset / "train/good").iterdir())[:calibration_frame_count]
    )
    inspector = Inspector(run.recipe)
    low, high = inspector.recipe.manifest.calibration["false_alarm_range"]
    rate = measure_false_alarm_rates(inspector, Simulator(layer), 512, frame_count)[0]
    return f"{rate:.1%} ({low:.2%}–{high:.0%}); {run.inspect(dataset / 'test').compute_metrics()['capture']:.3f}"


def measure_filter_rates(inspector: Inspector, simulator: Simulator, frame_count: int) -> list[float]:
    def evaluate_case(index: int) -> list[bool]:
        pixels = simulator.generate_frame(FIRST_SITE_INDEX + index).pixels.astype(np.float32)
        noise = np.random.default_rng(index).normal(0, simulator.process.noise_std, pixels.shape)
        drifted = (apply_drift(pixels, noise).round().clip(0, 255).astype(np.uint8) for apply_drift in DRIFTS.values())
        return [inspector.inspect(drifted_pixels).verdict == "clean" for drifted_pixels in drifted]

    return compute_mean_outcomes(inspector, evaluate_case, range(frame_count))


def measure_capture_by_position(inspector: Inspector, simulator: Simulator, defect_count: int) -> list[float]:
    """Return the capture rate of the same defects, in strips that are cropped to put them at each of POSITIONS."""
    height, width = STRIP_SHAPE
    samples = (
        simulator.generate_frame(FIRST_SITE_INDEX + index, (height, 3 * width), defective=True) for index in count()
    )
    boxed = ((sample, cv2.boundingRect(sample.mask)) for sample in samples)
    usable = (
        (sample, (x, y, w, h)) for sample, (x, y, w, h) in boxed if SEAM_PX < x < 2 * width and 16 < y < height - 16 - h
    )

    def evaluate_case(case: tuple) -> list[bool]:
        sample, (x, _, w, _) = case
        windows = [np.s_[:, left : left + width] for left in (x - SEAM_PX // 2, x + w // 2 - SEAM_PX, x)]
        masks = [inspector.inspect(sample.pixels[window]).mask for window in windows]
        return [
            mask is not None and (mask & sample.mask[window]).any() for mask, window in zip(masks, windows, strict=True)
        ]

    return compute_mean_outcomes(inspector, evaluate_case, islice(usable, defect_count))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("layers", nargs="*", default=LAYERS)
    parser.add_argument(
        "--frames", type=int, default=1000, help="frames per false-alarm rate; a fifth as many per drift and position"
    )
    arguments = parser.parse_args()
    false_alarm_rows, drift_rows, position_rows = [], [], []
    for layer in arguments.layers:
        run = get_default_run(arguments.work, get_dataset(arguments.work, layer))
        inspector, simulator, frame_count = Inspector(run.recipe), Simulator(layer), arguments.frames
        rates = [
            rate
            for side_px in SIDES_PX
            for rate in measure_false_alarm_rates(inspector, simulator, side_px, frame_count)
        ]
        false_alarm_rows.append([layer, *(f"{rate:.1%}" for rate in rates)])
        rates = measure_filter_rates(inspector, simulator, frame_count // 5)
        drift_rows.append([layer, *(f"{rate:.3f}" for rate in rates)])
        rates = measure_capture_by_position(inspector, simulator, frame_count // 5)
        position_rows.append([layer, *(f"{rate:.3f}" for rate in rates)])
    titles = [f"{side_px}², set for {rate:.0%}" for side_px in SIDES_PX for rate in FALSE_ALARM_RATES]
    print_table(["False alarms", *titles], false_alarm_rows)
    print_table(["Filter rate", *DRIFTS], drift_rows)
    print_table(["Capture", *POSITIONS], position_rows)

    rows = []
    for layer in arguments.layers:
        cells = [
            evaluate_small_calibration(arguments.work, layer, size, arguments.frames)
            for size in CALIBRATION_FRAME_COUNTS
        ]
        rows.append([layer, *cells])
    titles = [f"From {size}" for size in CALIBRATION_FRAME_COUNTS]
    print_table(["False alarms, set for 1% (stated range); capture", *titles], rows)


if __name__ == "__main__":
    main()
