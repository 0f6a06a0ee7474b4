"""`simref send --watch` and `simref send --state`, which remember what has a verdict."""

import hashlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from simref.cli import options
from simref.cli.context_options import apply_options
from simref.cli.result_lines import format_result

if TYPE_CHECKING:
    from simref.cli.client_options import SendRequest
    from simref.client.directory_sender import DirectorySender
    from simref.client.send_state import SendState

log = logging.getLogger(__name__)

SOCKET_TIMEOUT_S = 0.1  # the loop then does its other work, and tries again
DEFAULT_SETTLE_S, DEFAULT_INCOMPLETE_TIMEOUT_S = 2.0, 60.0
SECONDS = click.FloatRange(0, 1e6)

_OPTIONS = (
    click.option("--watch", is_flag=True, help="Keep running, and send each new or overwritten file once it is whole."),
    click.option(
        "--state",
        "state_directory",
        type=options.OUTPUT_DIRECTORY,
        help="Directory that records what has a verdict, so that it is not sent again."
        "  [default with --watch: one for these PATHs, in the user's state directory]",
    ),
    click.option(
        "--settle",
        "settle_s",
        metavar="SECONDS",
        type=SECONDS,
        help=f"How long a file must be unchanged before it is read.  [default: {DEFAULT_SETTLE_S:g}]",
    ),
    click.option(
        "--incomplete-timeout",
        "incomplete_timeout_s",
        metavar="SECONDS",
        type=SECONDS,
        help="How long an unreadable file must be unchanged before it is an error."
        f"  [default: {DEFAULT_INCOMPLETE_TIMEOUT_S:g}]",
    ),
    click.option("--exclude", "excludes", metavar="PATTERN", multiple=True, help="Skip names like this. Repeatable."),
    click.option("--end-marker", metavar="PATTERN", help="A file with a name like this ends its directory's wafers."),
    click.option("--skip-existing", is_flag=True, help="With a new --state, do not send the files that exist already."),
    click.option("--retry-errors", is_flag=True, help="Send the frames whose verdict is error again."),
)


@dataclass(frozen=True, slots=True)
class DirectoryOptions:
    watch: bool
    state_directory: Path | None
    settle_s: float | None
    incomplete_timeout_s: float | None
    excludes: tuple[str, ...]
    end_marker: str | None
    skip_existing: bool
    retry_errors: bool


def add_directory_options(command: Callable[..., None]) -> Callable[..., None]:
    return apply_options(command, _OPTIONS)


def pop_directory_options(option_values: dict[str, Any]) -> DirectoryOptions | None:
    """Remove the values of the directory options from `option_values`. Return None without --watch or --state."""
    values = {field.name: option_values.pop(field.name) for field in fields(DirectoryOptions)}
    if values["end_marker"] and not values["watch"]:
        raise click.UsageError("--end-marker needs --watch; without it, use --end-wafer")
    if values["watch"] or values["state_directory"]:
        return DirectoryOptions(**values)
    if any(value is not None and value is not False and value != () for value in values.values()):
        raise click.UsageError(
            "--settle, --incomplete-timeout, --exclude, --skip-existing and --retry-errors need --watch or --state"
        )
    return None


def send_directories(request: SendRequest, directory_options: DirectoryOptions) -> None:
    if directory_options.watch and request.ends_wafers:
        raise click.UsageError("--end-wafer cannot be used with --watch; use --end-marker, or the daemon's idle time")
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it logs each attempt to read a partly written file
    with _handle_stop_signals() as stop_event, _open_sender(request, directory_options) as (sender, state):
        if not directory_options.watch:  # a watched directory's manifest may name files that are yet to be written
            sender.absent_files.add_files()
        if directory_options.skip_existing and state.is_new:
            log.info("skipping %d existing file(s)", sender.skip_existing_files())
        state.mark_initialised()
        if directory_options.retry_errors:
            sender.retry_errors()
        if directory_options.watch:
            log.info("watching %s", ", ".join(map(click.format_filename, request.paths)))
            sender.run_forever(stop_event)
            sender.close()
        else:
            _send_once(sender, request, stop_event)


def _send_once(sender: DirectorySender, request: SendRequest, stop_event: threading.Event) -> None:
    from simref.client.delivery import UNCHECKED_VERDICT
    from simref.core.result import INSPECTED_VERDICTS

    try:
        sender.run_once(stop_event)
        if request.ends_wafers and not stop_event.is_set():
            sender.end_wafers()
    except TimeoutError as error:
        raise click.ClickException(f"{error}. Run the same command again to resume") from error
    is_complete = sender.close() and not (stop_event.is_set() or sender.detector.listing.errors)
    verdict_counts = sender.delivery.verdict_counts
    totals = ", ".join(f"{count:,} {verdict}" for verdict, count in verdict_counts.most_common())
    click.echo(f"sent {verdict_counts.total()} frame(s): {totals or 'no file is new'}")
    if not is_complete or verdict_counts.keys() - {*INSPECTED_VERDICTS, UNCHECKED_VERDICT}:
        raise SystemExit(1)


@contextmanager
def _open_sender(
    request: SendRequest, directory_options: DirectoryOptions
) -> Iterator[tuple[DirectorySender, SendState]]:
    from simref.client import Subscriber
    from simref.client.directory_sender import DirectorySender, WatchSettings
    from simref.client.frame_planner import PlanSettings
    from simref.client.frame_socket import FrameSocket
    from simref.client.send_state import open_send_state
    from simref.transport.endpoints import DEFAULT_FRAMES_ADDRESS, DEFAULT_RESULTS_ADDRESS

    roots = {Path(os.path.normpath(path.absolute())): path for path in request.paths}
    settle_s, incomplete_timeout_s = directory_options.settle_s, directory_options.incomplete_timeout_s
    settings = WatchSettings(
        PlanSettings(
            request.source or socket.gethostname(),
            roots,
            DEFAULT_INCOMPLETE_TIMEOUT_S if incomplete_timeout_s is None else incomplete_timeout_s,
            request.image_area,
            request.header_fields,
        ),
        DEFAULT_SETTLE_S if settle_s is None else settle_s,
        request.timeout,
        directory_options.excludes,
        directory_options.end_marker,
    )
    security: dict[str, Any] = {"keys": request.keys, "insecure": request.insecure}
    with ExitStack() as exit_stack:
        frame_socket = exit_stack.enter_context(FrameSocket(request.endpoint, timeout=SOCKET_TIMEOUT_S, **security))
        is_default_daemon = str(frame_socket.endpoint) == f"pub+bind:{DEFAULT_FRAMES_ADDRESS}"
        results_endpoint = request.results_endpoint or (DEFAULT_RESULTS_ADDRESS if is_default_daemon else None)
        subscriber = exit_stack.enter_context(Subscriber(results_endpoint, **security)) if results_endpoint else None
        if subscriber is None:
            log.warning("without --results, a file is done once it is sent, even if the daemon then loses it")
        state_directory = directory_options.state_directory or _get_default_state_directory(list(roots))
        state = exit_stack.enter_context(open_send_state(state_directory))
        log.info("frames go to %s, and the state is in %s", frame_socket.endpoint, state_directory)
        sender = DirectorySender(
            settings,
            request.context_sources,
            state,
            frame_socket,
            subscriber,
            lambda result: click.echo(format_result(result)),
        )
        yield sender, state


def _get_default_state_directory(roots: list[Path]) -> Path:
    import platformdirs

    digest = hashlib.sha256(b"\0".join(sorted(map(os.fsencode, roots)))).hexdigest()[:16]
    return platformdirs.user_state_path("simref-send", appauthor=False) / digest


@contextmanager
def _handle_stop_signals() -> Iterator[threading.Event]:
    stop_event = threading.Event()
    previous_handlers = {
        number: signal.signal(number, lambda *_: stop_event.set()) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stop_event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
