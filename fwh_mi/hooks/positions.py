"""Absolute token positions, whether or not generation uses the KV cache."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.errors import require

Hook = tuple[str, Callable[..., Tensor | None]]
Positions = int | Sequence[int] | Sequence[Sequence[int]] | Tensor | None
"""All positions (None), the same ones in every row, or [batch, n] for each row's own."""


def position_table(positions: Positions) -> Int[Tensor, "rows n"]:
    require(not isinstance(positions, slice), "positions cannot be a slice; use a range")
    table = torch.atleast_2d(torch.as_tensor(positions))
    require(
        table.ndim == 2 and table.numel() and table.dtype in (torch.int32, torch.int64),
        "positions must be an integer, a list of them, or a [batch, n] table",
    )
    return table.long()


class Cursor:
    """Tracks where in the text a hook's input starts.

    With the KV cache a hook sees the prompt and then one token at a time. A single token starts
    a new text only if its activation is that of the last text's first token, as BOS's always is.
    """

    def __init__(self) -> None:
        self._first: Tensor | None = None
        self._seen = 0

    def advance(self, x: Float[Tensor, "batch pos ..."]) -> int:
        first = x[:, 0].detach().float()
        continues = (
            self._first is not None
            and x.shape[1] == 1
            and first.shape == self._first.shape
            and (first - self._first.to(first)).norm() > 0.02 * self._first.norm()
        )
        start = self._seen if continues else 0
        if not continues:
            self._first = first
        self._seen = start + x.shape[1]
        return start
