"""Matrix products by the fastest kernel that this machine has."""

from functools import cache
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.backends import cpu, mkldnn

WORTH_A_COPY = 640  # Rows that repay laying a weight out anew.


def affine(
    x: Float[Tensor, "*shape d_in"],
    weight: Float[Tensor, "d_in d_out"],
    bias: Float[Tensor, " d_out"] | None = None,
) -> Float[Tensor, "*shape d_out"]:
    rows, fits = x.flatten(0, -2), x.is_cpu and x.dtype == weight.dtype == torch.float32
    learning = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (weight, bias)
    )
    # Without AVX-512 oneDNN is quick only with each output's weights together. On a slice of a
    # larger matrix it is a thousand times slower.
    wide = cpu.get_cpu_capability() == "AVX512"
    suited = weight.T.is_contiguous() or (wide and weight.is_contiguous())
    if fits and not learning and onednn_helps() and (suited or len(rows) >= WORTH_A_COPY):
        result = _Frozen.apply(rows, weight if suited else weight.T.contiguous().T, bias)
    else:
        result = rows @ weight if bias is None else torch.addmm(bias, rows, weight)
    return result.unflatten(0, x.shape[:-1])


def laid_out(model: nn.Module) -> nn.Module:
    """With each output's weights together in memory, which GPT-2's layers do not have."""
    for layer in model.modules():
        if type(layer).__name__ == "Conv1D":
            weight = layer.get_parameter("weight")
            weight.data = weight.data.T.contiguous().T
    return model


class _Frozen(torch.autograd.Function):
    """oneDNN's product has no gradient of its own. With frozen weights that is one more product."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _onednn(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return affine(gradient.contiguous(), ctx.weight.T), None, None


@cache
def onednn_helps() -> bool:
    """On AMD, oneDNN's product beats torch's default: by a sixth, and twofold with AVX-512.

    The operator is private to torch, so it is used only if it is there and gets a sum right.
    """
    if not mkldnn.is_available() or cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    x = torch.arange(4.0, dtype=torch.float32, device="cpu").view(2, 2)
    try:
        return torch.equal(_onednn(x, x, x[0]), x @ x + x[0])
    except AttributeError, RuntimeError, TypeError:
        return False


def _onednn(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight.T, bias, "none", [], "")
