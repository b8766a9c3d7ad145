"""Running moments of activations x and factor values y, and what follows from them alone."""

from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

# Directions with less than this share of the top variance hold only float32 rounding.
NOISE_FLOOR = 1e-11
CHUNK = 4096  # Rows held in float64 at once.


class Affine(NamedTuple):
    """`x @ weight + bias`: a probe, or what a linear hook does."""

    weight: Float[Tensor, "d_in d_out"]
    bias: Float[Tensor, " d_out"]

    def then(self, other: Affine) -> Affine:
        return Affine(self.weight @ other.weight, self.bias @ other.weight + other.bias)


class Spectrum(NamedTuple):
    variances: Float[Tensor, " d"]  # Largest first.
    directions: Float[Tensor, "d d"]

    @classmethod
    def of(cls, covariance: Float[Tensor, "d d"]) -> Spectrum:
        variances, directions = torch.linalg.eigh(covariance)
        return cls(variances.flip(0).clamp(min=0), directions.flip(1))

    def root(self) -> Float[Tensor, "d d"]:
        return self.directions * self.variances.sqrt()


def varying_directions(covariance: Float[Tensor, "d d"]) -> Float[Tensor, "d k"]:
    variances, directions = Spectrum.of(covariance)
    directions = directions[:, variances > 1e-9 * variances[0]]
    return directions * directions.gather(0, directions.abs().argmax(0, keepdim=True)).sign()


def cumulative_variance(variances: Float[Tensor, " d"]) -> Float[Tensor, " d"]:
    return variances.cumsum(0) / variances.sum()


def dims(variances: Float[Tensor, " d"], share: float) -> int:
    """The fewest principal components that hold `share` of the variance."""
    return int((cumulative_variance(variances) < share).sum()) + 1


@dataclass(frozen=True, eq=False)
class Moments:
    """Means and covariances in float64. They add, so rows can come a chunk at a time."""

    count: int
    x_mean: Float[Tensor, " d"]
    y_mean: Float[Tensor, " value"]
    xx: Float[Tensor, "d d"]
    xy: Float[Tensor, "d value"]
    yy: Float[Tensor, "value value"]
    parent: Moments | None = None  # Has the same x, so the two share one eigendecomposition.

    @classmethod
    def of(cls, x: Float[Tensor, "n d"], y: Float[Tensor, "n value"]) -> Moments:
        x_mean, y_mean, n = x.mean(0, dtype=torch.float64), y.mean(0, dtype=torch.float64), len(x)
        x, y = x - x_mean, y - y_mean
        return cls(n, x_mean, y_mean, x.T @ x / n, x.T @ y / n, y.T @ y / n)

    @classmethod
    def over(cls, x: Float[Tensor, "all d"], rows: Int[Tensor, " n"]) -> Moments:
        """Of some rows of x, with no y."""
        return reduce(add, (cls.of(x[part], x[part, :0]) for part in rows.split(CHUNK)))

    def __add__(self, other: Moments) -> Moments:
        count = self.count + other.count
        share = other.count / count
        dx, dy = other.x_mean - self.x_mean, other.y_mean - self.y_mean

        def pooled(mine: Tensor, theirs: Tensor, a: Tensor, b: Tensor) -> Tensor:
            return mine.lerp(theirs, share).addr_(a, b, alpha=share * (1 - share))

        return Moments(
            count,
            self.x_mean + share * dx,
            self.y_mean + share * dy,
            pooled(self.xx, other.xx, dx, dx),
            pooled(self.xy, other.xy, dx, dy),
            pooled(self.yy, other.yy, dy, dy),
        )

    @cached_property
    def spectrum(self) -> Spectrum:
        return self.parent.spectrum if self.parent else Spectrum.of(self.xx)

    def of_columns(self, columns: slice) -> Moments:
        y_mean, xy, yy = self.y_mean[columns], self.xy[:, columns], self.yy[columns, columns]
        return Moments(self.count, self.x_mean, y_mean, self.xx, xy, yy, parent=self)

    def after(self, edit: Affine) -> Moments:
        """The moments that the same rows would have, had `edit` been applied to each x."""
        w = edit.weight
        x_mean = self.x_mean @ w + edit.bias
        return Moments(self.count, x_mean, self.y_mean, w.T @ self.xx @ w, w.T @ self.xy, self.yy)

    def inside(self, basis: Float[Tensor, "d k"]) -> Moments:
        return self.after(Affine(basis, basis.new_zeros(basis.shape[1])))

    def probe(self, penalty: float = 0.0) -> Affine:
        """Ridge regression of y on x, with `penalty` in units of x's mean variance."""
        variances, directions = self.spectrum
        real = variances > NOISE_FLOOR * variances[:1]
        inverse = torch.where(real, 1 / (variances + penalty * variances.mean()), 0)
        weight = directions @ (inverse[:, None] * (directions.T @ self.xy))
        return Affine(weight, self.y_mean - self.x_mean @ weight)

    def errors(self, probe: Affine) -> Float[Tensor, " value"]:
        """The probe's mean squared error on each of y's columns."""
        w = probe.weight
        offset = self.x_mean @ w + probe.bias - self.y_mean
        return self.yy.diagonal() + (w * (self.xx @ w - 2 * self.xy)).sum(0) + offset**2

    def r2(self, probe: Affine) -> float:
        """R² of the probe on these rows, with y's columns weighted by their variance."""
        return float(1 - self.errors(probe).sum() / self.yy.trace())
