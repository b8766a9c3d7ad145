"""A world of independent factors: sampling, exact inference and vary-one designs."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from fwh_mi.data.design import Design, Factor, Reader
from fwh_mi.errors import require, require_range, require_type
from fwh_mi.settings import MAX_FACTORS, MAX_JOINT_VOCABULARY, WorldSettings
from fwh_mi.worlds.codes import Codebook
from fwh_mi.worlds.ghmm import GHMM, bloch_walk, mess3, walk


class Forecast(NamedTuple):
    """P(token | earlier tokens) before each token, with composite tokens in unscrambled order."""

    parts: list[Float[Tensor, "batch pos _width"]]  # Their Kronecker product is the distribution.
    marginals: list[Float[Tensor, "batch pos _token"]]  # One a factor.


class Trace(NamedTuple):
    subtokens: Int[Tensor, "batch pos factor"]
    beliefs: list[Float[Tensor, "batch pos _state"]]
    tables: list[Float[Tensor, "batch pos _variant _token"]]


def kronecker(parts: Sequence[Float[Tensor, "*shape _width"]]) -> Float[Tensor, "*shape product"]:
    return reduce(lambda a, b: (a[..., :, None] * b[..., None, :]).flatten(-2), parts)


class World:
    """A process of independent `factors`, each of which emits one sub-token a step.

    A model sees one scrambled id for all of a step's sub-tokens. `seed` picks the scrambling.

        >>> world = World([mess3(), bloch_walk()])
        >>> world.tokens(world.sample(batch=4))
    """

    kind = "independent"

    def __init__(self, factors: Sequence[GHMM], seed: int = 0) -> None:
        require_type(factors, Sequence, "a list of factors, or World.standard(n)")
        for factor in factors:
            require_type(factor, GHMM, "each factor as a GHMM")
        require_range("the number of factors", len(factors), 1, MAX_FACTORS)
        self.factors, self.seed = list(factors), seed
        self.variants = [[factor] for factor in factors]
        self.names = [f"{factor.name}_{n}" for n, factor in enumerate(factors)]
        self.codes = Codebook([factor.alphabet for factor in factors], seed)
        self.vocab_size = self.codes.size

    @staticmethod
    def standard(
        factors: int, x: float = 0.15, a: float = 0.6, alpha: float = 1.0, beta: float = 3.0
    ) -> "World":
        """The usual world of that many `factors`: up to two Bloch walks, and the rest mess3.

        `x` and `a` are as for `mess3`, and `alpha` and `beta` as for `bloch_walk`.
        """
        by_alphabet = {3: mess3(x, a), 4: bloch_walk(alpha, beta)}
        return World([by_alphabet[size] for size in WorldSettings(factors).alphabets()])

    def sample(
        self, batch: int, length: int = 8, generator: torch.Generator | None = None
    ) -> Int[Tensor, "batch pos factor"]:
        """`batch` sequences of `length` steps, as one sub-token for each factor at each step.

        Without a `generator`, the seed is 0.

            >>> world.tokens(world.sample(4))
        """
        blank = torch.full((batch, length, len(self.factors)), -1)
        return self._walk(blank, generator or torch.Generator().manual_seed(0)).subtokens

    def tokens(self, subtokens: Int[Tensor, "batch pos factor"]) -> Int[Tensor, "batch pos+1"]:
        """What a model reads for `subtokens`: BOS, then one scrambled composite id a step."""
        ids = self.codes.scramble(self.codes.rank(self._checked(subtokens)))
        return pad(ids, (1, 0), value=self.codes.bos)

    def beliefs(
        self, subtokens: Int[Tensor, "batch pos factor"]
    ) -> list[Float[Tensor, "batch pos _state"]]:
        """Each factor's belief over its states after each step of `subtokens`."""
        return self._walk(self._checked(subtokens)).beliefs

    def forecast(self, subtokens: Int[Tensor, "batch pos factor"]) -> Forecast:
        """Before each step of `subtokens`, the exact distribution of the next token, in parts whose
        Kronecker product it is, and that of each factor's sub-token.
        """
        marginals = [table[:, :, 0] for table in self._walk(self._checked(subtokens)).tables]
        return Forecast(marginals, marginals)

    def next_token(
        self, subtokens: Int[Tensor, "batch pos factor"]
    ) -> Float[Tensor, "batch pos vocab"]:
        """P(token | earlier tokens) before each step of `subtokens`, indexed as a joint head's
        logits are.
        """
        require_range("the composite vocabulary", self.vocab_size, 2, MAX_JOINT_VOCABULARY)
        return kronecker(self.forecast(subtokens).parts)[..., self.codes.ids_by_rank.argsort()]

    def outcomes(self, subtokens: Int[Tensor, "batch pos factor"]) -> Int[Tensor, "batch pos part"]:
        """Where each step of `subtokens` stands in each part of a forecast."""
        return subtokens

    def log_prob(self, subtokens: Int[Tensor, "batch pos factor"]) -> Float[Tensor, " batch"]:
        """The log-probability of each sequence of `subtokens`."""
        parts, outcomes = self.forecast(subtokens).parts, self.outcomes(subtokens)
        chances = [part.gather(-1, outcomes[..., [n]]) for n, part in enumerate(parts)]
        return torch.cat(chances, -1).log().sum((1, 2))

    def bayes_loss(self, length: int = 8) -> float:
        """The least cross-entropy a token, in nats, on sequences of `length` tokens.

        It is enumerated if it can be, and otherwise sampled.
        """
        if self.kind == World.kind:
            trees = [factor.prefixes(length, most=2**16) for factor in self.factors]
            if all(len(tree) == length for tree in trees):
                levels = [level for tree in trees for level in tree]
                return float(sum(w @ torch.special.entr(p).sum(-1) for w, p in levels)) / length
        batches = self.sample(4096, length).split(256)
        parts = (part for batch in batches for part in self.forecast(batch).parts)
        return float(sum(torch.special.entr(part).sum() for part in parts)) / (4096 * length)

    def vary_one(self, sets: int | None = None, length: int = 8, seed: int = 0) -> Design:
        """A design with, for each factor, `sets` sets of four sequences that differ in it alone.

        `length` is the tokens in a sequence, and `seed` fixes the draw. Half of the sets are held
        out. BOS and the last token, which has no target, are not read.

            >>> Study(run.model, run.world.vary_one())
        """
        count, members = len(self.factors), 4
        sets = sets or max(128, 2048 // count * 8 // max(8, length))
        require_range("sets", sets, 16, 100_000)
        generator = torch.Generator().manual_seed(seed)
        drawn = [self._vary(n, sets, members, length, generator) for n in range(count)]
        subtokens = torch.cat(drawn).flatten(0, 1)
        pieces = [(self.beliefs(s), self.forecast(s).marginals) for s in subtokens.split(1024)]
        rows = torch.arange(len(subtokens))
        factors = {
            name: Factor(
                values=torch.cat([beliefs[n][:, :-1] for beliefs, _ in pieces]),
                sets=rows.view(count, sets, members)[n],
                target=torch.cat([marginals[n][:, 1:].float() for _, marginals in pieces]),
            )
            for n, name in enumerate(self.names)
        }
        return Design(
            tokens=self.tokens(subtokens)[:, :-1],
            positions=torch.arange(1, length).expand(len(rows), -1),
            groups=rows // members,
            held_out=rows // members % 2 == 1,
            factors=factors,
            marginals=self.codes.marginals,
            check=partial(self._require_model, length),
        )

    def spec(self) -> dict[str, object]:
        """The world as plain data, as a run stores it."""
        factors = [factor.spec() for factor in self.factors]
        return {"kind": self.kind, "seed": self.seed, "factors": factors}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.names)}; {self.vocab_size:,} tokens)"

    def _require_model(self, length: int, reader: Reader) -> None:
        require(
            reader.tokenizer is None and reader.world in (None, (self.codes.alphabets, self.seed)),
            "this model reads another world's tokens; use run.world.vary_one()",
        )
        most = reader.context - 1
        require(length <= most + 1, f"this model's context is {most}; use vary_one(length={most})")

    def _vary(
        self, n: int, sets: int, members: int, length: int, generator: torch.Generator
    ) -> Int[Tensor, "set member pos factor"]:
        held = self.sample(sets, length, generator)[:, None].repeat(1, members, 1, 1)
        fresh = World([self.factors[n]]).sample(sets * members, length, generator)
        held[..., n] = fresh.view(sets, members, length)
        return held

    def _walk(
        self, given: Int[Tensor, "batch pos factor"], generator: torch.Generator | None = None
    ) -> Trace:
        """Filter every factor, sampling the sub-tokens that are -1 if there is a generator."""
        steps = []
        parent = torch.zeros_like(given[..., 0])
        for n, variants in enumerate(self.variants):
            draws = None
            if generator is not None:
                draws = torch.rand(parent.shape, generator=generator, dtype=torch.float64)
            steps.append(walk(variants, parent * (len(variants) > 1), given[..., n], draws))
            parent = steps[-1][0]
        tokens, beliefs, tables = zip(*steps, strict=True)
        return Trace(torch.stack(tokens, -1), list(beliefs), list(tables))

    def _checked(self, subtokens: Int[Tensor, "..."]) -> Int[Tensor, "batch pos factor"]:
        subtokens = torch.as_tensor(subtokens).cpu()
        require(
            subtokens.ndim == 3 and subtokens.shape[2] == len(self.factors),
            f"subtokens must be [batch, pos, {len(self.factors)}], not {list(subtokens.shape)}",
        )
        require(
            not subtokens.is_floating_point()
            and ((subtokens >= 0) & (subtokens < self.codes.radix)).all(),
            f"subtokens must be integers from 0 to below the alphabet sizes {self.codes.alphabets}",
        )
        return subtokens.long()
