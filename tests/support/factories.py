"""Factories for frames with bright boxes at given positions, and for their ground-truth results."""

import json

import numpy as np

from simref.core.frame import Frame
from simref.core.result import Defect, Result
from simref.reporting.thumbnails import render_thumbnails

WAFER_CONTEXT = {
    "lot": "L1",
    "wafer": "W1",
    "step": "M1",
    "die_x": 0,
    "die_y": 0,
    "x_um": 100,
    "y_um": 100,
    "die_pitch_x_um": 1000,
    "die_pitch_y_um": 2000,
}


def make_inspected_frame(boxes=(), shape=(200, 300), **fields):
    pixels = np.full(shape, 100, np.uint8)
    mask = np.zeros(shape, np.uint8)
    for x, y, w, h in boxes:
        pixels[y : y + h, x : x + w] = 250
        mask[y : y + h, x : x + w] = 255
    default_fields = {
        "verdict": "defective" if boxes else "clean",
        "score": 2.0 if boxes else 0.5,
        "defects": tuple(Defect(x + (w - 1) / 2, y + (h - 1) / 2, (x, y, w, h), w * h, 2.0) for x, y, w, h in boxes),
        "inspected": (0, 0, shape[1], shape[0]),
        "mask": mask if boxes else None,
        "reference": np.full(shape, 100, np.uint8),
        "pixel_size_nm": 10.0,
        "frame_id": "frame",
    }
    return Frame(pixels), Result(**default_fields | fields)


def make_outcome(boxes=(), **fields):
    frame, result = make_inspected_frame(boxes, **fields)
    return result, render_thumbnails(frame, result)


def read_results(output_directory):
    return [json.loads(line) for line in (output_directory / "results.jsonl").read_bytes().splitlines()]


def read_file_contents(directory):
    """Return the bytes of each file under `directory`, by relative path."""
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}
