"""Settings and their limits. Nothing here imports torch, so a bad flag is refused at once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

lazy from pydantic import TypeAdapter, ValidationError

from fwh_mi.errors import InputError, first_problem, require, require_memory, require_range

# Part of each run's and cell's key. A test fails if results change and this does not.
METHOD = {"method": 5}
MAX_FACTORS = 38  # One more overflows 64-bit composite ids.
MAX_ALPHABET = 1024
MAX_STATES = 256
MAX_JOINT_VOCABULARY = 400_000
MAX_COUPLED_SIZE = 12_000
MAX_CONTEXT = 1024
MAX_WIDTH = 4096
DEFAULT_JOINT_VOCABULARY = 11_664  # The standard world at 8 factors.


def validated[Settings](kind: type[Settings], values: Mapping[str, object]) -> Settings:
    """From a user's values. Keys that `kind` lacks are ignored."""

    for key, value in values.items():  # pydantic would take true for 1.
        require(not isinstance(value, bool), f"{key} cannot be {str(value).lower()}")
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        raise InputError(first_problem(error)) from error


@dataclass(frozen=True)
class WorldSettings:
    """The process that the model learns."""

    factors: int = 5
    """How many factors: up to two Bloch walks, and the rest mess3."""
    world: Literal["independent", "chain", "noise"] = "independent"
    """In a chain each factor's operators depend on the factor before. Noise replaces tokens."""
    x: float = 0.15
    """mess3's probability of moving to each other state."""
    a: float = 0.6
    """mess3's probability of showing its state."""
    alpha: float = 1.0
    """The Bloch walk's alpha."""
    beta: float = 3.0
    """The Bloch walk's beta."""
    noise: float = 0.1
    """With --world noise, the probability that a token is replaced."""
    world_file: Path | None = None
    """A TOML or JSON file of your own operators, in place of all the above."""

    def __post_init__(self) -> None:
        require_range("factors", self.factors, 1, MAX_FACTORS)
        require_range("x", self.x, 0, 0.5)
        require_range("a", self.a, 0, 1)
        require_range("alpha", self.alpha, 1e-6, 1e6)
        require_range("beta", self.beta, 1e-6, 1e6)
        require_range("noise", self.noise, 0, 1)
        changed = {f.name for f in fields(self) if getattr(self, f.name) != f.default}
        if self.world_file is not None:
            ignored, reason = changed - {"world_file"}, "--world-file"
        else:
            unused = {"independent": {"noise"}, "chain": {"noise", "x", "a", "alpha", "beta"}}
            ignored, reason = changed & unused.get(self.world, set()), f"--world {self.world}"
        require(not ignored, f"--{min(ignored, default='')} has no effect with {reason}; drop it")

    def alphabets(self) -> list[int]:
        walks = min(2, self.factors // 2)
        return [3] * (self.factors - walks) + [4] * walks


@dataclass(frozen=True)
class Training:
    """The model and how it is trained."""

    head: Literal["auto", "joint", "factored"] = "auto"
    """One softmax over composite tokens, or one per factor. auto is joint up to 8 factors."""
    targets: Literal["exact", "sampled"] = "exact"
    """Train on the Bayes next-token distribution, or on the sampled token (the control)."""
    d_model: int = 120
    """Width of the residual stream."""
    n_layers: int = 4
    """Number of blocks."""
    context: int = 8
    """Tokens in a sequence, after BOS."""
    init_scale: float | None = None
    """Standard deviation of every initial weight. By default TransformerLens's 0.8/sqrt(d_model),
    but 0.02 for a joint input table of over 1,000 rows."""
    steps: int = 8000
    """The most steps to take. Training stops sooner once every factor has converged and the
    geometry has settled."""
    batch: int = 64
    """Sequences in a step."""
    seed: int = 0
    """Seeds the weights, the data and the analysis."""
    arch: Literal["transformer", "lstm"] = "transformer"
    """A HookedTransformer, or a stack of LSTM layers with the same embedding and head."""
    head_decay: float | None = None
    """How much of the head's weights is taken away at each step. By default 0.004 times the share
    of the stream that a head with so few outputs cannot see, which is none from 4 joint factors."""

    def __post_init__(self) -> None:
        require(self.head in ("auto", "joint", "factored"), "head must be auto, joint or factored")
        require(self.targets in ("exact", "sampled"), "targets must be exact or sampled")
        require(self.arch in ("transformer", "lstm"), "arch must be transformer or lstm")
        require_range("d_model", self.d_model, 4, MAX_WIDTH)
        require_range("n_layers", self.n_layers, 1, 64)
        require_range("context", self.context, 2, MAX_CONTEXT)
        require_range("steps", self.steps, 1, 10**8)
        require_range("batch", self.batch, 1, 100_000)
        require_range("seed", self.seed, 0, 2**31)
        if self.init_scale is not None:
            require_range("init_scale", self.init_scale, 1e-6, 10)
        if self.head_decay is not None:
            require_range("head_decay", self.head_decay, 0, 0.1)

    @property
    def heads(self) -> int:
        return next(count for count in (3, 4, 2, 1) if self.d_model % count == 0)

    def head_for(self, alphabets: list[int], independent: bool) -> Literal["joint", "factored"]:
        """The head for a world with these alphabets, once sure that the model can be trained."""
        vocabulary, head = math.prod(alphabets), self.head
        if head == "auto":
            small = vocabulary <= DEFAULT_JOINT_VOCABULARY and len(alphabets) <= 8
            head = "joint" if small or not independent else "factored"
        width = vocabulary if head == "joint" else sum(alphabets)
        weights = 2 * width * self.d_model + 12 * self.n_layers * self.d_model**2
        per_token = 12 * width + 100 * self.n_layers * self.d_model
        needed = 32 * weights + per_token * self.batch * self.context
        require(
            width <= MAX_JOINT_VOCABULARY,
            f"a joint head over {vocabulary:,} tokens would need about {needed / 1e9:,.0f} GB, and "
            f"the limit is {MAX_JOINT_VOCABULARY:,} tokens; use --head factored or fewer factors",
        )
        if head == "factored":
            require(independent, "a factored head cannot fit a chain or noise; use --head joint")
            require(alphabets != [2, 2], "two binary factors need --head joint")
        require_memory("training", needed, "lower --d-model, --n-layers, --context or --batch")
        return head


@dataclass(frozen=True)
class Analysis:
    """Where and at what rank to look."""

    site: str | None = None
    """blocks.N.hook_ and then resid_pre, resid_post, attn_out or mlp_out, or one head's output as
    blocks.N.attn.hook_z[H]. By default the last block's output."""
    rank: int | None = None
    """Of each subspace. By default the factor's own dimension."""

    def check(self, training: Training) -> None:
        last = training.n_layers - 1
        ends = ["hook_resid_pre", "hook_resid_post"]
        if training.arch == "transformer":
            ends += ["hook_attn_out", "hook_mlp_out"]
            ends += [f"attn.hook_z[{head}]" for head in range(training.heads)]
        require(
            self.site in (None, *(f"blocks.{n}.{end}" for n in range(last + 1) for end in ends)),
            f"no site {self.site!r}; use blocks.N., with N from 0 to {last}, then "
            f"{', '.join(ends)}",
        )
        if self.rank is not None:
            require_range("rank", self.rank, 1, training.d_model)
