"""The `positions` that users name, and the tokens that they pick in a pass."""

from collections.abc import Sequence
from typing import Literal

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fwh_mi.errors import InputError, require
from fwh_mi.hooks.passes import USE_APPLIED, Pass

type Positions = (
    int | Sequence[int] | Sequence[Sequence[int]] | Tensor | Literal["last", "generated"] | None
)
"""Places in each text, the same for every row or as a [batch, n] table; a boolean mask shaped as
the tokens; the prompt's last token; or the tokens that follow the prompt."""

_NOT_A_MASK = "positions holds only 0s and 1s, as a mask does; if it is one, pass it as mask.bool()"


class Selection:
    def __init__(self, positions: Positions) -> None:
        self.table: Int[Tensor, "rows n"] | None = None
        self.mask: Bool[Tensor, "rows pos"] | None = None
        self._may_be_mask = False
        if isinstance(positions, str) and positions == "generated":
            return
        given = _as_tensor(-1 if isinstance(positions, str) and positions == "last" else positions)
        table = torch.atleast_2d(given)
        if table.dtype == torch.bool:
            require(table.any(), "the mask given as positions marks no token")
            self.mask = table
            return
        self.table = table.long()
        binary = bool(((table == 0) | (table == 1)).all())
        require(not binary or table.shape[1] <= 2, _NOT_A_MASK)
        self._may_be_mask = binary and given.ndim == 2 and table.shape[1] == 2

    @property
    def count(self) -> int | None:
        """The most tokens that it picks in a row, if there is a most."""
        if self.mask is not None:
            return int(self.mask.sum(1).max())
        return None if self.table is None else self.table.shape[1]

    def columns(self, now: Pass, ends: Int[Tensor, " batch"] | None) -> Int[Tensor, "batch n"]:
        """The column of each token picked, cached ones too; -1 for any that is not there yet.

        Negative positions count back from `ends`.
        """
        (rows, seen), texts = now.mask.shape, now.texts
        named = self.mask if self.table is None else self.table
        require(texts.unknown_start is None, str(texts.unknown_start))
        if named is not None:
            require(len(named) in (1, rows), f"positions has {len(named)} rows, the batch {rows}")
            require(not self._may_be_mask or named.shape != now.mask.shape, _NOT_A_MASK)
        if self.mask is not None:
            order = (~self.mask).long().argsort(dim=1, stable=True)[:, : self.count]
            return order.masked_fill(~self.mask.gather(1, order) | (order >= seen), -1).expand(
                rows, -1
            )
        lengths, wanted = now.mask.sum(1, keepdim=True), self.table
        if wanted is None or wanted.min() < 0:
            require(texts.unknown_end is None, str(texts.unknown_end))
            if ends is None:
                raise InputError(f"the hook did not see where the prompt ends; {USE_APPLIED}")
            if wanted is None:
                wanted = ends[:, None] + torch.arange(int((lengths[:, 0] - ends).max()))
            wanted = torch.where(wanted < 0, wanted + ends[:, None], wanted)
        wanted = wanted.expand(rows, -1).contiguous()
        found = torch.searchsorted(now.mask.cumsum(1), wanted + 1)
        return found.masked_fill((wanted < 0) | (wanted >= lengths), -1)

    def missed(self, now: Pass, columns: Int[Tensor, "batch n"]) -> str | None:
        """What is wrong if these texts grow no longer. Generation may stop short of some."""
        wanted = columns.shape[1] if self.mask is None else self.mask.sum(1)
        reached = (columns >= 0).sum(1)
        if self.table is None and self.mask is None:
            never = not now.texts.generating and not reached.any()
            return 'positions="generated" picked nothing, as nothing was generated' * never or None
        short = (reached < wanted) & ((reached == 0) | (not now.texts.generating))
        if not short.any():
            return None
        row = int(short.nonzero()[0])
        return (
            f"positions names a token that is not there: text {row} has "
            f"{int(now.mask[row].sum())} tokens, and they count from 0"
        )


def _as_tensor(positions: object) -> Tensor:
    wanted = (
        "positions must be an integer, a list or range of them, a [batch, n] table, a boolean "
        'mask, "last" or "generated"'
    )
    try:
        table = torch.as_tensor(positions).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(wanted) from error
    kinds = (torch.int32, torch.int64, torch.bool)
    require(table.ndim <= 2 and table.numel() and table.dtype in kinds, wanted)
    return table
