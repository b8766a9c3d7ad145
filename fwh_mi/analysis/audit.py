"""Is a subspace that reads a factor also one through which the model uses it?"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.analysis import causal, uncertainty
from fwh_mi.analysis.estimators import pattern_of
from fwh_mi.analysis.probing import probe_inside
from fwh_mi.analysis.readings import Readings
from fwh_mi.analysis.trials import Bench
from fwh_mi.errors import require
from fwh_mi.geometry.angles import paired_overlap
from fwh_mi.geometry.subspace import Subspace

SWAP_SHARE = 0.8  # Of the encode subspace's swap.
LEAST_SWAP = 0.05
COLLATERAL_MARGIN = 0.05  # Above the encode subspace's collateral.
LEAST_R2 = 0.5


def audit(
    bench: Bench,
    readings: Readings,
    given: Mapping[str, Subspace],
    writes: Mapping[str, Subspace],
    seed: int,
) -> tuple[list[dict[str, Any]], dict[str, Subspace]]:
    """Four rows a factor (given, repaired, encode and random), and the repairs."""
    generator, tried = torch.Generator().manual_seed(seed), {}
    for name, subspace in given.items():
        noise = torch.randn(subspace.basis.shape, generator=generator)
        repair = pattern_of(readings, name, subspace.basis.detach())
        tried[name, "given"] = subspace
        tried[name, "repaired"] = readings.subspace(name, repair, "pattern")
        tried[name, "encode"] = writes[name]
        tried[name, "random"] = readings.subspace(name, noise, "random")
    swaps = causal.swaps(bench, readings, [(name, s) for (name, _), s in tried.items()])
    refits = {name: uncertainty.resampled(readings, writes[name], seed) for name in given}

    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for ((name, role), subspace), (swap, effect) in zip(tried.items(), swaps, strict=True):
        row = rows[name, role] = {"factor": name, "subspace": role}
        groups = readings.design.groups[effect.base]
        spilled = swap.spilled if len(writes) > 1 else swap.spilled * torch.nan
        ratios = _reading_terms(readings, name, subspace) | {
            "swap": (swap.gained, swap.before, groups),
            "collateral": (spilled, swap.before, groups),
        }
        for key, (top, bottom, among) in ratios.items():
            row[key] = float(top.sum() / bottom.sum())
            samples = uncertainty.ratio_samples(top, bottom, among, seed)
            row[f"{key}_low"], row[f"{key}_high"] = uncertainty.interval(samples)
        bases = torch.cat([writes[name].basis[None], refits[name]])
        cosines = paired_overlap(subspace.basis.detach()[None], bases).sqrt().clamp(max=1)
        angles = cosines.acos().rad2deg()
        row["angle"] = float(angles[0])
        # Resampling only adds to a small angle, so the interval is stretched to hold the estimate.
        ends = (row["angle"], *uncertainty.interval(angles[1:]))
        row["angle_low"], row["angle_high"] = min(ends), max(ends)
    for (name, _), row in rows.items():
        row["verdict"] = verdict(row, rows[name, "encode"], rows[name, "random"])
        row["passed"] = row["verdict"].startswith("pass")
    better = {n: rows[n, "given"]["swap"] > rows[n, "repaired"]["swap"] for n in given}
    kept = {n for n in given if better[n] and rows[n, "given"]["passed"]}
    return list(rows.values()), {n: tried[n, "given" if n in kept else "repaired"] for n in given}


def verdict(row: Mapping[str, Any], encode: Mapping[str, Any], random: Mapping[str, Any]) -> str:
    if not encode["swap"] >= LEAST_SWAP:
        return "unclear: patching here barely moves the model"
    if random["swap_high"] >= min(encode["swap_low"], SWAP_SHARE * encode["swap"]):
        return "unclear: a random subspace of this rank does as well"
    if not row["swap"] >= SWAP_SHARE * encode["swap"]:
        if row["r2"] >= LEAST_R2:
            return "fail: reads the factor, but does not steer it"
        return "fail: neither reads nor steers the factor"
    if row["collateral"] > encode["collateral"] + COLLATERAL_MARGIN:
        return "fail: steers the factor, but moves others too"
    if math.isnan(row["collateral"]):
        return "pass: steers the factor (collateral not measured)"
    return "pass: steers the factor cleanly"


def _reading_terms(
    readings: Readings, name: str, subspace: Subspace
) -> dict[str, tuple[Tensor, Tensor, Tensor]]:
    """R² and variance held, each as a ratio of sums over held-out rows, with the rows' groups."""
    design, sets = readings.design, readings.design.sets(name, held_out=True)
    values, probe = design.factors[name].values, probe_inside(readings, name, subspace)
    rows = (design.held_out & values[:, 0, 0].isfinite()).nonzero()[:, 0]
    y = values[rows].double()
    predicted = (readings.x @ probe.weight.float())[rows] + probe.bias
    total = (y - y.mean((0, 1))).square().sum((1, 2))
    sizes = [
        torch.stack([(x @ subspace.basis.detach()).square().sum(1), x.square().sum(1)])
        for x, _ in readings.deviations(name, sets)
    ]
    inside, whole = torch.cat(sizes, 1).view(2, len(sets), -1).sum(2)
    return {
        "r2": (total - (y - predicted).square().sum((1, 2)), total, design.groups[rows]),
        "variance": (inside, whole, design.groups[sets[:, 0]]),
    }


def probe_weights(probe: Any, readings: Readings) -> Float[Tensor, "d_model k"]:
    """A fitted scikit-learn model's linear map, through any scaling or PCA in its pipeline."""
    width = readings.x.shape[-1]
    require(hasattr(probe, "n_features_in_"), "the probe has not been fitted")
    require(probe.n_features_in_ == width, f"the probe was not fitted on {width} features")
    read = getattr(probe, "decision_function", None) or probe.predict
    sample = readings.x[:: max(1, len(readings.x) // 8), -1].double().numpy()
    points = np.concatenate([np.zeros((1, width)), np.eye(width), sample])
    outputs = np.asarray(read(points)).reshape(len(points), -1)
    require(outputs.dtype.kind == "f", "the probe is not linear, so it has no subspace")
    weights = outputs[1 : width + 1] - outputs[0]
    error = np.abs(sample @ weights + outputs[0] - outputs[width + 1 :]).max()
    require(error <= 1e-4 * np.abs(outputs).max(), "the probe is not linear, so it has no subspace")
    # Outputs that sum to 1 leave one more direction, which is only the fit's rounding.
    left, singular, _ = np.linalg.svd(weights, full_matrices=False)
    real = singular > 1e-3 * singular[0]
    return torch.from_numpy(weights if real.all() else left[:, real])
