"""Finding a factor by activation patching alone: its subspace, and where it is carried."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.backends.runner import Runner
from fwh_mi.backends.state import measuring
from fwh_mi.data.design import Design
from fwh_mi.estimators.readings import Readings
from fwh_mi.estimators.sample import Sample
from fwh_mi.geometry.site import Site
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.scores.batch import Pairs, require_target
from fwh_mi.scores.bench import Bench, Trial
from fwh_mi.scores.causal import patched, replaced
from fwh_mi.scores.levers import fitting_batch, responses

STEPS, RATE, MOST_PAIRS, READS_A_STEP = 30, 0.05, 128, 64


def patching(
    runner: Runner, readings: Readings, sample: Sample, rank: int
) -> Float[Tensor, "d_model k"]:
    """The subspace whose patch best moves the factor's prediction, and no other, to the donor's.

    The search runs over mixtures of the changes that donors really bring. A free search can
    succeed through a direction that the model reads but never writes (Makelov et al. 2023). It
    starts from the mixture that is best to first order.
    """
    name, size = sample.name, max(8, READS_A_STEP // readings.x.shape[1])
    changes, generator = sample.within.spectrum.root(), torch.Generator().manual_seed(readings.seed)
    with measuring(runner.backend), torch.enable_grad():
        batch = fitting_batch(runner, readings, name, MOST_PAIRS, readings.seed)
        mixture = responses(batch, readings).lever(rank, changes).clone().requires_grad_()
        optimiser = torch.optim.Adam([mixture], betas=(0.8, 0.95), eps=1e-12)
        for step in range(STEPS):
            chosen = torch.randperm(len(batch.pairs.base), generator=generator)[:size]
            trial = patched(readings, name, Subspace(changes @ mixture, readings.site))
            effect = batch.effect(readings, trial.change, chosen)
            loss = (effect.after + effect.spilled.nan_to_num()).mean()
            (mixture.grad,) = torch.autograd.grad(loss, mixture)
            optimiser.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
            optimiser.step()
    return (changes @ mixture).detach()


class Some:
    """What a site holds in some rows of a design."""

    def __init__(
        self, site: Site, rows: Int[Tensor, " n"], x: Float[Tensor, "n read width"]
    ) -> None:
        self.site, self._rows, self._x = site, rows, x

    def raw(self, rows: Int[Tensor, " n"]) -> Float[Tensor, "n read width"]:
        return self._x[torch.searchsorted(self._rows, rows.contiguous())]


def read_some(
    runner: Runner, design: Design, rows: Int[Tensor, " n"], sites: Sequence[Site]
) -> list[Some]:
    rows = rows.unique()
    starts = None if design.starts is None else design.starts[rows]
    found = runner.read(design.tokens[rows], design.positions[rows], list(sites), starts)
    return [Some(site, rows, found[site]) for site in sites]


def moved_to(design: Design, name: str, places: Int[Tensor, " row"]) -> Design:
    """One factor of the design, read and edited at these tokens and scored at the end."""
    factor = design.factors[name]
    target = None if factor.target is None else factor.target[:, -1:]
    return replace(
        design,
        factors={name: replace(factor, values=factor.values[:, -1:], target=target)},
        marginals=design.marginals and partial(_own_marginal, design, name),
        positions=places.clamp(min=0)[:, None],
        starts=None,
        ends=design.scored_at,
        edited=None,
    )


def present(pairs: Pairs, places: Int[Tensor, " row"]) -> Pairs:
    """Those whose rows both have a place, which -1 marks the lack of."""
    return Pairs(*(rows[(places[pairs.base] >= 0) & (places[pairs.donor] >= 0)] for rows in pairs))


def whole_patches(
    runner: Runner, design: Design, name: str, pairs: Pairs, sites: Sequence[Site]
) -> Iterator[tuple[Bench, Some, Trial]]:
    """For each site, all that it takes to patch its whole vector in from the donor."""
    bench = Bench(runner, min(site.depth for site in sites), {name: pairs}, design)
    for held in read_some(runner, design, torch.cat(pairs), sites):
        yield bench, held, replaced(held, name)


def patching_map(
    runner: Runner, name: str, pairs: Pairs, span: int
) -> Float[Tensor, "layer position"]:
    """Swap at the last position when one whole vector is patched in from the donor.

    Rows are the input and each block's output. Columns are the last `span` positions; rows of
    unequal length are aligned at their ends, and one too short for a column is left out of it.
    """
    design, sites = runner.design, [Site.after(n) for n in range(runner.backend.facts.layers + 1)]
    require_target(design, name)
    runner = Runner(runner.backend, design, sites)
    scores = torch.full((len(sites), span), torch.nan)
    for column in range(span):
        places = design.scored_at + column + 1 - span
        if len((chosen := present(pairs, places)).base):
            patches = whole_patches(runner, moved_to(design, name, places), name, chosen, sites)
            swaps = [bench.run(held, [trial])[0].swap for bench, held, trial in patches]
            scores[:, column] = torch.tensor(swaps)
    return scores


def _own_marginal(design: Design, name: str, logits: Tensor) -> Tensor:
    assert design.marginals is not None
    widths = {n: f.target.shape[-1] for n, f in design.factors.items() if f.target is not None}
    return design.marginals(logits).split(list(widths.values()), -1)[list(widths).index(name)]
