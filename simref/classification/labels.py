"""Reads a classes file: a CSV table with a point in each of some defects, and that defect's class."""

import csv
import math
import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from simref.core.errors import SimrefError
from simref.core.result import UNKNOWN_CLASS, Defect
from simref.io.csv_table import Row, parse_file_cell, read_table
from simref.recipe.defect_classes import MAX_CLASS_NAME_LENGTH, MAX_CLASS_NUMBER, DefectClass, validate_classes

REQUIRED_COLUMNS = ("file", "x", "y", "class")
DEFAULT_NUISANCE_CLASS = "nuisance"  # a class of this name is nuisance unless the table says otherwise
MATCH_TOLERANCE_PX = 8  # how far outside a detection's box a point may lie
FLAG_BY_TEXT = dict.fromkeys(("yes", "y", "true", "1"), True) | dict.fromkeys(("no", "n", "false", "0"), False)


class ClassPoint(NamedTuple):
    path: Path
    page: int
    x: float
    y: float
    class_name: str
    line_number: int


@dataclass(frozen=True, slots=True)
class ClassLabels:
    """The contents of a classes file. Class names that differ only in case are spelt as their first occurrence."""

    points: list[ClassPoint] = field(default_factory=list)
    numbers: dict[str, int] = field(default_factory=dict)  # by class name, where the table gives them
    nuisance_flags: dict[str, bool] = field(default_factory=dict)  # likewise

    def merge_classes(self, old_classes: Sequence[DefectClass]) -> tuple[DefectClass, ...]:
        """Return `old_classes` with the table's settings, and then its new classes. Raises SimrefError."""
        old_by_name = {defect_class.name: defect_class for defect_class in old_classes}
        numbers = {name: defect_class.number for name, defect_class in old_by_name.items()} | self.numbers
        flags = {name: defect_class.nuisance for name, defect_class in old_by_name.items()} | self.nuisance_flags
        free_numbers = (number for number in count(1) if number not in numbers.values())
        classes = tuple(
            DefectClass(
                name,
                numbers.get(name) or next(free_numbers),
                flags.get(name, name.casefold() == DEFAULT_NUISANCE_CLASS),
            )
            for name in dict.fromkeys([*old_by_name, *(point.class_name for point in self.points)])
        )
        try:
            validate_classes(classes)
        except ValueError as error:
            raise SimrefError(f"{error}, in the number column of the classes file") from error
        return classes


def read_class_labels(path: str | os.PathLike[str], known_names: Iterable[str] = ()) -> ClassLabels:
    """Read the classes file at `path`, skipping rows of class `unknown`. Raises SimrefError.

    A class that differs only in case from one of `known_names` takes that spelling.
    """
    path, labels = Path(path), ClassLabels()
    spellings = {name.casefold(): name for name in known_names}
    try:
        for row in read_table(path, ("x", "y", "number"), ",".join(REQUIRED_COLUMNS), _check_columns):
            _add_row(labels, row, path.parent, spellings)
    except OSError as error:
        raise SimrefError(f"cannot read classes file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SimrefError(f'classes file {path} is not UTF-8 text; save it as "CSV UTF-8"') from error
    except (SimrefError, csv.Error) as error:
        raise SimrefError(f"classes file {path}: {error}") from error
    return labels


def match_point(detections: Iterable[Defect], x: float, y: float) -> Defect | None:
    """Return the detection whose box is nearest to (x, y), within MATCH_TOLERANCE_PX. Ties go to the smallest box."""

    def measure_distance(defect: Defect) -> float:
        left, top, width, height = defect.box
        return math.hypot(max(left - x, x - (left + width - 1), 0), max(top - y, y - (top + height - 1), 0))

    candidates = [defect for defect in detections if measure_distance(defect) <= MATCH_TOLERANCE_PX]
    return min(candidates, key=lambda defect: (measure_distance(defect), math.prod(defect.box[2:])), default=None)


def _check_columns(_titles: list[str], column_names: list[str], line_number: int) -> list[str]:
    if missing_names := [name for name in REQUIRED_COLUMNS if name not in column_names]:
        raise SimrefError(
            f"the header in line {line_number} has no column {missing_names[0]}; it needs {', '.join(REQUIRED_COLUMNS)}"
        )
    return column_names


def _add_row(labels: ClassLabels, row: Row, base_directory: Path, spellings: dict[str, str]) -> None:
    line_number, cells = row
    try:
        if missing_names := [name for name in REQUIRED_COLUMNS if name not in cells]:
            raise SimrefError(f"{missing_names[0]} is empty; fill it in, or remove the row")
        name = unicodedata.normalize("NFC", " ".join(cells["class"].split()))
        if name.casefold() == UNKNOWN_CLASS:
            return
        if len(name) > MAX_CLASS_NAME_LENGTH or not name.isprintable():
            raise SimrefError(f"class is {name[:80]!r}; use at most {MAX_CLASS_NAME_LENGTH} printable characters")
        name = spellings.setdefault(name.casefold(), name)
        if "number" in cells:
            if not cells["number"].is_integer() or not 1 <= cells["number"] <= MAX_CLASS_NUMBER:
                raise SimrefError(f"number is {cells['number']:g}; use an integer from 1 to {MAX_CLASS_NUMBER}")
            _store_setting(labels.numbers, "number", name, int(cells["number"]))
        if "nuisance" in cells:
            if (flag := FLAG_BY_TEXT.get(cells["nuisance"].casefold())) is None:
                raise SimrefError(f"nuisance is {cells['nuisance']!r}; write yes or no, or leave it empty")
            _store_setting(labels.nuisance_flags, "nuisance", name, flag)
    except SimrefError as error:
        raise SimrefError(f"line {line_number}: {error}") from error
    _, relative_path, page = parse_file_cell(cells["file"])
    labels.points.append(ClassPoint(base_directory / relative_path, page, cells["x"], cells["y"], name, line_number))


def _store_setting(settings: dict[str, Any], column_name: str, class_name: str, value: object) -> None:
    if settings.setdefault(class_name, value) != value:
        raise SimrefError(
            f'{column_name} of class "{class_name}" contradicts an earlier row; give each class one value'
        )
