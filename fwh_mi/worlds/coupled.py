"""The paper's two worlds whose next token is not a product of independent sub-tokens."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.errors import require, require_range
from fwh_mi.settings import MAX_COUPLED_SIZE
from fwh_mi.worlds.ghmm import GHMM, bloch_walk, mess3
from fwh_mi.worlds.world import Forecast, World, kronecker


class Coupled(World):
    """A world whose forecast is one table over the whole vocabulary."""

    def __init__(self, factors: Sequence[GHMM], seed: int = 0) -> None:
        super().__init__(factors, seed)
        require_range(f"a {self.kind} world's vocabulary", self.vocab_size, 2, MAX_COUPLED_SIZE)

    def forecast(self, subtokens: Int[Tensor, "batch pos factor"]) -> Forecast:
        joint = self._joint(self._checked(subtokens))
        marginals = joint @ self.codes.membership[self.codes.ids_by_rank].double()
        return Forecast([joint], list(marginals.split(self.codes.alphabets, -1)))

    def outcomes(self, subtokens: Int[Tensor, "batch pos factor"]) -> Int[Tensor, "batch pos part"]:
        return self.codes.rank(torch.as_tensor(subtokens))[..., None]

    def _joint(
        self, subtokens: Int[Tensor, "batch pos factor"]
    ) -> Float[Tensor, "batch pos vocab"]:
        raise NotImplementedError


class Chain(Coupled):
    """A world in which each factor depends on the one before.

    Factor n uses the GHMM `variants[n][x]`, where x is factor n-1's sub-token at the same step.
    `seed` fixes the scrambling of token ids.

        >>> train(Chain.paper())
    """

    kind = "chain"

    def __init__(self, variants: Sequence[Sequence[GHMM]], seed: int = 0) -> None:
        require(all(variants), "each factor of a chain needs at least one variant")
        super().__init__([options[0] for options in variants], seed)
        self.variants = [list(options) for options in variants]
        for n, options in enumerate(self.variants):
            first, wanted = options[0], self.codes.alphabets[n - 1] if n else 1
            require(len(options) in (1, wanted), f"factor {n} needs {wanted} variants, or just 1")
            require(
                all(
                    other.operators.shape == first.operators.shape
                    and torch.allclose(other.unit, first.unit)
                    and torch.allclose(other.start, first.start)
                    for other in options
                ),
                f"the variants of factor {n} must share their shape, start and normalisation",
            )

    @staticmethod
    def paper(factors: int = 5) -> "Chain":
        """The chain of Shai et al. at five factors, and the same variants at other counts."""
        triangles = [mess3(0.15, 0.6), mess3(0.11, 0.79), mess3(0.5, 0.6)]
        discs = [bloch_walk(1, beta) for beta in (2, 2.5, 3, 3.5)]
        variants: list[list[GHMM]] = []
        for factor in World.standard(factors).factors:
            options = triangles if factor.name == "mess3" else discs
            variants.append(options[-variants[-1][0].alphabet :] if variants else options[:1])
        return Chain(variants)

    def spec(self) -> dict[str, object]:
        variants = [[variant.spec() for variant in options] for options in self.variants]
        return {"kind": self.kind, "seed": self.seed, "variants": variants}

    def _joint(
        self, subtokens: Int[Tensor, "batch pos factor"]
    ) -> Float[Tensor, "batch pos vocab"]:
        joint = torch.ones(*subtokens.shape[:2], 1, dtype=torch.float64)
        for table in self._walk(subtokens).tables:
            by_parent = joint.unflatten(-1, (-1, table.shape[2], 1))
            joint = (by_parent * table[:, :, None]).flatten(2)
        return joint

    def _vary(
        self, n: int, sets: int, members: int, length: int, generator: torch.Generator
    ) -> Int[Tensor, "set member pos factor"]:
        """Hold every other sub-token, and redraw factor n given its parent and its child.

        Candidates are drawn given the parent and weighted by how well they explain the child.
        The first is the original, which makes each member an exact sample of the chain.
        """
        candidates = 16
        given = self.sample(sets, length, generator)[:, None, None]
        given = given.repeat(1, members, candidates, 1, 1)
        given[:, :, 1:, :, n] = -1
        trace = self._walk(given.flatten(0, 2), generator)
        weight = torch.ones(len(trace.subtokens), dtype=torch.float64)
        if n + 1 < len(self.factors) and len(self.variants[n + 1]) > 1:
            parent, child = trace.subtokens[..., n], trace.subtokens[..., n + 1]
            cell = (parent * self.codes.alphabets[n + 1] + child)[..., None]
            weight = trace.tables[n + 1].flatten(2).gather(-1, cell).log().sum((1, 2))
        chosen = weight.view(-1, candidates).softmax(-1).multinomial(1, generator=generator)
        rows = torch.arange(sets * members) * candidates + chosen[:, 0]
        return trace.subtokens[rows].unflatten(0, (sets, members))


class Noisy(Coupled):
    """Independent `factors` behind a channel that, with probability `noise`, replaces the token.

    The exact belief is joint. `beliefs` gives its marginals, which lose information. `seed` fixes
    the scrambling of token ids.

        >>> train(Noisy([mess3(), mess3()], noise=0.1))
    """

    kind = "noise"

    def __init__(self, factors: Sequence[GHMM], noise: float, seed: int = 0) -> None:
        super().__init__(factors, seed)
        require_range("noise", noise, 0, 1)
        states = torch.tensor([factor.states for factor in factors]).double().prod()
        require_range("a noise world's joint state count", float(states), 1, MAX_COUPLED_SIZE)
        self.noise = noise
        self._clean = World(factors, seed)

    def sample(
        self, batch: int, length: int = 8, generator: torch.Generator | None = None
    ) -> Int[Tensor, "batch pos factor"]:
        return self._vary(0, batch, 1, length, generator or torch.Generator().manual_seed(0))[:, 0]

    def beliefs(
        self, subtokens: Int[Tensor, "batch pos factor"]
    ) -> list[Float[Tensor, "batch pos _state"]]:
        joint = self._filter(self._checked(subtokens))[:, 1:]
        units = [factor.unit[:, None] for factor in self.factors]
        return [
            _per_factor(joint, [*units[:n], torch.eye(len(unit)).double(), *units[n + 1 :]])
            for n, unit in enumerate(units)
        ]

    def spec(self) -> dict[str, object]:
        return super().spec() | {"noise": self.noise}

    def _filter(
        self, subtokens: Int[Tensor, "batch pos factor"]
    ) -> Float[Tensor, "batch pos+1 state"]:
        """The joint belief at the start and after each token."""
        unit = kronecker([factor.unit for factor in self.factors])
        unseen = [factor.operators.sum(0) for factor in self.factors]
        beliefs = [kronecker([factor.start for factor in self.factors]).expand(len(subtokens), -1)]
        for step in subtokens.unbind(1):
            seen = [factor.operators[step[:, n]] for n, factor in enumerate(self.factors)]
            moved = (1 - self.noise) * _per_factor(beliefs[-1], seen)
            moved += self.noise / self.vocab_size * _per_factor(beliefs[-1], unseen)
            beliefs.append(moved / (moved @ unit)[:, None])
        return torch.stack(beliefs, 1)

    def _joint(
        self, subtokens: Int[Tensor, "batch pos factor"]
    ) -> Float[Tensor, "batch pos vocab"]:
        readouts = [(factor.operators @ factor.unit).T for factor in self.factors]
        clean = _per_factor(self._filter(subtokens)[:, :-1], readouts).nan_to_num(0).clamp(min=0)
        return (1 - self.noise) * clean + self.noise / self.vocab_size

    def _vary(
        self, n: int, sets: int, members: int, length: int, generator: torch.Generator
    ) -> Int[Tensor, "set member pos factor"]:
        """Hold the other factors' observed sub-tokens, and the steps at which noise struck."""
        clean = self._clean._vary(n, sets, members, length, generator)
        struck = torch.rand(sets, 1, length, 1, generator=generator) < self.noise
        draws = torch.rand(clean.shape, generator=generator, dtype=torch.float64)
        draws = torch.where(torch.arange(len(self.factors)) == n, draws, draws[:, :1])
        return torch.where(struck, (draws * self.codes.radix).long(), clean)


def _per_factor(
    joint: Float[Tensor, "*shape state"], matrices: Sequence[Float[Tensor, "..."]]
) -> Float[Tensor, "*shape out"]:
    """`joint @ kron(*matrices)`, one factor at a time so that the product is never built."""
    for matrix in matrices:
        joint = (joint.unflatten(-1, (matrix.shape[-2], -1)).mT @ matrix).flatten(-2)
    return joint
