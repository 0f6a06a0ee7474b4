"""`simref compare`."""

import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from simref.cli import options


@click.command()
@click.argument("old_recipe", type=options.DIRECTORY)
@click.argument("new_recipe", type=options.DIRECTORY)
@click.argument("dataset", type=options.DIRECTORY)
@options.declare_output_directory("--out", help_text="Output directory for comparison.json and report.html.")
@options.references
@options.image_area
@options.backend
@options.precision
def compare(old_recipe: Path, new_recipe: Path, dataset: Path, output_directory: Path, **option_values: Any) -> None:
    """Decide whether a new recipe may replace an old one.

    DATASET has the MVTec AD layout, or is a labels directory with images/ and masks/. The report shows the defects
    and the false alarms that were gained and lost, and the change in each defect's margin. The exit status is 0 if
    NEW_RECIPE may replace OLD_RECIPE, and 1 if not.
    """
    from simref.evaluation.comparison import compare_frames, list_cases
    from simref.evaluation.comparison_report import write_comparison
    from simref.evaluation.comparison_summary import summarise_comparison
    from simref.evaluation.dataset import find_labelled_frames
    from simref.evaluation.output_files import COMPARISON_FILES
    from simref.offline.tasks import InspectionSettings
    from simref.recipe.manifest import FRAMES_FILE

    COMPARISON_FILES.check_directory(output_directory)
    settings = InspectionSettings(old_recipe, **option_values)
    labelled_frames = find_labelled_frames(dataset, settings.references)
    old, new = settings.open_inspector(), replace(settings, recipe=new_recipe).open_inspector()
    output_directory.mkdir(parents=True, exist_ok=True)
    synthetic = None
    has_defects = any(frame.defective for frame in labelled_frames)
    # Beside labelled defects, synthetic ones only show what a nuisance class filters: a host without torch omits them.
    tests_nuisances = any(each.nuisance for each in new.recipe.manifest.classes) and find_spec("torch") is not None
    if (not has_defects or tests_nuisances) and (old_recipe / FRAMES_FILE).exists():
        from simref.calibration.data.stored_frames import load_frames
        from simref.calibration.qualification import compare_synthetic_capture

        synthetic = compare_synthetic_capture(old, new, load_frames(old.recipe))
    cases = list_cases(labelled_frames, settings)
    frames = compare_frames(old, new, cases, sys.stderr.isatty())
    summary = summarise_comparison(old, new, frames, synthetic, judge_synthetic=not has_defects)
    write_comparison(output_directory, summary, old, new, cases)
    click.echo("\n".join(summary.summary))
    click.echo(f"See {click.format_filename(output_directory / 'report.html')}")
    sys.exit(0 if summary.may_replace else 1)
