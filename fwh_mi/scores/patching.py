"""Finding a factor by activation patching alone: its subspace, and where it is carried."""

from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.backends.runner import Runner
from fwh_mi.backends.state import evaluating
from fwh_mi.estimators.readings import Readings
from fwh_mi.estimators.sample import Sample
from fwh_mi.geometry.site import Site
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.scores.bench import CHUNK_TOKENS, Bench, Pairs, draw_pairs
from fwh_mi.scores.causal import patched
from fwh_mi.scores.predictions import Predictions, divergence

STEPS, RATE, MOST_PAIRS, READS_A_STEP = 80, 0.15, 512, 64


def patching(
    runner: Runner, readings: Readings, sample: Sample, rank: int
) -> Float[Tensor, "d_model k"]:
    """The subspace whose patch best moves the factor's prediction, and no other, to the donor's.

    The search runs over mixtures of the changes that donors really bring. A free search can
    succeed through a direction that the model reads but never writes (Makelov et al. 2023).
    """
    design, name, size = readings.design, sample.name, max(8, READS_A_STEP // readings.x.shape[1])
    most = min(MOST_PAIRS, max(1, CHUNK_TOKENS // 2 // design.tokens.shape[1]))  # One batch.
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
    runner = Runner(runner.backend, design, sites)
    rows, count, predict = torch.cat(pairs), len(pairs.base), Predictions(runner)
    tokens, ends = design.tokens[rows], design.positions[rows, -1:]
    found = runner.read(tokens, (ends + torch.arange(1 - span, 1)).clamp(min=0), sites)

    def prediction(final: Tensor, base: Tensor) -> Tensor:
        return predict.own(name, final[:, -1:], predict.marginals(final[:, -1:], base))

    def with_first(donor: Tensor, x: Tensor) -> Tensor:
        return torch.cat([donor.to(x), x[:, 1:]], 1)

    scores = torch.full((len(sites), span), torch.nan)
    with evaluating(runner.backend):
        clean, target = (prediction(final, pairs.base) for final in found[sites[-1]].split(count))
        if (exact := design.factors[name].target) is not None:
            target = exact[pairs.donor, -1:].double().clamp(min=1e-30).log()
        for column in range(span):
            fits = (ends.view(2, count).amin(0) >= span - 1 - column).nonzero()[:, 0]
            if not len(fits):
                continue
            resume = runner.prepare(
                tokens[fits], ends[fits] + torch.arange(column + 1 - span, 1), 0
            )
            for layer, site in enumerate(sites):
                base, donor = found[site][fits, column:], found[site][fits + count, column, None]
                final = resume(torch.arange(len(fits)), site, base, partial(with_first, donor))
                after = divergence(target[fits], prediction(final, pairs.base[fits])).sum()
                scores[layer, column] = 1 - after / divergence(target[fits], clean[fits]).sum()
    return scores
