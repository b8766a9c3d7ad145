"""Matrix products by the fastest kernel that this machine has."""

from functools import cache

import torch
from jaxtyping import Float
from torch import Tensor
from torch.backends import cpu, mkldnn


def affine(
    x: Float[Tensor, "*shape d_in"],
    weight: Float[Tensor, "d_in d_out"],
    bias: Float[Tensor, " d_out"] | None = None,
) -> Float[Tensor, "*shape d_out"]:
    rows, fits = x.flatten(0, -2), x.is_cpu and x.dtype == weight.dtype == torch.float32
    if fits and not torch.is_grad_enabled() and onednn_helps():
        result = _onednn(rows, weight, bias)
    else:
        result = rows @ weight if bias is None else torch.addmm(bias, rows, weight)
    return result.unflatten(0, x.shape[:-1])


@cache
def onednn_helps() -> bool:
    """torch's default product leaves AVX-512 unused on AMD, where oneDNN's is twice as fast.

    The operator is private to torch, so it is used only if it is there and gets a sum right.
    """
    if not mkldnn.is_available() or cpu.get_cpu_capability() != "AVX512":
        return False
    x = torch.arange(4.0, dtype=torch.float32, device="cpu").view(2, 2)
    try:
        return torch.equal(_onednn(x, x, x[0]), x @ x + x[0])
    except (AttributeError, RuntimeError, TypeError):
        return False


def _onednn(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight.T, bias, "none", [], "")
