"""The estimators. Each takes a `Sample` and a rank, and gives vectors that span a subspace."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.errors import require
from fwh_mi.estimators.sample import Sample
from fwh_mi.geometry.moments import dims
from fwh_mi.geometry.subspace import Subspace

type Estimator = Callable[[Sample, int], Float[Tensor, "d_model k"]]
OF_VARIANCE, OF_EXPLAINED, WIDEST = 0.8, 0.9, 3  # The last is a multiple of the rank.


def vary_one(sample: Sample, rank: int) -> Float[Tensor, "d_model k"]:
    """The principal components of what changes when this factor alone does."""
    return sample.components(rank)


def sign_free(sample: Sample, rank: int) -> Float[Tensor, "d_model k"]:
    """The main axis along which pairs differ, whichever side each is on. It ignores the labels."""
    return vary_one(sample, rank)


def vary_one_wide(sample: Sample, rank: int) -> Float[Tensor, "d_model k"]:
    """With enough components for most of that change and of the factor's own part in it."""
    variances, directions = sample.within.spectrum
    explained = ((directions.T @ sample.within.xy) * (sample.slope @ directions).T).sum(1)
    needed = max(dims(variances, OF_VARIANCE), dims(explained, OF_EXPLAINED))
    return vary_one(sample, min(max(rank, needed), WIDEST * rank))


def mean_difference(sample: Sample, rank: int) -> Float[Tensor, "d_model k"]:
    """Activations regressed on the factor's values. For pairs, side b's mean less side a's."""
    return per_value(sample, rank, sample.slope.T)


def ols(sample: Sample, rank: int) -> Float[Tensor, "d_model k"]:
    """A least-squares probe's weights."""
    return ridge(sample, rank, penalty=0.0)


def ridge(sample: Sample, rank: int, penalty: float | None = None) -> Float[Tensor, "d_model k"]:
    """A probe's weights. By default the penalty is cross-validated."""
    probe = sample.pooled.probe(sample.penalty if penalty is None else penalty)
    return per_value(sample, rank, probe.weight)


def pattern(sample: Sample, rank: int) -> Float[Tensor, "d_model k"]:
    """The ridge probe, made into a writer."""
    return pattern_of(sample, ridge(sample, rank))


def pattern_of(sample: Sample, reader: Float[Tensor, "d_model k"]) -> Float[Tensor, "d_model k"]:
    """How activations move with what `reader` reads (Haufe et al. 2014): a writer."""
    return sample.pooled.xx @ reader


def refitter(subspace: Subspace) -> Estimator:
    """The estimator that gave an encode subspace."""
    return ENCODE[str(subspace.origin.estimator)]


def per_value(
    sample: Sample, rank: int, weights: Float[Tensor, "d_model value"]
) -> Float[Tensor, "d_model k"]:
    """The span of a weight vector for each value, at the factor's own rank or less."""
    vectors = weights @ sample.value_directions
    most = vectors.shape[1]
    require(
        rank <= most,
        f"{sample.name} has {most} dimension(s); rank {rank} needs the estimator vary_one or "
        "patching",
    )
    left, singular, _ = torch.linalg.svd(vectors, full_matrices=False)
    return left[:, :rank] * (singular[:rank] > 0)


ENCODE: dict[str, Estimator] = {
    "vary_one": vary_one,
    "vary_one_wide": vary_one_wide,
    "mean_difference": mean_difference,
    "sign_free": sign_free,
}
DECODE: dict[str, Estimator] = {"ols": ols, "ridge": ridge, "pattern": pattern}
