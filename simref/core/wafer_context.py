"""The `context` keys that simref interprets: the wafer's identity, and the frame's position on it."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from simref.core.context_keys import check_context_keys, normalise_context
from simref.core.errors import SimrefError

NonEmptyString = Annotated[str, msgspec.Meta(min_length=1)]
BoundedInt = Annotated[int, msgspec.Meta(ge=-1_000_000, le=1_000_000)]
FiniteFloat = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
DiePitch = Annotated[float, msgspec.Meta(ge=1, le=1_000_000)]

IDENTIFIER_KEYS = ("lot", "wafer", "step", "device")


class WaferKey(NamedTuple):
    """One wafer at one process step. A name that the context lacks is empty."""

    lot: str
    wafer: str
    step: str

    def to_context(self) -> dict[str, str]:
        return {key: name for key, name in self._asdict().items() if name}

    def describe(self) -> str:
        return ", ".join(f"{key} {name!r}" for key, name in self.to_context().items())


class DieIndex(msgspec.Struct, frozen=True):
    """A frame's die on the wafer map. With the notch down, x increases to the right and y upwards."""

    die_x: BoundedInt
    die_y: BoundedInt


class WaferLocation(DieIndex, frozen=True, kw_only=True):
    """The context that is required to write a frame's defects to a KLARF."""

    lot: NonEmptyString
    wafer: NonEmptyString
    step: NonEmptyString
    x_um: FiniteFloat  # of the anchor, from the die's lower left corner
    y_um: FiniteFloat
    die_pitch_x_um: DiePitch
    die_pitch_y_um: DiePitch
    anchor_x_px: FiniteFloat = 0.0  # the point of the frame that lies at (x_um, y_um), from its top left corner
    anchor_y_px: FiniteFloat = 0.0
    center_x_um: FiniteFloat = 0.0  # of the wafer, from the lower left corner of die (0, 0)
    center_y_um: FiniteFloat = 0.0
    device: str = ""
    slot: BoundedInt = 1
    wafer_diameter_mm: Annotated[int, msgspec.Meta(gt=0, le=1000)] = 300
    orientation_mark: Literal["NOTCH", "FLAT"] = "NOTCH"

    def __post_init__(self) -> None:
        for axis, position, pitch in ("x", self.x_um, self.die_pitch_x_um), ("y", self.y_um, self.die_pitch_y_um):
            if not 0 <= position <= pitch:
                raise ValueError(
                    f"{axis}_um is {position:g}, outside a die of die_pitch_{axis}_um {pitch:g}: "
                    "measure it in µm from the die's lower left corner"
                )

    @property
    def anchor_um(self) -> tuple[float, float]:
        """The anchor's position, from the lower left corner of die (0, 0)."""
        return self.die_x * self.die_pitch_x_um + self.x_um, self.die_y * self.die_pitch_y_um + self.y_um


KEY_TYPES = {field.name: field.type for field in msgspec.structs.fields(WaferLocation)}
REQUIRED_KEYS = [field.name for field in msgspec.structs.fields(WaferLocation) if field.required]
NUMBER_KEYS = KEY_TYPES.keys() - {*IDENTIFIER_KEYS, "orientation_mark"}


def convert_context_value(key: str, value: Any) -> Any:
    """Convert `value` to the type of `key`. The value of an unknown key is returned unchanged."""
    if key in IDENTIFIER_KEYS and type(value) is int:
        return str(value)  # senders may use integer identifiers
    try:
        return msgspec.convert(value, KEY_TYPES.get(key, Any), strict=False)
    except msgspec.ValidationError as error:
        hint = "; write numbers like 1234.5, with no unit" if key in NUMBER_KEYS and isinstance(value, str) else ""
        raise SimrefError(f"{key} is {value!r} ({error}){hint}") from error


def parse_context_options(options: dict[str, Any]) -> dict[str, Any]:
    """Convert context that a user typed: rename aliases, refuse near misses, and convert the values."""
    check_context_keys(options)
    return {key: convert_context_value(key, value) for key, value in normalise_context(options).items()}


def parse_wafer_location(context: dict[str, Any] | None) -> WaferLocation:
    values = {
        key: value for key, value in normalise_context(context).items() if key in KEY_TYPES and value not in (None, "")
    }
    if missing_keys := [key for key in REQUIRED_KEYS if key not in values]:
        raise SimrefError(f"its context lacks {', '.join(missing_keys)}")
    try:
        return WaferLocation(**{key: convert_context_value(key, value) for key, value in values.items()})
    except ValueError as error:
        raise SimrefError(str(error)) from error


def find_wafer_location(context: dict[str, Any] | None) -> WaferLocation | None:
    try:
        return parse_wafer_location(context)
    except SimrefError:
        return None


def parse_wafer_key(context: dict[str, Any] | None) -> WaferKey:
    values = map(normalise_context(context).get, WaferKey._fields)
    return WaferKey(*("" if value is None else str(value) for value in values))


def parse_die_index(context: dict[str, Any] | None) -> DieIndex | None:
    try:
        return msgspec.convert(normalise_context(context), DieIndex, strict=False)
    except msgspec.ValidationError:
        return None
