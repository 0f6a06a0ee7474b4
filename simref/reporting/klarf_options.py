"""The settings that a user chooses for a KLARF."""

from typing import Literal

import msgspec

from simref.core.errors import SimrefError
from simref.recipe.defect_classes import MAX_CLASS_NUMBER

KlarfVersion = Literal["1.2", "1.8"]


class KlarfOptions(msgspec.Struct, frozen=True):
    version: KlarfVersion | None = None  # None is 1.2, or 1.8 for the review of a 1.8 file
    class_numbers: dict[str, int] = {}  # by class name, in any case; they override the recipe's and the defaults

    def __post_init__(self) -> None:
        for name, number in self.class_numbers.items():
            if not 0 <= number <= MAX_CLASS_NUMBER:
                raise SimrefError(f"the class number of {name!r} is {number}, but must be from 0 to {MAX_CLASS_NUMBER}")


DEFAULT_KLARF_OPTIONS = KlarfOptions()
