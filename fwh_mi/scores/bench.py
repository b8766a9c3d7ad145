"""Running edits on pairs of rows that differ in one factor.

A `Bench` holds the pairs. A `Trial` is an edit to try on one factor's, and an `Effect` its result.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.backends.runner import Runner
from fwh_mi.backends.state import evaluating
from fwh_mi.data.design import Design
from fwh_mi.estimators.readings import Readings
from fwh_mi.geometry.edit import Change
from fwh_mi.geometry.site import Site
from fwh_mi.scores.predictions import Predictions, divergence

CHUNK_TOKENS = 16_384
KEPT_BYTES = 600e6


class Pairs(NamedTuple):
    base: Int[Tensor, " n"]
    donor: Int[Tensor, " n"]


class Trial(NamedTuple):
    factor: str
    change: Callable[[Pairs], Change]  # The edit to the base rows.
    every: int = 1  # Only one pair in this many is run.


class Effect(NamedTuple):
    """What an edit did to each pair. The target is the prediction that the donor calls for."""

    base: Int[Tensor, " n"]
    before: Float[Tensor, " n"]  # KL(target || unedited), on the factor's own prediction.
    after: Float[Tensor, " n"]  # KL(target || edited).
    distance: Float[Tensor, " n"]  # Squared length of the change that the donor calls for.
    advance: Float[Tensor, " n"]  # Inner product of that change with the one that the edit made.
    moved: Float[Tensor, "n factor"]  # KL(unedited || edited), for each of `Predictions.names`.
    spilled: Float[Tensor, " n"]  # Its sum over the other factors; NaN if none has a prediction.
    flipped: Float[Tensor, "n factor"]  # Whether that factor's likeliest outcome changed.

    @property
    def swap(self) -> float:
        return float(1 - self.after.sum() / self.before.sum())

    @property
    def collateral(self) -> float:
        return float(self.spilled.sum() / self.before.sum())

    @property
    def progress(self) -> float:
        """The signed share of the way to the target: the effect of steering."""
        return float(self.advance.sum() / self.distance.sum())


def draw_pairs(design: Design, name: str, held_out: bool, most: int, seed: int) -> Pairs:
    """Each member of a set as base, with the next as donor; a sample if there are too many."""
    sets = design.sets(name, held_out)
    base, donor = sets.flatten(), sets.roll(1, 1).flatten()
    chosen = torch.randperm(len(base), generator=torch.Generator().manual_seed(seed))[:most]
    return Pairs(base[chosen], donor[chosen])


class Bench:
    """Each factor's pairs, ready for edits after `depth` blocks or later."""

    def __init__(self, runner: Runner, depth: int, pairs: Mapping[str, Pairs]) -> None:
        self.runner, self.depth, self.pairs = runner, depth, pairs
        self.predictions = Predictions(runner)
        self._rows: list[_Rows] = []
        self._batches: dict[tuple[int, str], Batch] = {}

    @torch.no_grad()
    def run(self, readings: Readings, trials: Sequence[Trial]) -> list[Effect]:
        """Pass all trials in one call. Prefixes too large to cache are recomputed on every call."""
        pieces: list[list[Effect]] = [[] for _ in trials]
        with evaluating(self.runner.backend):
            for batch in self.batches(readings, {trial.factor for trial in trials}):
                for trial, found in zip(trials, pieces, strict=True):
                    if trial.factor == batch.name:
                        chosen = slice(None, None, trial.every)
                        found.append(batch.effect(readings, trial.change, chosen))
        return [Effect(*map(torch.cat, zip(*found, strict=True))) for found in pieces]

    def batches(self, readings: Readings, names: set[str]) -> Iterator["Batch"]:
        """Those factors' pairs, in pieces of bounded size. Call it while `evaluating`."""
        design, facts = self.runner.design, self.runner.backend.facts
        base, donor = (torch.cat(rows) for rows in zip(*self.pairs.values(), strict=True))
        factor = torch.cat([torch.full_like(p.base, n) for n, p in enumerate(self.pairs.values())])
        lengths = design.positions.amax(1) + 1
        per_token = 8 * facts.d_model * (facts.layers - self.depth + 1)
        small = 2 * int(lengths[base].sum()) * per_token < KEPT_BYTES
        # In group order, so that the rows which factors share fall in one piece.
        order = design.groups[base].argsort(stable=True)
        longest = int(lengths[torch.cat([base, donor])].max())
        for number, part in enumerate(order.split(max(1, CHUNK_TOKENS // 2 // longest))):
            if number < len(self._rows):
                rows = self._rows[number]
            else:
                rows = _Rows(
                    self.runner, torch.cat([base[part], donor[part]]), self.depth, readings
                )
                self._rows += [rows] * small
            for n, name in enumerate(self.pairs):
                mine = part[factor[part] == n]
                if name not in names or not len(mine):
                    continue
                batch = self._batches.get((number, name))
                batch = batch or Batch(self.predictions, name, Pairs(base[mine], donor[mine]), rows)
                if small and batch.clean.numel() * len(self.pairs) * 12 < KEPT_BYTES:
                    self._batches[number, name] = batch
                yield batch


class _Rows:
    """Some rows of a design, with their unedited last streams, ready to be run on from an edit."""

    def __init__(
        self, runner: Runner, rows: Int[Tensor, " n"], depth: int, readings: Readings
    ) -> None:
        self.runner, self.rows = runner, rows.unique()
        self._inputs = runner.design.tokens[self.rows], runner.design.positions[self.rows]
        self._resume, self._entries = runner.prepare(*self._inputs, depth), dict[Site, Tensor]()
        with torch.no_grad():
            self._final = self.run(readings, self.rows, lambda x: x)

    def run(
        self, readings: Readings, rows: Int[Tensor, " n"], change: Change
    ) -> Float[Tensor, "n read d_model"]:
        site, local = readings.site, self._local(rows)
        if site.between_blocks:
            return self._resume(local, site, readings.raw(rows), change)
        if (entry := Site.after(site.depth)) not in self._entries:
            self._entries = self.runner.read(*self._inputs, [entry])
        return self._resume(local, site, self._entries[entry][local], change)

    def final(self, rows: Int[Tensor, " n"]) -> Float[Tensor, "n read d_model"]:
        return self._final[self._local(rows)]

    def _local(self, rows: Int[Tensor, " n"]) -> Int[Tensor, " n"]:
        return torch.searchsorted(self.rows, rows.contiguous())


class Batch:
    """Some of one factor's pairs, with their unedited and target predictions."""

    @torch.no_grad()
    def __init__(self, predictions: Predictions, name: str, pairs: Pairs, rows: _Rows) -> None:
        self.predictions, self.name, self.pairs, self.rows = predictions, name, pairs, rows
        final = rows.final(pairs.base)
        self.clean_marginals = predictions.marginals(final, pairs.base)
        self.clean = predictions.own(name, final, self.clean_marginals)
        exact = predictions.design.factors[name].target
        if exact is None:
            final = rows.final(pairs.donor)
            self.target = predictions.own(name, final, predictions.marginals(final, pairs.base))
        else:
            self.target = exact[pairs.donor].double().clamp(min=1e-30).log()
        # Moves in log-probability are compared in the Fisher metric at the unedited prediction.
        way, chances = self.target - self.clean, self.clean.exp()
        self._toward = chances * (way - torch.linalg.vecdot(chances, way)[..., None])
        self._before = divergence(self.target, self.clean)
        self._distance = torch.linalg.vecdot(self._toward, way).mean(1).cpu().double()

    def effect(
        self, readings: Readings, change: Callable[[Pairs], Change], chosen: Tensor | slice
    ) -> Effect:
        base, predictions = self.pairs.base[chosen], self.predictions
        final = self.rows.run(readings, base, change(Pairs(base, self.pairs.donor[chosen])))
        marginals, clean = predictions.marginals(final, base), self.clean_marginals[chosen]
        own = predictions.own(self.name, final, marginals)
        moved = (clean.exp() * (clean - marginals)).mean(1) @ predictions.owner
        others = [n for n, other in enumerate(predictions.names) if other != self.name]
        turned = ((clean.exp() > 0.5) != (marginals.exp() > 0.5)).double() @ predictions.owner
        advance = torch.linalg.vecdot(self._toward[chosen], own - self.clean[chosen])
        return Effect(
            base,
            self._before[chosen],
            divergence(self.target[chosen], own),
            self._distance[chosen],
            advance.mean(1).cpu().double(),
            moved,
            moved[:, others].sum(1) if others else torch.full((len(base),), torch.nan).double(),
            (turned > 0).double().mean(1),
        )
