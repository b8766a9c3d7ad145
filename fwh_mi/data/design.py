"""The vary-one design: all that the analysis knows of a world, a grammar or a file of pairs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from jaxtyping import Bool, Float, Int
from torch import Tensor, stack

from fwh_mi.errors import require, require_type

TO_THE_END = 2**31  # As the last token edited: the answers' tokens too.
type Tokenizer = Any  # Hugging Face's, which has no usable types.


class Reader(NamedTuple):
    """What a design needs to know of the model that will read it."""

    tokenizer: Tokenizer  # None for a toy.
    context: int
    bos: bool  # Whether a text starts with BOS.
    vocabulary: int
    world: tuple[list[int], int] | None = None  # A toy's alphabets, and its scrambling's seed.
    chat_options: Mapping[str, object] = frozendict()  # For the chat template.


@dataclass(frozen=True, repr=False, eq=False)
class Factor:
    """One thing that varies, and the sets of rows within which nothing else does."""

    values: Float[Tensor, "row read value"]
    """A belief, or 0 on side a and 1 on side b. NaN in rows that say nothing of this factor."""
    sets: Int[Tensor, "set member"]
    """Row numbers. A pair is a set of two, side a first."""
    target: Float[Tensor, "row read outcome"] | None = None
    """The factor's exact next sub-token distribution, where the world is known."""
    answers: Int[Tensor, "row option ..."] | None = None
    """The next token that each value calls for, side a's first. Answers of several tokens take a
    third axis, padded with -1."""
    sides: tuple[str, str] | None = None
    """The names of the two sides, if the sets are pairs."""
    levels: tuple[str, ...] | None = None
    """The names of the values, if they are classes. More than two have a column each."""
    cells: Int[Tensor, " row"] | None = None
    """Vary-one sets of any size, by number; -1 for none. `sets` then only pairs rows to patch."""
    covariates: Float[Tensor, "row c"] | None = None
    """What to adjust for, if nothing varies alone. `sets` then pairs rows that differ in more."""
    prompted: bool = False
    """Whether both sides are responses to one prompt, and `answers` are those responses."""


@dataclass(frozen=True, repr=False, eq=False)
class Design:
    """Inputs, the positions to read in them, and each factor's values there.

    Most come from `grammar`, `read_pairs`, `read_examples` or `world.vary_one()`. To make your own,
    give right-padded `tokens`, the `positions` to read in each row, each row's number in `groups`,
    whether it is `held_out` from fitting, and `factors`, a `Factor` for each name. Rows of one
    group are split and resampled together. `bos` says whether the rows start with BOS.
    """

    tokens: Int[Tensor, "row pos"]
    """Right-padded. Whatever follows the last position read or scored is never looked at."""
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

    reader: Reader | None = None
    """What made the tokens, if the inputs are text."""
    starts: Int[Tensor, " row"] | None = None
    """If given, what is read is the mean from here to the row's one position."""
    ends: Int[Tensor, " row"] | None = None
    """Where behaviour is scored. By default, at the positions read."""
    edited: Int[Tensor, "row 2"] | None = None
    """The first and last token that an intervention changes. By default, those read."""
    place: str = "the positions given"
    """Where the rows are read, in words."""
    replies: Int[Tensor, " row"] | None = None
    """If the rows are chats, the token at which the assistant's reply starts, or would start."""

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
            together = factor.covariates is not None or (groups == groups[:, :1]).all()
            require(together, f"a set of {name!r} spans two groups")
            require(
                (factor.target is None) == (self.marginals is None),
                f"{name!r} needs both its `target` and the design's `marginals`, or neither",
            )
            require(
                factor.target is None or are_probabilities(factor.target),
                f"the target of {name!r} must be probabilities that sum to 1",
            )

    @property
    def text(self) -> bool:
        """Whether the rows were made from texts."""
        return self.reader is not None

    def spell(self, tokens: Sequence[int]) -> str:
        """Token ids as text."""
        return self.reader.tokenizer.decode(list(tokens)) if self.reader else str(list(tokens))

    @cached_property
    def scored_at(self) -> Int[Tensor, " row"]:
        """The token of each row at which behaviour is scored."""
        return self.positions[:, -1] if self.ends is None else self.ends

    @cached_property
    def edited_at(self) -> Int[Tensor, "row 2"]:
        """The first and last token of each row that an intervention changes."""
        first = self.positions[:, 0] if self.starts is None else self.starts
        return stack([first, self.positions[:, -1]], 1) if self.edited is None else self.edited

    @cached_property
    def answer_length(self) -> int:
        """The most tokens in any answer."""
        answers = [f.answers for f in self.factors.values() if f.answers is not None]
        return max((each.shape[2] for each in answers if each.ndim == 3), default=1)

    @cached_property
    def in_place(self) -> bool:
        """Whether each row is edited, and its next token scored, just where it is read."""
        read = self.positions[:, [0, -1]]
        same = self.scored_at.equal(read[:, 1]) and self.edited_at.equal(read)
        return same and self.starts is None and self.answer_length == 1

    def default_layer(self, layers: int) -> int:
        """The last for a toy, and three quarters of the depth for texts.

        An edit before the end of a text acts only through later attention, which has mostly done
        its work by then. Such a design takes a quarter of the depth.
        """
        if not self.text:
            return layers - 1
        early = (self.edited_at[:, 1] < self.scored_at).double().mean() > 0.5
        return layers // 4 if early else layers * 3 // 4

    def names(self, names: Iterable[str] | None = None) -> list[str]:
        """Those factors' names, checked; by default all of them."""
        known = list(self.factors)
        chosen = known if names is None else [names] if isinstance(names, str) else list(names)
        for name in chosen:
            require(name in known, f"no factor {name!r}; there are {', '.join(known)}")
        return chosen

    def sets(self, name: str, held_out: bool) -> Int[Tensor, "set member"]:
        """The fitting, or the held-out, sets of the factor `name`."""
        sets = self.factors[name].sets
        return sets[self.held_out[sets[:, 0]] == held_out]

    def __repr__(self) -> str:
        rows, groups = len(self.tokens), len(self.groups.unique())
        return f"Design({rows:,} rows in {groups:,} groups; {', '.join(self.factors)})"


def are_probabilities(x: Float[Tensor, "*shape outcome"]) -> bool:
    return bool(x.min() > -1e-6 and (x.sum(-1) - 1).abs().max() < 1e-3)


def require_design(design: object) -> None:
    makers = "world.vary_one(), grammar, read_pairs or read_examples"
    require_type(design, Design, f"a design, which labels its inputs, from {makers}")
