"""What makes a figure mean something: resampled groups, split halves and chance levels."""

from collections.abc import Mapping
from itertools import combinations

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.analysis.readings import Readings
from fwh_mi.geometry.angles import paired_overlap, random_bases
from fwh_mi.geometry.subspace import Subspace

RESAMPLES, SPLITS, POWER_STEPS = 200, 10, 16


def interval(samples: Float[Tensor, " n"]) -> tuple[float, float]:
    """The central 95%."""
    low, high = samples.double().nanquantile(torch.tensor([0.025, 0.975]).double()).tolist()
    return low, high


def ratio_samples(
    top: Float[Tensor, " n"], bottom: Float[Tensor, " n"], groups: Int[Tensor, " n"], seed: int
) -> Float[Tensor, " resample"]:
    """`top.sum() / bottom.sum()` over resamples of whole groups."""
    labels, place = groups.unique(return_inverse=True)
    sums = torch.zeros(len(labels), 2).double().index_add_(0, place, torch.stack([top, bottom], 1))
    totals = _counts(len(labels), seed).double() @ sums
    return totals[:, 0] / totals[:, 1]


def resampled(readings: Readings, subspace: Subspace, seed: int) -> Float[Tensor, "resample d k"]:
    """The encode subspace refitted on resampled groups. A seed resamples every factor alike."""
    return _refitted(readings, subspace, _counts(int(readings.design.groups.max()) + 1, seed), seed)


def reliability(readings: Readings, subspace: Subspace, seed: int) -> float:
    """Overlap of an encode subspace with itself, fitted on two halves of its groups."""
    design, generator = readings.design, torch.Generator().manual_seed(seed)
    groups = design.groups[design.sets(str(subspace.origin.factor), False)].unique()
    halves = torch.zeros(SPLITS, int(design.groups.max()) + 1)
    for half in halves:
        half[groups[torch.randperm(len(groups), generator=generator)[::2]]] = 1
    bases = _refitted(readings, subspace, torch.cat([halves, 1 - halves]), seed)
    return float(paired_overlap(*bases.chunk(2)).mean())


def chance_overlaps(
    readings: Readings, subspaces: Mapping[str, Subspace], seed: int
) -> dict[str, Float[Tensor, " sample"]]:
    """Overlaps between subspaces of these ranks that carry no factor.

    They are drawn from every direction alike, or with the activations' covariance, or, for pairs,
    fitted after exchanging the sides in a random half of the groups.
    """
    generator, width = torch.Generator().manual_seed(seed), readings.x.shape[-1]
    nulls: dict[str, list[Tensor]] = {
        "isotropic": [],
        "covariance_matched": [],
        "label_flipped": [],
    }
    for name, subspace in list(subspaces.items())[:8]:
        spreads = torch.eye(width).double(), readings.moments(name)[0].spectrum.root()
        for null, spread in zip(nulls.values(), spreads, strict=False):
            null.append(random_bases(spread, subspace.rank, RESAMPLES, generator))
        if readings.design.factors[name].sides and subspace.origin.estimator == "mean_difference":
            shape = RESAMPLES, int(readings.design.groups.max()) + 1
            signs = torch.randint(2, shape, generator=generator) * 2.0 - 1
            nulls["label_flipped"].append(_refitted(readings, subspace, signs, seed))
    return {
        kind: torch.cat([paired_overlap(a, b) for a, b in combinations(bases, 2)])
        for kind, bases in nulls.items()
        if len(bases) > 1
    }


def _counts(groups: int, seed: int) -> Float[Tensor, "resample group"]:
    draws = torch.randint(
        groups, (RESAMPLES, groups), generator=torch.Generator().manual_seed(seed)
    )
    return torch.zeros(RESAMPLES, groups).scatter_add_(1, draws, torch.ones(RESAMPLES, groups))


def _refitted(
    readings: Readings, subspace: Subspace, weights: Float[Tensor, "fit group"], seed: int
) -> Float[Tensor, "fit d k"]:
    """mean_difference or vary_one, once for each weighting of the groups."""
    name, rank = str(subspace.origin.factor), subspace.rank
    sets = readings.design.sets(name, held_out=False)
    chunks = ((x.float(), y.float()) for x, y in readings.deviations(name, sets))
    x, y = map(torch.cat, zip(*chunks, strict=True))
    weights = weights[:, readings.design.groups[sets[:, 0]]].repeat_interleave(
        len(x) // len(sets), 1
    )

    def regressed(scores: Float[Tensor, "#fit k n"]) -> Float[Tensor, "fit d k"]:
        return torch.linalg.qr(((scores * weights[:, None]) @ x).mT).Q

    if subspace.origin.estimator == "mean_difference":
        # Values along which the subspace's own coordinates move: all of them, at full rank.
        assert subspace.units is not None
        return regressed((y @ subspace.units.gain.float()).T[None]).double()
    # Subspace iteration, from random starts so that no fit leans on the one being judged.
    generator = torch.Generator().manual_seed(seed)
    bases = torch.randn(len(weights), x.shape[1], rank, generator=generator)
    for _ in range(POWER_STEPS):
        bases = regressed(bases.mT.contiguous() @ x.T)
    return bases.double()
