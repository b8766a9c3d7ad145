"""Muon (Jordan et al. 2024), with all the matrices of one shape orthogonalised as one batch.

`torch.optim.Muon` takes only 2-D parameters, one at a time; attention weights here are 3-D.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.backends.protocol import Model

MOMENTUM = 0.9
# Odd quintics, each the minimax fit to 1 on the range that the one before leaves. Together they
# take singular values from [0.01, 1] to [0.7, 1.3]; more rounds cost more time than they save.
QUINTICS = ((7.869, -21.6582, 15.0808), (3.5922, -2.5877, 0.4897), (2.6674, -1.9189, 0.42))


class Muon:
    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        self.dtype, self.width = dtype, model.cfg.d_model
        self.groups: list[list[Tensor]] = model.matrices()
        self.weights = [weight for group in self.groups for weight in group]
        self.momenta = [
            torch.zeros_like(torch.stack([self._matrix(weight) for weight in group]))
            for group in self.groups
        ]

    @torch.no_grad()
    def step(self, rate: float, decay: float) -> None:
        for group, momentum in zip(self.groups, self.momenta, strict=True):
            grads = torch.stack([self._matrix(w.grad) for w in group if w.grad is not None])
            momentum.lerp_(grads, 1 - MOMENTUM)
            lookahead = grads.lerp_(momentum, MOMENTUM).flatten(2).to(self.dtype)
            updates = grads.copy_(orthogonalised(lookahead).view_as(grads))
            # This scale gives the update the RMS that Adam's has, so that the rates compare.
            size = 0.2 * max(lookahead.shape[1:]) ** 0.5
            for weight, update in zip(group, updates, strict=True):
                self._matrix(weight).mul_(1 - rate * decay).sub_(update, alpha=rate * size)

    def _matrix(self, weight: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
        """A view with the inputs first. An attention weight's outputs span the other two axes."""
        if weight.ndim == 2:
            return weight
        if weight.shape[1] == self.width:  # [head, d_model, d_head]
            return weight.transpose(0, 1)
        return weight.view(self.width, *weight.shape[:2])


def orthogonalised(x: Float[Tensor, "batch m n"]) -> Float[Tensor, "batch m n"]:
    """Push singular values towards 1, by Newton-Schulz iteration on the smaller Gram matrix."""
    tall = x.shape[1] > x.shape[2]
    for n, (a, b, c) in enumerate(QUINTICS):
        gram = x.mT @ x if tall else x @ x.mT
        if n == 0:  # The Gram matrix's norm bounds the top singular value more tightly than x's.
            size = torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True) + 1e-30
            gram /= size
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        if n == 0:
            factor *= size.rsqrt()
        x = x @ factor if tall else factor @ x
    return x
