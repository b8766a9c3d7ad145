"""Is the labelled factor in the activations at all?"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import normalize

from fwh_mi.estimators.sample import Sample

SIGNIFICANCE = 0.01
PERMUTATIONS, MOST_VALUES = 1999, 16


class Evidence(NamedTuple):
    p: float
    groups: int

    @property
    def found(self) -> bool:
        return self.p <= SIGNIFICANCE


def evidence(parts: Sequence[Sample], seed: int) -> Evidence:
    """A permutation test of whether each group's difference is foretold by the other groups'.

    If the labels mean nothing, exchanging the sides of any group changes nothing, so for pairs the
    test is exact. The differences are whitened first, which no exchange affects either; otherwise a
    loud nuisance, such as an answer letter, would drown a quiet factor.
    """
    generator, values = torch.Generator().manual_seed(seed), parts[0].value_directions.float()
    # A half in which the token read gives the value away would be evidence only of that token.
    parts = [p for p in parts if not p.tokens.numel() or p.token_effects is not None] or parts
    turn = values[:, :MOST_VALUES].T
    sums = torch.cat([turn @ part.group_sums[0] for part in parts]).flatten(1)
    restored = torch.block_diag(*((turn @ part.lost_to_fitting()).flatten(1) for part in parts))
    moved = torch.cat([sums, restored], 1)
    lengths = sums.norm(dim=1)
    typical = max(float(part.within.xx.trace() * part.within.yy.trace()) for part in parts) ** 0.5
    moved = moved[lengths > 1e-4 * typical].double()  # Mirrored pairs leave only rounding.
    # Unit length keeps one outlier from deciding. It would bias the sum of a lopsided set, though.
    moved = normalize(moved, dim=1) if parts[0].paired else moved / moved.square().mean().sqrt()
    count = len(moved)
    if count < 2:
        return Evidence(1.0, count)
    gram = moved @ moved.T
    # The median eigenvalue, since a loud nuisance would set the mean.
    noise = torch.linalg.eigvalsh(gram)[-min(moved.shape) :].median().clamp(min=1e-6)
    ridge = noise * torch.eye(count)
    foretold = torch.linalg.solve(gram + ridge, gram).fill_diagonal_(0)
    if 2 ** (count - 1) <= PERMUTATIONS + 1:  # All of them, but for a change of every sign.
        flips = torch.arange(2 ** (count - 1))[:, None] >> torch.arange(count) & 1
    else:
        flips = torch.randint(2, (PERMUTATIONS + 1, count), generator=generator)
        flips[0] = 0
    signs = 1.0 - 2 * flips.double()
    scores = ((signs @ foretold) * signs).sum(1)
    return Evidence(float((scores >= scores[0] - 1e-9).double().mean()), count)
