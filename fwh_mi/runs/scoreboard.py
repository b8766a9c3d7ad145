"""The published claims, each as checks on a sweep's rows.

A check holds if the mean over seeds lies in its range. A claim is reproduced if all of its checks
hold, partly if some do, and not reproduced if none does. It is incomplete if a check lacks data.
Only converged cells count, except where a claim is about training that falls short.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from fwh_mi.results import Judged, Row, Scored

type Where = Mapping[str, object]


class Check(NamedTuple):
    what: str
    column: str
    where: Where
    low: float = -math.inf
    high: float = math.inf
    less: tuple[str, Where] | None = None  # Subtract this column's mean over these rows.
    every: str | None = None  # Must hold at each value of this column, and for each head.
    converged_only: bool = True


class Claim(NamedTuple):
    name: str
    published: str
    checks: list[Check]


def _near(
    what: str,
    column: str,
    where: Where,
    value: float,
    every: str | None = None,
    converged_only: bool = True,
    less: Where | None = None,
) -> Check:
    """Within a fifth of the published figure, which with `less` is a change."""
    low, high = sorted((0.8 * value, 1.2 * value))
    return Check(
        what, column, where, low, high, (column, less) if less else None, every, converged_only
    )


def _at(factors: int, head: str = "joint") -> Where:
    return {"sweep": "factors", "factors": factors, "head": head}


def _wide(d_model: int, factors: int = 8) -> Where:
    return {"sweep": "width", "factors": factors, "d_model": d_model}


def _noisy(noise: float, steps: int = 2000) -> Where:
    return {"sweep": "noise", "noise": noise, "steps": steps}


FIVE = {"sweep": "init", "factors": 5, "init_scale": None, "head_decay": None}
SIXTEEN, GPT2 = _at(16, "factored"), {"sweep": "gpt2"}
UP_TO_16 = {"sweep": "factors", "factors": [*range(2, 17)]}
EIGHT_WIDE = {"sweep": "width", "factors": 8}
SAMPLED, EXACT = ({"sweep": "joint", "targets": targets} for targets in ("sampled", "exact"))

# fmt: off
CLAIMS = [
    Claim("Post 1", "About 5 dims at 2 factors and 10 at 4, unchanged at width 480", [
        _near("dims, 2 factors", "dims", _at(2), 5),
        _near("dims, 4 factors", "dims", _at(4), 10),
        *(Check(f"dims, {n} factors, width 480 less 120", "dims", _wide(480, n), -n / 2, n / 2,
                ("dims", _wide(120, n))) for n in (2, 5))]),
    Claim("Post 2", "Five beliefs are linearly recoverable, at R² near 1", [
        Check("worst R²", "worst_r2", FIVE, low=0.95)]),
    Claim("Post 3", "Max cosine of decode subspaces climbs to 0.8 at 16 factors", [
        _near("ols max cosine at 16", "ols_max_cosine", SIXTEEN, 0.8),
        Check("its rise from 2", "ols_max_cosine", SIXTEEN, low=0.1,
              less=("ols_max_cosine", _at(2)))]),
    Claim("Post 4", "Encode and decode cosines near 0.001; about 17 of 256 dims active", [
        Check("mean cosine, 5 factors", "ols_cosine_with_encode", FIVE, high=0.1),
        Check("mean cosine, 8 factors, width 256", "ols_cosine_with_encode", _wide(256), high=0.1),
        _near("dims there", "dims", _wide(256), 17)]),
    Claim("Post 5", "Decode overlap and the size of decode E1 grow with N; E1 near -0.65 at 16", [
        Check("ols overlap, 16 less 2", "ols_overlap", SIXTEEN, low=0.02,
              less=("ols_overlap", _at(2))),
        Check("ols E1, 16 less 2", "ols_e1", SIXTEEN, high=-0.05, less=("ols_e1", _at(2))),
        _near("ols E1 at 16", "ols_e1", SIXTEEN, -0.65)]),
    Claim("Post 6", "Encode overlap and E1 stay near zero from 2 to 16 (E1 +0.08 at 16)", [
        Check("encode overlap at each N", "encode_overlap", UP_TO_16, high=0.05,
              every="factors"),
        Check("encode E1 at each N", "encode_e1", UP_TO_16, -0.1, 0.1, every="factors")]),
    Claim("Post 7", "E4 is diagonal: off-diagonal mean at most 0.02 at 16", [
        Check("encode E4 off-diagonal", "encode_e4_off_diagonal", SIXTEEN, high=0.02),
        Check("the same for the model's own loss", "ablation_off_diagonal", SIXTEEN, high=0.02),
        Check("isolation: the most that another factor swaps", "encode_isolation", SIXTEEN,
              high=0.02)]),
    Claim("Post 8", "Joint and factored heads are two lines that share N = 8", [
        Check("encode overlap, factored less joint", "encode_overlap", _at(8, "factored"),
              -0.02, 0.02, ("encode_overlap", _at(8))),
        Check("encode E1, the same", "encode_e1", _at(8, "factored"), -0.05, 0.05,
              ("encode_e1", _at(8)))]),
    Claim("Post 9", "The joint head at 8 is optimisation-limited: at chance, with R² 0.25", [
        Check("gap closed, sampled targets", "gap", SAMPLED, high=0.05, converged_only=False),
        _near("worst R², sampled targets", "worst_r2", SAMPLED, 0.25, converged_only=False),
        Check("worst R², exact targets", "worst_r2", EXACT, high=0.5, converged_only=False)]),
    Claim("Post 10", "At N = 8 decode E1 is -0.49 at width 64, -0.19 at 512; encode E1 is flat", [
        _near("ols E1 at 64", "ols_e1", _wide(64), -0.49),
        _near("ols E1, 512 less 64", "ols_e1", _wide(512), 0.3, less=_wide(64)),
        Check("encode E1 at each width", "encode_e1", EIGHT_WIDE, -0.1, 0.1, every="d_model")]),
    Claim("Post 11", "GPT-2 layer 9: four axes decode at ridge R² 0.88 to 0.96", [
        Check("worst R², crossed frames", "worst_r2", GPT2, low=0.88),
        Check("worst R², the post's style", "post_style_worst_r2", GPT2, low=0.88)]),
    Claim("Post 12", "Steering along a probe has collateral that the encode subspace lacks", [
        Check("5 factors, ols less encode", "ols_steering_collateral", FIVE, low=0.01,
              less=("encode_steering_collateral", FIVE)),
        Check("16 factors, ols less encode", "ols_steering_collateral", SIXTEEN, low=0.01,
              less=("encode_steering_collateral", SIXTEEN)),
        Check("GPT-2, ridge less encode", "ridge_steering_collateral", GPT2, low=0.01,
              less=("encode_steering_collateral", GPT2))]),
    Claim("Paper 1", "Five factors take 11 dims: 64 untrained, 12 at width 480, 11 for the chain", [
        _near("dims", "dims", FIVE, 11),
        _near("untrained", "untrained_dims", FIVE, 64),
        _near("width 480", "dims", _wide(480, 5), 12),
        _near("chain", "dims", {"sweep": "chain", "world": "chain"}, 11)]),
    Claim("Paper 2", "Vary-one dims sum to 14, with a union of 12", [
        _near("sum", "vary_one_dims_sum", FIVE, 14),
        _near("union", "vary_one_dims_union", FIVE, 12)]),
    Claim("Paper 3", "Dims settle near 11, then grow to 13, 19 and 38 at noise 0.1, 0.2, 0.5", [
        _near("at step 400, each noise", "dims", {"sweep": "noise", "steps": 400}, 11,
              every="noise", converged_only=False),
        *(_near(f"growth since, noise {noise}", "dims", _noisy(noise), dims - 11,
                converged_only=False, less=_noisy(noise, 400))
          for noise, dims in ((0.1, 13), (0.2, 19), (0.5, 38)))]),
]
# fmt: on


def scoreboard(rows: list[Row]) -> list[Scored]:
    frame, board = pd.DataFrame(rows), list[Scored]()
    for claim in CLAIMS:
        checks = [_judge(frame, check) for check in claim.checks]
        held = [check["holds"] for check in checks]
        verdict = "reproduced" if all(held) else "partly" if any(held) else "not reproduced"
        verdict = "incomplete" if None in held else verdict
        board.append(
            {
                "claim": claim.name,
                "published": claim.published,
                "verdict": verdict,
                "checks": checks,
            }
        )
    return board


def _judge(frame: pd.DataFrame, check: Check) -> Judged:
    values = _values(frame, check.column, check.where, check.converged_only)
    if check.less:
        values -= _values(frame, *check.less, check.converged_only).mean()
    means = pd.Series([values.mean()])
    if check.every and len(values):
        means = values.groupby([frame[check.every], frame["head"]]).mean()
    return {
        "what": check.what,
        "mean": float(values.mean()),
        "least": float(values.min()),
        "most": float(values.max()),
        "cells": int(values.count()),
        "range": [check.low, check.high],
        "holds": None if means.isna().any() else bool(means.between(check.low, check.high).all()),
    }


def _values(frame: pd.DataFrame, column: str, where: Where, converged_only: bool) -> pd.Series:
    """NaN for a cell that failed, or that does not count."""
    frame = frame.reindex(columns=list({*frame.columns, *where, column, "status"}))
    for key, value in where.items():
        wanted = value if isinstance(value, list) else [value]
        frame = frame[frame[key].isna() if value is None else frame[key].isin(wanted)]
    counts = frame["status"].isin(["converged", "done"]) | (not converged_only)
    return frame[column].astype(float).where(counts)
