"""The options that the modes of `simref send`, and `simref watch`, share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from simref.core.frame import Box
    from simref.io.context_sources import ContextSources
    from simref.transport.keys import Keys

_KEY_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@dataclass(frozen=True, kw_only=True)
class SendRequest:
    """What `simref send` was asked to do, in any mode."""

    paths: tuple[Path, ...]
    endpoint: str
    results_endpoint: str | None
    source: str | None
    context_sources: ContextSources
    header_fields: dict[str, Any]  # recipe, bits and pixel_size_nm
    image_area: Box | None
    ends_wafers: bool
    timeout: float
    keys: Keys | None
    insecure: bool


def add_security_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--insecure", is_flag=True, help="Allow a non-loopback address without CURVE keys.")(command)
    command = click.option("--server-key", type=_KEY_FILE, help="The daemon's .key file.")(command)
    return click.option("--key", type=_KEY_FILE, help="This client's .key_secret file.")(command)


def load_keys(key: Path | None, server_key: Path | None) -> Keys | None:
    from simref.transport.keys import Keys

    if (key is None) != (server_key is None):
        raise click.UsageError("--key and --server-key must be given together")
    return Keys.load(key, server_key) if key else None
