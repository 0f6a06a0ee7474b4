"""Flattens narrow tensors around per-pixel operations.

Next to a convolution, OpenVINO makes the channel axis the innermost loop, which is 20 times slower with few channels.
A (B, C, H·W) tensor keeps its planar layout.
"""

import openvino as ov
from openvino import opset13 as ops

from simref.backends.openvino_rewrites.nodes import (
    ELEMENTWISE_TYPES,
    VECTOR_CHANNELS,
    copy_node,
    get_axis,
    get_channel_count,
    get_source,
    get_type,
    is_image,
)


def flatten_narrow_operations(model: ov.Model) -> None:
    for node in model.get_ordered_ops():
        if _is_narrow_pointwise(node):
            flattened = copy_node(node, [_flatten(value) for value in node.input_values()])
            image = next(filter(is_image, node.input_values()))
            for output, replacement in zip(node.outputs(), flattened.outputs(), strict=True):
                output.replace(_unflatten(replacement, _get_size(image), get_channel_count(output)))


def _is_narrow_pointwise(node: ov.Node) -> bool:
    if node.get_type_name() not in ELEMENTWISE_TYPES and get_axis(node) != 1:
        return False
    images = [value for value in node.input_values() if is_image(value)]
    return (
        bool(images)
        and all(get_channel_count(value) < VECTOR_CHANNELS for value in images)
        and not any(map(_is_constant_or_convolved, images))
    )


def _is_constant_or_convolved(value: ov.Output) -> bool:
    """Return whether `value` is a kernel, or lacks its bias, which OpenVINO fuses into the convolution."""
    while get_type(value) in ELEMENTWISE_TYPES and get_type(get_source(value)) != "Convolution":
        value = next(filter(is_image, value.get_node().input_values()))
    return get_type(value) in ("Constant", "Convolution")


def _is_unflattened(value: ov.Output) -> bool:
    return get_type(value) == "Reshape" and get_source(value).partial_shape.rank == 3


def _get_size(image: ov.Output) -> ov.Output:
    """Return [H, W], without forcing an unflattened `image` to be computed."""
    if _is_unflattened(image):
        return get_source(get_source(image, 1), 1)
    return ops.gather(ops.shape_of(image), [2, 3], 0).output(0)


def _flatten(value: ov.Output) -> ov.Output:
    if value.partial_shape.rank != 4:
        return value
    if _is_unflattened(value):
        return get_source(value)
    return ops.reshape(value, [0, get_channel_count(value), -1], True).output(0)


def _unflatten(value: ov.Output, size: ov.Output, channel_count: int) -> ov.Output:
    # With a channel count that is not a constant, pooling would get a slow layout. A 0 copies the batch size.
    return ops.reshape(value, ops.concat([ops.constant([0, channel_count], ov.Type.i64), size], 0), True).output(0)
