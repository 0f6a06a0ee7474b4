"""Reads the recipes and routes of a TOML file, which may be the daemon's configuration."""

import tomllib
from pathlib import Path
from typing import Annotated

import msgspec

from simref.core.errors import SimrefError
from simref.routing.router import Route


class RoutingFile(msgspec.Struct, frozen=True, kw_only=True):
    """The keys that determine results. The daemon's other keys are ignored."""

    recipes: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    routes: tuple[Route, ...] = ()
    false_alarm_rate: Annotated[float, msgspec.Meta(gt=0, lt=1)] | None = None
    class_numbers: dict[str, int] = {}


def read_routing_file(path: Path) -> RoutingFile:
    """The paths in `recipes` are from the file's directory, and are returned absolute."""
    try:
        routing = msgspec.convert(tomllib.loads(path.read_text(encoding="utf-8-sig")), RoutingFile)
    except (UnicodeDecodeError, tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise SimrefError(
            f"{path} is neither a recipe directory nor a UTF-8 TOML file with recipes and routes: {error}"
        ) from error
    if len(routing.recipes) > 1 and not routing.routes:
        raise SimrefError(f"{path} has {len(routing.recipes)} recipes, but no [[routes]] to choose between them")
    recipes = tuple(str((path.parent / Path(recipe).expanduser()).absolute()) for recipe in routing.recipes)
    return msgspec.structs.replace(routing, recipes=recipes)
