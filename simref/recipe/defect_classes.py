"""The defect classes of a recipe."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated

import msgspec

from simref.core.result import UNKNOWN_CLASS

UNCLASSIFIED_NUMBER = 0  # the KLARF class number of `unknown`, and of every defect if the recipe has no classes
MAX_CLASS_NUMBER = 65535
MAX_CLASS_NAME_LENGTH = 64


class DefectClass(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_CLASS_NAME_LENGTH)]
    number: Annotated[int, msgspec.Meta(gt=UNCLASSIFIED_NUMBER, le=MAX_CLASS_NUMBER)]  # the KLARF's CLASSNUMBER
    nuisance: bool = False


def validate_classes(classes: Sequence[DefectClass]) -> None:
    """Raise ValueError if a name is reserved, or if two classes have the same name or number."""
    if any(defect_class.name.casefold() == UNKNOWN_CLASS for defect_class in classes):
        raise ValueError(f'the class name "{UNKNOWN_CLASS}" is reserved for defects that match no class')
    for field_name in ("name", "number"):
        for value, count in Counter(getattr(defect_class, field_name) for defect_class in classes).items():
            if count > 1:
                raise ValueError(f"{count} classes have the {field_name} {value!r}; give each class its own")
