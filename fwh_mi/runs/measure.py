"""The measurements that the toy and the language study share, as plain data."""

import math
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import torch

from fwh_mi.analysis import causal, probing, uncertainty
from fwh_mi.analysis.results import Table
from fwh_mi.analysis.study import Study
from fwh_mi.geometry.angles import off_diagonal, overlap, principal_cosines, share_a_direction
from fwh_mi.geometry.subspace import Subspace

HALF_WAY = 0.5


def mean(values: Any) -> float:
    """Of the values that are defined; NaN if there are none."""
    return float(torch.as_tensor(values, dtype=torch.float64).nanmean())


def records(table: Table) -> list[dict[Any, Any]]:
    return table.to_frame().reset_index().to_dict("records")


def scores(
    study: Study, subspaces: Mapping[str, Subspace], writes: Mapping[str, Subspace]
) -> dict[str, Any]:
    """Each figure as a mean over factors, then for each factor, then the matrices."""
    readings, e1, swap = study.readings, study.e1(subspaces)["e1"], study.swap(subspaces).frame
    matrices = {
        "overlap": study.overlap(subspaces).frame,
        "e4": study.e4(subspaces).frame,
        "e4_refit": study.e4(subspaces, refit=True).frame,
        "swap": swap,
    }
    per_factor: dict[str, dict[str, Any]] = {
        name: {
            "r2": probing.r2_inside(readings, name, subspace),
            "variance_held": probing.variance_held(readings, name, subspace),
            "e1": float(e1[name]),
            "swap": float(swap[name][name]),
            "collateral": float(
                swap.loc[name].drop(name).sum(min_count=int(len(swap.columns) > 1))
            ),
            "overlap_with_encode": overlap(subspace, writes[name]),
            "cosines_with_encode": principal_cosines(subspace, writes[name]).tolist(),
            "rank": subspace.rank,
            "estimator": subspace.origin.estimator,
        }
        for name, subspace in subspaces.items()
    }
    means = ("r2", "variance_held", "e1", "swap", "collateral", "overlap_with_encode")
    off = {
        key: off_diagonal(torch.tensor(m.to_numpy())).abs()
        for key, m in matrices.items()
        if key != "swap"
    }
    members = list(subspaces.values())
    parted = not share_a_direction([member.basis for member in members])
    return {key: mean([row[key] for row in per_factor.values()]) for key in means} | {
        "overlap": mean(off["overlap"]),
        "max_cosine": mean([principal_cosines(a, b)[0] for a, b in combinations(members, 2)]),
        "e4_off_diagonal": mean(off["e4"]),
        "e4_refit_off_diagonal": mean(off["e4_refit"]),
        "orthogonalizing_loss": causal.orthogonalizing_loss(study.bench, readings, subspaces)
        if parted
        else None,
        "per_factor": per_factor,
        "matrices": {key: frame.to_numpy().tolist() for key, frame in matrices.items()},
    }


def chance_levels(study: Study, writes: Mapping[str, Subspace], power: float = 1) -> dict[str, Any]:
    """Chance overlap, or with power 0.5 |cos|: for one pair, and for the largest of all pairs."""
    nulls = uncertainty.chance_overlaps(study.readings, writes, study.seed)
    levels = {"p95": 0.95, "p95_of_largest": 0.95 ** (1 / max(1, math.comb(len(writes), 2)))}
    return {
        kind: {"mean": mean(samples**power)}
        | {name: float(samples.quantile(level) ** power) for name, level in levels.items()}
        for kind, samples in nulls.items()
    }


def reliabilities(
    study: Study, writes: Mapping[str, Subspace], power: float = 1
) -> dict[str, float]:
    return {
        name: uncertainty.reliability(study.readings, subspace, study.seed) ** power
        for name, subspace in writes.items()
    }


def steering(study: Study, tried: Mapping[str, Mapping[str, Subspace]]) -> dict[str, Any]:
    """Each estimator's curves, and each factor's collateral when steered half of the way."""
    found = {}
    for label, subspaces in tried.items():
        curves = study.steering(subspaces)
        half_way = {
            name: causal.collateral_at(HALF_WAY, list(curve["effect"]), list(curve["collateral"]))
            for name, curve in curves.frame.groupby(level=0, sort=False)
        }
        found[label] = {"curve": records(curves), "collateral_half_way": half_way}
    return found
