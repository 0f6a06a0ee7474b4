"""`simref watch`."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import click

from simref.cli import options
from simref.cli.client_options import add_security_options, load_keys
from simref.cli.result_lines import format_result

if TYPE_CHECKING:
    from simref.core.result import Result

log = logging.getLogger(__name__)

_VERDICTS = click.Choice(["clean", "defective", "uninspectable", "error", "missed"])


def _parse_pairs(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[dict[str, str]]:
    return [options.parse_key_values(context, option, (value,)) for value in values]  # a key may repeat


@click.command()
@click.argument("endpoint", default="sub+connect:tcp://127.0.0.1:5556")
@click.option("--json", "as_json", is_flag=True, help="Print each result's complete header as JSON.")
@click.option("--count", "result_count", type=click.IntRange(min=1), help="Stop after printing this many results.")
@click.option("--verdict", "verdicts", type=_VERDICTS, multiple=True, help="Print only this verdict.")
@click.option("--source", "sources", metavar="NAME", multiple=True, help="Print only this source.")
@click.option("--class", "class_names", metavar="NAME", multiple=True, help="Print only frames that have this class.")
@click.option("--lot", metavar="NAME", multiple=True, help="Print only this lot.")
@click.option("--wafer", metavar="NAME", multiple=True, help="Print only this wafer.")
@click.option("--step", metavar="NAME", multiple=True, help="Print only this step.")
@click.option(
    "--context",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_parse_pairs,
    help="Print only frames with this context value.",
)
@add_security_options
def watch(
    endpoint: str,
    as_json: bool,
    result_count: int | None,
    verdicts: tuple[str, ...],
    sources: tuple[str, ...],
    class_names: tuple[str, ...],
    context: list[dict[str, str]],
    key: Path | None,
    server_key: Path | None,
    insecure: bool,
    **context_patterns: tuple[str, ...],
) -> None:
    """Print a daemon's results as they arrive, one per line. ENDPOINT defaults to tcp://127.0.0.1:5556.

    A result must pass every filter. Repeat a filter to accept several values, or use the wildcards * and ?.
    """
    import msgspec

    from simref.client import Subscriber
    from simref.client.result_filter import ResultFilter
    from simref.core.context_keys import normalise_context

    for pair in context:
        for name, pattern in normalise_context(pair).items():
            context_patterns[name] = (*context_patterns.get(name, ()), pattern)
    result_filter = ResultFilter(verdicts, sources, class_names, context_patterns)
    with (
        Subscriber(endpoint, keys=load_keys(key, server_key), insecure=insecure) as subscriber,
        suppress(KeyboardInterrupt),
    ):
        log.info("waiting for a daemon on %s", subscriber.endpoint)
        subscriber.wait_connected()
        log.info("connected")
        for result in islice(filter(result_filter.is_match, _report_gaps(subscriber)), result_count):
            click.echo(msgspec.json.encode(result.to_header()) if as_json else format_result(result, shows_origin=True))


def _report_gaps(results: Iterable[Result]) -> Iterator[Result]:
    last_seq_by_daemon: dict[str | None, int] = {}
    for result in results:
        result_seq = result.result_seq or 0
        previous_seq = last_seq_by_daemon.get(result.daemon, result_seq)
        if (gap := result_seq - previous_seq - 1) > 0:
            log.warning("%d result(s) not received; get them with simref export --after %d", gap, previous_seq)
        last_seq_by_daemon[result.daemon] = result_seq
        yield result
