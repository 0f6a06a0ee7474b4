"""Selects a TensorRT library and its target GPU. TensorRT and TensorRT for RTX share the API used here."""

import functools
import logging
from collections import deque
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

log = logging.getLogger(__name__)

RTX_MODULE = "tensorrt_rtx"
MIN_TENSORRT_VERSION = (11, 1)  # TensorRT for RTX has its own version numbers
TURING_CAPABILITY = (7, 5)
RTX_CAPABILITIES = {TURING_CAPABILITY, (8, 0), (8, 6), (8, 9), (12, 0), (12, 1)}


class EngineError(Exception):
    """An engine could not be built or loaded."""


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    capability: tuple[int, int]


def find_tensorrt_module(gpu: Gpu | None) -> str | None:
    """Return the name of a module that can build for `gpu`, without importing it.

    Only TensorRT for RTX can build without a GPU.
    """
    if gpu and find_spec("tensorrt"):
        return "tensorrt"
    if (gpu is None or gpu.capability in RTX_CAPABILITIES) and find_spec(RTX_MODULE):
        return RTX_MODULE
    return None


class TensorRtLibrary:
    """An imported TensorRT module, and the GPU that it builds for."""

    def __init__(self, gpu: Gpu | None) -> None:
        module_name = find_tensorrt_module(gpu)
        if module_name is None and gpu is None:
            raise EngineError("there is no GPU, and only TensorRT for RTX builds without one: pip install tensorrt-rtx")
        if module_name is None:
            raise EngineError('no TensorRT for this GPU is installed: in the checkout, run pip install ".[tensorrt]"')
        try:
            self.trt: Any = import_module(module_name)
        except (ImportError, OSError) as error:
            raise EngineError(f"{module_name} is installed but cannot be imported ({error}); reinstall it") from error
        self.version = f"{module_name} {self.trt.__version__}"
        if module_name != RTX_MODULE and tuple(map(int, self.trt.__version__.split(".")[:2])) < MIN_TENSORRT_VERSION:
            minimum = "{}.{}".format(*MIN_TENSORRT_VERSION)
            raise EngineError(f"{self.version} is too old; install TensorRT {minimum} or later")
        self.is_rtx = module_name == RTX_MODULE
        self.logger = _get_logger(self.trt)
        # A TensorRT for RTX engine serves every GPU from Ampere on, because it is specialised at load time.
        self.targets_turing = module_name == RTX_MODULE and gpu is not None and gpu.capability == TURING_CAPABILITY
        if gpu and module_name != RTX_MODULE:
            self.target = "{} (SM {}.{})".format(gpu.name, *gpu.capability)
        else:
            self.target = "Turing" if self.targets_turing else "Ampere and later"

    def pop_errors(self) -> str:
        """Return and clear the errors logged since the last call. TensorRT signals failure only by None or False."""
        messages, self.logger.errors = self.logger.errors, deque(maxlen=self.logger.errors.maxlen)
        return "; ".join(list(messages)) or "TensorRT logged no error"


@functools.cache
def _get_logger(trt: ModuleType) -> Any:
    """Return the process-wide logger. TensorRT keeps only one, and it must outlive every TensorRT object."""

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=8)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(message.strip())
            log.log(logging.WARNING if severity == trt.ILogger.WARNING else logging.DEBUG, "TensorRT: %s", message)

    return Logger()
