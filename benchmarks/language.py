"""Directions and interventions in GPT-2, beside TransformerLens and two steering packages."""

import random
from collections.abc import Callable
from contextlib import redirect_stderr
from io import StringIO
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

import fwh_mi as fwh
from benchmarks.timing import Job, Rows, apart, timed, versus
from fwh_mi.data.lexicon import NOUNS
from fwh_mi.scores.bench import draw_pairs

LAYER, SITE = 9, "blocks.9.hook_resid_post"
BATCHES = (16, 48, 144)
Reader = Callable[[list[str], int], Float[Tensor, "text d_model"]]


def directions() -> Rows:
    """Each peer reads every text once, sorted by length, at the batch size that suits it best."""
    for shared, pairs in ((True, "the built-in pairs"), (False, "pairs with no shared prefix")):
        ours = apart(our_directions, shared)
        for peer in READERS:
            theirs = apart(their_directions, shared, peer)
            np.testing.assert_allclose((ours.value * theirs.value).sum(1), 1, atol=1e-3)
            yield versus(f"GPT-2 directions, {pairs}", peer, ours, theirs)


def our_directions(shared: bool) -> Job:
    model, study = fwh.load_model("gpt2", "cpu"), fwh.Study

    def job() -> np.ndarray:
        writes = study(model, _design(model, shared), LAYER).encode()
        return np.stack([subspace.basis[:, 0] for subspace in writes.values()])

    return job


def their_directions(shared: bool, peer: str) -> Job:
    model = fwh.load_model("gpt2", "cpu")
    design, read = _design(model, shared), READERS[peer](model)
    order = design.positions[:, 0].argsort(stable=True)
    texts = list(np.array(texts_of(model, design), dtype=object)[order])
    torch.set_grad_enabled(False)
    sample = texts[len(texts) // 2 :][: 2 * max(BATCHES)]
    batch = min(BATCHES, key=lambda size: timed(lambda: read(sample, size)).seconds)

    def job() -> np.ndarray:
        x = read(texts, batch)[order.argsort()]
        steps = torch.stack(
            [x[design.sets(n, False)].diff(dim=1).mean((0, 1)) for n in design.factors]
        )
        return torch.nn.functional.normalize(steps - steps.mean(1, True)).numpy()

    return job


def _transformer_lens(model: Any) -> Reader:
    def read(texts: list[str], size: int) -> Tensor:
        found = []
        for start in range(0, len(texts), size):
            tokens = model.to_tokens(texts[start : start + size], prepend_bos=False)
            last = (tokens[:, 1:] != model.tokenizer.pad_token_id).sum(1)
            _, cache = model.run_with_cache(tokens, names_filter=SITE, stop_at_layer=LAYER + 1)
            found.append(cache[SITE][torch.arange(len(tokens)), last])
        return torch.cat(found)

    return read


def _steering_vectors(_: Any) -> Reader:
    from steering_vectors import extract_activations

    model, tokenizer = hugging_face()

    def read(texts: list[str], size: int) -> Tensor:
        pairs = list(zip(texts[::2], texts[1::2], strict=True))
        sides = extract_activations(model, tokenizer, pairs, [LAYER], batch_size=size)
        return torch.stack([torch.cat(side[LAYER]) for side in sides], 1).flatten(0, 1)

    return read


def _repeng(_: Any) -> Reader:
    np.float_ = np.float64  # repeng names this alias, which numpy 2 dropped.
    from repeng.extract import batched_get_hiddens

    model, tokenizer = hugging_face()

    def read(texts: list[str], size: int) -> Tensor:
        with redirect_stderr(StringIO()):
            return torch.tensor(batched_get_hiddens(model, tokenizer, texts, [LAYER], size)[LAYER])

    return read


READERS = {
    "careful TransformerLens": _transformer_lens,
    "steering-vectors": _steering_vectors,
    "repeng": _repeng,
}


def matrices() -> Rows:
    """Both sides start from fitted subspaces and probes, and the activations that gave them."""
    jobs = {"Swap matrix": swap_matrix, "E4 matrix (ours from moments)": e4_matrix}
    for job, prepare in jobs.items():
        ours, theirs = apart(prepare, False), apart(prepare, True)
        np.testing.assert_allclose(ours.value, theirs.value, atol=2e-3)
        yield versus(f"{job}, GPT-2 layer 9", "a `run_with_hooks` each", ours, theirs)


def swap_matrix(stock: bool) -> Job:
    study, writes = _fitted()
    model, design = study.model, study.design

    def logits(rows: Tensor, name: str = "", donor: Tensor | None = None) -> Tensor:
        found = torch.empty(len(rows), model.cfg.d_vocab)
        for part, tokens, where in _batches(design, rows):
            hooks = []
            if donor is not None:
                hooks = [
                    fwh.hooks.patch(writes[name], study.readings.x[donor[part]], positions=where)
                ]
            output = model.run_with_hooks(tokens, fwd_hooks=hooks)
            found[part] = output[torch.arange(len(part)), where[:, 0]]
        return found

    def job() -> list[float]:
        held_out, swaps = design.held_out.nonzero()[:, 0], []
        clean = logits(held_out)
        for name, factor in design.factors.items():
            base, donor = draw_pairs(design, name, True, study.pairs, study.seed)
            outputs = [clean[torch.searchsorted(held_out, rows)] for rows in (donor, base)]
            outputs.append(logits(base, name, donor))
            if factor.answers is not None:
                outputs = [output.gather(1, factor.answers[base]) for output in outputs]
            target, *others = (output.log_softmax(-1) for output in outputs)
            before, after = ((target.exp() * (target - other)).sum() for other in others)
            swaps.append(float(1 - after / before))
        return swaps

    return job if stock else lambda: np.diag(study.swap(writes).frame)


def e4_matrix(stock: bool) -> Job:
    study, writes = _fitted()
    design, rows = study.design, study.design.held_out.nonzero()[:, 0]
    probes = [study.readings.probe(name) for name in writes]
    weight, bias = (torch.cat(parts, -1) for parts in zip(*probes, strict=True))
    y = torch.cat([factor.values[rows, 0] for factor in design.factors.values()], 1)

    def unexplained(x: Tensor) -> Tensor:
        return (x.double() @ weight + bias - y).square().mean(0) / y.var(0, correction=0)

    def ablated(subspace: fwh.Subspace) -> Tensor:
        x, hooks = torch.empty(len(rows), len(weight)), [fwh.hooks.ablate(subspace)]
        for part, tokens, where in _batches(design, rows):
            stream = study.model.run_with_hooks(tokens, fwd_hooks=hooks, stop_at_layer=LAYER + 1)
            x[part] = stream[torch.arange(len(part)), where[:, 0]]
        return x

    def job() -> np.ndarray:
        clean = unexplained(study.readings.x[rows, 0])
        return np.stack([unexplained(ablated(subspace)) - clean for subspace in writes.values()])

    return job if stock else lambda: study.e4(writes).frame.to_numpy()


def hugging_face() -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("gpt2", pad_token="<|endoftext|>")
    return AutoModelForCausalLM.from_pretrained("gpt2").eval(), tokenizer


def texts_of(model: Any, design: fwh.Design) -> list[str]:
    """With BOS spelt out, so that a peer reads the very same tokens."""
    rows = zip(design.tokens, design.positions[:, 0], strict=True)
    return [model.tokenizer.decode(tokens[: last + 1]) for tokens, last in rows]


def random_pairs(count: int, words: int) -> pd.DataFrame:
    """Lists of random nouns, which agree only in how each side ends."""
    stream, nouns = random.Random(0), [form for noun in NOUNS for form in noun]

    def text(ending: str) -> str:
        return " ".join([*stream.choices(nouns, k=stream.randint(words // 2, words)), ending])

    return pd.DataFrame([{"a": text("is here"), "b": text("was here")} for _ in range(count)])


def _design(model: Any, shared: bool) -> fwh.Design:
    return fwh.grammar(model) if shared else fwh.read_pairs(random_pairs(300, 12), model)


def _fitted() -> tuple[fwh.Study, dict[str, fwh.Subspace]]:
    torch.set_grad_enabled(False)
    model = fwh.load_model("gpt2", "cpu")
    study = fwh.Study(model, fwh.grammar(model), LAYER)
    study.r2()
    return study, study.encode()


def _batches(design: fwh.Design, rows: Int[Tensor, " n"]) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Places in `rows`, with their tokens and read positions, sorted by length."""
    where = design.positions[rows]
    parts = where[:, 0].argsort().split(48)
    return [(p, design.tokens[rows[p], : where[p].max() + 1], where[p]) for p in parts]
