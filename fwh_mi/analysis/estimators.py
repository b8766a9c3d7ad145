"""Estimators that need moments alone. Each gives vectors that span one factor's subspace."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.analysis.readings import Readings
from fwh_mi.errors import require
from fwh_mi.geometry.moments import dims

Estimator = Callable[[Readings, str, int], Float[Tensor, "d_model k"]]
OF_VARIANCE, OF_EXPLAINED, WIDEST = 0.8, 0.9, 3  # The last is a multiple of the rank.


def vary_one(readings: Readings, name: str, rank: int) -> Float[Tensor, "d_model k"]:
    """The principal components of what changes when this factor alone does."""
    return readings.within(name).spectrum.directions[:, :rank]


def vary_one_wide(readings: Readings, name: str, rank: int) -> Float[Tensor, "d_model k"]:
    """With enough components for most of that change and of the factor's own part in it."""
    within = readings.within(name)
    variances, directions = within.spectrum
    explained = ((directions.T @ within.xy) * (within.slope() @ directions).T).sum(1)
    needed = max(dims(variances, OF_VARIANCE), dims(explained, OF_EXPLAINED))
    return vary_one(readings, name, min(max(rank, needed), WIDEST * rank))


def mean_difference(readings: Readings, name: str, rank: int) -> Float[Tensor, "d_model k"]:
    """Activations regressed on the factor's values. For pairs, side b's mean less side a's."""
    require(
        readings.directed[name],
        f"the sides of {name!r} have no consistent direction, so their mean difference is noise; "
        "use vary_one, or orient the pairs by a column",
    )
    return _per_value(readings, name, rank, readings.within(name).slope().T)


def ols(readings: Readings, name: str, rank: int) -> Float[Tensor, "d_model k"]:
    return ridge(readings, name, rank, penalty=0.0)


def ridge(
    readings: Readings, name: str, rank: int, penalty: float | None = None
) -> Float[Tensor, "d_model k"]:
    """A probe's weights. By default the penalty is cross-validated."""
    penalty = readings.penalties[name] if penalty is None else penalty
    return _per_value(readings, name, rank, readings.moments(name)[0].probe(penalty).weight)


def pattern(readings: Readings, name: str, rank: int) -> Float[Tensor, "d_model k"]:
    return pattern_of(readings, name, ridge(readings, name, rank))


def pattern_of(
    readings: Readings, name: str, reader: Float[Tensor, "d_model k"]
) -> Float[Tensor, "d_model k"]:
    """How activations move with what `reader` reads (Haufe et al. 2014): a writer."""
    return readings.moments(name)[0].xx @ reader


def own_rank(readings: Readings, name: str) -> int:
    """The factor's own dimension: 1 for pairs, 2 for a belief over three states."""
    return min(readings.moments(name)[0].value_directions().shape[1], readings.x.shape[-1])


def _per_value(
    readings: Readings, name: str, rank: int, weights: Float[Tensor, "d_model value"]
) -> Float[Tensor, "d_model k"]:
    vectors = weights @ readings.moments(name)[0].value_directions()
    most = vectors.shape[1]
    require(rank <= most, f"{name} has {most} dimension(s); rank {rank} needs vary_one or patching")
    return torch.linalg.svd(vectors, full_matrices=False).U[:, :rank]


ENCODE: dict[str, Estimator] = {
    "vary_one": vary_one,
    "vary_one_wide": vary_one_wide,
    "mean_difference": mean_difference,
}
DECODE: dict[str, Estimator] = {"ols": ols, "ridge": ridge, "pattern": pattern}
