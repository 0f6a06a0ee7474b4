"""Maps the usual spellings of the context keys that simref interprets to those keys, and detects near misses."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from simref.core.errors import SimrefError

SYNONYMS = {"centre": "center", "microns?$": "um", "pixels?$": "px"}
UNIT_PATTERN = "(nm|um|mm|cm|m|px|in|inch|inches)?"
MIN_TYPO_LENGTH = 5  # shorter words are one letter from too many others: step and stop, slot and spot
MIN_TYPO_SIMILARITY = 0.8

_ID = "(id|name|no|nr|num|number)?"
# Each key's (quantity, unit) patterns. They match a name in lower case, without separators.
SPELLINGS = {
    "lot": (f"lot{_ID}", ""),
    "wafer": (f"wafer{_ID}", ""),
    "step": (f"(process)?step{_ID}", ""),
    "device": (f"device{_ID}", ""),
    "slot": (f"(wafer|cassette)?slot{_ID}", ""),
    "wafer_diameter_mm": ("wafer(diameter|size)", "mm"),
    "orientation_mark": ("(sample)?orientationmark(type)?", ""),
} | {
    key: patterns
    for axis in "xy"
    for key, patterns in {
        f"die_{axis}": (f"die{axis}(index)?|dieindex{axis}|{axis}die(index)?|{axis}index", ""),
        f"{axis}_um": (f"(site|pos|position)?{axis}(pos|position|rel)?", "um"),
        f"die_pitch_{axis}_um": (f"diepitch{axis}|die{axis}pitch|{axis}diepitch", "um"),
        f"anchor_{axis}_px": (f"anchor{axis}|{axis}anchor", "(px)?"),
        f"center_{axis}_um": (f"(wafer|sample)?center(location)?{axis}|{axis}(wafer)?center", "um"),
    }.items()
}


def normalise_name(name: str) -> str:
    """Convert `name` to snake case: `Die X` becomes die_x, and `X (µm)` becomes x_um."""
    return "_".join(re.findall(r"[^\W_]+", name.casefold().replace("\N{GREEK SMALL LETTER MU}m", "um")))


def normalise_context(context: dict[str, Any] | None) -> dict[str, Any]:
    """Return `context` with each alias, such as `Wafer ID`, renamed to its key."""
    context = context or {}
    keys_by_alias = find_aliases(tuple(context))
    return {keys_by_alias.get(name, name): value for name, value in context.items()} if keys_by_alias else context


@lru_cache(maxsize=64)  # the frames of a run have the same names
def find_aliases(names: tuple[str, ...]) -> dict[str, str]:
    """Map each of `names` that is the only spelling of a key to that key."""
    return {aliases[0]: key for key, aliases in _group_aliases(names).items() if len(aliases) == 1}


def check_context_keys(names: Collection[str]) -> None:
    """Raise SimrefError if `names` lacks a key, but has a name that was probably meant as that key."""
    aliases_by_key = _group_aliases(names)
    for key, aliases in aliases_by_key.items():
        if len(aliases) > 1:
            raise SimrefError(f"{aliases[0]!r} and {aliases[1]!r} both mean {key}; rename the right one to {key}")
    absent_keys = [key for key in SPELLINGS if key not in names and key not in aliases_by_key]
    for name in names:
        if _find_key(name) is None and (similar_key := next(_find_similar_keys(name, absent_keys), None)):
            raise SimrefError(
                f"{name!r} is not a context key, but resembles {similar_key}; "
                f"rename it to {similar_key}, converting its unit if necessary, or to a name that is clearly different"
            )


def _compact_name(name: str) -> str:
    compact_name = normalise_name(name).replace("_", "")
    for pattern, replacement in SYNONYMS.items():
        compact_name = re.sub(pattern, replacement, compact_name)
    return compact_name


def _find_key(name: str) -> str | None:
    compact_name = _compact_name(name)
    matches = (key for key, (quantity, unit) in SPELLINGS.items() if re.fullmatch(f"({quantity}){unit}", compact_name))
    return next(matches, None)


def _group_aliases(names: Collection[str]) -> dict[str, list[str]]:
    """Group `names` by the key that they spell. Beside the key itself, another spelling is just more context."""
    aliases_by_key = defaultdict(list)
    for name in names:
        if (key := _find_key(name)) and key not in names:
            aliases_by_key[key].append(name)
    return aliases_by_key


def _find_similar_keys(name: str, keys: list[str]) -> Iterator[str]:
    """Yield the `keys` from which `name` differs by its unit or by a typo."""
    compact_name = _compact_name(name)
    if compact_name not in ("x", "y"):  # too generic to refuse; a missing x_um is reported in any case
        yield from (key for key in keys if re.fullmatch(f"({SPELLINGS[key][0]}){UNIT_PATTERN}", compact_name))
    if len(compact_name) >= MIN_TYPO_LENGTH:
        quantity = re.sub(f"{UNIT_PATTERN}$", "", re.sub(f"{_ID}$", "", compact_name))
        keys_by_quantity = {re.sub("_(um|px|mm)$", "", key).replace("_", ""): key for key in SPELLINGS}
        candidates = [candidate for candidate in keys_by_quantity if abs(len(candidate) - len(quantity)) <= 1]
        for match in get_close_matches(quantity, candidates, n=1, cutoff=MIN_TYPO_SIMILARITY):
            key = keys_by_quantity[match]
            # A key with a further word, such as wafer_x, is another quantity.
            if key in keys and len(quantity) >= MIN_TYPO_LENGTH and key not in normalise_name(name).split("_"):
                yield key
