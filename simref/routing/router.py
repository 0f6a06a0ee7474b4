"""Selects the recipe for a frame that names none, from its device, step and pixel size."""

import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any

import msgspec

from simref.core.context_keys import normalise_context
from simref.core.errors import FrameError, SimrefError

PIXEL_SIZE_TOLERANCE = 0.02  # relative
ROUTING_KEYS = ("device", "step")
MAX_QUOTED_LENGTH = 100  # characters; context comes from senders, and may be of any length

_Pattern = Annotated[str, msgspec.Meta(min_length=1)] | int
_Patterns = _Pattern | Annotated[tuple[_Pattern, ...], msgspec.Meta(min_length=1)]


class Route(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One `[[routes]]` table. A frame must meet every condition that is set."""

    recipe: Annotated[str, msgspec.Meta(min_length=1)]  # the recipe's name
    device: _Patterns | None = None  # shell-style patterns, of which one must match
    step: _Patterns | None = None
    pixel_size_nm: Annotated[float, msgspec.Meta(gt=0, le=1e9)] | None = None


class Router:
    """Immutable, and so thread-safe."""

    def __init__(self, routes: Sequence[Route], pixel_sizes_nm: Mapping[str, float | None]) -> None:
        """`pixel_sizes_nm` has each available recipe's own pixel size, by name. Raises SimrefError for a bad route."""
        for route in routes:
            if route.recipe not in pixel_sizes_nm:
                raise SimrefError(
                    f'a route has recipe = "{route.recipe}", but the recipes are named: {", ".join(pixel_sizes_nm)}'
                )
        self._routes = tuple(routes)
        self._pixel_sizes_nm = dict(pixel_sizes_nm)

    def select_recipe(self, context: dict[str, Any] | None, pixel_size_nm: float | None) -> str:
        """Return the name of the only recipe that matches. Otherwise raise FrameError, which lists the candidates."""
        if not self._routes:
            if len(self._pixel_sizes_nm) == 1:
                return next(iter(self._pixel_sizes_nm))
            raise FrameError(
                "frame names no recipe, and there are no routes; "
                f"set `recipe` in the header to one of: {', '.join(self._pixel_sizes_nm)}"
            )
        device, step = map(select_routing_context(context).get, ROUTING_KEYS)
        matches = [
            route
            for route in self._routes
            if _matches_patterns(device, route.device)
            and _matches_patterns(step, route.step)
            and self._matches_pixel_size(pixel_size_nm, route)
        ]
        if len({route.recipe for route in matches}) == 1:
            return matches[0].recipe
        frame = ", ".join(
            f"no {key}" if value is None else f"{key} {repr(value)[:MAX_QUOTED_LENGTH]}"
            for key, value in (("device", device), ("step", step), ("pixel_size_nm", pixel_size_nm))
        )
        candidates = "; ".join(map(self._describe_route, matches or self._routes))
        if matches:
            raise FrameError(f"several routes match a frame with {frame}; make them exclusive. They are: {candidates}")
        raise FrameError(f"no route matches a frame with {frame}. The routes are: {candidates}")

    def _matches_pixel_size(self, pixel_size_nm: float | None, route: Route) -> bool:
        if pixel_size_nm is None:
            return route.pixel_size_nm is None  # the inspector then assumes the recipe's pixel size
        expected_nm = route.pixel_size_nm or self._pixel_sizes_nm[route.recipe] or pixel_size_nm
        return math.isclose(pixel_size_nm, expected_nm, rel_tol=PIXEL_SIZE_TOLERANCE)

    def _describe_route(self, route: Route) -> str:
        conditions = [
            f"{key} {' or '.join(map(repr, _list_patterns(patterns)))}"
            for key, patterns in (("device", route.device), ("step", route.step))
            if patterns is not None
        ]
        if pixel_size_nm := route.pixel_size_nm or self._pixel_sizes_nm[route.recipe]:
            conditions.append(f"pixel_size_nm {pixel_size_nm:g}")
        return f'"{route.recipe}" for {", ".join(conditions) or "any frame"}'


def select_routing_context(context: dict[str, Any] | None) -> dict[str, str]:
    """Return the part of `context` that routes test."""
    context = normalise_context(context)
    return {key: str(context[key]) for key in ROUTING_KEYS if context.get(key) not in (None, "")}


def _list_patterns(patterns: _Patterns) -> list[str]:
    return [str(pattern) for pattern in (patterns if isinstance(patterns, tuple) else (patterns,))]


def _matches_patterns(value: str | None, patterns: _Patterns | None) -> bool:
    if patterns is None:
        return True
    # Equality comes first, because a name such as M1[ADI] does not match itself as a pattern.
    return value is not None and any(
        value == pattern or fnmatchcase(value, pattern) for pattern in _list_patterns(patterns)
    )
