"""Renders the README's image from the simulator's recipes, which `accuracy.py` caches in WORK.

python benchmarks/picture.py WORK docs/simulated.png
"""

import sys
from itertools import count
from pathlib import Path

import cv2
import numpy as np

from simref import Inspector
from simref.simulator.sem import Simulator

HEIGHT_PX = 112
DEFECT_KIND_BY_LAYER = {"lines": "bridge", "contacts": "missing", "logic": "particle"}


def render_column(work_directory: Path, layer: str) -> np.ndarray:
    samples = (Simulator(layer, 0).generate_frame(5000 + index, (HEIGHT_PX, 288), defective=True) for index in count())
    sample = next(
        sample
        for sample in samples
        if sample.kind == DEFECT_KIND_BY_LAYER[layer] and np.count_nonzero(sample.mask[30:-30, 70:-70]) > 100
    )
    result = Inspector(work_directory / f"{layer}-0/recipe").inspect(sample.pixels)
    images = [
        cv2.cvtColor(image, cv2.COLOR_GRAY2BGR) for image in (sample.pixels, result.reference, sample.pixels // 2)
    ]
    images[2][result.mask > 0] = (40, 40, 255)
    for image, label in zip(images, ("frame", "simulated reference", "mask"), strict=True):
        image[:16] //= 4
        cv2.putText(image, label, (4, 12), cv2.FONT_HERSHEY_SIMPLEX, 0.42, (255, 255, 255), 1, cv2.LINE_AA)
    return np.vstack([np.pad(image, ((2, 2), (2, 2), (0, 0)), constant_values=255) for image in images])


if __name__ == "__main__":
    cv2.imwrite(sys.argv[2], np.hstack([render_column(Path(sys.argv[1]), layer) for layer in DEFECT_KIND_BY_LAYER]))
