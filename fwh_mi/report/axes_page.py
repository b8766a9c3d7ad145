"""The language study's report."""

import math
from itertools import combinations
from pathlib import Path

import pandas as pd
from matplotlib.ticker import MaxNLocator

from fwh_mi.estimators.evidence import SIGNIFICANCE
from fwh_mi.report import shared
from fwh_mi.report.page import Section, write_page
from fwh_mi.report.summaries import AXES_KEY, axes_summary, discovery_summary, lines
from fwh_mi.report.terminal import Grid, number
from fwh_mi.results import AxesResults, Geometry, Traced, Tuned, Unlabelled
from fwh_mi.scores import plots, verdicts
from fwh_mi.scores.doses import advice, dose_figure
from fwh_mi.scores.tables import Audit

MOST_PAIRS_DRAWN = 15


def write_axes_report(folder: Path, results: AxesResults) -> None:
    summary, names = axes_summary(results), _found(results)
    answered = ", ".join(results["has_answers"])
    scored = max(results["pairs_scored"].values())
    facts = [
        f"Layer {results['layer']} is the output of block {results['layer']}, counting from 0. "
        "Directions are fitted on two thirds of the groups, and scored on the rest.",
        f"Each intervention runs up to {scored} held-out patches per axis; a pair gives two, one "
        "each way. It is scored on what the model predicts at the end of the text."
        + f" For {answered}, that is the choice among the answers."
        * bool(answered),
        *results["notes"],
    ]
    sections = [
        *([_contrast(results)] if names else []),
        Section(
            "Axes",
            summary.grids[0],
            f"An axis gets a direction only if p is {SIGNIFICANCE} or less: the chance of so "
            "consistent a difference if the labels meant nothing. "
            f"{AXES_KEY}",
        ),
        *(section for item in results["tuning"].items() for section in _tuning(*item)),
        *([_cosines(results)] if len(lines(results)) > 1 else []),
        *([_post_style(results)] if "post_style" in results else []),
        *([_depth(results)] if results["by_layer"] else []),
        *([_flips(results)] if results["flips"] else []),
        *_audit(results),
        *([shared.angles(results["angles"])] if results["angles"] else []),
        *(_trace(*item) for item in results["traces"].items()),
        *([shared.discovery(results["discovery"])] if "discovery" in results else []),
        *(
            [shared.estimators(results["estimators"], results["encode"])]
            if results["estimators"]
            else []
        ),
        *([shared.swaps(results, names)] if len(names) > 1 and results["steering"] else []),
        *([shared.isolation(results, names)] if len(names) > 1 and results["steering"] else []),
        *([shared.steering(results)] if results["steering"] else []),
    ]
    write_page(folder, summary._replace(facts=facts), sections)


def write_discovery_report(folder: Path, results: Unlabelled) -> None:
    write_page(folder, discovery_summary(results), [shared.discovery(results["discovery"])])


def _contrast(results: AxesResults) -> Section:
    names = _found(results)
    direction, probe = (
        results["estimators"][k]["per_factor"] for k in (results["encode"], "ridge")
    )
    bars = {
        "The probe reads it: R²": [results["ridge_r2"][name] for name in names],
        "The probe moves it: swap": [probe[name]["swap"] for name in names],
        "The direction moves it: swap": [direction[name]["swap"] for name in names],
    }
    return Section(
        "Reading against writing",
        shared.bars([plots.label(name, 14) for name in names], bars),
        "The direction is the mean difference between an axis's sides: where the model writes it. "
        "To patch is to copy one direction's coordinate from the pair's other text (the donor). "
        "Swap is how far that moves the prediction to the donor's, and 1 is all the way. A tall "
        "blue bar beside a short orange one is a probe that reads the axis but cannot steer it.",
    )


def _trace(name: str, traced: Traced) -> Section:
    return Section(
        f"Trace of {name}",
        plots.trace_figure({name: traced}),
        "The first column is the first word that differs, and the rest are lined up from the end. "
        "Each is named for its commonest word, with … where the words vary. On the right, 1 means "
        "that patching the whole vector there moves the answer all the way. The colours there are "
        "estimated from gradients; the numbers are real patches of the strongest cells.",
    )


def _found(geometry: Geometry) -> list[str]:
    return [name for name in geometry["axes"] if geometry["directed"][name]]


def _cosines(results: AxesResults) -> Section:
    designs: dict[str, Geometry] = {"Your data": results}
    if "post_style" in results:
        designs = {"Crossed frames": results, "The post's style": results["post_style"]}
    figure, grid = plots.panels(len(designs), 2, 4.6, 3.4)
    for (left, right), (title, found) in zip(grid, designs.items(), strict=True):
        names, cosines = found["axes"], found["cos"]
        plots.heatmap(left, cosines, names, names, f"{title}: cosine", signed=True)
        pairs = list(combinations(lines(found), 2))
        pairs = sorted(pairs, key=lambda p: abs(cosines[p[0]][p[1]]))[-MOST_PAIRS_DRAWN:]
        for y, (i, j) in enumerate(pairs):
            right.plot(found["cos_interval"][i][j], [y, y], color=plots.COLOURS[0])
            right.plot(cosines[i][j], y, "o", color=plots.COLOURS[0], markersize=4)
        for (kind, level), style in zip(found["chance"].items(), (":", "--", "-."), strict=False):
            line = {"color": plots.GREY, "linestyle": style, "linewidth": 0.8}
            right.axvline(-level["p95"], **line)
            right.axvline(level["p95"], label=kind.replace("_", "-"), **line)
        labels = [f"{plots.label(names[i], 14)}, {plots.label(names[j], 14)}" for i, j in pairs]
        right.set_yticks(range(len(pairs)), labels, size=8)
        right.set(xlim=(-1, 1), xlabel="Cosine")
    figure.legend(
        *grid[0, 1].get_legend_handles_labels(),
        title="95% of chance lies between these lines",
        loc="outside lower center",
        ncols=3,
        frameon=False,
    )
    return Section(
        "Angles between axes",
        figure,
        "Left: the cosine between the axes' directions, each from side a to side b. 0 is "
        "orthogonal, and -1 is one line with the labels reversed. Right: the largest of them, "
        "with 95% intervals from resampling groups. Chance is shown for directions drawn evenly, "
        "drawn with the activations' covariance, and fitted with the sides exchanged in half of "
        "the groups. A cosine outside all three is shared structure.",
    )


def _tuning(name: str, tuned: Tuned) -> list[Section]:
    curves = Section(
        f"Steering {name}",
        dose_figure(tuned),
        f"{advice(tuned)} Each line is one layer at rising strengths, with the mean difference "
        "added at every token, on half of the held-out data. The star is the chosen setting, "
        "scored on the other half.",
    )
    columns = ["prompt", "unsteered", "steered"]
    rows = [[row["prompt"], row["unsteered"], row["steered"]] for row in tuned["samples"]]
    caption = "Greedy text after held-out prompts, at the best setting."
    samples = Section(f"Text under steering of {name}", Grid(columns, rows), caption)
    return [curves, samples] if rows else [curves]


def _post_style(results: AxesResults) -> Section:
    post = results["post_style"]
    rows = [
        [
            name,
            number(post["ridge_r2"][name]),
            number(post["reliability"][name]),
            note.partition(": ")[2],
        ]
        for name, note in zip(post["axes"], post["notes"], strict=True)
    ]
    return Section(
        "Pairs in the post's style",
        Grid(["axis", "ridge R²", "split-half", "what else differs"], rows),
        'The same words as "The dog chases" against "The dogs chase", or "She chased" against "She '
        "didn't chase\". The token that is read differs between the sides, so a direction also "
        "carries that word's own form.",
    )


def _depth(results: AxesResults) -> Section:
    depths = pd.DataFrame(results["by_layer"]).set_index("layer")
    curves = {
        "Held-out ridge R²": pd.DataFrame(list(depths["ridge_r2"]), depths.index),
        "Swap": pd.DataFrame(list(depths["swap"]), depths.index),
        "Mean overlap between axes": depths[["overlap"]],
    }
    curves = {label: frame for label, frame in curves.items() if frame.notna().any(axis=None)}
    figure, grid = plots.panels(1, max(1, len(curves)), 3.3, 3.1)
    for axes, (label, frame) in zip(grid.flat, curves.items(), strict=False):
        for name, curve in frame.astype(float).items():
            axes.plot(
                curve, ".-", label=plots.label(name), color="black" if "overlap" in label else None
            )
        axes.set(xlabel="Layer", ylabel=label)
    for axes in grid.flat:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(handles=grid[0, 0].lines[:12], loc="outside lower center", ncols=4, frameon=False)
    return Section(
        "By depth",
        figure,
        "Every layer, from one pass, with swap on up to 64 pairs per axis. An axis can be readable "
        "at a token long before patching it there matters, since later blocks can fetch it "
        "again from earlier tokens.",
    )


def _flips(results: AxesResults) -> Section:
    answers = results["has_answers"]
    rows = [
        [str(r["patched"]), str(r["with"]), *(f"{r.get(name, math.nan):.0%}" for name in answers)]
        for r in results["flips"]
    ]
    return Section(
        "Behaviour",
        Grid(["axis patched", "with", *(f"{name} answer flips" for name in answers)], rows),
        "How often the model's preferred answer changes, on held-out rows. "
        + (
            'Number is "is" against "are" ("was" against "were" in the past), and tense is "is" '
            'against "was" ("are" against "were"). '
        )
        * ("post_style" in results)
        + "Random is a step of the same size in a random "
        "direction. Whole vector patches all of the donor's activation at that token.",
    )


def _audit(results: AxesResults) -> list[Section]:
    frame = pd.DataFrame(results["audit"]).set_index(["factor", "subspace"])
    shown = Audit("", frame).shown().reset_index().replace({"subspace": {"given": "ridge"}})
    judged, figures = shown[["factor", "subspace", "verdict"]], shown.drop(columns="verdict")
    header = [{"r2": "R²", "readout_angle": "to readout"}.get(key, key) for key in figures]
    return [
        Section(
            "Is the probe safe to steer with?",
            Grid(list(judged.columns), judged.to_numpy().tolist()),
            "The ridge probe, its repair (the probe times the covariance) if that does better, "
            "the encode direction if it differs from those, and a random one. A pass needs "
            f"evidence of the factor, {verdicts.LEAST_SHARE:.0%} of the swap that the whole "
            "vector gives, a step that beats shuffled labels, collateral of "
            f"{verdicts.MOST_COLLATERAL} at most, and no other factor carried by more than "
            f"{verdicts.MOST_CARRIED}.",
        ),
        Section(
            "The audit's figures",
            Grid(header, figures.to_numpy().tolist()),
            "Held out, with 95% intervals. Variance is the subspace's share of what changes with "
            "the factor. The angle is to the encode direction, with an interval over refits of "
            "it. The readout is what later layers respond to. Effect is how far a step moves the "
            "prediction. Carried is the largest swap of another factor, from its own donors.",
        ),
    ]
