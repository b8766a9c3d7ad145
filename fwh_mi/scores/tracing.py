"""A factor at every layer and word, from gradients, with real patches to check it."""

from collections.abc import Sequence

import torch
from jaxtyping import Int
from torch import Tensor

from fwh_mi.backends.plain import at
from fwh_mi.backends.runner import Runner
from fwh_mi.backends.state import measuring, require_gradients
from fwh_mi.data.words import word_columns
from fwh_mi.estimators.gradients import Responses
from fwh_mi.geometry.site import Site
from fwh_mi.results import Traced
from fwh_mi.scores.batch import Pairs, contrast, require_target
from fwh_mi.scores.lines import Lines
from fwh_mi.scores.patching import moved_to, present, whole_patches
from fwh_mi.scores.predictions import Predictions, inner, log_of

BLENDS = (1 / 12, 3 / 12, 5 / 12)  # With those of the other row, six even steps along the way.
PASS_TOKENS = 512  # A graph holds every layer's activations, so passes are kept short.


class Sweep:
    """The stream, and the behaviour's gradient, at some places in both rows of some pairs.

    Each row serves as base, with the other as donor. The gradient is averaged over `blends`: shares
    of the way from the row's embeddings to its donor's. At the two ends alone it is near zero in
    early layers, where a sure model does not respond to a small change.
    """

    def __init__(
        self,
        runner: Runner,
        name: str,
        pairs: Int[Tensor, "pair 2"],
        places: Int[Tensor, "pair 2 column"],
        blends: Sequence[float] = BLENDS,
    ) -> None:
        self.blends = blends
        require_target(runner.design, name)
        require_gradients(runner.backend)
        design, facts = moved_to(runner.design, name, runner.design.scored_at), runner.backend.facts
        self.sites = [Site.after(n) for n in range(facts.layers + 1)]
        self.x, self.gradient = torch.zeros(2, len(self.sites), *places.shape, facts.d_model)
        self.called_for, self.has = torch.empty(pairs.shape), (places >= 0).all(1)
        self.values = design.factors[name].values[pairs, 0].float()
        lengths, predictions = design.scored_at[pairs].amax(1) + 1, Predictions(runner, design)
        with measuring(runner.backend), torch.enable_grad():
            for part in lengths.argsort().split(max(1, PASS_TOKENS // 2 // int(lengths.max()))):
                self._fill(predictions, part, pairs[part].flatten(), places[part].flatten(0, 1))
        if facts.ignores_mean:
            self.x -= self.x.mean(-1, keepdim=True)

    def at(self, layer: int, column: int) -> Responses:
        """Layer 0 is the embedding."""
        has = self.has[:, column]
        x, gradient = (each[layer, has, :, column] for each in (self.x, self.gradient))
        parts = gradient, x.flip(1) - x, self.values[has].flip(1) - self.values[has]
        return Responses(*(part.flatten(0, 1) for part in parts))

    def _fill(self, predictions: Predictions, part: Tensor, rows: Tensor, places: Tensor) -> None:
        design, ((name, factor),) = predictions.design, predictions.design.factors.items()
        where = design.tokens[rows], design.scored_at[rows], design.edited_at[rows]
        lines = Lines(predictions.runner, *where, predictions.options(rows), 0)

        def run(nudge: Tensor | None = None) -> tuple[Tensor, list[Tensor], Tensor]:
            (final, scores), streams, text = lines.traced(self.sites, nudge)
            return predictions.own(name, predictions.output(final, rows, scores)), streams, text

        with torch.set_grad_enabled(0 in self.blends):
            own, streams, text = run()
        partner, clean, exact = torch.arange(len(rows)) ^ 1, own.detach(), factor.target
        target = clean[partner] if exact is None else log_of(exact[rows[partner]].double())
        weights = contrast(factor, Pairs(rows, rows[partner]), clean, target.exp())
        self.called_for[part] = inner(weights, target - clean).view(-1, 2).float()
        first = torch.searchsorted(text, torch.arange(len(rows)))
        for n, x in enumerate(streams):
            self.x[n, part] = at(x.detach()[first], places).float().cpu().unflatten(0, (-1, 2))
        embedded = streams[0].detach()[first]
        way = at(embedded[partner], _counterparts(*where[:2], places, embedded.shape[1])) - embedded
        way *= (torch.arange(way.shape[1]) <= where[1][:, None])[..., None].to(way)
        for blend in sorted(self.blends):
            own, streams, _ = run(blend * way) if blend else (own, streams, text)
            for n, gradient in enumerate(torch.autograd.grad(inner(weights, own).sum(), streams)):
                by_line = at(gradient, places[text]).float().cpu() / len(self.blends)
                summed = torch.zeros(len(rows), *by_line.shape[1:]).index_add_(0, text, by_line)
                self.gradient[n, part] += summed.unflatten(0, (-1, 2))


def _counterparts(
    tokens: Int[Tensor, "row all"],
    ends: Int[Tensor, " row"],
    places: Int[Tensor, "row column"],
    width: int,
) -> Int[Tensor, "row pos"]:
    """For each token, the matching one in its partner's row: the same in a shared start, the same
    word's at `places`, and otherwise the same counted from the end."""
    partner, positions = torch.arange(len(tokens)) ^ 1, torch.arange(width)
    shared = (tokens == tokens[partner]).cumprod(1).sum(1, keepdim=True)
    from_end = (positions + (ends[partner] - ends)[:, None]).maximum(shared)
    found = torch.where(positions < shared, positions, from_end).minimum(ends[partner, None])
    row, column = ((places >= 0) & (places[partner] >= 0)).nonzero().T
    found[row, places[row, column]] = places[partner[row], column]
    return found


def traced(runner: Runner, name: str, most: int, words: int, confirm: int, seed: int) -> Traced:
    """On up to `most` held-out pairs. The `confirm` strongest cells are really patched."""
    design = runner.design
    sets = design.sets(name, held_out=True)[:, :2]
    order = torch.randperm(len(sets), generator=torch.Generator().manual_seed(seed))
    pairs = _disjoint(sets[order], most)
    places, labels = word_columns(design, pairs, words)
    sweep = Sweep(runner, name, pairs, places)
    cells = [[_cell(sweep, n, c) for c in range(len(labels))] for n in range(len(sweep.sites))]
    written, alignment, estimate = torch.tensor(cells).unbind(-1)
    patched = torch.full_like(estimate, torch.nan)
    strongest = estimate.nan_to_num().abs().flatten().argsort(descending=True)[:confirm]
    layers, columns = torch.unravel_index(strongest, estimate.shape)
    both = Pairs(pairs.flatten(), pairs.flip(1).flatten())
    for column in columns.unique().tolist():
        chosen, where = layers[columns == column].tolist(), torch.full_like(design.groups, -1)
        where[pairs] = places[..., column]
        moved, sites = moved_to(design, name, where), [sweep.sites[n] for n in chosen]
        patches = whole_patches(runner, moved, name, present(both, where), sites)
        for layer, (bench, held, trial) in zip(chosen, patches, strict=True):
            gain = bench.gains(held, [trial])[0].sum()
            patched[layer, column] = gain / sweep.called_for[sweep.has[:, column]].sum()
    return Traced(
        words=labels,
        written=written.tolist(),
        alignment=alignment.tolist(),
        estimate=estimate.tolist(),
        patched=patched.tolist(),
    )


def _disjoint(pairs: Int[Tensor, "all 2"], most: int) -> Int[Tensor, "pair 2"]:
    """No row twice, since a row's columns depend on what it is compared with."""
    used, kept = set[int](), list[list[int]]()
    for pair in pairs.tolist():
        if len(kept) < most and used.isdisjoint(pair):
            used.update(pair)
            kept.append(pair)
    return torch.tensor(kept)


def _cell(sweep: Sweep, layer: int, column: int) -> Sequence[float]:
    found, has = sweep.at(layer, column), sweep.has[:, column]
    writes, reads = (found.changed.double() @ each.T for each in (found.writes(), found.reads()))
    written = writes.norm() / sweep.x[layer, has, :, column].norm()
    alignment = (writes * reads).sum() / (writes.norm() * reads.norm())
    estimate = (found.gradient * found.moved).sum() / sweep.called_for[has].sum()
    return float(written), float(alignment), float(estimate)
