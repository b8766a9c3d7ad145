"""Everything that is measured on a language model's axes, and the verdict."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import torch

from fwh_mi.backends.prefixes import distinct
from fwh_mi.backends.protocol import Model
from fwh_mi.backends.registry import backend_of
from fwh_mi.data.design import Design
from fwh_mi.data.neutral import PASSAGES
from fwh_mi.designs import grammar, post_style_grammar
from fwh_mi.discovery import Discovery, discover, discover_unlabelled, require_enough
from fwh_mi.estimators import resampling
from fwh_mi.estimators.linear import refitter
from fwh_mi.geometry.angles import off_diagonal, overlap, overlap_matrix, paired_overlap
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.results import AxesResults, Cells, Depth, Geometry, Tuned, Unlabelled
from fwh_mi.runs import measure
from fwh_mi.runs.recovery import recovered
from fwh_mi.scores import tuning
from fwh_mi.scores.batch import has_target
from fwh_mi.scores.doses import advice
from fwh_mi.steering import auditor
from fwh_mi.study import Study
from fwh_mi.tracing import trace

RELIABLE = 0.7


class AxesOutcome(NamedTuple):
    results: AxesResults
    subspaces: dict[str, dict[str, Subspace]]  # By folder.


def study_axes(
    model: Model,
    design: Design | None = None,
    layer: int | None = None,
    every_layer: bool = False,
    extras: Sequence[str] = (),
    seed: int = 0,
    neutral: Sequence[str] = PASSAGES,
) -> AxesOutcome:
    """With no design, the built-in grammar beside the post's style of pairs.

    `extras` may name
    the estimators patching and sign_free, trace and discover.
    With `every_layer`, steering is tuned against `neutral`.
    """
    built_in, design = design is None, design or grammar(model, seed)
    layer = design.default_layer(backend_of(model).facts.layers) if layer is None else layer
    # These two may refuse the design, so they come before the long work.
    traceable = [name for name in design.factors if has_target(design, name)] or None
    traces = trace(model, design, traceable, seed=seed).results if "trace" in extras else {}
    if "discover" in extras:
        require_enough(len(distinct(design.tokens, design.positions)))
    depths, saved, known = [], {}, None
    for n, at in enumerate(Study.by_layer(model, design, seed=seed) if every_layer else ()):
        with at.unchanged():
            saved[f"layer-{n}"] = _directions(at)
            depths.append(_depth(at, n, saved[f"layer-{n}"]))
        if n == layer:
            known = at.readings.raw(torch.arange(len(design.tokens)))
    study = Study(model, design, layer, seed=seed, activations=known)
    with study.unchanged():
        writes = saved[""] = _directions(study)
        tried = {"mean_difference": writes}
        tried |= {name: study.decode(name, factors=writes) for name in ("ols", "ridge")}
        if "patching" in extras:
            tried["patching"] = study.encode(
                "patching", factors=[n for n in writes if has_target(design, n)]
            )
        if "sign_free" in extras:
            tried["sign_free"] = saved["sign_free"] = study.encode("sign_free")
        answered = study.bench.predictions.asked
        acting = [n for n in writes if has_target(design, n) or design.factors[n].prompted]
        steered = {
            label: {name: found[name] for name in acting}
            for label, found in (("encode", writes), ("ridge", tried["ridge"]))
        }
        read = study.readouts_of(writes)
        results = AxesResults(
            **_geometry(study, writes),
            model=str(study.readings.origin.model),
            layer=layer,
            site=study.site,
            place=design.place,
            seed=seed,
            routes=study.runner.taken,
            pairs_scored={name: len(pairs.base) for name, pairs in study.bench.pairs.items()},
            has_answers=answered,
            encode="mean_difference",
            estimators={
                k: measure.scores(study, each, writes, k in ("mean_difference", "ridge"))
                for k, each in tried.items()
                if each
            },
            audit=measure.records(study.audit(dict.fromkeys(study.factors) | tried["ridge"])),
            steering=measure.steering(study, steered) if steered["encode"] else {},
            flips=measure.records(study.flips(writes))
            if answered and any(has_target(design, n) for n in writes)
            else [],
            by_layer=depths,
            angles={"ridge": measure.records(study.angles({n: tried["ridge"][n] for n in read}))}
            if read
            else {},
            traces=traces,
            tuning=_tuning(study, saved, neutral) if every_layer else {},
            verdict="",
        )
        if "discover" in extras:
            found = discover_unlabelled(study)
            results["discovery"], saved["discovered"] = recovered(found, writes), _by_name(found)
    if built_in:
        styled = Study(model, post_style_grammar(model, seed), layer, seed=seed)
        with styled.unchanged():
            results["post_style"] = _geometry(styled, _directions(styled))
    results["verdict"] = verdict(results)
    return AxesOutcome(results, saved)


def study_unlabelled(
    model: Model, texts: Sequence[str], layer: int | None, seed: int
) -> tuple[Unlabelled, dict[str, Subspace]]:
    found = discover(model, texts, layer, seed=seed)
    name = backend_of(model).facts.name
    return Unlabelled(model=name, site=found.site, discovery=recovered(found, {})), _by_name(found)


def _by_name(found: Discovery) -> dict[str, Subspace]:
    return {str(subspace.origin.factor): subspace for subspace in found.subspaces}


def verdict(results: AxesResults) -> str:
    names, cosines = results["axes"], results["cos"]
    rows = {(row["factor"], row["subspace"]): row for row in results["audit"]}
    found, sentences = [name for name in names if results["directed"][name]], []
    for name in names:
        outcome, _, reason = str(rows[name, "encode"]["verdict"]).partition(": ")
        if outcome != "pass":
            lead = {"no evidence": "No evidence of {}", "fail": "The direction of {} fails"}
            sentences.append(
                f"{lead.get(outcome, f'The direction of {{}} is {outcome}').format(name)}: "
                f"{reason}."
            )
    if len(found) < len(names):
        sentences.append(
            "No direction is saved without evidence. If some pairs face the other way, --orient "
            "turns them; --sign-free gives their main axis, whatever the labels."
        )
    if shaky := [name for name in found if results["reliability"][name] < RELIABLE]:
        sentences.append(f"Not reliable across halves of the data: {', '.join(shaky)}.")
    for role, subject in (("encode", "The direction"), ("given", "The ridge probe")):
        for outcome, wording in (("pass", "passes"), ("fail", "fails"))[: 1 + (role == "given")]:
            if axes := [name for name in found if rows[name, role]["outcome"] == outcome]:
                why = str(rows[axes[0], role]["verdict"]).partition(": ")[2]
                example = f" On {axes[0]}: {why}." * (outcome == "fail")
                sentences.append(
                    f"{subject} {wording} the steering audit on {', '.join(axes)}.{example}"
                )
    sentences += [f"For {name}: {advice(tuned)}" for name, tuned in results["tuning"].items()]
    if results["by_layer"] and (
        untuned := [name for name in found if name not in results["tuning"]]
    ):
        sentences.append(
            f"No steering was tuned for {', '.join(untuned)}: that takes two values, and four "
            "held-out groups."
        )
    lines = [n for n in map(names.index, found) if not math.isnan(cosines[n][n])]
    if len(lines) > 1:
        i, j = max(combinations(lines, 2), key=lambda p: abs(cosines[p[0]][p[1]]))
        chance = results["chance"]["covariance_matched"]["p95_of_largest"]
        sentences.append(
            f"The closest axes are {names[i]} and {names[j]}, at cosine {cosines[i][j]:+.2f}; "
            f"random directions in these activations reach ±{chance:.2f}."
        )
    return " ".join(sentences)


def _directions(study: Study) -> dict[str, Subspace]:
    return study.encode(factors=[name for name, test in study.evidence().items() if test.found])


def _tuning(
    study: Study, saved: Mapping[str, Mapping[str, Subspace]], neutral: Sequence[str]
) -> dict[str, Tuned]:
    """For each two-valued axis that has directions, and held-out groups enough to halve."""
    found, layers = {}, tuning.default_layers(study.runner.backend.facts.layers)
    for name, factor in study.design.factors.items():
        directions = {n: saved[f"layer-{n}"][name] for n in layers if name in saved[f"layer-{n}"]}
        if factor.sides and directions and tuning.halves(study.design, name, study.seed):
            audit = auditor(study.model, study.design, name, study.seed)
            found[name] = tuning.tuned(study.runner, directions, neutral, audit, seed=study.seed)
    return found


def _table[Cell](
    study: Study, writes: Mapping[str, Subspace], cell: Callable[[str, str], Cell], blank: Cell
) -> list[list[Cell]]:
    names = study.factors
    return [[cell(a, b) if a in writes and b in writes else blank for b in names] for a in names]


def _abs_cos(study: Study, writes: Mapping[str, Subspace]) -> Cells:
    """The root of the overlap, which for two lines is the size of their cosine."""
    return _table(study, writes, lambda a, b: overlap(writes[a], writes[b]) ** 0.5, math.nan)


def _depth(study: Study, layer: int, writes: Mapping[str, Subspace]) -> Depth:
    swap = study.swap(writes).frame if writes else {}
    varied = all(map(study.readings.varies, study.factors))
    return Depth(
        layer=layer,
        ridge_r2=study.r2() if varied else dict.fromkeys(study.factors, math.nan),
        abs_cos=_abs_cos(study, writes),
        overlap=measure.mean(off_diagonal(overlap_matrix(list(writes.values())))),
        swap={n: float(swap[n][n]) if n in writes else math.nan for n in study.factors},
    )


def _geometry(study: Study, writes: Mapping[str, Subspace]) -> Geometry:
    fit, blank = study.readings.fit, (math.nan, math.nan)
    fits = {
        n: resampling.resampled(fit[n], refitter(s), s.rank, study.seed) for n, s in writes.items()
    }
    lines = {name: found for name, found in writes.items() if found.rank == 1}
    # A refit's own sign is arbitrary.
    turned = {n: (fits[n] * (s.basis.T @ fits[n]).sign())[..., 0] for n, s in lines.items()}
    signed = study.cosines(lines).frame if lines else {}
    return Geometry(
        axes=study.factors,
        sides={
            name: list(factor.levels or factor.sides or ())
            for name, factor in study.design.factors.items()
        },
        evidence={name: test.p for name, test in study.evidence().items()},
        directed={name: name in writes for name in study.factors},
        cos=_table(study, lines, lambda a, b: float(signed[a][b]), math.nan),
        cos_interval=_table(
            study, lines, lambda a, b: resampling.interval((turned[a] * turned[b]).sum(1)), blank
        ),
        abs_cos=_abs_cos(study, writes),
        abs_cos_interval=_table(
            study,
            writes,
            lambda a, b: resampling.interval(paired_overlap(fits[a], fits[b]).sqrt()),
            blank,
        ),
        ridge_r2=study.r2(),
        reliability=dict.fromkeys(study.factors, math.nan)
        | measure.reliabilities(study, writes, 0.5),
        chance=measure.chance_levels(study, writes, power=0.5),
        notes=list(study.design.notes),
    )
