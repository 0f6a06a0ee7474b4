import onnx.parser
import pytest

from simref.trt_builders.library import TensorRtLibrary


@pytest.fixture
def library(monkeypatch, tmp_path):
    """The real TensorRT for RTX, building without a GPU."""
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setenv("SIMREF_CACHE", str(tmp_path / "cache"))
    return TensorRtLibrary(None)


@pytest.fixture
def write_graph(tmp_path):
    """Return a function that writes a graph from `x` to `y`, given its body in ONNX's text format."""

    def write_onnx_file(body="y = Relu(x)"):
        text = f'<ir_version: 9, opset_import: ["": 18]> g (float[B, 4] x) => (float[B, 4] y) {{ {body} }}'
        onnx.save(onnx.parser.parse_model(text), tmp_path / "graph.onnx")
        return tmp_path / "graph.onnx"

    return write_onnx_file


@pytest.fixture
def profiles():
    return [{"x": ((1, 4), (2, 4), (8, 4))}]
