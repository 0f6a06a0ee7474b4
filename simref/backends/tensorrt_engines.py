"""The TensorRT engines that a recipe needs."""

from collections.abc import Iterator
from contextlib import contextmanager

from simref.backends.batching import BatchLimit, compute_batch_limits
from simref.backends.pixel_conversion import (
    CONVERSION_GRAPH,
    CONVERSION_GRAPH_PATH,
    DEVICE_GRAPHS,
    MAX_VALUE_BYTES,
    compute_device_shapes,
)
from simref.core.errors import BackendError
from simref.core.frame import MIN_SIDE_PX
from simref.recipe.manifest import Recipe
from simref.trt_builders.builder import Profile
from simref.trt_builders.cache import CachedEngine
from simref.trt_builders.library import EngineError, TensorRtLibrary


def get_recipe_engines(library: TensorRtLibrary, recipe: Recipe, precision: str) -> dict[str, CachedEngine]:
    """Return one engine per graph, each with one optimisation profile per batch limit of the recipe."""
    limits = compute_batch_limits(recipe.manifest.bank_size)
    return {
        graph: CachedEngine(
            library,
            CONVERSION_GRAPH_PATH if graph == CONVERSION_GRAPH else recipe.get_graph_path(graph, precision),
            [_build_profile(inputs, recipe.manifest.channels, limit) for limit in limits],
        )
        for graph, (inputs, _) in DEVICE_GRAPHS.items()
    }


def _build_profile(inputs: tuple[str, ...], channels: int, limit: BatchLimit) -> Profile:
    min_shapes = compute_device_shapes(1, channels, MIN_SIDE_PX, MIN_SIDE_PX, 1)
    # The batch size varies with the queue, from 1 to the limit, so kernels are tuned for an intermediate size.
    optimal_shapes = compute_device_shapes(max(limit.batch_size // 4, 1), channels, limit.side_px, limit.side_px, 1)
    max_shapes = compute_device_shapes(limit.batch_size, channels, limit.side_px, limit.side_px, MAX_VALUE_BYTES)
    return {name: (min_shapes[name], optimal_shapes[name], max_shapes[name]) for name in inputs}


@contextmanager
def translate_engine_errors() -> Iterator[None]:
    """Re-raise EngineError as BackendError. `trt_builders` imports nothing from the rest of simref."""
    try:
        yield
    except EngineError as error:
        raise BackendError(str(error)) from error
