"""Discovery beside three other ways to find directions with no labels, on the same activations.

The others give only single directions. So each true factor is handed whichever of theirs suit it
best, which they could not have known.
"""

import warnings
from collections.abc import Callable

import torch
from jaxtyping import Float
from sklearn.decomposition import PCA, FastICA
from torch import Tensor

import fwh_mi as fwh
from benchmarks.timing import Rows, timed
from fwh_mi.estimators.blocks import independent_blocks

COMPONENTS, LATENTS, ACTIVE, SAE_STEPS = 32, 128, 8, 1500
Vectors = Float[Tensor, "vector d"]


def methods() -> Rows:
    yield ["activations", "method", "gives", "worst overlap", "seconds"]
    run, gpt2 = fwh.train(fwh.World.standard(5), device="cpu"), fwh.load_model("gpt2", "cpu")
    toy, grammar = fwh.Study(run.model, run.world.vary_one()), fwh.Study(gpt2, fwh.grammar(gpt2), 9)
    tokens = run.world.tokens(run.world.sample(4000))[:, :-1]
    stream = fwh.hooks.activations(run.model, tokens, toy.site)[toy.site][:, 1:]
    sources = {"5 joint": (toy, stream), "GPT-2's grammar": (grammar, grammar.readings.x)}
    for name, (study, x) in sources.items():
        x, truth = (x - x.mean(0)).flatten(0, 1), list(study.encode().values())
        generator = torch.Generator().manual_seed(0)
        half = torch.rand(len(x), generator=generator) < 0.5

        def ours(rows: Tensor, half: Tensor = half, join: bool = study is toy) -> list[Tensor]:
            return [block.directions for block in independent_blocks(rows, half[None], join, 0)]

        seconds, _, blocks = timed(lambda x=x: ours(x))
        worst = min(max(_held(t, block[:, : t.rank]) for block in blocks) for t in truth)
        yield [name, "discover", f"{len(blocks)} subspaces", f"{worst:.3f}", f"{seconds:.1f}"]
        for method, fit in OTHERS.items():
            seconds, _, vectors = timed(lambda fit=fit, x=x: fit(x))
            worst = min(_best(t, vectors.double()) for t in truth)
            yield [name, method, f"{len(vectors)} directions", f"{worst:.3f}", f"{seconds:.1f}"]
        noise = torch.randn(len(x), len(x.T), generator=generator)
        root = torch.linalg.svd(x, full_matrices=False)
        controls = {
            "Gaussian, same covariance": noise * root.S @ root.Vh,
            "each coordinate shuffled": x.gather(0, noise.argsort(0)),
        }
        for control, rows in controls.items():
            yield [f"{name}: {control}", "discover", f"{len(ours(rows))} subspaces", "", ""]


def _held(truth: fwh.Subspace, vectors: Float[Tensor, "d k"]) -> float:
    return float((truth.basis.T @ torch.linalg.qr(vectors).Q).square().sum() / truth.rank)


def _best(truth: fwh.Subspace, vectors: Vectors) -> float:
    inside = (torch.nn.functional.normalize(vectors) @ truth.basis).norm(dim=1)
    nearest = inside.argsort(descending=True)[:8]
    return max(_held(truth, vectors[some].T) for some in torch.combinations(nearest, truth.rank))


def _ica(x: Float[Tensor, "n d"]) -> Vectors:
    with warnings.catch_warnings(action="ignore"):
        return torch.tensor(FastICA(COMPONENTS, random_state=0).fit(x.double().numpy()).mixing_.T)


@torch.enable_grad()
def _sparse_autoencoder(x: Float[Tensor, "n d"]) -> Vectors:
    """Top-k, with the decoder started as the encoder's transpose."""
    torch.manual_seed(0)
    x, start = x / x.std(), torch.nn.functional.normalize(torch.randn(LATENTS, x.shape[1]))
    encoder, decoder = start.clone().requires_grad_(), start.clone().requires_grad_()
    optimiser = torch.optim.Adam([encoder, decoder], 3e-3)
    for _ in range(SAE_STEPS):
        batch = x[torch.randint(len(x), (256,))]
        scores = (batch @ encoder.T).relu()
        codes = scores * (scores >= scores.topk(ACTIVE).values[:, -1:])
        optimiser.zero_grad()
        (codes @ torch.nn.functional.normalize(decoder) - batch).square().mean().backward()
        optimiser.step()
    return decoder.detach()


OTHERS: dict[str, Callable[[Tensor], Vectors]] = {
    "PCA": lambda x: torch.tensor(PCA(COMPONENTS, random_state=0).fit(x.numpy()).components_),
    "FastICA": _ica,
    "sparse autoencoder": _sparse_autoencoder,
}
