from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from simref.backends import openvino
from simref.backends.base import Tile
from simref.backends.openvino import OpenVinoBackend
from simref.backends.validation import TOLERANCE
from simref.networks.unet import upsample_like
from simref.recipe.graph_spec import MAX_TILE_PX
from simref.recipe.manifest import Recipe
from simref.simulator.sem import Simulator


@pytest.mark.parametrize("fixture", ["recipe_path", "vae_recipe_path"])
def test_int8_matches_fp32_at_shapes_other_than_the_probes(request, fixture):
    recipe = Recipe.load(request.getfixturevalue(fixture))
    frames = [
        Simulator("lines", 0).generate_frame(0, shape, True).pixels for shape in [(65, 33), (200, 517), (512, 512)]
    ]
    tiles = [Tile(frame[..., None], 1 / 255, -np.inf) for frame in frames]

    for fp32_output, int8_output in zip(
        *(OpenVinoBackend(recipe, name).run(tiles) for name in ("fp32", "int8")), strict=True
    ):
        assert np.abs(int8_output.reference - fp32_output.reference).mean() < 1 / 255
        expected = fp32_output.cells[-1]
        errors = np.abs(int8_output.cells[-1] - expected) / np.maximum(expected, 1)
        # The largest of a thousand rounding errors depends on the weights, whereas a wrong kernel changes many cells.
        assert np.quantile(errors, 0.9) < TOLERANCE["int8"] and errors.max() < 0.4


def test_fp32_matches_torch_at_odd_shapes_and_with_captured_references(recipe, make_tile, assert_agrees):
    shapes = [(32, 33), (95, 64), (130, 1023)]
    assert_agrees(
        OpenVinoBackend(recipe),
        [make_tile(0, shape, captured=captured) for shape in shapes for captured in (False, True)],
    )


def test_upsample_like_equals_doubling_and_cropping():
    for side in range(1, MAX_TILE_PX // 2 + 1):
        x = torch.arange((side + 1) // 2).float().view(1, 1, 1, -1)
        assert upsample_like(x, torch.zeros(1, 1, 1, side)).flatten().tolist() == [index // 2 for index in range(side)]


@pytest.fixture
def compiled_shapes(monkeypatch):
    """Record the shape of each compilation. Two default-sized tiles from `make_tile` trigger specialisation."""
    shapes, original_init = [], openvino._CompiledModel.__init__

    def record_compilation(self, model, shape=None):
        shapes.append(shape and shape[:2])
        original_init(self, model, shape)

    monkeypatch.setattr(openvino._CompiledModel, "__init__", record_compilation)
    monkeypatch.setattr(openvino, "SPECIALISATION_THRESHOLD_PX", 2 * 64 * 96)
    return shapes


@pytest.mark.parametrize(("precision", "captured"), [("int8", False), ("fp32", True)])
def test_repeated_shape_is_specialised_without_changing_outputs(
    recipe, make_tile, compiled_shapes, precision, captured
):
    backend, tiles = (
        OpenVinoBackend(recipe, precision),
        [make_tile(n, (65, 97), captured=captured) for n in (0, 1, 2, 0)],
    )
    first, other, _, repeated = backend.run(tiles)

    assert compiled_shapes[-2:] == [None, (65, 97)]
    assert first.detail != pytest.approx(other.detail, abs=0.1)
    for name in ("cells", "detail", "reference"):
        np.testing.assert_allclose(getattr(repeated, name), getattr(first, name), atol=TOLERANCE[precision] / 10)


def test_specialisation_backs_off_when_shapes_alternate(recipe, make_tile, assert_agrees, compiled_shapes):
    backend = OpenVinoBackend(recipe)
    assert_agrees(backend, [make_tile(), make_tile(), make_tile(0, (40, 40))] * 4)
    assert compiled_shapes == [None, (64, 96), None]
    assert_agrees(backend, [make_tile()] * 8)
    assert compiled_shapes == [None, (64, 96), None, (64, 96)]


def test_only_the_first_large_shape_is_specialised_immediately(recipe, make_tile):
    backend = OpenVinoBackend(recipe, "int8")
    assert [
        backend._simulated_reference_cache.get_compiled_model(make_tile(0, (800, side))).shape
        for side in (801, 802, 802)
    ] == [
        (800, 801, 1),
        None,
        None,
    ]


def test_concurrent_threads_receive_their_own_outputs_during_recompilation(
    recipe, make_tile, assert_agrees, compiled_shapes
):
    backend = OpenVinoBackend(recipe)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: assert_agrees(backend, [make_tile(n, (64, 96 + n // 20))]), range(40)))
    assert compiled_shapes[:3] == [None, (64, 96), None]


def test_specialised_model_is_discarded_if_its_outputs_differ(
    recipe, make_tile, assert_agrees, compiled_shapes, monkeypatch
):
    run_tile = openvino._CompiledModel.run_tile
    monkeypatch.setattr(
        openvino._CompiledModel,
        "run_tile",
        lambda self, tile: run_tile(self, replace(tile, scale=0.002) if self.shape else tile),
    )
    assert_agrees(OpenVinoBackend(recipe), [make_tile()] * 12)
    assert compiled_shapes == [None, (64, 96), None]
