"""Drawing that notebooks and reports share. It never touches pyplot's global state."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from fwh_mi.errors import shortened

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
GREY = "#777777"


def panels(
    rows: int, columns: int, width: float = 3.6, height: float = 3.0
) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_prop_cycle(color=COLOURS)
    return figure, grid


def label(text: object, most: int = 28) -> str:
    """Users' text, safe from being read as mathematics or hidden from a legend."""
    plain = shortened(text, most)
    return " " * plain.startswith("_") + plain.replace("$", r"\$")


def heatmap(
    axes: Axes,
    values: object,
    rows: Sequence[object],
    columns: Sequence[object],
    title: str,
    signed: bool = False,
) -> AxesImage:
    """On one scale, from 0 or if `signed` from -1, to 1, so that any two can be compared by eye."""
    cells = np.array(values, dtype=float)
    image = axes.imshow(
        cells, cmap="RdBu" if signed else "Blues", vmin=-signed, vmax=1, aspect="auto"
    )
    size = 8 if max(cells.shape) <= 12 else 6
    step = 1 + len(columns) // 20
    names = [label(c, 18) for c in columns][::step]
    axes.set_xticks(range(0, len(columns), step), names, size=size, rotation=45, ha="right")
    axes.set_yticks(range(len(rows)), [label(r, 18) for r in rows], size=size)
    axes.set_title(title, size=10)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    if cells.shape[1] <= 9:
        for (i, j), value in np.ndenumerate(cells):
            text = "n/a" if np.isnan(value) else f"{round(value, 2) + 0:.2f}"
            colour = "white" if value > 0.6 or (signed and value < -0.6) else "black"
            axes.text(j, i, text, ha="center", va="center", size=7, color=colour)
    return image


def render(figure: Figure, kind: str = "png", dpi: int = 160) -> bytes:
    buffer = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # Journals refuse the default Type 3 fonts.
        figure.savefig(buffer, format=kind, dpi=dpi)
    figure.set_layout_engine("none")  # Laid out now; another format need not do it again.
    return buffer.getvalue()
