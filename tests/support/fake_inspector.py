"""`python fake_inspector.py serve ...` runs the real command line with a fake inspector.

A frame's first pixel selects the fake's behaviour. A recipe is a directory with `name` and `sha256` files. If it also
has a `block_load` file, loading blocks until `unblock_load` exists. With a `swap` file, which holds two
instructions, the recipe acts on each as on the other.
"""

import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from msgspec.structs import replace

from simref.core.errors import DeviceError, RecipeError
from simref.core.result import Defect, Result
from simref.recipe.defect_classes import DefectClass

COMMAND = (sys.executable, __file__)
# WAIT blocks its worker until the recipe has an `unblock_inspect` file.
CLEAN, DEFECTIVE, WAIT, RAISE, DEVICE_FAULT = range(5)
UNENCODABLE = 5  # the result has a field that JSON cannot encode
NEAR_THRESHOLD, UNINSPECTABLE, NUISANCE, CLASSIFIED = range(6, 10)
CLASSES = DefectClass("bridge", 3), DefectClass("charging", 9, nuisance=True)


def make_frame(instruction=CLEAN, side=32):
    return np.full((side, side), instruction, np.uint8)


def make_recipe(directory, name="m1", sha256="a"):
    directory.mkdir(exist_ok=True)
    (directory / "name").write_text(name)
    (directory / "sha256").write_text(sha256)
    return directory


def query_journal(state_directory, sql):
    with closing(sqlite3.connect(state_directory / "journal.sqlite")) as database:
        return database.execute(sql).fetchall()


def wait_for_file(file):
    while not file.exists():
        time.sleep(0.01)


class Inspector:
    def __init__(self, path, backend, precision, false_alarm_rate):
        self.directory = Path(path)
        if not (self.directory / "sha256").exists():
            raise RecipeError(f"{path} is damaged")
        if (self.directory / "block_load").exists():
            wait_for_file(self.directory / "unblock_load")
        self.identity = {key: (self.directory / key).read_text() for key in ("name", "sha256")}
        manifest = SimpleNamespace(pixel_size_nm=None, classes=CLASSES)
        self.recipe = SimpleNamespace(path=self.directory.resolve(), manifest=manifest, **self.identity)
        swapped = (self.directory / "swap").read_bytes() if (self.directory / "swap").exists() else b""
        self.swaps = dict(zip(swapped, reversed(swapped), strict=True))
        self.backend = SimpleNamespace(name=backend, precision=precision or "fp32", concurrency=2, batch_size=3)
        self.score = false_alarm_rate or 0.5

    def inspect_batch(self, frames):
        return [self.inspect_pixels(frame.pixels).copy_with(pixel_size_nm=frame.pixel_size_nm) for frame in frames]

    def inspect_pixels(self, pixels):
        instruction = self.swaps.get(pixels.flat[0], pixels.flat[0])
        if instruction == WAIT:
            wait_for_file(self.directory / "unblock_inspect")
        if instruction == RAISE:
            raise ZeroDivisionError("a bug")
        if instruction == DEVICE_FAULT:
            raise DeviceError("the GPU is lost")
        common_fields = {
            "recipe": self.identity,
            "backend": self.backend.name,
            "inspected": (0, 0, pixels.shape[1], pixels.shape[0]),
            "imaging": {"brightness": 0.4, "noise": 0.02, "sharpness": 0.7},
        }
        if instruction == UNENCODABLE:
            return Result(verdict="clean", score=np.float32(self.score), **common_fields)
        if instruction == UNINSPECTABLE:
            return Result(verdict="uninspectable", reason="the frame is blank", recipe=self.identity)
        if instruction not in (DEFECTIVE, NUISANCE, CLASSIFIED):
            return Result(verdict="clean", score=0.95 if instruction == NEAR_THRESHOLD else self.score, **common_fields)
        mask = np.zeros(pixels.shape[:2], np.uint8)
        mask[4:8, 10:16] = 255
        defect = Defect(x=12.5, y=5.5, box=(10, 4, 6, 4), area_px=24, score=2.0, id=1)
        common_fields["reference"] = np.full(pixels.shape[:2], 77, np.uint8)
        if instruction != DEFECTIVE:
            defect_class = CLASSES[int(instruction == NUISANCE)]
            defect = replace(
                defect, class_name=defect_class.name, class_confidence=0.9, class_number=defect_class.number
            )
        if instruction == NUISANCE:
            return Result(verdict="clean", score=self.score, nuisances=(defect,), **common_fields)
        return Result(verdict="defective", score=2.0, defects=(defect,), mask=mask, **common_fields)


if __name__ == "__main__":
    sys.modules["simref.inspection.inspector"] = sys.modules["__main__"]
    from simref.cli import main

    main()
