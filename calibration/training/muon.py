"""The Muon optimiser (orthogonalised momentum) for convolution kernels.

`torch.optim.Muon` accepts only matrices, and computes in bfloat16, which most CPUs must emulate.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

MOMENTUM = 0.9
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
MIN_MAGNITUDE = 1e-6  # relative to the matrix's norm


def orthogonalise(matrix: Tensor) -> Tensor:
    """Map every singular value of a wide matrix to about 1, by Newton-Schulz iteration."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    # An inactive unit's momentum decays towards 0. Its products would be subnormal, which Intel CPUs compute so slowly
    # that a training step takes several times as long.
    x = F.hardshrink(matrix / (matrix.norm() + 1e-12), MIN_MAGNITUDE)
    # Each step is a left multiplication, so all steps can be computed on the small Gram matrix.
    gram, identity = x @ x.T, torch.eye(len(x), device=x.device)
    product = identity
    for _ in range(4):
        step = torch.addmm(gram, gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
        product, gram = step @ product, step @ gram @ step
    return product @ x


class Muon:
    def __init__(self, kernels: Sequence[Tensor], weight_decay: float) -> None:
        self._kernels, self._weight_decay = kernels, weight_decay
        self._velocities = [torch.zeros_like(kernel) for kernel in kernels]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for kernel, velocity in zip(self._kernels, self._velocities, strict=True):
            if kernel.grad is not None:
                velocity.lerp_(kernel.grad, 1 - MOMENTUM)
                update = orthogonalise(kernel.grad.lerp(velocity, MOMENTUM).flatten(1))
                kernel.mul_(1 - learning_rate * self._weight_decay).sub_(update.view(kernel.shape), alpha=learning_rate)
