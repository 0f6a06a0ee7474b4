import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch

from simref.backends.pixel_conversion import CONVERSION_GRAPH_PATH
from simref.backends.torch_cuda import convert_pixels

# To regenerate the file: onnx.save(onnx.parser.parse_model(GRAPH_TEXT), CONVERSION_GRAPH_PATH)
GRAPH_TEXT = """
<ir_version: 9, opset_import: ["": 19]>
conversion (uint8[B, H, W, C, N] pixels, float[B, 1, 1, 1, N] byte_weights) => (float[B, C, H, W] frame)
<int64[1] byte_axis = {4}> {
    byte_values = Cast <to = 1> (pixels)
    terms = Mul(byte_values, byte_weights)
    values = ReduceSum <keepdims = 0> (terms, byte_axis)
    frame = Transpose <perm = [0, 3, 1, 2]> (values)
}
"""


def test_conversion_graph_file_matches_its_text():
    assert onnx.printer.to_text(onnx.load(CONVERSION_GRAPH_PATH)) == onnx.printer.to_text(
        onnx.parser.parse_model(GRAPH_TEXT)
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_conversion_scales_each_tile_in_onnx_and_in_torch(dtype):
    values = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(2, 5, 7, 3), dtype=dtype, endpoint=True)
    scales = np.float32([1 / 255, 1 / 4095]).reshape(2, 1, 1, 1)
    inputs = {
        "pixels": values[..., None].view(np.uint8),
        "byte_weights": scales[..., None] * np.float32([1, 256][: values.itemsize]),
    }

    (onnx_frame,) = onnxruntime.InferenceSession(CONVERSION_GRAPH_PATH).run(None, inputs)
    torch_frame = convert_pixels(*map(torch.from_numpy, inputs.values()))

    for frame in (onnx_frame, torch_frame):
        np.testing.assert_allclose(frame, (values * scales).transpose(0, 3, 1, 2), rtol=1e-6)
