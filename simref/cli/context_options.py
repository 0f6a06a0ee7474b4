"""The options that give frames from files their context, for `simref inspect`, `send` and `info`."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from simref.cli import options
from simref.core.stage_map import STAGE_AXES, StageMap

if TYPE_CHECKING:
    from simref.io.context_sources import ContextSources

_NAME_KEYS = ("lot", "wafer", "step")


def _parse_point(_context: click.Context, _option: click.Parameter, value: str | None) -> tuple[float, float] | None:
    if value is None:
        return None
    try:
        x, y = map(float, value.split(","))
    except ValueError:
        x = y = math.nan
    if not (abs(x) <= 1e9 and abs(y) <= 1e9):
        raise click.BadParameter(f"{value!r} is not X,Y in µm, such as 26000,33000.5")
    return x, y


_OPTIONS = (
    *(click.option(f"--{key}", help=f"The {key} context value of every frame.") for key in _NAME_KEYS),
    click.option(
        "--context",
        metavar="KEY=VALUE",
        multiple=True,
        callback=options.parse_key_values,
        help="Any other context value of every frame. Repeatable.",
    ),
    click.option(
        "--manifest",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help='CSV with a "file" column and each file\'s context, which overrides the options.',
    ),
    click.option(
        "--path-pattern",
        metavar="PATTERN",
        help="Read context from the end of each file's path, such as {lot}/{wafer}/{die_x}_{die_y}.tif.",
    ),
    click.option("--die-pitch", metavar="X,Y", callback=_parse_point, help="The distance between dies, in µm."),
    click.option(
        "--wafer-origin",
        metavar="X,Y",
        callback=_parse_point,
        help="The stage position of the lower left corner of die (0, 0), in µm."
        " Locates Zeiss and Thermo Fisher files on the wafer.",
    ),
    click.option(
        "--stage-axes",
        type=click.Choice(STAGE_AXES),
        help="Whether the stage's x and y increase as the field moves right and up the wafer.  [default: +x+y]",
    ),
    click.option(
        "--wafer-rotation",
        metavar="DEGREES",
        type=click.FloatRange(-360, 360),
        help="The anticlockwise angle from the stage's x axis to the rows of dies.  [default: 0]",
    ),
)


def add_context_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options whose values `pop_context_sources` takes."""
    return apply_options(command, _OPTIONS)


def apply_options(command: Callable[..., None], decorators: Sequence[Callable[..., Any]]) -> Callable[..., None]:
    for decorator in reversed(decorators):  # so that --help lists them in order
        command = decorator(command)
    return command


def pop_context_sources(option_values: dict[str, Any]) -> ContextSources:
    """Remove the values of the context options from `option_values`, and validate them."""
    from simref.core.wafer_context import parse_context_options
    from simref.io.context_sources import PITCH_KEYS, ContextSources
    from simref.io.path_pattern import PathPattern

    constants = {key: value for key in _NAME_KEYS if (value := option_values.pop(key)) is not None}
    if die_pitch := option_values.pop("die_pitch"):
        constants |= zip(PITCH_KEYS, die_pitch, strict=True)
    constants = parse_context_options(constants | option_values.pop("context"))
    manifest, pattern_text = option_values.pop("manifest"), option_values.pop("path_pattern")
    path_pattern = None if pattern_text is None else PathPattern(pattern_text)

    origin, axes, rotation = (option_values.pop(name) for name in ("wafer_origin", "stage_axes", "wafer_rotation"))
    if origin is None:
        if axes or rotation is not None:
            raise click.UsageError("--stage-axes and --wafer-rotation need --wafer-origin")
        return ContextSources(constants, manifest, path_pattern)
    if not manifest and not {*constants, *(path_pattern.keys if path_pattern else ())}.issuperset(PITCH_KEYS):
        raise click.UsageError("--wafer-origin needs --die-pitch")
    if rotation is not None and math.isnan(rotation):
        raise click.UsageError("--wafer-rotation is nan; give an angle in degrees")
    return ContextSources(constants, manifest, path_pattern, StageMap(origin, axes or STAGE_AXES[0], rotation or 0.0))
