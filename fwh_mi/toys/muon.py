"""Muon (Jordan et al. 2024), with all the matrices of one shape orthogonalised as one batch.

`torch.optim.Muon` takes only 2-D parameters, one at a time; attention weights here are 3-D.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.toys.build import Network

# Odd quintics, each the minimax fit to 1 on the range that the one before leaves. Together they
# take singular values from [0.01, 1] to [0.7, 1.3]; more rounds cost more time than they save.
QUINTICS = ((7.869, -21.6582, 15.0808), (3.5922, -2.5877, 0.4897), (2.6674, -1.9189, 0.42))


class Muon:
    def __init__(self, model: Network, dtype: torch.dtype, memory: float) -> None:
        """`memory` is the share of the momentum that a step keeps."""
        self.dtype, self.memory, self.width = dtype, memory, model.embed.W_E.shape[1]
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
            momentum.lerp_(grads, 1 - self.memory)
            lookahead = grads.lerp_(momentum, self.memory).flatten(2).to(self.dtype)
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
    if x.shape[1] > x.shape[2]:
        return orthogonalised(x.mT).mT
    gram = x @ x.mT
    # The Gram matrix's norm bounds the top singular value more tightly than x's. It is taken in
    # units of the largest entry, since the squares of a faint gradient's would round to zero.
    unit = gram.amax((1, 2), keepdim=True) + 1e-30
    size = unit * torch.linalg.vector_norm(gram / unit, dim=(1, 2), keepdim=True).clamp(min=1)
    factor = _quintic(gram.div_(size), *QUINTICS[0])
    pending = factor * size.rsqrt()
    for coefficients in QUINTICS[1:]:
        # A wide x is best multiplied only once, but bfloat16 is too coarse to do without it.
        if x.shape[1] < x.shape[2] and x.dtype == torch.float32:
            gram = factor @ gram @ factor
            factor = _quintic(gram, *coefficients)
            pending = factor @ pending
        else:
            x = pending @ x
            pending = _quintic(x @ x.mT, *coefficients)
    return pending @ x


def _quintic(
    gram: Float[Tensor, "batch m m"], a: float, b: float, c: float
) -> Float[Tensor, "batch m m"]:
    """The matrix that takes each singular value s to `a s + b s^3 + c s^5`."""
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor
