"""INT8 copies of the graphs for OpenVINO, as Q/DQ nodes around the convolutional trunks.

A trunk's *outer* layers are its stem and heads. Training keeps their weights in FP32, so quantising them is optional.
"""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper
from torch import nn

from simref.backends.openvino import FP32_CONFIG, get_core

# Layers are identified by their kernels' state-dict keys, which are part of the recipe format.
TRUNK_KERNEL_PATTERN = re.compile(r".*\.(unet|backbone)\..*\.weight")
OUTER_LAYER_SUFFIXES = ("head", "stem")

MAX_WEIGHT_LEVEL = 63  # without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights overflow
MOMENT_SAMPLE_STRIDE = 3
MOMENT_DAMPING = 1e-3  # relative to the mean of the diagonal


@dataclass(frozen=True, slots=True, eq=False)
class InputStatistics:
    """Describes the inputs of a graph's trunk layers."""

    ranges: dict[str, tuple[float, float]]  # (min, max), by tensor name
    moments: dict[str, np.ndarray]  # the second moments of each outer layer's input windows, by kernel name


def _quantise_kernel(kernel: np.ndarray, moments: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the int8 levels of `kernel`, and the scale of each output channel.

    With the input's second `moments`, the weights that are not yet rounded compensate each rounding error (GPTQ).
    """
    scale = np.maximum(np.abs(kernel).max((1, 2, 3)), 1e-8) / np.float32(MAX_WEIGHT_LEVEL)
    levels = (kernel / scale[:, None, None, None]).reshape(len(kernel), -1)
    if moments is not None:
        damping = (MOMENT_DAMPING * moments.diagonal().mean() + 1e-12) * np.eye(len(moments))
        factor = np.linalg.cholesky(np.linalg.inv(moments + damping), upper=True)
        for index, row in enumerate(factor):
            errors = levels[:, index] - levels[:, index].round().clip(-MAX_WEIGHT_LEVEL, MAX_WEIGHT_LEVEL)
            levels -= np.outer(errors, row / row[index])
    return levels.round().astype(np.int8).reshape(kernel.shape), scale


def round_weights(network: nn.Module) -> None:
    """Round a trunk's inner weights to their INT8 values, so that everything fitted later holds in both precisions."""
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d) and not name.endswith(OUTER_LAYER_SUFFIXES):
            levels, scale = _quantise_kernel(layer.weight.detach().numpy())
            layer.weight.data = torch.from_numpy(levels * scale[:, None, None, None]).contiguous()


def _is_outer_layer(node: onnx.NodeProto) -> bool:
    return node.op_type == "Conv" and node.input[1].removesuffix(".weight").endswith(OUTER_LAYER_SUFFIXES)


def _list_trunk_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the nodes that do nearly all the computation. The projection, distances and fusion stay in FP32."""
    convolutions = [
        node for node in model.graph.node if node.op_type == "Conv" and TRUNK_KERNEL_PATTERN.fullmatch(node.input[1])
    ]
    input_names = {node.input[0] for node in convolutions}
    return convolutions + [
        node for node in model.graph.node if node.op_type == "MaxPool" and node.output[0] in input_names
    ]


def measure_inputs(path: Path, samples: Sequence[dict[str, np.ndarray]]) -> InputStatistics:
    """Run the graph at `path` on `samples`. The ranges are not clipped, which would attenuate defects."""
    model = onnx.load(path)
    trunk_nodes, kernel_sizes = (
        _list_trunk_nodes(model),
        {tensor.name: tensor.dims[2:] for tensor in model.graph.initializer},
    )
    ranges = {node.input[0]: (np.inf, -np.inf) for node in trunk_nodes}
    moments: dict[str, np.ndarray] = {}
    model.graph.output.extend(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in ranges)
    compiled = get_core().compile_model(get_core().read_model(model.SerializeToString()), "CPU", FP32_CONFIG)
    for outputs in map(compiled, samples):
        for name, (low, high) in ranges.items():
            ranges[name] = min(low, float(outputs[name].min())), max(high, float(outputs[name].max()))
        for input_name, kernel_name, *_ in (node.input for node in trunk_nodes if _is_outer_layer(node)):
            sample_moments = _compute_moments(outputs[input_name][0], tuple(kernel_sizes[kernel_name]))
            moments[kernel_name] = moments.get(kernel_name, 0) + sample_moments
    return InputStatistics(ranges, moments)


def _compute_moments(image: np.ndarray, window_shape: tuple[int, ...]) -> np.ndarray:
    windows = sliding_window_view(image, window_shape, (1, 2))[:, ::MOMENT_SAMPLE_STRIDE, ::MOMENT_SAMPLE_STRIDE]
    columns = windows.transpose(0, 3, 4, 1, 2).reshape(-1, windows.shape[1] * windows.shape[2]).astype(np.float64)
    return columns @ columns.T


def quantise_graph(source_path: Path, target_path: Path, statistics: InputStatistics, outer_layers: bool) -> None:
    """Write an INT8 copy of the graph at `source_path`. Non-negative tensors use uint8, which doubles their levels."""
    model = onnx.load(source_path)
    graph = model.graph
    trunk_nodes = [node for node in _list_trunk_nodes(model) if outer_layers or not _is_outer_layer(node)]
    ranges = {node.input[0]: statistics.ranges[node.input[0]] for node in trunk_nodes}
    kernel_names = {node.input[1] for node in trunk_nodes if node.op_type == "Conv"}
    stems = [node for node in graph.node if node.op_type == "Conv" and node.input[1].endswith("stem.weight")]
    stem_inputs, stem_sums = {node.input[0] for node in stems}, {node.output[0] for node in stems}
    stem_outputs = {node.output[0] for node in graph.node if node.op_type == "Relu" and node.input[0] in stem_sums}
    nodes = []

    def add_constant(name: str, value: np.ndarray) -> str:
        graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    for tensor in [tensor for tensor in graph.initializer if tensor.name in kernel_names]:
        name, kernel = tensor.name, numpy_helper.to_array(tensor)
        levels, scale = _quantise_kernel(kernel, statistics.moments.get(name))
        tensor.CopyFrom(numpy_helper.from_array(levels, f"{name}/levels"))
        parameter_names = [
            add_constant(f"{name}/scale", scale),
            add_constant(f"{name}/zero", np.zeros(len(scale), np.int8)),
        ]
        nodes.append(helper.make_node("DequantizeLinear", [tensor.name, *parameter_names], [name], axis=0))

    for node in map(deepcopy, graph.node):
        nodes.append(node)
        for index, name in enumerate(node.input):
            if name not in ranges or node.op_type == "Conv":
                continue
            if node.op_type == "Shape":  # otherwise OpenVINO dequantises the whole tensor to read its shape
                node.input[index] = f"{name}/levels"
            elif name in stem_inputs:  # the generator adds its correction to the exact frame
                node.input[index] = f"{name}/exact"
            elif name in stem_outputs and node.op_type == "Add" and not outer_layers:
                # After an FP32 stem, OpenVINO 2026.5 computes this sum incorrectly from the quantised tensor.
                node.input[index] = f"{name}/exact"
        if (name := node.output[0]) in ranges:
            low, high = ranges[name]
            dtype = np.int8 if low < 0 else np.uint8
            scale = np.array(max(-low, high, 1e-6) / np.iinfo(dtype).max, np.float32)
            parameter_names = [add_constant(f"{name}/scale", scale), add_constant(f"{name}/zero", np.zeros((), dtype))]
            node.output[0] = f"{name}/exact"
            nodes.append(helper.make_node("QuantizeLinear", [node.output[0], *parameter_names], [f"{name}/levels"]))
            nodes.append(helper.make_node("DequantizeLinear", [f"{name}/levels", *parameter_names], [name]))
    del graph.node[:]
    graph.node.extend(nodes)
    onnx.save(model, target_path)
