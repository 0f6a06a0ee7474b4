"""The real GPU back ends. Run them with `pytest -m gpu` on a host that has one."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from simref.backends import validation
from simref.backends.base import Tile
from simref.backends.device import find_gpu
from simref.backends.selection import select_backend
from simref.recipe.graph_spec import MAX_TILE_PX
from simref.trt_builders.library import find_tensorrt_module

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]  # TensorRT times its kernels while it builds


def open_backend_or_skip(recipe, name, precision):
    if (gpu := find_gpu()) is None:
        pytest.skip("there is no NVIDIA GPU")
    if not (torch.version.cuda if name == "torch" else find_tensorrt_module(gpu) and find_spec("pycuda")):
        pytest.skip(f"{name} is not installed for {gpu.name}")
    return select_backend(name).open(recipe, precision)


@pytest.fixture(scope="module", params=["tensorrt fp16", "tensorrt fp32", "torch fp16", "torch fp32"])
def backend(request, recipe):
    return open_backend_or_skip(recipe, *request.param.split())


def test_backend_passes_probe_validation(backend, recipe):
    assert validation.validate_backend(backend, recipe).ok


@pytest.mark.parametrize("shape", [(32, 32), (45, 77), (512, 512), (513, 33), (MAX_TILE_PX, MAX_TILE_PX)])
def test_full_and_partial_batches_match_the_reference_backend(backend, make_tile, assert_agrees, shape):
    for tile_count in (1, 1, 1, backend.batch_size + 1):  # the third run replays a CUDA graph
        assert_agrees(backend, [make_tile(tile_count + n, shape) for n in range(tile_count)])


def test_captured_references_and_saturated_frames_match_the_reference_backend(backend, make_tile, assert_agrees):
    assert_agrees(backend, [make_tile(captured=True), Tile(np.full((64, 96, 1), 65535, np.uint16), 1 / 65535, -np.inf)])


def test_concurrent_threads_receive_their_own_outputs(backend, make_tile, assert_agrees):
    with ThreadPoolExecutor(2 * backend.concurrency) as pool:
        list(pool.map(lambda n: assert_agrees(backend, [make_tile(n + k) for k in range(1 + n % 4)]), range(100)))


def test_twelve_torch_backends_capture_cuda_graphs_concurrently(recipe, make_tile, assert_agrees):
    def run_batches(backend):
        for tile_count in (1, 1, 2, 2, 3, 3):
            assert_agrees(backend, [make_tile(tile_count + n) for n in range(tile_count)])

    backends = [open_backend_or_skip(recipe, "torch", "fp16") for _ in range(12)]
    assert len({slot._stream.cuda_stream for backend in backends for slot in backend._slots}) == 36
    with ThreadPoolExecutor(36) as pool:
        list(pool.map(run_batches, backends * 3))
