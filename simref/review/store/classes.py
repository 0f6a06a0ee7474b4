"""The defect classes that reviewers choose from: those of the recipes, and their own."""

import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

from simref.core.errors import SimrefError
from simref.core.result import UNKNOWN_CLASS
from simref.recipe.defect_classes import MAX_CLASS_NAME_LENGTH, DefectClass
from simref.review.store.schema import NUISANCE_CLASS

COLOUR_COUNT = 10
FORMULA_PREFIXES = ("=", "+", "-", "@")  # names are written to classes.csv, where they cannot be escaped
UNKNOWN_LABEL = "unclassified"


class ReviewClass(NamedTuple):
    name: str
    label: str
    is_nuisance: bool
    number: int | None
    key: str  # the keyboard shortcut; empty beyond the ninth class
    colour: str  # a CSS class


def list_classes(connection: sqlite3.Connection) -> dict[str, ReviewClass]:
    """Return the classes by name, in the order of their shortcuts. A class keeps its shortcut and colour."""
    classes = {}
    for class_id, name, is_nuisance, number in connection.execute("SELECT * FROM classes ORDER BY id = 0, id"):
        if name == NUISANCE_CLASS:
            key, colour = "N", "colour-nuisance"
        else:
            key, colour = str(class_id) if class_id <= 9 else "", f"colour-{(class_id - 1) % COLOUR_COUNT}"
        classes[name] = ReviewClass(name, name, bool(is_nuisance), number, key, colour)
    return classes | {UNKNOWN_CLASS: ReviewClass(UNKNOWN_CLASS, UNKNOWN_LABEL, False, None, "D", "colour-unknown")}


def add_class(connection: sqlite3.Connection, name: str, is_nuisance: bool) -> None:
    name = validate_name("class name", name, MAX_CLASS_NAME_LENGTH)
    for existing in list_classes(connection).values():
        if name.casefold() in (existing.name.casefold(), existing.label.casefold()):
            raise SimrefError(f"the class {existing.label!r} exists already; use it, or choose another name")
    register_class(connection, name, is_nuisance)


def register_class(connection: sqlite3.Connection, name: str, is_nuisance: bool, number: int | None = None) -> None:
    """Add a class unless it exists."""
    if name != UNKNOWN_CLASS:
        query = "INSERT OR IGNORE INTO classes (name, is_nuisance, number) VALUES (?, ?, ?)"
        connection.execute(query, (name, is_nuisance, number))


def store_recipe_classes(connection: sqlite3.Connection, classes: Iterable[DefectClass]) -> None:
    for name, number, is_nuisance in ((item.name, item.number, item.nuisance) for item in classes):
        register_class(connection, name, is_nuisance)
        query = "UPDATE classes SET number = ?, is_nuisance = ? OR id = 0 WHERE name = ?"
        connection.execute(query, (number, is_nuisance, name))


def validate_name(description: str, name: str, max_length: int) -> str:
    """Return `name` with its white space collapsed."""
    name = " ".join(name.split())
    if not (0 < len(name) <= max_length and name.isprintable()):
        raise SimrefError(f"the {description} is {name[:100]!r}, but it must be 1 to {max_length} printable characters")
    if name.startswith(FORMULA_PREFIXES):
        raise SimrefError(f"the {description} is {name!r}, which a spreadsheet would evaluate; start it with a letter")
    return name
