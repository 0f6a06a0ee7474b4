"""`simref calibrate` and `simref update`."""

import sys
from pathlib import Path
from typing import Any

import click

from simref.cli import options

MAX_UNLEARNED_LINES = 20


@click.command()
@click.argument("clean", nargs=-1, required=True, type=options.EXISTING_PATH)
@options.declare_output_directory("-o", "--output", help_text="Recipe directory to write.")
@click.option(
    "--generator", type=click.Choice(["inpaint", "vae"]), help="Network that simulates the reference. [inpaint]"
)
@options.labels
@options.references
@click.option("--false-alarm-rate", type=options.FRACTION, help="Fraction of clean frames to flag as defective. [0.01]")
@click.option("--steps", type=click.IntRange(1), help="Training steps. [1500, or 4500 with --labels]")
@click.option("--seed", type=click.IntRange(0), help="Random seed; the same seed gives the same recipe. [0]")
@click.option(
    "--backbone", type=options.EXISTING_PATH, help="ResNet-18 safetensors file to use instead of downloading one."
)
@click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    help="Where to train; auto takes a GPU if there is one. [auto]",
)
@options.bits
@options.pixel_size_nm
@options.image_area
@options.care
@options.ignore
@options.min_defect_px
def calibrate(clean: tuple[Path, ...], output_directory: Path, **settings: Any) -> None:
    """Create a recipe from clean frames."""
    from simref.calibration import pipeline
    from simref.core.frame import CareAreas

    settings["care"] = CareAreas(settings["care"], settings.pop("ignore"))
    recipe = pipeline.calibrate(clean, output_directory, progress=sys.stderr.isatty(), **_drop_unset_options(settings))
    _print_report_path(recipe.path)


@click.command()
@options.recipe
@click.argument("extra_clean", metavar="", nargs=-1, type=options.EXISTING_PATH)
@options.declare_output_directory("-o", "--output", help_text="Directory for the new recipe.")
@click.option(
    "--clean", metavar="PATH...", multiple=True, type=options.EXISTING_PATH, help="Clean frames that were false alarms."
)
@options.labels
@click.option(
    "--classes",
    metavar="CSV",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Table of example defects, with the columns file, x, y and class.",
)
@options.references
@click.option("--steps", type=click.IntRange(1), help="Training steps in each round. [500]")
@click.option(
    "--max-rounds", type=click.IntRange(1), help="Most rounds of training, if some frames are not learned yet. [3]"
)
@click.option("--seed", type=click.IntRange(0), help="Random seed; the same seed gives the same recipe. [0]")
def update(
    recipe: Path, extra_clean: tuple[Path, ...], output_directory: Path, clean: tuple[Path, ...], **settings: Any
) -> None:
    """Teach a recipe its false alarms, its missed defects or defect classes, and write a new recipe.

    The new recipe is compared with the old one, and the outcome is printed. The exit status is 1 if it has not learned
    all that it was given.
    """
    # A click option takes one value, so B and C of `--clean A B C` are parsed as positional arguments.
    if extra_clean and not clean:
        raise click.UsageError(f"unexpected argument {extra_clean[0]}; precede it with --clean or --labels")
    from simref.calibration.update import COMPARISON_DIRECTORY, read_comparison, update

    updated = update(
        recipe,
        output_directory,
        clean=clean + extra_clean,
        progress=sys.stderr.isatty(),
        **_drop_unset_options(settings),
    )
    comparison = read_comparison(updated)
    click.echo("\n".join(comparison.summary))
    _print_report_path(updated.path / COMPARISON_DIRECTORY)
    if unlearned := comparison.unlearned:
        lines = unlearned[:MAX_UNLEARNED_LINES]
        if remaining_count := len(unlearned) - len(lines):
            lines.append(f"and {remaining_count} more, which comparison.json lists")
        raise click.ClickException(
            "\n  ".join(
                ["the update did not learn these; check their labels, add examples, or raise --max-rounds:", *lines]
            )
        )


def _drop_unset_options(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _print_report_path(recipe_path: Path) -> None:
    click.echo(f"wrote the recipe: see {click.format_filename(recipe_path / 'report.html')}")
