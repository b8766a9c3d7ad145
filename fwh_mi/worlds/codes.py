"""Composite token ids: sub-tokens in mixed radix, then a seeded bijection."""

import math
import random
from collections.abc import Sequence
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import one_hot

from fwh_mi.errors import require

PRIME = 2**31 - 1  # Squares of residues fit in int64.


class Codebook:
    """Scrambles with a Feistel network, so that no table of the vocabulary's size is needed."""

    def __init__(self, alphabets: Sequence[int], seed: int) -> None:
        self.alphabets, self.seed = list(alphabets), seed
        self.size = math.prod(alphabets)
        require(self.size < 2**62, f"{self.size:.2g} composite tokens do not fit in 64-bit ids")
        self.bos = self.size
        self.radix = torch.tensor(self.alphabets)
        self.place = torch.tensor([math.prod(alphabets[n + 1 :]) for n in range(len(alphabets))])
        self.offsets = self.radix.cumsum(0) - self.radix
        self._low = math.prod(alphabets[len(alphabets) // 2 :])
        self._high = self.size // self._low
        stream = random.Random(seed)
        rounds = 4 if len(alphabets) > 1 else 0  # One factor has no structure to hide.
        self._keys = [[int(stream.random() * PRIME) for _ in range(2)] for _ in range(rounds)]

    def rank(self, subtokens: Int[Tensor, "*shape factor"]) -> Int[Tensor, "*shape"]:
        """The unscrambled id; factor 0 is most significant."""
        return (subtokens * self.place).sum(-1)

    def scramble(self, ranks: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
        high, low = ranks // self._low, ranks % self._low
        for first, second in self._keys:
            high = (high + _hash(low, first)) % self._high
            low = (low + _hash(high, second)) % self._low
        return high * self._low + low

    def subtokens(self, ids: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape factor"]:
        """On the CPU: MPS takes the remainders of large integers wrongly."""
        high, low = ids // self._low, ids % self._low
        for first, second in reversed(self._keys):
            low = (low - _hash(high, second)) % self._low
            high = (high - _hash(low, first)) % self._high
        ranks = (high * self._low + low)[..., None]
        return ranks // self.place % self.radix

    @cached_property
    def ids_by_rank(self) -> Int[Tensor, " vocab"]:
        return self.scramble(torch.arange(self.size))

    @cached_property
    def membership(self) -> Float[Tensor, "vocab subtoken"]:
        """1 where a composite id holds a sub-token; the factors' alphabets lie side by side."""
        columns = self.subtokens(torch.arange(self.size)) + self.offsets
        return one_hot(columns, sum(self.alphabets)).sum(1).float()

    def marginals(self, logits: Float[Tensor, "*shape out"]) -> Float[Tensor, "*shape subtoken"]:
        """Each factor's next sub-token distribution, from a joint or a factored head's logits."""
        width = logits.shape[-1]
        if width in (self.size, self.size + 1):  # A user's own model may score BOS too.
            return logits[..., : self.size].softmax(-1) @ self.membership.to(logits)
        require(width == sum(self.alphabets), f"a model with {width} logits is not of this world")
        return torch.cat([part.softmax(-1) for part in logits.split(self.alphabets, -1)], -1)


def _hash(values: Int[Tensor, "*shape"], key: int) -> Int[Tensor, "*shape"]:
    for _ in range(2):
        values = (values % PRIME + key) % PRIME
        values = values * values % PRIME
    return values
