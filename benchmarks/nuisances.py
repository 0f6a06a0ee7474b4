"""Measures how a detection of a nuisance class affects its frame's verdict, alone and beside a faint defect.

The nuisances are four kinds of drawn mark. LAYER is a layer of the simulator, and LAYER=RECIPE uses an existing recipe.
"""

from collections import Counter
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from runs import create_parser, get_dataset, get_default_run, print_table

from simref.calibration.classes.learning import learn_classes
from simref.core.care_areas import box_to_slices
from simref.inspection.inspector import Inspector
from simref.simulator.dataset import write_class_examples, write_png
from simref.simulator.sem import Simulator

SHAPE, FRAME_COUNT, EXAMPLE_COUNT_PER_CLASS = (192, 192), 120, 15
FIRST_EXAMPLE_SITE, FIRST_TEST_SITE = 300_000, 400_000  # above the site indices of every data set
# The gain and the offset that each kind applies to the pixels that it covers.
KINDS = {"cross": (1, 45), "film": (1, 70), "bright": (0, 240), "dark": (0, 15)}
FAINT_SCORES, CONTRAST_FACTORS = (1.1, 2), (1, 0.7, 0.5, 0.35)
DISTANCES_PX = 14, 56  # from the defect's edge to the nuisance's centre


def draw_mark(pixels: np.ndarray, index: int, position: list[int]) -> np.ndarray:
    """Return `pixels` with a mark, whose kind and size `index` selects."""
    kind, coverage = list(KINDS)[index % len(KINDS)], np.zeros(SHAPE, np.float32)
    if kind == "cross":
        cv2.drawMarker(coverage, position, 1, cv2.MARKER_CROSS, 13, 2)
    else:
        cv2.circle(coverage, position, int(np.random.default_rng(index).integers(4, 13)), 1, -1)
    gain, offset = KINDS[kind]
    change = cv2.GaussianBlur(coverage, (0, 0), 0.9) * ((gain - 1.0) * pixels + offset)
    return (pixels + change).round().clip(0, 255).astype(np.uint8)


def open_classified_recipe(recipe: Path, simulator: Simulator, directory: Path) -> Inspector:
    """Teach `recipe` the simulator's defects and the nuisances."""
    classes_csv = write_class_examples(directory, simulator, EXAMPLE_COUNT_PER_CLASS, SHAPE)
    header, *rows = classes_csv.read_text().split()
    rows, rng = [f"{header},nuisance", *(f"{row},no" for row in rows)], np.random.default_rng(0)
    for index, kind in enumerate([*KINDS] * EXAMPLE_COUNT_PER_CLASS, FIRST_EXAMPLE_SITE):
        x, y = position = rng.integers(10, SHAPE[0] - 10, 2).tolist()
        write_png(directory / f"{index}.png", draw_mark(simulator.generate_frame(index, SHAPE).pixels, index, position))
        rows.append(f"{index}.png,{x},{y},{kind},yes")
    classes_csv.write_text("\n".join(rows))
    learn_classes(recipe, directory / "recipe", classes_csv)
    return Inspector(directory / "recipe", "openvino")


def measure_verdicts(inspector: Inspector, simulator: Simulator) -> list[str]:
    counts, rng, sites = Counter[str](), np.random.default_rng(1), count(FIRST_TEST_SITE)
    while counts["frames"] < FRAME_COUNT:
        site = next(sites)
        clean, defective = simulator.generate_frame(site, SHAPE).pixels, simulator.generate_frame(site, SHAPE, True)
        for factor in CONTRAST_FACTORS:
            faint = cv2.addWeighted(defective.pixels, factor, clean, 1 - factor, 0)
            if (score := inspector.inspect(faint).score or 0) < FAINT_SCORES[1]:
                break
        if not FAINT_SCORES[0] < score < FAINT_SCORES[1]:  # a defect that is itself a nuisance scores below 1
            continue
        distances_px = cv2.distanceTransform(~defective.mask, cv2.DIST_L2, 5)
        position = rng.choice(np.argwhere((distances_px > DISTANCES_PX[0]) & (distances_px < DISTANCES_PX[1])))
        alone, beside = (inspector.inspect(draw_mark(each, site, position[::-1].tolist())) for each in (clean, faint))
        counts["frames"] += 1
        if alone.nuisances:
            counts.update(recognised=1, flagged=alone.verdict == "defective", passed=beside.verdict == "clean")
            is_filtered = any(defective.mask[box_to_slices(nuisance.box)].any() for nuisance in beside.nuisances)
            counts["filtered"] += beside.verdict == "clean" and is_filtered
    return [str(counts[key]) for key in ("recognised", "flagged", "passed", "filtered")]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("layers", nargs="+", metavar="LAYER[=RECIPE]")
    arguments = parser.parse_args()
    rows = []
    for layer, _, name in (argument.partition("=") for argument in arguments.layers):
        recipe = Path(name) if name else get_default_run(arguments.work, get_dataset(arguments.work, layer)).recipe
        with TemporaryDirectory() as directory:
            simulator = Simulator(layer)
            inspector = open_classified_recipe(recipe, simulator, Path(directory))
            rows.append([layer, *measure_verdicts(inspector, simulator)])
    titles = ["Nuisances", "Alone: `defective`", "Beside a defect: `clean`", "Of those, defect is in a nuisance's box"]
    print_table(["Layer", *titles], rows)


if __name__ == "__main__":
    main()
