"""Computes the full- and half-resolution layers at quarter resolution, with each block of pixels as channels.

Those layers have 1 to 16 channels, which leave most of a vector register or an AMX tile idle. A *packed* tensor has
4 times the channels for each halving. An image that has been rewritten is the output of one or two DepthToSpace nodes,
and each rule moves these past one more node, until none is left between the packed layers.
"""

import itertools
from collections.abc import Callable

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from simref.backends.openvino_rewrites.nodes import (
    ELEMENTWISE_TYPES,
    copy_node,
    get_axis,
    get_channel_count,
    get_constant,
    get_source,
    get_type,
    is_image,
)

BLOCK_PX = 4
# The (y, x) position in its block of each channel that holds one original channel, by the block's side.
_OFFSETS: dict[int, list[tuple[int, int]]] = {
    1: [(0, 0)],
    2: [(0, 0), (0, 1), (1, 0), (1, 1)],
    4: [(y + 2 * outer_y, x + 2 * outer_x) for y, x, outer_y, outer_x in itertools.product((0, 1), repeat=4)],
}


def can_pack_model(model: ov.Model) -> bool:
    """Return whether `model` has a suitable static shape and INT8 stems. In FP32, a packed stem would be slower."""
    shape = model.input(0).partial_shape
    if shape.is_dynamic or any(side % (2 * BLOCK_PX) for side in list(shape.to_shape())[2:]):
        return False
    kernels = [node.input_value(1) for node in model.get_ordered_ops() if node.get_type_name() == "Convolution"]
    return not any(get_type(kernel) == "Constant" and kernel.shape[2] > 1 for kernel in kernels)


def pack_model(model: ov.Model) -> None:
    """Rewrite `model`, which must satisfy `can_pack_model`."""
    packer = _Packer(model.input(0).shape[2] // BLOCK_PX)
    for node in model.get_ordered_ops():
        packer.rewrite_node(node)


def unpack_output(output: np.ndarray) -> np.ndarray:
    """Return a copy of a model's `output` as (C, H, W). It is (1, C, H, W), or (1, h, w, C, 16) if it is packed."""
    if output.ndim == 4:
        return output[0].copy()
    _, height, width, channel_count, _ = output.shape
    blocks = output.reshape(height, width, channel_count, 2, 2, 2, 2).transpose(2, 0, 5, 3, 1, 6, 4)
    return blocks.reshape(channel_count, BLOCK_PX * height, BLOCK_PX * width)


class _Packer:
    def __init__(self, packed_height: int) -> None:
        self._packed_height = packed_height
        self._rules: dict[str, Callable[[ov.Node], ov.Output | None]] = {
            **dict.fromkeys(ELEMENTWISE_TYPES, self._pack_elementwise),
            "Convolution": self._pack_convolution,
            "AvgPool": self._pack_average_pool,
            "MaxPool": self._pack_max_pool,
            "ReduceMean": self._pack_channel_mean,
            "Interpolate": self._pack_upsampling,
            "Concat": self._pack_concatenation,
            "Slice": self._pack_slice,
        }

    def rewrite_node(self, node: ov.Node) -> None:
        if node.get_type_name() == "Parameter":
            consumers, image = node.output(0).get_target_inputs(), node.output(0)
            identity = _make_channelwise_kernel(image, np.ones((1, 1)))
            unpacked = _unpack(_convolve(image, 1, identity, BLOCK_PX, stride=1, padding=0), BLOCK_PX)
            for consumer in consumers:
                consumer.replace_source_output(unpacked)
        elif node.get_type_name() == "Result" and (packed := self._get_packed(node.input_value(0))) is not None:
            # Most tiles are clean, and their `reference` is never read. This order is the one in memory.
            channels_last = ops.transpose(packed, [0, 2, 3, 1])
            node.input(0).replace_source_output(ops.reshape(channels_last, [0, 0, 0, -1, BLOCK_PX**2], True).output(0))
        elif (rule := self._rules.get(node.get_type_name())) and (packed := rule(node)) is not None:
            node.output(0).replace(_unpack(packed, self._get_block_side(node.output(0))))

    def _get_block_side(self, image: ov.Output) -> int:
        return max(image.shape[2] // self._packed_height, 1)

    def _get_packed(self, value: ov.Output) -> ov.Output | None:
        """Return the packed form of `value`, or None if it has none."""
        packed = None
        while get_type(value) == "DepthToSpace":
            packed = value = get_source(value)
        return packed if packed is not None and packed.shape[2] == self._packed_height else None

    def _pack_elementwise(self, node: ov.Node) -> ov.Output | None:
        images = [value for value in node.input_values() if is_image(value)]
        if not images or any(self._get_packed(image) is None for image in images):
            return None
        repeat_count = self._get_block_side(images[0]) ** 2
        inputs = [
            self._get_packed(value) if is_image(value) else _repeat_constant(value, repeat_count, axis=1)
            for value in node.input_values()
        ]
        return copy_node(node, inputs).output(0)

    def _pack_convolution(self, node: ov.Node) -> ov.Output | None:
        attributes = node.get_attributes()
        return self._apply_kernel(node, node.input_value(0), node.input_value(1), attributes)

    def _pack_average_pool(self, node: ov.Node) -> ov.Output | None:
        image, attributes = node.input_value(0), node.get_attributes()
        if get_type(image) == "Pad":  # `bin_pixels` reads its padding only at an odd size
            image = get_source(image)
        if attributes["exclude-pad"]:
            return None
        kernel = _make_channelwise_kernel(image, np.ones(attributes["kernel"]) / np.prod(attributes["kernel"]))
        return self._apply_kernel(node, image, kernel, attributes)

    def _pack_channel_mean(self, node: ov.Node) -> ov.Output | None:
        image = node.input_value(0)
        if (channel_count := get_channel_count(image)) == 1:
            return self._get_packed(image)
        kernel = ops.constant(np.full((1, channel_count, 1, 1), 1 / channel_count, np.float32)).output(0)
        return self._apply_kernel(node, image, kernel, {"strides": [1], "pads_begin": [0]})

    def _apply_kernel(self, node: ov.Node, image: ov.Output, kernel: ov.Output, attributes: dict) -> ov.Output | None:
        if (packed := self._get_packed(image)) is None:
            return None
        input_side, output_side = self._get_block_side(image), self._get_block_side(node.output(0))
        return _convolve(packed, input_side, kernel, output_side, attributes["strides"][0], attributes["pads_begin"][0])

    def _pack_max_pool(self, node: ov.Node) -> ov.Output | None:
        """Pool the packed tensor first, then the few pixels that remain in each block."""
        attributes, side = node.get_attributes(), self._get_block_side(node.input_value(0))
        size = attributes["kernel"][0]
        if (
            (packed := self._get_packed(node.input_value(0))) is None
            or attributes["strides"][0] != size
            or size <= side
        ):
            return None
        pooled = copy_node(node, [packed], kernel=[size // side] * 2, strides=[size // side] * 2).output(0)
        channel_count, (height, width) = get_channel_count(node.output(0)), list(pooled.shape)[2:]
        blocks = ops.reshape(pooled, [channel_count, side**2, height * width], False)
        return ops.reshape(ops.reduce_max(blocks, [1]), [1, channel_count, height, width], False).output(0)

    def _pack_upsampling(self, node: ov.Node) -> ov.Output | None:
        """Doubling the output of a convolution is the same as repeating its kernel for each pixel of the block."""
        image = node.input_value(0)
        if not (image.shape[2] == self._packed_height and self._get_block_side(node.output(0)) == 2):
            return None
        if get_type(image) != "Add" or get_type(products := get_source(image)) != "Convolution":
            return None
        kernel = _transform_kernel(get_source(products, 1), lambda values: values.repeat(4, 0), 4)
        convolution = copy_node(products.get_node(), [get_source(products), kernel])
        return ops.add(convolution, _repeat_constant(get_source(image, 1), 4, axis=1)).output(0)

    def _pack_concatenation(self, node: ov.Node) -> ov.Output | None:
        parts = [self._get_packed(value) for value in node.input_values()]
        if get_axis(node) != 1 or any(part is None for part in parts):
            return None
        return copy_node(node, parts).output(0)

    def _pack_slice(self, node: ov.Node) -> ov.Output | None:
        if (packed := self._get_packed(node.input_value(0))) is None:
            return None
        if node.input_value(0).shape == node.output(0).shape:  # `crop_like` crops only at an odd size
            return packed
        if get_axis(node) == 1 and get_type(packed) == "Concat":
            start = get_constant(node.input_value(1)).item() * self._get_block_side(node.output(0)) ** 2
            for part in packed.get_node().input_values():
                if start == 0 and np.prod(part.shape) == np.prod(node.output(0).shape):
                    return part
                start -= get_channel_count(part)
        return None


def _unpack(packed: ov.Output, block_side: int) -> ov.Output:
    if block_side == 1:
        return packed
    return _unpack(ops.depth_to_space(packed, "depth_first", 2).output(0), block_side // 2)


def _make_channelwise_kernel(image: ov.Output, window: np.ndarray) -> ov.Output:
    return ops.constant(np.multiply.outer(np.eye(get_channel_count(image)), window).astype(np.float32)).output(0)


def _repeat_constant(value: ov.Output, repeat_count: int, axis: int) -> ov.Output:
    if len(value.shape) != 4 or value.shape[axis] == 1:
        return value
    return ops.gather(value, np.arange(value.shape[axis]).repeat(repeat_count), axis).output(0)


def _transform_kernel(kernel: ov.Output, transform: Callable[[np.ndarray], np.ndarray], repeat_count: int) -> ov.Output:
    """Apply `transform` to the stored values of `kernel`, and repeat each output channel's dequantisation, if any."""
    if get_type(kernel) == "Constant":
        return ops.constant(transform(get_constant(kernel))).output(0)
    if get_type(kernel) == "Subtract":  # the zero points are 0, and OpenVINO would not fold repeated ones
        return _transform_kernel(get_source(kernel), transform, repeat_count)
    values, *parameters = kernel.get_node().input_values()
    repeated_parameters = [_repeat_constant(parameter, repeat_count, axis=0) for parameter in parameters]
    inputs = [_transform_kernel(values, transform, repeat_count), *repeated_parameters]
    return copy_node(kernel.get_node(), inputs).output(0)


def _convolve(
    packed: ov.Output, input_side: int, kernel: ov.Output, output_side: int, stride: int, padding: int
) -> ov.Output:
    """Convolve the image that `packed` holds in blocks of `input_side`, and return it in blocks of `output_side`."""
    kernel_size = kernel.shape[2]
    first_tap, last_tap = -padding // input_side, (stride * (output_side - 1) - padding + kernel_size - 1) // input_side
    tap_count, input_offsets, output_offsets = last_tap - first_tap + 1, _OFFSETS[input_side], _OFFSETS[output_side]

    def pack_kernel(values: np.ndarray) -> np.ndarray:
        shape = len(values), len(output_offsets), values.shape[1], len(input_offsets), tap_count, tap_count
        packed_values = np.zeros(shape, values.dtype)
        for output_index, (output_y, output_x) in enumerate(output_offsets):
            for y, x in np.ndindex(kernel_size, kernel_size):
                tap_y, input_y = divmod(stride * output_y + y - padding, input_side)
                tap_x, input_x = divmod(stride * output_x + x - padding, input_side)
                input_index = input_offsets.index((input_y, input_x))
                packed_values[:, output_index, :, input_index, tap_y - first_tap, tap_x - first_tap] = values[..., y, x]
        return packed_values.reshape(shape[0] * shape[1], shape[2] * shape[3], tap_count, tap_count)

    packed_stride = stride * output_side // input_side
    return ops.convolution(
        packed,
        _transform_kernel(kernel, pack_kernel, len(output_offsets)),
        strides=[packed_stride] * 2,
        pads_begin=[-first_tap] * 2,
        pads_end=[max(last_tap + 1 - packed_stride, 0)] * 2,
        dilations=[1, 1],
    ).output(0)
