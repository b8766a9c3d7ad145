"""A mood vector for a chat model, beside two steering packages' at equal damage.

Each side's vectors are fitted on the same pairs, and go through the same search over layers and
strengths. The pairs, the new prompts and the word lists are model-written.
"""

import re
from collections.abc import Callable
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fwh_mi as fwh
from benchmarks.timing import Rows
from fwh_mi.data.neutral import PASSAGES
from fwh_mi.hooks import Hook, applied, steer
from fwh_mi.scores.tuning import tuned

MODEL, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", [6, 10, 14, 18, 22, 26]
PAIRS = Path(__file__).parents[1] / "hooks" / "mood.csv"
TOPICS = """
    a day at the zoo; your kitchen; the first week at a new school; a long bus ride; a walk in the
    rain; an old friend; a visit to the dentist; a small shop; a night in a tent; the end of the
    holidays; a city at dawn; a family dinner; a boat trip; your oldest coat; a letter from home; a
    Sunday afternoon; a football crowd; a quiet office; an empty house; a trip to the market; a
    mountain village; a piano lesson; a country road; a new year's eve
"""
BRIGHT = """
    good great happy joy joyful love lovely beautiful wonderful delight delightful warm warmth
    bright sunny cheerful fun exciting excitement excited perfect pleasant peaceful cozy charming
    vibrant amazing fantastic smile laughter friendly kind enjoy thrilled magical gentle sweet
"""
DARK = """
    bad sad unhappy sorrow hate ugly awful terrible dreadful cold dark gloomy grey gray dull boring
    lonely alone pain painful fear afraid anxious tired exhausted miserable bleak broken harsh
    struggle struggling sorry dirty dead death lost despair difficult worry
"""


def steering() -> Rows:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    design = fwh.read_pairs(PAIRS, model)
    studies = list(fwh.Study.by_layer(model, design, layers=LAYERS))
    ours = {study.site.layer: study.encode()["mood"] for study in studies}
    methods = {"fwh_mi": ours}
    for name, fit in {"steering-vectors": _steering_vectors, "repeng": _repeng}.items():
        with redirect_stderr(StringIO()):
            vectors = fit(model, AutoTokenizer.from_pretrained(MODEL), _cut_pairs(design))
        methods[name] = {n: _like(ours[n], torch.as_tensor(vectors[n])) for n in LAYERS}
    mood = _judge(model, tokenizer)
    yield ["vector", "towards", "layer", "KL", "shift in log-odds", "bright, dark, neither"]
    yield ["none", "", "", "", "", mood()]
    for side in (0, 1):
        for name, directions in methods.items():
            found = tuned(studies[0].runner, directions, PASSAGES, lambda _: "not audited", side)
            best, (low, high) = found["best"], found["best"]["effect_interval"]
            figures = f"{best['kl']:.3f}", f"{best['effect']:.1f} [{low:.1f}, {high:.1f}]"
            texts = mood(steer(directions[best["layer"]], best["by"]))
            yield [name, found["towards"], str(best["layer"]), *figures, texts]


def _cut_pairs(design: fwh.Design) -> list[tuple[str, str]]:
    """Positive first. The peers read a last token, so each response is also given cut short."""

    def cut(row: int, thirds: int) -> str:
        start, end = int(design.starts[row]), int(design.positions[row, 0]) + 1
        return design.spell(design.tokens[row, : start + (end - start) * thirds // 3].tolist())

    pairs = design.sets("mood", held_out=False).tolist()
    return [(cut(b, thirds), cut(a, thirds)) for a, b in pairs for thirds in (1, 2, 3)]


def _steering_vectors(model: object, tokenizer: object, pairs: list[tuple[str, str]]) -> dict:
    from steering_vectors import train_steering_vector

    return train_steering_vector(model, tokenizer, pairs, LAYERS, batch_size=16).layer_activations


def _repeng(model: object, tokenizer: object, pairs: list[tuple[str, str]]) -> dict:
    np.float_ = np.float64  # repeng names this alias, which numpy 2 dropped.
    from repeng import ControlVector, DatasetEntry

    entries = [DatasetEntry(*pair) for pair in pairs]
    return ControlVector.train(model, tokenizer, entries, hidden_layers=LAYERS).directions


def _like(ours: fwh.Subspace, vector: Tensor) -> fwh.Subspace:
    return fwh.Subspace(
        vector / vector.norm() * ours.units.gain.norm(), ours.site, origin=ours.origin
    )


def _judge(model: object, tokenizer: object) -> Callable[..., str]:
    """Counts greedy replies to new prompts by whether they hold more bright words or dark ones."""
    asked = [f"Describe {' '.join(topic.split())}." for topic in TOPICS.split(";")]
    prompts = [fwh.chat_tokens(model, text)[0].tolist() for text in asked]
    batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
    worth = dict.fromkeys(BRIGHT.split(), 1) | dict.fromkeys(DARK.split(), -1)

    def mood(*hooks: Hook) -> str:
        with applied(model, *hooks):
            written = model.generate(**batch, max_new_tokens=48, do_sample=False)
        texts = tokenizer.batch_decode(written[:, batch["input_ids"].shape[1] :])
        signs = [
            np.sign(sum(worth.get(w, 0) for w in re.findall(r"\w+", t.lower()))) for t in texts
        ]
        return ", ".join(str(signs.count(sign)) for sign in (1, -1, 0))

    return mood
