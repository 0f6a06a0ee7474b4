import shutil

import numpy as np
import pytest

from simref.backends import openvino
from simref.backends.openvino import FP32_CONFIG, OpenVinoBackend, get_core
from simref.backends.openvino_rewrites import pipeline
from simref.backends.openvino_rewrites.space_to_depth import unpack_output
from simref.backends.validation import TOLERANCE, compute_map_error
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.export import onnx_graphs
from simref.networks.graphs import load_networks
from simref.recipe.graph_spec import GRAPHS
from simref.recipe.manifest import PROBES_FILE, Recipe, get_graph_file_name


@pytest.fixture(scope="module", params=["recipe_path", "vae_recipe_path"])
def files(request, tmp_path_factory, make_tile):
    """Map each precision to the graphs' files, in which the INT8 stems and heads are always quantised."""
    recipe, directory = Recipe.load(request.getfixturevalue(request.param)), tmp_path_factory.mktemp("graphs")
    shutil.copy(recipe.path / PROBES_FILE, directory)
    networks = load_networks(recipe)
    onnx_graphs.export_float(networks, directory)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(onnx_graphs, "_compute_probe_error", lambda *_: 0)
        onnx_graphs.export_int8(networks, directory, [CalibrationSample("tile", make_tile().pixels / np.float32(255))])
    return {
        precision: {name: directory / get_graph_file_name(name, precision) for name in GRAPHS}
        for precision in ("fp32", "int8")
    }


@pytest.mark.parametrize("input_names", [("frame",), ("frame", "reference")])
def test_rewritten_model_computes_the_same_maps_in_fp32(files, make_tile, monkeypatch, input_names):
    monkeypatch.setattr(pipeline, "can_pack_model", lambda _: True)
    inputs = [make_tile(index, (72, 104)).pixels[None, None, :, :, 0] / np.float32(255) for index in (0, 1)]
    model = openvino._merge_graphs(files["fp32"], input_names)
    model.reshape({port: list(inputs[0].shape) for port in model.inputs})

    expected, actual = (
        get_core().compile_model(variant, "CPU", FP32_CONFIG)(inputs[: len(input_names)]).to_tuple()
        for variant in (model, pipeline.rewrite_model(model.clone(), allow_packing=True))
    )

    for actual_map, expected_map in zip(actual, expected, strict=True):
        assert compute_map_error(unpack_output(actual_map), expected_map[0]) < 1e-3


def test_backend_packs_a_repeated_int8_shape_without_changing_its_maps(files, make_tile, monkeypatch):
    packed_models, pack_model = [], pipeline.pack_model
    monkeypatch.setattr(pipeline, "pack_model", lambda model: packed_models.append(pack_model(model)))
    monkeypatch.setattr(openvino, "has_fast_int8", lambda: True)
    monkeypatch.setattr(openvino, "SPECIALISATION_THRESHOLD_PX", 2 * 64 * 96)
    backend, tile = OpenVinoBackend(files["int8"], "int8"), make_tile()

    expected, actual = backend.run([tile, tile])

    assert len(packed_models) == 1
    assert backend._simulated_reference_cache.get_compiled_model(tile).shape == tile.pixels.shape
    for name in ("cells", "detail", "reference"):
        assert compute_map_error(getattr(actual, name), getattr(expected, name)) < TOLERANCE["int8"]
