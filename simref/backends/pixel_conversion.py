"""The graph that converts integer pixels to a recipe's `frame` tensor on the GPU, so that uploads are not float32.

TensorRT has no uint16, so a value is uploaded as its N bytes, least significant first, with a weight for each.
"""

from pathlib import Path

import numpy as np

from simref.recipe.graph_spec import GRAPHS, compute_tensor_shapes

MAX_VALUE_BYTES = 2
CONVERSION_GRAPH = "conversion"
CONVERSION_GRAPH_PATH = Path(__file__).with_name("conversion.onnx")  # test_pixel_conversion.py has it as text
#   pixels (B, H, W, C, N), uint8          byte_weights (B, 1, 1, 1, N), float32
DEVICE_GRAPHS = {CONVERSION_GRAPH: (("pixels", "byte_weights"), ("frame",)), **GRAPHS}

DeviceShapes = dict[str, tuple[int, ...]]


def compute_device_shapes(
    batch_size: int, channel_count: int, height: int, width: int, value_bytes: int
) -> DeviceShapes:
    """Return the shapes of all the tensors of DEVICE_GRAPHS."""
    return {
        "pixels": (batch_size, height, width, channel_count, value_bytes),
        "byte_weights": (batch_size, 1, 1, 1, value_bytes),
        **compute_tensor_shapes(batch_size, channel_count, height, width),
    }


def get_tensor_dtype(name: str) -> np.dtype:
    return np.dtype(np.uint8 if name == "pixels" else np.float32)
