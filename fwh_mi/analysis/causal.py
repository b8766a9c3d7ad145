"""What the model does under an edit: swap, collateral, steering and flipped answers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.analysis.outputs import divergence
from fwh_mi.analysis.readings import Readings
from fwh_mi.analysis.trials import Bench, Effect, Pairs, Trial
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.hooks import Hook, orthogonalize, patch, steer

STRENGTHS = (0.25, 0.5, 1.0, 2.0, 4.0, 16.0)


class Swap(NamedTuple):
    """Per-pair terms whose sums give the scores, so that they can be resampled."""

    before: Float[Tensor, " n"]
    gained: Float[Tensor, " n"]
    spilled: Float[Tensor, " n"]

    @classmethod
    def of(cls, bench: Bench, name: str, effect: Effect) -> "Swap":
        others = [n for n, other in enumerate(bench.outputs.names) if other != name]
        spilled = effect.moved[:, others].sum(1)
        if not others and len(bench.pairs) > 1:  # There are other factors, but none can be read.
            spilled = spilled * torch.nan
        return cls(effect.before, effect.before - effect.after, spilled)

    @property
    def swap(self) -> float:
        """1 - KL(target || patched) / KL(target || unpatched), on the factor's own prediction."""
        return float(self.gained.sum() / self.before.sum())

    @property
    def collateral(self) -> float:
        """The KL moved on the other factors, over the same denominator."""
        return float(self.spilled.sum() / self.before.sum())


def patched(readings: Readings, name: str, subspace: Subspace) -> Trial:
    return Trial(name, lambda pairs: patch(subspace, readings.raw(pairs.donor)))


def swaps(
    bench: Bench, readings: Readings, tried: Sequence[tuple[str, Subspace]]
) -> list[tuple[Swap, Effect]]:
    effects = bench.run(readings, [patched(readings, *item) for item in tried])
    return [(Swap.of(bench, name, e), e) for (name, _), e in zip(tried, effects, strict=True)]


def collateral_floor(bench: Bench, name: str) -> float:
    """The collateral of a perfect patch in a world. It is 0 unless the factors are coupled."""
    base, donor = bench.pairs[name]
    exact = {n: f.target for n, f in bench.design.factors.items() if f.target is not None}
    logs = {n: [t[rows].clamp(min=1e-30).log() for rows in (base, donor)] for n, t in exact.items()}
    needed = divergence(*reversed(logs.pop(name))).sum()
    return float(sum(divergence(*pair).sum() for pair in logs.values()) / needed)


def steering_curve(
    bench: Bench,
    readings: Readings,
    subspaces: Mapping[str, Subspace],
    reference: Mapping[str, Subspace],
    strengths: Sequence[float],
) -> list[dict[str, float | str]]:
    """Steer each row towards its donor's value. Strength 1 is as long a step as `reference`'s."""

    def steered(name: str, strength: float) -> Trial:
        values, spread = readings.design.factors[name].values, readings.within(name).yy
        gains = [s.units.gain for s in (reference[name], subspaces[name]) if s.units]
        wanted, natural = ((gain.T @ spread @ gain).trace().sqrt() for gain in gains)
        scale = strength * wanted / natural.clamp(min=1e-30)
        return Trial(
            name, lambda p: steer(subspaces[name], scale * (values[p.donor] - values[p.base]))
        )

    grid = [(name, s) for name in subspaces if readings.directed[name] for s in strengths]
    effects = bench.run(readings, [steered(*cell) for cell in grid])
    return [
        {
            "factor": name,
            "strength": strength,
            "effect": float(effect.advance.sum() / effect.distance.sum()),
            "collateral": Swap.of(bench, name, effect).collateral,
        }
        for (name, strength), effect in zip(grid, effects, strict=True)
    ]


def collateral_at(effect: float, effects: Sequence[float], collateral: Sequence[float]) -> float:
    """Collateral where a curve first reaches `effect`; NaN if it never does.

    KL is quadratic in a small move, so its root is what is interpolated.
    """
    reached = np.maximum.accumulate([0.0, *effects])
    return float(np.interp(effect, reached, np.sqrt(np.abs([0, *collateral])), right=np.nan) ** 2)


def flips(
    bench: Bench, readings: Readings, subspaces: Mapping[str, Subspace], seed: int
) -> list[dict[str, float | str]]:
    """How often each axis's choice of answer flips under each patch, and under two controls."""
    width, generator = readings.x.shape[-1], torch.Generator().manual_seed(seed)
    everything = Subspace(torch.eye(width), readings.site)

    def jolted(name: str) -> Trial:
        def hook(pairs: Pairs) -> Hook:
            change = readings.x[pairs.donor] - readings.x[pairs.base]
            size = (change @ subspaces[name].basis.float()).norm(dim=-1, keepdim=True)
            noise = torch.randn(change.shape, generator=generator)
            step = size * noise / noise.norm(dim=-1, keepdim=True)
            return readings.site, lambda x, hook: x + step.to(x)

        return Trial(name, hook)

    trials = {}
    for name, subspace in subspaces.items():
        trials[name, "subspace"] = patched(readings, name, subspace)
        trials[name, "random"] = jolted(name)
        trials[name, "whole vector"] = patched(readings, name, everything)
    effects = bench.run(readings, list(trials.values()))
    return [
        {"patched": name, "with": edit, "answer": answer, "flipped": float(rate)}
        for (name, edit), effect in zip(trials, effects, strict=True)
        for answer, rate in zip(bench.outputs.names, effect.flipped.mean(0), strict=True)
    ]


@torch.no_grad()
def orthogonalizing_loss(
    bench: Bench, readings: Readings, subspaces: Mapping[str, Subspace]
) -> float:
    """The rise in loss, in nats a token, under the hook that makes the subspaces orthogonal.

    In a world the loss is summed over the factors' predictions. A language model is scored
    against its own unedited output.
    """
    rises, outputs = [], bench.outputs
    exact = [f.target for f in readings.design.factors.values() if f.target is not None]
    for stage in bench.stages(readings, set(subspaces)):
        rows = stage.pairs.base[: max(1, len(stage.pairs.base) // len(subspaces))]
        clean = stage.chunk.final(readings, rows)
        edited = stage.chunk.run(readings, rows, orthogonalize(subspaces))
        if exact:
            fall = outputs.marginals(clean, rows) - outputs.marginals(edited, rows)
            rises.append((torch.cat([t[rows] for t in exact], -1) * fall).sum(-1).mean(1))
        else:
            rises.append(divergence(outputs.vocabulary(clean), outputs.vocabulary(edited)))
    return float(torch.cat(rises).mean())
