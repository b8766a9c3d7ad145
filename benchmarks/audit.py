"""The audit's own error rates: how often it passes nothing, and how often it passes something.

Seeds below `FIRST_SEED` were used while the audit was written, so none of them is used here.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import product

import pandas as pd
import torch
from transformer_lens import TransformerBridge

import fwh_mi as fwh
from benchmarks.timing import Rows
from fwh_mi.data.grammar import BE, frames

FIRST_SEED = 1000
MODELS = {"distilgpt2": 4, "gpt2": 9, "EleutherAI/pythia-70m": 4}
AXES, PAIRS, DRAWS = 70, 40, 20
SIZES = (8, 12, 16, 24, 48, 96)
Table = list[dict[str, str]]


def false_passes() -> Rows:
    yield ["model", "meaningless axes", "count", "evidence", "direction passes", "probe passes"]
    for name, layer in MODELS.items():
        model = fwh.load_model(name, "cpu")
        for n, (kind, draw) in enumerate(MEANINGLESS.items()):
            tally = Counter[str]()
            for seed in range(FIRST_SEED + n * AXES, FIRST_SEED + (n + 1) * AXES):
                study = _study(model, layer, draw(random.Random(f"{name} {seed}")), seed)
                tally["direction"] += bool(study.audit().passed)
                tally["probe"] += bool(study.audit(study.decode()).passed)
                tally["evidence"] += study.evidence()["pairs"].found
            yield [
                name,
                kind,
                str(AXES),
                *(str(tally[k]) for k in ("evidence", "direction", "probe")),
            ]


def true_passes() -> Rows:
    yield ["real factors", "count", "passes", "other verdicts"]
    seeds = range(FIRST_SEED, FIRST_SEED + 50)
    yield ["planted, 48 pairs", *_outcomes(planted(48, seed) for seed in seeds)]
    for factors in (3, 5, 12):
        world = fwh.World.standard(factors)
        runs = (fwh.train(world, seed=seed, device="cpu") for seed in seeds[:2])
        studies = (fwh.Study(r.model, world.vary_one(seed=r.settings.seed)) for r in runs)
        yield [f"toys of {factors} factors", *_outcomes(studies)]
    for name, layer in MODELS.items():
        model = fwh.load_model(name, "cpu")
        studies = (fwh.Study(model, fwh.grammar(model, s), layer, seed=s) for s in seeds[:2])
        yield [f"the grammar in {name}", *_outcomes(studies)]


def pairs_needed() -> Rows:
    """The share of draws that pass. Each pair is of a frame of its own."""
    model, seeds = fwh.load_model("gpt2", "cpu"), range(FIRST_SEED, FIRST_SEED + DRAWS)
    sources: dict[str, Callable[[int, int], fwh.Study]] = {"planted": planted}
    for axis, name in enumerate(("number", "tense", "negation", "voice")):
        sources[f"{name} in gpt2"] = lambda size, seed, axis=axis: _study(
            model, MODELS["gpt2"], _inflected(random.Random(seed), axis, size), seed
        )
    yield ["pairs", *map(str, SIZES)]
    for name, make in sources.items():
        shares = (
            [v for s in seeds for v in make(size, s).audit().passed.values()] for size in SIZES
        )
        yield [name, *(f"{sum(passed) / len(passed):.0%}" for passed in shares)]


def planted(groups: int, seed: int, width: int = 64) -> fwh.Study:
    """Two crossed factors on random orthogonal lines, which a linear head reads.

    The noise in a pair's difference is half as long as the factor's step, and what a group shares
    is five times as long.
    """
    generator = torch.Generator().manual_seed(seed)
    frame = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q
    values = torch.tensor([*product((0.0, 1.0), repeat=2)]).repeat(groups, 1)
    rows = torch.arange(4 * groups)
    shared = torch.randn(groups, width - 2, generator=generator).repeat_interleave(4, 0) @ frame[2:]
    noise = torch.randn(4 * groups, width, generator=generator) / 8**0.5
    sizes = {"d_vocab": len(rows), "d_model": width, "d_vocab_out": 4, "n_layers": 1, "d_head": 1}
    plain = {"n_ctx": 1, "attn_only": True, "normalization_type": None, "device": "cpu"}
    model = TransformerBridge.boot_native(sizes | plain | {"n_heads": width})
    for weight in model.parameters():
        weight.data.zero_()
    model.W_E.data[:] = (values - 0.5) @ frame[:2] + (5 * shared + noise) / width**0.5
    model.W_U.data[:] = 2 * torch.stack([-frame[0], frame[0], -frame[1], frame[1]], 1)
    factors = {
        f"factor {n}": fwh.Factor(
            values[:, n, None, None],
            rows.view(-1, 4)[:, members],
            answers=torch.tensor([2 * n, 2 * n + 1]).expand(len(rows), 2),
            sides=("a", "b"),
        )
        for n, members in enumerate(([0, 2], [0, 1]))
    }
    design = fwh.Design(rows[:, None], 0 * rows[:, None], rows // 4, rows // 4 % 3 == 2, factors)
    return fwh.Study(model, design, seed=seed)


def _study(model: object, layer: int, table: Table, seed: int) -> fwh.Study:
    return fwh.Study(model, fwh.read_pairs(pd.DataFrame(table), model, seed=seed), layer, seed=seed)


def _outcomes(studies: Iterable[fwh.Study]) -> list[str]:
    tally = Counter[str]()
    for study in studies:
        for name, outcome in study.audit()["outcome"].xs("given", level="subspace").items():
            tally[outcome if outcome == "pass" else f"{name} {outcome}"] += 1
    total, passed = tally.total(), tally.pop("pass", 0)
    return [str(total), str(passed), ", ".join(f"{what} ({n})" for what, n in tally.items())]


def _inflected(stream: random.Random, axis: int, size: int) -> Table:
    table = []
    for frame in stream.sample(frames(stream.randrange(FIRST_SEED, 2**31)), size):
        cell = [stream.randrange(2) for _ in range(4)]
        a, b = ([*cell[:axis], side, *cell[axis + 1 :]] for side in (0, 1))
        table.append({"a": frame.sentence(*a), "b": frame.sentence(*b)})
        if axis < 2:
            table[-1] |= {"answer_a": f" {BE[a[0]][a[1]]}", "answer_b": f" {BE[b[0]][b[1]]}"}
    return table


def _arbitrary(stream: random.Random) -> Table:
    texts = [
        row[stream.choice("ab")].removesuffix(" and also")
        for row in _inflected(stream, 0, 2 * PAIRS)
    ]
    return [{"a": a, "b": b} for a, b in zip(texts[::2], texts[1::2], strict=True)]


def _shuffled(stream: random.Random) -> Table:
    """A real axis, with each pair's sides and answers exchanged on the toss of a coin."""
    mirror = {"a": "b", "b": "a", "answer_a": "answer_b", "answer_b": "answer_a"}
    table = _inflected(stream, stream.randrange(4), PAIRS)
    return [{mirror[k]: v for k, v in row.items()} if stream.randrange(2) else row for row in table]


def _balanced_token(stream: random.Random) -> Table:
    endings = [(" today", " again"), (" again", " today")] * (PAIRS // 2)
    rows = zip(_arbitrary(stream), endings, strict=True)
    return [{"a": row["a"] + a, "b": row["b"] + b} for row, (a, b) in rows]


MEANINGLESS = {
    "arbitrary pairs": _arbitrary,
    "shuffled sides": _shuffled,
    "a balanced token": _balanced_token,
}
