"""The headline facts and tables of each study, for the terminal and the top of its page."""

import math
from typing import cast

from fwh_mi.errors import shortened
from fwh_mi.report.terminal import Grid, Summary, number
from fwh_mi.results import AxesResults, Discovered, Geometry, Scores, ToyResults, Unlabelled

SCORES = {
    "r2": "R²",
    "overlap": "overlap",
    "overlap_with_encode": "vs encode",
    "e1": "E1",
    "swap": "swap",
    "collateral": "collateral",
    "isolation": "carried",
}


ESTIMATOR_KEY = (
    "* is the default encode subspace. R²: how much of the factor a probe reads inside the "
    "subspace. Overlap: between different factors' subspaces, from 0 to 1. Vs encode: with the "
    "same factor's default subspace. E1: the change in R² when subspaces are forced orthogonal. "
    "Swap: 1 if patching the "
    "subspace from a donor brings the donor's prediction, 0 if it does nothing. Collateral: what "
    "that patch moves in the other factors' predictions. Carried: the largest swap of another "
    "factor, when the subspace is patched from that factor's donors."
)
AXES_KEY = (
    "R²: how much of the factor a ridge probe reads, held out. Split-half: the direction's cosine "
    "with itself across halves of the data. Probe cos: the probe's cosine with the direction. "
    "Swap: 1 if patching it from a donor brings the donor's prediction, 0 if it does nothing. "
    "Probe: the same for the probe. Carried: the largest swap of another factor, when the "
    "direction is patched from that factor's donors."
)


def estimator_grid(estimators: dict[str, Scores], encode: str) -> Grid:
    rows = [
        [
            name + "*" * (name == encode),
            *(number(cast(dict[str, float], scores)[key]) for key in SCORES),
        ]
        for name, scores in estimators.items()
    ]
    return Grid(["subspace", *SCORES.values()], rows)


def recovery(found: Discovered) -> str:
    sentence = f"With no labels: {found['count']} factor(s) found"
    if found["overlap"]:
        least = min(found["overlap"].values())
        sentence += f", for {len(found['overlap'])} known; the worst match is {least:.3f} out of 1"
    if number(found["codebook"]) != "n/a":
        sentence += f"; {found['codebook']:.1%} of each token's parts decoded"
    if "untrained_count" in found:
        sentence += f" (untrained: {found['untrained_count']} found)"
    return f"{sentence}."


def toy_summary(results: ToyResults) -> Summary:
    training, world, untrained = results["training"], results["world"], results["untrained"]
    gap, worst = training["gap_closed"], min(training["gap_closed_per_factor"])
    factored, joint = results["predicted"]["factored"], results["predicted"]["joint"]
    facts = [
        f"Training closed {gap:.1%} of the gap from chance to the best possible loss (worst factor "
        f"{worst:.1%}), in {training['steps']:,} steps and {training['seconds']:.0f} s.",
        f"{results['dims']['0.95']} dimensions hold 95% of the stream's variance (untrained: "
        f"{untrained['dims']['0.95']}). The factors' true states (beliefs) would need "
        f"{factored['0.95']} if kept apart, and if kept as one joint state "
        f"{'at least ' * joint['lower_bound']}{joint['0.95']}.",
        f"A probe reads every belief at R² {min(results['r2'].values()):.3f} or better "
        f"(untrained: {min(untrained['r2'].values()):.3f}).",
    ]
    facts.append(recovery(results["discovery"]))
    if chance := results["chance"]:
        facts.append(
            f"Random subspaces overlap by {chance['isotropic']['mean']:.3f}, or by "
            f"{chance['covariance_matched']['mean']:.3f} if drawn as the activations are."
        )
    if (floor := results["collateral_floor"]) > 0.001:
        facts.append(f"The factors are coupled, so a perfect patch has collateral {floor:.3f}.")
    encode, count = results["encode"], len(world["factors"])
    control = untrained["estimators"][encode].copy()
    control["overlap_with_encode"] = math.nan
    estimators = results["estimators"] | {"untrained": control}
    warning = None
    if not training["converged"]:
        warning = (
            f"NOT CONVERGED: {gap:.1%} of the gap closed, {worst:.1%} for the worst factor. Such a "
            "model can fake a breakdown, so there is no verdict. Raise --steps."
        )
    title = (
        f"{count} factor{'s' * (count > 1)} ({world['kind']}), {results['settings']['arch']} with "
        f"a {results['settings']['head']} head, at {results['site']}"
    )
    grids = [estimator_grid(estimators, encode)]
    return Summary(title, facts, grids, results["verdict"], warning, ESTIMATOR_KEY)


def discovery_summary(results: Unlabelled) -> Summary:
    found = results["discovery"]
    verdict = f"{found['count']} independent factor(s), stable between halves of the texts."
    verdict = verdict if found["count"] else "No evidence of independent factors in these texts."
    grids = [discovery_grid(found)] * bool(found["count"])
    return Summary(f"{results['model']} at {results['site']}, with no labels", [], grids, verdict)


def discovery_grid(found: Discovered) -> Grid:
    matched = {n: f"{name} ({found['overlap'][name]:.3f})" for name, n in found["matches"].items()}
    header, rows = ["found", "rank", "stability"], []
    for n, (rank, stability) in enumerate(zip(found["ranks"], found["stability"], strict=True)):
        rows.append([str(n), str(rank), number(stability)])
        rows[-1] += [matched.get(n, "none")] * bool(found["overlap"])
        rows[-1] += [" | ".join(end) for end in found["ends"][n][:2]] if found["ends"] else []
    header += ["matches (overlap)"] * bool(found["overlap"])
    return Grid(header + ["one end", "the other end"] * bool(found["ends"]), rows)


def lines(geometry: Geometry) -> list[int]:
    """The places of the axes that have one direction, and so signed cosines."""
    return [n for n, row in enumerate(geometry["cos"]) if number(row[n]) != "n/a"]


def axes_summary(results: AxesResults) -> Summary:
    names, rows = results["axes"], []
    carried = {r["factor"]: r["carried"] for r in results["audit"] if r["subspace"] == "encode"}
    for name in names:
        row = [
            name,
            f"no evidence (p {results['evidence'][name]:.2f})",
            number(results["ridge_r2"][name], 2),
        ]
        figures = [math.nan] * 5
        if results["directed"][name]:
            encode, ridge = (
                results["estimators"][k]["per_factor"][name] for k in (results["encode"], "ridge")
            )
            values = results["sides"][name]
            row[1] = (
                f"{len(values)} values"
                if len(values) > 2
                else " → ".join(values or ["low", "high"])
            )
            figures = [
                results["reliability"][name],
                ridge["overlap_with_encode"] ** 0.5,
                encode["swap"],
                ridge["swap"],
                cast(float, carried[name]),
            ]
        rows.append([*row, *(number(figure, 2) for figure in figures)])
    header = ["axis", "direction", "R²", "split-half", "probe cos", "swap", "probe", "carried"]
    grids = [Grid(header, rows)]
    found = lines(results)
    if 1 < len(found) <= 6:
        cosines = [[names[i], *(number(results["cos"][i][j], 2) for j in found)] for i in found]
        grids.append(Grid(["cosine", *(names[i] for i in found)], cosines))
    title = f"{results['model']}, layer {results['layer']}: {results['site']}, {results['place']}"
    notes = (
        [] if "post_style" in results else [shortened(note, 400) for note in results["notes"][:6]]
    )
    notes += [recovery(results["discovery"])] if "discovery" in results else []
    return Summary(title, notes, grids, results["verdict"], key=AXES_KEY)
