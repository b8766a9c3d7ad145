"""Is a subspace that reads a factor also one through which the model uses it?"""

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.estimators import resampling
from fwh_mi.estimators.linear import Estimator, pattern_of
from fwh_mi.estimators.readings import Readings
from fwh_mi.geometry.angles import angle, paired_overlap
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.scores import causal
from fwh_mi.scores.batch import Effect, has_target
from fwh_mi.scores.bench import Bench, Trial, tokens_rerun
from fwh_mi.scores.confounds import Confounds
from fwh_mi.scores.probing import probe_inside
from fwh_mi.scores.verdicts import LEAST_DIFFERENCE, Behaviour, Controls, Figures, Verdict, verdict

ROLES = ("given", "repaired", "encode", "random")
SHUFFLES = 19  # A subspace must beat them all, which chance does once in 20.
STEERED_READS = 64


class Estimate(NamedTuple):
    """With its 95% interval."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


class Row(NamedTuple):
    verdict: Verdict
    r2: Estimate = Estimate()
    variance: Estimate = Estimate()
    angle: Estimate = Estimate()
    swap: Estimate = Estimate()
    collateral: Estimate = Estimate()
    effect: Estimate = Estimate()
    readout_angle: float = math.nan
    whole: float = math.nan
    shuffled: float = math.nan
    carried: float = math.nan  # The largest swap of any other factor, from its own donors.


class Finding(NamedTuple):
    p: float
    rows: dict[str, Row]  # By role.
    repaired: Subspace | None


def audit(
    bench: Bench,
    confounds: Confounds,
    given: Mapping[str, Subspace | None],
    writes: Mapping[str, tuple[Subspace, Estimator]],
    readouts: Mapping[str, Subspace],
) -> dict[str, Finding]:
    """`writes` has the encode subspace, and its estimator, of each factor that has evidence."""
    readings = confounds.readings
    generator = torch.Generator().manual_seed(readings.seed)
    tried, trials = dict[str, dict[str, Subspace]](), dict[tuple[str, str, object], Trial]()
    for name, subspace in given.items():
        if subspace is None:
            continue
        tried[name] = {"given": subspace}
        if name in writes:
            repair = pattern_of(readings.fit[name], subspace.basis.detach())
            noise = torch.randn(subspace.basis.shape, generator=generator)
            tried[name] |= {
                "repaired": confounds.marked(readings.subspace(name, repair, "pattern")),
                "encode": writes[name][0],
                "random": readings.subspace(name, noise, "random"),
            }
            trials |= _controls(bench, readings, name, tried[name])
    effects = dict(zip(trials, bench.run(readings, list(trials.values())), strict=True))
    patches = {(n, "patched", role): (n, s) for n in tried for role, s in tried[n].items()}
    effects |= zip(patches, causal.swaps(bench, readings, list(patches.values())), strict=True)

    findings = {}
    for name, subspace in given.items():
        mine = {key[1:]: effect for key, effect in effects.items() if key[0] == name}
        if name in writes:
            findings[name] = _judged(
                bench, confounds, name, tried[name], mine, writes[name][1], readouts.get(name)
            )
            continue
        p = readings.evidence(name).p
        reason = f"the labels cannot be told from chance (p = {p:.2g}); "
        rows = dict.fromkeys(
            ROLES, Row(Verdict("no evidence", reason + confounds.what_differs(name)))
        )
        if subspace is not None:
            rows["given"] = _measured(
                rows["given"], readings, name, subspace, mine["patched", "given"]
            )
        findings[name] = Finding(p, rows, None)
    return findings


def _controls(
    bench: Bench, readings: Readings, name: str, tried: Mapping[str, Subspace]
) -> dict[tuple[str, str, object], Trial]:
    """The whole vector, and signed steps by the true and by shuffled labels, on the same pairs.

    Patching cannot serve for those: shuffled labels may give a strong factor's own line, only short
    and facing either way.
    """
    values = readings.design.factors[name].values
    every = max(
        1, len(bench.pairs[name].base) // max(16, STEERED_READS // tokens_rerun(readings.design))
    )
    every = 1 if readings.design.factors[name].prompted else every  # There the step is the test.

    def stepped(slope: Float[Tensor, "value d"]) -> Trial:
        return Trial(
            name,
            lambda p: lambda x: x + ((values[p.donor] - values[p.base]).double() @ slope).to(x),
            every,
            swaps=False,
        )

    sample, trials = readings.fit[name], dict[tuple[str, str, object], Trial]()
    # An unrelated donor's whole vector would bring all else in it, so the class means stand in.
    unrelated = readings.design.factors[name].covariates is not None
    whole = (
        stepped(sample.slope)._replace(every=1) if unrelated else causal.replaced(readings, name)
    )
    trials[name, "patched", "whole"] = whole
    for role, subspace in tried.items():
        trials[name, "steered", role] = stepped(sample.slope @ subspace.basis @ subspace.basis.T)
    for n, slope in enumerate(resampling.shuffled_slopes(sample, SHUFFLES, readings.seed)):
        trials[name, "shuffled", n] = stepped(slope)
    return trials


def _judged(
    bench: Bench,
    confounds: Confounds,
    name: str,
    tried: Mapping[str, Subspace],
    effects: Mapping[tuple[str, object], Effect],
    estimator: Estimator,
    readout: Subspace | None,
) -> Finding:
    readings, whole, encode = confounds.readings, effects["patched", "whole"], tried["encode"]
    carried = _carried(bench, readings, name, tried)
    controls = Controls(
        difference=float(whole.before.mean()),
        whole=whole.swap,
        encode=effects["patched", "encode"].swap,
        random=effects["patched", "random"].swap,
        shuffled=max(effects["shuffled", n].progress for n in range(SHUFFLES)),
        floor=causal.collateral_floor(readings.design, name, bench.pairs[name]),
        step=effects["steered", "encode"].progress,
        random_step=effects["steered", "random"].progress,
        kind=_behaviour(bench, name),
        agreement=float(whole.agreement.mean()),
    )
    refits = resampling.resampled(readings.fit[name], estimator, encode.rank, readings.seed)
    rows = {}
    for role, subspace in tried.items():
        row = _measured(
            Row(Verdict("unclear", "")), readings, name, subspace, effects["patched", role]
        )
        cosines = paired_overlap(subspace.basis[None], torch.cat([encode.basis[None], refits]))
        angles = cosines.sqrt().clamp(max=1).acos().rad2deg()
        step, mixed = effects["steered", role], confounds.find(name, subspace.basis)
        effect = _ratio(readings, step.advance, step.distance, step.base)
        figures = Figures(
            row.r2.value,
            row.swap.value,
            effect.value,
            effect.low,
            row.collateral.value,
            mixed,
            carried[role],
        )
        rows[role] = row._replace(
            verdict=verdict(figures, controls),
            angle=Estimate(float(angles[0]), *resampling.interval(angles[1:])),
            readout_angle=angle(subspace, readout) if readout else math.nan,
            whole=controls.whole,
            effect=effect,
            shuffled=controls.shuffled,
            carried=max((s for s in carried[role].values() if not math.isnan(s)), default=math.nan),
        )
    best = max(
        ROLES[:2], key=lambda role: (rows[role].verdict.outcome == "pass", rows[role].swap.value)
    )
    return Finding(readings.evidence(name).p, rows | {"repaired": rows[best]}, tried[best])


def _carried(
    bench: Bench, readings: Readings, name: str, tried: Mapping[str, Subspace]
) -> dict[str, dict[str, float]]:
    """For each role, each other factor's swap when that subspace is patched from its donors."""
    factors = readings.design.factors
    # Two files of pairs with the same answers may well be one factor.
    others = [
        other
        for other in factors
        if other != name
        and (
            bench.predictions.is_other(name, other)
            or factors[name].values[factors[other].sets].isfinite().all()
        )
    ]
    found = {role: dict.fromkeys(others, math.nan) for role in tried}
    cells = [(role, other) for role in tried if role != "random" for other in others]
    effects = causal.swaps(bench, readings, [(other, tried[role]) for role, other in cells])
    for (role, other), effect in zip(cells, effects, strict=True):
        if effect.before.mean() >= LEAST_DIFFERENCE:
            found[role][other] = effect.swap
    return found


def _behaviour(bench: Bench, name: str) -> Behaviour:
    if bench.runner.design.factors[name].prompted:
        return "responses"
    if not has_target(bench.runner.design, name):
        return "none"
    return "answers" if name in bench.predictions.names else "next token"


def _ratio(readings: Readings, top: Tensor, bottom: Tensor, rows: Int[Tensor, " n"]) -> Estimate:
    samples = resampling.ratio_samples(top, bottom, readings.design.groups[rows], readings.seed)
    return Estimate(float(top.sum() / bottom.sum()), *resampling.interval(samples))


def _measured(row: Row, readings: Readings, name: str, subspace: Subspace, patch: Effect) -> Row:
    """The row with its figures that are ratios of sums over held-out groups."""
    test, ratio = readings.test[name], partial(_ratio, readings)
    probe, rows = probe_inside(readings, name, subspace), test.regression.rows
    y = test.values[rows].double()
    errors = y - (readings.x @ probe.weight.float())[rows] - probe.bias
    total = (y - y.mean((0, 1))).square().sum((1, 2))
    sizes = [
        ((x @ subspace.basis).square().sum(1), x.square().sum(1), r)
        for x, _, r in test.deviations()
    ]
    return row._replace(
        r2=ratio(total - errors.square().sum((1, 2)), total, rows),
        variance=ratio(*map(torch.cat, zip(*sizes, strict=True))),
        swap=ratio(patch.before - patch.after, patch.before, patch.base),
        collateral=ratio(patch.spilled, patch.before, patch.base),
    )
