"""Detects the GPU through the CUDA driver API. Importing torch or TensorRT for that would take seconds."""

import ctypes
import os
import sys
from pathlib import Path

from simref.core.errors import BackendError
from simref.trt_builders.library import Gpu

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
PCI_DEVICES = Path("/sys/bus/pci/devices")

# From cuda.h.
STUB_LIBRARY, NO_DEVICE = 34, 100
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76


def find_gpu() -> Gpu | None:
    """Return CUDA device 0, or None if there is no GPU. Raises BackendError if a GPU is present but unusable."""
    try:
        driver = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return None

    def check_status(status: int) -> None:
        if status:
            description = ctypes.c_char_p()
            driver.cuGetErrorString(status, ctypes.byref(description))
            raise BackendError(
                f"this host has an NVIDIA GPU, but its driver returned {(description.value or b'').decode()!r} "
                f"(CUDA error {status}); check it with nvidia-smi, or use --backend openvino"
            )

    status = driver.cuInit(0)
    devices_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    # The driver also returns NO_DEVICE when its kernel module is not loaded, for example after a kernel upgrade.
    if status == STUB_LIBRARY or (status == NO_DEVICE and (devices_hidden or not _has_nvidia_pci_device())):
        return None
    check_status(status)
    device, major, minor, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    check_status(driver.cuDeviceGet(ctypes.byref(device), 0))
    check_status(driver.cuDeviceGetName(name, len(name), device))
    check_status(driver.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_MAJOR, device))
    check_status(driver.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_MINOR, device))
    return Gpu(name.value.decode(), (major.value, minor.value))


def _has_nvidia_pci_device() -> bool:
    """Return whether the PCI bus has a display controller (class 0x03) from NVIDIA (vendor 0x10de)."""
    return any(
        (device / "vendor").read_text().startswith("0x10de") and (device / "class").read_text().startswith("0x03")
        for device in PCI_DEVICES.glob("*")
    )
