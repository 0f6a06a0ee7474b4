import numpy as np
import pytest

from simref.backends.base import Tile
from simref.backends.torch import TorchBackend
from simref.backends.validation import TOLERANCE
from simref.recipe.manifest import Recipe
from simref.simulator.sem import Simulator


@pytest.fixture(scope="session")
def recipe(recipe_path):
    return Recipe.load(recipe_path)


@pytest.fixture(scope="session")
def make_tile():
    """Return a factory of defective tiles. With the default `download_threshold`, all their maps are returned."""
    simulator = Simulator("lines")

    def make_defective_tile(index=0, shape=(64, 96), download_threshold=-np.inf, captured=False):
        reference = simulator.generate_frame(index, shape).pixels[None] / np.float32(255) if captured else None
        return Tile(
            simulator.generate_frame(index, shape, defective=True).pixels[..., None],
            1 / 255,
            download_threshold,
            reference,
        )

    return make_defective_tile


@pytest.fixture(scope="session")
def assert_agrees(recipe):
    """Return a function that compares a back end's maps with the reference back end's, at every pixel."""
    reference_backend = TorchBackend(recipe)

    def assert_outputs_agree(backend, tiles):
        tolerance = TOLERANCE[backend.precision]
        for actual, expected in zip(backend.run(tiles), reference_backend.run(tiles), strict=True):
            for name in ("cells", "detail", "reference"):
                actual_map, expected_map = getattr(actual, name), getattr(expected, name)
                assert (actual_map is None) == (expected_map is None)
                if expected_map is not None:
                    assert actual_map.shape == expected_map.shape
                    scale = np.maximum(np.abs(expected_map).max((1, 2), keepdims=True), 1)
                    assert (np.abs(actual_map - expected_map) / scale).max() <= tolerance, name

    return assert_outputs_agree
