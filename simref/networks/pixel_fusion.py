"""The fusion of format-1 recipes, which scores each pixel alone. The torch back end needs it to run them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from simref.networks.unet import crop_like
from simref.recipe.graph_spec import SCORE_STRIDE_PX


class PixelFusion(nn.Module):
    """Fuses by weighted L2 norm: one strong response exceeds the threshold, and weak ones do so only together."""

    origin: Tensor
    unit: Tensor
    weight: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Calibration sets these so that each normalised map is 0 on typical clean pattern and 1 at its threshold.
        self.register_buffer("origin", torch.tensor([0.0, -30.0, -10.0]).view(1, 3, 1, 1))
        self.register_buffer("unit", torch.ones(1, 3, 1, 1))
        self.register_buffer("weight", torch.ones(1, 3, 1, 1))

    def forward(self, evidence: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
        """Return `cells` and `detail`, as `graph_spec` defines them, from `evidence` and PatchCore's `distance`."""
        # Threshold fitting assumes an exponential tail. On clean pattern, the logarithm of the distance has one.
        log_distance = F.interpolate((distance + 0.01).log(), scale_factor=2.0, mode="bilinear")
        raw_maps = torch.cat([evidence, crop_like(F.interpolate(log_distance, scale_factor=2.0), evidence)], 1)
        scores = F.relu((raw_maps - self.origin) / self.unit)
        fused = (scores * scores * self.weight).sum(1, keepdim=True).sqrt()
        cells = F.max_pool2d(torch.cat([scores, fused], 1), SCORE_STRIDE_PX // 2, ceil_mode=True)
        return cells, torch.cat([fused, evidence[:, 1:]], 1)
