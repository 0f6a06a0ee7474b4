"""Applies a batch function to the items that can share a batch."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence


def map_in_groups[Key: Hashable, Item, Output](
    process_group: Callable[[Key, list[Item]], Iterable[Output]], keys: Iterable[Key], items: Sequence[Item]
) -> list[Output]:
    """Call `process_group` once for each distinct key of `items`, and return the outputs in the order of `items`."""
    indices_by_key = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    outputs: dict[int, Output] = {}
    for key, indices in indices_by_key.items():
        outputs.update(zip(indices, process_group(key, [items[index] for index in indices]), strict=True))
    return [outputs[index] for index in range(len(items))]
