"""One factor's activations and values: all that an estimator is given."""

from collections.abc import Iterator
from functools import cached_property, reduce
from itertools import starmap
from operator import add

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.estimators.regression import Regression
from fwh_mi.geometry.moments import CHUNK, Moments, Spectrum, varying_directions

LEADING = 48  # A resample's components are sought among this many of the whole sample's.


class Sample:
    """Activations `x`, a factor's `values`, and the `sets` of rows within which only it varies.

    Only the rows that `sets` names belong to the sample. `x[sets]` is [set, member, read, width];
    for pairs, member 0 is side a. Each set is a group of its own unless `groups` says otherwise.
    """

    def __init__(
        self,
        x: Float[Tensor, "row read d"],
        values: Float[Tensor, "row read value"],
        sets: Int[Tensor, "set member"],
        groups: Int[Tensor, " row"] | None = None,
        name: str = "the factor",
        regression: Regression | None = None,
    ) -> None:
        if groups is None:
            groups = torch.zeros(len(x), dtype=torch.long)
            groups[sets] = torch.arange(len(sets))[:, None]
        self.x, self.values, self.sets, self.groups, self.name = x, values, sets, groups, name
        self.regression = regression or Regression(x, {name: values}, groups, sets.flatten())

    @cached_property
    def pooled(self) -> Moments:
        """Moments of activations and values over the rows, as a probe sees them."""
        return self.regression.of(self.name)

    @cached_property
    def within(self) -> Moments:
        """Moments of what changes when this factor alone does."""
        return reduce(add, starmap(Moments.of, self.deviations()))

    @property
    def penalty(self) -> float:
        """The cross-validated ridge penalty."""
        return self.regression.penalties[self.name]

    @cached_property
    def value_directions(self) -> Float[Tensor, "value k"]:
        """The directions in which the values vary."""
        values = self.values[self.regression.rows].flatten(0, 1).double()
        return varying_directions(torch.atleast_2d(values.T.cov()))

    @property
    def rank(self) -> int:
        """The factor's own dimension: 1 for pairs, 2 for a belief over three states."""
        return min(self.value_directions.shape[1], self.x.shape[-1])

    def components(self, count: int) -> Float[Tensor, "d k"]:
        """The leading principal components of `within`."""
        return self.within.spectrum.directions[:, :count]

    @cached_property
    def slope(self) -> Float[Tensor, "value d"]:
        """How activations move, within a set, for a unit of the value."""
        return self.weighted_slope(torch.ones(len(self.group_of_set.unique())))

    def weighted_slope(self, weights: Float[Tensor, " group"]) -> Float[Tensor, "value d"]:
        """With each group counted that many times. A negative weight reverses its labels."""
        yx, yy = self.group_sums
        spread = torch.tensordot(weights.abs().double(), yy, 1)
        moved = torch.tensordot(weights.float(), yx, 1).double()
        return torch.linalg.pinv(spread, rtol=1e-9, hermitian=True) @ moved

    @cached_property
    def group_of_set(self) -> Int[Tensor, " set"]:
        """Numbered from 0 within this sample."""
        return self.groups[self.sets[:, 0]].unique(return_inverse=True)[1]

    @cached_property
    def group_sums(
        self,
    ) -> tuple[Float[Tensor, "group value d"], Float[Tensor, "group value value"]]:
        """Each group's sums of value times activation, and value times value, within its sets."""
        count, width = int(self.group_of_set.max()) + 1, self.values.shape[-1]
        yx, yy = (
            torch.zeros(count, width, self.x.shape[-1]),
            torch.zeros(count, width, width).double(),
        )
        for groups, (x, y) in zip(
            self.group_of_set.split(self._chunk), self.deviations(), strict=True
        ):
            x, y = x.unflatten(0, (len(groups), -1)), y.unflatten(0, (len(groups), -1))
            yx.index_add_(0, groups, (y.mT @ x).float())
            yy.index_add_(0, groups, y.mT @ y)
        return yx, yy

    def deviations(self) -> Iterator[tuple[Float[Tensor, "_n d"], Float[Tensor, "_n value"]]]:
        """Activations and values, less their mean over each set at each position, in chunks."""
        for chunk in self.sets.split(self._chunk):
            x, y = self.x[chunk].double(), self.values[chunk].double()
            yield (x - x.mean(1, True)).flatten(0, 2), (y - y.mean(1, True)).flatten(0, 2)

    @cached_property
    def leading(self) -> Float[Tensor, "set n k"]:
        """The deviations in the coordinates of the leading components."""
        basis = self.components(LEADING)
        parts = [(x @ basis).float() for x, _ in self.deviations()]
        return torch.cat(parts).unflatten(0, (len(self.sets), -1))

    @property
    def _chunk(self) -> int:
        return max(1, CHUNK // (self.sets.shape[1] * self.x.shape[1]))


class Resample(Sample):
    """A sample with each group taken `counts` times. It reuses the sums that its parent holds."""

    def __init__(self, parent: Sample, counts: Int[Tensor, " group"]) -> None:
        self.parent, self.counts = parent, counts
        sets = parent.sets.repeat_interleave(counts[parent.group_of_set], 0)
        super().__init__(parent.x, parent.values, sets, parent.groups, parent.name)
        self.value_directions = parent.value_directions

    @property
    def penalty(self) -> float:
        return self.parent.penalty

    @cached_property
    def slope(self) -> Float[Tensor, "value d"]:
        return self.parent.weighted_slope(self.counts.float())

    def components(self, count: int) -> Float[Tensor, "d k"]:
        if count > LEADING // 4:  # Too close to the edge of the leading ones.
            return super().components(count)
        scores, weights = self.parent.leading, self.counts[self.parent.group_of_set]
        covariance = (scores * weights[:, None, None]).flatten(0, 1).T @ scores.flatten(0, 1)
        turn = Spectrum.of(covariance.double()).directions[:, :count]
        return self.parent.components(LEADING) @ turn
