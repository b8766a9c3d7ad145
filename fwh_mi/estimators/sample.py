"""One factor's activations and values: all that an estimator is given."""

import copy
from collections.abc import Iterator
from functools import cached_property, reduce
from operator import add
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.linalg import matrix_rank

from fwh_mi.estimators.regression import Regression
from fwh_mi.geometry.moments import CHUNK, Moments, Spectrum, varying_directions

LEADING = 48  # A resample's components are sought among this many of the whole sample's.
MOST_GROUPS = 512  # Any more are resampled in bundles, so that their sums take bounded memory.


class Deviations(NamedTuple):
    """Some activations and values, less all that they owe to anything but the factor."""

    x: Float[Tensor, "n d"]
    y: Float[Tensor, "n value"]
    rows: Int[Tensor, " n"]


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
        self.tokens: Float[Tensor, "row read token"] = torch.zeros(*values.shape[:2], 0).double()
        """1 where a row is read at one of the tokens whose own effect is to be taken out."""
        self.regression = regression or Regression(x, {name: values}, groups, sets.flatten())

    @cached_property
    def pooled(self) -> Moments:
        """Moments of activations and values over the rows, as a probe sees them."""
        return self.regression.of(self.name)

    @cached_property
    def within(self) -> Moments:
        """Moments of what changes when this factor alone does."""
        return reduce(add, (Moments.of(x, y) for x, y, _ in self.deviations()))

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
        return self.weighted_slope(torch.ones(len(self.group_sums[0])))

    def weighted_slope(self, weights: Float[Tensor, " group"]) -> Float[Tensor, "value d"]:
        """With each group counted that many times. A negative weight reverses its labels."""
        yx, yy = self.group_sums
        spread = torch.tensordot(weights.abs().double(), yy, 1)
        moved = torch.tensordot(weights.float(), yx, 1).double()
        return torch.linalg.pinv(spread, rtol=1e-9, hermitian=True) @ moved

    @property
    def paired(self) -> bool:
        """Whether every set has just two rows."""
        return self.sets.shape[1] == 2

    @cached_property
    def bundles(self) -> Int[Tensor, " row"]:
        """Each row's group, numbered from 0 within this sample."""
        mine = self.groups[self.sets].unique()
        return torch.searchsorted(mine, self.groups) % min(len(mine), MOST_GROUPS)

    @cached_property
    def group_sums(
        self,
    ) -> tuple[Float[Tensor, "group value d"], Float[Tensor, "group value value"]]:
        """Each group's sums of value times activation, and value times value, in `deviations`."""
        count, width = int(self.bundles[self.sets].max()) + 1, self.values.shape[-1]
        yx, yy = (torch.zeros(count, width, n).double() for n in (self.x.shape[-1], width))
        for x, y, rows in self._balanced():
            for n in range(width):
                yx[:, n].index_add_(0, self.bundles[rows], y[:, n, None] * x)
                yy[:, n].index_add_(0, self.bundles[rows], y[:, n, None] * y)
        return yx.float(), yy

    @cached_property
    def token_effects(self) -> tuple[Float[Tensor, "token d"], Float[Tensor, "token value"]] | None:
        """How activations and values move with `tokens`; None if those give the value away."""
        width = self.values.shape[-1]
        both = reduce(add, (Moments.of(x, y) for x, y, _ in self._with_tokens()))
        inverse = torch.linalg.pinv(both.yy[width:, width:], atol=1e-9, hermitian=True)
        to_x, to_y = inverse @ both.xy[:, width:].T, inverse @ both.yy[width:, :width]
        whole, faint = both.yy[:width, :width], 1e-6 * float(both.yy[:width, :width].trace())
        left = whole - both.yy[:width, width:] @ to_y
        return (
            (to_x, to_y)
            if matrix_rank(left, atol=faint) == matrix_rank(whole, atol=faint)
            else None
        )

    def lost_to_fitting(self) -> Float[Tensor, "group value c"]:
        """Features that make up for what fitting took from the groups' sums, if anything."""
        return self.group_sums[0][..., :0]

    def _balanced(self) -> Iterator[Deviations]:
        """`deviations`, less what they owe to `tokens`.

        A token such as Yes moves an activation far more than a label does, so even one row too
        many on one side would tilt the slope. For pairs, this weights the two orders equally.
        """
        if not self.tokens.numel() or self.token_effects is None:
            yield from self.deviations()
            return
        (to_x, to_y), width = self.token_effects, self.values.shape[-1]
        for x, y, rows in self._with_tokens():
            yield Deviations(x - y[:, width:] @ to_x, y[:, :width] - y[:, width:] @ to_y, rows)

    def _with_tokens(self) -> Iterator[Deviations]:
        widened = copy.copy(self)
        widened.values = torch.cat([self.values.double(), self.tokens], -1)
        return widened.deviations()

    def deviations(self) -> Iterator[Deviations]:
        """Less the mean over each set at each position, in chunks."""
        reads = self.x.shape[1]
        for chunk in self.sets.split(max(1, CHUNK // (self.sets.shape[1] * reads))):
            x, y = (each[chunk].double() for each in (self.x, self.values))
            x, y = ((each - each.mean(1, True)).flatten(0, 2) for each in (x, y))
            yield Deviations(x, y, chunk.flatten().repeat_interleave(reads))

    @cached_property
    def leading(self) -> tuple[Float[Tensor, "n k"], Int[Tensor, " n"]]:
        """The deviations in the coordinates of the leading components, and each one's group."""
        basis = self.components(LEADING)
        parts = [((x @ basis).float(), self.bundles[rows]) for x, _, rows in self.deviations()]
        scores, groups = zip(*parts, strict=True)
        return torch.cat(scores), torch.cat(groups)


class Celled(Sample):
    """Its vary-one sets are of any size: the rows that have one number in `cells`."""

    def __init__(self, *parts: Any, cells: Int[Tensor, " row"]) -> None:
        super().__init__(*parts)
        self.cells = cells

    @property
    def paired(self) -> bool:
        return bool(self.cells[self.sets.unique()].bincount().max() == 2)

    def deviations(self) -> Iterator[Deviations]:
        rows = self.sets.unique()
        cell = self.cells[rows].unique(return_inverse=True)[1]
        piece = (cell.bincount().cumsum(0) // CHUNK)[cell]  # Whole cells at a time.
        for chunk in (rows[piece == n] for n in piece.unique()):
            _, place, sizes = self.cells[chunk].unique(return_inverse=True, return_counts=True)
            x, y = (each[chunk, 0].double() for each in (self.x, self.values))
            sums = (e.new_zeros(len(sizes), e.shape[1]).index_add_(0, place, e) for e in (x, y))
            x_mean, y_mean = ((total / sizes[:, None])[place] for total in sums)
            yield Deviations(x - x_mean, y - y_mean, chunk)


class Observational(Sample):
    """It has no vary-one sets, so all that `covariates` explain linearly is taken out instead."""

    def __init__(self, *parts: Any, covariates: Float[Tensor, "row c"]) -> None:
        super().__init__(*parts)
        self.covariates = covariates

    @property
    def paired(self) -> bool:
        return False

    def lost_to_fitting(self) -> Float[Tensor, "group value c"]:
        """Centring makes any two rows a little opposed, and so are two classes' values. The groups'
        sums would then agree by chance. These features cancel that in their inner products."""
        rows, (yx, yy) = self.sets.unique(), self.group_sums
        left, sizes, _ = torch.linalg.svd(self.covariates[rows], full_matrices=False)
        basis = left[:, sizes > 1e-6 * sizes[0]]
        y = torch.cat([chunk.y for chunk in self._balanced()])
        sums = yy.new_zeros(len(yy), y.shape[1], basis.shape[1])
        for n in range(y.shape[1]):
            sums[:, n].index_add_(0, self.bundles[rows], y[:, n, None] * basis)
        return (sums * yx.norm() / y.norm()).float()

    def deviations(self) -> Iterator[Deviations]:
        rows = self.sets.unique()
        weights = torch.linalg.pinv(self.covariates[rows], rtol=1e-6).split(CHUNK, 1)
        parts = list(zip(weights, rows.split(CHUNK), strict=True))
        x_fit, y_fit = (
            reduce(add, (w @ each[chunk, 0].double() for w, chunk in parts))
            for each in (self.x, self.values)
        )
        for chunk in rows.split(CHUNK):
            known = self.covariates[chunk]
            yield Deviations(
                self.x[chunk, 0] - known @ x_fit, self.values[chunk, 0] - known @ y_fit, chunk
            )


class Resample(Sample):
    """A sample with each group taken `counts` times. It reuses the sums that its parent holds."""

    def __init__(self, parent: Sample, counts: Int[Tensor, " group"]) -> None:
        self.parent, self.counts = parent, counts
        sets = parent.sets.repeat_interleave(counts[parent.bundles[parent.sets[:, 0]]], 0)
        super().__init__(parent.x, parent.values, sets, parent.groups, parent.name)
        self.value_directions = parent.value_directions

    @property
    def penalty(self) -> float:
        return self.parent.penalty

    @cached_property
    def slope(self) -> Float[Tensor, "value d"]:
        return self.parent.weighted_slope(self.counts.float())

    def deviations(self) -> Iterator[Deviations]:
        for chunk in self.parent.deviations():
            if (counts := self.counts[self.parent.bundles[chunk.rows]]).any():
                yield Deviations(*(each.repeat_interleave(counts, 0) for each in chunk))

    def components(self, count: int) -> Float[Tensor, "d k"]:
        if count > LEADING // 4:  # Too close to the edge of the leading ones.
            return super().components(count)
        scores, groups = self.parent.leading
        covariance = (scores * self.counts[groups, None]).T @ scores
        turn = Spectrum.of(covariance.double()).directions[:, :count]
        return self.parent.components(LEADING) @ turn
