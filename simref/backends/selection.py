"""Selects a back end and a precision, and validates them on the recipe's probes before any frame is inspected."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from simref.backends import validation
from simref.backends.base import Backend
from simref.backends.device import find_gpu
from simref.core.errors import BackendError, DeviceError
from simref.recipe.manifest import Recipe
from simref.trt_builders.library import Gpu, find_tensorrt_module

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class BackendSpec:
    name: str
    device: str
    reason: str
    open: Callable[[Recipe, str], Backend]  # takes a precision; does not validate on the probes
    precision_order: tuple[str, ...]  # the precisions to try, fastest first
    open_plain: Callable[[Recipe, str], Backend] | None = None  # the same without its optimisations, as a fallback


def open_backend(recipe: Recipe, name: str = "auto", precision: str | None = None) -> Backend:
    """Return a back end that agrees with the recipe's probes.

    Only the precision falls back, never the back end, and only if `precision` is None.
    """
    spec, failures = select_backend(name), []
    for candidate_precision in list_precisions(spec, precision):
        backend, outcome = open_and_validate(spec, recipe, candidate_precision)
        if outcome.ok:
            log.info(
                'recipe "%s" runs on %s in %s on %s: %s',
                recipe.name,
                spec.name,
                candidate_precision,
                spec.device,
                spec.reason,
            )
            return backend
        failures.append(f"by {outcome.error:.3g} in {candidate_precision} (tolerance {outcome.tolerance:.3g})")
        log.info('%s disagrees with the probes of recipe "%s" %s', spec.name, recipe.name, failures[-1])
        del backend  # free its GPU memory before the next precision is opened
    raise BackendError(
        f'{spec.name} disagrees with the probes of recipe "{recipe.name}" {", and ".join(failures)}: '
        f"use another {'precision' if precision else 'back end'}"
    )


def open_and_validate(spec: BackendSpec, recipe: Recipe, precision: str) -> tuple[Backend, validation.ValidationResult]:
    """Open the back end and run the probes. If its optimised path fails, do the same with its plain path."""

    def validate_path(open_path: Callable[[Recipe, str], Backend]) -> tuple[Backend, validation.ValidationResult]:
        backend = open_path(recipe, precision)
        return backend, validation.validate_backend(backend, recipe)

    if spec.open_plain is None:
        return validate_path(spec.open)
    try:
        backend, outcome = validate_path(spec.open)
        if outcome.ok:
            return backend, outcome
        del backend  # free its GPU memory
        reason = f"probe error {outcome.error:.3g} exceeds {outcome.tolerance:.3g}"
    except (BackendError, DeviceError) as error:
        reason = str(error)
    log.warning("the optimised path of %s fails in %s (%s); trying the plain path", spec.name, precision, reason)
    return validate_path(spec.open_plain)


def list_precisions(spec: BackendSpec, requested: str | None) -> tuple[str, ...]:
    if requested is None:
        return spec.precision_order
    if requested not in (supported := spec.precision_order):
        raise BackendError(
            f"{spec.name} on {spec.device} does not support precision {requested}; choose from {', '.join(supported)}"
        )
    return (requested,)


def select_backend(name: str) -> BackendSpec:
    """Resolve `--backend NAME` on this host. `auto` skips a back end that is missing, but never one that is broken."""
    if name not in ("auto", "tensorrt", "torch", "openvino"):
        raise BackendError(f'unknown back end "{name}"; choose from auto, tensorrt, openvino, torch')
    if name == "openvino":
        return _make_openvino_spec("it was requested")
    gpu = find_gpu()
    if name == "torch":
        if not find_spec("torch"):
            raise BackendError('the torch back end needs torch: in the checkout, run pip install ".[calibrate]"')
        return _make_torch_spec(gpu if gpu and _torch_has_cuda() else None, "it was requested")
    if gpu is None:
        if name == "tensorrt":
            raise BackendError("the tensorrt back end needs an NVIDIA GPU, and there is none: use --backend openvino")
        return _make_openvino_spec("there is no NVIDIA GPU")

    missing_package = (
        f"TensorRT for {gpu.name}" if not find_tensorrt_module(gpu) else None if find_spec("pycuda") else "pycuda"
    )
    if not missing_package:
        return _make_tensorrt_spec(
            gpu, "it was requested" if name == "tensorrt" else "a GPU and TensorRT are available"
        )
    message = f'{missing_package} is not installed: in the checkout, run pip install ".[tensorrt]"'
    if name == "tensorrt":
        raise BackendError(message)
    if find_spec("torch") and _torch_has_cuda():
        return _make_torch_spec(gpu, f"{missing_package} is not installed")
    log.warning("%s is unused, because %s", gpu.name, message)
    return _make_openvino_spec("neither TensorRT nor torch with CUDA is installed")


def _make_openvino_spec(reason: str) -> BackendSpec:
    from simref.backends.openvino import OpenVinoBackend

    return BackendSpec("openvino", "the CPU", reason, OpenVinoBackend, ("int8", "fp32"))


def _make_tensorrt_spec(gpu: Gpu, reason: str) -> BackendSpec:
    try:
        from simref.backends.tensorrt import TensorRtBackend
    except ImportError as error:
        raise BackendError(f"pycuda is installed but cannot be imported ({error}); reinstall it") from error

    def open_on_gpu(recipe: Recipe, precision: str, optimised: bool) -> Backend:
        if optimised and not (find_spec("cuda") and find_spec("cuda.bindings")):
            raise BackendError("CUDA graphs need cuda-bindings: pip install cuda-bindings")
        return TensorRtBackend(recipe, precision, optimised, gpu)

    return _make_gpu_spec("tensorrt", gpu, reason, open_on_gpu)


def _make_gpu_spec(name: str, gpu: Gpu, reason: str, open_on_gpu: Callable[..., Backend]) -> BackendSpec:
    open_optimised, open_plain = (partial(open_on_gpu, optimised=optimised) for optimised in (True, False))
    return BackendSpec(name, gpu.name, reason, open_optimised, ("fp16", "fp32"), open_plain)


def _make_torch_spec(gpu: Gpu | None, reason: str) -> BackendSpec:
    from simref.backends.torch import TorchBackend

    if gpu:
        from simref.backends.torch_cuda import open_torch_backend

        return _make_gpu_spec("torch", gpu, reason, open_torch_backend)
    return BackendSpec("torch", "the CPU", reason, lambda recipe, _: TorchBackend(recipe), ("fp32",))


def _torch_has_cuda() -> bool:
    """Return whether torch was built for CUDA. `torch.cuda.is_available` would hide a driver that is too old."""
    import torch

    return torch.version.cuda is not None
