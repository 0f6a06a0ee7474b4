"""The recipe's fixed affine mapping between intensities and the networks' normalised units."""

import numpy as np
import torch
from torch import Tensor, nn

MAX_MAGNITUDE = 8.0  # keeps a saturated frame of a low-contrast layer within the FP16 range


class Normaliser(nn.Module):
    """Uses per-recipe statistics, because with per-frame ones a large defect would shift the rest of its frame."""

    mean: Tensor
    spread: Tensor  # the standard deviation

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(1, channels, 1, 1))
        self.register_buffer("spread", torch.ones(1, 1, 1, 1))

    def fit(self, mean: np.ndarray, std: float) -> Normaliser:
        self.mean.view(-1).copy_(torch.from_numpy(mean))
        self.spread.fill_(std)
        return self

    def forward(self, frame: Tensor) -> Tensor:
        return ((frame - self.mean) / self.spread).clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE)

    def denormalise(self, x: Tensor) -> Tensor:
        return x * self.spread + self.mean
