import sys
import tomllib
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

import pytest

from simref.trt_builders.library import MIN_TENSORRT_VERSION, EngineError, Gpu, TensorRtLibrary


@pytest.fixture
def load_library(monkeypatch):
    """Return a function that loads a fake `tensorrt` module of the given version."""

    def load_version(version):
        module = module_from_spec(ModuleSpec("tensorrt", None))
        module.__version__, module.ILogger = version, object
        monkeypatch.setitem(sys.modules, "tensorrt", module)
        return TensorRtLibrary(Gpu("H100", (9, 0)))

    return load_version


@pytest.mark.parametrize("version", ["8.6.1", "10.16.0.72", "11.0.0.114"])
def test_library_rejects_tensorrt_before_11_1(load_library, version):
    with pytest.raises(EngineError, match=f"tensorrt {version} is too old; install TensorRT 11.1 or later"):
        load_library(version)


@pytest.mark.parametrize("version", ["11.1.0", "11.10.0.1.post1", "12.0.0"])
def test_library_accepts_tensorrt_from_11_1(load_library, version):
    assert load_library(version).version == f"tensorrt {version}"


def test_minimum_version_equals_the_declared_requirement():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert "tensorrt>={}.{}".format(*MIN_TENSORRT_VERSION) in project["optional-dependencies"]["tensorrt"]
