"""The toy study's report."""

from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
from matplotlib.patches import Circle, Patch, Polygon

from fwh_mi.report import shared
from fwh_mi.report.page import Section, write_page
from fwh_mi.report.summaries import toy_summary
from fwh_mi.report.terminal import Grid, number
from fwh_mi.results import Beliefs, ToyResults
from fwh_mi.scores import plots

TRIANGLE = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])


def write_toy_report(folder: Path, results: ToyResults, beliefs: dict[str, Beliefs]) -> None:
    summary, encode = toy_summary(results), results["encode"]
    settings = {**results["settings"], **results["training"]["recipe"]}
    scales = cast(dict[str, float], settings["initial scales"]).items()
    settings["initial scales"] = " and ".join(f"{scale:.2g} ({name})" for name, scale in scales)
    settings["step budget"] = settings.pop("steps")
    recipe = "Trained with " + ", ".join(f"{k} {v}" for k, v in settings.items() if v is not None)
    sections = [
        _contrast(results),
        shared.estimators(results["estimators"], encode),
        _training(results),
        _variance(results),
        _beliefs(results, beliefs),
        shared.swaps(results, results["world"]["factors"]),
        shared.isolation(results, results["world"]["factors"]),
        _ablation(results),
        shared.angles(results["angles"]),
        *([_writers(results)] if results["writers"] else []),
        shared.discovery(results["discovery"]),
        _ridge_path(results),
        shared.steering(results),
        _factors(results),
        shared.estimators(results["untrained"]["estimators"], encode, "The untrained control"),
    ]
    write_page(folder, summary._replace(facts=[*summary.facts, f"{recipe}."]), sections)


def _contrast(results: ToyResults) -> Section:
    found = results["estimators"]
    kinds = {"ols": "a probe", "ridge": "a probe", "pattern": "ridge, repaired"}
    bars = {
        "Reads the factor: R²": [scores["r2"] for scores in found.values()],
        "Moves the prediction: swap": [scores["swap"] for scores in found.values()],
    }
    return Section(
        "Reading against writing",
        shared.bars([f"{name}\n({kinds.get(name, 'encode')})" for name in found], bars),
        "For each estimator's subspace: how well a probe reads the belief from it, and how far "
        "patching it from a donor moves the model's prediction to the donor's. A tall blue bar "
        "beside a short orange one is a subspace that decodes the factor but cannot steer it.",
    )


def _ablation(results: ToyResults) -> Section:
    matrices = results["estimators"][results["encode"]]["matrices"]
    shown = {
        "Overlap": matrices["overlap"],
        "Ablated: the probe's R² (E4)": matrices["e4"],
        "Ablated: the model's own loss": results["ablation"],
    }
    return Section(
        "Are the subspaces separate?",
        shared.heat_maps(shown, results["world"]["factors"], "Where the model writes"),
        "Left: overlap between the factors' subspaces. Middle: the fall in each factor's R² when "
        "a subspace is ablated. A good probe cancels other factors, so this can look diagonal "
        "even if the subspaces overlap, and no verdict rests on it. Right: the share of the "
        "model's own prediction of each factor that the same ablation destroys.",
    )


def _writers(results: ToyResults) -> Section:
    shares = pd.DataFrame(results["writers"]).T
    figure, grid = plots.panels(1, 1, 6.5, 1.6 + 0.25 * len(shares))
    parts, factors = list(shares.columns), list(shares.index)
    plots.heatmap(grid[0, 0], shares, factors, parts, "Share of the factor's subspace", signed=True)
    return Section(
        "Which layer builds each belief?",
        figure,
        "When one factor varies, the change in its subspace is the sum of what these parts add. "
        "Each row sums to 1, and a negative share works against the rest.",
    )


def _training(results: ToyResults) -> Section:
    training = results["training"]
    curve = pd.DataFrame(training["curve"])
    chance = training["chance_loss"]
    bayes = training["bayes_loss"]
    figure, grid = plots.panels(1, 2, 4.4, 3.1)
    left, right = grid[0]
    later = curve[1:]  # The random start is far worse than guessing, and would flatten the rest.
    left.plot(
        later["step"], chance - later["gap"] * (chance - bayes), ".-", markersize=3, label="model"
    )
    for level, label, style in ((chance, "chance", "--"), (bayes, "Bayes", ":")):
        left.axhline(level, color=plots.GREY, linestyle=style, label=f"{label} {level:.4f}")
    left.set(xlabel="Step", ylabel="Loss (nats per token)")
    names, gaps = results["world"]["factors"], np.stack(curve["per_factor"].tolist())
    for look, gap in zip(shared.factor_styles(names), gaps.T, strict=True):
        right.plot(curve["step"], 1 - gap, linewidth=0.8, **look)
    right.plot(curve["step"], 1 - curve["gap"], "k--", linewidth=2, label="total")
    right.set(xlabel="Step", ylabel="Share of the gap still open", yscale="log")
    left.legend(frameon=False, fontsize=8, loc="center right")
    right.legend(frameon=False, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    return Section(
        "Training",
        figure,
        "Left: validation loss after the first round of steps, between guessing (chance) and the "
        "best that any predictor can do (Bayes). Right: "
        "how much of that gap is left, in total and for each factor. A factor whose line stays "
        "high has not been learned, whatever the total says.",
    )


def _variance(results: ToyResults) -> Section:
    figure, grid = plots.panels(1, 1 + bool(results["chance"]), 5, 3.1)
    left, right = grid[0, [0, -1]]
    predicted, untrained = results["predicted"], results["untrained"]
    factored, joint = predicted["factored"], predicted["joint"]
    curves = {
        f"model: {results['dims']['0.95']}": results["cumulative_variance"],
        f"untrained: {untrained['dims']['0.95']}": untrained["cumulative_variance"],
        f"beliefs, side by side: {factored['0.95']}": factored["cumulative_variance"],
        f"beliefs, joint: {'≥' * joint['lower_bound']}{joint['0.95']}": joint[
            "cumulative_variance"
        ],
    }
    for (label, shares), style in zip(curves.items(), ("-", "-", "--", "--"), strict=True):
        left.plot(range(1, len(shares) + 1), shares, style, label=label)
    left.axhline(0.95, color=plots.GREY, linewidth=0.8, linestyle=":")
    left.set(xscale="log", xlabel="Principal components", ylabel="Share of variance")
    left.legend(fontsize=7, loc="lower right", edgecolor="none")
    if results["chance"]:
        for label, source in (("model", results), ("untrained", untrained)):
            right.plot(
                range(1, len(source["overlap_by_rank"]) + 1),
                source["overlap_by_rank"],
                "o-",
                label=label,
            )
        for (kind, level), style in zip(results["chance"].items(), (":", "--"), strict=False):
            right.axhline(
                level["mean"],
                color=plots.GREY,
                linestyle=style,
                label=f"chance, {kind.replace('_', '-')}",
            )
        right.set(
            xlabel="Rank of the vary_one subspaces",
            ylabel="Overlap between factors",
            ylim=(-0.02, 1),
        )
        right.legend(frameon=False, fontsize=7, loc="center left", bbox_to_anchor=(1, 0.5))
    return Section(
        "Dimensions and overlap",
        figure,
        "Left: cumulative variance over distinct prefixes; the legend counts the components that "
        "reach 95% (dotted). A factored model lies near the beliefs side by side, and a joint one "
        "near their Kronecker product. Right: overlap between factors as more components are "
        "kept. The chance lines are for the rank of the default encode subspaces.",
    )


def _beliefs(results: ToyResults, beliefs: dict[str, Beliefs]) -> Section:
    columns = min(len(beliefs), 5 if len(beliefs) <= 5 else 8)
    figure, grid = plots.panels(
        2 * -(-len(beliefs) // columns), columns, *[1.8 if columns <= 5 else 1.35] * 2
    )
    for axes in grid.flat:
        axes.set_axis_off()
    for n, (name, pair) in enumerate(beliefs.items()):
        points, colours, outline = _plane(*map(np.array, pair))
        titles = plots.label(name, 16), f"recovered, R² {results['r2'][name]:.2f}"
        for offset, (xy, title) in enumerate(zip(points, titles, strict=True)):
            axes = grid[n // columns * 2 + offset, n % columns]
            axes.scatter(*xy.T, c=colours, s=2, linewidths=0, rasterized=True)
            if outline:
                axes.add_patch(outline(fill=False, edgecolor=plots.GREY, linewidth=0.6))
            axes.set_title(title, size=8)
            axes.set_aspect("equal")
            if offset:
                axes.sharex(grid[n // columns * 2, n % columns])
                axes.sharey(grid[n // columns * 2, n % columns])
                axes.autoscale()
    return Section(
        "Beliefs",
        figure,
        "Above, each factor's true beliefs on held-out sequences; below, what the ridge probe "
        "reads from the model. A point has the colour of its true belief in both, so a good "
        "recovery repeats the shape and the colours. mess3 lives in a triangle and a Bloch walk "
        "in a disc. Any other factor is shown on its first two principal components; one of two "
        "states lies on a line, and is spread upwards at random.",
    )


def _plane(
    true: np.ndarray, recovered: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray, Callable[..., Patch] | None]:
    """Both sets of beliefs in two dimensions, their colours, and a maker of the boundary."""
    outline: Callable[..., Patch] | None = None
    _, sizes, components = np.linalg.svd(true - true.mean(0), full_matrices=False)
    if true.shape[1] == 3 and true.min() >= 0 and np.allclose(true.sum(1), 1):
        projection, outline = TRIANGLE, lambda **style: Polygon(TRIANGLE, **style)
    elif true.shape[1] == 3 and np.allclose(true[:, 0], 1):
        projection, outline = np.eye(3)[:, 1:], lambda **style: Circle((0, 0), 1, **style)
    else:
        projection = np.pad(components.T, ((0, 0), (0, 1)))[:, :2]
    flat, found = true @ projection, recovered @ projection
    if len(sizes) < 2 or sizes[1] < 1e-6 * sizes[0]:  # A line has no height, so give it some.
        flat[:, 1] = found[:, 1] = (
            np.random.default_rng(0).random(len(flat)) * np.ptp(flat[:, 0]) / 2
        )
    x, y = ((flat - flat.min(0)) / np.ptp(flat, axis=0).clip(1e-9)).T
    colours = 0.85 * np.stack([(1 - x) * (1 - y / 2), x * (1 - y / 2), y], 1)
    return [flat, found], colours, outline


def _ridge_path(results: ToyResults) -> Section:
    path = pd.DataFrame(results["ridge_path"]).drop(columns="factor").groupby("penalty").mean()
    figure, grid = plots.panels(1, 1, 6, 3)
    for key, label in (("r2", "R²"), ("swap", "swap"), ("overlap", "overlap with encode")):
        grid[0, 0].plot(path[key], "o-", markersize=4, label=label)
    grid[0, 0].set(
        xscale="log", xlabel="Ridge penalty, in mean variances", ylabel="Mean over factors"
    )
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    return Section(
        "Ridge path",
        figure,
        "The same probe at rising penalties. Where R² is flat and swap climbs, R² alone cannot "
        "tell a probe that steers from one that does not.",
    )


def _factors(results: ToyResults) -> Section:
    encode, ols = (results["estimators"][name]["per_factor"] for name in (results["encode"], "ols"))
    gaps = results["training"]["gap_closed_per_factor"]
    rows = [
        [
            *(name, number(gap), number(results["r2"][name]), str(encode[name]["rank"])),
            *map(number, (encode[name]["r2"], encode[name]["variance_held"], encode[name]["swap"])),
            number(results["reliability"][name]),
            ", ".join(map(number, ols[name]["cosines_with_encode"])),
        ]
        for name, gap in zip(encode, gaps, strict=True)
    ]
    header = ["factor", "gap closed", "R², whole stream", "rank", "R² inside", "variance held"]
    return Section(
        "Each factor",
        Grid([*header, "swap", "split-half", "principal cosines with ols"], rows),
        "The default encode subspace of each factor. Variance held is its share of what changes "
        "when that factor alone does. Split-half is its overlap with itself across halves of the "
        "data, the ceiling for any overlap.",
    )
