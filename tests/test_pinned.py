"""Stored results are reused while `METHOD` stays the same, so results must not change under it.

After a change that is meant to move them, raise `METHOD` and run `python tests/test_pinned.py`.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import torch

import fwh_mi as fwh
from fwh_mi.runs import rows
from fwh_mi.runs.toy_study import study_toy
from fwh_mi.settings import METHOD, Analysis, Training
from fwh_mi.toys.trainer import Trainer

DATA = Path(__file__).parent / "data"
PINNED, TOLERANCE = DATA / "pinned.json", {"rel": 2e-3, "abs": 2e-3}


def scores(study):
    found = {"r2": study.r2(), "dims": study.dims(), "flat": study.dims(0.99)}
    tried = {name: study.encode(name) for name in ("vary_one", "mean_difference")}
    tried |= {"default": study.encode(), "ridge": study.decode()}
    tried |= {"pattern": study.decode("pattern")}
    for name, subspaces in tried.items():
        for score in ("overlap", "e1", "e4", "swap"):
            found[f"{name} {score}"] = getattr(study, score)(subspaces).frame.to_dict()
    steered = study.steering(strengths=[1.0]).frame.droplevel(1)
    audit = study.audit(tried["ridge"]).frame.xs("given", level="subspace")
    audited = audit[["p", "passed", "swap_low", "angle", "whole", "effect", "shuffled"]]
    return found | {"steering": steered.to_dict(), "audit": audited.astype(float).to_dict()}


def recipe():
    with mock.patch(f"{Trainer.__module__}.training_dtype", lambda device: torch.float32):
        settings = Training(d_model=12, n_layers=1, context=3, steps=20)
        trainer = Trainer(fwh.World.standard(2), settings, "cpu")
    trainer.advance()
    return {
        name: float(weight.detach().norm())
        for name, weight in trainer.model.named_parameters()
        if ".W_" in name
    }


def numbers(gpt2_study):
    run = fwh.load_run(DATA / "format-1", "cpu")
    toy = fwh.Study(run.model, run.world.vary_one(128, run.settings.context), layer=0)
    found = {"toy": scores(toy), "gpt2": scores(gpt2_study), "recipe": recipe()}
    whole = study_toy(run, Analysis(), thorough=False).results
    found["cell"] = {key: whole[key] for key in ("chance", "reliability", "vary_one_dims")}
    found["cell"] |= {key: whole["estimators"]["vary_one"][key] for key in rows.SCORES}
    return pd.json_normalize(found).iloc[0].dropna().round(5).to_dict()


def test_results_change_only_with_the_method(gpt2_study):
    pinned = json.loads(PINNED.read_text())
    assert pinned["method"] == METHOD["method"], "pin the new method's results"
    assert numbers(gpt2_study) == pytest.approx(pinned["numbers"], **TOLERANCE), "raise METHOD"


if __name__ == "__main__":
    gpt2 = fwh.load_model("gpt2", "cpu")
    new = numbers(fwh.Study(gpt2, fwh.grammar(gpt2), layer=9, pairs=48))
    old = json.loads(PINNED.read_text()) if PINNED.exists() else {"method": 0, "numbers": {}}
    moved = [k for k, v in old["numbers"].items() if new.get(k) != pytest.approx(v, **TOLERANCE)]
    print(*moved, sep="\n")
    if moved and old["method"] == METHOD["method"]:
        sys.exit("These results changed. Raise METHOD in settings.py first.")
    PINNED.write_text(json.dumps(METHOD | {"numbers": new}, indent=0) + "\n")
