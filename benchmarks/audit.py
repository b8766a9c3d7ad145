"""The audit's own error rates: how often it passes nothing, and how often it passes something.

Seeds below `FIRST_SEED` were used while the audit was written, so none of them is used here.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import product
from pydoc_data.topics import topics

import pandas as pd
import torch
from transformer_lens import TransformerBridge

import fwh_mi as fwh
from benchmarks.timing import Rows
from fwh_mi.data.grammar import BE, frames

FIRST_SEED = 5000
MODELS = {"distilgpt2": 4, "gpt2": 9, "EleutherAI/pythia-70m": 4}
AXES = ("number", "tense", "negation", "voice")
COUNT, PAIRS, DRAWS = 50, 40, 20
SIZES = (8, 12, 16, 24, 48, 96)
type Table = list[dict[str, str]]


def false_passes(*models: str) -> Rows:
    yield ["model", "meaningless", "count", "passes", "the probe's passes", "verdicts"]
    for name in models or MODELS:
        model = fwh.load_model(name, "cpu")
        for kind, draw in MEANINGLESS.items():
            outcomes, probes = Counter[str](), 0
            for seed in range(FIRST_SEED, FIRST_SEED + COUNT):
                table = draw(random.Random(f"{name} {kind} {seed}"))
                study = _study(model, MODELS[name], table, seed)
                with study.unchanged():
                    outcomes[study.audit()["outcome"].iloc[0]] += 1
                    # Without evidence every subspace has the same verdict.
                    if all(test.found for test in study.evidence().values()):
                        probes += bool(study.audit(study.decode()).passed)
            yield [name, kind, str(COUNT), str(outcomes["pass"]), str(probes), _listed(outcomes)]
        both, whole = Counter[str](), Counter[str]()
        for seed in range(FIRST_SEED, FIRST_SEED + COUNT):
            stream = random.Random(f"{name} two {seed}")
            axes = stream.sample(range(4), 2)
            table = [row | {"axis": AXES[n]} for n in axes for row in _inflected(stream, n, 24)]
            study, first = _study(model, MODELS[name], table, seed), AXES[axes[0]]
            with study.unchanged():
                plane = torch.cat([found.basis for found in study.encode().values()], 1)
                for tally, basis in ((both, plane), (whole, torch.eye(len(plane)))):
                    tally[study.audit({first: basis})["outcome"].iloc[0]] += 1
        for kind, tally in (("two factors in one subspace", both), ("the whole stream", whole)):
            yield [name, kind, str(COUNT), str(tally["pass"]), "", _listed(tally)]


def true_passes(*models: str) -> Rows:
    yield ["real factors", "count", "passes", "other verdicts"]
    seeds = range(FIRST_SEED, FIRST_SEED + COUNT)
    yield ["planted, 48 pairs", *_outcomes(planted(48, seed) for seed in seeds)]
    for name in models or MODELS:
        model, layer = fwh.load_model(name, "cpu"), MODELS[name]
        for kind, draw in REAL.items():
            tables = ((draw(random.Random(f"{name} {kind} {s}")), s) for s in seeds[:DRAWS])
            studies = (_study(model, layer, table, seed) for table, seed in tables)
            yield [f"{kind} in {name}", *_outcomes(studies)]
        studies = (fwh.Study(model, fwh.grammar(model, s), layer, seed=s) for s in seeds[:2])
        yield [f"the grammar in {name}", *_outcomes(studies)]


def pairs_needed() -> Rows:
    """The share of draws that pass. Each pair is of a frame of its own."""
    model, seeds = fwh.load_model("gpt2", "cpu"), range(FIRST_SEED, FIRST_SEED + DRAWS)
    sources: dict[str, Callable[[int, int], fwh.Study]] = {"planted": planted}
    for axis, name in enumerate(AXES):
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
    frame = pd.DataFrame(table)
    if "label" in frame:
        design = fwh.read_examples(frame, model, "label", seed=seed)
    else:
        design = fwh.read_pairs(frame, model, seed=seed)
    return fwh.Study(model, design, layer, seed=seed)


def _listed(tally: Counter[str]) -> str:
    return ", ".join(f"{what} ({n})" for what, n in tally.most_common())


def _outcomes(studies: Iterable[fwh.Study]) -> list[str]:
    tally = Counter[str]()
    for study in studies:
        for name, outcome in study.audit()["outcome"].xs("given", level="subspace").items():
            tally[outcome if outcome == "pass" else f"{name} {outcome}"] += 1
    total, passed = tally.total(), tally.pop("pass", 0)
    return [str(total), str(passed), _listed(tally)]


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


def _ending_in_a_token(share: float, stream: random.Random) -> Table:
    """Side b ends in "again" in that share of the pairs, and in "today" in the rest."""
    table = []
    for n, row in enumerate(_arbitrary(stream)):
        a, b = (" today", " again") if n < share * PAIRS else (" again", " today")
        table.append({"a": row["a"] + a, "b": row["b"] + b})
    return table


@cache
def _prose() -> list[list[str]]:
    """The words of long, plain sentences from Python's own manual."""
    sentences = " ".join(" ".join(topics.values()).split()).split(". ")
    plain = {
        s for s in sentences if s[:1].isupper() and s.replace(" ", "").replace(",", "").isalpha()
    }
    by_start = {tuple(words[:4]): words for s in sorted(plain) if len(words := s.split()) > 13}
    return list(by_start.values())


def _example(text: str, label: int) -> dict[str, str]:
    return {"text": text, "label": str(label), "answer": (" no", " yes")[label]}


def _near_duplicates(stream: random.Random) -> Table:
    """Each sentence has a meaningless label, and comes with three openings."""
    return [
        _example(f"{opening} {' '.join(words[:8]).lower()}", n % 2)
        for n, words in enumerate(stream.sample(_prose(), 24))
        for opening in ("Then", "In short,", "Remember:")
    ]


def _length_only(stream: random.Random) -> Table:
    table = []
    for n, words in enumerate(stream.sample(_prose(), 60)):
        count = stream.randint(*((3, 6), (10, 13))[n % 2])
        table.append(_example(" ".join(words[:count]).rstrip(",") + ".", n % 2))
    return table


def _counted(stream: random.Random) -> Table:
    """Number, with the plural always one word longer."""
    return [
        {
            "a": f"The {f.subject[0]} near the {f.other}",
            "b": f"The two {f.subject[1]} near the {f.other}",
        }
        | {"answer_a": " is", "answer_b": " are"}
        for f in stream.sample(frames(stream.randrange(FIRST_SEED, 2**31)), 24)
    ]


MEANINGLESS = {
    "arbitrary pairs": _arbitrary,
    "shuffled sides": _shuffled,
    "a balanced token": partial(_ending_in_a_token, 0.5),
    "a lopsided token": partial(_ending_in_a_token, 0.8),
    "near-duplicates": _near_duplicates,
    "length only": _length_only,
}
REAL = {name: partial(_inflected, axis=n, size=24) for n, name in enumerate(AXES)}
REAL["number with a longer plural"] = partial(_counted)
