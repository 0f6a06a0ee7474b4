"""The graphs of a recipe, and the names and shapes of their tensors."""

import math

# A tile's height and width range from MIN_SIDE_PX to MAX_TILE_PX. Larger tiles would overlap less, but use more memory.
MAX_TILE_PX = 1280
SCORE_STRIDE_PX = 16

# Graphs run in this order, chained by tensor name. Every tensor between them is float32, with B, H and W dynamic.
#   frame (B, C, H, W), in 0..1            reference (B, C, H, W), in 0..1
#   evidence (B, 2, ⌈H/2⌉, ⌈W/2⌉)          the outputs of the difference detector and the segmenter
#   cells (B, 4, ⌈H/16⌉, ⌈W/16⌉)           maxima of the three detectors and, last, of their fusion
#   detail (B, 2, ⌈H/2⌉, ⌈W/2⌉)            the fused map, and the segmenter's logit
GRAPHS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {  # graph name: (input names, output names)
    "generator": (("frame",), ("reference",)),
    "segmenter": (("frame", "reference"), ("evidence",)),
    "patchcore": (("frame", "evidence"), ("cells", "detail")),
}


TensorShapes = dict[str, tuple[int, int, int, int]]


def compute_tensor_shapes(batch_size: int, channel_count: int, height: int, width: int) -> TensorShapes:
    half_resolution_shape = (batch_size, 2, math.ceil(height / 2), math.ceil(width / 2))
    return {
        "frame": (batch_size, channel_count, height, width),
        "reference": (batch_size, channel_count, height, width),
        "evidence": half_resolution_shape,
        "detail": half_resolution_shape,
        "cells": (batch_size, 4, math.ceil(height / SCORE_STRIDE_PX), math.ceil(width / SCORE_STRIDE_PX)),
    }
