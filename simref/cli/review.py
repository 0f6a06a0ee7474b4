"""`simref review`."""

import logging
from pathlib import Path
from typing import Any

import click

from simref.cli import options

log = logging.getLogger(__name__)

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _parse_address(_context: click.Context, _option: click.Parameter, text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and int(port) < 65_536):
        raise click.BadParameter(f"{text!r} is not HOST:PORT, such as 127.0.0.1:8555")
    return host.strip("[]"), int(port)


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=options.DIRECTORY)
@click.option(
    "--listen",
    metavar="HOST:PORT",
    default="127.0.0.1:8555",
    show_default=True,
    callback=_parse_address,
    help="Address to serve on. Port 0 takes a free one.",
)
@click.option(
    "--database",
    "database_directory",
    type=options.OUTPUT_DIRECTORY,
    help="Directory of the review database.  [default: one for these sources, in ~/.local/share/simref/review]",
)
@click.option(
    "--recipe",
    "recipes",
    type=options.DIRECTORY,
    multiple=True,
    help="A recipe to tune or update, if no daemon is serving it. Repeatable.",
)
@click.option(
    "--keep-days",
    type=click.FloatRange(0, min_open=True),
    default=90,
    show_default=True,
    help="Delete a wafer this long after its last result was imported, unless it has a judgement.",
)
@click.option(
    "--database-mb",
    type=click.IntRange(1),
    default=10_240,
    show_default=True,
    help="Delete the oldest wafers that have no judgement, to keep the database below this size.",
)
@click.option("--tls-cert", "tls_certificate", type=EXISTING_FILE, help="PEM certificate chain, to serve HTTPS.")
@click.option("--tls-key", type=EXISTING_FILE, help="PEM private key of the certificate.")
@click.option("--host-name", "host_names", multiple=True, help="A name by which browsers reach this host. Repeatable.")
@click.option("--proxy-url", metavar="URL", help="The https URL of a reverse proxy that provides TLS.")
def review(
    sources: tuple[Path, ...],
    listen: tuple[str, int],
    database_directory: Path | None,
    recipes: tuple[Path, ...],
    keep_days: float,
    database_mb: int,
    **network_options: Any,
) -> None:
    """Watch the line, find patterns and judge defects in a browser.

    Each SOURCE is a daemon's state directory, or the output directory of inspect. It is followed, and never changed.
    The command prints the URL to open.
    """
    from simref.review.service import ReviewSettings
    from simref.review.store.locations import get_default_database
    from simref.review.web.app import serve_review
    from simref.review.web.security import NetworkSettings

    network = NetworkSettings(host=listen[0], port=listen[1], **network_options)
    directory = database_directory or get_default_database(sources)
    settings = ReviewSettings(
        sources=sources, database_directory=directory, recipes=recipes, keep_days=keep_days, database_mb=database_mb
    )

    def announce_start(url: str) -> None:
        log.info("judgements are stored in %s", click.format_filename(directory))
        click.echo(url)

    serve_review(settings, network, announce_start)
