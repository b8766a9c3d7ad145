"""Running edits on pairs of rows that differ in one factor.

A `Bench` holds the pairs. A `Trial` is an edit to try on one factor's, and an `Effect` its result.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.backends.runner import Runner
from fwh_mi.backends.state import measuring
from fwh_mi.data.design import Design
from fwh_mi.geometry.edit import Change
from fwh_mi.geometry.moments import Moments
from fwh_mi.scores.batch import Batch, Effect, Held, Pairs, has_target
from fwh_mi.scores.predictions import Output, Predictions, Rows

CHUNK_TOKENS = 16_384
KEPT_BYTES = 600e6


class Trial(NamedTuple):
    factor: str
    change: Callable[[Pairs], Change]  # The edit to the base rows.
    every: int = 1  # Only one pair in this many is run.
    swaps: bool = True  # False if no swap is wanted, as for a step, which needs no target.


def draw_pairs(design: Design, name: str, held_out: bool, most: int, seed: int) -> Pairs:
    """Each member of a set as base, with the next as donor; a sample if there are too many."""
    sets = design.sets(name, held_out)
    base, donor = sets.flatten(), sets.roll(1, 1).flatten()
    chosen = torch.randperm(len(base), generator=torch.Generator().manual_seed(seed))[:most]
    return Pairs(base[chosen], donor[chosen])


def tokens_rerun(design: Design) -> int:
    """About how many tokens of a row go through the model again after an edit."""
    answers = [f.answers for f in design.factors.values() if f.answers is not None]
    stems = sum(((a[..., 1:] >= 0).sum((1, 2)) for a in answers if a.ndim == 3), torch.zeros(1))
    lines = sum(((a[..., 1] >= 0).sum(1) for a in answers if a.ndim == 3), torch.zeros(1))
    text = (design.scored_at - design.edited_at[:, 0] + 1).clamp(min=1)
    return int((text * lines.clamp(min=1) + stems).float().mean())


class Bench:
    """Each factor's pairs, ready for edits after `depth` blocks or later."""

    def __init__(
        self, runner: Runner, depth: int, pairs: Mapping[str, Pairs], design: Design | None = None
    ) -> None:
        self.runner, self.depth, self.pairs = runner, depth, pairs
        self.predictions = Predictions(runner, design)
        self.design = self.predictions.design
        self._pieces: dict[int, tuple[Rows, Output]] = {}
        self._batches: dict[tuple[int, str], Batch] = {}
        self._usual: dict[str, Tensor] = {}

    @torch.no_grad()
    def run(self, held: Held, trials: Sequence[Trial]) -> list[Effect]:
        """Pass all trials in one call. Prefixes too large to cache are recomputed on every call."""
        design, pieces = self.design, [list[Effect]() for _ in trials]
        live = [
            (trial, found)
            for trial, found in zip(trials, pieces, strict=True)
            if has_target(design, trial.factor)
            or (design.factors[trial.factor].prompted and not trial.swaps)
        ]
        with measuring(self.runner.backend):
            for batch in self.batches(held, {trial.factor for trial, _ in live}):
                for trial, found in live:
                    if trial.factor == batch.name:
                        chosen = slice(None, None, trial.every)
                        found.append(batch.effect(held, trial.change, chosen, trial.swaps))
        return [
            Effect(*map(torch.cat, zip(*found, strict=True))) if found else self._unscored(trial)
            for trial, found in zip(trials, pieces, strict=True)
        ]

    @torch.no_grad()
    def gains(self, held: Held, trials: Sequence[Trial]) -> Float[Tensor, "trial pair"]:
        """For trials of one factor, the shift in log-odds that each brings."""
        with measuring(self.runner.backend):
            found = [
                torch.stack([batch.gain(held, trial.change) for trial in trials])
                for batch in self.batches(held, {trials[0].factor})
            ]
        return torch.cat(found, 1)

    def batches(self, held: Held, names: set[str]) -> Iterator[Batch]:
        """Those factors' pairs, in pieces of bounded size. Call it while `measuring`."""
        design = self.design
        for name in names - self._usual.keys():
            if design.factors[name].covariates is not None and has_target(design, name):
                self._usual[name] = self._usual_shift(held, name)
        for number, name, pairs, rows, clean in self._each_piece(held, names):
            batch = self._batches.get((number, name))
            batch = batch or Batch(name, pairs, rows, clean, self._usual.get(name))
            if number in self._pieces and batch.clean.numel() * len(self.pairs) * 12 < KEPT_BYTES:
                self._batches[number, name] = batch
            yield batch

    def _each_piece(
        self, held: Held, names: set[str]
    ) -> Iterator[tuple[int, str, Pairs, Rows, Output]]:
        design, facts = self.design, self.runner.backend.facts
        base, donor = (torch.cat(rows) for rows in zip(*self.pairs.values(), strict=True))
        factor = torch.cat([torch.full_like(p.base, n) for n, p in enumerate(self.pairs.values())])
        lengths = (design.scored_at + 1).clamp(min=tokens_rerun(design))
        per_token = 8 * facts.d_model * (facts.layers - self.depth + 1)
        small = 2 * int(lengths[base].sum()) * per_token < KEPT_BYTES
        # In group order, so that the rows which factors share fall in one piece.
        order = design.groups[base].argsort(stable=True)
        longest = int(lengths[torch.cat([base, donor])].max())
        for number, part in enumerate(order.split(max(1, CHUNK_TOKENS // 2 // longest))):
            piece = self._pieces.get(number)
            for n, name in enumerate(self.pairs):
                mine = part[factor[part] == n]
                if name not in names or not len(mine):
                    continue
                if piece is None:
                    with torch.no_grad():
                        rows = Rows(
                            self.predictions, torch.cat([base[part], donor[part]]), self.depth
                        )
                        piece = (
                            rows,
                            rows.run(held.site, rows.rows, held.raw(rows.rows), lambda x: x),
                        )
                    self._pieces |= {number: piece} if small else {}
                yield number, name, Pairs(base[mine], donor[mine]), *piece

    def _usual_shift(self, held: Held, name: str) -> Float[Tensor, "value answer"]:
        """What a unit of the value adds to the log-probabilities, the other factors held."""
        factor, parts = self.design.factors[name], []
        assert factor.covariates is not None
        known = torch.cat([factor.values[:, 0], factor.covariates], 1)
        for _, _, pairs, rows, clean in self._each_piece(held, {name}):
            both = torch.cat(pairs).unique()
            parts.append(
                Moments.of(known[both], self.predictions.own(name, clean)[rows.local(both), 0])
            )
        return reduce(add, parts).probe().weight[: factor.values.shape[-1]]

    def _unscored(self, trial: Trial) -> Effect:
        base = self.pairs[trial.factor].base
        one = torch.full((len(base),), torch.nan).double()
        each = one[:, None].expand(-1, len(self.predictions.names))
        return Effect(base, one, one, one, one, each, one, each, one)
