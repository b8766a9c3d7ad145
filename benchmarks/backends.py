"""The same study through each class of model, and each route beside a careful plain call."""

import random
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformers import AutoModelForCausalLM

import fwh_mi as fwh
from benchmarks.timing import Job, Rows, Timing, apart, timed, versus
from fwh_mi.backends.plain import Done
from fwh_mi.backends.registry import backend_of
from fwh_mi.data.lexicon import NOUNS
from fwh_mi.hooks import applied, patch, steer
from fwh_mi.scores.bench import draw_pairs

MODELS = {"gpt2": 9, "EleutherAI/pythia-70m": 4, "HuggingFaceTB/SmolLM2-135M-Instruct": 22}
BATCHES = (16, 48, 144)
CLASSES: dict[str, Callable[[str], object]] = {
    "load_model": lambda name: fwh.load_model(name, "cpu"),
    "Hugging Face": lambda name: AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
}


PREAMBLE = (
    "System: You are a careful assistant at a public library. Answer each question in one or two "
    "plain sentences, say so when you are unsure, and never invent a title or an author. If a "
    "visitor asks about opening hours, send them to the front desk.\nUser:"
)
NEW_TOKENS, REPEATS = 32, 5


def random_pairs(count: int, words: int, start: str = "") -> pd.DataFrame:
    """Lists of random nouns, which agree only in `start` and in how each side ends."""
    stream, nouns = random.Random(0), [form for noun in NOUNS for form in noun]

    def text(ending: str) -> str:
        chosen = stream.choices(nouns, k=stream.randint(words // 2, words))
        return " ".join([start, *chosen, ending]).lstrip()

    return pd.DataFrame([{"a": text("is here"), "b": text("was here")} for _ in range(count)])


INPUTS: dict[str, Callable[[Any], fwh.Design]] = {
    "the grammar": lambda model: fwh.grammar(model),
    "prompts with one preamble": lambda model: fwh.read_pairs(
        random_pairs(80, 12, PREAMBLE), model
    ),
    "texts that share nothing": lambda model: fwh.read_pairs(random_pairs(300, 12), model),
}


def agreement() -> Rows:
    """The largest difference between any two classes, on the grammar."""
    yield ["model", "classes", "an entry of a direction", "an entry of the swap matrix"]
    for name, layer in MODELS.items():
        found = {}
        for load in CLASSES.values():
            if (kind := type(model := load(name)).__name__) not in found:
                study = fwh.Study(model, fwh.grammar(model), layer)
                directions = torch.cat([s.basis for s in study.encode().values()]).numpy()
                found[kind] = directions, study.swap().frame.to_numpy()
        pairs = list(combinations(found.values(), 2))
        gaps = [max(np.nanmax(abs(a[n] - b[n])) for a, b in pairs) for n in (0, 1)]
        yield [name, ", ".join(found), *(f"{gap:.0e}" for gap in gaps)]


def reading() -> Rows:
    """The peer sorts by length, takes its best batch size, and stops at the layer."""
    for name in MODELS:
        theirs = apart(each_input, name, "Hugging Face", careful_reading).value
        for kind in ("load_model", "Hugging Face"):
            ours = apart(each_input, name, kind, our_reading).value
            for texts, mine, peer in zip(INPUTS, ours, theirs, strict=True):
                np.testing.assert_allclose((mine.value * peer.value).sum(1), 1, atol=1e-3)
                yield versus(f"Reading {texts}, {name} by {kind}", "Hugging Face", mine, peer)


def each_input(name: str, kind: str, reader: Callable[[Any, fwh.Design, int], Job]) -> Job:
    model = CLASSES[kind](name)
    return lambda: [timed(reader(model, make(model), MODELS[name])) for make in INPUTS.values()]


def our_reading(model: Any, design: fwh.Design, layer: int) -> Job:
    study = fwh.Study
    return lambda: _comparable(study(model, design, layer).readings.x[:, 0])


def careful_reading(model: Any, design: fwh.Design, layer: int) -> Job:
    outputs = []

    def stop(module: object, args: object, output: Tensor) -> None:
        outputs.append(output)
        raise Done

    @torch.inference_mode()
    def read(rows: Tensor, size: int) -> Float[Tensor, "row d_model"]:
        found = []
        for part in rows.split(size):
            ends = design.positions[part, 0]
            with backend_of(model).blocks[layer].register_forward_hook(stop), suppress(Done):
                model.base_model(design.tokens[part, : ends.max() + 1], use_cache=False)
            found.append(outputs.pop()[torch.arange(len(part)), ends])
        return torch.cat(found)

    order = design.positions[:, 0].argsort(stable=True)
    sample = order[len(order) // 2 :][: max(BATCHES)]
    size = min(BATCHES, key=lambda size: timed(lambda: read(sample, size)).seconds)
    return lambda: _comparable(read(order, size)[order.argsort()])


def swaps() -> Rows:
    """Both sides start from fitted subspaces, and the activations that gave them."""
    for name in MODELS:
        ours, theirs = apart(swap_matrices, name).value
        np.testing.assert_allclose(ours.value, theirs.value, atol=2e-3)
        yield versus(f"Swap matrix, {name}", "a pass for each patch", ours, theirs)


def swap_matrices(name: str) -> Job:
    torch.set_grad_enabled(False)
    model = CLASSES["load_model"](name)
    study = fwh.Study(model, design := fwh.grammar(model), MODELS[name])
    writes = study.encode()

    def logits(rows: Tensor, factor: str = "", donor: Tensor | None = None) -> Tensor:
        found, order = [], design.positions[rows, 0].argsort()
        for part in order.split(48):
            where, hooks = design.positions[rows[part]], []
            if donor is not None:
                hooks = [patch(writes[factor], study.readings.x[donor[part]], positions=where)]
            tokens = design.tokens[rows[part], : where.max() + 1]
            output = model.run_with_hooks(tokens, fwd_hooks=hooks)
            found.append(output[torch.arange(len(part)), where[:, 0]])
        return torch.cat(found)[order.argsort()]

    def by_passes() -> list[float]:
        held_out, swaps = design.held_out.nonzero()[:, 0], []
        clean = logits(held_out)
        for key, factor in design.factors.items():
            base, donor = draw_pairs(design, key, True, study.pairs, study.seed)
            outputs = [clean[torch.searchsorted(held_out, rows)] for rows in (donor, base)]
            outputs.append(logits(base, key, donor))
            if factor.answers is not None:
                outputs = [output.gather(1, factor.answers[base]) for output in outputs]
            target, *others = (output.log_softmax(-1) for output in outputs)
            before, after = ((target.exp() * (target - other)).sum() for other in others)
            swaps.append(float(1 - after / before))
        return swaps

    return lambda: [timed(lambda: np.diag(study.swap(writes).frame)), timed(by_passes)]


def hooked_generation() -> Rows:
    """The best of several runs a side, taken in turn."""
    for name in MODELS:
        for kind in ("load_model", "Hugging Face"):
            hooked, bare = apart(generations, name, kind).value
            job = f"{NEW_TOKENS} steered tokens, {name} by {kind}"
            yield [
                job,
                f"{hooked.seconds:.3f} s",
                f"{bare.seconds:.3f} s unsteered",
                f"{hooked.seconds / bare.seconds - 1:+.1%}",
            ]


def generations(name: str, kind: str) -> Job:
    model = CLASSES[kind](name)
    design = fwh.read_pairs(random_pairs(24, 4), model)
    (direction,) = fwh.Study(model, design, MODELS[name]).encode().values()
    prompt = design.tokens[:1, : design.positions[0, 0] + 1]
    generate = partial(backend_of(model).generate, prompt, NEW_TOKENS)

    def run(steered: bool) -> None:
        with applied(model, steer(direction, by=0.1)) if steered else nullcontext():
            assert generate().shape[1] == prompt.shape[1] + NEW_TOKENS

    def job() -> list[Timing]:
        runs = [[timed(partial(run, each)) for each in (True, False)] for _ in range(REPEATS)]
        return list(map(min, zip(*runs, strict=True)))

    return job


def _comparable(x: Float[Tensor, "row d_model"]) -> np.ndarray:
    return torch.nn.functional.normalize(x - x.mean(1, keepdim=True)).numpy()
