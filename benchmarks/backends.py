"""The same study through each class of model, and each route beside a careful plain call."""

from collections.abc import Callable
from contextlib import suppress
from itertools import combinations

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformers import AutoModelForCausalLM

import fwh_mi as fwh
from benchmarks.timing import Job, Rows, apart, timed, versus
from fwh_mi.backends import fused
from fwh_mi.backends.plain import Done
from fwh_mi.backends.registry import backend_of

MODELS = {"gpt2": 9, "EleutherAI/pythia-70m": 4, "HuggingFaceTB/SmolLM2-135M-Instruct": 22}
BATCHES = (16, 48, 144)
CLASSES: dict[str, Callable[[str], object]] = {
    "load_model": lambda name: fwh.load_model(name, "cpu"),
    "TransformerBridge": lambda name: fwh.load_model(name, "cpu", revision="main"),
    "Hugging Face": lambda name: AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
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
        theirs = apart(careful_reading, name)
        for kind in ("load_model", "Hugging Face"):
            ours = apart(our_reading, name, kind)
            np.testing.assert_allclose((ours.value * theirs.value).sum(1), 1, atol=1e-3)
            yield versus(f"Reading the grammar, {name} by {kind}", "Hugging Face", ours, theirs)


def fused_blocks() -> Rows:
    """Whether the hand-written blocks earn their place beside a HookedTransformer's own."""
    for name in list(MODELS)[:2]:
        ours, own = (apart(our_reading, name, "load_model", allowed) for allowed in (True, False))
        yield versus(f"Reading the grammar, {name}, fused", "its own modules, shared", ours, own)


def our_reading(name: str, kind: str, may_fuse: bool = True) -> Job:
    model = CLASSES[kind](name)
    design, study = fwh.grammar(model), fwh.Study
    if not may_fuse:
        fused.is_plain = lambda model: False
    return lambda: _comparable(study(model, design, MODELS[name]).readings.x[:, 0])


def careful_reading(name: str) -> Job:
    model = CLASSES["Hugging Face"](name)
    design, outputs = fwh.grammar(model), []

    def stop(module: object, args: object, output: Tensor) -> None:
        outputs.append(output)
        raise Done

    @torch.inference_mode()
    def read(rows: Tensor, size: int) -> Float[Tensor, "row d_model"]:
        found = []
        for part in rows.split(size):
            ends = design.positions[part, 0]
            with suppress(Done):
                model.base_model(design.tokens[part, : ends.max() + 1], use_cache=False)
            found.append(outputs.pop()[torch.arange(len(part)), ends])
        return torch.cat(found)

    backend_of(model).blocks[MODELS[name]].register_forward_hook(stop)
    order = design.positions[:, 0].argsort(stable=True)
    sample = order[len(order) // 2 :][: 2 * max(BATCHES)]
    size = min(BATCHES, key=lambda size: timed(lambda: read(sample, size)).seconds)
    return lambda: _comparable(read(order, size)[order.argsort()])


def _comparable(x: Float[Tensor, "row d_model"]) -> np.ndarray:
    return torch.nn.functional.normalize(x - x.mean(1, keepdim=True)).numpy()
