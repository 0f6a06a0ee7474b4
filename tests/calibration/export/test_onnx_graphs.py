import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import simref
from simref.backends import validation
from simref.backends.openvino import OpenVinoBackend
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.export import onnx_graphs
from simref.calibration.export.onnx_graphs import export_float, export_int8, revert_inaccurate_int8_graphs
from simref.networks.graphs import load_networks
from simref.networks.patchcore import compute_patch_features
from simref.recipe.graph_spec import GRAPHS
from simref.recipe.manifest import PROBES_FILE, Recipe, get_graph_file_name


@pytest.fixture
def networks(recipe_path):
    return load_networks(Recipe.load(recipe_path))


@pytest.fixture
def directory(recipe_path, networks, tmp_path):
    """A directory with the recipe's probes, and FP32 graphs that were exported anew."""
    shutil.copy(recipe_path / PROBES_FILE, tmp_path)
    export_float(networks, tmp_path)
    return tmp_path


def list_int8_layers(directory, graph):
    initialisers = onnx.load(directory / get_graph_file_name(graph, "int8")).graph.initializer
    return {tensor.name.removesuffix(".weight/levels") for tensor in initialisers if tensor.name.endswith("/levels")}


def test_export_float_reproduces_the_probes_and_writes_no_source_path(directory):
    files = {name: directory / get_graph_file_name(name, "fp32") for name in GRAPHS}

    assert validation.compute_probe_error(OpenVinoBackend(files), directory) < 1e-3
    for path in files.values():
        assert str(Path(simref.__file__).parent).encode() not in path.read_bytes()
        assert b"site-packages" not in path.read_bytes()


def test_export_float_writes_the_same_bytes_when_a_graph_is_traced_again(directory, networks, monkeypatch):
    expected = (directory / "segmenter.onnx").read_bytes()
    other_graphs = {key: model for key, model in onnx_graphs._traced_graphs.items() if "segmenter" not in key}
    monkeypatch.setattr(onnx_graphs, "_traced_graphs", other_graphs)

    assert export_float(networks, directory)["segmenter"].read_bytes() == expected


@pytest.mark.parametrize(("max_error", "fp32_suffixes"), [(np.inf, ()), (-1, ("stem", "head"))])
def test_export_int8_quantises_the_stems_and_heads_only_if_the_probes_allow(
    directory, networks, monkeypatch, max_error, fp32_suffixes
):
    monkeypatch.setattr(onnx_graphs, "MAX_OUTER_LAYER_ERROR", max_error)
    frames = np.load(directory / PROBES_FILE)["frames"] / np.float32(65535)

    export_int8(networks, directory, [CalibrationSample("probe", frame) for frame in frames])

    for graph, trunk in zip(GRAPHS, ("generator.unet", "segmenter.unet", "patchcore.backbone"), strict=True):
        assert list_int8_layers(directory, graph) == {
            f"nets.{trunk}.{name}"
            for name, layer in networks.get_submodule(trunk).named_modules()
            if isinstance(layer, nn.Conv2d) and not name.endswith(fp32_suffixes)
        }
    assert onnx_graphs._compute_probe_error(directory, list(GRAPHS)) < 2 * validation.TOLERANCE["int8"]


def test_revert_inaccurate_int8_graphs_restores_fp32_when_ranges_clip_the_probes(directory, networks):
    flat_frame = np.full((64, 64, 1), networks.normaliser.mean.item(), np.float32)
    export_int8(networks, directory, [CalibrationSample("flat", flat_frame)])
    assert onnx_graphs._compute_probe_error(directory, list(GRAPHS)) > validation.TOLERANCE["int8"]

    int8_graphs = revert_inaccurate_int8_graphs(directory)

    assert int8_graphs == [graph for graph in GRAPHS if list_int8_layers(directory, graph)]
    assert 1 <= len(int8_graphs) < len(GRAPHS)
    # The last graph is kept in INT8 whatever its error.
    assert (
        len(int8_graphs) == 1
        or onnx_graphs._compute_probe_error(directory, list(GRAPHS)) <= validation.TOLERANCE["int8"]
    )


def test_projection_at_inspection_matches_the_projection_of_the_memory_bank(networks):
    patchcore = networks.patchcore
    stages = patchcore.backbone(torch.randn(2, 1, 83, 101, generator=torch.Generator().manual_seed(0)))

    expected, actual = (
        patchcore.projection(compute_patch_features(*stages)),
        patchcore.projection.project_stages(*stages),
    )

    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
