from dataclasses import replace
from inspect import unwrap

import pandas as pd
import pytest
import torch
from jaxtyping import TypeCheckError
from test_pair_files import HEADER, ROWS
from torch.testing import assert_close

import fwh_mi as fwh
from fwh_mi.hooks import ablate, activations, applied, keep, patch, steer

SITE = "blocks.1.hook_resid_post"
LINE = fwh.Subspace(torch.arange(32.0), SITE)


def test_a_design_is_refused_by_a_model_that_reads_its_ids_otherwise(toy, hooked, monkeypatch):
    rescrambled = fwh.World(toy.world.factors, seed=1).vary_one(16, length=4)
    for model in (toy.model, hooked):
        with pytest.raises(fwh.InputError, match="another world"):
            fwh.Study(model, rescrambled)
    with pytest.raises(fwh.InputError, match=r"vary_one\(length=4\)"):
        fwh.Study(toy.model, toy.world.vary_one(16))
    design = fwh.read_pairs(pd.DataFrame(ROWS, columns=HEADER), hooked)
    other = type(hooked.tokenizer)(vocab={"a": 0}, merges=[])
    monkeypatch.setattr(hooked, "tokenizer", other)
    for model in (toy.model, hooked):
        with pytest.raises(fwh.InputError, match="another model's tokenizer"):
            fwh.Study(model, design)


def test_a_table_of_values_steers_each_row_by_its_own(hooked):
    tokens, by = hooked.to_tokens(["The dog"] * 3), torch.tensor([[0.0], [1.0], [2.0]])
    plain = activations(hooked, tokens, SITE)[SITE]
    steered = activations(hooked, tokens, SITE, hooks=[steer(LINE, by)])[SITE]
    assert_close(steered, plain + by[..., None] * torch.arange(32.0))
    with pytest.raises(fwh.InputError, match="3 values for a batch of 2"):
        activations(hooked, tokens[:2], SITE, hooks=[steer(LINE, by)])


def test_the_last_token_is_never_taken_for_bos_or_padding(hooked):
    tokens = hooked.to_tokens(["The dog", "The big old dog"])
    with pytest.raises(fwh.InputError, match="padding"):
        activations(hooked, tokens, SITE, positions=-1)
    wider = torch.nn.functional.pad(tokens, (0, 1), value=hooked.tokenizer.pad_token_id)
    with pytest.raises(fwh.InputError, match="end in padding"):  # Every row does, the longest too.
        activations(hooked, wider, SITE, positions=-1)
    donor = activations(hooked, tokens[1:], SITE, positions=-1)[SITE]
    with pytest.raises(fwh.InputError, match="say where it goes"):
        activations(hooked, tokens[1:], SITE, hooks=[patch(LINE, donor)])


def test_the_audit_passes_nothing_that_chance_would(toy_study):
    audit = toy_study.audit({"mess3_0": torch.eye(36)[:, 1:]})
    assert "also carries" in audit["verdict"]["mess3_0", "given"]
    assert "random subspace" in audit["verdict"]["mess3_0", "random"]
    assert not audit.passed


def test_a_float32_probe_of_a_belief_has_the_beliefs_rank(toy_study):
    from sklearn.linear_model import Ridge

    probe = Ridge().fit(*(part.float().numpy() for part in toy_study.activations("mess3_0")))
    assert toy_study.calibrate({"mess3_0": probe})["mess3_0"].rank == 2


def test_a_list_of_subspaces_is_refused_with_the_form_to_use(toy_study):
    with pytest.raises(fwh.InputError, match=r"not a list: \{'mess3_0'"):
        toy_study.calibrate(list(toy_study.encode().values()))


@pytest.mark.parametrize("hook", [ablate, keep, steer])
def test_all_the_subspaces_in_place_of_one(hook):
    with pytest.raises(fwh.InputError, match="expected a Subspace.*not a dict"):
        unwrap(hook)({"tense": LINE})  # Unwrapped, since only the tests check annotations.


def test_a_worlds_predictions_must_be_probabilities(toy):
    design = toy.world.vary_one(16, length=4)
    with pytest.raises(
        fwh.InputError, match="needs both its `target` and the design's `marginals`"
    ):
        replace(design, marginals=None)
    logged = replace(design, marginals=lambda logits: design.marginals(logits).log())
    with pytest.raises(fwh.InputError, match="must give each factor's probabilities"):
        fwh.Study(toy.model, logged).swap()


def test_gradient_tools_work_in_inference_mode(plain):
    def results():
        design = fwh.read_pairs(pd.DataFrame(ROWS, columns=HEADER), plain)
        study = fwh.Study(plain, design, 1, pairs=4)
        found = study.readout() | {
            "l": study.lever()["pairs"],
            "p": study.encode("patching")["pairs"],
        }
        tables = (
            study.writers(found["l"]).frame["share"],
            fwh.trace(plain, design, confirm=1)["estimate"],
        )
        return [s.basis for s in found.values()] + [torch.tensor(t.to_numpy()) for t in tables]

    with torch.inference_mode():
        inside = results()
    assert_close(inside, results(), equal_nan=True)


def test_shapes_are_checked_in_these_tests():
    with pytest.raises(TypeCheckError):
        fwh.Edit(torch.ones(2, 4), torch.ones(3))
    with pytest.raises(TypeCheckError):
        fwh.Edit(torch.ones(1, 4), torch.ones(1))(torch.ones(4).long())


def test_other_slips_are_named(toy, hooked):
    with pytest.raises(fwh.InputError, match="no setting 'lr'; there are head"):
        fwh.train(toy.world, lr=0.1)
    with pytest.raises(fwh.InputError, match="run.model"):
        fwh.Study(toy, toy.world.vary_one(16, length=4))
    with pytest.raises(fwh.InputError, match="a path or a DataFrame"):
        fwh.read_pairs([("The dog", "The dogs")], hooked)
    with pytest.raises(fwh.InputError, match="hold out some sets"):
        design = toy.world.vary_one(16, length=4)
        replace(design, held_out=design.held_out & False)
    with applied(hooked, steer(LINE, hold=fwh.Subspace(torch.arange(32.0)[None], SITE))):
        assert hooked("The dog").isfinite().all()
