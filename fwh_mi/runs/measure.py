"""The measurements that the toy and the language study share, as plain data."""

import math
from collections.abc import Iterable, Mapping
from itertools import combinations

import numpy as np
import pandas as pd
import torch

from fwh_mi.estimators import resampling
from fwh_mi.estimators.linear import refitter
from fwh_mi.geometry.angles import off_diagonal, overlap, principal_cosines, share_a_direction
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.results import Chance, FactorScores, Plain, Scores, Steering
from fwh_mi.scores import causal, probing
from fwh_mi.scores.tables import Table
from fwh_mi.study import Study

HALF_WAY = 0.5


def mean(values: Iterable[object]) -> float:
    """Of the values that are defined; NaN if there are none."""
    return float(torch.tensor(np.array(list(values), float)).nanmean())


def records(table: Table) -> list[dict[str, Plain]]:
    return table.to_frame().reset_index().to_dict("records")


def scores(
    study: Study,
    subspaces: Mapping[str, Subspace],
    writes: Mapping[str, Subspace],
    isolate: bool = True,
) -> Scores:
    """`writes` are the default encode subspaces, of those factors that have one.

    Isolation takes a patch for each two factors, so it is left out unless `isolate`.
    """
    readings, e1, names = study.readings, study.e1(subspaces)["e1"], list(subspaces)
    swaps = causal.swaps(study.bench, readings, list(subspaces.items()))
    effects = dict(zip(names, swaps, strict=True))
    matrices = {
        "overlap": study.overlap(subspaces).frame,
        "e4": study.e4(subspaces).frame,
        "e4_refit": study.e4(subspaces, refit=True).frame,
        "swap": causal.swap_matrix(study.bench, effects)[names],
    }
    if isolate:
        matrices["isolation"] = causal.isolation(study.bench, readings, subspaces)[names]
    carried = off_diagonal(torch.tensor(matrices["isolation"].to_numpy())) if isolate else None
    each = {
        name: FactorScores(
            r2=probing.r2_inside(readings, name, subspace),
            variance_held=probing.variance_held(readings, name, subspace),
            e1=float(e1[name]),
            swap=effects[name].swap,
            collateral=effects[name].collateral,
            overlap_with_encode=overlap(subspace, writes[name]) if name in writes else math.nan,
            cosines_with_encode=principal_cosines(subspace, writes[name]).tolist()
            if name in writes
            else [],
            rank=subspace.rank,
            estimator=subspace.origin.estimator,
        )
        for name, subspace in subspaces.items()
    }
    off = {key: mean(off_diagonal(torch.tensor(m.to_numpy())).abs()) for key, m in matrices.items()}
    members, rows = list(subspaces.values()), each.values()
    parted = not share_a_direction([member.basis for member in members])
    return Scores(
        r2=mean(row["r2"] for row in rows),
        variance_held=mean(row["variance_held"] for row in rows),
        e1=mean(e1),
        swap=mean(effect.swap for effect in swaps),
        collateral=mean(effect.collateral for effect in swaps),
        overlap_with_encode=mean(row["overlap_with_encode"] for row in rows),
        overlap=off["overlap"],
        max_cosine=mean(principal_cosines(a, b)[0] for a, b in combinations(members, 2)),
        isolation=float(pd.Series(carried, dtype=float).max()),
        e4_off_diagonal=off["e4"],
        e4_refit_off_diagonal=off["e4_refit"],
        orthogonalizing_loss=causal.orthogonalizing_loss(study.bench, readings, subspaces)
        if parted
        else math.nan,
        per_factor=each,
        matrices={key: frame.to_numpy().tolist() for key, frame in matrices.items()},
    )


def chance_levels(
    study: Study, writes: Mapping[str, Subspace], power: float = 1
) -> dict[str, Chance]:
    """Chance overlap, or with power 0.5 |cos|: for one pair, and for the largest of all pairs."""
    factors = [(study.readings.fit[name], found.rank) for name, found in writes.items()]
    levels = 0.95, 0.95 ** (1 / max(1, math.comb(len(writes), 2)))
    chance = {}
    for kind, samples in resampling.chance_overlaps(factors, study.seed).items():
        one, largest = (float(samples.quantile(level) ** power) for level in levels)
        chance[kind] = Chance(mean=float((samples**power).mean()), p95=one, p95_of_largest=largest)
    return chance


def reliabilities(
    study: Study, writes: Mapping[str, Subspace], power: float = 1
) -> dict[str, float]:
    fit = study.readings.fit
    return {
        name: resampling.reliability(fit[name], refitter(found), found.rank, study.seed) ** power
        for name, found in writes.items()
    }


def steering(study: Study, tried: Mapping[str, Mapping[str, Subspace]]) -> dict[str, Steering]:
    """Each estimator's curves, and each factor's collateral when steered half of the way."""
    found = {}
    for label, subspaces in tried.items():
        curves = study.steering(subspaces)
        half_way = {
            name: causal.collateral_at(HALF_WAY, list(curve["effect"]), list(curve["collateral"]))
            for name, curve in curves.frame.groupby(level=0, sort=False)
        }
        found[label] = Steering(curve=records(curves), collateral_half_way=half_way)
    return found
