"""Drawing that notebooks and reports share. It never touches pyplot's global state."""

import io
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.ft2font import FT2Font
from matplotlib.image import AxesImage
from matplotlib.text import Text

from fwh_mi import storage
from fwh_mi.errors import shortened
from fwh_mi.results import Traced

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
GREY = "#777777"
_fallbacks: list[str] = []  # Installed fonts that have characters which the default one lacks.
_tagged: dict[str, str] = {}


def panels(
    rows: int, columns: int, width: float = 3.6, height: float = 3.0
) -> tuple[Figure, np.ndarray]:
    figure = _Legible(figsize=(columns * width, rows * height), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_prop_cycle(color=COLOURS)
    return figure, grid


def label(text: object, most: int = 28) -> str:
    """Users' text, safe from being read as mathematics or hidden from a legend.

    If no installed font can draw it, a tag stands for it, which `key_to` explains.
    """
    plain = shortened(text, most)
    if not all(map(_can_draw, plain)):
        tag = f"#{storage.fingerprint(str(text))[:4]}"
        _tagged[tag] = str(text)
        return tag
    return " " * plain.startswith("_") + plain.replace("$", r"\$")


def key_to(figure: Figure) -> str:
    """What the tags in a figure stand for, as a sentence; empty if it has none."""
    drawn = " ".join(text.get_text() for text in figure.findobj(Text)) if _tagged else ""
    entries = [f"{tag} is {text}" for tag, text in _tagged.items() if tag in drawn]
    return f" In the figure, {'; '.join(entries)}." if entries else ""


class _Legible(Figure):
    def draw(self, renderer: Any) -> None:
        for text in self.findobj(Text) if _fallbacks else ():
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *_fallbacks])))
        super().draw(renderer)


@cache
def _can_draw(character: str) -> bool:
    if get_font(findfont(FontProperties())).get_char_index(ord(character)):
        return True
    for font in fontManager.ttflist:
        # The Last Resort font draws a box for every character.
        if "Last Resort" not in font.name and FT2Font(font.fname).get_char_index(ord(character)):
            _fallbacks.append(font.name)
            return True
    return False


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


def trace_figure(traces: Mapping[str, Traced]) -> Figure:
    """A row of three heat maps for each factor."""
    layers, words = np.max([np.shape(traced["written"]) for traced in traces.values()], 0)
    figure, grid = panels(len(traces), 3, max(3, 1.4 + 0.3 * words), 1.7 + 0.18 * layers)
    for row, (name, traced) in zip(grid, traces.items(), strict=True):
        _trace_row(figure, row, traced)
        row[0].set_ylabel(f"{label(name)}: layer")
    return figure


def _trace_row(figure: Figure, row_of_axes: np.ndarray, traced: Traced) -> None:
    layers, words = ["embed", *range(len(traced["written"]) - 1)], traced["words"]
    titles = {
        "written": "Written\n(step over the stream's length)",
        "alignment": "Lined up\n(cosine of write and readout)",
        "estimate": "Effect of patching\n(colour estimated; numbers real)",
    }
    for axes, (key, title) in zip(row_of_axes, titles.items(), strict=True):
        cells = np.array(dict(traced)[key], float)
        top = max(np.nanmax(cells), 1e-3) if key == "written" else 1
        colours = (
            {"cmap": "Greens", "vmin": 0} if key == "written" else {"cmap": "RdBu", "vmin": -1}
        )
        image = axes.imshow(cells, vmax=top, aspect="auto", origin="lower", **colours)
        figure.colorbar(image, ax=axes, pad=0.02).ax.tick_params(labelsize=7)
        axes.set_xticks(
            range(len(words)), [label(w, 18) for w in words], size=8, rotation=45, ha="right"
        )
        axes.set_yticks(range(len(layers)), layers, size=8)
        axes.set_title(title, size=9)
        axes.set_facecolor("#e4e4e4")
    for (row, column), value in np.ndenumerate(np.array(traced["patched"], float)):
        if not np.isnan(value):
            colour = "white" if abs(traced["estimate"][row][column]) > 0.6 else "black"
            axes.text(column, row, f"{value:z.2f}", ha="center", va="center", size=7, color=colour)


def render(figure: Figure, kind: str = "png", dpi: int = 160) -> bytes:
    buffer = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # Journals refuse the default Type 3 fonts.
        figure.savefig(buffer, format=kind, dpi=dpi)
    figure.set_layout_engine("none")  # Laid out now; another format need not do it again.
    return buffer.getvalue()
