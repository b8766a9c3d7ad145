"""Finding a factor by activation patching alone: its subspace, and where it is carried."""

from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.backends.runner import Runner
from fwh_mi.backends.state import evaluating
from fwh_mi.data.design import Design
from fwh_mi.errors import require
from fwh_mi.estimators.readings import Readings
from fwh_mi.estimators.sample import Sample
from fwh_mi.geometry.site import Site
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.scores.bench import CHUNK_TOKENS, Bench, Pairs, draw_pairs, has_target, tokens_rerun
from fwh_mi.scores.causal import patched
from fwh_mi.scores.predictions import Predictions, Rows, divergence

STEPS, RATE, MOST_PAIRS, READS_A_STEP = 80, 0.15, 512, 64


def patching(
    runner: Runner, readings: Readings, sample: Sample, rank: int
) -> Float[Tensor, "d_model k"]:
    """The subspace whose patch best moves the factor's prediction, and no other, to the donor's.

    The search runs over mixtures of the changes that donors really bring. A free search can
    succeed through a direction that the model reads but never writes (Makelov et al. 2023).
    """
    design, name, size = readings.design, sample.name, max(8, READS_A_STEP // readings.x.shape[1])
    _require_target(design, name)
    longest = max(design.tokens.shape[1], tokens_rerun(design))
    most = min(MOST_PAIRS, max(1, CHUNK_TOKENS // 2 // longest))  # One batch.
    pairs = draw_pairs(design, name, False, most, readings.seed)
    changes, generator = sample.within.spectrum.root(), torch.Generator().manual_seed(readings.seed)
    mixture = torch.randn(len(changes), rank, generator=generator, dtype=torch.float64) * 0.1
    optimiser = torch.optim.Adam([mixture.requires_grad_()], betas=(0.8, 0.95), eps=1e-12)
    with evaluating(runner.backend), torch.enable_grad():
        (batch,) = Bench(runner, readings.site.depth, {name: pairs}).batches(readings, {name})
        for step in range(STEPS):
            chosen = torch.randperm(len(pairs.base), generator=generator)[:size]
            trial = patched(readings, name, Subspace(changes @ mixture, readings.site))
            effect = batch.effect(readings, trial.change, chosen)
            loss = (effect.after + effect.spilled.nan_to_num()).mean()
            (mixture.grad,) = torch.autograd.grad(loss, mixture)
            optimiser.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
            optimiser.step()
    return (changes @ mixture).detach()


@torch.no_grad()
def patching_map(
    runner: Runner, name: str, pairs: Pairs, span: int
) -> Float[Tensor, "layer position"]:
    """Swap at the last position when one whole vector is patched in from the donor.

    Rows are the input and each block's output. Columns are the last `span` positions; rows of
    unequal length are aligned at their ends, and one too short for a column is left out of it.
    """
    design, sites = runner.design, [Site.after(n) for n in range(runner.backend.facts.layers + 1)]
    _require_target(design, name)
    ends, scores = design.scored_at, torch.full((len(sites), span), torch.nan)
    runner, exact = Runner(runner.backend, design, sites), design.factors[name].target
    with evaluating(runner.backend):
        for column in range(span):
            where = (ends + column + 1 - span)[:, None]
            base, donor = (
                rows[(where[pairs.base, 0] >= 0) & (where[pairs.donor, 0] >= 0)] for rows in pairs
            )
            if not len(base):
                continue
            moved = replace(
                design, positions=where.clamp(min=0), starts=None, ends=ends, edited=None
            )
            predictions = Predictions(runner, moved)
            rows = Rows(predictions, torch.cat([base, donor]), 0)
            found = runner.read(design.tokens[rows.rows], where[rows.rows], sites)
            (mine, theirs) = map(rows.local, (base, donor))
            predict = partial(predictions.own, name)
            clean = predict(rows.run(sites[-1], rows.rows, found[sites[-1]], lambda x: x))
            target = (
                clean[theirs]
                if exact is None
                else exact[donor, -1:].double().clamp(min=1e-30).log()
            )
            for layer, site in enumerate(sites):
                edited = rows.run(site, base, found[site][mine], found[site][theirs].to)
                after = divergence(target, predict(edited)).sum()
                scores[layer, column] = 1 - after / divergence(target, clean[mine]).sum()
    return scores


def _require_target(design: Design, name: str) -> None:
    require(
        has_target(design, name),
        f"no donor says what a patch of {name} should bring: that takes groups, or answers that "
        "follow the texts",
    )
