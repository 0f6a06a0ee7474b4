"""The inpainting generator, which maps a frame to its simulated reference."""

from torch import Tensor, nn
from torch.nn import functional as F

from simref.networks.unet import UNet, crop_like
from simref.recipe.network_spec import DEFAULT_NETWORKS, UNetSpec


class Inpainter(nn.Module):
    """Predicts a normalised frame's noise and defects, and subtracts them: (B, C, H, W) -> (B, C, H, W)."""

    def __init__(self, channels: int, spec: UNetSpec = DEFAULT_NETWORKS.generator) -> None:
        super().__init__()
        self.unet = UNet(channels, 4 * channels, spec.widths, spec.extra_blocks)

    def forward(self, x: Tensor) -> Tensor:
        return x + crop_like(F.pixel_shuffle(-self.unet(x), 2), x)

    def sample(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Same interface as `Vae.sample`. There are no latent variables, so the KL divergence is zero."""
        return self(x), x.new_zeros(())
