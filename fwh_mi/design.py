"""The vary-one design: all that the analysis knows of a world, a grammar or a file of pairs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxtyping import Bool, Float, Int
from torch import Tensor

from fwh_mi.errors import require


@dataclass(frozen=True, repr=False, eq=False)
class Factor:
    """One thing that varies, and the sets of rows within which nothing else does."""

    values: Float[Tensor, "row read value"]
    """A belief, or 0 on side a and 1 on side b. NaN in rows that say nothing of this factor."""
    sets: Int[Tensor, "set member"]
    """Row numbers. A pair is a set of two, side a first."""
    target: Float[Tensor, "row read outcome"] | None = None
    """The factor's exact next sub-token distribution, where the world is known."""
    answers: Int[Tensor, "row 2"] | None = None
    """The next token that side a calls for, and the one that side b does."""
    sides: tuple[str, str] | None = None
    """The names of the two sides, if the sets are pairs."""


@dataclass(frozen=True, repr=False, eq=False)
class Design:
    """Inputs, the positions to read, and each factor's values there."""

    tokens: Int[Tensor, "row pos"]
    """Right-padded. Whatever follows a row's last read position is never looked at."""
    positions: Int[Tensor, "row read"]
    groups: Int[Tensor, " row"]
    """Rows of one group are split, folded and resampled together."""
    held_out: Bool[Tensor, " row"]
    factors: dict[str, Factor]
    marginals: Callable[[Tensor], Tensor] | None = None
    """Logits to the factors' predictions, side by side in the order of their `target`s."""
    bos: bool = True
    notes: tuple[str, ...] = ()
    """What a reader of the results should know about the inputs."""
    check: Callable[[Any], None] = lambda model: None
    """Refuses a model to which these token ids mean something else."""

    def __post_init__(self) -> None:
        require(
            self.positions.ndim == 2 and self.positions.min() >= 0,
            "positions must be [row, read], counted from 0",
        )
        fitted, scored = self.groups[~self.held_out], self.groups[self.held_out]
        require(not set(fitted.tolist()) & set(scored.tolist()), "a group straddles the split")
        for name, factor in self.factors.items():
            require(factor.values.ndim == 3, f"the values of {name!r} must be [row, read, value]")
            require(
                len(self.held_out[factor.sets].unique()) == 2, f"hold out some sets of {name!r}"
            )
            groups = self.groups[factor.sets]
            require((groups == groups[:, :1]).all(), f"a set of {name!r} spans two groups")

    def sets(self, name: str, held_out: bool) -> Int[Tensor, "set member"]:
        sets = self.factors[name].sets
        return sets[self.held_out[sets[:, 0]] == held_out]

    def __repr__(self) -> str:
        rows, groups = len(self.tokens), len(self.groups.unique())
        return f"Design({rows:,} rows in {groups:,} groups; {', '.join(self.factors)})"
