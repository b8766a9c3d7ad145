"""Does steering change the tense of generated text, and what does it cost number agreement?

Prompts use the grammar's held-out words in shapes that no direction was fitted on. Each ends in a
subject, and the text is labelled by the first verb form that follows. The lists are model-written.
"""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import groupby, product
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

import fwh_mi as fwh
from benchmarks.language import LAYER, SITE, hugging_face, texts_of
from benchmarks.timing import Rows
from fwh_mi.data.grammar import BE, frames
from fwh_mi.data.lexicon import VERBS
from fwh_mi.hooks import applied, steer

NEW_TOKENS = 6
PRESENT = "is are has have does do can will says say goes go gets get comes come looks look"
PAST = "was were had did could would said went got came ran made told gave began fell stood sat"
PAST_OF = dict.fromkeys([*PRESENT.split(), *(f for v in VERBS for f in v[:2])], 0)
PAST_OF |= dict.fromkeys([*PAST.split(), *(verb.past for verb in VERBS)], 1)

Steering = Callable[[int], AbstractContextManager[Any]]  # Takes +1 for the past, -1 the present.


class Prompt(NamedTuple):
    past: int
    plural: int
    tokens: list[int]


@torch.no_grad()
def steering() -> Rows:
    from steering_vectors import train_steering_vector

    model, (plain, tokenizer) = fwh.load_model("gpt2", "cpu"), hugging_face()
    design, prompts = fwh.grammar(model), _prompts(model)
    study, texts = fwh.Study(model, design, LAYER), texts_of(model, design)
    writes, probe = study.encode(), study.decode()["tense"]
    pairs = [(texts[b], texts[a]) for a, b in design.sets("tense", held_out=False).tolist()]
    vector = train_steering_vector(plain, tokenizer, pairs, [LAYER], batch_size=48)
    noise = torch.randn(model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    length = float(writes["tense"].units.gain)

    def ours(subspace: fwh.Subspace, hold: Any = ()) -> Steering:
        return lambda sign: applied(model, steer(subspace, sign, hold=hold))

    methods: dict[str, Steering] = {
        "no steering": lambda sign: nullcontext(),
        "`steer(tense)`": ours(writes["tense"]),
        "`steer(tense, hold=number)`": ours(writes["tense"], writes["number"]),
        "steering-vectors": lambda sign: vector.apply(plain, multiplier=sign),
        "ridge probe, same length": ours(fwh.Subspace(probe.basis * length, SITE)),
        "random, same length": ours(fwh.Subspace(noise / noise.norm() * length, SITE)),
        "`steer(number)`, as a control": ours(writes["number"]),
    }
    generate = partial(model.generate, max_new_tokens=NEW_TOKENS, do_sample=False, verbose=False)
    theirs = partial(plain.generate, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)
    yield [f"{len(prompts)} prompts", "to past", "to present", "number right", "its probability"]
    for name, method in methods.items():
        run = (theirs, lambda t: plain(t).logits) if "vectors" in name else (generate, model)
        yield [name, *(f"{rate:.1%}" for rate in _rates(model, prompts, method, *run))]


def _prompts(model: Any) -> list[Prompt]:
    prompts = []
    held_out = [frame for frame in frames() if frame.held_out]
    for (n, frame), past, plural in product(enumerate(held_out), (0, 1), (0, 1)):
        verb = frame.verb.past if past else frame.verb.base if plural else frame.verb.third_person
        subject = frame.subject[plural]
        # In every other prompt a noun stands between subject and verb, to strain agreement.
        again = f"{subject} next to the {frame.other}" if n % 2 else subject
        text = f"In this story the {subject} {verb} the {frame.other}. The {again}"
        prompts.append(Prompt(past, plural, model.to_tokens(text)[0].tolist()))
    return sorted(prompts, key=_batch_of)


def _batch_of(prompt: Prompt) -> tuple[int, int]:
    return prompt.past, len(prompt.tokens)  # Equal lengths need no padding.


def _rates(
    model: Any,
    prompts: list[Prompt],
    method: Steering,
    generate: Callable[[Int[Tensor, "batch pos"]], Tensor],
    forward: Callable[[Int[Tensor, "batch pos"]], Tensor],
) -> list[float]:
    """Each prompt is steered to its other tense. Number is is/was against are/were."""
    be = torch.tensor([[model.to_single_token(f" {word}") for word in row] for row in BE])
    turned: tuple[list[bool], list[bool]] = ([], [])
    right = []
    for (past, length), batch in groupby(prompts, _batch_of):
        _, plurals, rows = zip(*batch, strict=True)
        with method(1 - 2 * past):
            logits, written = forward(torch.tensor(rows))[:, -1], generate(torch.tensor(rows))
        right += logits[:, be].logsumexp(-1).softmax(-1)[range(len(rows)), plurals].tolist()
        turned[past].extend(_is_past(t) == 1 - past for t in model.to_string(written[:, length:]))
    return [float(np.mean(flags)) for flags in (*turned, np.array(right) > 0.5, right)]


def _is_past(text: str) -> int | None:
    """None if no known verb form appears, which counts as a failure."""
    words = re.findall(r"[a-z]+?(?=n't|\b)", text.lower())
    labels = (PAST_OF.get(word, 1 if word.endswith("ed") else None) for word in words)
    return next((label for label in labels if label is not None), None)
