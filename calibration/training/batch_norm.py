"""Batch normalisation for training only. Without it, all ReLUs of a U-Net level can become inactive."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval


class _NormalisedConv(nn.Module):
    """A convolution with batch normalisation, initialised on the first batch to compute the same function as `conv`."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv, self.norm, self._is_initialised = (
            conv,
            nn.BatchNorm2d(conv.out_channels, momentum=0.03, device=conv.weight.device),
            False,
        )

    def forward(self, x: Tensor) -> Tensor:
        if not self._is_initialised:
            self._initialise_statistics(x)
        return self.norm(self.conv(x))

    @torch.no_grad()
    def _initialise_statistics(self, x: Tensor) -> None:
        std, mean = torch.std_mean(self.conv(x), (0, 2, 3))
        self.norm.weight.copy_(std)
        self.norm.bias.copy_(mean)
        # Batch normalisation makes the output invariant to the kernels' scale. At unit norm, one learning rate suits
        # all of them.
        self.conv.weight /= self.conv.weight.square().sum((1, 2, 3), keepdim=True).sqrt() + 1e-8
        self.conv.bias = None
        self.norm.load_state_dict(self.norm.state_dict() | _compute_statistics(self.conv(x)))
        self._is_initialised = True


def _compute_statistics(x: Tensor) -> dict[str, Tensor]:
    return {"running_mean": x.mean((0, 2, 3)), "running_var": x.var((0, 2, 3))}


@contextmanager
def insert_batch_norm(network: nn.Module, run_first_batch: Callable[[], object]) -> Iterator[None]:
    """Add batch normalisation to the convolutions of `network`, and fold it into them on exit.

    `run_first_batch` must run one forward pass of `network`.
    """
    conv_locations = [
        (parent, name)
        for path, parent in network.named_modules()
        for name, child in parent.named_children()
        if isinstance(child, nn.Conv2d) and not name.endswith("head") and not path.endswith("narrow")
    ]
    for parent, name in conv_locations:
        parent.add_module(name, _NormalisedConv(getattr(parent, name)))
    network.train()
    with torch.no_grad():
        run_first_batch()
    yield
    network.eval()
    for parent, name in conv_locations:
        layer = getattr(parent, name)
        parent.add_module(name, fuse_conv_bn_eval(layer.conv, layer.norm))
