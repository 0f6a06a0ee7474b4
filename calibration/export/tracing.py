"""Converts torch modules to ONNX with torch's dynamo exporter."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnxscript.optimizer
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

OPSET = 19
MAX_FOLDED_ELEMENTS = 1 << 24  # large enough that every expression of weights becomes a constant


def trace_module(
    module: nn.Module, inputs: Mapping[str, Tensor], output_names: Sequence[str], dynamic_axes: Sequence[int]
) -> onnx.ModelProto:
    """Return the unoptimised graph of `module`, in which the weights are initialisers named by their state-dict keys.

    The graph depends only on the architecture, so `bind_weights` can reuse it. Tracing takes seconds.
    """
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision is not installed
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=output_names,
            dynamic_shapes=[dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC) for _ in inputs],
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    del model.graph.value_info[:]  # the weights that are bound later may have another dtype or bank size
    return model


def bind_weights(traced_model: onnx.ModelProto, module: nn.Module) -> onnx.ModelProto:
    """Return an optimised copy of `traced_model` with the weights of `module`, and without any source path.

    If `module` has no FP16 weights, the FP16 casts and constants of `traced_model` become FP32.
    """
    model, weights = onnx.ModelProto(), module.state_dict()
    model.CopyFrom(traced_model)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(weights[tensor.name].cpu().numpy(), tensor.name))
    if all(weight.dtype != torch.float16 for weight in weights.values()):
        _convert_to_fp32(model.graph)
    model = onnxscript.optimizer.optimize(
        model, input_size_limit=MAX_FOLDED_ELEMENTS, output_size_limit=MAX_FOLDED_ELEMENTS
    )
    graph = model.graph
    del graph.value_info[:]
    items: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for item in items:
        item.ClearField("metadata_props")
        item.ClearField("doc_string")
    return model


def _convert_to_fp32(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
            elif attribute.t.data_type == TensorProto.FLOAT16:
                values = numpy_helper.to_array(attribute.t).astype("float32")
                attribute.CopyFrom(helper.make_attribute(attribute.name, numpy_helper.from_array(values)))
