"""`simref evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from simref.cli import options

if TYPE_CHECKING:
    from simref.evaluation.class_metrics import ClassMetrics

DEFAULT_CLASSES_FILE = "classes.csv"
METRIC_TITLES = {
    "capture_rate": "capture",
    "filter_rate": "filter",
    "f_score": "F-score",
    "auroc": "AUROC",
    "aupro": "AUPRO",
}


@click.command()
@options.recipe
@click.argument("dataset", type=options.DIRECTORY)
@options.declare_output_directory("--out", help_text="Output directory for evaluation.json and report.html.")
@click.option(
    "--classes",
    "classes_csv",
    metavar="CSV",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Table of true classes, with the columns file, x, y and class.  [default: DATASET/classes.csv, if it exists]",
)
@options.references
@options.image_area
@options.backend
@options.precision
@options.false_alarm_rate
@options.min_defect_px
def evaluate(dataset: Path, output_directory: Path, classes_csv: Path | None, **option_values: Any) -> None:
    """Measure a recipe's accuracy on labelled frames.

    DATASET has the MVTec AD layout: clean frames in test/good/, defective ones in test/KIND/, and their masks in
    ground_truth/KIND/. It can also be a labels directory, with images/ and masks/. Without a table of classes, KIND
    is the true class. The recipe's own calibration frames are excluded. The exit status is 1 if some frames could
    not be inspected, or if all are excluded.
    """
    from simref.classification.labels import read_class_labels
    from simref.evaluation.dataset import find_labelled_frames
    from simref.evaluation.output_files import EVALUATION_FILES
    from simref.evaluation.report import write_evaluation
    from simref.evaluation.runner import evaluate_recipe
    from simref.offline.tasks import InspectionSettings

    EVALUATION_FILES.check_directory(output_directory)
    settings = InspectionSettings(**option_values)
    labelled_frames = find_labelled_frames(dataset, settings.references)
    inspector = settings.open_inspector()
    has_classes = bool(inspector.recipe.manifest.classes)
    if classes_csv and not has_classes:
        raise click.UsageError(f'--classes is given, but recipe "{inspector.recipe.name}" has no classes')
    if has_classes and classes_csv is None and (dataset / DEFAULT_CLASSES_FILE).exists():
        classes_csv = dataset / DEFAULT_CLASSES_FILE
    class_points = read_class_labels(classes_csv).points if classes_csv else None
    output_directory.mkdir(parents=True, exist_ok=True)
    evaluation = evaluate_recipe(inspector, settings, labelled_frames, class_points)
    write_evaluation(output_directory, evaluation, inspector, settings)

    counts = evaluation.compute_counts()
    click.echo(" " * 10 + "".join(f"{title:>9}" for title in METRIC_TITLES.values()) + "  defects found")
    for scorer, metrics in evaluation.metrics.items():
        values = (getattr(metrics, name) for name in METRIC_TITLES)
        cells = "".join(map(_format_metric, values))
        click.echo(f"{scorer:<10}{cells}  {metrics.defects_found}/{counts['defects']}")
    if evaluation.classification:
        _print_class_metrics(evaluation.classification)
    click.echo(f"See {click.format_filename(output_directory / 'report.html')}")
    if not evaluation.frames:
        raise click.ClickException("every frame is a calibration frame of the recipe; evaluate it on other frames")
    if counts["not_inspected"]:
        raise click.ClickException(f"{counts['not_inspected']} frames were not inspected, and count as misclassified")


def _format_metric(value: float | None) -> str:
    return f"{'-':>9}" if value is None else f"{value:9.3f}"


def _print_class_metrics(metrics: ClassMetrics) -> None:
    """Print the confusion matrix, with a row for each true class."""
    title = "true class"
    name_width = max(map(len, (title, *metrics.confusion)))
    widths = {name: max(len(name), 5) + 2 for name in next(iter(metrics.confusion.values()))}
    header = "".join(f"{name:>{width}}" for name, width in widths.items())
    click.echo(f"\n{title:<{name_width}}{header}  missed accuracy   purity")
    for true_class, row in metrics.by_class.items():
        cells = "".join(f"{metrics.confusion[true_class][name]:{width}}" for name, width in widths.items())
        rates = _format_metric(row.accuracy) + _format_metric(row.purity)
        click.echo(f"{true_class:<{name_width}}{cells}{row.defects - row.detected:8}{rates}")
    accuracy = _format_metric(metrics.accuracy).strip()
    click.echo(f"class accuracy on detected defects: {accuracy} ({metrics.correct}/{metrics.detected})")
