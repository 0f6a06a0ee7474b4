"""Groups tiles into GPU batches within a fixed memory budget."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from simref.backends.base import Tile
from simref.backends.pixel_conversion import MAX_VALUE_BYTES, compute_device_shapes
from simref.core.errors import BackendError
from simref.recipe.graph_spec import MAX_TILE_PX

PATCH_STRIDE_PX = 8  # PatchCore searches its bank once per patch at this stride
MAX_SEARCH_BYTES = 1 << 30  # memory limit for one batch's matrix of distances to the bank
BATCH_PIXELS = 16 * 512 * 512
TILE_SIDES_PX = (512, MAX_TILE_PX)


@dataclass(frozen=True, slots=True)
class BatchLimit:
    """The maximum `batch` size for tiles of up to `side` × `side` pixels."""

    side_px: int
    batch_size: int


def compute_search_bytes(limit: BatchLimit, bank_size: int) -> int:
    """Return the size of the float32 matrix of distances from every patch of a full batch to every bank entry."""
    return limit.batch_size * math.ceil(limit.side_px / PATCH_STRIDE_PX) ** 2 * bank_size * 4


def compute_batch_limits(bank_size: int) -> list[BatchLimit]:
    """Return one limit per entry of TILE_SIDES_PX.

    The memory budget is enforced here because TensorRT would accept a search that fits on no GPU.
    """
    limits = []
    for side in TILE_SIDES_PX:
        bytes_per_tile = compute_search_bytes(BatchLimit(side, 1), bank_size)
        if bytes_per_tile > MAX_SEARCH_BYTES:
            raise BackendError(
                f"searching a bank of {bank_size:,} entries takes {bytes_per_tile >> 20:,} MiB per {side} px tile, "
                f"but the GPU limit is {MAX_SEARCH_BYTES >> 20:,} MiB; use --backend openvino, or a smaller bank"
            )
        limits.append(BatchLimit(side, min(BATCH_PIXELS // side**2, MAX_SEARCH_BYTES // bytes_per_tile)))
    return limits


def find_limit_index(limits: list[BatchLimit], height: int, width: int) -> int:
    for index, limit in enumerate(limits):
        if max(height, width) <= limit.side_px:
            return index
    raise ValueError(f"a tile of {width}×{height} px exceeds the maximum side of {limits[-1].side_px} px")


def group_into_batches(tiles: list[Tile], limits: list[BatchLimit]) -> Iterator[list[int]]:
    """Yield batches of tile indices. A batch's tiles have one shape and dtype, and all or none have a reference."""
    groups = defaultdict(list)
    for index, tile in enumerate(tiles):
        groups[tile.pixels.shape, tile.pixels.itemsize, tile.reference is None].append(index)
    for ((height, width, _), *_), indices in groups.items():
        batch_size = limits[find_limit_index(limits, height, width)].batch_size
        yield from (indices[start : start + batch_size] for start in range(0, len(indices), batch_size))


def compute_tensor_capacities(limits: list[BatchLimit], channels: int) -> dict[str, int]:
    """Return each tensor's maximum element count over all the batches that `limits` allow."""
    max_shapes = [
        compute_device_shapes(limit.batch_size, channels, limit.side_px, limit.side_px, MAX_VALUE_BYTES)
        for limit in limits
    ]
    return {name: max(math.prod(shapes[name]) for shapes in max_shapes) for name in max_shapes[0]}
