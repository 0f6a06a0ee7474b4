"""The confusion matrix of a recipe's classes, and the accuracy and the purity of each."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from simref.core.result import UNKNOWN_CLASS


class ClassPair(NamedTuple):
    true_class: str
    predicted_class: str | None  # None if the defect was not detected


class ClassRow(msgspec.Struct, frozen=True):
    defects: int
    detected: int
    accuracy: float | None  # the fraction of its detected defects that were given this class
    purity: float | None  # the fraction of the defects that were given this class that belong to it


class ClassMetrics(msgspec.Struct, frozen=True):
    """Accuracy is over detected defects of the recipe's classes, and counts `unknown` as wrong."""

    accuracy: float | None
    correct: int
    detected: int
    by_class: dict[str, ClassRow]
    confusion: dict[str, dict[str, int]]  # detected defects, by true class and then by predicted class


def compute_class_metrics(pairs: Sequence[ClassPair], class_names: Sequence[str]) -> ClassMetrics | None:
    """Return None if no true class is one of the recipe's `class_names`. Names match in any letter case."""
    spellings = {name.casefold(): name for name in class_names}
    counts = Counter(
        (true_class if true_class in class_names else spellings.get(true_class.casefold(), true_class), predicted_class)
        for true_class, predicted_class in pairs
    )
    true_names = {true_class for true_class, _ in counts}
    if true_names.isdisjoint(class_names):
        return None
    confusion = {
        true_class: {name: counts[true_class, name] for name in (*class_names, UNKNOWN_CLASS)}
        for true_class in (*class_names, *sorted(true_names.difference(class_names)))
    }
    by_class = {}
    for name, row in confusion.items():
        detected_count, is_learned = sum(row.values()), name in class_names
        by_class[name] = ClassRow(
            detected_count + counts[name, None],
            detected_count,
            _divide_counts(row[name], detected_count) if is_learned else None,
            _divide_counts(row[name], sum(each[name] for each in confusion.values())) if is_learned else None,
        )
    correct_count = sum(confusion[name][name] for name in class_names)
    detected_count = sum(by_class[name].detected for name in class_names)
    return ClassMetrics(
        _divide_counts(correct_count, detected_count), correct_count, detected_count, by_class, confusion
    )


def _divide_counts(count: int, total_count: int) -> float | None:
    return count / total_count if total_count else None
