"""GPU detection, against a small C library that fakes NVIDIA's driver."""

import shutil
import subprocess

import pytest

from simref.backends import device
from simref.core.errors import BackendError
from simref.trt_builders.library import Gpu

DRIVER_SOURCE = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return atoi(getenv("INIT_STATUS")); }
int cuGetErrorString(int status, const char **text) { *text = "fake driver error"; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = 7; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "NVIDIA L4", size); return device != 7; }
int cuDeviceGetAttribute(int *value, int key, int device) { *value = key == 75 ? 8 : key == 76 ? 9 : 0; return 0; }
"""


@pytest.fixture
def configure_host(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "cuda.so"], input=DRIVER_SOURCE.encode(), check=True
    )
    monkeypatch.setattr(device, "DRIVER_LIBRARY", str(tmp_path / "cuda.so"))
    monkeypatch.setattr(device, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def set_driver_state(status, vendor):
        monkeypatch.setenv("INIT_STATUS", str(status))
        (pci_device := tmp_path / "pci" / "0000:01:00.0").mkdir(parents=True)
        (pci_device / "vendor").write_text(f"{vendor:#x}\n")
        (pci_device / "class").write_text("0x030200\n")

    return set_driver_state


def test_find_gpu_returns_the_name_and_capability(configure_host):
    configure_host(0, vendor=0x10DE)
    assert device.find_gpu() == Gpu("NVIDIA L4", (8, 9))


@pytest.mark.parametrize("status", [device.NO_DEVICE, 803])
def test_find_gpu_raises_if_the_driver_fails(configure_host, status, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # as the systemd unit does
    configure_host(status, vendor=0x10DE)
    with pytest.raises(BackendError, match=f"fake driver error.*{status}.*nvidia-smi"):
        device.find_gpu()


@pytest.mark.parametrize("status", [device.NO_DEVICE, device.STUB_LIBRARY])
def test_find_gpu_returns_none_without_an_nvidia_device(configure_host, status):
    configure_host(status, vendor=0x8086)
    assert device.find_gpu() is None


def test_find_gpu_returns_none_if_cuda_visible_devices_is_empty(configure_host, monkeypatch):
    configure_host(device.NO_DEVICE, vendor=0x10DE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.find_gpu() is None
