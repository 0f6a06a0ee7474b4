import fakes
import pytest
from click.testing import CliRunner

from simref.backends import device, validation
from simref.cli import main


def run_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("recipe_fixture", ["recipe_path", "vae_recipe_path"])
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_build_compiles_and_caches_every_graph_with_real_tensorrt_and_no_gpu(
    request, tmp_path, monkeypatch, precision, recipe_fixture
):
    recipe_path = request.getfixturevalue(recipe_fixture)
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(device, "find_gpu", lambda: None)
    monkeypatch.setenv("SIMREF_CACHE", str(tmp_path))
    first, second = (run_cli("build", recipe_path, "--precision", precision) for _ in range(2))
    assert first.exit_code == 0, first.output
    assert (first.stdout.count(" built "), second.stdout.count(" cached ")) == (4, 4)
    assert sum(path.stat().st_size > 50_000 for path in tmp_path.glob("engines/*")) >= 3


def test_selftest_reuses_built_engines_and_reports_agreement_and_speed(recipe_path, tmp_path, monkeypatch):
    fake_device = fakes.install_fake_gpu(monkeypatch, tmp_path)
    monkeypatch.setattr("simref.backends.batching.BATCH_PIXELS", 1280 * 1280)  # the CPU has to run these batches
    monkeypatch.setattr("simref.backends.benchmark.WARM_UP_CALLS", 0)
    monkeypatch.setattr("simref.backends.cuda_streams.STREAM_SLOT_COUNT", 1)
    run_cli("build", recipe_path, "--precision", "fp32")
    invocation = run_cli("selftest", recipe_path, "--precision", "fp32", "--seconds", 0)
    assert (invocation.exit_code, fake_device.counts["builds"]) == (0, 4)
    assert all(text in invocation.stdout for text in ("tensorrt on Fake GPU", "fp32 agrees", "frames/s", "GPU memory"))


def test_selftest_fails_when_no_precision_agrees(recipe_path, monkeypatch):
    compute_peak_scores = validation.compute_peak_scores
    monkeypatch.setattr(
        validation, "compute_peak_scores", lambda backend, frames: 2 * compute_peak_scores(backend, frames)
    )
    invocation = run_cli("selftest", recipe_path, "--backend", "openvino")
    assert (invocation.exit_code, invocation.stdout.count("DISAGREES")) == (1, 2)
