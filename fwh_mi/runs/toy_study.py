"""Everything that is measured on a trained toy, and the verdict."""

import math
from dataclasses import asdict
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import torch

from fwh_mi.analysis.causal import collateral_floor
from fwh_mi.analysis.estimators import own_rank
from fwh_mi.analysis.study import Study
from fwh_mi.geometry.angles import off_diagonal, overlap_matrix
from fwh_mi.geometry.moments import cumulative_variance, dims
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.models.run import Run
from fwh_mi.runs import measure
from fwh_mi.settings import Analysis
from fwh_mi.worlds.world import kronecker

SHARES = (0.95, 0.99)
BELIEFS_DRAWN = 1500
JOINT_SAMPLE = 1024
# A model is called factored if its encode subspaces meet all of these.
AT_LEAST = {"r2": 0.9, "swap": 0.9}
AT_MOST = {"overlap": 0.05, "e1": 0.05, "e4_off_diagonal": 0.05, "collateral": 0.05}


class ToyOutcome(NamedTuple):
    results: dict[str, Any]
    subspaces: dict[str, Subspace]
    beliefs: dict[str, tuple[Any, Any]]  # True and recovered, for drawing.


def study_toy(run: Run, analysis: Analysis, thorough: bool = True) -> ToyOutcome:
    """`thorough` adds the patching and pattern estimators and the ridge path."""
    site, rank = analysis.site, analysis.rank
    seed, converged = run.settings.seed, run.training.converged
    design = run.world.vary_one(length=run.settings.context, seed=seed)
    study, control = (Study(m, design, site=site, seed=seed) for m in (run.model, run.untrained()))
    writes = study.encode(rank=rank)
    trained = _measure(study, rank, writes, thorough)
    probes = {"encode": writes} | {name: study.decode(name) for name in ("ols", "ridge")}
    results = {
        "status": "converged" if converged else "NOT CONVERGED",
        "world": {
            "kind": run.world.kind,
            "factors": run.world.names,
            "vocabulary": run.world.vocab_size,
        },
        "settings": asdict(run.settings),
        "training": asdict(run.training),
        "site": study.site,
        **trained,
        "own_dims": sum(own_rank(study.readings, name) for name in study.factors),
        "predicted": _predicted_dims(study),
        "vary_one_dims": _vary_one_dims(study),
        "collateral_floor": measure.mean([collateral_floor(study.bench, n) for n in study.factors]),
        "chance": measure.chance_levels(study, writes),
        "reliability": measure.reliabilities(study, writes),
        "steering": measure.steering(study, probes),
        "ridge_path": measure.records(study.ridge_path()) if thorough else [],
        "untrained": _measure(control, rank, writes, thorough=False),
    }
    results["verdict"] = verdict(results) if converged else None
    beliefs = {}
    for name in study.factors:
        x, true = study.activations(name, held_out=True)
        probe = study.readings.probe(name)
        chosen = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:BELIEFS_DRAWN]
        beliefs[name] = (
            true[chosen].numpy(),
            (x[chosen].double() @ probe.weight + probe.bias).numpy(),
        )
    return ToyOutcome(results, writes, beliefs)


def verdict(results: dict[str, Any]) -> str:
    encode, probe = (results["estimators"][name] for name in (results["encode"], "ols"))
    misses = [
        f"{key} is {encode[key]:.2f}" for key, low in AT_LEAST.items() if not encode[key] >= low
    ]
    limits = AT_MOST | {"collateral": AT_MOST["collateral"] + results["collateral_floor"]}
    misses += [f"{key} is {encode[key]:.2f}" for key in limits if abs(encode[key]) > limits[key]]
    swaps = f"patching it swaps {encode['swap']:.2f}"
    if misses:
        model = f"Not cleanly factored at this site and rank: {', '.join(misses)}."
    elif len(results["r2"]) == 1:
        model = f"The one factor has a subspace, and {swaps}."
    else:
        model = f"Factored: each factor has a subspace of its own, and {swaps}."
    if probe["swap"] < 0.8 * encode["swap"]:
        cost = f"but swaps only {probe['swap']:.2f}: it does not read where the model writes"
    elif probe["collateral"] > encode["collateral"] + 0.05:
        cost = f"and swaps {probe['swap']:.2f}, but with collateral {probe['collateral']:.2f}"
    else:
        cost = f"and swaps {probe['swap']:.2f}"
    return f"{model} The ols probe decodes at R² {probe['r2']:.2f} {cost}."


def _measure(
    study: Study, rank: int | None, writes: dict[str, Subspace], thorough: bool
) -> dict[str, Any]:
    default = str(next(iter(writes.values())).origin.estimator)
    smallest = min(own_rank(study.readings, name) for name in study.factors)
    regression_rank = rank if rank and rank <= smallest else None  # It has no more to give.
    tried = {
        "vary_one": study.encode("vary_one", rank),
        "mean_difference": study.encode("mean_difference", regression_rank),
    }
    # At the trained model's ranks, so that the untrained control compares with it.
    at = {k: study.encode("vary_one", k) for k in {subspace.rank for subspace in writes.values()}}
    tried[default] = {name: at[subspace.rank][name] for name, subspace in writes.items()}
    if thorough:
        tried["patching"] = study.encode("patching", rank)
    for name in ("ols", "ridge", "pattern")[: 2 + thorough]:
        tried[name] = study.decode(name, regression_rank)
    ranks = range(1, min(6, study.model.cfg.d_model) + 1)
    by_rank = [overlap_matrix(list(study.encode("vary_one", k).values())) for k in ranks]
    return {
        "encode": default,
        "dims": {str(share): study.dims(share) for share in SHARES},
        "cumulative_variance": cumulative_variance(study.variances).tolist(),
        "r2": study.r2(),
        "ridge_penalty": study.readings.penalties,
        "overlap_by_rank": [measure.mean(off_diagonal(matrix)) for matrix in by_rank],
        "estimators": {name: measure.scores(study, s, tried[default]) for name, s in tried.items()},
    }


def _vary_one_dims(study: Study) -> dict[str, int]:
    """Dims at 95% of what each factor moves, summed over factors and for all of it pooled."""
    moved = [study.readings.within(name) for name in study.factors]
    pooled = reduce(add, (each.of_columns(slice(0)) for each in moved))
    counts = [dims(each.spectrum.variances, SHARES[0]) for each in moved]
    return {"sum": sum(counts), "union": dims(pooled.spectrum.variances, SHARES[0])}


def _predicted_dims(study: Study) -> dict[str, Any]:
    """The same count for the beliefs side by side, and for their Kronecker product."""
    beliefs = [f.values.flatten(0, 1)[study.distinct] for f in study.design.factors.values()]
    sampled = math.prod(belief.shape[1] for belief in beliefs) > JOINT_SAMPLE

    def variances(covariance: torch.Tensor) -> torch.Tensor:
        return torch.linalg.eigvalsh(torch.atleast_2d(covariance)).flip(0).clamp(min=0)

    if sampled:
        # The product's Gram matrix is the product of the factors'. A sample gives a lower bound.
        rows = torch.randperm(len(beliefs[0]), generator=torch.Generator().manual_seed(0))[
            :JOINT_SAMPLE
        ]
        joint = torch.ones(len(rows), len(rows), dtype=torch.float64)
        for belief in beliefs:
            joint *= belief[rows] @ belief[rows].T
        joint = joint - joint.mean(0) - joint.mean(1, keepdim=True) + joint.mean()
    else:
        joint = kronecker(beliefs).T.cov()
    spectra = {"factored": variances(torch.cat(beliefs, 1).T.cov()), "joint": variances(joint)}
    return {
        name: {str(share): dims(spectrum, share) for share in SHARES}
        | {"lower_bound": sampled and name == "joint"}
        | {"cumulative_variance": cumulative_variance(spectrum)[:256].tolist()}
        for name, spectrum in spectra.items()
    }
