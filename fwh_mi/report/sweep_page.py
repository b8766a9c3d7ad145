"""A sweep's report: each result with its spread over seeds, and the scoreboard."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from fwh_mi.report.page import Section, write_page
from fwh_mi.report.terminal import Grid, Summary
from fwh_mi.results import Scored, SweepResults
from fwh_mi.scores import plots

SPREAD = (
    " Lines join means over seeds, and bars span the seeds. A hollow marker is a model that did "
    "not converge."
)
SOURCES = {
    "encode": "encode (vary_one)",
    "ols": "decode (ols)",
    "untrained": "untrained",
}


def _panel(key: str, *sources: str) -> dict[str, str]:
    return {f"{source}_{key}": SOURCES[source] for source in sources}


PANELS = {
    "Dims at 95%": {"dims": "model", "factored_dims": "beliefs", "untrained_dims": "untrained"},
    "Dims": {"dims": "at 95%", "dims_99": "at 99%"},
    "Overlap between factors": _panel("overlap", *SOURCES),
    "Max cosine": _panel("max_cosine", *SOURCES),
    "E1": _panel("e1", *SOURCES),
    "E4 off-diagonal": _panel("e4_off_diagonal", *SOURCES),
    "Swap": _panel("swap", *SOURCES),
    "Cosine of ols with encode": {"ols_cosine_with_encode": "mean"},
    "Worst factor": {"worst_r2_inside": "R² inside", "worst_swap": "swap"},
    "Gap closed": {"gap": "total", "worst_gap": "worst factor"},
}
COLOUR_OF = dict(zip(SOURCES.values(), (*plots.COLOURS[:2], plots.GREY), strict=True))
COLOUR_OF |= {"model": plots.COLOURS[0], "beliefs": "black"}
LINES: Final = ("-", "--", ":", "-.")
MARKERS = "os^Dv<>"
OPEN_GAP = "Share of the gap still open"


class Plan(NamedTuple):
    x: str
    series: str | None
    panels: tuple[str, ...]
    caption: str


USUAL = ("Dims at 95%", "Overlap between factors", "Swap")
SIX = (*USUAL, "Max cosine", "E1", "E4 off-diagonal")
PLANS = {
    "factors": Plan("factors", "head", SIX, "The two heads are two lines that share 8 factors."),
    "width": Plan("d_model", None, SIX, "Eight factors, with a factored head."),
    "width, joint": Plan(
        "d_model", "factors", ("Dims", "Cosine of ols with encode", "Swap"), "A joint head."
    ),
    "joint": Plan(
        "targets",
        None,
        (OPEN_GAP, "Gap closed", "Swap"),
        "A step costs the same with either target. Each thin line is one factor.",
    ),
    "init": Plan(
        "scale",
        None,
        ("Dims", "Cosine of ols with encode", "Swap"),
        "Five factors, against the scale of the initial weights. The default is 0.073.",
    ),
    "init, head decay": Plan(
        "decay",
        "factors",
        ("Dims", "Worst factor", "Swap"),
        "Against the decay on the head. By default five factors have none.",
    ),
    "dynamics": Plan(
        "steps_taken",
        None,
        (*USUAL[:2], OPEN_GAP),
        "One five-factor run, stopped at several points. Each thin line is one factor.",
    ),
    "lstm": Plan("arch", None, USUAL, "Five factors, in a transformer and in an LSTM."),
    "chain": Plan("world", None, USUAL, "Five independent factors beside the chain."),
    "noise": Plan(
        "noise",
        "steps",
        ("Dims", "Gap closed", "Swap"),
        "Five factors behind the exact noisy channel, at two step budgets.",
    ),
}
AXIS_NAMES = {"scale": "initial scale", "steps_taken": "step", "decay": "decay on the head"}


def write_sweep_report(folder: Path, name: str, results: SweepResults) -> Summary:
    frame, sections = pd.DataFrame(results["rows"]), []
    counts = frame.drop_duplicates("cell")["status"].str.partition(":")[0].value_counts()
    facts = ["Cells: " + ", ".join(f"{count} {status}" for status, count in counts.items()) + "."]
    grids = []
    if board := results.get("scoreboard"):
        grids = [
            Grid(["claim", "verdict"], [[claim["claim"], claim["verdict"]] for claim in board])
        ]
        sections.append(
            Section(
                "Scoreboard",
                scoreboard_grid(board),
                "Each check gives our mean, the span over its cells, and the range in which "
                "it holds. A claim is reproduced if all of its checks hold, and partly if some do.",
            )
        )
    for sweep, rows in _parts(frame):
        if "dims" in rows and rows["dims"].notna().any():
            varied = (
                [key for key in results["varied"] if rows[key].nunique() > 1]
                if sweep not in PLANS
                else []
            )
            sections.append(_figure(str(sweep), rows[rows["dims"].notna()], varied))
    shown = frame.reindex(
        columns=["label", "status", "gap", "worst_r2", "dims", "encode_swap", "ols_swap"]
    )
    cells = Grid(
        list(shown.columns), [[_brief(value) for value in row] for row in shown.to_numpy()]
    )
    sections.append(
        Section("Cells", cells, "Every cell, with its status. results.json has all the figures.")
    )
    summary = Summary(f"Sweep: {name}", facts, grids, None)
    write_page(folder, summary, sections)
    return summary


def _parts(frame: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """The rows of each figure. Two sweeps vary two things, and get a figure for each."""
    known = frame.reindex(columns=["head", "head_decay", "init_scale"])
    for sweep, rows in frame.groupby("sweep", sort=False):
        if sweep == "width":
            yield sweep, rows[known["head"][rows.index] != "joint"]
            yield "width, joint", rows[known["head"][rows.index] == "joint"]
        elif sweep == "init":
            yield sweep, rows[known["head_decay"][rows.index].isna() & (rows["factors"] == 5)]
            yield "init, head decay", rows[known["init_scale"][rows.index].isna()]
        else:
            yield str(sweep), rows


def scoreboard_grid(board: list[Scored]) -> Grid:
    rows = []
    for claim in board:
        for n, check in enumerate(claim["checks"]):
            low, high = check["range"]
            bounds = (
                f"≤ {high:.3g}"
                if math.isinf(low)
                else f"≥ {low:.3g}"
                if math.isinf(high)
                else f"{low:.3g} to {high:.3g}"
            )
            span = f" ({_brief(check['least'])} to {_brief(check['most'])})" * (
                check["least"] < check["most"]
            )
            lead = [claim["claim"], claim["published"], claim["verdict"]] if n == 0 else [""] * 3
            ours = _brief(check["mean"]) + span
            rows.append(
                [
                    *lead,
                    check["what"],
                    ours,
                    str(check["cells"]),
                    bounds,
                    {True: "yes", False: "no", None: "no data"}[check["holds"]],
                ]
            )
    return Grid(
        ["claim", "published", "verdict", "check", "ours", "cells", "holds if", "holds"], rows
    )


def _brief(value: str | float | None) -> str:
    if isinstance(value, str):
        return value
    return "n/a" if value is None or pd.isna(value) else f"{float(f'{round(value, 4):.3g}'):zg}"


def _figure(sweep: str, rows: pd.DataFrame, varied: list[str]) -> Section:
    if len(varied) > 1:
        rows = rows.assign(
            **{", ".join(varied[1:]): rows[varied[1:]].astype(str).agg(", ".join, axis=1)}
        )
    own = Plan((*varied, "seed")[0], ", ".join(varied[1:]) or None, SIX, "Your grid.")
    plan = PLANS.get(sweep, own)
    figure, grid = plots.panels(len(plan.panels) // 3, 3, 3.3, 3.0 if len(plan.panels) > 3 else 3.3)
    series = list(rows.groupby(plan.series, sort=False)) if plan.series else [(None, rows)]
    for axes, title in zip(grid.flat, plan.panels, strict=True):
        axes.set_title(title, size=10)
        if title == OPEN_GAP:
            _curves(axes, rows)
            continue
        for c, (column, label) in enumerate(PANELS[title].items()):
            colour = COLOUR_OF.get(label, plots.COLOURS[c])
            for s, (_, part) in enumerate(series):
                _line(axes, part, plan.x, column, colour, s)
            axes.plot([], [], color=colour, label=label)
        axes.set_xlabel(AXIS_NAMES.get(plan.x, plan.x))
        if pd.api.types.is_numeric_dtype(rows[plan.x]):
            ticks = sorted(rows[plan.x].unique())
            if ticks[0] > 0 and ticks[-1] >= 4 * ticks[0]:
                axes.set_xscale("log")
                axes.xaxis.set_minor_locator(NullLocator())
            ticks = [
                t for t, after in zip(ticks, [*ticks[1:], math.inf], strict=True) if after > 1.1 * t
            ]
            axes.set_xticks(
                ticks, [f"{tick:.2g}" if tick < 1 else f"{tick:g}" for tick in ticks], size=8
            )
        else:
            axes.margins(x=0.3)
        if "Dims" in title:
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.legend(fontsize=6.5, edgecolor="none", framealpha=0.7)
    if plan.series:
        handles = [
            Line2D(
                [],
                [],
                color="black",
                linestyle=LINES[s % 4],
                marker=MARKERS[s % 7],
                markersize=4,
                label=plots.label(f"{plan.series}: {_brief(value)}", 40),
            )
            for s, (value, _) in enumerate(series)
        ]
        figure.legend(
            handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize=9
        )
    return Section(sweep if sweep in PLANS else "Your sweep", figure, plan.caption + SPREAD)


def _line(axes: Axes, rows: pd.DataFrame, x: str, column: str, colour: str, series: int) -> None:
    values = rows[column].astype(float).groupby(rows[x]).agg(["mean", "min", "max"])
    converged = (rows["status"] == "converged").groupby(rows[x]).all()
    xs = [plots.label(value) if isinstance(value, str) else value for value in values.index]
    axes.plot(xs, values["mean"], color=colour, linestyle=LINES[series % 4], linewidth=1.2)
    axes.vlines(xs, values["min"], values["max"], color=colour, linewidth=1)
    faces = [colour if done else "white" for done in converged]
    axes.scatter(
        xs, values["mean"], s=16, marker=MARKERS[series % 7], c=faces, edgecolors=colour, zorder=3
    )


def _curves(axes: Axes, rows: pd.DataFrame) -> None:
    longest = rows.sort_values("steps_taken").groupby("targets").tail(1)
    for colour, (_, row) in zip(
        plots.COLOURS, longest.sort_values("targets").iterrows(), strict=False
    ):
        curve = np.array(row["curve"])
        axes.plot(curve[:, 0], 1 - curve[:, 2:], color=colour, linewidth=0.5, alpha=0.6)
        axes.plot(
            curve[:, 0],
            1 - curve[:, 1],
            color=colour,
            linewidth=2,
            label=f"{row['targets']} targets",
        )
    axes.set(xlabel="step", yscale="log")
    axes.legend(fontsize=7, frameon=False)
