"""Arguments and options that several commands share."""

import math
import re
from collections.abc import Callable
from pathlib import Path

import click

EXISTING_PATH = click.Path(exists=True, path_type=Path)
DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
OUTPUT_DIRECTORY = click.Path(file_okay=False, path_type=Path)
BACKENDS = click.Choice(["auto", "tensorrt", "openvino", "torch"])
FRACTION = click.FloatRange(0, 1, min_open=True, max_open=True)


def declare_output_directory[F: Callable](*flags: str, help_text: str) -> Callable[[F], F]:
    """Return a required option that passes `output_directory` to its command."""
    return click.option(*flags, "output_directory", required=True, type=OUTPUT_DIRECTORY, help=help_text)


results_directory = declare_output_directory(
    "--out", help_text="Output directory for results.jsonl, masks and report.html."
)
recipe = click.argument("recipe", type=DIRECTORY)
backend = click.option("--backend", type=BACKENDS, default="auto", show_default=True, help="Inference back end.")
references = click.option(
    "--references", type=DIRECTORY, help="Directory of captured references, used instead of simulated ones."
)
labels = click.option("--labels", type=DIRECTORY, help="Directory with images/ and masks/ of labelled defects.")
precision = click.option(
    "--precision",
    type=click.Choice(["int8", "fp16", "fp32"]),
    help="Inference precision.  [default: the fastest that passes validation]",
)
false_alarm_rate = click.option(
    "--false-alarm-rate", type=FRACTION, help="Fraction of clean frames to flag as defective. Overrides the recipe's."
)
min_defect_px = click.option(
    "--min-defect-px", type=click.IntRange(min=0), help="Discard defects whose longer side is below this many pixels."
)


def parse_boxes(
    _context: click.Context, _option: click.Parameter, values: tuple[str, ...]
) -> tuple[tuple[int, ...], ...]:
    boxes = []
    for argument in values:
        match = re.fullmatch(r"(\d+),(\d+),(0*[1-9]\d*),(0*[1-9]\d*)", argument.replace(" ", ""))
        if match is None:
            raise click.BadParameter(f"{argument!r} is not X,Y,W,H in integer pixels, such as 0,0,512,256")
        boxes.append(tuple(map(int, match.groups())))
    return tuple(boxes)


def parse_box(context: click.Context, option: click.Parameter, value: str | None) -> tuple[int, ...] | None:
    return None if value is None else parse_boxes(context, option, (value,))[0]


def parse_key_values(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    pairs = {}
    for argument in values:
        key, separator, value = argument.partition("=")
        if not (key and separator):
            raise click.BadParameter(f"{argument!r} is not KEY=VALUE, such as die_x=3")
        pairs[key] = value
    return pairs


def validate_length(_context: click.Context, _option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise click.BadParameter(f"{value} is not a finite length greater than 0")
    return value


def parse_class_numbers(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> dict[str, int]:
    numbers = {}
    for argument in values:
        if not (match := re.fullmatch(r"(.+?)\s*=\s*([0-9]{1,9})", argument.strip())):
            raise click.BadParameter(f"{argument!r} is not NAME=NUMBER, such as bridge=12")
        numbers[match[1]] = int(match[2])
    return numbers


def klarf(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that give `klarf_path`, `klarf_version` and `class_numbers`."""
    path_type = click.Path(dir_okay=False, path_type=Path)
    for option in (
        click.option(
            "--class-number",
            "class_numbers",
            metavar="NAME=NUMBER",
            multiple=True,
            callback=parse_class_numbers,
            help="A class's CLASSNUMBER in the KLARF. Overrides the recipe's. Repeatable.",
        ),
        click.option(
            "--klarf-version",
            type=click.Choice(["1.2", "1.8"]),
            help="The version to write.  [default: 1.2, or 1.8 if the input is a KLARF 1.8]",
        ),
        click.option("--klarf", "klarf_path", type=path_type, help="Also write this KLARF file."),
    ):
        command = option(command)
    return command


care = click.option(
    "--care", metavar="X,Y,W,H", multiple=True, callback=parse_boxes, help="Inspect only inside this box. Repeatable."
)
ignore = click.option(
    "--ignore",
    metavar="X,Y,W,H",
    multiple=True,
    callback=parse_boxes,
    help="Ignore defects inside this box. Repeatable.",
)
image_area = click.option(
    "--image-area",
    metavar="X,Y,W,H",
    callback=parse_box,
    help="The frame without its data bar or caption. Overrides the files' metadata and data bar detection.",
)
pixel_size_nm = click.option(
    "--pixel-size-nm", type=float, callback=validate_length, help="Pixel size in nm. Overrides the files' metadata."
)
bits = click.option(
    "--bits", type=click.IntRange(1, 16), help="Significant bits per sample, such as 12 in a 16-bit file."
)
