"""Selects a fraction of a stream of frames."""

from itertools import count

GOLDEN_RATIO_FRACTION = 0.6180339887498949


class Sampler:
    """Selects the first item, and then items at nearly even intervals. Thread-safe.

    Unlike every nth item, the golden-ratio sequence cannot alias with the number of sites in a die.
    """

    def __init__(self) -> None:
        self._indices = count()

    def select_next(self, fraction: float) -> bool:
        return next(self._indices) * GOLDEN_RATIO_FRACTION % 1 < fraction
