"""What earlier releases stored opens whole. They wrote these files with TransformerLens 3.9."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import fwh_mi as fwh
from fwh_mi.hooks import ablate, activations, applied, keep, patch, steer
from fwh_mi.settings import Training
from fwh_mi.toys.trainer import Trainer

pytestmark = pytest.mark.hooked
STORED = Path(__file__).parent / "data" / "format-2"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.mark.parametrize("name", ["joint", "factored", "lstm"])
def test_a_run_gives_the_logits_that_it_gave_and_is_saved_as_it_was(name, tmp_path):
    run = fwh.load_run(STORED / name, "cpu")
    logits = run.model(torch.tensor([[12, 3, 7]]))[0, -1]
    assert logits.tolist() == pytest.approx(EXPECTED[name], abs=1e-4)
    run.save(tmp_path)
    weights = [load_file(folder / "model.safetensors") for folder in (tmp_path, STORED / name)]
    assert_close(*weights, rtol=0, atol=0)


def test_a_checkpoint_resumes_with_each_weights_own_moments(tmp_path):
    settings = Training(head="joint", d_model=6, n_layers=1, context=3, steps=100)
    trainer = Trainer(fwh.World.standard(2), settings, "cpu")
    trainer.restore(Path(shutil.copy(STORED / "checkpoint.safetensors", tmp_path)))
    assert all(w.shape == state["exp_avg"].shape for w, state in trainer.adam.state.items())
    stored = trainer.gap.total
    assert trainer.meter(trainer.model).total == pytest.approx(stored, abs=1e-4)
    trainer.advance()
    assert trainer.gap.total > stored


def test_a_toys_subspace_still_knows_its_model():
    run, found = (
        fwh.load_run(STORED / "factored"),
        fwh.Subspace.load(STORED / "toy-head.safetensors"),
    )
    tokens = torch.tensor([[12, 3, 7]])
    x = activations(run.model, tokens, found.site, hooks=[ablate(found)])[found.site]
    assert ((x.double() - found.mean) @ found.basis).abs().max() < 1e-5
    with pytest.raises(fwh.InputError, match="other weights"):
        activations(run.untrained(), tokens, found.site, hooks=[ablate(found)])


def steered_to_past(model, subspace):
    with applied(model, steer(subspace, to=1)):
        return model("Yesterday the dog")[0, -1].log_softmax(-1)[[318, 373]].tolist()


def test_a_subspace_of_a_processed_stream_steers_a_bridge_as_it_did(gpt2, tmp_path):
    fwh.Subspace.load(STORED / "gpt2-stream.safetensors").save(tmp_path / "again")
    found = fwh.Subspace.load(tmp_path / "again")
    assert steered_to_past(gpt2, found) == pytest.approx(EXPECTED["gpt2-stream"], abs=2e-3)


def test_a_heads_subspace_is_refused_where_its_mean_matters_until_it_is_calibrated(gpt2):
    found = fwh.Subspace.load(STORED / "gpt2-head.safetensors")
    for hook in (ablate(found), keep(found), steer(found, to=1)):
        with pytest.raises(fwh.InputError, match="calibrate"), applied(gpt2, hook):
            pass
    with applied(gpt2, steer(found, by=1), patch(found, torch.ones(64))):
        gpt2("The dog")
    study = fwh.Study(gpt2, fwh.post_style_grammar(gpt2), site=found.site)
    converted = study.calibrate(found)["tense"]
    assert steered_to_past(gpt2, converted) == pytest.approx(EXPECTED["gpt2-head"], abs=2e-3)
