import math
from types import SimpleNamespace

import numpy as np
import pytest

from simref.backends.base import TileOutputs
from simref.core.frame import MIN_SIDE_PX
from simref.inspection.tiling import HALO_PX, TiledFrame, run_tiled_inference, split_axis
from simref.recipe.graph_spec import MAX_TILE_PX, SCORE_STRIDE_PX


def test_split_axis_partitions_every_length_within_the_tile_limit():
    for length in [*range(MIN_SIDE_PX, 4000), *range(4000, 70_000, 37)]:
        spans = split_axis(length)
        assert [span.output_range.start for span in spans] == [0, *(span.output_range.stop for span in spans[:-1])]
        assert spans[-1].output_range.stop == length
        for span in spans:
            assert span.output_range.start < span.output_range.stop
            assert MIN_SIDE_PX <= span.input_range.stop - span.input_range.start <= MAX_TILE_PX
            assert span.input_range.start % SCORE_STRIDE_PX == 0
            assert span.output_range.start % SCORE_STRIDE_PX == 0
            assert span.input_range.start == 0 or span.output_range.start - span.input_range.start >= HALO_PX
            assert span.output_range.stop == length or span.input_range.stop - span.output_range.stop >= HALO_PX
        assert len({span.input_range.stop - span.input_range.start for span in spans}) == 1
        assert sum(span.input_range.stop - span.input_range.start for span in spans) < 1.11 * length


@pytest.mark.parametrize(("batch_size", "concurrency"), [(1, 1), (1, 4), (16, 3)])
@pytest.mark.parametrize("shape", [(33, 47), (1281, 64), (1301, 2049), (2500, 3333)])
def test_run_tiled_inference_stitches_tiles_at_their_positions(shape, batch_size, concurrency):
    def echo_tile(tile):
        plane = tile.pixels[..., 0].astype(np.float32)
        return TileOutputs(np.stack([plane[::16, ::16]] * 4), np.stack([plane[::2, ::2]] * 2), plane[None] * tile.scale)

    pixels = np.random.default_rng(0).integers(256, size=(*shape, 1), dtype=np.uint8)
    tiled_frame = TiledFrame(pixels, 1 / 255, math.inf)
    backend = SimpleNamespace(
        batch_size=batch_size, concurrency=concurrency, run=lambda tiles: [*map(echo_tile, tiles)]
    )
    run_tiled_inference([tiled_frame], backend)

    assert (tiled_frame.cells == pixels[::16, ::16, 0]).all()
    assert (tiled_frame.detail == pixels[::2, ::2, 0]).all()
    assert (tiled_frame.reference == pixels[..., 0]).all()
