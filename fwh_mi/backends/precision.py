"""Computing in float32 with weights that stay in half precision.

Half precision rounds pythia's logits by whole nats, which drowns every score. Widening each weight
just as it is used gives float32's results, and keeps the saving in memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

HALF = (torch.float16, torch.bfloat16)


class Float32(TorchFunctionMode):
    """Embeddings come out in float32, and whatever meets a float32 tensor is widened to it."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        def widened() -> Any:
            return func(*map(_widen, args), **{k: _widen(v) for k, v in kwargs.items()})

        args = [_widen_dtype(value) for value in args]
        kwargs = {name: _widen_dtype(value) for name, value in (kwargs or {}).items()}
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if func is torch.nn.functional.embedding:
            return _widen(func(*args, **kwargs))
        dtypes = {tensor.dtype for tensor in tensors}
        if torch.float32 not in dtypes or dtypes.isdisjoint(HALF):
            return func(*args, **kwargs)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            # Otherwise the graph would hold a float32 copy of every weight.
            return checkpoint(widened, use_reentrant=False, preserve_rng_state=False)
        return widened()


def _widen(value: object) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF else value


def _widen_dtype(value: object) -> object:
    """Models cast their activations to the dtype of their weights."""
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value
