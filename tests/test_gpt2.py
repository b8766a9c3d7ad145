import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fwh_mi as fwh
from fwh_mi.hooks import ablate, activations, applied, steer


@pytest.fixture(scope="module")
def gpt2_bridge():
    return fwh.load_model("gpt2", "cpu", processed=True)


def test_activations_are_hugging_faces_processed_or_not(gpt2, gpt2_bridge, gpt2_study):
    from transformers import AutoModel

    plain, design, site = AutoModel.from_pretrained("gpt2"), gpt2_study.design, gpt2_study.site
    rows = torch.arange(0, 1536, 219)
    with torch.no_grad():
        alone = [design.tokens[[row], : design.positions[row, 0] + 1] for row in rows]
        expected = torch.stack(
            [plain(t, output_hidden_states=True).hidden_states[10][:, -1] for t in alone]
        )
        batched = [
            activations(model, design.tokens[rows], site, positions=design.positions[rows])[site]
            for model in (gpt2, gpt2_bridge)
        ]
    for found in (gpt2_study.readings.x[rows], *batched):
        assert_close(*(x - x.mean(-1, keepdim=True) for x in (found, expected)), atol=1e-3, rtol=0)
    gpt2_bridge.tokenizer.padding_side = "left"
    assert torch.equal(fwh.grammar(gpt2_bridge).tokens, design.tokens)


def test_a_subspace_edits_a_raw_stream_as_it_does_a_centred_one(gpt2, gpt2_bridge, gpt2_study):
    tokens, tense = gpt2.to_tokens("Yesterday the dog"), gpt2_study.encode()["tense"]
    outputs = []
    for model in (gpt2, gpt2_bridge):
        with applied(model, ablate(tense)), torch.no_grad():
            outputs.append(model(tokens).log_softmax(-1))
    assert_close(*outputs, atol=2e-3, rtol=0)


@pytest.mark.parametrize("which", ["toy_study", "gpt2_study"])
def test_the_same_calls_serve_a_toy_and_gpt2(request, which):
    study = request.getfixturevalue(which)
    writes, (first, second) = study.encode(), study.factors[:2]
    assert min(study.r2().values()) > 0.88
    assert fwh.overlap(writes[first], writes[second]) < 0.05
    assert study.e1(writes)["e1"].abs().max() < 0.05
    assert study.e4(writes)[first][first] > 0.5 > 0.05 > abs(study.e4(writes)[second][first])
    assert study.swap(writes)[first][first] > 0.9
    tokens = study.design.tokens[:2]
    x = activations(study.model, tokens, study.site, hooks=[ablate(writes[first])])[study.site]
    assert ((x[:, 1:].double() - writes[first].mean) @ writes[first].basis).abs().max() < 1e-3


def test_patching_an_axis_flips_its_own_answer_only(gpt2_study):
    flips = gpt2_study.flips().frame
    own = (
        flips.xs("subspace", level="with").loc[["number", "tense"], ["number", "tense"]].to_numpy()
    )
    assert np.diag(own).min() > 0.75
    assert (own - np.diag(np.diag(own))).max() < 0.1
    assert flips.xs("random", level="with").max(axis=None) < 0.1


def test_steering_tense_turns_a_present_verb_past(gpt2, gpt2_study):
    tokens = gpt2.to_tokens("The mayor knows the story and")
    present, past = gpt2.to_single_token(" is"), gpt2.to_single_token(" was")
    with torch.no_grad():
        before = gpt2(tokens)[0, -1]
        with applied(gpt2, steer(gpt2_study.encode()["tense"], to=1)):
            after = gpt2(tokens)[0, -1]
    assert before[present] > before[past]
    assert after[past] > after[present]


def test_every_layer_from_one_pass_equals_each_layer_alone(model):
    design = fwh.post_style_grammar(model)
    for layer, study in enumerate(fwh.Study.by_layer(model, design, pairs=8)):
        alone = fwh.Study(model, design, layer, pairs=8)
        np.testing.assert_allclose(study.swap().frame, alone.swap().frame, atol=1e-4)
    assert layer == 2
