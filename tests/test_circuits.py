"""Readouts, levers, writers, dictionaries and traces, against planted answers and real patches."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from planted import AXES, line, planted
from test_backends import design_of, family, hooked_like
from test_examples import NAMES, diary, moods

import fwh_mi as fwh
from fwh_mi.data.lexicon import NOUNS
from fwh_mi.data.words import word_columns
from fwh_mi.estimators.gradients import Responses
from fwh_mi.geometry.dictionary import spanning


def dormant(strength):
    """u is written on axes 0 and 4. The head reads axis 0, and axis 5, which is never written."""
    study = planted(AXES[0] + strength * AXES[4], AXES[1])
    study.model.W_U.data[5, :2] = strength * torch.tensor([-2, 2])
    return fwh.Study(study.model, study.design)


def test_a_dormant_pathway_fools_the_lever_and_not_the_encode_subspace():
    study, write, read = dormant(1), AXES[0] + AXES[4], AXES[0] + AXES[5]
    found, levers = study.encode()["u"], study.lever()
    assert fwh.overlap(found, line(write)) > 0.9999
    assert fwh.overlap(study.readout()["u"], line(read)) > 0.9999
    assert fwh.overlap(study.lever(refine=False)["u"], line(write + read)) > 0.9999
    table = levers.table.frame
    # The bisector gains (|g||Δ| + g·Δ) / 2, where the whole vector gains g·Δ.
    assert table.loc["u", ["lever", "encode", "whole"]].tolist() == pytest.approx(
        [6, 4, 4], abs=0.05
    )
    assert table["overshoots"].to_dict() == {"u": True, "v": False}
    assert "overshoots on u" in repr(levers)
    assert study.angles({"u": AXES[4]}).frame.loc["u"].tolist() == pytest.approx(
        [45, 90, 60], abs=0.1
    )
    assert study.audit({"u": AXES[4]})["readout_angle"]["u", "encode"] == pytest.approx(60, abs=0.1)
    with pytest.raises(fwh.InputError, match="the estimator is a function, or one of"):
        study.encode("lever")


@given(st.integers(0, 2**31), st.integers(1, 3))
def test_no_subspace_beats_the_closed_form_to_first_order(seed, rank):
    generator = torch.Generator().manual_seed(seed)
    found = Responses(*torch.randn(2, 20, 6, generator=generator), torch.ones(20, 1))

    def gain(basis):
        return ((found.gradient @ basis) * (found.moved @ basis)).sum()

    others = torch.linalg.qr(torch.randn(50, 6, rank, generator=generator)).Q
    assert gain(found.lever(rank).float()) >= max(map(gain, others))


def test_the_readout_is_the_gradient_of_the_models_own_pass():
    model, design = family("llama"), design_of()
    study, total = fwh.Study(model, design, 0), 0
    for row in design.sets("answered", held_out=False).flatten():
        nudge, end = torch.zeros(32, requires_grad=True), int(design.positions[row])
        with fwh.hooks.applied(model, fwh.hooks.edit(study.site, nudge.add, positions=end)):
            logits = model(design.tokens[row, None, : end + 1]).logits[0, -1]
        total += torch.autograd.grad(logits[6] - logits[63], nudge)[0]
    assert fwh.overlap(study.readout()["answered"], fwh.Subspace(total, study.site)) > 0.9999
    assert study.lever(rank=3, factors="open")["open"].rank == 3


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "llama", "gemma2", "hooked"])
def test_the_writers_sum_to_the_whole(name):
    model = hooked_like("gelu") if name == "hooked" else family(name)
    study = fwh.Study(model, design_of(), 1)
    frame = study.writers(study.encode("vary_one", 2, factors="answered"), confirm=1).frame
    assert frame["share"].sum() == pytest.approx(1, abs=1e-4)
    assert len(frame) == (5 if name == "gemma2" else 11)  # A norm follows Gemma's heads.


def test_a_stream_that_is_no_sum_has_no_writers():
    with pytest.raises(fwh.InputError, match="does not simply add"):
        fwh.Study(family("opt"), design_of(), 1).writers()


def test_a_planted_head_ranks_first_and_its_patch_confirms_it():
    model = hooked_like("gelu")
    for block in model.blocks:
        block.attn.W_O.data *= 0.02
    attention = model.blocks[1].attn
    attention.W_Q.data[2] = attention.b_Q.data[2] = 0  # It looks at every token alike.
    attention.W_O.data[2] *= 500
    study = fwh.Study(model, design_of(), 1)
    first = study.writers(study.encode(factors="answered")).frame.loc["answered"].iloc[0]
    assert (first.name, first["site"]) == ("head 1.2", "blocks.1.attn.hook_z[2]")
    assert min(first["share"], first["swap"]) > 0.8


def test_a_dictionary_is_ranked_and_its_entries_go_to_the_audit():
    study = planted((AXES[0] + AXES[3]) / 2**0.5, AXES[1])
    generator = torch.Generator().manual_seed(0)
    entries = torch.cat(
        [torch.randn(4, 12, generator=generator) * AXES[4:].sum(0), 3 * AXES[:4], 0 * AXES[:1]]
    )
    found = study.match(entries)
    assert found.frame.loc["v"].index[0] == 5
    assert found.frame.loc["u", "overlap"].tolist() == pytest.approx([0.5, 0.5, 0, 0, 0], abs=1e-3)
    assert found.needed["entries"].to_dict() == {"u": 2, "v": 1}
    assert study.audit({"v": entries[5], "u": found.spans["u"]}).passed
    assert study.match(entries[:4]).needed["entries"].isna().all()
    with pytest.raises(fwh.InputError, match="each row is an entry"):
        study.match(entries.T)


@given(st.integers(0, 2**31))
def test_the_share_spanned_is_that_of_a_projection(seed):
    generator = torch.Generator().manual_seed(seed)
    entries = torch.nn.functional.normalize(torch.randn(30, 8, generator=generator))
    basis = torch.linalg.qr(torch.randn(8, 2, generator=generator)).Q
    chosen, spanned = spanning(entries, basis, 0.9, 8)
    frame = torch.linalg.qr(entries[chosen].T).Q
    assert spanned[-1] == pytest.approx(float((frame.T @ basis).square().sum() / 2), abs=1e-4)


def subjects(count=18):
    pairs = [[f"The {noun} near the {NAMES[n - 1]}" for noun in NOUNS[n]] for n in range(count)]
    return pd.DataFrame(pairs, columns=["a", "b"]).assign(answer_a=" is", answer_b=" are")


def test_words_are_lined_up_whatever_their_tokens(hooked):
    frame = subjects().assign(a=lambda f: f["a"].str.replace(" near", "ling near"))
    design = fwh.read_pairs(frame, hooked)
    pairs = design.factors["pairs"].sets
    places, labels = word_columns(design, pairs, 10)
    assert labels[1:3] == ["near", "the"]
    spelt = [
        design.spell([t])
        for t in design.tokens[pairs.flatten(), places[..., 0].flatten() + 1].tolist()
    ]
    assert set(spelt) == {" near"}


def test_number_goes_from_the_noun_to_the_end_and_real_patches_agree(gpt2):
    frame = fwh.trace(gpt2, fwh.read_pairs(subjects(), gpt2), pairs=4, confirm=52).frame.loc[
        "pairs"
    ]
    for key in ("estimate", "patched"):
        assert frame[key]["embed", 0] > 0.9 > 0.1 > frame[key][11, 0]
        assert frame[key][11, 3] > 0.9 > 0.1 > abs(frame[key]["embed", 3])
    assert frame["estimate"].corr(frame["patched"]) > 0.9


def test_a_trace_scores_whole_answers_and_a_toy(plain, toy):
    design = fwh.read_pairs(subjects().assign(answer_a=" is going out"), plain)
    frame = fwh.trace(plain, design, confirm=99).frame.loc["pairs"]
    assert np.corrcoef(frame["estimate"], frame["patched"])[0, 1] > 0.8
    found = fwh.trace(toy.model, toy.world.vary_one(64, 4), "mess3_0", confirm=1)
    assert found["patched"].max() > 0.95
    assert "<img" in found._repr_html_()


def test_a_design_with_no_behaviour_is_refused(hooked, chat):
    designs = (
        fwh.read_examples(diary(False, count=90), hooked, "size"),
        fwh.read_pairs(moods(), chat),
    )
    for model, design in zip((hooked, chat), designs, strict=True):
        study = fwh.Study(model, design, 1)
        for refused in (study.readout, study.lever, partial(fwh.trace, model, design)):
            with pytest.raises(fwh.InputError, match="no behaviour to score"):
                refused()
