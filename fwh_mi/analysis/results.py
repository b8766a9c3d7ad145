"""Results that show themselves in Jupyter, print in a terminal, and convert to DataFrames."""

import base64
import html
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pandas as pd

from fwh_mi.geometry.subspace import Subspace

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
    def plot(self) -> "Figure":
        raise NotImplementedError

    def _repr_html_(self) -> str:
        from fwh_mi.analysis.plots import render

        image = base64.b64encode(render(self.plot(), dpi=100)).decode()
        picture = f'<img alt="{html.escape(self.title)}" src="data:image/png;base64,{image}">'
        return f"{picture}<details><summary>Numbers</summary>{super()._repr_html_()}</details>"


class Matrix(Plotted):
    def plot(self) -> "Figure":
        from fwh_mi.analysis import plots

        frame = self.frame
        figure, grid = plots.panels(1, 1, 5.5, max(3.6, 1.2 + 0.22 * len(frame)))
        rows, columns = list(frame.index), list(frame.columns)
        figure.colorbar(
            plots.heatmap(grid[0, 0], frame, rows, columns, plots.label(self.title, 60))
        )
        grid[0, 0].set(ylabel=frame.index.name, xlabel=frame.columns.name)
        return figure


class Curves(Plotted):
    """Indexed by factor and a setting; one panel for each column."""

    def plot(self) -> "Figure":
        from fwh_mi.analysis import plots

        figure, grid = plots.panels(1, len(self.frame.columns), 3.2, 2.8)
        for axes, column in zip(grid.flat, self.frame.columns, strict=True):
            for name, curve in self.frame[column].groupby(level=0, sort=False):
                axes.plot(curve.droplevel(0), marker=".", label=plots.label(name))
            axes.set(xlabel=self.frame.index.names[1], ylabel=column, xscale="log")
        grid[0, 0].legend(fontsize=7, frameon=False)
        figure.suptitle(self.title, size=10)
        return figure


@dataclass(frozen=True, repr=False, eq=False)
class Audit(Table):
    """Indexed by factor and subspace. Each score has `_low` and `_high`, its 95% interval."""

    repaired: dict[str, Subspace] = field(default_factory=dict)
    """Each repair, or the subspace as given if that passes and swaps better."""

    @property
    def passed(self) -> dict[str, bool]:
        """The verdict on each subspace as it was given."""
        return {name: bool(self.frame["passed"][name, "given"]) for name in self.repaired}

    def shown(self) -> pd.DataFrame:
        shown = self.frame[["verdict"]].copy()
        for key in ("r2", "variance", "angle", "swap", "collateral"):
            form = "{:.0f}° [{:.0f}, {:.0f}]" if key == "angle" else "{:z.2f} [{:z.2f}, {:z.2f}]"
            cells = self.frame[[key, f"{key}_low", f"{key}_high"]].to_numpy()
            shown[key] = ["n/a" if pd.isna(cell[0]) else form.format(*cell) for cell in cells]
        return shown
