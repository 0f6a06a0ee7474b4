"""Converts a stage position to a die and a position within that die."""

import math
from dataclasses import dataclass

STAGE_AXES = ("+x+y", "-x+y", "+x-y", "-x-y")


@dataclass(frozen=True, slots=True)
class StageMap:
    """How a wafer lies on the stage."""

    origin_um: tuple[float, float]  # the stage position that centres the lower left corner of die (0, 0)
    axes: str = STAGE_AXES[0]  # the sign of each stage coordinate's change as the field moves right and up the wafer
    rotation_degrees: float = 0.0  # anticlockwise, from the stage's x axis to the rows of dies

    def locate_position(self, stage_um: tuple[float, float], pitch_um: tuple[float, float]) -> dict[str, float]:
        """Return the context keys `die_x`, `die_y`, `x_um` and `y_um` of a stage position."""
        right = (stage_um[0] - self.origin_um[0]) * (-1 if "-x" in self.axes else 1)
        up = (stage_um[1] - self.origin_um[1]) * (-1 if "-y" in self.axes else 1)
        cosine, sine = math.cos(math.radians(self.rotation_degrees)), math.sin(math.radians(self.rotation_degrees))
        offsets = right * cosine + up * sine, up * cosine - right * sine
        location: dict[str, float] = {}
        for axis, offset, pitch in zip("xy", offsets, pitch_um, strict=True):
            # Rounded first, so that a floating-point error cannot move a die's corner into the previous die.
            die_index = math.floor(round(offset / pitch, 9))
            location |= {f"die_{axis}": die_index, f"{axis}_um": max(0.0, round(offset - die_index * pitch, 4))}
        return location
