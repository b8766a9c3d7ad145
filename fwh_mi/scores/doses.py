"""A tuning's results in words and as a figure, for notebooks and reports alike."""

import pandas as pd
lazy from matplotlib import colormaps
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import LogLocator

from fwh_mi.results import Tuned
from fwh_mi.scores.verdicts import REJECTED
lazy from fwh_mi.scores import plots


def advice(tuned: Tuned) -> str:
    best, towards = tuned["best"], tuned["towards"]
    if best is None:
        return f"No setting is recommended: every one tried has KL above {tuned['budget']:g}."
    (low, high), setting = best["effect_interval"], f"layer {best['layer']}, by {best['by']:g}"
    shift = (
        f"shifts the held-out log-odds towards {towards} by {best['effect']:+.2f} "
        f"[{low:+.2f}, {high:+.2f}], where random vectors reach ±{best['random']:.2f}"
    )
    if best["verdict"].startswith(REJECTED):
        return (
            f"No setting is recommended: at layer {best['layer']} the audit says {best['verdict']}."
        )
    if not best["works"]:
        return f"No setting is recommended: the best ({setting}) {shift}."
    damage = f"On neutral text KL is {best['kl']:.3f} and loss rises {best['loss']:z.3f} a token."
    return f"Steer at {setting}: it {shift}. {damage} The audit there says {best['verdict']}."


def dose_figure(tuned: Tuned) -> Figure:

    figure, grid = plots.panels(1, 2, 4.4, 3.4)
    frame, best = pd.DataFrame(tuned["curve"]), tuned["best"]
    layers = frame.groupby("layer")
    labels = {"kl": "KL on neutral text (nats per token)", "loss": "Rise in loss on neutral text"}
    for axes, (key, label) in zip(grid.flat, labels.items(), strict=True):
        for n, (layer, curve) in enumerate(layers):
            colour = colormaps["viridis"](0.92 * n / max(1, len(layers) - 1))
            axes.plot(curve[key], curve["effect"], ".-", color=colour, label=f"layer {layer}")
        if best and best["works"]:
            star = {"color": plots.COLOURS[1], "markersize": 12, "label": "recommended"}
            axes.plot(dict(best)[key], best["effect"], "*", **star)
        axes.set_xlabel(label)
    grid[0, 0].axvline(tuned["budget"], color=plots.GREY, linestyle=":", label="budget")
    grid[0, 0].set(
        xscale="log", ylabel=f"Shift in log-odds towards\n{plots.label(tuned['towards'])}"
    )
    grid[0, 0].xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    grid[0, 0].xaxis.set_major_formatter("{x:g}")
    grid[0, 0].minorticks_off()
    figure.legend(handles=grid[0, 0].lines, loc="outside right center", frameon=False, fontsize=8)
    return figure
