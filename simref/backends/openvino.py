"""The CPU back end."""

import logging
import math
import threading
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import openvino as ov
from msgspec.structs import astuple, replace

from simref.backends import validation
from simref.backends.base import Tile, TileOutputs
from simref.backends.openvino_rewrites.pipeline import rewrite_model
from simref.backends.openvino_rewrites.space_to_depth import unpack_output
from simref.core.errors import BackendError
from simref.core.frame import MIN_SIDE_PX
from simref.recipe.graph_spec import GRAPHS
from simref.recipe.manifest import Recipe

log = logging.getLogger(__name__)

FP32_CONFIG = {"INFERENCE_PRECISION_HINT": "f32"}  # by default, OpenVINO uses bfloat16 on CPUs that support it
STATIC_SHAPE_CONFIG = {"SNIPPETS_MODE": "DISABLE"}  # these fused loops are slower than the kernels that they replace
OUTPUT_NAMES = ("cells", "detail", "reference")
SPECIALISATION_THRESHOLD_PX = 32 * 512 * 512  # consecutive pixels of one tile shape that trigger a static compile
LARGE_TILE_AREA_PX = 768 * 768

Shape = tuple[int, ...]  # of a tile's pixels

_initialisation_lock = threading.Lock()


@cache
def get_core() -> ov.Core:
    """Return the process-wide Core, which must never be destroyed.

    Unloading the CPU plugin frees the signal stack of the thread that loaded it.
    """
    return ov.Core()


def has_fast_int8() -> bool:
    """Return whether INT8 products are so cheap that packing pays. The CPUs with bfloat16 have AMX or AVX-512 VNNI."""
    return "BF16" in get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _merge_graphs(files: Mapping[str, Path], input_names: tuple[str, ...]) -> ov.Model:
    """Merge the graphs that compute OUTPUT_NAMES from `input_names` into one model.

    A single model shares the intermediate buffers, and switches threads only once per tile.
    """
    models = {
        name: get_core().read_model(files[name])
        for name, (_, outputs) in GRAPHS.items()
        if outputs[0] not in input_names
    }
    tensors: dict[str, ov.Output] = {}
    for name, model in models.items():
        inputs, outputs = GRAPHS[name]
        for tensor_name in inputs:
            source = tensors.setdefault(tensor_name, model.input(tensor_name))
            for consumer in model.input(tensor_name).get_target_inputs():
                consumer.replace_source_output(source)
        tensors |= {tensor_name: model.output(tensor_name).get_node().input_value(0) for tensor_name in outputs}
    return ov.Model(
        [tensors[tensor_name] for tensor_name in OUTPUT_NAMES if tensor_name not in input_names],
        [tensors[tensor_name].get_node() for tensor_name in input_names],
    )


class _CompiledModel:
    """A model compiled for the static tile `shape`, or for dynamic shapes if that is None."""

    def __init__(self, model: ov.Model, shape: Shape | None = None) -> None:
        self.shape = shape
        config = {"PERFORMANCE_HINT": "THROUGHPUT", "ENABLE_CPU_PINNING": False, **FP32_CONFIG}
        model = model.clone()
        if shape:
            model.reshape({port: [1, shape[2], *shape[:2]] for port in model.inputs})
            config |= STATIC_SHAPE_CONFIG
        compiled = get_core().compile_model(rewrite_model(model, has_fast_int8()), "CPU", config)
        # One request per core, plus one queued, so that no core idles while Python prepares the next tile.
        self.concurrency = compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS") + 1
        self._idle_requests: SimpleQueue[ov.InferRequest] = SimpleQueue()
        for _ in range(self.concurrency):
            self._idle_requests.put(compiled.create_infer_request())

    def run_tile(self, tile: Tile) -> TileOutputs:
        height, width, channels = tile.pixels.shape
        reference_inputs = [] if tile.reference is None else [np.ascontiguousarray(tile.reference[None])]
        request = self._idle_requests.get()
        try:
            if not self.shape:
                request.get_input_tensor(0).shape = ov.Shape([1, channels, height, width])
            tile.write_pixels(request.get_input_tensor(0).data[0])
            # Only the asynchronous call runs on a separate OpenVINO stream.
            request.start_async(dict(enumerate(reference_inputs, 1)), share_inputs=True)
            request.wait()
            # These are views of the request's buffers.
            cells, detail, reference = [tensor.data for tensor in request.output_tensors] + reference_inputs
            if not tile.needs_detail(cells[0]):
                return TileOutputs(cells[0].copy(), None, None)
            return TileOutputs(cells[0].copy(), unpack_output(detail), unpack_output(reference))
        finally:
            self._idle_requests.put(request)


class _ModelCache:
    """Holds a model compiled for dynamic shapes, and specialises it to a tile shape that repeats.

    A static-shape model is faster, and uses half the memory. Compiling costs as much as dozens of frames, so the
    threshold for specialising backs off exponentially each time another shape invalidates the static model.
    """

    def __init__(self, model: ov.Model, tolerance: float) -> None:
        self._model, self._tolerance = model, tolerance
        self._compiled: _CompiledModel | None = None
        self._lock = threading.Lock()
        self._previous_shape: Shape | None = None
        self._consecutive_px, self._threshold_px = 0, float(SPECIALISATION_THRESHOLD_PX)

    def get_compiled_model(self, tile: Tile) -> _CompiledModel:
        shape = tile.pixels.shape
        area_px = shape[0] * shape[1]
        with self._lock:
            self._consecutive_px = area_px + (self._consecutive_px if shape == self._previous_shape else 0)
            self._previous_shape = shape
            if self._compiled and self._compiled.shape not in (None, shape):
                self._compiled = None
                self._threshold_px *= 4
            self._compiled = self._compiled or _CompiledModel(self._model)
            # Specialise at once for a large tile, before every infer request has grown its dynamic buffers.
            specialise_now = area_px > LARGE_TILE_AREA_PX and self._threshold_px == SPECIALISATION_THRESHOLD_PX
            if not self._compiled.shape and (specialise_now or self._consecutive_px >= self._threshold_px):
                self._compiled = self._specialise_model(replace(tile, download_threshold=-np.inf))
            return self._compiled

    def _specialise_model(self, tile: Tile) -> _CompiledModel:
        """Compile for the shape of `tile`, and keep the result only if it matches the dynamic model on that tile.

        The probes validated only the dynamic model's kernels.
        """
        assert self._compiled
        expected, self._compiled = self._compiled.run_tile(tile), None  # free its buffers first
        compiled = _CompiledModel(self._model, tile.pixels.shape)
        pairs = zip(astuple(compiled.run_tile(tile)), astuple(expected), strict=True)
        if all(validation.compute_map_error(*pair) <= self._tolerance for pair in pairs):
            return compiled
        log.warning(
            "the model compiled for tile shape %s disagrees with the dynamic-shape model; keeping the latter",
            compiled.shape,
        )
        self._threshold_px = math.inf
        return _CompiledModel(self._model)


class OpenVinoBackend:
    """Runs each calling thread's tile on one core, which gives more throughput than parallelising within a tile."""

    name = "openvino"
    batch_size = 1

    def __init__(self, recipe: Recipe | Mapping[str, Path], precision: str = "fp32") -> None:
        """`recipe` may also map graph names to ONNX files, for use during calibration before the recipe exists."""
        if precision not in ("fp32", "int8"):
            raise BackendError(f"precision is {precision}, but the openvino back end supports only fp32 and int8")
        self.precision = precision
        files = (
            {name: recipe.get_graph_path(name, precision) for name in GRAPHS} if isinstance(recipe, Recipe) else recipe
        )
        # The bindings initialise C++ static tables on first use, and release the GIL while doing so. Two threads that
        # do this concurrently deadlock the process, so the first use is serialised.
        with _initialisation_lock:
            # Read both models now, in case the files change after their hashes were verified.
            model, captured_model = _merge_graphs(files, ("frame",)), _merge_graphs(files, ("frame", "reference"))
            self._simulated_reference_cache = _ModelCache(model, validation.TOLERANCE[precision])
            self._captured_reference_cache = _ModelCache(captured_model, validation.TOLERANCE[precision])
            channels = model.input().partial_shape[1].get_length()
            blank_tile = Tile(np.zeros((MIN_SIDE_PX, MIN_SIDE_PX, channels), np.uint8), 1.0, -np.inf)
            compiled = self._simulated_reference_cache.get_compiled_model(blank_tile)
            compiled.run_tile(blank_tile)
            self.concurrency = compiled.concurrency

    def run(self, tiles: list[Tile]) -> list[TileOutputs]:
        return [self._run_tile(tile) for tile in tiles]

    def _run_tile(self, tile: Tile) -> TileOutputs:
        models = self._simulated_reference_cache if tile.reference is None else self._captured_reference_cache
        return models.get_compiled_model(tile).run_tile(tile)
