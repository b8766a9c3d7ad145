"""Running interventions on pairs of rows that differ in one factor."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.analysis.outputs import Outputs, divergence
from fwh_mi.analysis.readings import Readings
from fwh_mi.design import Design
from fwh_mi.hooks import Hook
from fwh_mi.hooks.replay import Replay

CHUNK_TOKENS = 16_384
KEPT_BYTES = 600e6


class Pairs(NamedTuple):
    base: Int[Tensor, " n"]
    donor: Int[Tensor, " n"]


class Trial(NamedTuple):
    factor: str
    hook: Callable[[Pairs], Hook]  # The edit to the base rows.


class Effect(NamedTuple):
    """What an edit did to each pair. The target is the prediction that the donor calls for."""

    base: Int[Tensor, " n"]
    before: Float[Tensor, " n"]  # KL(target || unedited), on the factor's own prediction.
    after: Float[Tensor, " n"]  # KL(target || edited).
    distance: Float[Tensor, " n"]  # Squared length of the way from unedited to target.
    advance: Float[Tensor, " n"]  # That way's inner product with the move made.
    moved: Float[Tensor, "n factor"]  # KL(unedited || edited), for each of `Outputs.names`.
    flipped: Float[Tensor, "n factor"]  # Whether that factor's likeliest outcome changed.


class Stage:
    """One factor's pairs within a replay, with their unedited and target predictions."""

    def __init__(
        self, readings: Readings, outputs: Outputs, name: str, pairs: Pairs, chunk: "Chunk"
    ) -> None:
        self.readings, self.outputs, self.name = readings, outputs, name
        self.pairs, self.chunk = pairs, chunk
        final = chunk.final(readings, pairs.base)
        self.clean_marginals = outputs.marginals(final, pairs.base)
        self.clean = outputs.own(name, final, self.clean_marginals)
        exact = readings.design.factors[name].target
        if exact is None:
            final = chunk.final(readings, pairs.donor)
            self.target = outputs.own(name, final, outputs.marginals(final, pairs.base))
        else:
            self.target = exact[pairs.donor].double().clamp(min=1e-30).log()
        self.before = divergence(self.target, self.clean)
        # Moves in log-probability are compared in the Fisher metric at the unedited prediction.
        way, chances = self.target - self.clean, self.clean.exp()
        self.toward = chances * (way - torch.linalg.vecdot(chances, way)[..., None])
        self.distance = self._along(self.target)

    def predict(self, hook: Hook, chosen: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The factor's own prediction under the hook, and all the marginals."""
        rows = self.pairs.base[chosen]
        final = self.chunk.run(self.readings, rows, hook)
        marginals = self.outputs.marginals(final, rows)
        return self.outputs.own(self.name, final, marginals), marginals

    def effect(self, hook: Hook) -> Effect:
        (own, marginals), clean = self.predict(hook), self.clean_marginals
        owner = self.outputs.owner
        moved = (clean.exp() * (clean - marginals)).mean(1) @ owner
        flipped = (((clean.exp() > 0.5) != (marginals.exp() > 0.5)).double() @ owner > 0).double()
        after, advance = divergence(self.target, own), self._along(own)
        return Effect(
            self.pairs.base, self.before, after, self.distance, advance, moved, flipped.mean(1)
        )

    def _along(self, own: Float[Tensor, "n read own"]) -> Float[Tensor, " n"]:
        return torch.linalg.vecdot(self.toward, own - self.clean).mean(1).cpu().double()


class Chunk:
    """Some rows of a design, ready to be run on from an edit."""

    def __init__(self, model: Any, design: Design, rows: Int[Tensor, " n"], depth: int) -> None:
        self.rows = rows.unique()
        self._replay = Replay(model, design.tokens[self.rows], design.positions[self.rows], depth)
        self._final: Tensor | None = None

    def run(
        self, readings: Readings, rows: Int[Tensor, " n"], hook: Hook
    ) -> Float[Tensor, "n read d_model"]:
        return self._replay(self._local(rows), readings.raw(rows), hook)

    def final(self, readings: Readings, rows: Int[Tensor, " n"]) -> Float[Tensor, "n read d_model"]:
        if self._final is None:
            self._final = self.run(readings, self.rows, (readings.site, lambda x, hook: x))
        return self._final[self._local(rows)]

    def _local(self, rows: Int[Tensor, " n"]) -> Int[Tensor, " n"]:
        return torch.searchsorted(self.rows, rows.contiguous())


def draw_pairs(design: Design, name: str, held_out: bool, most: int, seed: int) -> Pairs:
    """Each member of a set as base, with the next as donor; a sample if there are too many."""
    sets = design.sets(name, held_out)
    base, donor = sets.flatten(), sets.roll(1, 1).flatten()
    chosen = torch.randperm(len(base), generator=torch.Generator().manual_seed(seed))[:most]
    return Pairs(base[chosen], donor[chosen])


class Bench:
    """The held-out pairs on which every intervention is scored, at `depth` blocks or deeper."""

    def __init__(self, model: Any, design: Design, depth: int, most: int, seed: int) -> None:
        self.model, self.design, self.depth = model, design, depth
        self.outputs = Outputs(model, design)
        self.pairs = {name: draw_pairs(design, name, True, most, seed) for name in design.factors}
        self._kept: list[Chunk] = []
        self._stages: dict[tuple[int, str], Stage] = {}

    @torch.no_grad()
    def run(self, readings: Readings, trials: Sequence[Trial]) -> list[Effect]:
        """Give every trial at once: rows too long to keep are run once a call."""
        pieces: list[list[Effect]] = [[] for _ in trials]
        for stage in self.stages(readings, {trial.factor for trial in trials}):
            for trial, found in zip(trials, pieces, strict=True):
                if trial.factor == stage.name:
                    found.append(stage.effect(trial.hook(stage.pairs)))
        return [Effect(*map(torch.cat, zip(*found, strict=True))) for found in pieces]

    def stages(self, readings: Readings, names: set[str]) -> Iterator[Stage]:
        base, donor = (torch.cat(rows) for rows in zip(*self.pairs.values(), strict=True))
        factor = torch.cat([torch.full_like(p.base, n) for n, p in enumerate(self.pairs.values())])
        cfg, lengths = self.model.cfg, self.design.positions.amax(1) + 1
        per_token = 8 * cfg.d_model * (cfg.n_layers - self.depth + 1)
        small = 2 * int(lengths[base].sum()) * per_token < KEPT_BYTES
        # In group order, so that the rows which factors share fall in one chunk.
        order = self.design.groups[base].argsort(stable=True)
        longest = int(lengths[torch.cat([base, donor])].max())
        for number, part in enumerate(order.split(max(1, CHUNK_TOKENS // 2 // longest))):
            if number < len(self._kept):
                chunk = self._kept[number]
            else:
                rows = torch.cat([base[part], donor[part]])
                chunk = Chunk(self.model, self.design, rows, self.depth)
                self._kept += [chunk] * small
            for n, name in enumerate(self.pairs):
                mine = part[factor[part] == n]
                if name not in names or not len(mine):
                    continue
                stage = self._stages.get((number, name))
                if stage is None or stage.readings is not readings:
                    stage = Stage(
                        readings, self.outputs, name, Pairs(base[mine], donor[mine]), chunk
                    )
                if small and stage.clean.numel() * len(self.pairs) * 12 < KEPT_BYTES:
                    self._stages[number, name] = stage
                yield stage
