"""`simref send`."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from simref.cli import options
from simref.cli.client_options import SendRequest, add_security_options, load_keys
from simref.cli.context_options import add_context_options, pop_context_sources
from simref.cli.result_lines import escape_control_characters, format_result
from simref.cli.send_directory import SECONDS, add_directory_options, pop_directory_options, send_directories
from simref.core.errors import FrameError

if TYPE_CHECKING:
    from simref.client import Sender
    from simref.client.verdict_tracker import VerdictTracker
    from simref.core.wafer_context import WaferKey

log = logging.getLogger(__name__)


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, type=options.EXISTING_PATH)
@click.option(
    "--to",
    "endpoint",
    metavar="ENDPOINT",
    default="pub+bind:tcp://127.0.0.1:5555",
    show_default=True,
    help="Endpoint for frames.",
)
@click.option(
    "--results",
    "results_endpoint",
    metavar="ENDPOINT",
    help="Endpoint for results, such as tcp://127.0.0.1:5556. Wait for each frame's verdict, and print it.",
)
@click.option("--recipe", metavar="NAME", help="Recipe name. Required if the daemon serves several, and has no routes.")
@click.option("--source", help="Source name in frame headers.  [host name]")
@add_context_options
@click.option(
    "--end-wafer",
    "ends_wafers",
    is_flag=True,
    help="Then end the frames' wafers. Without PATH, end the one that --lot, --wafer and --step name.",
)
@add_directory_options
@options.pixel_size_nm
@options.bits
@options.image_area
@click.option("--timeout", type=SECONDS, default=60, show_default=True, help="Seconds to wait for the daemon.")
@add_security_options
def send(key: Path | None, server_key: Path | None, **option_values: Any) -> None:
    """Send image files to a daemon, as one run, or with --watch as they appear.

    The exit status is 1 if some frames were not sent or, with --results, not inspected. Without --results, a status
    of 0 does not mean that the daemon accepted or inspected any frame.
    """
    directory_options = pop_directory_options(option_values)
    context_sources = pop_context_sources(option_values)
    header_fields = {name: option_values.pop(name) for name in ("recipe", "bits", "pixel_size_nm")}
    request = SendRequest(
        context_sources=context_sources, header_fields=header_fields, keys=load_keys(key, server_key), **option_values
    )
    if not request.paths and (directory_options or not request.ends_wafers):
        raise click.UsageError("Missing argument 'PATH...'.")
    if directory_options:
        send_directories(request, directory_options)
    else:
        _send_run(request)


def _send_run(request: SendRequest) -> None:
    from simref.client import Sender, Subscriber
    from simref.client.verdict_tracker import VerdictTracker
    from simref.core.wafer_context import parse_wafer_key
    from simref.io.discovery import find_images

    files = find_images(request.paths) if request.paths else []
    request = replace(request, context_sources=request.context_sources.load_manifest(files))
    files += request.context_sources.table.find_absent_files(request.paths)
    wafer_keys = {} if files else dict.fromkeys([parse_wafer_key(request.context_sources.constants)])
    if not (files or next(iter(wafer_keys)).wafer):
        raise click.UsageError("--end-wafer without PATH needs --wafer, and the --lot and --step of its frames")
    timeout, keys, insecure = request.timeout, request.keys, request.insecure
    with ExitStack() as exit_stack:
        sender = exit_stack.enter_context(
            Sender(request.endpoint, source=request.source, timeout=timeout, keys=keys, insecure=insecure)
        )
        tracker = None
        if request.results_endpoint and files:
            subscriber = exit_stack.enter_context(Subscriber(request.results_endpoint, keys=keys, insecure=insecure))
            try:
                subscriber.wait_connected(timeout)
            except TimeoutError as error:
                raise click.ClickException(f"nothing was sent: {error}") from error
            tracker = VerdictTracker(sender, subscriber)
        log.info("sending %d file(s) on %s", len(files), sender.endpoint)
        unsent_count, timeout_error = 0, None
        try:
            with sender:
                for file in files:
                    unsent_count += _send_file(sender, tracker, file, request, wafer_keys)
                are_wafers_ended = not request.ends_wafers or _end_wafers(sender, wafer_keys)
        except TimeoutError as error:
            timeout_error = error
        if tracker:
            _print_results(tracker, 0 if timeout_error else timeout)
    is_inspected = tracker is None or _report_verdicts(tracker, sender)
    if timeout_error:
        raise click.ClickException(f"stopped after {sender.count} frame(s): {timeout_error}") from timeout_error
    if tracker is None and files:
        click.echo(f"{_format_run(sender)}; verdicts not checked (use --results to wait for them)")
    if unsent_count or not (is_inspected and are_wafers_ended):
        raise SystemExit(1)


def _send_file(
    sender: Sender, tracker: VerdictTracker | None, file: Path, request: SendRequest, wafer_keys: dict[WaferKey, None]
) -> int:
    """Send each page of `file`, and add its wafer to `wafer_keys`. Return how many pages could not be read."""
    from simref.core.wafer_context import parse_wafer_key
    from simref.io.image_files import count_pages, format_frame_id, read_frame

    try:
        page_count = count_pages(file)
    except FrameError:
        page_count = 1  # reading that page reports the cause
    unsent_count = 0
    for page in range(page_count):
        frame_id, context = format_frame_id(file, page), request.context_sources.get_context(file, page)
        wafer_key = parse_wafer_key(context)
        wafer_keys[wafer_key] = None
        try:
            frame = read_frame(file, page)
            seq = sender.send(
                replace(frame, image_area=request.image_area or frame.image_area),
                frame_id=frame_id,
                acquired_at=(context or {}).get("acquired_at"),
                context=context,
                **request.header_fields,
            )
        except FrameError as error:
            reason = str(error) if frame_id in str(error) else f"{frame_id}: {error}"
            log.error("not sent: %s", reason)
            unsent_count += 1
            if not wafer_key.wafer:
                continue
            # Otherwise the wafer's KLARF would claim to be complete.
            seq = sender.send_error(reason, frame_id=frame_id, context=context)
        if tracker:
            tracker.register_frame(seq, frame_id)
            _print_results(tracker, timeout=0)  # the daemon drops results that a subscriber leaves unread
    return unsent_count


def _end_wafers(sender: Sender, wafer_keys: Iterable[WaferKey]) -> bool:
    """Return whether there was a wafer to end."""
    named_keys = [wafer_key for wafer_key in wafer_keys if wafer_key.wafer]
    for wafer_key in named_keys:
        sender.end_wafer(wafer_key.to_context())
        log.info("ending %s", wafer_key.describe())
    if not named_keys:
        log.error("--end-wafer ended no wafer, because no frame has one in its context")
    return bool(named_keys)


def _print_results(tracker: VerdictTracker, timeout: float) -> None:
    for result in tracker.collect_results(timeout):
        click.echo(format_result(result))


def _report_verdicts(tracker: VerdictTracker, sender: Sender) -> bool:
    """Print the frames without a verdict, and the totals. Return whether every sent frame was inspected."""
    from simref.core.result import INSPECTED_VERDICTS

    totals = [f"{count:,} {verdict}" for verdict, count in tracker.verdict_counts.most_common()]
    if tracker.pending_frame_ids:
        for frame_id in tracker.pending_frame_ids.values():
            click.echo(escape_control_characters(f"{'-':>6}  {'no verdict':<13}  {frame_id}"))
        totals.append(f"{len(tracker.pending_frame_ids):,} without a verdict")
        log.error("some verdicts did not arrive within --timeout; see simref export STATE --run %s", sender.run)
    click.echo(f"{_format_run(sender)}: {', '.join(totals) or 'no verdicts'}")
    return not tracker.pending_frame_ids and tracker.verdict_counts.keys() <= INSPECTED_VERDICTS


def _format_run(sender: Sender) -> str:
    return f"sent {sender.count} frame(s) as source {sender.source}, run {sender.run}"
