"""Validates and times each GPU back end on this host, and compares it with PatchCore and EfficientAD-S.

    python benchmarks/gpu.py simref-demo/recipe

The peers run in FP16 through the torch back end, so they also get integer uploads, pinned buffers, channels-last,
batches, CUDA graphs and fused kernels. A "plain" row is the fallback path: torch without fusion, or TensorRT without
CUDA graphs. The exit status is 1 if a back end fails validation against the recipe's probes.
"""

import argparse
import sys
from pathlib import Path

import cv2
import numpy as np
import torch
from gpu_peers import PEERS
from torch import Tensor, nn
from torch.nn import functional as F

from simref.backends import validation
from simref.backends.base import Backend, Tile
from simref.backends.batching import BatchLimit
from simref.backends.benchmark import BenchmarkResult, measure_speed
from simref.backends.device import find_gpu
from simref.backends.selection import select_backend
from simref.backends.torch_cuda import TorchCudaBackend
from simref.core.errors import BackendError
from simref.inspection.inspector import Inspector
from simref.recipe.graph_spec import compute_tensor_shapes
from simref.simulator.sem import Simulator

PEER_BATCH_SIZE = 16


class _Passthrough(nn.Module):
    def forward(self, frame: Tensor, *_: Tensor) -> tuple[Tensor]:
        return (frame,)


class _PeerGraph(nn.Module):
    """Runs a peer as the last graph, and resizes its scores to the shapes that a stream slot expects."""

    def __init__(self, peer: nn.Module) -> None:
        super().__init__()
        self.peer = peer.half().eval()

    def forward(self, frame: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        shapes = compute_tensor_shapes(*frame.shape)
        scores = self.peer(frame.half().expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last))
        cells, detail = (F.interpolate(scores, shapes[name][2:]).expand(shapes[name]) for name in ("cells", "detail"))
        return cells, detail


def create_peer_backend(peer: nn.Module, pixels: np.ndarray, fused: bool) -> Backend:
    limits = [BatchLimit(max(pixels.shape), PEER_BATCH_SIZE)]
    frame = pixels[..., None].astype(np.uint16) * (65535 // np.iinfo(pixels.dtype).max)
    modules = {"generator": _Passthrough(), "segmenter": _Passthrough(), "patchcore": _PeerGraph(peer)}
    return TorchCudaBackend(modules, limits, 1, "fp16", np.stack([frame] * PEER_BATCH_SIZE) if fused else None)


def time_graphs(backend: Backend, pixels: np.ndarray, seconds: float) -> BenchmarkResult:
    tile = Tile(np.atleast_3d(pixels), 1 / np.iinfo(pixels.dtype).max, download_threshold=np.inf)
    return measure_speed(backend.run, tile, backend.batch_size, backend.concurrency, seconds)


def time_simref(recipe: Path, name: str, pixels: np.ndarray, seconds: float) -> dict[str, BenchmarkResult]:
    inspector = Inspector(recipe, name)
    backend, result = inspector.backend, inspector.inspect(pixels)
    if result.score is None:
        sys.exit(f"the recipe cannot inspect the frame ({result.reason}); pass another with --frame")
    validation_result = validation.validate_backend(backend, inspector.recipe)
    label = f"simref, {name} {backend.precision}"
    print(
        f"{label}: probe error {validation_result.error:.4f} of {validation_result.tolerance} allowed; "
        f"the frame is {result.verdict}"
    )
    end_to_end = measure_speed(inspector.inspect_batch, pixels, backend.batch_size, backend.concurrency, seconds)
    speeds = {f"{label}, frame to result": end_to_end, f"{label}, graphs only": time_graphs(backend, pixels, seconds)}
    print(f"{label}: {backend.get_memory_bytes() >> 20:,} MiB of GPU memory")
    plain_backend = select_backend(name).open_plain(inspector.recipe, backend.precision)
    return speeds | {f"{label}, graphs only, plain": time_graphs(plain_backend, pixels, seconds)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--frame", help="a grey frame of the recipe's layer; by default 512×512 of the demo's lines")
    parser.add_argument("--seconds", type=float, default=10, help="measurement time for each row of the table")
    parser.add_argument("--fuse-peers", nargs="+", default=[], help="compile only these peers, to save time")
    options = parser.parse_args()
    if (gpu := find_gpu()) is None:
        sys.exit("there is no NVIDIA GPU to measure")
    pixels = (
        cv2.imread(options.frame, cv2.IMREAD_ANYDEPTH) if options.frame else Simulator("lines").generate_frame(0).pixels
    )
    if pixels is None:
        sys.exit(f"cannot read --frame {options.frame}")
    print(f"{gpu.name}, torch {torch.__version__}, {pixels.shape[1]}×{pixels.shape[0]} px")

    simref_speeds, peer_speeds, exit_status = {}, {}, 0
    for name in ("tensorrt", "torch"):
        try:
            if select_backend(name).device != gpu.name:
                raise BackendError("this build of torch has no CUDA")
        except BackendError as error:
            print(f"{name} is not measured: {error}")
            continue
        try:
            simref_speeds |= time_simref(options.recipe, name, pixels, options.seconds)
        except BackendError as error:
            print(f"{name} FAILED: {error}")
            exit_status = 1
    if torch.version.cuda:
        for name, create_peer in PEERS.items():
            for path_name in ("plain", "fused") if name in options.fuse_peers or not options.fuse_peers else ("plain",):
                try:
                    backend = create_peer_backend(create_peer(), pixels, fused=path_name == "fused")
                except BackendError as error:
                    print(f"{name}, {path_name}, is not measured: {error}")
                    continue
                peer_speeds[f"{name}, graphs only, {path_name}"] = time_graphs(backend, pixels, options.seconds)

    fastest_peer_rate = max((speed.frames_per_s for speed in peer_speeds.values()), default=np.nan)
    print("\n| What | Frames/s | Times the fastest peer | One frame: median, ms | 99th percentile, ms |")
    print("|---|---|---|---|---|")
    for label, speed in (simref_speeds | peer_speeds).items():
        rate = speed.frames_per_s
        print(
            f"| {label} | {rate:,.0f} | {rate / fastest_peer_rate:.2f} | {speed.median_ms:.2f} | {speed.p99_ms:.2f} |"
        )
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
