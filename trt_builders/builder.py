"""Compiles one ONNX graph. The network is strongly typed, so the file's tensor types determine its precision."""

from collections.abc import Sequence
from pathlib import Path

from simref.trt_builders.library import EngineError, TensorRtLibrary

Shape = tuple[int, ...]
Profile = dict[str, tuple[Shape, Shape, Shape]]  # the minimum, optimal and maximum shape of each input


def build_engine(library: TensorRtLibrary, graph_path: Path, profiles: Sequence[Profile]) -> bytes:
    """Return the serialised engine, with its optimisation profiles in the order of `profiles`."""
    trt = library.trt
    library.pop_errors()  # discard errors that were logged before this build
    builder = trt.Builder(library.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger)
    if not parser.parse(graph_path.read_bytes()):
        reasons = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise EngineError(f"{library.version} cannot parse {graph_path}: {reasons or library.pop_errors()}")

    config = builder.create_builder_config()
    # TF32 has the same 10-bit mantissa as FP16, which is too coarse for the parts of the graph that are kept in FP32.
    config.clear_flag(trt.BuilderFlag.TF32)
    if library.targets_turing:
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM75, 0)
    for shape_ranges in profiles:
        profile = builder.create_optimization_profile()
        for name, shapes in shape_ranges.items():
            profile.set_shape(name, *shapes)
        if config.add_optimization_profile(profile) < 0:
            raise EngineError(
                f"{library.version} rejects the shapes {shape_ranges} for {graph_path}: {library.pop_errors()}"
            )

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise EngineError(f"{library.version} cannot build {graph_path} for {library.target}: {library.pop_errors()}")
    return bytes(plan)
