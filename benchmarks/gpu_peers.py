"""PatchCore and EfficientAD-S with random weights, for timing only: (B, 3, H, W) -> (B, 1, h, w) scores.

Each has the published layers, with batch normalisation folded in and no smoothing of its score map, which favours it.
Run as a script, this prints each peer's output shape for two frames of 512×512.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from simref.networks.unet import ResidualBlock, make_conv


class Bottleneck(nn.Module):
    """The block of Wide ResNet-50, whose inner layers are half as wide as its output."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        inner_channels = out_channels // 2
        self.body = nn.Sequential(
            make_conv(in_channels, inner_channels, 1),
            nn.ReLU(),
            make_conv(inner_channels, inner_channels, 3, stride),
            nn.ReLU(),
            make_conv(inner_channels, out_channels, 1),
        )
        self.shortcut = (
            make_conv(in_channels, out_channels, 1, stride) if in_channels != out_channels else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


class PatchCore(nn.Module):
    """Features of a ResNet's second and third stages. The bank is a fraction of the patches of 60 512×512 frames."""

    def __init__(self, wide: bool) -> None:
        super().__init__()
        block, width, depths, bank_fraction = (
            (Bottleneck, 256, (3, 4, 6), 0.1) if wide else (ResidualBlock, 64, (2, 2, 2), 0.01)
        )

        def make_stage(in_channels: int, out_channels: int, depth: int, stride: int) -> nn.Module:
            return nn.Sequential(
                block(in_channels, out_channels, stride), *(block(out_channels, out_channels) for _ in range(depth - 1))
            )

        self.stem = nn.Sequential(
            make_conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), make_stage(64, width, depths[0], 1)
        )
        self.stage2, self.stage3 = (
            make_stage(width, 2 * width, depths[1], 2),
            make_stage(2 * width, 4 * width, depths[2], 2),
        )
        # Computes -2ab + |b|², as simref's memory bank search does.
        self.bank = nn.Conv2d(6 * width, int(bank_fraction * 60 * 64 * 64), 1)

    def forward(self, x: Tensor) -> Tensor:
        stage2 = self.stage2(self.stem(x))
        fine, coarse = (F.avg_pool2d(features, 3, 1, 1) for features in (stage2, self.stage3(stage2)))
        patches = torch.cat([fine, F.interpolate(coarse, fine.shape[2:], mode="bilinear")], 1)
        return self.bank(patches).amin(1, keepdim=True) + patches.square().sum(1, keepdim=True)


def _make_patch_descriptor(out_channels: int) -> nn.Module:
    pooled = [
        layer for channels in ((3, 128), (128, 256)) for layer in (nn.Conv2d(*channels, 4), nn.ReLU(), nn.AvgPool2d(2))
    ]
    return nn.Sequential(*pooled, nn.Conv2d(256, 256, 3), nn.ReLU(), nn.Conv2d(256, out_channels, 4))


class EfficientAdS(nn.Module):
    """A teacher, a student and an autoencoder. Each side of a frame must be at least 256 px."""

    def __init__(self) -> None:
        super().__init__()
        self.teacher, self.student = _make_patch_descriptor(384), _make_patch_descriptor(768)
        widths = ((3, 32), (32, 32), (32, 64), (64, 64), (64, 64))
        downsampling = [layer for channels in widths for layer in (nn.Conv2d(*channels, 4, 2, 1), nn.ReLU())]
        self.encoder = nn.Sequential(*downsampling, nn.Conv2d(64, 64, 8))
        self.decoder = nn.ModuleList(nn.Conv2d(64, 64, 4, padding=2) for _ in range(6))
        self.head = nn.Sequential(make_conv(64, 64), nn.ReLU(), make_conv(64, 384))

    def forward(self, x: Tensor) -> Tensor:
        teacher, student, latent = self.teacher(x), self.student(x), self.encoder(x)
        for layer, (stride, trim_px) in zip(
            self.decoder, ((64, 1), (32, 0), (16, 1), (8, 0), (4, 1), (2, 1)), strict=True
        ):
            latent = F.relu(
                layer(F.interpolate(latent, [side // stride - trim_px for side in x.shape[2:]], mode="bilinear"))
            )
        decoded = self.head(F.interpolate(latent, teacher.shape[2:], mode="bilinear"))
        return ((teacher - student[:, :384]).square() + (decoded - student[:, 384:]).square()).mean(1, keepdim=True)


PEERS = {
    "PatchCore, Wide ResNet-50, 10% bank": lambda: PatchCore(wide=True),
    "PatchCore, ResNet-18, 1% bank": lambda: PatchCore(wide=False),
    "EfficientAD-S": EfficientAdS,
}

if __name__ == "__main__":
    with torch.device("meta"):
        for name, create_peer in PEERS.items():
            print(f"{name}: {tuple(create_peer()(torch.empty(2, 3, 512, 512)).shape)}")
