"""What the model does under an edit: swap, collateral, steering and flipped answers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fwh_mi.backends.state import measuring
from fwh_mi.data.design import Design
from fwh_mi.errors import require
from fwh_mi.estimators.readings import Readings
from fwh_mi.geometry.edit import Change, ablation, orthogonalization, replacement, steering
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.scores.batch import Effect, Held, Pairs, has_target
from fwh_mi.scores.bench import Bench, Trial
from fwh_mi.scores.predictions import Output, divergence, log_of

STRENGTHS = (0.25, 0.5, 1.0, 2.0, 4.0, 16.0)


class Steered(NamedTuple):
    factor: str
    strength: float
    effect: float
    collateral: float


class Flipped(NamedTuple):
    patched: str
    edit: str
    answer: str
    flipped: float


def patched(readings: Readings, name: str, subspace: Subspace) -> Trial:
    return Trial(name, lambda pairs: replacement(subspace, readings.raw(pairs.donor)))


def replaced(held: Held, name: str) -> Trial:
    """Patching the whole vector."""
    return Trial(name, lambda pairs: lambda x: held.raw(pairs.donor).to(x))


def steered(readings: Readings, name: str, subspace: Subspace, strength: float = 1) -> Trial:
    """A step, in the subspace's units, from each base's value to its donor's."""
    values = readings.design.factors[name].values
    return Trial(
        name,
        lambda p: steering(subspace, strength * (values[p.donor] - values[p.base])),
        swaps=False,
    )


def swaps(bench: Bench, readings: Readings, tried: Sequence[tuple[str, Subspace]]) -> list[Effect]:
    """Each subspace patched from that factor's donors. The audit and a report ask for the same."""
    keys = [(name, subspace.basis.detach().numpy().tobytes()) for name, subspace in tried]
    known = readings.patches.setdefault(bench, {})
    new = {key: item for key, item in zip(keys, tried, strict=True) if key not in known}
    effects = bench.run(readings, [patched(readings, *item) for item in new.values()])
    known.update(zip(new, effects, strict=True))
    return [known[key] for key in keys]


def isolation(bench: Bench, readings: Readings, subspaces: Mapping[str, Subspace]) -> pd.DataFrame:
    names = list(bench.pairs)
    tried = [(name, subspace) for subspace in subspaces.values() for name in names]
    cells = np.reshape([effect.swap for effect in swaps(bench, readings, tried)], (-1, len(names)))
    frame = pd.DataFrame(cells, list(subspaces), names)
    return frame.rename_axis(index="patched", columns="donors")


def swap_matrix(bench: Bench, effects: Mapping[str, Effect]) -> pd.DataFrame:
    """Each patch's swap on its own factor, and its collateral on every other."""
    cells = pd.DataFrame(np.nan, index=list(effects), columns=list(bench.pairs))
    for name, effect in effects.items():
        cells.loc[name, bench.predictions.names] = (
            effect.moved.sum(0) / effect.before.sum()
        ).numpy()
        cells.loc[name, name] = effect.swap
    return cells.rename_axis(index="patched", columns="prediction")


def collateral_floor(design: Design, name: str, pairs: Pairs) -> float:
    """The collateral of a perfect patch. It is 0 but in a world whose factors are coupled."""
    exact = {n: f.target for n, f in design.factors.items() if f.target is not None}
    if name not in exact:
        return 0.0
    logs = {n: [log_of(t[rows]) for rows in pairs] for n, t in exact.items()}
    needed = divergence(*reversed(logs.pop(name))).sum()
    return float(sum(divergence(*pair).sum() for pair in logs.values()) / needed)


def steering_curve(
    bench: Bench,
    readings: Readings,
    subspaces: Mapping[str, Subspace],
    reference: Mapping[str, Subspace],
    strengths: Sequence[float],
) -> list[Steered]:
    """Steer each row towards its donor's value. Strength 1 is as long a step as `reference`'s."""
    scales = {}
    for name, subspace in subspaces.items():
        gains = [s.units.gain for s in (reference[name], subspace) if s.units]
        require(
            len(gains) == 2,
            f"{name}'s subspace has no units to steer in: it is sign-free, or there is no evidence "
            "that the labels differ. Pairs that face both ways need `orient`",
        )
        spread = readings.fit[name].within.yy
        wanted, natural = ((gain.T @ spread @ gain).trace().sqrt() for gain in gains)
        scales[name] = float(wanted / natural.clamp(min=1e-30))
    grid = [(name, strength) for name in subspaces for strength in strengths]
    trials = [steered(readings, name, subspaces[name], s * scales[name]) for name, s in grid]
    effects = zip(grid, bench.run(readings, trials), strict=True)
    return [Steered(*cell, effect.progress, effect.collateral) for cell, effect in effects]


def collateral_at(effect: float, effects: Sequence[float], collateral: Sequence[float]) -> float:
    """Collateral where a curve first reaches `effect`; NaN if it never does.

    KL is quadratic in a small move, so its root is what is interpolated.
    """
    reached = np.maximum.accumulate([0.0, *effects])
    return float(np.interp(effect, reached, np.sqrt(np.abs([0, *collateral])), right=np.nan) ** 2)


def flips(
    bench: Bench, readings: Readings, subspaces: Mapping[str, Subspace], seed: int
) -> list[Flipped]:
    """How often each axis's choice of answer flips under each patch, and under two controls."""
    generator = torch.Generator().manual_seed(seed)

    def jolted(name: str) -> Trial:
        def jolt(pairs: Pairs) -> Change:
            change = readings.x[pairs.donor] - readings.x[pairs.base]
            size = (change @ subspaces[name].basis.float()).norm(dim=-1, keepdim=True)
            noise = torch.randn(change.shape, generator=generator)
            step = size * noise / noise.norm(dim=-1, keepdim=True)
            return lambda x: x + step.to(x)

        return Trial(name, jolt)

    trials = {}
    for name, subspace in subspaces.items():
        if not has_target(readings.design, name):
            continue
        trials[name, "subspace"] = patched(readings, name, subspace)
        trials[name, "random"] = jolted(name)
        trials[name, "whole vector"] = replaced(readings, name)
    effects = bench.run(readings, [trial._replace(swaps=False) for trial in trials.values()])
    return [
        Flipped(name, edit, answer, float(rate))
        for (name, edit), effect in zip(trials, effects, strict=True)
        for answer, rate in zip(bench.predictions.names, effect.flipped.mean(0), strict=True)
        if answer in bench.predictions.asked
    ]


@torch.no_grad()
def ablation_losses(
    bench: Bench, readings: Readings, subspaces: Mapping[str, Subspace]
) -> pd.DataFrame:
    """The rise in the model's loss on each factor's prediction, when each subspace is ablated.

    It is a share of the rise that always giving the average prediction would bring. The truth is
    the world's or, for a language model, its own unedited prediction.
    """
    predict, factors = bench.predictions, readings.design.factors
    pieces: dict[str, list[tuple[Tensor, ...]]] = {name: [] for name in subspaces}
    with measuring(bench.runner.backend):
        for batch in bench.batches(readings, set(subspaces)):
            rows, clean = batch.pairs.base, batch.unedited.marginals
            edit = ablation(subspaces[batch.name])
            edited = batch.rows.run(readings.site, rows, readings.raw(rows), edit).marginals
            exact = [f.target[rows].double() for f in factors.values() if f.target is not None]
            pieces[batch.name].append(
                (torch.cat(exact, -1) if exact else clean.exp(), clean, edited)
            )
    shares = {}
    for name, found in pieces.items():
        truth, clean, edited = map(torch.cat, zip(*found, strict=True))
        rise, most = (
            torch.stack([part.sum() for part in predict.split(truth * (clean - other))])
            for other in (edited, log_of(truth.mean((0, 1))))
        )
        shares[name] = (rise / most).tolist()
    frame = pd.DataFrame.from_dict(shares, orient="index", columns=predict.names)
    return frame.rename_axis(index="ablated", columns="prediction")


@torch.no_grad()
def orthogonalizing_loss(
    bench: Bench, readings: Readings, subspaces: Mapping[str, Subspace]
) -> float:
    """The rise in loss, in nats per token, under the edit that makes the subspaces orthogonal.

    In a world the loss is summed over the factors' predictions. A language model is scored
    against its own unedited output.
    """
    if len(subspaces) == 1:
        return 0.0
    rises, predict, edit = [], bench.predictions, orthogonalization(list(subspaces.values()))
    exact = [f.target for f in readings.design.factors.values() if f.target is not None]
    with measuring(bench.runner.backend):
        for batch in bench.batches(readings, set(subspaces)):
            rows = batch.pairs.base[: max(1, len(batch.pairs.base) // len(subspaces))]
            clean = Output(*(part[: len(rows)] for part in batch.unedited))
            edited = batch.rows.run(readings.site, rows, readings.raw(rows), edit)
            if exact:
                fall = clean.marginals - edited.marginals
                rises.append((torch.cat([t[rows] for t in exact], -1) * fall).sum(-1).mean(1))
            else:
                known = batch.name not in predict.names
                before = batch.clean[: len(rows)] if known else predict.vocabulary(clean)
                rises.append(divergence(before, predict.vocabulary(edited)))
    return float(torch.cat(rises).mean())
