"""What discovery found, scored against the factors that are really there."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import Int
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from fwh_mi.discovery import Discovery
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.results import Discovered


def recovered(
    found: Discovery,
    truth: Mapping[str, Subspace],
    subtokens: Int[Tensor, "token factor"] | None = None,
) -> Discovered:
    """Each true factor is matched to at most one found subspace, and no two to the same.

    Only a found subspace's leading directions count, up to the true rank. So it gains nothing by
    being too large, and loses by being too small.
    """
    overlaps = np.zeros((len(truth), found.count))
    for (i, j), _ in np.ndenumerate(overlaps):
        a, b = list(truth.values())[i], found.subspaces[j]
        overlaps[i, j] = (a.basis.T @ b.basis[:, : a.rank]).square().sum() / a.rank
    matches = dict(zip(*linear_sum_assignment(overlaps, maximize=True), strict=True))
    scored = Discovered(
        count=found.count,
        ranks=[subspace.rank for subspace in found.subspaces],
        stability=found.stability,
        overlap={
            n: float(overlaps[i, matches[i]]) if i in matches else 0.0 for i, n in enumerate(truth)
        },
        matches={n: int(matches[i]) for i, n in enumerate(truth) if i in matches},
        ends=found.examples,
        codebook=math.nan,
    )
    if subtokens is not None and found.codebook is not None:
        codes = found.codebook[: len(subtokens)]
        right = [_agreement(subtokens[:, i], codes[:, j]) for i, j in matches.items()]
        scored["codebook"] = sum(right) / len(truth)
    return scored


def _agreement(true: Int[Tensor, " token"], found: Int[Tensor, " token"]) -> float:
    """The share of tokens that agree, under the best one-to-one renaming."""
    counts = torch.zeros(int(true.max()) + 1, int(found.max()) + 1)
    counts.index_put_((true, found), torch.ones(len(true)), accumulate=True)
    return float(counts.numpy()[linear_sum_assignment(counts, maximize=True)].sum()) / len(true)
