"""What the rest of the package may ask of a model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, runtime_checkable

from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from fwh_mi.data.design import Reader
from fwh_mi.geometry.edit import Change
from fwh_mi.geometry.site import Site

type Model = Any  # TransformerLens and transformers give their models no usable types.
type Hook = tuple[str, Callable[..., Tensor | None]]
"""A hook point's name, and a function of `(activation, hook)`."""


class Facts(NamedTuple):
    name: str
    layers: int
    d_model: int
    heads: int
    context: int
    reads_text: bool
    ignores_mean: bool  # Whether all that reads the stream first removes each vector's mean.
    pads: tuple[int, ...]  # The tokens that a batch might be padded with, likeliest first.
    mlps: bool = True  # False for a model of attention alone.


class Inputs(NamedTuple):
    """What one forward pass was given."""

    shape: tuple[int, int]  # Rows, and tokens in this pass.
    tokens: Int[Tensor, "batch pos"] | None
    mask: Bool[Tensor, "batch seen"] | None  # Real tokens, cached ones too; None if not given.
    past: int | None  # Tokens in the cache. None if this, or the mask, cannot be read.
    cache: object
    whole: bool  # Whether every block will run.


type Observer = Callable[[Inputs], AbstractContextManager[None]]


@runtime_checkable
class Resume(Protocol):
    """Some rows, ready to be run on from an edit at the positions that are read."""

    def __call__(
        self,
        rows: Int[Tensor, " n"],
        site: Site,
        stream: Float[Tensor, "n read d_model"],
        change: Change,
    ) -> Float[Tensor, "n read d_model"]:
        """The last block's output. `stream` is the unedited stream at `site.depth`."""


type Weigh = Callable[[Tensor, Tensor | slice], Tensor]
"""From the last block's output in some rows, and which those are, a weighted sum of logits."""


@runtime_checkable
class Backend(Protocol):
    """One class of model. To add another, implement this and list it in `registry.py`."""

    facts: Facts
    roots: list[nn.Module]
    """The model first, then any that it wraps."""

    def reader(self, fetch: bool = False) -> Reader:
        """With `fetch`, a tokenizer may be downloaded."""

    def embedding(self) -> Float[Tensor, "vocab width"]: ...

    def unembedding(self) -> nn.Module:
        """The layer that gives the logits, before any scale or cap."""

    def attached(self, hooks: Sequence[Hook]) -> AbstractContextManager[object]:
        """Run the hooks, in order, after any that are there. Refuses a name that is not."""

    def watching(self, observe: Observer) -> AbstractContextManager[object]:
        """Run every forward pass inside `observe(inputs)`."""

    def forward(
        self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None
    ) -> Float[Tensor, "batch pos vocab"]:
        """The model's own forward pass."""

    def head(self, final: Float[Tensor, "n read d_model"]) -> Float[Tensor, "n read vocab"]:
        """The model's own logits, from the last block's output."""

    def mlps(self) -> list[nn.Module | None]:
        """In each block, a module that treats every token apart."""

    def generate(self, tokens: Int[Tensor, "batch pos"], count: int) -> Int[Tensor, "batch longer"]:
        """Prompts of one length, and up to `count` greedy tokens."""


@runtime_checkable
class Caching(Backend, Protocol):
    """What a backend adds so that an edit can be resumed from its key-value cache."""

    def prefill(
        self,
        tokens: Int[Tensor, "row pos"],
        mask: Bool[Tensor, "row pos"],
        depth: int,
        stream: Float[Tensor, "row pos d_model"],
    ) -> object:
        """The key-value cache of left-padded rows, from their `stream` at `depth` on."""

    def extend(
        self,
        cache: Model,
        rows: Int[Tensor, " n"],
        tokens: Int[Tensor, "n read"],
        mask: Bool[Tensor, "n seen"],
        depth: int,
        stream: Float[Tensor, "n read d_model"],
    ) -> None:
        """Run the blocks from `depth` on, after those rows of the cache, which stays as it is."""
