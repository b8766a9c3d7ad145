"""The sections that the toy's report and the language report have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fwh_mi.report.page import Section
from fwh_mi.report.summaries import ESTIMATOR_KEY, discovery_grid, estimator_grid, recovery
from fwh_mi.report.terminal import Grid, number
from fwh_mi.results import Angles, AxesResults, Cells, Discovered, Scores, ToyResults
from fwh_mi.scores import plots
from fwh_mi.scores.causal import STRENGTHS


def estimators(found: dict[str, Scores], encode: str, heading: str = "Estimators") -> Section:
    return Section(
        heading,
        estimator_grid(found, encode),
        f"Means over factors, on held-out data. {ESTIMATOR_KEY}",
    )


def bars(groups: Sequence[str], series: Mapping[str, Sequence[float | None]]) -> Figure:
    """A bar of each series for each group, with its value written on it."""
    figure, grid = plots.panels(1, 1, max(8, 0.3 * len(groups) * len(series)), 3.2)
    axes, width = grid[0, 0], 0.8 / len(series)
    for n, (label, heights) in enumerate(series.items()):
        places = np.arange(len(groups)) + (n + 0.5) * width - 0.4
        drawn = axes.bar(places, np.nan_to_num(np.array(heights, float)), 0.95 * width, label=label)
        axes.bar_label(drawn, [number(height, 2) for height in heights], size=8)
    axes.set_xticks(range(len(groups)), groups)
    axes.margins(y=0.1)
    figure.legend(loc="outside lower center", ncols=len(series), frameon=False)
    return figure


def factor_styles(names: Sequence[object]) -> list[dict[str, Any]]:
    """A colour and a name for each factor's line, or one for all if there are too many."""
    if len(names) <= len(plots.COLOURS):
        return [{"label": plots.label(name)} for name in names]
    return [
        {"color": plots.COLOURS[0], "label": "each factor" * (n == 0)} for n in range(len(names))
    ]


def swaps(results: ToyResults | AxesResults, names: list[str]) -> Section:
    shown = {
        results["encode"]: "Where the model writes",
        "ols": "The ols probe",
        "ridge": "The ridge probe",
    }
    return Section(
        "Patching each subspace",
        heat_maps(
            {title: results["estimators"][k]["matrices"]["swap"] for k, title in shown.items()},
            names,
            "Patched",
        ),
        "Each row is the subspace that was patched from a donor, and each column the factor whose "
        "prediction was then read. The diagonal is swap, and the rest is collateral. A pale "
        "diagonal means that the model does not use that subspace.",
    )


def isolation(results: ToyResults | AxesResults, names: list[str]) -> Section:
    titles = {
        results["encode"]: "Where the model writes",
        "ols": "The ols probe",
        "ridge": "The ridge probe",
    }
    found = {title: results["estimators"][k]["matrices"] for k, title in titles.items()}
    shown = {title: each["isolation"] for title, each in found.items() if "isolation" in each}
    return Section(
        "Does a subspace hold another factor?",
        heat_maps(shown, names, "Patched"),
        "Each row is a subspace, patched from the donors of the column's factor. The figure is "
        "that factor's swap. Off the diagonal, 0 means that the subspace holds nothing of the "
        "other factor. The whole stream would score 1 everywhere, though it has no collateral.",
    )


def heat_maps(matrices: Mapping[str, Cells], names: list[str], rows: str) -> Figure:
    figure, grid = plots.panels(1, len(matrices), 3.4, 3.2)
    for axes, (title, values) in zip(grid.flat, matrices.items(), strict=True):
        image = plots.heatmap(axes, values, names, names, title)
    grid[0, 0].set_ylabel(rows)
    figure.colorbar(image, ax=grid, aspect=25, pad=0.02)
    return figure


def angles(found: Angles) -> Section:
    keys = ["write to probe", "probe to readout", "write to readout"]
    rows = [
        [str(row["index"]), probe, *(f"{row[key]:.0f}°" for key in keys)]
        for probe, each in found.items()
        for row in each
    ]
    return Section(
        "Write, probe and readout",
        Grid(["factor", "probe", *keys], rows),
        "The write is where the model puts a factor. The readout is what its later layers respond "
        "to, from gradients. A patch moves the prediction only as far as its subspace catches "
        "both, so a probe near 90° from the write cannot steer, however well it reads.",
    )


def discovery(found: Discovered) -> Section:
    return Section(
        "Factors found with no labels",
        discovery_grid(found),
        f"{recovery(found)} The search sees only the model and its inputs. Stability is a "
        "subspace's overlap with itself, found anew in each half of the inputs."
        + " Each known factor is matched to one found subspace." * bool(found["overlap"])
        + " The texts are those at the two ends of its first direction." * bool(found["ends"]),
    )


def steering(results: ToyResults | AxesResults) -> Section:
    curves = results["steering"]
    figure, grid = plots.panels(1, len(curves), 3.3, 3.3)
    for axes, (name, found) in zip(grid.flat, curves.items(), strict=True):
        frame = pd.DataFrame(found["curve"])
        factors = dict(list(frame.groupby("factor", sort=False)))
        for style, curve in zip(factor_styles(list(factors)), factors.values(), strict=True):
            axes.plot(curve["strength"], curve["effect"].astype(float), ".-", linewidth=1, **style)
        spilt = pd.Series(found["collateral_half_way"], dtype=float).mean()
        title = "Where the model writes" if name == "encode" else f"The {name} probe"
        axes.set_title(
            title + f"\ncollateral at effect 0.5: {spilt:.3f}" * pd.notna(spilt), size=10
        )
        axes.axhline(1, color=plots.GREY, linewidth=0.8, linestyle=":")
        axes.sharey(grid[0, 0])
        axes.autoscale(axis="y")  # Sharing takes the first panel's limits, which may be too tight.
        axes.set(xscale="log", xlabel="Strength", ylabel="Effect")
        axes.set_xticks(STRENGTHS, [f"{strength:g}" for strength in STRENGTHS])
        axes.minorticks_off()
    figure.legend(
        *grid[0, 0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=4,
        frameon=False,
        fontsize=8,
    )
    return Section(
        "Steering",
        figure,
        "Each factor is steered towards a donor's value. At strength 1 every step is as long as "
        "the model's own change. Effect 1 (dotted) means that the prediction went all the way. "
        "Collateral is averaged over the factors that get half of the way."
        + " For two responses to one prompt, the effect is the shift in their log-odds."
        * ("axes" in results),
    )
