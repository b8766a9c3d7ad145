"""The sections that the toy's report and the language report have in common."""

import pandas as pd

from fwh_mi.report.page import Section
from fwh_mi.report.summaries import estimator_grid
from fwh_mi.results import AxesResults, Scores, ToyResults
from fwh_mi.scores import plots

ESTIMATOR_CAPTION = (
    "Means over factors, on held-out data. R² is that of a probe refitted inside the subspace. "
    "Overlap is the mean squared principal cosine between different factors' subspaces, and vs "
    "encode the same with the factor's default encode subspace. E1 is the change in R² when the "
    "subspaces are forced orthogonal. E4 off is the mean size of the change in other factors' R² "
    "when one is ablated. Swap is 1 if patching the subspace brings the donor's prediction and 0 "
    "if it does nothing. Collateral is what it moves in the other factors' predictions."
)


def estimators(found: dict[str, Scores], encode: str, heading: str = "Estimators") -> Section:
    return Section(heading, estimator_grid(found, encode), ESTIMATOR_CAPTION)


def matrices(results: ToyResults | AxesResults, names: list[str]) -> Section:
    shown = {results["encode"]: "encode", "ols": "decode", "ridge": "decode"}
    titles = {
        "overlap": "Overlap",
        "e4": "E4, frozen probe",
        "e4_refit": "E4, refitted probe",
        "swap": "Swap",
    }
    figure, grid = plots.panels(len(titles), len(shown), 3.3, 3.0)
    for row, (key, title) in zip(grid, titles.items(), strict=True):
        for axes, (name, role) in zip(row, shown.items(), strict=True):
            values = results["estimators"][name]["matrices"][key]
            image = plots.heatmap(axes, values, names, names, f"{title}\n{role}: {name}")
    figure.colorbar(image, ax=grid, shrink=0.25, aspect=25)
    return Section(
        "Encode beside decode",
        figure,
        "Each row of a matrix is the subspace that was ablated or patched, and each column the "
        "factor then read. A factored model shows a dark diagonal and nothing else. E4 is the fall "
        "in held-out R²: a frozen probe can lose a factor that a refitted one still finds. In the "
        "swap matrix the diagonal is swap and the rest is collateral; a pale diagonal means that "
        "the model does not use that subspace.",
    )


def steering(results: ToyResults | AxesResults) -> Section:
    figure, grid = plots.panels(1, 2, 4.4, 3.3)
    left, right = grid[0]
    for colour, (name, found) in zip(plots.COLOURS, results["steering"].items(), strict=False):
        frame = pd.DataFrame(found["curve"], columns=["factor", "strength", "effect", "collateral"])
        frame["collateral"] = frame["collateral"].astype(float).clip(lower=1e-5)
        for n, (_, curve) in enumerate(frame.groupby("factor")):
            style = {"color": colour, "marker": ".", "alpha": 0.7, "linewidth": 1}
            left.plot(curve["strength"], curve["effect"], label=None if n else name, **style)
            right.plot(curve["effect"], curve["collateral"], **style)
    left.axhline(1, color=plots.GREY, linewidth=0.8, linestyle=":")
    left.set(xscale="log", ylim=(-0.1, 2), xlabel="Strength", ylabel="Effect")
    right.set(xlim=(-0.1, 2), ylim=(8e-6, 30), xlabel="Effect", ylabel="Collateral")
    right.set_yscale("log")
    left.legend(frameon=False, fontsize=8)
    return Section(
        "Steering",
        figure,
        "Each line is one factor, steered towards a donor's value. At strength 1 every step is as "
        "long as the encode subspace's natural one. Effect 1 means that the factor's prediction "
        "went all the way. On the right, a lower line gives the same effect with less damage to "
        "the other factors' predictions (floored at 0.00001; empty if no other factor has one).",
    )
