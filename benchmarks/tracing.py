"""The trace's estimates beside a real patch of every cell, on GPT-2's grammar."""

import fwh_mi as fwh
from benchmarks.timing import Rows, timed

PAIRS = 12


def against_patching() -> Rows:
    model = fwh.load_model("gpt2", "cpu")
    design = fwh.grammar(model)
    yield ["factor", "cells", "rank correlation", "mean error", "seconds: estimated, all patched"]
    for name in design.factors:
        quick, full = (
            timed(lambda n=name, c=count: fwh.trace(model, design, n, pairs=PAIRS, confirm=c))
            for count in (0, 10**6)
        )
        cells = full.value.frame.drop(index=model.cfg.n_layers - 1, level="layer")  # Zero or one.
        rank = cells["estimate"].corr(cells["patched"], "spearman")
        error = (cells["estimate"] - cells["patched"]).abs().mean()
        seconds = f"{quick.seconds:.1f}, {full.seconds - quick.seconds:.0f}"
        yield [name, str(len(cells)), f"{rank:.2f}", f"{error:.2f}", seconds]
