"""From a design to a steering vector that is ready to use."""

import html
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import pandas as pd
lazy from matplotlib.figure import Figure

from fwh_mi.backends.protocol import Hook, Model
from fwh_mi.backends.registry import backend_of
from fwh_mi.data.design import Design
from fwh_mi.data.neutral import Neutral, neutral_texts
from fwh_mi.errors import InputError, require, require_range, require_type
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.hooks import steer
from fwh_mi.results import Tuned
from fwh_mi.scores.doses import advice, dose_figure
from fwh_mi.scores.tables import Plotted, Table
from fwh_mi.scores.tuning import BUDGET, default_layers, tuned
from fwh_mi.study import Study


@dataclass(frozen=True, repr=False, eq=False)
class Tuning(Plotted):
    """Each layer and strength that was tried. The title gives the recommendation."""

    results: Tuned
    directions: dict[int, Subspace]
    """By layer."""

    @property
    def hook(self) -> Hook:
        """The recommended setting, for `applied` or `export`. It is refused if there is none."""
        best = self.results["best"]
        if best is None or not best["works"]:
            raise InputError(self.title)
        return steer(self.directions[best["layer"]], best["by"])

    @property
    def samples(self) -> Table:
        """Greedy text after held-out prompts, without steering and at the best setting."""
        return Table("Sample generations", pd.DataFrame(self.results["samples"]))

    def plot(self) -> Figure:
        return dose_figure(self.results)

    def _repr_html_(self) -> str:
        return f"<p class='mathjax_ignore'>{html.escape(self.title)}</p>{super()._repr_html_()}"


def auditor(model: Model, design: Design, name: str, seed: int) -> Callable[[int], str]:
    """From a layer to the audit's verdict on the factor's direction there."""

    def verdict(layer: int) -> str:
        return Study(model, design, layer, seed=seed).audit({name: None})["verdict"][name, "given"]

    return verdict


def tune(
    model: Model,
    design: Design,
    factor: str | None = None,
    *,
    towards: str | None = None,
    layers: Iterable[int] | None = None,
    strengths: Iterable[float] | None = None,
    neutral: Neutral = None,
    budget: float = BUDGET,
    seed: int = 0,
) -> Tuning:
    """Try layers and strengths for steering a two-valued `factor`, and recommend one.

    The mean difference is added at every token. The effect is the shift in the log-odds of the side
    named by `towards`, by default side b. The damage is the KL on `neutral`: texts, a file with one
    a line, or by default built-in passages. The largest effect with KL within `budget` is chosen on
    half of the held-out data, and scored on the other half.

    `layers` defaults to twelve, evenly spaced. `strengths` are multiples of the mean difference; by
    default they are sought around the budget.

    `model` and `design` are as for `Study`, and `seed` picks the halves. The result is a table of
    all that was tried, with the recommended `hook`, `samples` of steered text and `plot()`.

        >>> tuning = tune(model, read_pairs("cheerful.jsonl", model))
        >>> export(tuning.hook, "cheerful.gguf")
    """
    require_type(design, Design, "a design from read_pairs or read_examples")
    names = ", ".join(design.factors)
    require(factor or len(design.factors) == 1, f"say which factor to steer: {names}")
    (name,) = design.names(factor)
    sides = [side.casefold() for side in design.factors[name].sides or ()]
    require(
        sides and design.text, f"tune steers a factor of texts that has two values, unlike {name!r}"
    )
    wanted = sides[1] if towards is None else str(towards).casefold()
    require(wanted in sides, f"towards is {towards!r}; give {' or '.join(sides)}")
    require_range("budget", budget, 1e-6, 100)
    strengths = None if strengths is None else list(map(float, strengths))
    for strength in strengths or ():
        require_range("a strength", strength, 1e-6, 10**6)
    texts, count = neutral_texts(neutral), backend_of(model).facts.layers
    directions = {}
    for study in Study.by_layer(
        model, design, seed=seed, layers=default_layers(count) if layers is None else layers
    ):
        if study.readings.evidence(name).found:
            directions[study.site.layer] = study.encode(factors=name)[name]
    require(directions, f"there is no evidence of {name!r} at these layers, so nothing to steer")
    audit, side = auditor(model, design, name, seed), sides.index(wanted)
    results = tuned(study.runner, directions, texts, audit, side, strengths, budget, seed)
    frame = pd.DataFrame(results["curve"]).set_index(["layer", "strength"])
    return Tuning(advice(results), frame, results, directions)
