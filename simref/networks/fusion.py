"""Pools each detector's evidence over several scales, and fuses the three detectors."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from simref.core.result import DETECTORS
from simref.networks.unet import bin_pixels, crop_like
from simref.recipe.graph_spec import SCORE_STRIDE_PX

BLOCK_PX = 8  # PatchCore's stride, at which all evidence is pooled
DETECTOR_COUNT = len(DETECTORS)
# A block gets a window's whole score if it has this fraction of the window's highest evidence.
FULL_SCORE_EVIDENCE_RATIO = 0.5
POWER_OFFSET = 0.05  # a root is infinitely steep at 0, where it would magnify rounding errors


def compute_block_evidence(evidence: Tensor, distance: Tensor) -> Tensor:
    """Return the three detectors' peaks in each block, then their means: (B, 6, ⌈H/8⌉, ⌈W/8⌉).

    The segmenter's mean is that of softplus(logit), which is near 0 on clean pattern and grows with a defect's area.
    """
    # Threshold fitting assumes an exponential tail. On clean pattern, the logarithm of the distance has one.
    log_distance = (distance + 0.01).log()
    additive = torch.cat([evidence[:, :1], F.softplus(evidence[:, 1:])], 1)
    peaks, means = F.max_pool2d(evidence, BLOCK_PX // 2, ceil_mode=True), bin_pixels(bin_pixels(additive))
    return torch.cat([peaks, log_distance, means, log_distance], 1)


def reduce_to_cells(blocks: Tensor) -> Tensor:
    return F.max_pool2d(blocks, SCORE_STRIDE_PX // BLOCK_PX, ceil_mode=True)


class Fusion(nn.Module):
    """Calibration sets the buffers. Each stage's output is about 1 at its threshold."""

    baseline: Tensor  # the median of each channel of the block evidence
    unit: Tensor  # the threshold of each channel of `pool_evidence`
    exponent: Tensor  # gives those channels' tails one slope, so that they agree at any false-alarm rate and area
    joint_weight: Tensor
    solo_weight: Tensor

    def __init__(self, window_sizes: Sequence[int]) -> None:
        """`window_sizes` are the sides of the pooling windows, as odd numbers of blocks."""
        super().__init__()
        self.window_sizes = tuple(window_sizes)
        pooled_count = DETECTOR_COUNT * (1 + len(window_sizes))
        self.register_buffer("baseline", torch.zeros(1, 2 * DETECTOR_COUNT, 1, 1))
        for name in ("unit", "exponent"):
            self.register_buffer(name, torch.ones(1, pooled_count, 1, 1))
        for name in ("joint_weight", "solo_weight"):
            self.register_buffer(name, torch.ones(1, DETECTOR_COUNT, 1, 1))

    def pool_evidence(self, blocks: Tensor) -> Tensor:
        """Return the detectors' peaks, then their means over each window size: (B, 3 · (1 + windows), h, w)."""
        peaks, means = (blocks - self.baseline).split(DETECTOR_COUNT, 1)
        return F.relu(torch.cat([peaks, *(_pool_window(means, size) for size in self.window_sizes)], 1))

    def score_detectors(self, pooled: Tensor) -> Tensor:
        """Return each detector's score at its most significant scale: (B, 3, h, w)."""
        scores = (pooled / self.unit + POWER_OFFSET) ** self.exponent
        return reduce(torch.maximum, scores.split(DETECTOR_COUNT, 1))

    def score_jointly(self, scores: Tensor) -> Tensor:
        """Return the weighted L2 norm of the detectors' `scores`, which exceeds 1 where weak responses coincide."""
        return (scores * self.joint_weight).square().sum(1, True).sqrt()

    def fuse(self, scores: Tensor) -> Tensor:
        """Return the joint score or the highest solo score, so that no detector can veto another: (B, 1, h, w)."""
        return torch.maximum(self.score_jointly(scores), (scores * self.solo_weight).amax(1, True))

    def score_blocks(self, blocks: Tensor) -> Tensor:
        """Return the detectors' scores and, last, the fused score, from block evidence: (B, 4, h, w)."""
        scores = self.score_detectors(self.pool_evidence(blocks))
        return torch.cat([scores, self.fuse(scores)], 1)

    def forward(self, evidence: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
        """Return `cells` and `detail`, as `graph_spec` defines them, from `evidence` and PatchCore's `distance`."""
        scores = self.score_blocks(compute_block_evidence(evidence, distance))
        fused_detail = crop_like(F.interpolate(scores[:, DETECTOR_COUNT:], scale_factor=BLOCK_PX / 2), evidence)
        return reduce_to_cells(scores), torch.cat([fused_detail, evidence[:, 1:]], 1)


def _pool_window(means: Tensor, size: int) -> Tensor:
    """Return the mean over the window around each block, attenuated where the block is not a cause of that mean.

    Without the attenuation, a strong defect would raise the score of the clean pattern for half a window around it.
    """
    if size == 1:
        return means
    window_mean, window_peak = means, means
    for kernel, padding in ((1, size), (0, size // 2)), ((size, 1), (size // 2, 0)):
        window_mean = F.avg_pool2d(window_mean, kernel, 1, padding)
        window_peak = F.max_pool2d(window_peak, kernel, 1, padding)
    contribution = (means / (FULL_SCORE_EVIDENCE_RATIO * window_peak).clamp(min=1e-6)).clamp(0, 1)
    return window_mean * contribution * contribution
