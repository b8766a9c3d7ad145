"""A design's activations at one site, with the moments and probes that all else starts from."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import starmap
from operator import add
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from fwh_mi.design import Design
from fwh_mi.errors import require
from fwh_mi.geometry.moments import CHUNK, Affine, Moments
from fwh_mi.geometry.subspace import Origin, Subspace, Units, is_centred

FOLDS = 5
LEAST_AGREEMENT = 0.4  # Consistent pairs score near 1, and pairs that face both ways near 0.
PENALTIES = torch.logspace(-6, 2, 17, dtype=torch.float64).tolist()


@dataclass(frozen=True, eq=False)
class Block:
    """Factors that have values in the same rows, and so share one covariance."""

    columns: dict[str, slice]
    fit_rows: Int[Tensor, " n"]
    fit: Moments
    test: Moments


class Readings:
    def __init__(
        self, model: Any, design: Design, site: str, x: Float[Tensor, "row read d_model"]
    ) -> None:
        require(x.isfinite().all(), f"the model's activations at {site} are not finite")
        self.model, self.design, self.site = model, design, site
        self.names = list(design.factors)
        self.raw_offset = torch.zeros(*x.shape[:2], 1)
        cfg = model.cfg
        if model.tokenizer is not None and str(cfg.normalization_type).startswith("LN"):
            # LayerNorm ignores each vector's mean, and loaders differ in whether they remove it.
            self.raw_offset = x.mean(-1, keepdim=True)
            x = x - self.raw_offset
        self.x = x
        processing = "centred" if is_centred(x[:64]) else "raw"
        self.origin = Origin(cfg.model_name, weight_processing=processing, bos=design.bos)
        self._within: dict[tuple[str, bool], Moments] = {}

    def raw(self, rows: Int[Tensor, " n"]) -> Float[Tensor, "n read d_model"]:
        """As the model holds them."""
        return self.x[rows] + self.raw_offset[rows]

    @cached_property
    def blocks(self) -> list[Block]:
        by_rows: dict[bytes, list[str]] = {}
        known = {name: f.values[:, 0, 0].isfinite() for name, f in self.design.factors.items()}
        for name, mask in known.items():
            by_rows.setdefault(mask.numpy().tobytes(), []).append(name)
        blocks = []
        for names in by_rows.values():
            widths = [self.design.factors[name].values.shape[-1] for name in names]
            columns = {
                name: slice(sum(widths[:n]), sum(widths[: n + 1])) for n, name in enumerate(names)
            }
            rows = known[names[0]].nonzero()[:, 0]
            fit, test = rows[~self.design.held_out[rows]], rows[self.design.held_out[rows]]
            blocks.append(
                Block(columns, fit, self._moments(fit, names), self._moments(test, names))
            )
        return blocks

    def moments(self, name: str) -> tuple[Moments, Moments]:
        """On the rows for fitting, and on those held out."""
        block = next(block for block in self.blocks if name in block.columns)
        return block.fit.of_columns(block.columns[name]), block.test.of_columns(block.columns[name])

    def deviations(
        self, name: str, sets: Int[Tensor, "set member"]
    ) -> Iterator[tuple[Float[Tensor, "_n d_model"], Float[Tensor, "_n value"]]]:
        """Activations and values, less their mean over each set at each position, in chunks."""
        for chunk in sets.split(max(1, CHUNK // (sets.shape[1] * self.x.shape[1]))):
            x, y = self.x[chunk].double(), self.design.factors[name].values[chunk].double()
            yield (x - x.mean(1, True)).flatten(0, 2), (y - y.mean(1, True)).flatten(0, 2)

    def within(self, name: str, held_out: bool = False) -> Moments:
        """Moments of what changes when this factor alone does."""
        if (name, held_out) not in self._within:
            chunks = self.deviations(name, self.design.sets(name, held_out))
            self._within[name, held_out] = reduce(add, starmap(Moments.of, chunks))
        return self._within[name, held_out]

    @cached_property
    def penalties(self) -> dict[str, float]:
        """By grouped cross-validation: the largest within one standard error of the best."""
        chosen = {}
        for block in self.blocks:
            fold = self.design.groups[block.fit_rows].unique(return_inverse=True)[1] % FOLDS
            names = list(block.columns)
            folds = [self._moments(block.fit_rows[fold == n], names) for n in fold.unique()]
            errors = []
            for held in folds:
                rest = reduce(add, (other for other in folds if other is not held))
                errors.append(torch.stack([held.errors(rest.probe(p)) for p in PENALTIES]))
            for name, columns in block.columns.items():
                error = torch.stack(errors)[..., columns].sum(-1)
                best = error[:, error.mean(0).argmin()]
                good = error.mean(0) <= best.mean() + best.std() / len(folds) ** 0.5
                chosen[name] = PENALTIES[int(good.nonzero().max())]
        return chosen

    def probe(self, name: str) -> Affine:
        return self.moments(name)[0].probe(self.penalties[name])

    def subspace(self, name: str, vectors: Float[Tensor, "d_model k"], estimator: str) -> Subspace:
        """With the mean and units of the fitting rows. Columns point towards higher values."""
        require(
            self.within(name).xx.trace() > 0,
            f"{name} changes nothing at {self.site} where it is read; try a later layer",
        )
        origin = replace(self.origin, factor=name, estimator=estimator)
        fit = self.moments(name)[0]
        found = Subspace(vectors.detach(), self.site, fit.x_mean, origin=origin)
        gain = self.within(name).slope() @ found.basis
        signs = torch.where(gain.gather(0, gain.abs().argmax(0, keepdim=True)) < 0, -1.0, 1.0)
        found.basis = found.basis * signs
        found.units = Units(fit.y_mean, gain * signs) if self.directed[name] else None
        return found

    @cached_property
    def directed(self) -> dict[str, bool]:
        """False for pairs whose differences do not point one way. A belief always does."""
        return {
            name: factor.sides is None or self._agreement(name) >= LEAST_AGREEMENT
            for name, factor in self.design.factors.items()
        }

    def _agreement(self, name: str) -> float:
        """The share of the pairs' main axis of difference that survives averaging.

        Differences are made unit length, and only pairs in different groups are compared.
        """
        sets = self.design.sets(name, held_out=False)
        change = normalize((self.x[sets[:, 1]] - self.x[sets[:, 0]]).flatten(1), dim=1)
        _, group, sizes = self.design.groups[sets[:, 0]].unique(
            return_inverse=True, return_counts=True
        )
        sums = change.new_zeros(len(sizes), change.shape[1]).index_add_(0, group, change)
        cosine = (sums.sum(0).square().sum() - sums.square().sum()) / (
            len(sets) ** 2 - sizes.square().sum()
        )
        axis = torch.randn(change.shape[1], generator=torch.Generator().manual_seed(0))
        for _ in range(20):  # Power iteration.
            axis = normalize(change @ axis @ change, dim=0)
        return float(cosine / (change @ axis).square().mean())

    def _moments(self, rows: Int[Tensor, " n"], names: list[str]) -> Moments:
        def of(chunk: Tensor) -> Moments:
            y = torch.cat([self.design.factors[name].values[chunk] for name in names], -1)
            return Moments.of(self.x[chunk].flatten(0, 1), y.flatten(0, 1))

        return reduce(add, map(of, rows.split(max(1, CHUNK // self.x.shape[1]))))
