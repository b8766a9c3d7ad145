"""The vary-one design: all that the analysis knows of a world, a grammar or a file of pairs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from jaxtyping import Bool, Float, Int
from torch import Tensor

from fwh_mi.errors import require

Tokenizer: TypeAlias = Any  # Hugging Face's, which has no usable types.


class Reader(NamedTuple):
    """What a design needs to know of the model that will read it."""

    tokenizer: Tokenizer | None
    context: int
    bos: bool  # Whether a text starts with BOS.
    vocabulary: int
    world: tuple[list[int], int] | None = None  # A toy's alphabets, and its scrambling's seed.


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
    check: Callable[[Reader], None] = lambda reader: None
    """Refuses a model to which these token ids mean something else."""

    spell: Callable[[int], str] | None = None
    """A token id as text, if the inputs are text."""

    def __post_init__(self) -> None:
        for holder in (self, *self.factors.values()):  # Only batches go to the model's device.
            for name, value in vars(holder).items():
                if isinstance(value, Tensor):
                    object.__setattr__(holder, name, value.cpu())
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

    @property
    def text(self) -> bool:
        return self.spell is not None

    def sets(self, name: str, held_out: bool) -> Int[Tensor, "set member"]:
        sets = self.factors[name].sets
        return sets[self.held_out[sets[:, 0]] == held_out]

    def __repr__(self) -> str:
        rows, groups = len(self.tokens), len(self.groups.unique())
        return f"Design({rows:,} rows in {groups:,} groups; {', '.join(self.factors)})"
