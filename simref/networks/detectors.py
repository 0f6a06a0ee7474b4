"""The two detectors that compare a frame with its reference. Both output half-resolution maps."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from simref.networks.unet import UNet, bin_pixels
from simref.recipe.network_spec import UNetSpec


def compute_difference(x: Tensor, reference: Tensor) -> Tensor:
    """Return |I − R̂|: (B, C, H, W), (B, C, H, W) -> (B, 1, ⌈H/2⌉, ⌈W/2⌉).

    The difference is averaged over 6×6 px before its magnitude is taken, so that noise cancels and a low-contrast
    defect does not.
    """
    return F.avg_pool2d(bin_pixels(x - reference), 3, 1, 1).abs().mean(1, keepdim=True)


class Segmenter(nn.Module):
    """Predicts, for each pixel, the logit that it belongs to a defect."""

    def __init__(self, channels: int, spec: UNetSpec) -> None:
        super().__init__()
        self.unet = UNet(2 * channels, 1, spec.widths, spec.extra_blocks)

    def forward(self, x: Tensor, reference: Tensor) -> Tensor:
        """(B, C, H, W), (B, C, H, W) -> (B, 1, ⌈H/2⌉, ⌈W/2⌉)."""
        # The input is (I, I − R̂), not (I, R̂), so that INT8 quantisation resolves the difference, which is small.
        return (self.unet(torch.cat([x, 2 * (x - reference)], 1)) - 1) * 4
