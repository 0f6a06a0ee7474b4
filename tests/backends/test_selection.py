import logging
import os
import subprocess
import sys

import fakes
import pytest
import torch
from msgspec.structs import replace

from simref.backends import selection
from simref.backends.cuda_streams import StreamBackend
from simref.backends.selection import open_backend, select_backend
from simref.core.errors import BackendError
from simref.trt_builders.library import Gpu


@pytest.fixture
def gpu_host(monkeypatch, tmp_path):
    fakes.install_fake_gpu(monkeypatch, tmp_path)


def inject_score_error(monkeypatch, *precisions):
    """Make the GPU's scores 20% too high at these precisions."""
    run = StreamBackend._run_from_profile

    def run_with_error(backend, profile, tiles):
        gain = 1.2 if backend.precision in precisions else 1
        return [replace(outputs, cells=outputs.cells * gain) for outputs in run(backend, profile, tiles)]

    monkeypatch.setattr(StreamBackend, "_run_from_profile", run_with_error)


def test_auto_without_a_gpu_selects_openvino_and_imports_no_gpu_library(recipe_path):
    script = (
        "import sys, simref; print(simref.Inspector(sys.argv[1]).backend.name,"
        "*{'torch', 'tensorrt', 'tensorrt_rtx', 'pycuda'} & sys.modules.keys())"
    )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output([sys.executable, "-c", script, recipe_path], env=environment).strip() == b"openvino"


def test_auto_prefers_tensorrt_then_torch_on_cuda_then_openvino(gpu_host, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert select_backend("auto").name == "tensorrt"
    monkeypatch.setitem(sys.modules, "pycuda", None)
    assert (select_backend("auto").name, select_backend("auto").device) == ("torch", fakes.GPU.name)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert select_backend("auto").name == "openvino"
    assert f"{fakes.GPU.name} is unused, because pycuda is not installed" in caplog.text


def test_select_backend_rejects_tensorrt_rtx_for_an_unsupported_gpu(gpu_host, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", fakes.runtime)
    assert select_backend("tensorrt").name == "tensorrt"
    monkeypatch.setattr(selection, "find_gpu", lambda: Gpu("H100", (9, 0)))
    with pytest.raises(BackendError, match=r"TensorRT for H100 is not installed.*pip install"):
        select_backend("tensorrt")


def test_requested_backend_never_falls_back(monkeypatch):
    monkeypatch.setattr(selection, "find_gpu", lambda: None)
    with pytest.raises(BackendError, match="needs an NVIDIA GPU"):
        select_backend("tensorrt")


def test_auto_raises_on_a_broken_installation(gpu_host, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    with pytest.raises(BackendError, match="pycuda is installed but cannot be imported"):
        select_backend("auto")


def test_open_backend_falls_back_to_a_higher_precision_and_logs_it(gpu_host, recipe, monkeypatch, caplog):
    inject_score_error(monkeypatch, "fp16")
    with caplog.at_level(logging.INFO, "simref"):
        assert open_backend(recipe).precision == "fp32"
    assert "tensorrt disagrees with the probes" in caplog.text
    assert f"runs on tensorrt in fp32 on {fakes.GPU.name}: a GPU and TensorRT are available" in caplog.text


def test_open_backend_rejects_a_requested_precision_that_fails_validation(gpu_host, recipe, monkeypatch):
    inject_score_error(monkeypatch, "fp16")
    with pytest.raises(BackendError, match=r"disagrees.*in fp16.*another precision"):
        open_backend(recipe, "tensorrt", "fp16")


def test_open_backend_raises_if_every_precision_fails_validation(gpu_host, recipe, monkeypatch):
    inject_score_error(monkeypatch, "fp16", "fp32")
    with pytest.raises(BackendError, match=r"tensorrt disagrees.*in fp16.*in fp32"):
        open_backend(recipe)


@pytest.mark.parametrize(
    ("name", "precision", "expected_choices"),
    [("openvino", "fp16", "int8, fp32"), ("tensorrt", "int8", "fp16, fp32"), ("tpu", None, "auto")],
)
def test_open_backend_lists_the_choices_for_an_unsupported_name_or_precision(
    gpu_host, recipe, name, precision, expected_choices
):
    with pytest.raises(BackendError, match=f"choose from {expected_choices}"):
        open_backend(recipe, name, precision)
