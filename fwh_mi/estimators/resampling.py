"""What makes a figure mean something: resampled groups, split halves and chance levels."""

from collections.abc import Sequence
from itertools import combinations

import torch
from jaxtyping import Float, Int
from torch import Tensor
lazy from scipy.stats import t

from fwh_mi.estimators.linear import Estimator
from fwh_mi.estimators.sample import Resample, Sample
from fwh_mi.geometry.angles import paired_overlap, random_bases

RESAMPLES, SPLITS = 200, 10


def interval(samples: Float[Tensor, " n"]) -> tuple[float, float]:
    """The central 95%."""
    low, high = samples.double().nanquantile(torch.tensor([0.025, 0.975]).double()).tolist()
    return low, high


def mean_interval(values: Float[Tensor, " n"], groups: Int[Tensor, " n"]) -> tuple[float, float]:
    """Student's 95%, over groups. Resampling a handful of groups would give too narrow a one."""

    sums = torch.bincount(groups.unique(return_inverse=True)[1], values - values.mean())
    error = sums.norm() / len(values) * (len(sums) / (len(sums) - 1)) ** 0.5
    reach = float(t.ppf(0.975, len(sums) - 1) * error)
    return float(values.mean()) - reach, float(values.mean()) + reach


def ratio_samples(
    top: Float[Tensor, " n"], bottom: Float[Tensor, " n"], groups: Int[Tensor, " n"], seed: int
) -> Float[Tensor, " resample"]:
    """`top.sum() / bottom.sum()` over resamples of whole groups."""
    labels, place = groups.unique(return_inverse=True)
    sums = torch.zeros(len(labels), 2).double().index_add_(0, place, torch.stack([top, bottom], 1))
    totals = _counts(len(labels), seed).double() @ sums
    return totals[:, 0] / totals[:, 1]


def resampled(
    sample: Sample, estimator: Estimator, rank: int, seed: int
) -> Float[Tensor, "resample d k"]:
    """Refitted on resampled groups. Factors that have the same groups are resampled alike."""
    return _refitted(sample, estimator, rank, _counts(len(sample.group_sums[0]), seed))


def reliability(sample: Sample, estimator: Estimator, rank: int, seed: int) -> float:
    """Overlap of a subspace with itself, fitted on two halves of its groups."""
    halves = halvings(sample, SPLITS, seed)
    bases = _refitted(sample, estimator, rank, torch.cat([halves, 1 - halves]))
    return float(paired_overlap(*bases.chunk(2)).mean())


def halvings(sample: Sample, count: int, seed: int) -> Int[Tensor, "count group"]:
    """1 for a random half of the groups, and 0 for the rest."""
    groups, generator = len(sample.group_sums[0]), torch.Generator().manual_seed(seed)
    return torch.stack([torch.randperm(groups, generator=generator) % 2 for _ in range(count)])


def shuffled_slopes(sample: Sample, count: int, seed: int) -> Float[Tensor, "count value d"]:
    """Fitted after the labels are reversed in a random half of the groups."""
    return torch.stack([sample.weighted_slope(1.0 - 2 * h) for h in halvings(sample, count, seed)])


def chance_overlaps(
    factors: Sequence[tuple[Sample, int]], seed: int
) -> dict[str, Float[Tensor, " sample"]]:
    """Overlaps between subspaces of these samples and ranks that carry no factor.

    They are drawn from every direction alike, or with the activations' covariance, or, for pairs,
    fitted on shuffled labels.
    """
    generator = torch.Generator().manual_seed(seed)
    nulls: dict[str, list[Tensor]] = {
        "isotropic": [],
        "covariance_matched": [],
        "label_flipped": [],
    }
    for n, (sample, rank) in enumerate(factors[:8]):
        spreads = torch.eye(sample.x.shape[-1]).double(), sample.pooled.spectrum.root()
        for null, spread in zip(nulls.values(), spreads, strict=False):
            null.append(random_bases(spread, rank, RESAMPLES, generator))
        if sample.sets.shape[1] == 2 and sample.values.shape[-1] == rank == 1:
            slopes = shuffled_slopes(sample, RESAMPLES, seed + n)
            nulls["label_flipped"].append(torch.linalg.qr(slopes.mT).Q)
    return {
        kind: torch.cat([paired_overlap(a, b) for a, b in combinations(bases, 2)])
        for kind, bases in nulls.items()
        if len(bases) > 1
    }


def _counts(groups: int, seed: int) -> Int[Tensor, "resample group"]:
    generator = torch.Generator().manual_seed(seed)
    draws = torch.randint(groups, (RESAMPLES, groups), generator=generator)
    return torch.zeros_like(draws).scatter_add_(1, draws, torch.ones_like(draws))


def _refitted(
    sample: Sample, estimator: Estimator, rank: int, counts: Int[Tensor, "fit group"]
) -> Float[Tensor, "fit d k"]:
    fits = [estimator(Resample(sample, each), rank)[:, :rank] for each in counts]
    return torch.linalg.qr(torch.stack(fits).double()).Q
