"""`simref suggest`."""

from pathlib import Path

import click

from simref.cli import options


@click.command()
@click.argument("results_directory", metavar="RESULTS", type=options.DIRECTORY)
@options.declare_output_directory("-o", "--output", help_text="Output directory for images/ and masks/.")
@click.option(
    "--clean-too",
    "include_clean",
    is_flag=True,
    help="Include clean frames, with empty masks for labelling missed defects.",
)
def suggest(results_directory: Path, output_directory: Path, include_clean: bool) -> None:
    """Convert the output of `simref inspect` or `simref export` into labels for manual correction.

    The exit status is 1 if the daemon did not keep the pixels of some frames with detections.
    """
    from simref.reporting.label_export import export_labels

    written_count, skipped_count = export_labels(results_directory, output_directory, include_clean)
    mask_directory = click.format_filename(output_directory / "masks")
    click.echo(f"wrote {written_count:,} frames: correct the masks in {mask_directory}, then use --labels")
    if skipped_count:
        raise SystemExit(1)
