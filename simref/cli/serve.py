"""`simref serve` and `simref keygen`."""

import sys
from pathlib import Path
from typing import Any

import click

from simref.cli import options
from simref.cli.allocator import tune_allocator


@click.command()
@click.option(
    "--config",
    "config_path",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="TOML configuration file; options override it.",
)
@click.option("--recipe", "recipes", type=options.DIRECTORY, multiple=True, help="A recipe to serve. Repeatable.")
@click.option(
    "--shadow", type=options.DIRECTORY, help="A candidate recipe to run beside the serving one, for comparison."
)
@click.option("--frames", metavar="ENDPOINT", help="Input endpoint for frames.  [sub+connect:tcp://127.0.0.1:5555]")
@click.option("--results", metavar="ENDPOINT", help="Output endpoint for results.  [pub+bind:tcp://127.0.0.1:5556]")
@click.option("--metrics", metavar="HOST:PORT", help="Address of /metrics, /healthz and /readyz.  [127.0.0.1:9555]")
@click.option("--state", type=options.OUTPUT_DIRECTORY, help="Journal directory.  [~/.local/state/simref]")
@click.option("--klarf-directory", type=options.OUTPUT_DIRECTORY, help="Write a KLARF here when each wafer ends.")
@click.option("--wafer-idle-s", type=float, help="A wafer ends after this many seconds without a frame.  [600]")
@click.option(
    "--shared-stream", is_flag=True, help="Several daemons share the stream, so seq gaps are not reported as missed."
)
@click.option("--name", help="Daemon name in results.  [host name]")
@click.option("--backend", type=options.BACKENDS, help="Inference back end.  [auto]")
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16", "int8"]),
    help="Inference precision.  [the fastest that passes validation]",
)
@click.option(
    "--false-alarm-rate",
    type=options.FRACTION,
    help="Fraction of clean frames to flag as defective. Overrides each recipe's.",
)
@click.option("--insecure", is_flag=True, help="Allow non-loopback addresses without CURVE keys.")
def serve(config_path: Path | None, **overrides: Any) -> None:
    """Inspect frames from ZeroMQ, and journal and publish the verdicts.

    SIGHUP reloads the recipes. SIGTERM stops the daemon once its queue is empty.
    """
    tune_allocator()
    from simref.daemon.config import load_config
    from simref.daemon.service import Service
    from simref.inspection.inspector import Inspector

    sys.exit(Service(lambda: load_config(config_path, overrides), Inspector).run())


@click.command()
@click.argument("name", type=click.Path(path_type=Path))
def keygen(name: Path) -> None:
    """Create a CURVE key pair: NAME.key and NAME.key_secret.

    Create one for the daemon and one for each client. In the daemon's configuration, secret_key is its own secret
    key file, and client_keys lists the clients' public key files. A client takes --key and --server-key.
    """
    from simref.transport.keys import create_keys

    public_file, secret_file = create_keys(name)
    click.echo(f"{public_file}: the public key, for the peer\n{secret_file}: the secret key, to keep on this host")
