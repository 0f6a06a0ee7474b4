"""The TensorRT back end on the fake GPU, which executes the same ONNX files that TensorRT receives."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import fakes
import numpy as np
import pytest
from fakes.driver import ApiMisuseError

from simref.backends import validation
from simref.backends.base import Tile
from simref.backends.selection import open_and_validate, select_backend
from simref.core.errors import BackendError, DeviceError
from simref.inspection.inspector import Inspector
from simref.recipe.manifest import Recipe
from simref.simulator.sem import Simulator
from simref.trt_builders.library import TensorRtLibrary


@pytest.fixture(autouse=True)
def device(monkeypatch, tmp_path):
    state = fakes.install_fake_gpu(monkeypatch, tmp_path)
    yield state
    assert state.get_context_depth() == 0


@pytest.fixture
def backend(recipe):
    return select_backend("tensorrt").open(recipe, "fp32")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_outputs_match_the_reference_backend_on_saturated_16_bit_frames(recipe, make_tile, assert_agrees, precision):
    unsaturated = make_tile().pixels.astype(np.uint16) * 257
    clipped = np.where(unsaturated > np.median(unsaturated), 65535, 0).astype(np.uint16)
    frames = [unsaturated, clipped, np.full_like(unsaturated, 65535), np.zeros_like(unsaturated)]
    assert_agrees(
        select_backend("tensorrt").open(recipe, precision), [Tile(frame, 1 / 65535, -np.inf) for frame in frames]
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_vae_recipe_passes_probe_validation(vae_recipe_path, precision):
    recipe = Recipe.load(vae_recipe_path)
    assert validation.validate_backend(select_backend("tensorrt").open(recipe, precision), recipe).ok


def test_inspector_verdicts_match_the_reference_backend(recipe_path):
    frames = [Simulator("lines").generate_frame(900 + n, (128, 128), defective=n > 0).pixels for n in range(4)]
    inspector = Inspector(recipe_path)
    assert (inspector.backend.name, inspector.backend.precision) == ("tensorrt", "fp16")
    results, expected = inspector.inspect_batch(frames), Inspector(recipe_path, "torch").inspect_batch(frames)
    assert [result.verdict for result in results] == [result.verdict for result in expected]
    assert {result.verdict for result in results} == {"clean", "defective"}


def test_run_preserves_tile_order_across_profiles(backend, make_tile, assert_agrees):
    shapes = [(32, 32), (33, 1024), (32, 32), (513, 47), (45, 512), (32, 32)]
    tiles = [make_tile(n, shape) for n, shape in enumerate(shapes)]
    assert_agrees(
        backend,
        [
            *tiles,
            make_tile(7, (32, 32), captured=True),
            make_tile(8, (32, 32), download_threshold=np.inf),
            make_tile(9, (32, 32)),
        ],
    )


def test_run_batches_tiles_up_to_the_profile_limit(backend, make_tile, device):
    backend.run([make_tile(0, (32, 32))] * (backend.batch_size + 2) + [make_tile(0, (32, 600))] * 5)
    assert device.batch_sizes[::4] == [16, 2, 2, 2, 1]


def test_run_downloads_only_the_cells_of_a_clean_tile(backend, make_tile, device):
    clean, defective = backend.run([make_tile(0, download_threshold=np.inf), make_tile(1)])
    expected_downloads = [clean.cells, defective.cells, defective.detail, defective.reference]
    assert device.counts["downloaded_bytes"] == sum(array.nbytes for array in expected_downloads)


def test_run_uploads_integer_pixels_of_either_depth(backend, make_tile, assert_agrees, device):
    tile = make_tile()
    deep_tile = Tile(tile.pixels.astype(np.uint16) * 16, 1 / 4095, -np.inf)
    assert_agrees(backend, [tile, deep_tile])
    assert device.counts["uploaded_bytes"] == tile.pixels.nbytes + deep_tile.pixels.nbytes + 3 * 4


def test_cuda_graph_is_replayed_for_new_frames_after_other_shapes(backend, make_tile, assert_agrees, device):
    for index, width in enumerate([40, 40, 40, 48, 600, 40]):
        assert_agrees(backend, [make_tile(index, (32, width))])
    assert device.counts["replays"] == 2


def test_validation_detects_wrong_kernels_in_the_second_profile(backend, recipe, monkeypatch):
    execute = fakes.runtime.IExecutionContext.execute_async_v3
    monkeypatch.setattr(
        fakes.runtime.IExecutionContext,
        "execute_async_v3",
        lambda context, stream: context.active_optimization_profile == 1 or execute(context, stream),
    )
    assert not validation.validate_backend(backend, recipe).ok


@pytest.mark.parametrize("status", ["CUDA_SUCCESS", "CUDA_ERROR_NOT_SUPPORTED"])
def test_backend_falls_back_when_cuda_graphs_do_not_run(recipe, monkeypatch, caplog, status):
    monkeypatch.setattr(fakes.graph_api, "cuGraphLaunch", lambda *_: (getattr(fakes.graph_api.CUresult, status),))
    _, outcome = open_and_validate(select_backend("tensorrt"), recipe, "fp32")
    assert outcome.ok
    assert "trying the plain path" in caplog.text


def test_tensorrt_for_rtx_compiles_kernels_only_at_the_first_start(recipe, device, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", fakes.runtime)
    for _ in range(2):
        select_backend("tensorrt").open(recipe, "fp16")
        assert device.counts["kernel_compilations"] == 4


def test_reported_memory_is_what_the_backend_allocated(device, backend):
    assert backend.get_memory_bytes() == sum(len(allocation.memory) for allocation in device.allocations.values())


def test_run_allocates_nothing_and_does_not_overwrite_earlier_outputs(backend, make_tile, device):
    allocation_counts = device.counts["allocations"], len(device.pinned_buffers)
    (first,) = backend.run([make_tile(0)])
    snapshots = [array.copy() for array in (first.cells, first.detail, first.reference)]
    backend.run([make_tile(1), make_tile(2, (40, 700))])
    assert all(map(np.array_equal, snapshots, (first.cells, first.detail, first.reference), strict=True))
    assert (device.counts["allocations"], len(device.pinned_buffers)) == allocation_counts


def test_threads_receive_their_own_outputs_when_they_outnumber_stream_slots(backend, make_tile, assert_agrees):
    with ThreadPoolExecutor(2 * backend.concurrency) as pool:
        list(pool.map(lambda n: assert_agrees(backend, [make_tile(n), make_tile(n + 50)]), range(12)))


def test_cuda_fault_fails_the_current_and_all_later_runs(backend, make_tile, device):
    device.fault = "an illegal memory access was encountered"
    with pytest.raises(DeviceError, match="illegal memory access"):
        backend.run([make_tile()])
    device.fault = None
    with pytest.raises(DeviceError, match=r"must restart.*illegal memory access"):
        backend.run([make_tile()])


def test_failed_launch_raises_device_error_with_the_logged_reason(backend, make_tile, monkeypatch):
    def fail_launch(self, stream_handle):
        TensorRtLibrary(fakes.GPU).logger.log(1, "Cask convolution failed")
        return False

    monkeypatch.setattr(fakes.runtime.IExecutionContext, "execute_async_v3", fail_launch)
    with pytest.raises(DeviceError, match="could not run the conversion: Cask convolution failed"):
        backend.run([make_tile()])


def test_initialisation_fails_when_gpu_memory_is_exhausted(recipe_path, device):
    device.free_bytes = 20 << 20
    with pytest.raises(BackendError, match=rf"{fakes.GPU.name} cannot be initialised.*out of memory"):
        Inspector(recipe_path)


def test_backend_dropped_on_another_thread_frees_its_memory(recipe, device):
    backends = [select_backend("tensorrt").open(recipe, "fp32")]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (backends.clear(), gc.collect())).result()
    assert (device.counts["freed"], device.counts["leaked"]) == (device.counts["allocations"], 0)


def test_engines_are_rebuilt_only_when_deserialisation_fails(recipe, device):
    build_counts = []
    for driver_version in (0, 0, 1, 1):
        device.counts["driver_version"] = driver_version
        select_backend("tensorrt").open(recipe, "fp16")
        build_counts.append(device.counts["builds"])
    assert build_counts == [4, 4, 8, 8]


@pytest.mark.parametrize(
    ("target", "replacement", "expected_message"),
    [
        ("fakes.runtime.IExecutionContext.set_tensor_address", lambda *_: True, "address of .* is not set"),
        ("simref.backends.cuda_streams.find_limit_index", lambda *_: 0, "outside profile 0"),
        ("simref.backends.tensorrt._TensorRtSlot.activate", lambda _: nullcontext(), "no context is current"),
        (
            "simref.backends.tensorrt._TensorRtSlot.synchronise",
            lambda _: None,
            "read before its stream was synchronised",
        ),
    ],
)
def test_fake_gpu_detects_api_misuse(backend, make_tile, monkeypatch, target, replacement, expected_message):
    monkeypatch.setattr(target, replacement)
    with pytest.raises(ApiMisuseError, match=expected_message):
        backend.run([make_tile(0, (32, 600))])
