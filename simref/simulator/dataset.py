"""Writes simulated frames as a labelled data set."""

import json
from pathlib import Path

import cv2
import numpy as np

from simref.simulator.sem import DEFECT_KINDS, Simulator

CLASS_EXAMPLE_SITE = 1_000_000  # the first site index of class examples, beyond those of any data set


def write_dataset(
    output_directory: Path,
    layer: str,
    seed: int = 0,
    train: int = 16,
    good: int = 50,
    defective: int = 50,
    shape: tuple[int, int] = (512, 512),
    labelled: int = 0,
) -> None:
    """Write a data set in the MVTec AD layout, with each frame's captured reference and a `truth.json` of boxes.

    `train`, `good`, `defective` and `labelled` are the frame counts of train/good/, test/good/, test/defect/ and
    labelled/.
    """
    simulator, ground_truth = Simulator(layer, seed), {}

    # The three splits interleave their site indices, so that the size of one does not change the frames of another.
    for index in range(train):
        write_png(output_directory / f"train/good/t{index:04}.png", simulator.generate_frame(3 * index, shape).pixels)
        write_png(output_directory / f"reference/t{index:04}.png", simulator.generate_reference(3 * index, shape))
    for index in range(train, train + labelled):
        sample = simulator.generate_frame(3 * index, shape, defective=True)
        write_png(output_directory / f"labelled/images/t{index:04}.png", sample.pixels)
        write_png(output_directory / f"labelled/masks/t{index:04}.png", sample.mask)
        write_png(output_directory / f"reference/t{index:04}.png", simulator.generate_reference(3 * index, shape))
    for split, frame_count, site_offset in (("good", good, 1), ("defect", defective, 2)):
        for index in range(frame_count):
            name, site_index = f"{split[0]}{index:04}", 3 * index + site_offset
            sample = simulator.generate_frame(site_index, shape, defective=split == "defect")
            write_png(output_directory / f"test/{split}/{name}.png", sample.pixels)
            write_png(output_directory / f"reference/{name}.png", simulator.generate_reference(site_index, shape))
            defects = []
            if sample.kind:
                write_png(output_directory / f"ground_truth/defect/{name}_mask.png", sample.mask)
                defects.append({"box": list(cv2.boundingRect(sample.mask)), "kind": sample.kind})
            ground_truth[name] = {"defects": defects, "ignore": []}
    (output_directory / "truth.json").write_text(json.dumps(ground_truth))


def write_class_examples(
    output_directory: Path, simulator: Simulator, count_per_class: int, shape: tuple[int, int] = (256, 256)
) -> Path:
    """Write frames with each kind of defect, and return the classes file that labels them."""
    rows = ["file,x,y,class"]
    for index, kind in enumerate(DEFECT_KINDS[simulator.layer] * count_per_class):
        frame = simulator.generate_frame(CLASS_EXAMPLE_SITE + index, shape, defective=True, kind=kind)
        write_png(output_directory / f"{kind}{index:04}.png", frame.pixels)
        points = np.argwhere(frame.mask)
        y, x = points[np.square(points - points.mean(0)).sum(1).argmin()]
        rows.append(f"{kind}{index:04}.png,{x},{y},{kind}")
    (output_directory / "classes.csv").write_text("\n".join(rows) + "\n")
    return output_directory / "classes.csv"


def write_png(path: Path, pixels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(".png", pixels)[1].tobytes())
