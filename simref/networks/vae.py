"""The VAE generator: a top-down hierarchy of latents, after Child's very deep VAE, reduced in size for throughput."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from simref.networks.unet import Decoder, UNet, crop_like, make_conv, upsample_like
from simref.recipe.network_spec import DEFAULT_NETWORKS, UNetSpec

LATENT_CHANNELS = (3, 8, 16, 16)  # at strides 4, 8, 16 and 32


class Latent(nn.Module):
    """The latent variables of one scale.

    The prior is conditioned on the coarser scales, and the posterior also on the encoder's features.
    """

    def __init__(self, width: int, latent_channels: int) -> None:
        super().__init__()
        self.prior_head = make_conv(width, 2 * latent_channels, 1, gain=0.1)
        self.compare = make_conv(2 * width, width)
        self.posterior_head = make_conv(width, 2 * latent_channels, 1, gain=0.5)
        self.embed_head = make_conv(latent_channels, width, 1)
        self.refine = make_conv(width, width)

    def forward(self, state: Tensor, encoder_features: Tensor, divergences: list[Tensor] | None) -> Tensor:
        """Sample the posterior and append its KL divergence to `divergences`, or use its mean if that is None."""
        prior_mean, prior_std_logit = self.prior_head(state).chunk(2, 1)
        # The posterior is parameterised relative to the prior, which keeps the KL divergence stable while both train.
        offset, std_ratio_logit = self.posterior_head(
            F.relu(self.compare(torch.cat([state, encoder_features], 1)))
        ).chunk(2, 1)
        if divergences is not None:
            log_std_ratio = F.logsigmoid(std_ratio_logit - 1)
            divergences.append((0.5 * (offset.square() + (2 * log_std_ratio).exp() - 1) - log_std_ratio).sum())
            offset = offset + log_std_ratio.exp() * torch.randn_like(offset)
        return F.relu(self.refine(state + self.embed_head(prior_mean + prior_std_logit.sigmoid() * offset)))


class TopDown(Decoder):
    """A decoder without skip connections: the output depends on the frame only through the latent variables."""

    def __init__(self, widths: Sequence[int], out_channels: int) -> None:
        super().__init__(widths, out_channels)
        self.latents = nn.ModuleList(
            Latent(width, latent_channels) for width, latent_channels in zip(widths[1:], LATENT_CHANNELS, strict=True)
        )

    def forward(self, features: list[Tensor], divergences: list[Tensor] | None = None) -> Tensor:
        x = 0 * features[-1]
        for level in reversed(range(len(self.merge))):
            x = self.latents[level](x, features[level + 1], divergences)
            x = F.relu(self.merge[level](upsample_like(self.narrow[level](x), features[level])))
        return self.head(x)


class Vae(nn.Module):
    """Reconstructs a normalised frame from the posterior means of its latents: (B, C, H, W) -> (B, C, H, W)."""

    def __init__(self, channels: int, spec: UNetSpec = DEFAULT_NETWORKS.generator) -> None:
        super().__init__()
        self.unet = UNet(channels, 4 * channels, spec.widths, spec.extra_blocks, TopDown)

    def forward(self, x: Tensor) -> Tensor:
        return crop_like(F.pixel_shuffle(self.unet(x), 2), x)

    def sample(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return a reference sampled from the posterior, for training, and the KL divergence in nats per element."""
        divergences: list[Tensor] = []
        decoded = self.unet.decoder(self.unet.encoder(x), divergences)
        return crop_like(F.pixel_shuffle(decoded, 2), x), torch.stack(divergences).sum() / x.numel()
