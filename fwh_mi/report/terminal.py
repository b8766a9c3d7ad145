"""Summaries that fit one screen. Users' text is printed as text, never as markup or escapes."""

from pathlib import Path
from typing import NamedTuple

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.status import Status
from rich.table import Table
from rich.text import Text

from fwh_mi.errors import printable, shortened


class Grid(NamedTuple):
    header: list[str]
    rows: list[list[str]]


class Summary(NamedTuple):
    title: str
    facts: list[str]
    grids: list[Grid]
    verdict: str | None
    warning: str | None = None
    key: str | None = None  # What the columns mean.


def number(value: float | None, digits: int = 3) -> str:
    return "n/a" if value is None or value != value else f"{value:z.{digits}f}"


def working(what: str) -> Status:
    """A spinner, if there is a terminal to show it in."""
    return Console(stderr=True).status(Text(printable(what)))


def show(summary: Summary, report: Path) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if summary.warning:
        console.print(summary.warning, style="bold red")
    console.print(printable(summary.title), style="bold")
    for fact in summary.facts:
        console.print(printable(fact))
    for grid in summary.grids:
        table = Table(box=SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for n, heading in enumerate(grid.header):
            table.add_column(
                shortened(heading, 16), justify="right" if n else "left", overflow="fold"
            )
        for name, *cells in grid.rows:
            table.add_row(shortened(name, 16), *map(printable, cells))
        console.print(table)
    if summary.key:
        console.print(summary.key, style="dim")
    console.print(printable(f"Report: {report}"), soft_wrap=True)
    if summary.verdict:
        console.print(printable(f"Verdict: {summary.verdict}"), style="bold")
