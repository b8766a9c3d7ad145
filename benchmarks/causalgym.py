"""CausalGym (Arora, Jurafsky and Potts 2024) on pythia-70m: the lever beside DAS.

    python -m benchmarks causalgym FILE [TASK ...]

FILE is CausalGym's JSON of templates. Ours run on every task, and DAS on those that are named. As
published, 200 pairs fit and 50 unseen ones score, each in both orders. One direction is patched at
a region's last token, and odds is the mean shift in log-odds at the best region, averaged over
layers. Selectivity is that figure less the same for a control whose answers are " dog" and " give".
"""

import json
import random
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import fwh_mi as fwh
from benchmarks.timing import Rows
from fwh_mi.backends.registry import backend_of
from fwh_mi.backends.runner import Runner
from fwh_mi.backends.state import evaluating
from fwh_mi.geometry.edit import replacement
from fwh_mi.scores import levers
from fwh_mi.scores.batch import Pairs
from fwh_mi.scores.bench import Bench, Trial
from fwh_mi.scores.causal import replaced
from fwh_mi.scores.patching import Some, moved_to, read_some
from fwh_mi.scores.tracing import Sweep

MODEL, NAME = "EleutherAI/pythia-70m", "label"
FIT, SCORE, CONTROL = 200, 50, (" dog", " give")
# The lever's step length was fixed on these, and on no others.
SETTINGS_FROM = ("agr_sv_num_pp", "npi_any_subj-relc", "filler_gap_obj")
METHODS = ("whole vector", "mean difference", "probe", "DAS", "closed form", "lever")
DAS_STEPS, DAS_BATCH, DAS_RATE = 100, 4, 0.005


def causalgym(file: str, *with_das: str) -> Rows:
    tasks = json.loads(Path(file).read_text("utf-8"))
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    yield [
        "task",
        *(f"{m}: odds, selectivity" for m in METHODS),
        "CPU seconds: DAS, closed form, lever",
    ]
    for name in [*with_das, *(name for name in tasks if name not in with_das)]:
        yield [name, *task_row(model, tasks[name], name in with_das)]


def task_row(model: Any, task: dict[str, Any], das: bool) -> list[str]:
    design, control, regions = designs(task)
    (odds, seconds), (chance, _) = (scores(model, d, regions, das) for d in (design, control))
    cells = [
        f"{odds[m].max(1).mean():.2f}, {(odds[m].max(1) - chance[m].max(1)).mean():.2f}"
        if m in odds
        else ""
        for m in METHODS
    ]
    seconds["lever"] += seconds["closed form"]
    return [*cells, ", ".join(f"{seconds[m]:.1f}" for m in METHODS[3:] if m in odds)]


def designs(task: dict[str, Any]) -> tuple[fwh.Design, fwh.Design, Int[Tensor, "row region"]]:
    """The task and its control, and each region's last token from the first that differs on."""
    tokenizer, stream, pairs = AutoTokenizer.from_pretrained(MODEL), random.Random(0), []
    while len(pairs) < FIT + SCORE:
        pair = _draw(task, stream)
        if len(pairs) < FIT or pair[0] not in (texts for texts, _ in pairs[:FIT]):
            pairs.append(pair)
    rows, ends, answers = [], [], []
    for texts, labels in pairs:
        for pieces in texts:
            spelt = [tokenizer.encode("".join(pieces[: n + 1])) for n in range(len(pieces))]
            rows.append(torch.tensor([tokenizer.eos_token_id, *spelt[-1]]))
            ends.append(list(map(len, spelt)))
            answers.append([tokenizer.encode(label)[0] for label in labels])
    start = min(n for (a, b), _ in pairs for n in range(len(a)) if a[n] != b[n])
    regions, numbers = torch.tensor(ends)[:, start:], torch.arange(len(rows))
    factor = fwh.Factor(
        (numbers % 2).float().view(-1, 1, 1), numbers.view(-1, 2), answers=torch.tensor(answers)
    )
    design = fwh.Design(
        pad_sequence(rows, True), regions[:, -1:], numbers // 2, numbers >= 2 * FIT, {NAME: factor}
    )
    arbitrary = torch.tensor([tokenizer.encode(word)[0] for word in CONTROL]).expand(len(rows), 2)
    return design, replace(design, factors={NAME: replace(factor, answers=arbitrary)}), regions


def _draw(task: dict[str, Any], stream: random.Random) -> tuple[list[list[str]], list[str]]:
    """Each side's regions, and each side's answer."""
    types, draws = sorted(task["labels"]), dict[str, float]()

    def word(variable: str, kind: str) -> str:
        options = task["variables"][variable]
        shared = variable.partition(".")[0]  # x.1 and x.2 share a draw.
        if isinstance(options, dict):
            options, shared = options[kind], kind
        return options[int(draws.setdefault(shared, stream.random()) * len(options))]

    pieces = re.findall(r" ?\{[^}]*\}|[^{]+?(?= ?\{|$)", stream.choice(task["templates"]))
    texts = [
        [re.sub(r"\{(.*)\}", lambda m, k=kind: word(m[1], k), p) for p in pieces] for kind in types
    ]
    form, space = stream.random(), " " * task["result_prepend_space"]
    return texts, [space + task["labels"][k][int(form * len(task["labels"][k]))] for k in types]


def scores(
    model: Any, design: fwh.Design, regions: Int[Tensor, "row region"], das: bool
) -> tuple[dict[str, np.ndarray], Counter[str]]:
    """Each method's odds by layer and region, and the seconds that it took to fit them all."""
    backend, seconds = backend_of(model), Counter[str]()
    sites = [fwh.Site.after(n + 1) for n in range(backend.facts.layers)]
    runner, fitting = Runner(backend, design, sites), design.sets(NAME, False)
    fit, test = (
        Pairs(s.flatten(), s.flip(1).flatten()) for s in (fitting, design.sets(NAME, True))
    )
    odds = {m: np.zeros((len(sites), regions.shape[1])) for m in METHODS if das or m != "DAS"}

    @contextmanager
    def timing(method: str) -> Iterator[None]:
        start = time.process_time()
        yield
        seconds[method] += time.process_time() - start

    with timing("closed form"):
        sweep = Sweep(runner, NAME, fitting, regions[fitting], blends=[0])
    for region, places in enumerate(regions.T):
        moved, last = moved_to(design, NAME, places), region == regions.shape[1] - 1
        live = sites if last else sites[:-1]  # Nothing follows the last block but the head.
        bench, batch = Bench(runner, live[0].depth, {NAME: test}, moved), None
        for held in read_some(runner, moved, torch.cat(test), live):
            layer = held.site.layer
            x, found = sweep.x[layer + 1, :, :, region], sweep.at(layer + 1, region)
            probe = LogisticRegression(max_iter=200).fit(x.flatten(0, 1), [0, 1] * FIT)
            vectors = {"mean difference": found.writes(), "probe": torch.tensor(probe.coef_.T)}
            with timing("closed form"):
                vectors["closed form"] = found.lever(1)
            with timing("lever"), evaluating(backend):
                known = Some(held.site, fit.base, x.flatten(0, 1)[:, None])
                batch = batch or levers.fitting_batch(runner, known, NAME, 2 * FIT, 0, moved)
                vectors["lever"] = levers.refined(batch, known, vectors["closed form"], 0)
            if das:
                with timing("DAS"):
                    vectors["DAS"] = _das(model, design, places, layer, fit)
            trials = [replaced(held, NAME), *(_patch(held, v) for v in vectors.values())]
            for method, gain in zip([METHODS[0], *vectors], bench.gains(held, trials), strict=True):
                odds[method][layer, region] = gain.mean()
    return odds, seconds


def _patch(held: Some, vector: Float[Tensor, "d_model 1"]) -> Trial:
    if not vector.any():
        return Trial(NAME, lambda pairs: lambda x: x)
    return Trial(NAME, lambda p: replacement(fwh.Subspace(vector, held.site), held.raw(p.donor)))


@torch.enable_grad()
def _das(
    model: Any, design: fwh.Design, places: Int[Tensor, " row"], layer: int, pairs: Pairs
) -> Float[Tensor, "d_model 1"]:
    """pyvene's, by the published recipe. It is spared the logits of all but the last token."""
    import pyvene

    torch.manual_seed(0)
    kind = pyvene.LowRankRotatedSpaceIntervention
    where = {"layer": layer, "component": "block_output", "low_rank_dimension": 1}
    das = pyvene.IntervenableModel([where | {"intervention_type": kind}], model.base_model)
    (intervention,) = das.interventions.values()
    optimiser = torch.optim.Adam(intervention.parameters(), DAS_RATE)
    schedule = get_linear_schedule_with_warmup(optimiser, DAS_STEPS // 10, DAS_STEPS)
    answers, ends = design.factors[NAME].answers, design.scored_at
    for chosen in torch.randperm(len(pairs.base)).split(DAS_BATCH)[:DAS_STEPS]:
        base, donor = pairs.base[chosen], pairs.donor[chosen]
        given = [{"input_ids": design.tokens[r, : ends[r].max() + 1]} for r in (base, donor)]
        spots = tuple([places[rows, None].tolist()] for rows in (donor, base))
        final = das(given[0], given[1:], {"sources->base": spots})[1].last_hidden_state
        logits = model.get_output_embeddings()(final[range(len(base)), ends[base]])
        optimiser.zero_grad()
        cross_entropy(logits, answers[base, donor % 2]).backward()
        optimiser.step()
        schedule.step()
    return intervention.rotate_layer.weight.detach()
