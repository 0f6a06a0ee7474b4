"""`simref inspect`."""

import logging
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from simref.cli import options
from simref.cli.allocator import tune_allocator
from simref.cli.context_options import add_context_options, pop_context_sources
from simref.core.errors import DeviceError

if TYPE_CHECKING:
    from simref.reporting.klarf_options import KlarfVersion

log = logging.getLogger(__name__)


@click.command()
@click.argument("recipe", type=options.EXISTING_PATH)
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.EXISTING_PATH)
@options.results_directory
@options.references
@options.klarf
@click.option(
    "--candidate-image",
    "image_numbers",
    metavar="N",
    multiple=True,
    type=click.IntRange(min=1),
    help="For a KLARF, inspect only the Nth image of each defect. Repeatable.",
)
@click.option(
    "--scheduler", metavar="ADDRESS", help="Dask scheduler address. Its workers must have access to the same paths."
)
@options.backend
@options.precision
@options.false_alarm_rate
@options.min_defect_px
@options.care
@options.ignore
@options.pixel_size_nm
@options.bits
@options.image_area
@add_context_options
def inspect(
    paths: tuple[Path, ...],
    output_directory: Path,
    klarf_path: Path | None,
    klarf_version: KlarfVersion | None,
    class_numbers: dict[str, int],
    image_numbers: tuple[int, ...],
    scheduler: str | None,
    **option_values: Any,
) -> None:
    """Inspect image files, or the images that an inspector's KLARF names, and write results and a report.

    RECIPE is a recipe's directory, or a TOML file with recipes and the routes that choose between them.

    After an interruption, the same command resumes from its checkpoint. The exit status is 0 if everything was
    inspected, whether clean or defective; 1 if some frames or candidates were not, or are omitted from the KLARF;
    and 2 for a usage error.
    """
    tune_allocator()
    from simref.core.frame import CareAreas
    from simref.offline.executors import ClusterError
    from simref.offline.klarf_review import review_klarf
    from simref.offline.pipeline import inspect_files
    from simref.offline.tasks import InspectionSettings
    from simref.reporting.klarf_options import KlarfOptions

    sources, input_klarf = pop_context_sources(option_values), _find_input_klarf(paths)
    if image_numbers and not input_klarf:
        raise click.UsageError("--candidate-image needs a KLARF as PATH")
    if (klarf_version or class_numbers) and not klarf_path:
        raise click.UsageError("--klarf-version and --class-number need --klarf")
    if option_values["recipe"].is_file():
        class_numbers = _apply_routing_file(option_values) | class_numbers
    care = CareAreas(inspect=option_values.pop("care"), ignore=option_values.pop("ignore"))
    settings = InspectionSettings(care=care, **option_values)
    klarf_options = KlarfOptions(klarf_version, class_numbers)
    arguments: dict[str, Any] = {
        "sources": sources,
        "klarf": klarf_path,
        "klarf_options": klarf_options,
        "scheduler": scheduler,
    }
    review = None
    try:
        if input_klarf:
            verdict_counts, review = review_klarf(
                settings, input_klarf, output_directory, image_numbers=image_numbers, **arguments
            )
        else:
            verdict_counts = inspect_files(settings, paths, output_directory, **arguments)
    except (DeviceError, ClusterError) as error:
        raise click.ClickException(f"{error}. Run the same command again to resume") from error
    if review:
        click.echo(f"{review.class_counts.total():,} candidates: {_format_counts(review.count_by_name()) or 'none'}")
    report_path = click.format_filename(output_directory / "report.html")
    click.echo(f"{_format_counts(verdict_counts) or 'no frames'}: see {report_path}")
    if verdict_counts.keys() - {"clean", "defective"} or (review and review.count_uninspected()):
        log.warning("the output is incomplete; report.html gives the reasons")
        raise SystemExit(1)


def _find_input_klarf(paths: tuple[Path, ...]) -> Path | None:
    from simref.reporting.klarf_format.files import is_klarf

    for path in paths:
        # A damaged KLARF that has the usual suffix gets the KLARF reader's error, not the image reader's.
        if path.is_file() and (path.suffix.lower() == ".klarf" or is_klarf(path)):
            if len(paths) > 1:
                raise click.UsageError(f"{click.format_filename(path)} is a KLARF, so it must be the only PATH")
            return path
    return None


def _apply_routing_file(option_values: dict[str, Any]) -> dict[str, int]:
    """Replace the file in `option_values["recipe"]` with its settings, and return its class numbers."""
    from simref.routing.routing_file import read_routing_file

    routing = read_routing_file(option_values["recipe"])
    recipe, *other_recipes = map(Path, routing.recipes)
    option_values |= {
        "recipe": recipe,
        "other_recipes": tuple(other_recipes),
        "routes": routing.routes,
        "false_alarm_rate": option_values["false_alarm_rate"] or routing.false_alarm_rate,
    }
    return routing.class_numbers


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
