"""PatchCore: the distance from each patch's pretrained features to the nearest entry of a memory bank."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from simref.networks.unet import ResidualBlock, bin_pixels, make_conv, upsample_like

STAGE_CHANNELS = [64, 128]  # output channels of the backbone's two stages
FEATURE_CHANNELS = sum(STAGE_CHANNELS)


class Backbone(nn.Module):
    """The first two stages of ResNet-18, at strides 8 and 16."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.stem = make_conv(channels, 64, 7, stride=2)
        self.layer1 = nn.Sequential(ResidualBlock(64, 64), ResidualBlock(64, 64))
        self.layer2 = nn.Sequential(ResidualBlock(64, 128, stride=2), ResidualBlock(128, 128))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # Filters trained on photographs respond to shot noise as texture. 2×2 binning halves the noise and quarters the
        # computation.
        x = bin_pixels(x).to(self.stem.weight.dtype)
        fine = self.layer1(F.max_pool2d(F.relu(self.stem(x)), 3, 2, 1))
        return fine.float(), self.layer2(fine).float()


def compute_patch_features(fine: Tensor, coarse: Tensor) -> Tensor:
    """Concatenate and smooth the backbone's two outputs: (B, FEATURE_CHANNELS, ⌈H/8⌉, ⌈W/8⌉)."""
    return _average_neighbourhood(torch.cat([fine, upsample_like(coarse, fine)], 1))


def _average_neighbourhood(features: Tensor) -> Tensor:
    return F.avg_pool2d(features, 3, 1, 1, count_include_pad=False)


class Projection(nn.Module):
    """Maps backbone features to the bank's embedding space, in which distance responds to defects but not to noise."""

    def __init__(self, embedding_dimensions: int, hidden_channels: int = 64) -> None:
        super().__init__()
        self.direct = make_conv(FEATURE_CHANNELS, embedding_dimensions, 1)
        self.hidden = make_conv(FEATURE_CHANNELS, hidden_channels, 1, gain=0.7)
        self.output = make_conv(hidden_channels, embedding_dimensions, 1, gain=0)

    def forward(self, features: Tensor) -> Tensor:
        return self.direct(features) + self.output(F.relu(self.hidden(features)))

    def project_stages(self, fine: Tensor, coarse: Tensor) -> Tensor:
        """Compute `forward` of the patch features from the backbone's outputs, with half the operations.

        The linear layers commute with upsampling and pooling, so they are applied first.
        """

        def apply_and_pool(layer: nn.Conv2d) -> Tensor:
            fine_weight, coarse_weight = layer.weight[:, : STAGE_CHANNELS[0]], layer.weight[:, STAGE_CHANNELS[0] :]
            return _average_neighbourhood(
                F.conv2d(fine, fine_weight, layer.bias) + upsample_like(F.conv2d(coarse, coarse_weight), fine)
            )

        return apply_and_pool(self.direct) + self.output(F.relu(apply_and_pool(self.hidden)))


def compute_nearest_distance(patches: Tensor, bank: Tensor) -> Tensor:
    """Return each patch's distance to its nearest bank entry: (B, D, H, W), (K, D) -> (B, 1, H, W).

    Requires float32: |a|² − 2ab + |b|² suffers catastrophic cancellation in float16.
    """
    nearest = F.conv2d(patches, -2 * bank[:, :, None, None], bank.square().sum(1)).amin(1, keepdim=True)
    return (nearest + (patches * patches).sum(1, keepdim=True)).clamp(min=0).sqrt()


class PatchCore(nn.Module):
    bank: Tensor

    def __init__(self, channels: int, bank_size: int, embedding_dimensions: int) -> None:
        super().__init__()
        self.backbone = Backbone(channels)
        self.projection = Projection(embedding_dimensions)
        self.register_buffer("bank", torch.zeros(bank_size, embedding_dimensions))

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, 1, ⌈H/8⌉, ⌈W/8⌉)."""
        return compute_nearest_distance(self.projection.project_stages(*self.backbone(x)), self.bank)
