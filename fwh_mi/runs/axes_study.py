"""Everything that is measured on a language model's axes, and the verdict."""

from itertools import combinations
from typing import Any, NamedTuple

from fwh_mi.analysis import uncertainty
from fwh_mi.analysis.study import Study
from fwh_mi.design import Design
from fwh_mi.geometry.angles import off_diagonal, overlap_matrix, paired_overlap
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.language.frames import grammar, post_style_grammar
from fwh_mi.runs import measure

RELIABLE = 0.7


class AxesOutcome(NamedTuple):
    results: dict[str, Any]
    subspaces: dict[str, Subspace]
    by_layer: dict[int, dict[str, Subspace]]


def study_axes(
    model: Any,
    design: Design | None = None,
    layer: int | None = None,
    every_layer: bool = False,
    patching: bool = False,
    seed: int = 0,
) -> AxesOutcome:
    """With no design, the built-in grammar beside the post's style of pairs.

    `layer` defaults to three quarters of the depth, which is 9 in GPT-2-small.
    """
    layer = model.cfg.n_layers * 3 // 4 if layer is None else layer
    built_in, design = design is None, design or grammar(model, seed)
    depths, by_layer, known = [], {}, None
    for n, at in enumerate(Study.by_layer(model, design, seed=seed) if every_layer else ()):
        if not all(at.readings.within(name).xx.trace() > 0 for name in at.factors):
            continue
        by_layer[n] = at.encode()
        swap, overlaps = at.swap().frame, overlap_matrix(list(by_layer[n].values()))
        depths.append(
            {"layer": n, "ridge_r2": at.r2(), "abs_cos": overlaps.sqrt().tolist()}
            | {"overlap": measure.mean(off_diagonal(overlaps))}
            | {"swap": {name: float(swap[name][name]) for name in at.factors}}
        )
        if n == layer:
            known = at.readings.x + at.readings.raw_offset
    study = Study(model, design, layer, seed=seed, activations=known)

    writes = study.encode()
    used = {str(subspace.origin.estimator) for subspace in writes.values()}
    default = used.pop() if len(used) == 1 else "encode"
    tried = {default: writes} | {name: study.decode(name) for name in ("ols", "ridge")}
    if patching:
        tried["patching"] = study.encode("patching")
    results = {
        "model": model.cfg.model_name,
        "layer": layer,
        "site": study.site,
        "seed": seed,
        "pairs_scored": {name: len(pairs.base) for name, pairs in study.bench.pairs.items()},
        "has_answers": study.bench.outputs.names,
        **_geometry(study),
        "encode": default,
        "estimators": {name: measure.scores(study, found, writes) for name, found in tried.items()},
        "audit": measure.records(study.audit(tried["ridge"])),
        "steering": measure.steering(study, {"encode": writes, "ridge": tried["ridge"]}),
        "flips": measure.records(study.flips()) if study.bench.outputs.names else [],
        "by_layer": depths,
    }
    if built_in:
        results["post_style"] = _geometry(
            Study(model, post_style_grammar(model, seed), layer, seed=seed)
        )
    results["verdict"] = verdict(results)
    return AxesOutcome(results, writes, by_layer)


def verdict(results: dict[str, Any]) -> str:
    names, cosines = results["axes"], results["abs_cos"]
    sentences = []
    if shaky := [name for name in names if results["reliability"][name] < RELIABLE]:
        sentences.append(f"Not reliable across halves of the data: {', '.join(shaky)}.")
    if sign_free := [name for name in names if not results["directed"][name]]:
        sentences.append(
            f"The sides of {', '.join(sign_free)} have no consistent direction, so the sign-free "
            "vary_one subspace stands in; --orient COLUMN turns the pairs to agree."
        )
    if len(names) > 1:
        largest, i, j = max((cosines[i][j], i, j) for i, j in combinations(range(len(names)), 2))
        chance = results["chance"]["covariance_matched"]["p95_of_largest"]
        side = "within" if largest <= chance else "above"
        sentences.append(
            f"The largest |cos| is {largest:.2f} ({names[i]}, {names[j]}), "
            f"{side} covariance-matched chance for the largest ({chance:.2f})."
        )
    given = [row for row in results["audit"] if row["subspace"] == "given"]
    for start, wording in (
        ("pass", "passes"),
        ("fail", "fails"),
        ("unclear", "cannot be judged by"),
    ):
        if axes := [row["factor"] for row in given if row["verdict"].startswith(start)]:
            sentences.append(f"The ridge probe {wording} the steering audit on {', '.join(axes)}.")
    return " ".join(sentences)


def _geometry(study: Study) -> dict[str, Any]:
    writes, factors = study.encode(), study.design.factors
    refits = [uncertainty.resampled(study.readings, found, study.seed) for found in writes.values()]
    return {
        "axes": study.factors,
        "sides": {name: factor.sides for name, factor in factors.items()},
        "directed": study.readings.directed,
        "abs_cos": overlap_matrix(list(writes.values())).sqrt().tolist(),
        "abs_cos_interval": [
            [uncertainty.interval(paired_overlap(a, b).sqrt()) for b in refits] for a in refits
        ],
        "ridge_r2": study.r2(),
        "reliability": measure.reliabilities(study, writes, power=0.5),
        "chance": measure.chance_levels(study, writes, power=0.5),
        "notes": list(study.design.notes),
    }
