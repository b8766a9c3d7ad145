"""Training and analysing toys, beside TransformerLens's stock model."""

import time
import timeit
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy

import fwh_mi as fwh
from benchmarks.timing import Job, Rows, apart, versus
from fwh_mi.backends.devices import training_dtype
from fwh_mi.settings import Training
from fwh_mi.toys.build import build_model, new_network, weights_of
from fwh_mi.toys.gap import GapMeter
from fwh_mi.toys.gradient import backpropagate, make_batch
from fwh_mi.toys.trainer import ROUND, VALIDATION, VALIDATION_TOKENS, Trainer, stream
from fwh_mi.worlds.world import kronecker

LEVELS = (0.5, 0.9)
PAPER_RATE, TUNED_RATE = 5e-4, 3e-3  # Batch 64 beat 256 and 1,024, and 0.003 beat 0.001.
ROUNDS = 6

Curve = list[tuple[float, float]]  # Seconds, and the gap closed by then.


def convergence() -> Rows:
    """Each of our two changes to the paper's recipe, alone and together, at five joint factors.

    All are scored by one meter. Only our trainer is charged for the scoring.
    """
    recipes = {
        "exact targets, Muon (ours)": (our_training, "exact", 100),
        "exact targets, Adam": (stock_training, "exact", PAPER_RATE, 100, False),
        "sampled labels, Muon": (our_training, "sampled", 100),
        "sampled labels, Adam, tuned": (stock_training, "sampled", TUNED_RATE, 150, True),
        "sampled labels, Adam (the paper's)": (stock_training, "sampled", PAPER_RATE, 450, False),
    }
    yield ["recipe", *(f"seconds to {level:.0%} of the gap" for level in LEVELS), "gap at the end"]
    for name, recipe in recipes.items():
        curve = apart(*recipe).value
        yield [name, *(_reached(curve, level) for level in LEVELS), f"{curve[-1][1]:.0%}"]


def our_training(targets: str, seconds: float) -> Job:
    def job() -> Curve:
        start, curve = time.perf_counter(), [(0.0, 0.0)]
        trainer = Trainer(fwh.World.standard(5), Training(targets=targets), "cpu")
        while curve[-1][0] < seconds and curve[-1][1] < max(LEVELS):
            trainer.advance()
            curve.append((time.perf_counter() - start, trainer.gap.total))
        return curve

    return job


def stock_training(targets: str, rate: float, seconds: float, decays: bool) -> Job:
    def job() -> Curve:
        world, generator = fwh.World.standard(5), torch.Generator().manual_seed(1)
        scored = world.sample(VALIDATION_TOKENS // 8, 8, stream(0, VALIDATION))
        meter, model = GapMeter(world, scored, factored=False), build_model(world, Training())
        optimiser, spent = torch.optim.Adam(model.parameters(), rate, fused=True), 0.0
        curve = [(0.0, 0.0)]
        while spent < seconds and curve[-1][1] < max(LEVELS):
            start, share = time.perf_counter(), (spent + 0.1) / seconds
            if decays:  # Up over the first twentieth, and down over the second half.
                optimiser.param_groups[0]["lr"] = rate * max(0, min(20 * share, 1, 2 - 2 * share))
            for subtokens in world.sample(1024, 8, generator).split(Training.batch):
                _stock_step(model, optimiser, world, subtokens, targets == "exact")
            spent += time.perf_counter() - start
            if spent > min(seconds, curve[-1][0] + 1):
                network = new_network(world, Training())
                network.load_state_dict(weights_of(model))
                curve.append((spent, meter(network).total))
        return curve

    return job


def throughput() -> Rows:
    dtype = training_dtype("cpu")
    square = torch.randn(2048, 2048, dtype=dtype)
    matmul_rate = 2 * 2048**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=100))
    for factors, head in ((5, "joint"), (8, "joint"), (16, "factored")):
        world, settings = fwh.World.standard(factors), Training()
        _check_gradients(world)
        ours, theirs = apart(our_steps, factors), apart(stock_steps, factors)
        tokens = ROUNDS * ROUND * settings.batch * settings.context
        outputs = world.vocab_size if head == "joint" else sum(world.codes.alphabets)
        weights = settings.d_model * (12 * settings.n_layers * settings.d_model + outputs)
        share = 6 * weights * tokens / ours.seconds / matmul_rate
        job = (
            f"{ROUNDS * ROUND} steps, {factors} {head} ({tokens / ours.seconds:,.0f} tokens/s, "
            f"{share:.0%} of {matmul_rate / 1e9:.0f} GFLOP/s in {dtype})"
        )
        yield versus(job, "stock model, AdamW, float32", ours, theirs)


def our_steps(factors: int) -> Job:
    trainer = Trainer(fwh.World.standard(factors), Training(), "cpu")
    return lambda: [trainer.advance() for _ in range(ROUNDS)]


def stock_steps(factors: int) -> Job:
    world, batch = fwh.World.standard(factors), Training.batch
    model = build_model(world, Training())
    optimiser = torch.optim.AdamW(model.parameters(), PAPER_RATE)

    def job() -> None:
        for subtokens in world.sample(ROUNDS * ROUND * batch).split(batch):
            _stock_step(model, optimiser, world, subtokens)

    return job


def vary_one() -> Rows:
    ours, theirs = apart(subspaces, False), apart(subspaces, True)
    overlaps = np.square(ours.value.swapaxes(1, 2) @ theirs.value).sum((1, 2)) / 2
    np.testing.assert_allclose(overlaps, 1, atol=1e-3)
    yield versus("Vary-one subspaces, 8 joint", "`run_with_cache`, SVD", ours, theirs)


def subspaces(stock: bool) -> Job:
    world = fwh.World.standard(8)
    model, design, study = build_model(world, Training()).eval(), world.vary_one(), fwh.Study

    @torch.no_grad()
    def basis(sets: Int[Tensor, "set member"]) -> Float[Tensor, "d_model 2"]:
        _, cache = model.run_with_cache(design.tokens[sets.flatten()])
        x = cache["resid_post", -1][:, 1:].unflatten(0, sets.shape)[~design.held_out[sets[:, 0]]]
        return torch.linalg.svd((x - x.mean(1, True)).flatten(0, 2), full_matrices=False).Vh[:2].T

    if stock:
        return lambda: np.stack([basis(factor.sets) for factor in design.factors.values()])
    return lambda: np.stack([s.basis for s in study(model, design).encode("vary_one").values()])


def _reached(curve: Curve, level: float) -> str:
    times = (f"{seconds:.3g}" for seconds, gap in curve if gap >= level)
    return next(times, f"over {curve[-1][0]:.0f}")


def _stock_loss(
    model: Any, world: fwh.World, subtokens: Int[Tensor, "batch pos factor"], exact: bool = False
) -> Float[Tensor, ""]:
    tokens = world.tokens(subtokens)
    logits = model(tokens[:, :-1]).flatten(0, 1)
    if exact:
        target = kronecker(world.forecast(subtokens).parts).flatten(0, 1).float()
        return cross_entropy(logits[:, world.codes.ids_by_rank], target)
    if not model.embed.factored:
        return cross_entropy(logits, tokens[:, 1:].flatten())
    parts, labels = logits.split(world.codes.alphabets, -1), subtokens.flatten(0, 1).unbind(-1)
    return torch.stack(list(map(cross_entropy, parts, labels, strict=True))).sum()


def _stock_step(
    model: Any,
    optimiser: Any,
    world: fwh.World,
    subtokens: Int[Tensor, "batch pos factor"],
    exact: bool = False,
) -> None:
    _stock_loss(model, world, subtokens, exact).backward()
    optimiser.step()
    optimiser.zero_grad()


def _check_gradients(world: fwh.World) -> None:
    model, subtokens = build_model(world, Training()), world.sample(Training.batch)
    _stock_loss(model, world, subtokens).backward()
    for weight in model.parameters():
        weight.data = weight.grad
    theirs, network = weights_of(model), new_network(world, Training())
    batch = make_batch(world, subtokens, network.embed.factored, sampled=True)
    backpropagate(network, world.codes, batch, torch.empty(0, dtype=training_dtype("cpu")))
    ours = {name: weight.grad for name, weight in network.named_parameters()}
    flat = [torch.cat([each[name].flatten() for name in ours]) for each in (theirs, ours)]
    assert torch.cosine_similarity(*flat, dim=0) > 0.99, "the two sides' gradients differ"
