"""Results that show themselves in Jupyter, print in a terminal, and convert to DataFrames."""

import base64
import html
from collections.abc import Mapping
from dataclasses import dataclass, field

import pandas as pd
lazy from matplotlib.figure import Figure

from fwh_mi.geometry.subspace import Subspace
from fwh_mi.scores.audit import Estimate, Finding
lazy from fwh_mi.scores import plots

_number = "{:z.3f}".format


@dataclass(frozen=True, repr=False, eq=False)
class Table:
    title: str
    frame: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        return self.frame.copy()

    def __getitem__(self, column: str) -> pd.Series:
        return self.frame[column]

    def shown(self) -> pd.DataFrame:
        return self.frame

    def __repr__(self) -> str:
        return f"{self.title}\n{self.shown().to_string(float_format=_number, na_rep='n/a')}"

    def _repr_html_(self) -> str:
        table = self.shown().to_html(float_format=_number, na_rep="n/a")
        title = html.escape(self.title)
        return f'<div class="tex2jax_ignore mathjax_ignore"><b>{title}</b>{table}</div>'


class Plotted(Table):
    def plot(self) -> Figure:
        raise NotImplementedError

    def _repr_html_(self) -> str:

        figure = self.plot()
        image = base64.b64encode(plots.render(figure, dpi=100)).decode()
        picture = f'<img alt="{html.escape(self.title)}" src="data:image/png;base64,{image}">'
        picture += html.escape(plots.key_to(figure))
        return f"{picture}<details><summary>Numbers</summary>{super()._repr_html_()}</details>"


@dataclass(frozen=True, repr=False, eq=False)
class Matrix(Plotted):
    signed: bool = False

    def plot(self) -> Figure:

        frame = self.frame
        figure, grid = plots.panels(1, 1, 5.5, max(3.6, 1.2 + 0.22 * len(frame)))
        rows, columns = list(frame.index), list(frame.columns)
        title = plots.label(self.title, 60)
        figure.colorbar(plots.heatmap(grid[0, 0], frame, rows, columns, title, self.signed))
        grid[0, 0].set(ylabel=frame.index.name, xlabel=frame.columns.name)
        return figure


class Curves(Plotted):
    """Indexed by factor and a setting; one panel for each column."""

    def plot(self) -> Figure:

        figure, grid = plots.panels(1, len(self.frame.columns), 3.2, 2.8)
        for axes, column in zip(grid.flat, self.frame.columns, strict=True):
            for name, curve in self.frame[column].groupby(level=0, sort=False):
                axes.plot(curve.droplevel(0), marker=".", label=plots.label(name))
            axes.set(xlabel=self.frame.index.names[1], ylabel=column, xscale="log")
        grid[0, 0].legend(fontsize=7, frameon=False)
        figure.suptitle(self.title, size=10)
        return figure


class Writers(Table):
    def shown(self) -> pd.DataFrame:
        """The largest few of each factor's; `frame` has them all."""
        return self.frame[["share", "swap"]].groupby(level="factor", sort=False).head(6)


@dataclass(frozen=True, repr=False, eq=False)
class Matches(Table):
    needed: Table
    spans: dict[str, Subspace]

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{self.needed}"

    def _repr_html_(self) -> str:
        return super()._repr_html_() + self.needed._repr_html_()


class Levers(dict[str, Subspace]):
    """Each factor's lever. It shows itself as its `table`, so that it is never seen alone."""

    def __init__(self, found: Mapping[str, Subspace], frame: pd.DataFrame) -> None:
        super().__init__(found)
        title = "Held-out shift in log-odds from patching each"
        if flagged := list(frame.index[frame["overshoots"]]):
            title += (
                f". The lever overshoots on {', '.join(flagged)}: it beats the whole vector by "
                "pushing where the model reads but does not write"
            )
        self.table = Table(title, frame)

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table._repr_html_()


class Passed(dict[str, bool]):
    """Whether each factor's subspace passed. As a condition, true only if all of them did."""

    def __bool__(self) -> bool:
        return all(self.values())


@dataclass(frozen=True, repr=False, eq=False)
class Audit(Table):
    """Indexed by factor and subspace. `_low` and `_high` are the ends of a 95% interval."""

    repaired: dict[str, Subspace] = field(default_factory=dict)
    """The repair where it does better, or else the subspace as given. None without evidence."""

    @classmethod
    def of(cls, site: str, findings: Mapping[str, Finding]) -> Audit:
        records = {}
        for name, finding in findings.items():
            for role, row in finding.rows.items():
                record = records[name, role] = {"p": finding.p, **row._asdict()}
                for key, value in row._asdict().items():
                    if isinstance(value, Estimate):
                        record |= {
                            key: value.value,
                            f"{key}_low": value.low,
                            f"{key}_high": value.high,
                        }
                outcome = row.verdict.outcome
                record |= {
                    "verdict": str(row.verdict),
                    "outcome": outcome,
                    "passed": outcome == "pass",
                }
        frame = pd.DataFrame.from_dict(records, orient="index").rename_axis(["factor", "subspace"])
        repaired = {name: found.repaired for name, found in findings.items() if found.repaired}
        return cls(f"Audit at {site}, held out, with 95% intervals", frame, repaired)

    @property
    def passed(self) -> Passed:
        """The verdict on each subspace as it was given."""
        given = self.frame["passed"].xs("given", level="subspace")
        return Passed((name, bool(passed)) for name, passed in given.items())

    def shown(self) -> pd.DataFrame:
        shown = self.frame[["verdict"]].copy()
        for key in ("r2", "variance", "angle", "swap", "collateral", "effect"):
            form = (
                "{:.0f}° (refits {:.0f} to {:.0f})"
                if key == "angle"
                else "{:z.2f} [{:z.2f}, {:z.2f}]"
            )
            cells = self.frame[[key, f"{key}_low", f"{key}_high"]].to_numpy()
            shown[key] = ["n/a" if pd.isna(cell[0]) else form.format(*cell) for cell in cells]
        to_readout = ["n/a" if pd.isna(a) else f"{a:.0f}°" for a in self.frame["readout_angle"]]
        shown.insert(4, "readout_angle", to_readout)
        shown["carried"] = ["n/a" if pd.isna(c) else f"{c:z.2f}" for c in self.frame["carried"]]
        given = shown.index.get_level_values("subspace") == "given"
        # A repair that is no better repeats the row above, as does each row without evidence.
        repeats = (shown == shown.shift()).all(axis=1) | (self.frame["outcome"] == "no evidence")
        return shown[given | ~repeats]
