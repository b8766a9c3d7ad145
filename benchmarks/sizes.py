"""Seconds for each public call, on inputs that nothing was tuned to."""

from collections.abc import Callable
from typing import Any

import fwh_mi as fwh
from benchmarks.backends import random_pairs
from benchmarks.language import LAYER
from benchmarks.timing import Job, Rows, apart, timed
from fwh_mi.settings import Training
from fwh_mi.toys.build import build_model
from fwh_mi.toys.trainer import ROUND, Trainer

CALLS = ("encode", "decode", "e1", "e4", "swap", "audit", "steering", "ridge_path")
CIRCUITS = ("readout", "lever", "writers")
PEAKS = ("MB: Study", "MB: scores", "MB: readout to trace")
TOYS = {
    "3 factors": (3, {}),
    "7 factors": (7, {}),
    "24 factors": (24, {}),
    "5 factors, width 512": (5, {"d_model": 512}),
    "5 factors, context 64": (5, {"context": 64}),
}
PAIRS = {"1,000 pairs": (1000, 4), "10,000 pairs": (10_000, 4), "24 pairs, 300 words": (24, 300)}


def calls() -> Rows:
    yield ["input", f"{ROUND} steps", "design", "Study", *CALLS, *CIRCUITS, "trace", *PEAKS]
    for prepare, inputs in ((toy, TOYS), (pairs, PAIRS)):
        for name, arguments in inputs.items():
            yield [name, *apart(prepare, *arguments).value]


def toy(factors: int, changes: dict[str, Any]) -> Job:
    world, settings = fwh.World.standard(factors), Training(**changes)
    trainer = Trainer(world, settings, "cpu")
    return lambda: [
        f"{timed(trainer.advance).seconds:.1f}",
        *_study(
            build_model(world, settings, trainer.model.state_dict()),
            lambda: world.vary_one(length=settings.context),
            None,
        ),
    ]


def pairs(count: int, words: int) -> Job:
    model, frame = fwh.load_model("gpt2", "cpu"), random_pairs(count, words)
    return lambda: ["", *_study(model, lambda: fwh.read_pairs(frame, model), LAYER)]


def _study(model: Any, make_design: Callable[[], fwh.Design], layer: int | None) -> list[str]:
    design = timed(make_design)
    study = timed(lambda: fwh.Study(model, design.value, layer))
    runs = [design, study, *(timed(getattr(study.value, call)) for call in CALLS)]
    circuits = [timed(getattr(study.value, call)) for call in CIRCUITS]
    circuits.append(timed(lambda: fwh.trace(model, design.value, study.value.factors[:1])))
    peaks = study.peak, *(max(run.peak for run in part) for part in (runs[2:], circuits))
    runs += circuits
    return [*(f"{run.seconds:.1f}" for run in runs), *(f"{peak / 1e6:,.0f}" for peak in peaks)]
