"""Checks that the fakes have the same names and parameters as the real bindings."""

import enum
import inspect
import re
from importlib import import_module
from importlib.util import find_spec

import pytest
from fakes import driver, graph_api, runtime

BINDINGS = [name for name in ("tensorrt", "tensorrt_rtx", "tensorrt_lean_bindings") if find_spec(name)]
RTX_ONLY_PATTERN = re.compile("RuntimeCache|runtime_cache|[sS]pecialization")
TEST_ONLY_NAMES = ("DeviceState", "ApiMisuseError", "state")


def iter_public_members(module):
    """Yield the dotted name and the value of every public class, function and method that `module` defines."""
    for name, value in vars(module).items():
        if getattr(value, "__module__", None) == module.__name__ and name not in TEST_ONLY_NAMES:
            if not name.startswith("_"):
                yield name, value
            if not name.startswith("_") and inspect.isclass(value):
                attributes = value.__members__ if issubclass(value, enum.Enum) else vars(value)
                public_names = [key for key in attributes if key == "__init__" or not key.startswith("_")]
                yield from ((f"{name}.{key}", getattr(value, key)) for key in public_names)


def resolve_attribute(module, dotted_name):
    for part in dotted_name.split("."):
        module = getattr(module, part)
    return module


def get_keyword_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind != p.POSITIONAL_ONLY and p.name != "self"]


@pytest.mark.parametrize("binding", BINDINGS)
def test_fake_runtime_matches_tensorrt_names_and_parameters(binding):
    trt = import_module(binding)
    for name, fake in iter_public_members(runtime):
        if "lean" in binding and name.startswith(("Builder.", "IBuilder", "INetwork", "Network", "Onnx")):
            continue  # the lean runtime has no builder
        if "lean" in binding and name == "Builder":
            continue
        if "rtx" not in binding and RTX_ONLY_PATTERN.search(name):
            continue
        real = resolve_attribute(trt, name)
        if inspect.isfunction(fake) and get_keyword_parameters(fake):
            # pybind11 gives signatures only in docstrings: one line for each overload.
            overloads = [re.findall(r", (\w+): ", line) for line in real.__doc__.splitlines() if "(self: " in line]
            assert get_keyword_parameters(fake) in overloads, name
    assert tuple(trt.Dims((1, 2, 3, 4))) == (1, 2, 3, 4)


def test_fake_graph_api_matches_cuda_bindings_names_and_parameters():
    for name, fake in iter_public_members(graph_api):
        signature = getattr(import_module("cuda.bindings.driver"), name).__doc__.splitlines()[0]
        assert len(get_keyword_parameters(fake)) == signature.count(",") + 1, name
        assert all(parameter in signature for parameter in get_keyword_parameters(fake)), name


def test_fake_driver_matches_pycuda_names_and_parameters():
    cuda = pytest.importorskip("pycuda.driver", exc_type=ImportError)
    for name, fake in iter_public_members(driver):
        real = resolve_attribute(cuda, name)
        if inspect.isfunction(fake) and get_keyword_parameters(fake):
            # Boost.Python writes "(type)name", and calls an unnamed parameter argN.
            assert get_keyword_parameters(fake) == re.findall(r"\(\w+\)(?!arg\d|self)(\w+)", real.__doc__), name
