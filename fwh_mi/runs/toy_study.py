"""Everything that is measured on a trained toy."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from functools import reduce
from operator import add
from typing import NamedTuple, cast

import torch

from fwh_mi.backends.prefixes import distinct
from fwh_mi.discovery import discover
from fwh_mi.geometry.angles import off_diagonal, overlap_matrix
from fwh_mi.geometry.moments import cumulative_variance, dims
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.results import Beliefs, Discovered, Measured, Predicted, ToyResults, Trained, WorldFacts
from fwh_mi.runs import measure
from fwh_mi.runs.recovery import recovered
from fwh_mi.runs.toy_verdict import verdict
from fwh_mi.scores.causal import collateral_floor
from fwh_mi.scores.probing import leaks
from fwh_mi.settings import Analysis
from fwh_mi.study import Study
from fwh_mi.toys.run import Run
from fwh_mi.worlds.world import kronecker

SHARES = (0.95, 0.99)
ISOLATED = ("vary_one", "ols", "ridge")
BELIEFS_DRAWN = 1500
JOINT_SAMPLE = 1024
DISCOVERY_READS = 28_000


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
            **_measure(study, rank, thorough, ISOLATED),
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
            untrained=_measure(control, rank, thorough=False, isolated=()),
            leaks=leaks(study.readings, writes).tolist(),
            ablation=study.ablation(writes).frame.to_numpy().tolist(),
            discovery=_discovery(run, study, control),
            angles={name: measure.records(study.angles(probes[name])) for name in ("ols", "ridge")},
            writers=_writers(study, writes),
            answers=None,
            verdict=None,
        )
        if converged:
            results["answers"], results["verdict"] = verdict(results)
        return ToyOutcome(results, writes, {name: _beliefs(study, name) for name in study.factors})


def _measure(study: Study, rank: int | None, thorough: bool, isolated: Sequence[str]) -> Measured:
    samples = study.readings.fit
    smallest = min(sample.rank for sample in samples.values())
    regression_rank = rank if rank and rank <= smallest else None  # It has no more to give.
    tried = {
        "vary_one": study.encode("vary_one", rank),
        "mean_difference": study.encode("mean_difference", regression_rank),
    }
    if thorough:
        tried["patching"] = study.encode("patching", rank)
    for name in ("ols", "ridge", "pattern")[: 2 + thorough]:
        tried[name] = study.decode(name, regression_rank)
    ranks = range(1, min(6, study.readings.x.shape[-1]) + 1)
    by_rank = [overlap_matrix(list(study.encode("vary_one", k).values())) for k in ranks]
    return Measured(
        encode="vary_one",
        dims={str(share): study.dims(share) for share in SHARES},
        cumulative_variance=cumulative_variance(study.variances).tolist(),
        r2=study.r2(),
        ridge_penalty={name: sample.penalty for name, sample in samples.items()},
        overlap_by_rank=[measure.mean(off_diagonal(matrix)) for matrix in by_rank],
        estimators={
            name: measure.scores(study, s, tried["vary_one"], name in isolated)
            for name, s in tried.items()
        },
    )


def _discovery(run: Run, study: Study, control: Study) -> Discovered:
    """On ordinary sequences, which tell nothing of the factors."""
    world, seed = run.world, run.settings.seed
    length, generator = run.settings.context, torch.Generator().manual_seed(seed + 1)
    tokens = world.tokens(world.sample(DISCOVERY_READS // (length - 1), length, generator))[:, :-1]
    found, nothing = (discover(s.model, tokens, site=s.site, seed=seed) for s in (study, control))
    known = (
        None if found.codebook is None else world.codes.subtokens(torch.arange(world.vocab_size))
    )
    scored = recovered(found, study.encode(), known)
    scored["untrained_count"] = nothing.count
    return scored


def _writers(study: Study, writes: dict[str, Subspace]) -> dict[str, dict[str, float]]:
    """With each layer's heads taken together."""
    if not (study.site.between_blocks and study.runner.backend.facts.heads):
        return {}
    frame = study.writers(writes, confirm=0).frame.reset_index().sort_values(["layer", "site"])
    frame["part"] = frame["part"].str.replace(r"head (\d+)\.\d+", r"attention \1", regex=True)
    shares = frame.groupby(["factor", "part"], sort=False)["share"].sum()
    return {name: shares[name].to_dict() for name in writes}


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
