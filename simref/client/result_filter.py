"""Selects results by verdict, source, class and context."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from simref.core.context_keys import normalise_context
from simref.core.result import Result


@dataclass(frozen=True, slots=True)
class ResultFilter:
    """A result must match one value of each field that has any. Values other than verdicts may have wildcards."""

    verdicts: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()
    context: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def is_match(self, result: Result) -> bool:
        class_names = [detection.class_name for detection in result.defects + result.nuisances]
        context = normalise_context(result.context)
        # A `missed` result may have no context, and its frames may be any wafer's.
        is_context_unknown = result.verdict == "missed" and not context
        return (
            (not self.verdicts or result.verdict in self.verdicts)
            and _has_match([result.source], self.sources)
            and _has_match(class_names, self.class_names)
            and (is_context_unknown or all(_has_match([context.get(key)], self.context[key]) for key in self.context))
        )


def _has_match(values: Iterable[Any], patterns: tuple[str, ...]) -> bool:
    texts = [f"{value:.15g}" if isinstance(value, float) else str(value) for value in values if value is not None]
    return not patterns or any(text == pattern or fnmatchcase(text, pattern) for text in texts for pattern in patterns)
