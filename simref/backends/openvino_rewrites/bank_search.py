"""Searches PatchCore's bank in chunks, so that the distances stay in the CPU cache."""

from functools import reduce

import openvino as ov
from openvino import opset13 as ops

from simref.backends.openvino_rewrites.nodes import copy_node, get_channel_count, get_source, get_type

CHUNK_SIZE = 256  # bank entries


def split_bank_search(model: ov.Model) -> None:
    """Replace min(convolution + bias) over all channels with the minimum of that over chunks of channels."""
    for node in model.get_ordered_ops():
        if node.get_type_name() != "ReduceMin" or get_type(distances := node.input_value(0)) != "Add":
            continue
        convolution, bias = get_source(distances).get_node(), get_source(distances, 1)
        minima = []
        for start in range(0, get_channel_count(distances), CHUNK_SIZE):
            kernel_chunk, bias_chunk = (
                ops.slice(value, [start], [start + CHUNK_SIZE], [1], [axis]).output(0)
                for value, axis in ((convolution.input_value(1), 0), (bias, 1))
            )
            chunk = ops.add(copy_node(convolution, [convolution.input_value(0), kernel_chunk]), bias_chunk)
            minima.append(copy_node(node, [chunk.output(0), node.input_value(1)]))
        node.output(0).replace(reduce(ops.minimum, minima).output(0))
