"""The inspectors of the served recipes and of their candidates, which can be reloaded during inspection."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from simref.core.errors import FrameError, RecipeError
from simref.daemon.config import Config
from simref.recipe.manifest import compute_sha256
from simref.routing.router import Router
from simref.transport.wire import FrameHeader

if TYPE_CHECKING:
    from simref.inspection.inspector import Inspector

log = logging.getLogger(__name__)


class _LoadedRecipe(NamedTuple):
    inspector: Inspector
    fingerprint: tuple | None


@dataclass(frozen=True, slots=True)
class ServedRecipes:
    """Everything that a reload replaces at once. The keys are the names of the serving recipes."""

    inspectors: dict[str, Inspector]
    router: Router
    candidates: dict[str, Inspector]
    shadow_fraction: float

    def select_inspector(self, header: FrameHeader, pixel_size_nm: float | None) -> Inspector:
        """Return the inspector that `header` names, or else the one that its route selects. Raises FrameError."""
        name = header.recipe or self.router.select_recipe(header.context, pixel_size_nm)
        if name not in self.inspectors:
            raise FrameError(
                f'recipe "{name}" is unknown; set `recipe` in the header to one of: {", ".join(self.inspectors)}'
            )
        return self.inspectors[name]


class RecipeRegistry:
    """Any thread may read `served` while one other thread calls `reload_recipes`, which replaces it."""

    def __init__(self, config: Config, open_inspector: Callable[..., Inspector]) -> None:
        self._open_inspector = open_inspector
        self._recipes: dict[str, _LoadedRecipe] = {}  # by path, as are the candidates
        self._candidates: dict[str, _LoadedRecipe] = {}
        # A candidate that fails does not prevent the start, because it must not affect the published verdicts.
        self.started_all_candidates = self._serve_recipes(
            {path: self._load_recipe(path, config, None) for path in config.recipes}, config
        )

    def _load_recipe(self, path: str, config: Config, previous: _LoadedRecipe | None) -> _LoadedRecipe:
        fingerprint = _compute_fingerprint(path, config)  # first, so that a change during the load is detected later
        if previous and fingerprint and fingerprint == previous.fingerprint:
            log.info('recipe "%s" is unchanged', previous.inspector.recipe.name)
            return previous
        inspector = self._open_inspector(
            path, backend=config.backend, precision=config.precision, false_alarm_rate=config.false_alarm_rate
        )
        recipe, backend = inspector.recipe, inspector.backend
        log.info('loaded recipe "%s" (%.12s) on %s, %s', recipe.name, recipe.sha256, backend.name, backend.precision)
        return _LoadedRecipe(inspector, fingerprint)

    def reload_recipes(self, config: Config) -> bool:
        """Load what has changed, then swap. Return False if a recipe failed; its previous version stays in service."""
        loaded, has_failed = {}, False
        for path in config.recipes:
            try:
                loaded[path] = self._load_recipe(path, config, self._recipes.get(path))
            except Exception as error:  # no failure in a new recipe may stop inspection
                log.error("cannot load %s, so the previous recipe stays in service: %s", path, error)
                has_failed = True
        if has_failed:
            # A failed recipe may be meant to replace any previous one, from another directory, so none is removed.
            loaded_names = {recipe.inspector.recipe.name for recipe in loaded.values()}
            retained = {
                path: recipe
                for path, recipe in self._recipes.items()
                if recipe.inspector.recipe.name not in loaded_names
            }
            loaded = retained | loaded
        return self._serve_recipes(loaded, config) and not has_failed

    def _serve_recipes(self, recipes: dict[str, _LoadedRecipe], config: Config) -> bool:
        """Load the candidates, and swap. Return False if a candidate failed. Raises SimrefError for a bad route."""
        inspectors = _index_by_name(recipes)
        pixel_sizes_nm = {name: inspector.recipe.manifest.pixel_size_nm for name, inspector in inspectors.items()}
        router = Router(config.routes, pixel_sizes_nm)
        # After a failed reload, the last recipe is the configured one if that has loaded.
        paths = {list(inspectors)[-1]: config.shadow} if isinstance(config.shadow, str) else config.shadow
        loaded, candidates = {}, {}
        for name, path in paths.items():
            try:
                if name not in inspectors:
                    raise RecipeError(f"the served recipes are named: {', '.join(inspectors)}")
                loaded[path] = self._load_recipe(path, config, self._candidates.get(path))
                candidates[name] = loaded[path].inspector
                log.info('%s is the shadow candidate for "%s"', path, name)
            except Exception as error:
                log.error('cannot load %s as the shadow candidate for "%s": %s', path, name, error)
        self._recipes, self._candidates = recipes, loaded
        self.served = ServedRecipes(inspectors, router, candidates, config.shadow_fraction)
        return len(candidates) == len(paths)


def _compute_fingerprint(path: str, config: Config) -> tuple | None:
    """Return a value that changes with the recipe's files, its location or its settings; None if it is unreadable."""
    with suppress(OSError):
        directory = Path(path).resolve()  # a back end reads the graphs again when it compiles them for a frame size
        hashes = {file.name: compute_sha256(file) for file in directory.iterdir() if file.is_file()}
        return directory, hashes, config.backend, config.precision, config.false_alarm_rate
    return None


def _index_by_name(recipes: dict[str, _LoadedRecipe]) -> dict[str, Inspector]:
    paths_by_name: dict[str, str] = {}
    for path, recipe in recipes.items():
        name = recipe.inspector.recipe.name
        if paths_by_name.setdefault(name, path) != path:
            raise RecipeError(f'{paths_by_name[name]} and {path} are both named "{name}"; serve only one of them')
    return {name: recipes[path].inspector for name, path in paths_by_name.items()}
