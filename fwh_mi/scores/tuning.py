"""Choosing a layer and a strength to steer at, and scoring that choice on other data."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby, takewhile

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.backends.runner import Runner
from fwh_mi.backends.state import device_of, measuring
from fwh_mi.data.design import Design, Reader
from fwh_mi.data.layout import encode
from fwh_mi.errors import require
from fwh_mi.estimators import resampling
from fwh_mi.geometry.edit import steering
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.hooks import steer
from fwh_mi.hooks.attaching import attached
from fwh_mi.results import Dose, Generation, Recommended, Tuned
from fwh_mi.scores.dosing import Behaviour, Damage, Harm, Question, questions
from fwh_mi.scores.verdicts import REJECTED

BUDGET = 0.1  # KL on neutral text, in nats per token.
AIMS = (0.25, 0.9, 3)  # Multiples of the budget, at which strengths are sought.
MOST_LAYERS, MOST_STRENGTH = 12, 64
PAIRS = (16, 64)  # The most that choose, and that score.
NEUTRAL_TEXTS, NEUTRAL_TOKENS = 32, 48
CONTROLS, SAMPLES, SAMPLE_TOKENS = 5, 4, 32


def default_layers(count: int) -> list[int]:
    """Evenly spaced. Not layer 0, to which llama.cpp cannot add a vector."""
    return (
        torch.linspace(min(1, count - 1), count - 1, MOST_LAYERS).round().long().unique().tolist()
    )


@torch.no_grad()
def tuned(
    runner: Runner,
    directions: Mapping[int, Subspace],
    neutral: Sequence[str],
    audit: Callable[[int], str],
    side: int = 1,
    strengths: Sequence[float] | None = None,
    budget: float = BUDGET,
    seed: int = 0,
) -> Tuned:
    """`directions` has one factor's at each layer to try. It is steered towards `side`.

    `audit` gives the verdict on the direction at a layer.
    """
    design, sign = runner.design, 2 * side - 1
    name, depth = str(next(iter(directions.values())).origin.factor), min(directions) + 1
    split = halves(design, name, seed)
    require(split, f"{name!r} has too few held-out groups to choose on some and score on others")
    choosing, scoring = split
    assert design.reader is not None
    texts = _neutral_tokens(design.reader, neutral, seed)

    def vector(layer: int, strength: float) -> Float[Tensor, " d_model"]:
        return steering(directions[layer], torch.tensor([sign * strength])).affine().bias.float()

    curve = list[Dose]()
    with measuring(runner.backend):
        behaviour = Behaviour(runner, questions(design, name, choosing, side), depth)
        harm = Harm(runner, texts[::2], depth)
        for layer, found in directions.items():

            def damage(strength: float, layer: int = layer) -> Damage:
                return harm(directions[layer].site, vector(layer, strength))

            tried = (
                {s: damage(s) for s in strengths} if strengths else dict(_sought(damage, budget))
            )
            for strength, (kl, loss) in sorted(tried.items()):
                effect = float(behaviour(found.site, vector(layer, strength)).mean())
                curve.append(Dose(layer=layer, strength=strength, effect=effect, kl=kl, loss=loss))
        towards = (design.factors[name].sides or "ab")[side]
        result = Tuned(towards=towards, budget=budget, curve=curve, best=None, samples=[])
    allowed = sorted((d for d in curve if d["kl"] <= budget), key=lambda d: -d["effect"])
    if not allowed:
        return result

    @cache
    def verdict(layer: int) -> str:
        confound = directions[layer].origin.confound
        return f"confounded: it is mostly {confound}" if confound else audit(layer)

    best = next((d for d in allowed if not verdict(d["layer"]).startswith(REJECTED)), allowed[0])
    with measuring(runner.backend):
        layer, strength = best["layer"], best["strength"]
        site, step = directions[layer].site, vector(layer, strength)
        asked = questions(design, name, scoring, side)
        behaviour = Behaviour(runner, asked, site.depth)
        shifts, groups = behaviour(site, step), design.groups[scoring[:, 0]]
        low, high = resampling.mean_interval(shifts, groups)
        noise = torch.randn(CONTROLS, len(step), generator=torch.Generator().manual_seed(seed))
        chance = max(abs(float(behaviour(site, n * step.norm() / n.norm()).mean())) for n in noise)
        kl, loss = Harm(runner, texts[1::2], site.depth)(site, step)
        effect = float(shifts.mean())
        result["best"] = Recommended(
            layer=layer,
            strength=strength,
            effect=effect,
            kl=kl,
            loss=loss,
            by=sign * strength,
            effect_interval=(low, high),
            random=chance,
            verdict=verdict(layer),
            works=low > 0 and effect > chance and not verdict(layer).startswith(REJECTED),
        )
        result["samples"] = list(
            _samples(
                runner, _prompts(design, asked, scoring, side), directions[layer], sign * strength
            )
        )
    return result


def halves(design: Design, name: str, seed: int) -> list[Int[Tensor, "_n 2"]]:
    """Held-out pairs to choose on and to score on, with no group in both; none if too few."""
    pairs = design.sets(name, held_out=True)
    pairs = pairs[torch.randperm(len(pairs), generator=torch.Generator().manual_seed(seed))]
    half = design.groups[pairs].unique(return_inverse=True)[1] % 2
    found = [pairs[(half == 1 - n).all(1)][:most] for n, most in enumerate(PAIRS)]
    return found if all(len(design.groups[each[:, 0]].unique()) > 1 for each in found) else []


def _neutral_tokens(reader: Reader, texts: Sequence[str], seed: int) -> list[list[int]]:
    chosen = random.Random(seed).sample(texts, min(len(texts), NEUTRAL_TEXTS))
    rows = [row[: min(NEUTRAL_TOKENS, reader.context)] for row in encode(reader, chosen)]
    require(min(map(len, rows)) > 2, "a neutral text is too short; each needs three tokens or more")
    return rows


def _sought(damage: Callable[[float], Damage], budget: float) -> Iterator[tuple[float, Damage]]:
    """The natural step, and strengths whose KL is near each of `AIMS`.

    KL grows as a power of the strength: the square at first, and then as the last two tries show.
    """
    strength, power, last = 1.0, 2.0, damage(1.0)
    seen = {strength: last.kl}
    yield strength, last
    for aim in AIMS:
        for _ in range(3):
            ratio = (aim * budget / max(last.kl, 1e-9)) ** (1 / power)
            wanted = float(f"{min(strength * ratio, MOST_STRENGTH):.3g}")
            near = [kl for s, kl in seen.items() if abs(math.log(wanted / s)) < 0.1]
            if wanted in seen or min(near, default=math.inf) <= budget:
                break
            found = damage(wanted)
            slope = math.log(max(found.kl, 1e-9) / max(last.kl, 1e-9)) / math.log(wanted / strength)
            strength, power, last = wanted, min(max(slope, 1), 4), found
            seen[strength] = last.kl
            yield strength, last
            if aim > 1 or last.kl <= budget:  # Otherwise it overshot, and is tried again.
                break


def _prompts(
    design: Design, asked: Sequence[Question], pairs: Int[Tensor, "n 2"], side: int
) -> list[list[int]]:
    """A few different texts, of as few lengths as can be. A chat's stop before the response."""
    texts = [question.text for question in asked]
    if design.replies is not None and (design.replies[pairs] > design.bos).all():
        texts = [design.tokens[row, : design.replies[row]].tolist() for row in pairs[:, 1 - side]]
    different = list(map(list, dict.fromkeys(map(tuple, texts))))
    counts = Counter(map(len, different))
    return sorted(different, key=lambda text: (-counts[len(text)], len(text)))[:SAMPLES]


def _samples(
    runner: Runner, prompts: Sequence[list[int]], direction: Subspace, by: float
) -> Iterator[Generation]:
    backend, design = runner.backend, runner.design
    end = design.reader and design.reader.tokenizer.eos_token_id
    preamble = int((design.tokens == design.tokens[0]).all(0).cumprod(0).sum())
    preamble = preamble if preamble > 8 else design.bos  # A long one, as in a chat, is not shown.
    for length, alike in groupby(prompts, len):  # One length needs no padding.
        batch = list(alike)
        tokens = torch.tensor(batch * 2, device=device_of(backend))
        room = max(1, min(SAMPLE_TOKENS, backend.facts.context - length))
        with attached(backend, [steer(direction, [[0.0]] * len(batch) + [[by]] * len(batch))]):
            new = backend.generate(tokens, room)[:, length:].tolist()
        texts = [design.spell(list(takewhile(lambda t: t != end, row))) for row in new]
        for n, prompt in enumerate(batch):
            shown = "…" * (preamble > design.bos) + design.spell(prompt[preamble:])
            yield Generation(prompt=shown, unsteered=texts[n], steered=texts[len(batch) + n])
