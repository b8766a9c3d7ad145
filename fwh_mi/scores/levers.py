"""What the later layers respond to, and the patch that moves the answer most."""

import math
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.backends.runner import Runner
from fwh_mi.backends.state import require_gradients
from fwh_mi.data.design import Design
from fwh_mi.estimators.gradients import Responses
from fwh_mi.estimators.readings import Readings
from fwh_mi.geometry.angles import angle
from fwh_mi.geometry.edit import Change, replacement
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.scores import causal
from fwh_mi.scores.batch import Batch, Held, Pairs, require_target
from fwh_mi.scores.bench import CHUNK_TOKENS, Bench, draw_pairs, tokens_rerun

STEPS, STEP_PAIRS, RATE = 6, 32, 0.6  # The rate is a step's length, and falls to a sixth of this.
OVERSHOOT = 1.1  # Times the effect of patching the whole vector.


class Levered(NamedTuple):
    """Held-out shifts in log-odds, from patching each of three things."""

    lever: float
    encode: float
    whole: float
    angle_to_write: float
    overshoots: bool


def fitting_batch(
    runner: Runner, held: Held, name: str, most: int, seed: int, design: Design | None = None
) -> Batch:
    """Up to `most` fitting pairs: as many as make one batch. Call it while `measuring`."""
    design = design or runner.design
    require_target(design, name)
    require_gradients(runner.backend)
    longest = max(design.tokens.shape[1], tokens_rerun(design))
    pairs = draw_pairs(design, name, False, min(most, max(1, CHUNK_TOKENS // 2 // longest)), seed)
    (batch,) = Bench(runner, held.site.depth, {name: pairs}, design).batches(held, {name})
    return batch


@torch.enable_grad()
def responses(batch: Batch, held: Held) -> Responses:
    """From one backward pass, taken a few pairs at a time."""
    (base, donor), gradients = batch.pairs, list[Tensor]()
    size = max(1, 512 // tokens_rerun(batch.rows.predictions.design))
    for chosen in torch.arange(len(base)).split(min(size, 64)):
        nudge = torch.zeros_like(held.raw(base[chosen])).requires_grad_()
        gain = batch.gain(held, partial(_nudged, nudge), chosen)
        gradients += torch.autograd.grad(gain.sum(), nudge)
    changed = (batch.factor.values[donor] - batch.factor.values[base]).float()
    parts = torch.cat(gradients), held.raw(donor) - held.raw(base), changed
    return Responses(*(part.flatten(0, 1) for part in parts))


@torch.enable_grad()
def refined(
    batch: Batch, held: Held, start: Float[Tensor, "d k"], seed: int
) -> Float[Tensor, "d k"]:
    """After a few steps up the true shift in log-odds, of which `start` is the first-order best."""
    basis, generator = start, torch.Generator().manual_seed(seed)

    def patch(vectors: Tensor, pairs: Pairs) -> Change:
        return replacement(Subspace(vectors, held.site), held.raw(pairs.donor))

    for step in range(STEPS):
        chosen = torch.randperm(len(batch.pairs.base), generator=generator)[:STEP_PAIRS]
        basis = basis.detach().requires_grad_()
        (slope,) = torch.autograd.grad(batch.gain(held, partial(patch, basis), chosen).sum(), basis)
        length = RATE * (1 - step / STEPS) * math.sqrt(basis.shape[1])
        basis = torch.linalg.qr(basis + length * slope / slope.norm().clamp(min=1e-30)).Q
    return basis.detach()


def _nudged(nudge: Float[Tensor, "n read width"], pairs: Pairs) -> Change:
    return lambda x: x + nudge.to(x)


def judged(bench: Bench, readings: Readings, lever: Subspace, write: Subspace) -> Levered:
    name = str(lever.origin.factor)
    trials = [causal.patched(readings, name, each) for each in (lever, write)]
    gains = bench.gains(readings, [*trials, causal.replaced(readings, name)]).mean(1).tolist()
    own, encode, whole = gains
    return Levered(own, encode, whole, angle(lever, write), own > OVERSHOOT * whole)
