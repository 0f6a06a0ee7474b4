"""Counts each graph's multiply-adds, and compares its speed on one core with that core's peak."""

import time

import numpy as np
import openvino as ov
import torch
from openvino import opset13 as ops
from torch.utils.flop_counter import FlopCounterMode

from simref.backends.openvino import FP32_CONFIG, STATIC_SHAPE_CONFIG, get_core
from simref.networks.graphs import load_graphs
from simref.recipe.graph_spec import GRAPHS
from simref.recipe.manifest import Recipe

SINGLE_CORE_CONFIG = {"INFERENCE_NUM_THREADS": 1, **FP32_CONFIG, **STATIC_SHAPE_CONFIG}


def time_model(model: ov.Model, inputs: list[np.ndarray], duration_s: float) -> float:
    """Return the median inference time of `model` on one core, in seconds."""
    model.reshape({index: list(array.shape) for index, array in enumerate(inputs)})
    request = get_core().compile_model(model, "CPU", SINGLE_CORE_CONFIG).create_infer_request()
    timestamps = [time.perf_counter()]
    while len(timestamps) < 4 or timestamps[-1] - timestamps[0] < duration_s:
        request.infer(inputs, share_inputs=True, share_outputs=True)
        timestamps.append(time.perf_counter())
    return float(np.median(np.diff(timestamps)))


def measure_peak_rate(duration_s: float) -> float:
    """Return the multiply-adds per second of a chain of wide INT8 convolutions: OpenVINO's peak on this core."""
    layer_count, width, side, rng = 8, 256, 32, np.random.default_rng(0)
    x = parameter = ops.parameter([1, width, side, side], np.float32)
    for _ in range(layer_count):
        low, high = np.float32(0), np.float32(4)
        weights = ops.convert(ops.constant(rng.integers(-63, 64, (width, width, 3, 3), np.int8)), np.float32)
        kernel = ops.multiply(weights, np.full((width, 1, 1, 1), 1e-3, np.float32))
        x = ops.relu(ops.convolution(ops.fake_quantize(x, low, high, low, high, 256), kernel, *[[1, 1]] * 4))
    seconds = time_model(ov.Model([x], [parameter]), [rng.random((1, width, side, side), np.float32)], duration_s)
    return layer_count * 9 * (width * side) ** 2 / seconds


def build_graph_rows(recipe: Recipe, precision: str, pixels: np.ndarray, duration_s: float) -> list[list[str]]:
    modules, peak_rate, rows = load_graphs(recipe), measure_peak_rate(duration_s), []
    tensors = {"frame": torch.from_numpy(pixels / np.float32(255))[None, None]}
    for name, (inputs, outputs) in GRAPHS.items():
        with FlopCounterMode(display=False) as counter:
            tensors.update(zip(outputs, modules[name](*(tensors[key] for key in inputs)), strict=True))
        multiply_adds = counter.get_total_flops() / 2
        model = get_core().read_model(recipe.get_graph_path(name, precision))
        seconds = time_model(model, [tensors[key].contiguous().numpy() for key in inputs], duration_s)
        utilisation = f"{multiply_adds / seconds / peak_rate:.0%} of {peak_rate / 1e9:.0f} G/s"
        rows.append([name, f"{multiply_adds / 1e9:.2f} G", f"{1000 * seconds:.1f} ms", utilisation])
    return rows
