"""What would give the post's decode figures at 16 factors: max cosine 0.8, and E1 near -0.65?

Three models are each probed in all 32 combinations of five choices that the post does not state.
"""

from itertools import combinations, product

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

import fwh_mi as fwh
from benchmarks.timing import Rows
from fwh_mi.backends.devices import training_dtype
from fwh_mi.geometry.angles import gram_schmidt
from fwh_mi.settings import Training
from fwh_mi.toys.build import build_model
from fwh_mi.toys.gap import GapMeter
from fwh_mi.toys.gradient import Batch, backpropagate, make_batch

CHOICES = ("few samples", "float32", "no intercept", "rank 3", "after the final norm")
PUBLISHED, FEW, STEPS = np.array([0.8, -0.65]), 300, 2500


def causes() -> Rows:
    world = fwh.World.standard(16)
    wide = Training(d_model=256, head_decay=0, steps=STEPS)
    models = {
        "default": lambda: fwh.train(world, device="cpu").model,
        "width 256, no head decay": lambda: fwh.train(world, wide, device="cpu").model,
        "the same, plain Adam": lambda: _plain_adam(world, wide),
    }
    subtokens = world.sample(2000)
    tokens = world.tokens(subtokens)[:, :-1]
    beliefs = [belief[:, :-1].flatten(0, 1) for belief in world.beliefs(subtokens)]
    yield ["model", "probe", "R²", "max cosine", "E1"]
    for name, make in models.items():
        model, site = make(), "blocks.3.hook_resid_post"
        gap = GapMeter(world, subtokens[:256], factored=True)(model).total
        x = fwh.hooks.activations(model, tokens, site)[site][:, 1:]
        streams = x.flatten(0, 1), model.ln_final(x).detach().flatten(0, 1)
        found = {c: _figures(streams[c[-1]], beliefs, *c[:-1]) for c in product((0, 1), repeat=5)}
        nearest = min(found, key=lambda c: np.abs(found[c][1:] - PUBLISHED).sum())
        for chosen in [*(c for c in reversed(found) if sum(c) < 2), nearest]:
            label = ", ".join(np.compress(chosen, CHOICES)) or "ours"
            label = f"nearest of all: {label}" if chosen is nearest and sum(chosen) > 1 else label
            yield [f"{name} ({gap:.1%} of the gap)", label, *(f"{v:.2f}" for v in found[chosen])]


def _plain_adam(world: fwh.World, settings: Training) -> object:
    model, generator = build_model(world, settings), torch.Generator().manual_seed(1)
    optimiser = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    for subtokens in world.sample(STEPS * settings.batch, 8, generator).split(50 * settings.batch):
        many = make_batch(world, subtokens, factored=True, sampled=False)
        for parts in zip(*(part.split(settings.batch) for part in many), strict=True):
            backpropagate(
                model, world.codes, Batch(*parts), torch.empty(0, dtype=training_dtype("cpu"))
            )
            optimiser.step()
            optimiser.zero_grad()
    return model.eval()


def _figures(
    x: Float[Tensor, "n d"], beliefs: list[Tensor], few: int, single: int, origin: int, whole: int
) -> np.ndarray:
    """Held-out R² inside the subspaces, their mean largest cosine, and E1."""
    fit, test = slice(FEW if few else len(x) // 2), slice(len(x) // 2, None)
    inputs, targets = (
        t[fit].to(torch.float32 if single else torch.float64) for t in (x, torch.cat(beliefs, 1))
    )
    if not origin:
        inputs, targets = inputs - inputs.mean(0), targets - targets.mean(0)
    weights = torch.from_numpy(np.linalg.lstsq(inputs.numpy(), targets.numpy())[0]).double()
    bases = [
        torch.linalg.svd(w, full_matrices=False).U[:, : 2 + whole] for w in weights.split(3, 1)
    ]

    def r2(basis: Tensor, y: Tensor) -> float:
        inside = torch.nn.functional.pad(x.double() @ basis, (0, 1), value=1)
        errors = y[test] - inside[test] @ torch.linalg.pinv(inside[fit]) @ y[fit]
        return float(1 - errors.square().sum() / (y[test] - y[test].mean(0)).square().sum())

    before, after = (
        np.mean(list(map(r2, each, beliefs, strict=True))) for each in (bases, gram_schmidt(bases))
    )
    cosine = np.mean([torch.linalg.svdvals(a.T @ b)[0] for a, b in combinations(bases, 2)])
    return np.array([before, cosine, after - before])
