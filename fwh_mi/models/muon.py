"""Muon (Jordan et al. 2024), with all the matrices of one shape orthogonalised as one batch.

`torch.optim.Muon` takes only 2-D parameters, one at a time; attention weights here are 3-D.
"""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

MOMENTUM = 0.9
# Odd quintics, each the minimax fit to 1 on the range that the one before leaves. Together they
# take singular values from [0.01, 1] to [0.7, 1.3]; more rounds cost more time than they save.
QUINTICS = ((7.869, -21.6582, 15.0808), (3.5922, -2.5877, 0.4897), (2.6674, -1.9189, 0.42))


class Muon:
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.dtype = dtype
        # Each group views its weights as [d_model, ...] matrices.
        self.groups: list[list[tuple[Tensor, Callable[[Tensor], Tensor]]]] = [[], []]
        for layer in model.blocks:
            attn, mlp = layer.attn, layer.mlp
            self.groups[0] += [
                (w, lambda t: t.transpose(0, 1)) for w in (attn.W_Q, attn.W_K, attn.W_V)
            ]
            self.groups[0] += [(attn.W_O, lambda t: t.view(t.shape[-1], *t.shape[:2]))]
            self.groups[1] += [(mlp.W_in, lambda t: t), (mlp.W_out, lambda t: t.T)]
        self.weights = [weight for group in self.groups for weight, _ in group]
        self.momenta = [
            torch.zeros_like(torch.stack([view(weight) for weight, view in group]))
            for group in self.groups
        ]

    @torch.no_grad()
    def step(self, rate: float, decay: float) -> None:
        for group, momentum in zip(self.groups, self.momenta, strict=True):
            grads = torch.stack([view(weight.grad) for weight, view in group])
            momentum.lerp_(grads, 1 - MOMENTUM)
            lookahead = grads.lerp_(momentum, MOMENTUM).flatten(2).to(self.dtype)
            updates = orthogonalised(lookahead).view_as(grads).float()
            # This scale gives the update the RMS that AdamW's has, so the two share a rate.
            size = 0.2 * lookahead.shape[-1] ** 0.5
            for (weight, view), update in zip(group, updates, strict=True):
                view(weight).mul_(1 - rate * decay).sub_(update, alpha=rate * size)


def orthogonalised(x: Float[Tensor, "batch short long"]) -> Float[Tensor, "batch short long"]:
    """Push every singular value towards 1, by Newton-Schulz iteration."""
    for n, (a, b, c) in enumerate(QUINTICS):
        gram = x @ x.mT
        if n == 0:  # The Gram matrix's norm bounds the top singular value more tightly than x's.
            size = torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True) + 1e-30
            x, gram = x * size.rsqrt(), gram / size
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
