import sys

import pytest

from simref.trt_builders.builder import build_engine
from simref.trt_builders.library import EngineError, Gpu, TensorRtLibrary


def test_build_engine_reports_the_parser_error_for_an_unknown_operator(library, write_graph, profiles):
    with pytest.raises(EngineError, match=r"(?s)cannot parse .*graph\.onnx.*Frobnicate"):
        build_engine(library, write_graph("y = Frobnicate(x)"), profiles)


def test_build_engine_rejects_mixed_precision_operands(library, write_graph, profiles):
    with pytest.raises(EngineError, match=r"(?is)half.*float|float.*half"):
        build_engine(library, write_graph("h = Cast <to = 10> (x)  y = Add(x, h)"), profiles)


def test_build_engine_reports_logged_errors_on_failure(library, write_graph):
    with pytest.raises(EngineError, match=r"(?s)cannot build .*profile"):
        build_engine(library, write_graph(), [])


def test_library_builds_a_separate_engine_for_turing(library, write_graph, profiles, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    turing, ada = TensorRtLibrary(Gpu("T4", (7, 5))), TensorRtLibrary(Gpu("L4", (8, 9)))
    assert turing.target != ada.target == library.target
    assert build_engine(turing, write_graph(), profiles)


def test_library_recommends_tensorrt_rtx_without_a_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    with pytest.raises(EngineError, match="pip install tensorrt-rtx"):
        TensorRtLibrary(None)
