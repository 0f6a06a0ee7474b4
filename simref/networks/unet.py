"""The U-Net with a ResNet encoder on which the generator and the segmenter are built."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F


def make_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, gain: float = 1.0
) -> nn.Conv2d:
    """Create a zero-padded convolution. Reflection padding would add spurious structure at the frame's border."""
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2)
    nn.init.normal_(layer.weight, std=gain * (2 / (in_channels * kernel_size**2)) ** 0.5)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def crop_like(x: Tensor, target: Tensor) -> Tensor:
    """Crop `x` to the size of `target`. Upsampling overshoots an odd size by one; cropping avoids padding frames."""
    return x[:, :, : target.shape[2], : target.shape[3]]


def bin_pixels(x: Tensor) -> Tensor:
    """Average 2×2 pixel blocks. For an odd size, the last row or column forms blocks of its own."""
    return F.avg_pool2d(F.pad(x, (0, 1, 0, 1), mode="replicate"), 2)


def upsample_like(x: Tensor, target: Tensor) -> Tensor:
    """Upsample `x` to the size of `target`, which must be twice its size or one less.

    For those sizes, nearest-neighbour interpolation is equivalent to doubling and cropping.
    """
    return F.interpolate(x, target.shape[2:])


class ResidualBlock(nn.Module):
    """ResNet's basic block, with any batch normalisation folded into its convolutions."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = make_conv(in_channels, out_channels, stride=stride)
        self.conv2 = make_conv(out_channels, out_channels, gain=0.3)
        self.shortcut = make_conv(in_channels, out_channels, 1, stride, gain=0.7) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.conv2(F.relu(self.conv1(x))) + self.shortcut(x))


class Encoder(nn.Module):
    """Computes one feature map per entry of `widths`, at strides 2, 4, 8 and so on."""

    def __init__(self, in_channels: int, widths: Sequence[int], extra_blocks: Sequence[int]) -> None:
        super().__init__()
        self.stem = make_conv(in_channels, widths[0], 5, stride=2)
        self.stages = nn.ModuleList(
            nn.Sequential(
                ResidualBlock(fine_width, coarse_width, stride=2),
                *(ResidualBlock(coarse_width, coarse_width) for _ in range(block_count)),
            )
            for (fine_width, coarse_width), block_count in zip(pairwise(widths), extra_blocks, strict=True)
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        features = [F.relu(self.stem(x))]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features


class Decoder(nn.Module):
    """Merges the encoder's feature maps, from the coarsest to stride 2."""

    def __init__(self, widths: Sequence[int], out_channels: int) -> None:
        super().__init__()
        self.narrow = nn.ModuleList(
            make_conv(coarse_width, fine_width, 1, gain=0.5) for fine_width, coarse_width in pairwise(widths)
        )
        self.merge = nn.ModuleList(make_conv(fine_width, fine_width) for fine_width in widths[:-1])
        self.head = make_conv(widths[0], out_channels, 1, gain=0.1)

    def forward(self, features: list[Tensor]) -> Tensor:
        x = features[-1]
        for level in reversed(range(len(self.merge))):
            x = F.relu(self.merge[level](features[level] + upsample_like(self.narrow[level](x), features[level])))
        return self.head(x)


class UNet(nn.Module):
    """(B, in_channels, H, W) -> (B, out_channels, ⌈H/2⌉, ⌈W/2⌉), in float32 regardless of the weights' dtype."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        widths: Sequence[int],
        extra_blocks: Sequence[int],
        decoder_class: type[Decoder] = Decoder,
    ) -> None:
        super().__init__()
        self.encoder = Encoder(in_channels, widths, extra_blocks)
        self.decoder = decoder_class(widths, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.decoder(self.encoder(x.to(self.decoder.head.weight.dtype))).float()
