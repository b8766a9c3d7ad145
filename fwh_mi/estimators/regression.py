"""Linear probes of factors that have values in the same rows, and so share one covariance."""

from collections.abc import Mapping
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from operator import add

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.geometry.moments import CHUNK, Moments

FOLDS = 5
PENALTIES = torch.logspace(-6, 2, 17, dtype=torch.float64).tolist()


class Regression:
    def __init__(
        self,
        x: Float[Tensor, "row read d"],
        values: Mapping[str, Float[Tensor, "row read _value"]],
        groups: Int[Tensor, " row"],
        rows: Int[Tensor, " n"],
    ) -> None:
        self.x, self.values, self.groups, self.rows = x, values, groups, rows
        edges = pairwise(accumulate((each.shape[-1] for each in values.values()), initial=0))
        self.columns = {name: slice(*ends) for name, ends in zip(values, edges, strict=True)}

    @cached_property
    def moments(self) -> Moments:
        return self._moments(self.rows)

    def of(self, name: str) -> Moments:
        return self.moments.of_columns(self.columns[name])

    @cached_property
    def penalties(self) -> dict[str, float]:
        """By grouped cross-validation: the largest within one standard error of the best."""
        fold = self.groups[self.rows].unique(return_inverse=True)[1] % FOLDS
        folds = [self._moments(self.rows[fold == n]) for n in fold.unique()]
        errors, chosen = [], {}
        for held in folds:
            rest = reduce(add, (other for other in folds if other is not held))
            errors.append(torch.stack([held.errors(rest.probe(p)) for p in PENALTIES]))
        for name, columns in self.columns.items():
            error = torch.stack(errors)[..., columns].sum(-1)
            best = error[:, error.mean(0).argmin()]
            good = error.mean(0) <= best.mean() + best.std() / len(folds) ** 0.5
            chosen[name] = PENALTIES[int(good.nonzero().max())]
        return chosen

    def _moments(self, rows: Int[Tensor, " n"]) -> Moments:
        def of(chunk: Tensor) -> Moments:
            y = torch.cat([values[chunk] for values in self.values.values()], -1)
            return Moments.of(self.x[chunk].flatten(0, 1), y.flatten(0, 1))

        return reduce(add, map(of, rows.split(max(1, CHUNK // self.x.shape[1]))))
