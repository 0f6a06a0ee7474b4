"""`python fake_gpu_launcher.py SCRIPT [ARGUMENT...]` runs the GPU benchmark on the fake GPU, with one tiny peer."""

import runpy
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import fakes
import pytest
import torch
from fakes.torch_cuda import install_fake_cuda

# The real peers are too slow on the CPU, where the fakes run them.
PEERS = {"Tiny": lambda: torch.nn.Conv2d(3, 1, 8, 8)}


def main() -> None:
    with pytest.MonkeyPatch.context() as monkeypatch, TemporaryDirectory() as cache_directory:
        fakes.install_fake_gpu(monkeypatch, Path(cache_directory))
        monkeypatch.setitem(sys.modules, "gpu_peers", SimpleNamespace(PEERS=PEERS))
        monkeypatch.setattr("simref.backends.batching.BATCH_PIXELS", 1280 * 1280)
        monkeypatch.setattr("simref.backends.benchmark.WARM_UP_CALLS", 0)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(sys, "argv", sys.argv[1:])
        with install_fake_cuda(monkeypatch):
            runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
