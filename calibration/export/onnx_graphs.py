"""Writes the graphs as ONNX files, in each precision."""

import shutil
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import onnx
import torch

from simref.backends import validation
from simref.backends.openvino import OpenVinoBackend
from simref.backends.torch import run_graphs
from simref.calibration.augmentation.examples import to_tensor
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.export.quantisation import measure_inputs, quantise_graph
from simref.calibration.export.tracing import bind_weights, trace_module
from simref.networks.graphs import Networks, build_graphs
from simref.recipe.graph_spec import GRAPHS, compute_tensor_shapes
from simref.recipe.manifest import get_graph_file_name

DYNAMIC_AXES = (0, 2, 3)
# The exporter would specialise the graph to a size of 1, or to sizes that are equal, at any stride.
EXAMPLE_BATCH_SIZE, EXAMPLE_HEIGHT_PX, EXAMPLE_WIDTH_PX = 2, 131, 165

MAX_OUTER_LAYER_ERROR = 0.04  # the probe error up to which the stems and heads are quantised too

_traced_graphs: dict[tuple, onnx.ModelProto] = {}  # by architecture: a calibration exports each graph four times


def _get_traced_graph(networks: Networks, name: str) -> onnx.ModelProto:
    """Return the graph `name`, traced in FP16, which has the casts that both precisions need."""
    variable_module = {"generator": networks.generator, "patchcore": networks.fusion}.get(name)
    key = name, networks.channels, networks.spec, type(variable_module)
    if key not in _traced_graphs:
        input_names, output_names = GRAPHS[name]
        shapes = compute_tensor_shapes(EXAMPLE_BATCH_SIZE, networks.channels, EXAMPLE_HEIGHT_PX, EXAMPLE_WIDTH_PX)
        inputs = {input_name: torch.zeros(shapes[input_name]) for input_name in input_names}
        model = trace_module(build_graphs(networks, half=True)[name], inputs, output_names, DYNAMIC_AXES)
        for port in (*model.graph.input, *model.graph.output):
            # The exporter's names are arbitrary, and TensorRT requires dimensions of one name to be equal.
            suffix = "" if port.name in ("frame", "reference") else f"_{port.name}"
            for axis, dimension_name in zip(DYNAMIC_AXES, ("batch", f"height{suffix}", f"width{suffix}"), strict=True):
                port.type.tensor_type.shape.dim[axis].dim_param = dimension_name
        _traced_graphs[key] = model
    return _traced_graphs[key]


def export_float(networks: Networks, directory: Path, variant: str = "fp32") -> dict[str, Path]:
    files = {name: directory / get_graph_file_name(name, variant) for name in GRAPHS}
    for name, module in build_graphs(networks, half=variant == "fp16").items():
        onnx.save(bind_weights(_get_traced_graph(networks, name), module), files[name])
    return files


def export_int8(networks: Networks, directory: Path, samples: Sequence[CalibrationSample]) -> None:
    """Quantise the FP32 graphs in `directory`, with activation ranges from `samples`, which should include defects.

    `directory` must contain the probes, which decide whether the stems and heads stay in FP32.
    """
    graphs = build_graphs(networks)
    graph_inputs = [{"frame": sample.pixels, "reference": sample.captured_reference} for sample in samples]
    sample_tensors = [
        run_graphs(graphs, {key: to_tensor([image]).contiguous() for key, image in images.items() if image is not None})
        for images in graph_inputs
    ]
    sources = {name: directory / get_graph_file_name(name, "fp32") for name in GRAPHS}
    statistics = {
        name: measure_inputs(
            sources[name], [{key: tensors[key].numpy() for key in inputs} for tensors in sample_tensors]
        )
        for name, (inputs, _) in GRAPHS.items()
    }
    for outer_layers in (True, False):
        for name, source in sources.items():
            quantise_graph(source, directory / get_graph_file_name(name, "int8"), statistics[name], outer_layers)
        if outer_layers and _compute_probe_error(directory, list(GRAPHS)) <= MAX_OUTER_LAYER_ERROR:
            break


def _compute_probe_error(directory: Path, int8_graphs: Sequence[str]) -> float:
    files = {name: directory / get_graph_file_name(name, "int8" if name in int8_graphs else "fp32") for name in GRAPHS}
    return validation.compute_probe_error(OpenVinoBackend(files), directory)


def revert_inaccurate_int8_graphs(directory: Path) -> list[str]:
    """Replace INT8 graphs that change the probe scores too much with FP32 ones. Return the names that stay INT8."""
    int8_graphs = list(GRAPHS)
    compute_own_error = cache(lambda name: _compute_probe_error(directory, [name]))
    # The factor 0.8 is a margin for other CPUs, which round differently. If the last INT8 graph still exceeds the
    # tolerance, inspection falls back to FP32.
    while len(int8_graphs) > 1 and _compute_probe_error(directory, int8_graphs) > 0.8 * validation.TOLERANCE["int8"]:
        int8_graphs.remove(worst_graph := max(int8_graphs, key=compute_own_error))
        shutil.copyfile(
            directory / get_graph_file_name(worst_graph, "fp32"), directory / get_graph_file_name(worst_graph, "int8")
        )
    return int8_graphs
