"""A fake `tensorrt`. An engine consists of its ONNX graph and profiles, and ONNX Runtime executes it on the CPU."""

import enum
import functools
import math
import pickle

import numpy as np
import onnxruntime

from . import driver
from .driver import ApiMisuseError

__version__ = "11.1.0"

NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 1})
BuilderFlag = enum.IntEnum("BuilderFlag", {"TF32": 6})
ExecutionContextAllocationStrategy = enum.IntEnum("ExecutionContextAllocationStrategy", {"USER_MANAGED": 2})
DynamicShapesKernelSpecializationStrategy = enum.IntEnum("DynamicShapesKernelSpecializationStrategy", {"NONE": 2})
_ACTIVATION_BYTES = 1 << 20


class ILogger:
    INTERNAL_ERROR, ERROR, WARNING = range(3)


class INetworkDefinition:
    pass


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse(self, model, path=None):
        self._network.model = model
        return True


class IOptimizationProfile(dict):
    def set_shape(self, input, min, opt, max):
        if not np.all(np.diff([min, opt, max], axis=0) >= 0):
            raise ValueError(f"the shapes of {input} are out of order")
        self[input] = (min, max)


class IBuilderConfig:
    def __init__(self):
        self._profiles, self._flags = [], {BuilderFlag.TF32}

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def add_optimization_profile(self, profile):
        self._profiles.append(dict(profile))
        return len(self._profiles) - 1


class Builder:
    def __init__(self, logger):
        pass

    def create_network(self, flags=0):
        if not flags & 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED:
            raise ApiMisuseError("the network must be strongly typed, so that it keeps the graph's precision")
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        if BuilderFlag.TF32 in config._flags:
            raise ApiMisuseError("TF32 would round the graph's FP32 parts")
        driver.state.counts["builds"] += 1
        return pickle.dumps((driver.state.counts["driver_version"], network.model, config._profiles))


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        driver.state.require_context()
        driver_version, model, profiles = pickle.loads(serialized_engine)
        if driver_version != driver.state.counts["driver_version"]:
            self._logger.log(ILogger.ERROR, "the engine plan file is not compatible")
            return None
        return ICudaEngine(_create_session(model), profiles)


@functools.lru_cache(maxsize=12)
def _create_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Run the graph unoptimised: when fused into integer kernels, Q/DQ pairs can saturate on CPUs without VNNI.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class IRuntimeCache:
    _kernels = b""

    def deserialize(self, blob):
        self._kernels = blob
        return True

    def serialize(self):
        return self._kernels


class IRuntimeConfig:
    _strategy = _cache = dynamic_shapes_kernel_specialization_strategy = None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class ICudaEngine:
    def __init__(self, session, profiles, /):
        self._session, self._profiles = session, profiles

    @property
    def device_memory_size_v2(self):
        return _ACTIVATION_BYTES

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config):
        driver.state.require_context()
        if runtime_config._strategy != ExecutionContextAllocationStrategy.USER_MANAGED:
            raise ApiMisuseError("each context would allocate its own activation memory")
        if (cache := runtime_config._cache) and not cache._kernels:
            if runtime_config.dynamic_shapes_kernel_specialization_strategy is None:
                raise ApiMisuseError("kernels would be swapped after the start-up check")
            driver.state.counts["kernel_compilations"] += 1
            cache._kernels = b"kernels"
        return IExecutionContext(self._session, self._profiles)


class IExecutionContext:
    def __init__(self, session, profiles, /):
        self._session, self._profiles, self._profile = session, profiles, 0
        self._inputs = [tensor.name for tensor in session.get_inputs()]
        self._outputs = [tensor.name for tensor in session.get_outputs()]
        self._shapes, self._addresses, self._output_shapes, self._busy = {}, {}, {}, False
        self._activations, self._has_run = None, False

    def set_device_memory(self, memory, size):
        if size < _ACTIVATION_BYTES:
            raise ApiMisuseError(f"{size} bytes are too few for the activations")
        self._activations = memory

    @property
    def active_optimization_profile(self):
        return self._profile

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._require_idle()
        _get_stream(stream_handle)
        self._profile, self._shapes = range(len(self._profiles))[profile_index], {}
        return True

    def set_input_shape(self, name, shape):
        self._require_idle()
        min_shape, max_shape = self._profiles[self._profile][name]
        if not np.all(np.diff([min_shape, shape, max_shape], axis=0) >= 0):
            raise ApiMisuseError(f"shape {shape} of {name} is outside profile {self._profile}")
        self._shapes[name], self._output_shapes, self._has_run = shape, {}, False
        return True

    def set_tensor_address(self, name, memory):
        self._require_idle()
        if name not in self._inputs + self._outputs or memory % 256:
            raise ApiMisuseError(f"{name} is not a tensor of this engine, or {memory:#x} is not aligned")
        self._addresses[name] = memory
        return True

    def get_tensor_shape(self, name):
        if unset := set(self._inputs) - self._shapes.keys():
            raise ApiMisuseError(f"the shape of {unset} is not set")
        if not self._output_shapes:
            zero_inputs = {key: np.zeros((1, *shape[1:]), _get_dtype(key)) for key, shape in self._shapes.items()}
            for key, output in zip(self._outputs, self._session.run(None, zero_inputs), strict=True):
                self._output_shapes[key] = (self._shapes[self._inputs[0]][0], *output.shape[1:])
        return (self._shapes | self._output_shapes)[name]

    def execute_async_v3(self, stream_handle):
        self._require_idle()
        if unset := {*self._inputs, *self._outputs} - self._addresses.keys():
            raise ApiMisuseError(f"the address of {unset} is not set")
        driver.state.get_view(self._activations or 0, _ACTIVATION_BYTES, np.uint8)
        tensors, shapes = {}, dict(self._shapes)
        for name, address in self._addresses.items():
            shape = self.get_tensor_shape(name)
            tensors[name] = driver.state.get_view(address, math.prod(shape), _get_dtype(name)).reshape(shape)

        def execute_graph():
            if self._shapes != shapes:
                raise ApiMisuseError("a CUDA graph was replayed after its execution context changed shape")
            outputs = self._session.run(None, {name: tensors[name] for name in self._inputs})
            for name, output in zip(self._outputs, outputs, strict=True):
                np.copyto(tensors[name], output, casting="no")
            driver.state.batch_sizes.append(len(outputs[0]))
            self._busy = False

        stream = _get_stream(stream_handle)
        if stream.captured_operations is None:
            stream.pending_operations.append(execute_graph)
            self._busy = self._has_run = True
        elif self._has_run:
            stream.captured_operations.append(execute_graph)
        else:
            raise ApiMisuseError("a context must run once with its shapes before it is captured")
        return True

    def _require_idle(self):
        driver.state.require_context()
        if self._busy:
            raise ApiMisuseError("the execution context is still running a batch")


def _get_dtype(name):
    return np.uint8 if name == "pixels" else np.float32


def _get_stream(handle):
    if handle not in driver.state.streams:
        raise ApiMisuseError(f"stream handle {handle} is the default stream or is invalid")
    return driver.state.streams[handle]
