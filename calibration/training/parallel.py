"""Generates training data in worker processes."""

from collections.abc import Callable, Iterator
from typing import Any, cast

import cv2
from torch.utils.data import DataLoader


def map_in_workers[T](function: Callable[[int], T], count: int, worker_count: int) -> Iterator[T]:
    """Yield `function(index)` in order for each index below `count`. With a `worker_count` of 0, use this process.

    The workers are forked, so that they share the memory of `function`. They must not use CUDA.
    """
    cv2.setNumThreads(0)  # OpenCV's thread pool does not survive a fork
    loader: DataLoader[int] = DataLoader(
        cast(Any, range(count)),
        batch_size=None,
        collate_fn=cast(Any, function),
        num_workers=worker_count,
        multiprocessing_context="fork" if worker_count else None,
    )
    return iter(loader)
