"""The torch back end's stream and CUDA graph logic, on the CPU. test_on_gpu.py runs it on a real GPU."""

import fakes
import pytest
import torch
from fakes.torch_cuda import install_fake_cuda

from simref.backends import cuda_streams, selection, torch_cuda
from simref.backends.batching import BatchLimit
from simref.backends.cuda_streams import STREAM_SLOT_COUNT
from simref.core.errors import BackendError, DeviceError


@pytest.fixture
def cuda_graphs(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    with install_fake_cuda(monkeypatch) as captured_graphs:
        yield captured_graphs


@pytest.mark.parametrize(("precision", "captured"), [("fp32", True), ("fp16", False)])
def test_replayed_cuda_graph_computes_outputs_for_new_frames(
    recipe, cuda_graphs, make_tile, assert_agrees, precision, captured
):
    backend = torch_cuda.open_torch_backend(recipe, precision, optimised=True)
    for n in range(3):
        assert_agrees(
            backend, [make_tile(n, (35, 48), captured=captured), make_tile(n + 9, (35, 48), captured=captured)]
        )
    assert [cuda_graph.replay_count for cuda_graph in cuda_graphs] == [1]


def test_non_repeating_shapes_are_not_captured(recipe, cuda_graphs, make_tile):
    torch_cuda.open_torch_backend(recipe, "fp32", optimised=False).run([make_tile(0, (32, 32 + n)) for n in range(3)])
    assert not cuda_graphs


def test_least_recently_used_cuda_graph_is_evicted(recipe, cuda_graphs, make_tile, monkeypatch):
    monkeypatch.setattr(cuda_streams, "MAX_CUDA_GRAPHS", 2)
    backend = torch_cuda.open_torch_backend(recipe, "fp32", optimised=False)
    for batch_size in (1, 1, 2, 1, 3, 1, 2):
        backend.run([make_tile(0, (32, 32))] * batch_size)
    assert [cuda_graph.replay_count for cuda_graph in cuda_graphs] == [2, 0, 0, 0]


def test_stream_slots_own_distinct_streams_and_release_them_when_dropped(cuda_graphs):
    def create_slots():
        return torch_cuda.TorchCudaBackend({}, [BatchLimit(32, 1)], 1, "fp32")._slots

    slot_groups = [create_slots() for _ in range(42)]
    assert len({slot._stream.cuda_stream for slots in slot_groups for slot in slots}) == 42 * STREAM_SLOT_COUNT
    del slot_groups[7]
    slot_groups.append(create_slots())
    with pytest.raises(BackendError, match="streams for only 42 recipes"):
        create_slots()


def compile_incorrectly(function, fullgraph):
    return lambda *inputs: tuple(output + 0.5 for output in function(*inputs))


def compile_without_a_compiler(function, fullgraph):
    def raise_compiler_error(*_):
        raise RuntimeError("Failed to find C compiler")

    return raise_compiler_error


@pytest.mark.parametrize(
    ("compile_function", "expected_reason"),
    [(compile_incorrectly, "fused kernels change cells"), (compile_without_a_compiler, "Failed to find C compiler")],
)
def test_backend_falls_back_to_unfused_kernels(
    recipe, cuda_graphs, monkeypatch, caplog, compile_function, expected_reason
):
    monkeypatch.setattr(torch, "compile", compile_function)

    _, outcome = selection.open_and_validate(selection._make_torch_spec(fakes.GPU, "a test"), recipe, "fp32")

    assert outcome.ok
    assert expected_reason in caplog.text


def test_cuda_fault_raises_device_error(recipe, cuda_graphs, make_tile, monkeypatch):
    def raise_cuda_error(slot):
        raise RuntimeError("CUDA error: unspecified launch failure")

    monkeypatch.setattr(torch_cuda._TorchSlot, "synchronise", raise_cuda_error)
    with pytest.raises(DeviceError, match="unspecified launch failure"):
        torch_cuda.open_torch_backend(recipe, "fp32", optimised=False).run([make_tile()])
