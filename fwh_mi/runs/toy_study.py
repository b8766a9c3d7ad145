"""Everything that is measured on a trained toy, and the verdict."""

import math
from dataclasses import asdict
from functools import reduce
from operator import add
from typing import NamedTuple, cast

import torch

from fwh_mi.backends.prefixes import distinct
from fwh_mi.geometry.angles import off_diagonal, overlap_matrix
from fwh_mi.geometry.moments import cumulative_variance, dims
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.results import Beliefs, Measured, Predicted, ToyResults, Trained, WorldFacts
from fwh_mi.runs import measure
from fwh_mi.scores.causal import collateral_floor
from fwh_mi.scores.verdicts import LEAST_SHARE, MOST_COLLATERAL
from fwh_mi.settings import Analysis
from fwh_mi.study import Study
from fwh_mi.toys.run import Run
from fwh_mi.worlds.world import kronecker

SHARES = (0.95, 0.99)
BELIEFS_DRAWN = 1500
JOINT_SAMPLE = 1024
# A model is called factored if its encode subspaces reach the first in R² and swap, and keep
# within the second in overlap, E1 and E4.
AT_LEAST, AT_MOST = 0.9, 0.05


class ToyOutcome(NamedTuple):
    results: ToyResults
    subspaces: dict[str, Subspace]
    beliefs: dict[str, Beliefs]


def study_toy(run: Run, analysis: Analysis, thorough: bool = True) -> ToyOutcome:
    """`thorough` adds the patching and pattern estimators and the ridge path."""
    site, rank = analysis.site, analysis.rank
    seed, converged = run.settings.seed, run.training.converged
    design = run.world.vary_one(length=run.settings.context, seed=seed)
    study, control = (Study(m, design, site=site, seed=seed) for m in (run.model, run.untrained()))
    with study.unchanged(), control.unchanged():
        writes = study.encode(rank=rank)
        probes = {"encode": writes} | {name: study.decode(name) for name in ("ols", "ridge")}
        results = ToyResults(
            **_measure(study, rank, writes, thorough),
            status="converged" if converged else "NOT CONVERGED",
            world=WorldFacts(
                kind=run.world.kind, factors=run.world.names, vocabulary=run.world.vocab_size
            ),
            settings=asdict(run.settings),
            training=cast(Trained, asdict(run.training)),
            site=study.site,
            own_dims=sum(sample.rank for sample in study.readings.fit.values()),
            predicted=_predicted_dims(study),
            vary_one_dims=_vary_one_dims(study),
            collateral_floor=measure.mean(
                collateral_floor(design, *p) for p in study.bench.pairs.items()
            ),
            chance=measure.chance_levels(study, writes),
            reliability=measure.reliabilities(study, writes),
            steering=measure.steering(study, probes),
            ridge_path=measure.records(study.ridge_path()) if thorough else [],
            untrained=_measure(control, rank, writes, thorough=False),
            verdict=None,
        )
        results["verdict"] = verdict(results) if converged else None
        return ToyOutcome(results, writes, {name: _beliefs(study, name) for name in study.factors})


def verdict(results: ToyResults) -> str:
    encode, probe = (results["estimators"][name] for name in (results["encode"], "ols"))
    spill = MOST_COLLATERAL + results["collateral_floor"]
    high = {"r2": encode["r2"], "swap": encode["swap"]}
    low = {
        "overlap": encode["overlap"],
        "e1": encode["e1"],
        "e4_off_diagonal": encode["e4_off_diagonal"],
    }
    missed = {key: value for key, value in high.items() if not value >= AT_LEAST}
    missed |= {key: value for key, value in low.items() if abs(value) > AT_MOST}
    missed |= {"collateral": encode["collateral"]} if encode["collateral"] > spill else {}
    swaps = f"patching it swaps {encode['swap']:.2f}"
    if missed:
        misses = ", ".join(f"{key} is {value:.2f}" for key, value in missed.items())
        model = f"Not cleanly factored at this site and rank: {misses}."
    elif len(results["r2"]) == 1:
        model = f"The one factor has a subspace, and {swaps}."
    else:
        model = f"Factored: each factor has a subspace of its own, and {swaps}."
    if probe["swap"] < LEAST_SHARE * encode["swap"]:
        cost = f"but swaps only {probe['swap']:.2f}: it does not read where the model writes"
    elif probe["collateral"] > spill:
        cost = f"and swaps {probe['swap']:.2f}, but with collateral {probe['collateral']:.2f}"
    else:
        cost = f"and swaps {probe['swap']:.2f}"
    return f"{model} The ols probe decodes at R² {probe['r2']:.2f} {cost}."


def _measure(
    study: Study, rank: int | None, writes: dict[str, Subspace], thorough: bool
) -> Measured:
    default, samples = str(next(iter(writes.values())).origin.estimator), study.readings.fit
    smallest = min(sample.rank for sample in samples.values())
    regression_rank = rank if rank and rank <= smallest else None  # It has no more to give.
    tried = {
        "vary_one": study.encode("vary_one", rank),
        "mean_difference": study.encode("mean_difference", regression_rank),
    }
    # At the trained model's ranks, so that the untrained control compares with it.
    tried[default] = {
        n: study.encode("vary_one", s.rank, factors=[n])[n] for n, s in writes.items()
    }
    if thorough:
        tried["patching"] = study.encode("patching", rank)
    for name in ("ols", "ridge", "pattern")[: 2 + thorough]:
        tried[name] = study.decode(name, regression_rank)
    ranks = range(1, min(6, study.readings.x.shape[-1]) + 1)
    by_rank = [overlap_matrix(list(study.encode("vary_one", k).values())) for k in ranks]
    return Measured(
        encode=default,
        dims={str(share): study.dims(share) for share in SHARES},
        cumulative_variance=cumulative_variance(study.variances).tolist(),
        r2=study.r2(),
        ridge_penalty={name: sample.penalty for name, sample in samples.items()},
        overlap_by_rank=[measure.mean(off_diagonal(matrix)) for matrix in by_rank],
        estimators={name: measure.scores(study, s, tried[default]) for name, s in tried.items()},
    )


def _beliefs(study: Study, name: str) -> Beliefs:
    (x, true), probe = study.activations(name, held_out=True), study.readings.probe(name)
    chosen = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:BELIEFS_DRAWN]
    return Beliefs(true[chosen].tolist(), (x[chosen].double() @ probe.weight + probe.bias).tolist())


def _vary_one_dims(study: Study) -> dict[str, int]:
    """Dims at 95% of what each factor moves, summed over factors and for all of it pooled."""
    moved = [sample.within for sample in study.readings.fit.values()]
    pooled = reduce(add, (each.of_columns(slice(0)) for each in moved))
    counts = [dims(each.spectrum.variances, SHARES[0]) for each in moved]
    return {"sum": sum(counts), "union": dims(pooled.spectrum.variances, SHARES[0])}


def _predicted_dims(study: Study) -> dict[str, Predicted]:
    """The same count for the beliefs side by side, and for their Kronecker product."""
    once = distinct(study.design.tokens, study.design.positions)
    beliefs = [factor.values.flatten(0, 1)[once] for factor in study.design.factors.values()]
    sampled = math.prod(belief.shape[1] for belief in beliefs) > JOINT_SAMPLE

    def predicted(covariance: torch.Tensor, lower_bound: bool) -> Predicted:
        variances = torch.linalg.eigvalsh(torch.atleast_2d(covariance)).flip(0).clamp(min=0)
        return {
            "0.95": dims(variances, 0.95),
            "0.99": dims(variances, 0.99),
            "lower_bound": lower_bound,
            "cumulative_variance": cumulative_variance(variances)[:256].tolist(),
        }

    if sampled:
        # The product's Gram matrix is the product of the factors'. A sample gives a lower bound.
        rows = torch.randperm(len(once), generator=torch.Generator().manual_seed(0))[:JOINT_SAMPLE]
        joint = torch.ones(len(rows), len(rows), dtype=torch.float64)
        for belief in beliefs:
            joint *= belief[rows] @ belief[rows].T
        joint = joint - joint.mean(0) - joint.mean(1, keepdim=True) + joint.mean()
    else:
        joint = kronecker(beliefs).T.cov()
    side_by_side = torch.cat(beliefs, 1).T.cov()
    return {"factored": predicted(side_by_side, False), "joint": predicted(joint, sampled)}
