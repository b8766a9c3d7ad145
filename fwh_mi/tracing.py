"""Following a factor through every layer and word."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from fwh_mi.backends.protocol import Model
from fwh_mi.backends.registry import backend_of
from fwh_mi.backends.runner import Runner
from fwh_mi.backends.state import differentiable
from fwh_mi.data.design import Design, require_design
from fwh_mi.errors import require_range
from fwh_mi.geometry.site import Site
from fwh_mi.results import Traced
from fwh_mi.scores.tables import Plotted
from fwh_mi.scores.tracing import traced
lazy from fwh_mi.scores.plots import trace_figure


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Plotted):
    """Indexed by factor, layer and column. See `trace` for the figures."""

    results: dict[str, Traced]

    def shown(self) -> pd.DataFrame:
        """The cells that were really patched; `frame` has them all."""
        patched = self.frame.dropna(subset="patched")
        return patched if len(patched) else self.frame

    def plot(self) -> Figure:

        return trace_figure(self.results)


def trace(
    model: Model,
    design: Design,
    factors: str | Iterable[str] | None = None,
    *,
    pairs: int = 32,
    words: int = 10,
    confirm: int = 8,
    seed: int = 0,
) -> Trace:
    """For each factor, or each of `factors`, a map over layers and words, on held-out `pairs`.

    The columns are the first word that differs, and up to `words` in all from the end of the text.
    `written` is the length of the mean difference, over that of the stream. `alignment` is its
    cosine with the readout. `estimate` is the share of the shift in log-odds that patching the
    whole vector there would bring, estimated from gradients. `patched` is the same from a real
    patch, for the `confirm` cells of largest estimate.

    `model` and `design` are as for `Study`, and `seed` picks the pairs. The result is a table with
    `plot()`.

        >>> trace(model, grammar(model), "number").plot()
    """
    backend = backend_of(model)
    require_design(design)
    require_range("pairs", pairs, 2, 1024)
    require_range("words", words, 1, 64)
    require_range("confirm", confirm, 0, 10**6)
    runner = Runner(backend, design, [Site.after(n) for n in range(backend.facts.layers + 1)])
    with differentiable(backend):
        names = design.names(factors)
        results = {n: traced(runner, n, pairs, words, confirm, seed) for n in names}
    frame = pd.concat({name: _frame(found) for name, found in results.items()}, names=["factor"])
    return Trace("Trace; estimate is from gradients, and patched from real patches", frame, results)


def _frame(found: Traced) -> pd.DataFrame:
    layers, columns = ["embed", *range(len(found["written"]) - 1)], range(len(found["words"]))
    index = pd.MultiIndex.from_product([layers, columns], names=["layer", "column"])
    figures = {key: np.ravel(cells) for key, cells in found.items() if key != "words"}  # type: ignore[call-overload]
    return pd.DataFrame({"word": found["words"] * len(layers), **figures}, index)
