"""`simref export`."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from simref.cli import options

if TYPE_CHECKING:
    from simref.core.frame import Frame
    from simref.core.result import Result
    from simref.journal.reader import JournalEntry
    from simref.reporting.klarf_options import KlarfVersion
    from simref.review.judgement_reader import JudgementReader

log = logging.getLogger(__name__)

MAX_LOGGED_REASONS = 10


def _count_reasons(entries: Iterator[JournalEntry], frame_counts: Counter[str]) -> Iterator[JournalEntry]:
    """Pass `entries` through, and count the frames that were not inspected by verdict and reason."""
    for result, thumbnails in entries:
        if result.verdict not in ("clean", "defective"):
            # Only `missed` has few distinct reasons; the others quote values of the frame.
            label = f"missed ({result.reason})" if result.verdict == "missed" else result.verdict
            frame_counts[label] += result.count or 1
        yield result, thumbnails


def _select_shadow_differences(entries: Iterator[JournalEntry], directories: Sequence[Path]) -> Iterator[JournalEntry]:
    from simref.journal.shadow_log import read_differences

    keys = {(item.result_seq, item.time) for directory in directories for item in read_differences(directory)}
    return (entry for entry in entries if (entry[0].result_seq, entry[0].time) in keys)


class _FrameReader:
    """Applies the judgements to each result, finds its pixels, and counts the defective frames that have none."""

    def __init__(self, state_directories: Sequence[Path], judgements: JudgementReader) -> None:
        self.found_count = self.missing_defective_count = 0
        self._directories, self._judgements = state_directories, judgements
        self._retained_frame: Frame | None = None

    def apply_judgements(self, entries: Iterator[JournalEntry]) -> Iterator[JournalEntry]:
        for entry in entries:
            result, thumbnails, self._retained_frame = self._judgements.apply_judgements(*entry)
            yield result, thumbnails

    def read_frame(self, result: Result) -> Frame | None:
        """`result` is the one that `apply_judgements` yielded last."""
        from simref.journal.pixel_files import read_stored_frame

        # Only the journal's copy has the care areas, but the review database's outlives it.
        stored_frames = filter(None, (read_stored_frame(directory, result) for directory in self._directories))
        frame = next((stored.frame for stored in stored_frames), self._retained_frame)
        self.found_count += frame is not None
        self.missing_defective_count += frame is None and result.verdict == "defective"
        return frame


def _parse_time(_context: click.Context, _option: click.Parameter, text: str | None) -> datetime | None:
    try:
        return None if text is None else datetime.fromisoformat(text).astimezone()
    except ValueError:
        raise click.BadParameter(
            f"{text!r} is not an ISO 8601 time, such as 2026-03-01 or 2026-03-01T06:00:00Z"
        ) from None


@click.command()
@click.argument("state_directories", metavar="STATE...", nargs=-1, required=True, type=options.DIRECTORY)
@options.results_directory
@click.option(
    "--after",
    metavar="RESULT_SEQ",
    type=click.IntRange(0, 2**63 - 1),
    help="Export every result with a greater result_seq.",
)
@options.klarf
@click.option(
    "--since",
    metavar="TIME",
    callback=_parse_time,
    help="Only results at or after TIME, which is local unless it has a UTC offset.",
)
@click.option("--until", metavar="TIME", callback=_parse_time, help="Only results before TIME.")
@click.option("--source", help="Only frames from this source.")
@click.option("--run", help="Only frames of this run.")
@click.option(
    "--context",
    metavar="KEY=VALUE",
    multiple=True,
    callback=options.parse_key_values,
    help="Only frames with this context value. Repeatable.",
)
@click.option("--shadow-differences", is_flag=True, help="Only frames on which a shadow candidate differed.")
@click.option("--no-pixels", is_flag=True, help="Leave out the stored frames, which `simref suggest` needs.")
@click.option(
    "--review-database",
    "review_directories",
    type=options.DIRECTORY,
    multiple=True,
    help="Apply the judgements in this --database of simref review. Repeatable.  [default: those of these journals]",
)
@click.option("--no-judgements", is_flag=True, help="Export the automatic classes, even where they were reviewed.")
def export(
    state_directories: tuple[Path, ...],
    output_directory: Path,
    klarf_path: Path | None,
    klarf_version: KlarfVersion | None,
    class_numbers: dict[str, int],
    shadow_differences: bool,
    no_pixels: bool,
    review_directories: tuple[Path, ...],
    no_judgements: bool,
    **filters: Any,
) -> None:
    """Export each frame's effective verdict from journals, which may be in use.

    Judgements from simref review override the automatic classes.

    Pass the state directories of all daemons that share a stream. The exit status is 0 if every frame was
    inspected, whether clean or defective; 1 if the export is incomplete, because some were not inspected or
    their results are lost or deleted; and 2 for a usage error.
    """
    from simref.journal.reader import Selection, read_journals
    from simref.reporting.klarf_options import KlarfOptions
    from simref.reporting.writer import write_output
    from simref.review.judgement_reader import JudgementReader
    from simref.review.store.locations import find_databases

    if no_judgements and review_directories:
        raise click.UsageError("--no-judgements and --review-database contradict each other; pass one of them")
    judgements = JudgementReader(() if no_judgements else review_directories or find_databases(state_directories))
    uninspected_counts: Counter[str] = Counter()
    entries = read_journals(state_directories, Selection(**filters))
    frame_reader = _FrameReader(state_directories, judgements)
    if shadow_differences:
        entries = _select_shadow_differences(entries, state_directories)
    verdict_counts = write_output(
        output_directory,
        _count_reasons(frame_reader.apply_judgements(entries), uninspected_counts),
        klarf_path,
        KlarfOptions(klarf_version, class_numbers),
        read_frame=None if no_pixels else frame_reader.read_frame,
    )
    summary = ", ".join(f"{count:,} {verdict}" for verdict, count in verdict_counts.most_common()) or "no results"
    if frame_reader.found_count:
        summary += f" ({frame_reader.found_count:,} with pixels)"
    if judgements.judged_count:
        summary += f", of which {judgements.judged_count:,} as judged in simref review"
    click.echo(f"{summary}: see {click.format_filename(output_directory / 'report.html')}")
    if frame_reader.missing_defective_count:
        log.warning(
            "%d defective frame(s) have no pixels, which were pruned or never stored",
            frame_reader.missing_defective_count,
        )
    if uninspected_counts:
        details = "; ".join(f"{count:,} {label}" for label, count in uninspected_counts.most_common(MAX_LOGGED_REASONS))
        log.warning("the export is incomplete: %s", details)
    if verdict_counts.keys() - {"clean", "defective"}:
        raise SystemExit(1)
