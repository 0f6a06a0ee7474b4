"""Selects the rewrites for a model."""

import openvino as ov
from openvino import opset13 as ops

from simref.backends.openvino_rewrites.bank_search import split_bank_search
from simref.backends.openvino_rewrites.flattening import flatten_narrow_operations
from simref.backends.openvino_rewrites.nodes import get_type
from simref.backends.openvino_rewrites.space_to_depth import can_pack_model, pack_model


def rewrite_model(model: ov.Model, allow_packing: bool) -> ov.Model:
    """Modify and return `model`. Read its outputs with `unpack_output`."""
    if any(node.get_output_partial_shape(0).rank == 3 for node in model.get_ordered_ops()):
        return model  # older releases exported their graphs with the flattening and the chunks in place
    if allow_packing and can_pack_model(model):
        pack_model(model)
    split_bank_search(model)
    _expand_powers(model)
    flatten_narrow_operations(model)
    model.validate_nodes_and_infer_types()
    return model


def _expand_powers(model: ov.Model) -> None:
    """Replace the fusion's powers, whose bases are positive. OpenVINO vectorises only a scalar exponent."""
    for node in model.get_ordered_ops():
        if node.get_type_name() == "Power":
            base, exponent = node.input_values()
            if get_type(exponent) == "Constant" and len(exponent.shape) == 4:
                node.output(0).replace(ops.exp(ops.multiply(ops.log(base), exponent)).output(0))
