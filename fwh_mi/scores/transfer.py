"""One study's subspace, scored on another design or at another layer."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor
lazy from sklearn.metrics import roc_auc_score

from fwh_mi.data.design import Design
from fwh_mi.errors import require
from fwh_mi.estimators.readings import Readings
from fwh_mi.geometry.angles import overlap
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.scores import causal
from fwh_mi.scores.batch import Pairs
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
    sides = [[side.casefold() for side in f.sides or ()] for f in (mine, factor)]
    sign = (
        -1 if sides[0] and sides[0] == sides[1][::-1] else 1
    )  # The same names, the other way round.
    read = read if sign > 0 else 1 - read
    accuracy = auc = math.nan
    if factor.sides:
        accuracy, auc = float(((read > 0.5) == y).double().mean()), float(roc_auc_score(y, read))
    elif factor.levels:
        accuracy = float((read.argmax(1) == y.argmax(1)).double().mean())
    kept = torch.isin(torch.stack(bench.pairs[theirs]), rows).all(0)
    if not kept.all():
        pairs = Pairs(*(each[kept] for each in bench.pairs[theirs]))
        bench = Bench(bench.runner, bench.depth, {theirs: pairs})
    tried = [(theirs, moved), (theirs, own)]
    carried, native = (
        (e.swap for e in causal.swaps(bench, target, tried)) if kept.any() else [math.nan] * 2
    )
    signed = subspace.rank == own.rank == 1 and subspace.units and own.units
    return Transferred(
        cosine=sign * float(subspace.basis[:, 0] @ own.basis[:, 0]) if signed else math.nan,
        overlap=overlap(subspace, own),
        r2=float(1 - (read - y).square().sum() / (y - y.mean(0)).square().sum()),
        accuracy=accuracy,
        auc=auc,
        swap=carried,
        own_swap=native,
    )


def _unseen(design: Design, rows: Int[Tensor, " n"], source: Design) -> Int[Tensor, " m"]:
    """Those of `rows` whose texts were not among the source's fitting rows."""

    def texts(of: Design, chosen: Tensor) -> list[tuple[int, ...]]:
        ends = of.scored_at.maximum(of.positions[:, -1])[chosen].tolist()
        return [tuple(t[: n + 1]) for t, n in zip(of.tokens[chosen].tolist(), ends, strict=True)]

    fitted = set(texts(source, ~source.held_out))
    return rows[torch.tensor([text not in fitted for text in texts(design, rows)])]
