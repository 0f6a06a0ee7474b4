"""Inspects and copies the nodes of an OpenVINO model."""

from collections.abc import Sequence

import numpy as np
import openvino as ov
from openvino.utils.node_factory import NodeFactory

VECTOR_CHANNELS = 16  # float32 lanes of an AVX-512 register

ELEMENTWISE_TYPES = frozenset(
    {"Abs", "Exp", "Log", "Negative", "Relu", "SoftPlus", "Sqrt", "Convert", "FakeQuantize"}
    | {"Add", "Subtract", "Multiply", "Divide", "Power", "Minimum", "Maximum", "Greater", "Select"}
)


def get_type(value: ov.Output) -> str:
    """Return the type of the node that computes `value`."""
    return value.get_node().get_type_name()


def get_source(value: ov.Output, index: int = 0) -> ov.Output:
    """Return input `index` of the node that computes `value`."""
    return value.get_node().input_value(index)


def get_constant(value: ov.Output) -> np.ndarray:
    return value.get_node().get_data()


def get_channel_count(value: ov.Output) -> int:
    return value.partial_shape[1].get_length()


def is_image(value: ov.Output) -> bool:
    """Return whether `value` is a (B, C, H, W) tensor, and not a scalar or a per-channel constant."""
    return value.partial_shape.rank == 4 and value.partial_shape[2] != 1


def get_axis(node: ov.Node) -> int | None:
    """Return the one axis along which `node` concatenates, splits, slices or reduces, or None."""
    if (type_name := node.get_type_name()) == "Concat":
        return node.get_attributes()["axis"]
    input_index = 4 if type_name == "Slice" else 1 if type_name == "Split" or type_name.startswith("Reduce") else None
    if input_index is None or get_type(axes := node.input_value(input_index)) != "Constant":
        return None
    return get_constant(axes).item() if get_constant(axes).size == 1 else None


def copy_node(node: ov.Node, inputs: Sequence[ov.Output], **attributes: object) -> ov.Node:
    """Return a node of the same type as `node`, with other `inputs` and overridden `attributes`."""
    factory = NodeFactory(node.get_type_info().version_id)
    return factory.create(node.get_type_name(), list(inputs), node.get_attributes() | attributes)
