"""The result type shared by the Python API, the command line and the daemon."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from types import NoneType
from typing import Any, Literal, Self

import msgspec
import numpy as np

from simref.core.frame import Box

Verdict = Literal["clean", "defective", "uninspectable", "error", "missed"]
INSPECTED_VERDICTS = frozenset({"clean", "defective"})
DETECTORS = ("difference", "segmenter", "patchcore")
UNKNOWN_CLASS = "unknown"


class Defect(msgspec.Struct, frozen=True, omit_defaults=True):
    """One connected component of the mask, in frame pixels."""

    x: float
    y: float
    box: Box
    area_px: int
    score: float  # normalised so that the recipe's threshold is 1.0
    width_nm: float | None = None
    height_nm: float | None = None
    area_nm2: float | None = None
    id: int = 0  # from 1 within a result, through `defects` and then `nuisances`
    # None if the recipe has no classes. A factory exempts a field from `omit_defaults`, so that it is encoded as null.
    class_name: str | None = msgspec.field(default_factory=NoneType, name="class")
    class_confidence: float | None = msgspec.field(default_factory=NoneType)
    class_number: int | None = None  # the recipe's KLARF number of the class; None for `unknown`


def number_defects(defects: Iterable[Defect], first_id: int = 1) -> tuple[Defect, ...]:
    return tuple(msgspec.structs.replace(defect, id=defect_id) for defect_id, defect in enumerate(defects, first_id))


@dataclass(frozen=True, kw_only=True)  # no slots, because `copy_with` copies the instance's `__dict__`
class Result:
    """The result for one frame. The fields up to `settings` are the wire format's result header."""

    v: int = 1
    daemon: str | None = None
    result_seq: int | None = None
    time: str | None = None
    source: str | None = None
    run: str | int | None = None
    seq: int | None = None
    frame_id: str | None = None
    acquired_at: str | None = None
    context: dict[str, Any] | None = None
    verdict: Verdict
    score: float | None = None
    detectors: dict[str, float] | None = None
    defects: tuple[Defect, ...] = ()
    nuisances: tuple[Defect, ...] = ()  # detections of a nuisance class, which are in neither `defects` nor `mask`
    inspected: Box | None = None
    imaging: dict[str, float] | None = None  # brightness, noise and sharpness, if they were measured
    recipe: dict[str, str] | None = None  # name and sha256
    backend: str | None = None
    pixel_size_nm: float | None = None  # along x
    pixel_height_nm: float | None = None
    latency_ms: float | None = None
    journaled: bool | None = None
    reason: str | None = None
    count: int | None = None
    settings: dict[str, float | int] | None = None  # the false_alarm_rate and min_defect_px that were in force
    # Set by `simref inspect`, so that a file that was overwritten since can be detected.
    pixels_crc32: int | None = field(default=None, repr=False, compare=False)
    # (h, w) uint8, 0 or 255; only when defective.
    mask: Any = field(default=None, repr=False, compare=False)
    # The reference over the `inspected` box, as uint8; when defective, or on request.
    reference: Any = field(default=None, repr=False, compare=False)

    @property
    def is_inspected(self) -> bool:
        return self.verdict in INSPECTED_VERDICTS

    def copy_with(self, **changes: Any) -> Self:
        """Like `dataclasses.replace`, but several times faster because it skips `__init__`. For per-frame paths."""
        if not _FIELD_NAMES.issuperset(changes):
            raise TypeError(f"Result has no field named {', '.join(sorted(changes.keys() - _FIELD_NAMES))}")
        copy = object.__new__(type(self))
        object.__setattr__(copy, "__dict__", self.__dict__ | changes)
        return copy

    def to_header(self) -> dict[str, Any]:
        """Return the fields of the result header, as built-in types."""
        return msgspec.to_builtins(_Header(*_get_header_values(self)))

    def to_record(self) -> dict[str, Any]:
        """Return the fields of `to_header`, and `pixels_crc32` if it is set. `from_header` reads them all back."""
        return self.to_header() | ({} if self.pixels_crc32 is None else {"pixels_crc32": self.pixels_crc32})

    def encode_header(self) -> bytes:
        """Return the fields of `to_header` as JSON, without building a dict."""
        return msgspec.json.encode(_Header(*_get_header_values(self)))

    @classmethod
    def from_header(cls, header: dict[str, Any], mask: np.ndarray | None = None) -> Result:
        result = msgspec.convert({**header, "mask": mask}, cls)
        if result.defects and not result.defects[0].id:  # stored by a release that did not number defects
            return result.copy_with(defects=number_defects(result.defects))
        return result


_FIELD_NAMES = frozenset(result_field.name for result_field in fields(Result))
_HEADER_FIELDS = [result_field.name for result_field in fields(Result) if result_field.compare]
_get_header_values = attrgetter(*_HEADER_FIELDS)
_Header = msgspec.defstruct("_Header", _HEADER_FIELDS)  # msgspec encodes a struct faster than a dict
