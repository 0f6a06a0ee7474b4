"""The interface between the inspector and a back end, which only runs a recipe's graphs."""

from typing import Protocol

import msgspec
import numpy as np


class Tile(msgspec.Struct, frozen=True, eq=False):
    """A rectangular region of a frame: the unit of inference."""

    pixels: np.ndarray  # (H, W, C), uint8 or uint16; may be a strided, read-only view
    scale: float  # multiplier that maps `pixels` to 0..1
    download_threshold: float  # `detail` and `reference` are returned only if a fused cell exceeds this
    reference: np.ndarray | None = None  # captured reference, (C, H, W) float32; replaces the generator's output

    def write_pixels(self, destination: np.ndarray) -> None:
        """Write the scaled pixels to `destination`, one (C, H, W) float32 batch element of the `frame` tensor."""
        np.multiply(self.pixels.transpose(2, 0, 1), np.float32(self.scale), out=destination)

    def needs_detail(self, cells: np.ndarray) -> bool:
        return bool(cells[-1].max() > self.download_threshold)


class TileOutputs(msgspec.Struct, frozen=True, eq=False):
    """The graphs' outputs for one tile, without the batch axis. The caller owns the arrays."""

    cells: np.ndarray
    detail: np.ndarray | None
    reference: np.ndarray | None


class Backend(Protocol):
    name: str  # tensorrt, torch or openvino
    precision: str  # fp32, fp16 or int8
    concurrency: int  # number of threads calling `run` that saturates the device
    batch_size: int  # preferred number of tiles per call to `run`

    def run(self, tiles: list[Tile]) -> list[TileOutputs]:
        """Run any number of `tiles` of any shapes, and return their outputs in the same order. Thread-safe."""
