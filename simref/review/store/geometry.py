"""The shape of a wafer and of its die grid."""

from typing import Self

import msgspec

from simref.core.wafer_context import WaferLocation


class WaferGeometry(msgspec.Struct, frozen=True):
    """The JSON in `wafers.geometry`."""

    die_pitch_um: tuple[float, float]
    centre_um: tuple[float, float]  # from the lower left corner of die (0, 0)
    diameter_mm: int
    orientation_mark: str
    device: str

    @classmethod
    def from_location(cls, location: WaferLocation) -> Self:
        return cls(
            (location.die_pitch_x_um, location.die_pitch_y_um),
            (location.center_x_um, location.center_y_um),
            location.wafer_diameter_mm,
            location.orientation_mark,
            location.device,
        )


def decode_geometry(text: str | None) -> WaferGeometry | None:
    return msgspec.json.decode(text, type=WaferGeometry) if text else None
