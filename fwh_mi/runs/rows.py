"""One flat row of headline figures for each cell of a sweep."""

from typing import cast

import pandas as pd
import torch

from fwh_mi.geometry.angles import off_diagonal
from fwh_mi.results import AxesResults, Row, ToyResults
from fwh_mi.runs.cells import Cell, Outcome, status
from fwh_mi.runs.measure import mean

SCORES = ("r2", "overlap", "max_cosine", "isolation", "e1", "e4_off_diagonal", "swap", "collateral")
WITH_CURVES = ("joint", "dynamics")


def row(cell: Cell, outcome: Outcome) -> Row:
    point = cell.point
    found: Row = {
        "sweep": point.sweep,
        "label": point.label(),
        "cell": cell.key,
        "status": status(outcome),
    } | point.values
    if point.toy:
        spec = cell.config["world"]
        found |= cell.config["training"] | {"world": spec["kind"], "noise": spec.get("noise", 0)}
        found["factors"] = len(spec.get("factors") or spec["variants"])
    if not isinstance(outcome, dict):
        return found
    found |= _toy(cast(ToyResults, outcome)) if point.toy else _axes(cast(AxesResults, outcome))
    half_way = pd.DataFrame({k: s["collateral_half_way"] for k, s in outcome["steering"].items()})
    # Estimators are compared on the factors that every one of them can steer that far.
    found |= half_way.astype(float).dropna().mean().add_suffix("_steering_collateral").to_dict()
    found["factors_steered"] = len(half_way.dropna())
    if point.sweep in WITH_CURVES:
        found["curve"] = [
            [p["step"], *(round(g, 4) for g in (p["gap"], *p["per_factor"]))]
            for p in cast(ToyResults, outcome)["training"]["curve"]
        ]
    return {key: float(f"{v:.6g}") if isinstance(v, float) else v for key, v in found.items()}


def _toy(results: ToyResults) -> Row:
    training, estimators, encode = results["training"], results["estimators"], results["encode"]
    sources = {name: estimators[name] for name in ("ols", "ridge")}
    sources |= {
        "encode": estimators[encode],
        "untrained": results["untrained"]["estimators"][encode],
    }
    found = results["discovery"]
    cosines = [
        c for each in estimators["ols"]["per_factor"].values() for c in each["cosines_with_encode"]
    ]
    return {
        "encode": encode,
        "steps_taken": training["steps"],
        "scale": cast(dict[str, float], training["recipe"]["initial scales"])["others"],
        "decay": training["recipe"].get("head decay", 0),
        "gap": training["gap_closed"],
        "worst_gap": min(training["gap_closed_per_factor"]),
        "worst_r2": min(results["r2"].values()),
        "dims": results["dims"]["0.95"],
        "dims_99": results["dims"]["0.99"],
        "untrained_dims": results["untrained"]["dims"]["0.95"],
        "factored_dims": results["predicted"]["factored"]["0.95"],
        "vary_one_dims_sum": results["vary_one_dims"]["sum"],
        "vary_one_dims_union": results["vary_one_dims"]["union"],
        "ols_cosine_with_encode": mean(cosines),
        "worst_r2_inside": min(each["r2"] for each in estimators[encode]["per_factor"].values()),
        "worst_swap": min(each["swap"] for each in estimators[encode]["per_factor"].values()),
        "ablation_off_diagonal": mean(off_diagonal(torch.tensor(results["ablation"])).abs()),
        "verdict": (results["verdict"] or "none").partition(".")[0],
        "found": found["count"],
        "found_untrained": found.get("untrained_count"),
        "found_overlap": min(found["overlap"].values()),
        "found_matched": sum(overlap >= 0.98 for overlap in found["overlap"].values()),
        "found_codebook": found.get("codebook"),
    } | {f"{name}_{key}": dict(scores)[key] for name, scores in sources.items() for key in SCORES}


def _axes(results: AxesResults) -> Row:
    found: Row = {}
    for prefix, source in (("", results), ("post_style_", results["post_style"])):
        found[f"{prefix}worst_r2"] = min(source["ridge_r2"].values())
        found[f"{prefix}largest_cos"] = pd.Series(
            [c for i, line in enumerate(source["abs_cos"]) for c in line[:i]], dtype=float
        ).max()
    return found
