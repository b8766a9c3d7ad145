"""One study's subspace, scored on another design or at another layer."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from fwh_mi.data.design import Design
from fwh_mi.errors import require
from fwh_mi.estimators.readings import Readings
from fwh_mi.geometry.angles import overlap
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.scores import causal
from fwh_mi.scores.bench import Bench
from fwh_mi.scores.probing import probe_inside


class Transferred(NamedTuple):
    cosine: float
    overlap: float
    r2: float
    accuracy: float
    auc: float
    swap: float
    own_swap: float


def transfer(
    source: Readings, subspace: Subspace, target: Readings, bench: Bench, own: Subspace
) -> Transferred:
    """`own` is the target's encode subspace, and `bench` holds the target's pairs."""
    from sklearn.metrics import roc_auc_score

    name, theirs = str(subspace.origin.factor), str(own.origin.factor)
    mine, factor = source.design.factors[name], target.design.factors[theirs]
    levels = [[level.casefold() for level in f.levels or ()] for f in (mine, factor)]
    require(
        mine.values.shape[-1] == factor.values.shape[-1]
        and (levels[0] == levels[1] or not all(levels)),
        f"{name!r} has other values in the target; label both designs alike",
    )
    moved = Subspace(subspace.basis, target.site, origin=subspace.origin)
    moved.fingerprint = subspace.fingerprint
    moved = target.calibrated(theirs, moved)

    rows = _unseen(target.design, target.test[theirs].regression.rows, source.design)
    require(len(rows) > 1, "the target's held-out texts were all used to fit this study")
    probe = probe_inside(source, name, subspace)
    y = factor.values[rows].flatten(0, 1).double()
    read = target.x[rows].flatten(0, 1).double() @ probe.weight + probe.bias
    accuracy = auc = math.nan
    if factor.sides:
        accuracy, auc = float(((read > 0.5) == y).double().mean()), float(roc_auc_score(y, read))
    elif factor.levels:
        accuracy = float((read.argmax(1) == y.argmax(1)).double().mean())
    carried, native = causal.swaps(bench, target, [(theirs, moved), (theirs, own)])
    signed = subspace.rank == own.rank == 1 and subspace.units and own.units
    return Transferred(
        cosine=float(subspace.basis[:, 0] @ own.basis[:, 0]) if signed else math.nan,
        overlap=overlap(subspace, own),
        r2=float(1 - (read - y).square().sum() / (y - y.mean(0)).square().sum()),
        accuracy=accuracy,
        auc=auc,
        swap=carried.swap,
        own_swap=native.swap,
    )


def _unseen(design: Design, rows: Int[Tensor, " n"], source: Design) -> Int[Tensor, " m"]:
    """Those of `rows` whose texts were not among the source's fitting rows."""

    def texts(of: Design, chosen: Tensor) -> list[tuple[int, ...]]:
        ends = of.scored_at.maximum(of.positions[:, -1])[chosen].tolist()
        return [tuple(t[: n + 1]) for t, n in zip(of.tokens[chosen].tolist(), ends, strict=True)]

    fitted = set(texts(source, ~source.held_out))
    return rows[torch.tensor([text not in fitted for text in texts(design, rows)])]
