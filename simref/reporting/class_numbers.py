"""Assigns the CLASSNUMBER of each class in a KLARF."""

import zlib
from collections.abc import Mapping
from itertools import count
from typing import NamedTuple

from simref.recipe.defect_classes import UNCLASSIFIED_NUMBER

UNCLASSIFIED = "Unclassified"
PLAIN_DEFECT = "Defect"  # in an inspector's KLARF, "Unclassified" means that nobody has looked
NOT_VISIBLE = "Not visible"
MISSING_FRAME = "Missing frame"
NOT_INSPECTED = "Not inspected"
BUILT_IN_NUMBERS = {
    UNCLASSIFIED: UNCLASSIFIED_NUMBER,
    PLAIN_DEFECT: 252,
    NOT_VISIBLE: 253,
    MISSING_FRAME: 254,
    NOT_INSPECTED: 255,
}
DISPLACEMENT = 1000  # is added to a number that has another meaning
DERIVED_NUMBERS = range(100, 250)  # for a class that no recipe has


class ClassNumbering(NamedTuple):
    numbers: dict[str, int]  # by class name
    new_lookup: dict[int, str]  # the entries that the file's ClassLookup needs, in ascending order
    warnings: list[str]


def assign_class_numbers(
    recipe_numbers: Mapping[str, int | None], user_numbers: Mapping[str, int], lookup: Mapping[int, str]
) -> ClassNumbering:
    """Number the classes that are the keys of `recipe_numbers`, for a file that already defines `lookup`.

    The order of precedence is `user_numbers`, an entry of `lookup` with the same name, the recipe's number, and a
    default. Only the user can give a class a number that already has another meaning.
    """
    user_numbers = {normalise_class_name(name): number for name, number in user_numbers.items()}
    fixed_numbers = {normalise_class_name(name): number for number, name in lookup.items()} | user_numbers
    numbers = {
        name: fixed_numbers[key] for name in recipe_numbers if (key := normalise_class_name(name)) in fixed_numbers
    }
    used_numbers, warnings = {*lookup, *fixed_numbers.values()}, []
    displaced_numbers: dict[str, int] = {}
    for name in sorted(recipe_numbers.keys() - numbers.keys(), key=lambda name: (recipe_numbers[name] is None, name)):
        number = recipe_numbers[name] or BUILT_IN_NUMBERS.get(name, _derive_number(name))
        (displaced_numbers if number in used_numbers else numbers)[name] = number
        used_numbers.add(number)
    for name, number in displaced_numbers.items():
        # The new number does not depend on which other classes are present, so it is the same in every file.
        numbers[name] = next(free for free in count(number, DISPLACEMENT) if free not in used_numbers)
        used_numbers.add(numbers[name])
        warnings.append(
            f'The KLARF has another use for class number {number}, so "{name}" is {numbers[name]}. '
            "--class-number or class_numbers sets it"
        )
    new_lookup = {
        number: " / ".join(sorted(name for name in numbers if numbers[name] == number))
        for number in sorted(set(numbers.values()) - lookup.keys())
    }
    return ClassNumbering(numbers, new_lookup, warnings)


def normalise_class_name(name: str) -> str:
    """Return the form in which names are compared: `Not visible`, `not_visible` and `NOT-VISIBLE` are equal."""
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())


def _derive_number(name: str) -> int:
    """The number depends on the name alone, so it is the same on every wafer."""
    return DERIVED_NUMBERS[zlib.crc32(name.encode()) % len(DERIVED_NUMBERS)]
