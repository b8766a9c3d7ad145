"""Running edits on pairs of rows that differ in one factor.

A `Bench` holds the pairs. A `Trial` is an edit to try on one factor's, and an `Effect` its result.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.backends.runner import Runner
from fwh_mi.backends.state import evaluating
from fwh_mi.data.design import Design
from fwh_mi.estimators.readings import Readings
from fwh_mi.geometry.edit import Change
from fwh_mi.geometry.moments import Moments
from fwh_mi.scores.predictions import Output, Predictions, Rows, divergence

CHUNK_TOKENS = 16_384
KEPT_BYTES = 600e6


class Pairs(NamedTuple):
    base: Int[Tensor, " n"]
    donor: Int[Tensor, " n"]


class Trial(NamedTuple):
    factor: str
    change: Callable[[Pairs], Change]  # The edit to the base rows.
    every: int = 1  # Only one pair in this many is run.
    patches: bool = True  # False for a step, which can be scored where a donor gives no target.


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
        """The effect of steering: the signed share of the way to the target or, between two
        responses to one prompt, the shift in their log-odds."""
        return float(self.advance.sum() / self.distance.sum())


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


def has_target(design: Design, name: str) -> bool:
    """Whether a donor tells what the base's prediction should become.

    Two responses to one prompt have one prediction. Two unrelated texts differ in their next token
    for every reason, so only answers can be compared.
    """
    factor = design.factors[name]
    return not factor.prompted and (factor.covariates is None or factor.answers is not None)


class Bench:
    """Each factor's pairs, ready for edits after `depth` blocks or later."""

    def __init__(self, runner: Runner, depth: int, pairs: Mapping[str, Pairs]) -> None:
        self.runner, self.depth, self.pairs = runner, depth, pairs
        self.predictions = Predictions(runner)
        self._pieces: dict[int, tuple[Rows, Output]] = {}
        self._batches: dict[tuple[int, str], Batch] = {}
        self._typical: dict[str, Tensor] = {}

    @torch.no_grad()
    def run(self, readings: Readings, trials: Sequence[Trial]) -> list[Effect]:
        """Pass all trials in one call. Prefixes too large to cache are recomputed on every call."""
        design, pieces = readings.design, [list[Effect]() for _ in trials]
        live = [
            (trial, found)
            for trial, found in zip(trials, pieces, strict=True)
            if has_target(design, trial.factor)
            or (design.factors[trial.factor].prompted and not trial.patches)
        ]
        with evaluating(self.runner.backend):
            for batch in self.batches(readings, {trial.factor for trial, _ in live}):
                for trial, found in live:
                    if trial.factor == batch.name:
                        chosen = slice(None, None, trial.every)
                        found.append(batch.effect(readings, trial.change, chosen))
        return [
            Effect(*map(torch.cat, zip(*found, strict=True))) if found else self._unscored(trial)
            for trial, found in zip(trials, pieces, strict=True)
        ]

    def batches(self, readings: Readings, names: set[str]) -> Iterator["Batch"]:
        """Those factors' pairs, in pieces of bounded size. Call it while `evaluating`."""
        design = readings.design
        for name in names - self._typical.keys():
            if design.factors[name].covariates is not None and has_target(design, name):
                self._typical[name] = self._usual_shift(readings, name)
        for number, name, pairs, rows, clean in self._each_piece(readings, names):
            batch = self._batches.get((number, name))
            batch = batch or Batch(name, pairs, rows, clean, self._typical.get(name))
            if number in self._pieces and batch.clean.numel() * len(self.pairs) * 12 < KEPT_BYTES:
                self._batches[number, name] = batch
            yield batch

    def _each_piece(
        self, readings: Readings, names: set[str]
    ) -> Iterator[tuple[int, str, Pairs, Rows, Output]]:
        design, facts = readings.design, self.runner.backend.facts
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
                            rows.run(
                                readings.site, rows.rows, readings.raw(rows.rows), lambda x: x
                            ),
                        )
                    self._pieces |= {number: piece} if small else {}
                yield number, name, Pairs(base[mine], donor[mine]), *piece

    def _usual_shift(self, readings: Readings, name: str) -> Float[Tensor, "value answer"]:
        """What a unit of the value adds to the log-probabilities, the other factors held."""
        factor, parts = readings.design.factors[name], []
        assert factor.covariates is not None
        known = torch.cat([factor.values[:, 0], factor.covariates], 1)
        for _, _, pairs, rows, clean in self._each_piece(readings, {name}):
            both = torch.cat(pairs).unique()
            parts.append(
                Moments.of(known[both], self.predictions.own(name, clean)[rows.local(both), 0])
            )
        return reduce(add, parts).probe().weight[: factor.values.shape[-1]]

    def _unscored(self, trial: Trial) -> Effect:
        base = self.pairs[trial.factor].base
        one = torch.full((len(base),), torch.nan).double()
        each = one[:, None].expand(-1, len(self.predictions.names))
        return Effect(base, one, one, one, one, each, one, each)


class Batch:
    """Some of one factor's pairs, with their unedited and target predictions."""

    @torch.no_grad()
    def __init__(
        self, name: str, pairs: Pairs, rows: Rows, clean: Output, typical: Tensor | None
    ) -> None:
        predictions, factor = rows.predictions, rows.predictions.design.factors[name]
        self.name, self.pairs, self.rows = name, pairs, rows
        self.unedited, donor = (Output(*(part[rows.local(r)] for part in clean)) for r in pairs)
        self.clean = predictions.own(name, self.unedited)
        if factor.target is not None:
            self.target = factor.target[pairs.donor].double().clamp(min=1e-30).log()
        elif typical is not None:  # A donor's own prediction would owe something to all else in it.
            change = factor.values[pairs.donor] - factor.values[pairs.base]
            self.target = (self.clean + change.double() @ typical).log_softmax(-1)
        elif has_target(predictions.design, name):
            self.target = predictions.own(name, donor)
        else:
            self.target = self.clean * torch.nan
        # Moves in log-probability are compared in the Fisher metric at the unedited prediction.
        way, chances = self.target - self.clean, self.clean.exp()
        self._toward = chances * (way - torch.linalg.vecdot(chances, way)[..., None])
        self._before = divergence(self.target, self.clean)
        self._distance = torch.linalg.vecdot(self._toward, way).mean(1).cpu().double()
        if factor.prompted:
            sign = factor.values[pairs.donor] - factor.values[pairs.base]
            self._toward = torch.cat([-sign, sign], -1).double()
            self._distance = torch.ones(len(sign)).double()

    def effect(
        self, readings: Readings, change: Callable[[Pairs], Change], chosen: Tensor | slice
    ) -> Effect:
        base = self.pairs.base[chosen]
        predictions = self.rows.predictions
        factors = readings.design.factors
        edit = change(Pairs(base, self.pairs.donor[chosen]))
        output = self.rows.run(readings.site, base, readings.raw(base), edit)
        own, none = predictions.own(self.name, output), torch.zeros(len(base), 0).double()
        both = list(
            zip(
                *map(predictions.split, (self.unedited.marginals[chosen], output.marginals)),
                strict=True,
            )
        )
        moved = torch.cat([none, *(divergence(*each)[:, None] for each in both)], 1)
        turned = ((a.argmax(-1) != b.argmax(-1)).double().mean(1, True) for a, b in both)
        asked = [
            not factors[name].prompted and not factors[self.name].prompted
            for name in predictions.names
        ]
        others = [n for n, name in enumerate(predictions.names) if asked[n] and name != self.name]
        blank = torch.tensor([0 if is_asked else torch.nan for is_asked in asked])
        advance = torch.linalg.vecdot(self._toward[chosen], own - self.clean[chosen])
        return Effect(
            base,
            self._before[chosen],
            divergence(self.target[chosen], own),
            self._distance[chosen],
            advance.mean(1).cpu().double(),
            moved + blank,
            moved[:, others].sum(1) if others else torch.full((len(base),), torch.nan).double(),
            torch.cat([none, *turned], 1) + blank,
        )
