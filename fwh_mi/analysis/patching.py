"""Finding a factor by activation patching alone: its subspace, and where it is carried."""

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.analysis.outputs import Outputs, divergence
from fwh_mi.analysis.readings import Readings
from fwh_mi.analysis.trials import CHUNK_TOKENS, Chunk, Pairs, Stage, draw_pairs
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.hooks import patch
from fwh_mi.hooks.replay import Replay, blocks_before, read_sites

STEPS, RATE, MOST_PAIRS, READS_A_STEP = 80, 0.15, 512, 64


def patching(
    readings: Readings, outputs: Outputs, name: str, rank: int, seed: int
) -> Float[Tensor, "d_model k"]:
    """The subspace whose patch best moves the factor's prediction, and no other, to the donor's.

    The search runs over mixtures of the changes that donors really bring. A free search can
    succeed through a direction that the model reads but never writes (Makelov et al. 2023).
    """
    design, reads = readings.design, readings.x.shape[1]
    most = min(MOST_PAIRS, max(16, CHUNK_TOKENS // 2 // design.tokens.shape[1]))
    pairs = draw_pairs(design, name, False, most, seed)
    with torch.no_grad():
        chunk = Chunk(readings.model, design, torch.cat(pairs), blocks_before(readings.site))
        stage = Stage(readings, outputs, name, pairs, chunk)
    others = outputs.owner @ torch.tensor([n != name for n in outputs.names]).double()
    changes = readings.within(name).spectrum.root()
    generator = torch.Generator().manual_seed(seed)
    mixture = torch.randn(len(changes), rank, generator=generator, dtype=torch.float64) * 0.1
    optimiser = torch.optim.Adam([mixture.requires_grad_()], betas=(0.8, 0.95), eps=1e-12)
    for step in range(STEPS):
        chosen = torch.randperm(len(pairs.base), generator=generator)[
            : max(8, READS_A_STEP // reads)
        ]
        with torch.enable_grad():
            candidate = Subspace(changes @ mixture, readings.site)
            hook = patch(candidate, readings.raw(pairs.donor[chosen]))
            (own, marginals), clean = stage.predict(hook, chosen), stage.clean_marginals[chosen]
            spilled = ((clean.exp() * (clean - marginals)) @ others).mean()
            loss = divergence(stage.target[chosen], own).mean() + spilled
            (mixture.grad,) = torch.autograd.grad(loss, mixture)
        optimiser.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
        optimiser.step()
    return (changes @ mixture).detach()


@torch.no_grad()
def patching_map(
    outputs: Outputs, name: str, pairs: Pairs, span: int
) -> Float[Tensor, "layer position"]:
    """Swap at the last position when one whole vector is patched in from the donor.

    Rows are the input and each block's output. Columns are the last `span` positions; rows of
    unequal length are aligned at their ends, and one too short for a column is left out of it.
    """
    model, design = outputs.model, outputs.design
    sites = ["blocks.0.hook_resid_pre"]
    sites += [f"blocks.{n}.hook_resid_post" for n in range(model.cfg.n_layers)]
    rows, count = torch.cat(pairs), len(pairs.base)
    tokens, ends = design.tokens[rows], design.positions[rows, -1:]
    found = read_sites(model, tokens, (ends + torch.arange(1 - span, 1)).clamp(min=0), sites)

    def prediction(final: Tensor, base: Tensor) -> Tensor:
        return outputs.own(name, final[:, -1:], outputs.marginals(final[:, -1:], base))

    clean, target = (prediction(final, pairs.base) for final in found[sites[-1]].split(count))
    if (exact := design.factors[name].target) is not None:
        target = exact[pairs.donor, -1:].double().clamp(min=1e-30).log()
    scores = torch.full((len(sites), span), torch.nan)
    for column in range(span):
        fits = (ends.view(2, count).amin(0) >= span - 1 - column).nonzero()[:, 0]
        if not len(fits):
            continue
        replay = Replay(model, tokens[fits], ends[fits] + torch.arange(column + 1 - span, 1), 0)
        for layer, site in enumerate(sites):
            base, donor = found[site][fits, column:], found[site][fits + count, column]
            change = torch.zeros_like(base)
            change[:, 0] = donor - base[:, 0]
            final = replay(
                torch.arange(len(fits)), base, (site, lambda x, hook, c=change: x + c.to(x))
            )
            after = divergence(target[fits], prediction(final, pairs.base[fits])).sum()
            scores[layer, column] = 1 - after / divergence(target[fits], clean[fits]).sum()
    return scores
