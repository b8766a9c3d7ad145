"""Tables that could fool the audit, and the verdict that each should get."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
from planted import AXES, planted
from test_examples import FRAME, NAMES, SITE
from test_verdicts import given, sentences
from transformers import AutoTokenizer

import fwh_mi as fwh
from fwh_mi.data.lexicon import NOUNS
from fwh_mi.data.neutral import PASSAGES
from fwh_mi.estimators.readings import Readings
from fwh_mi.hooks import steer


@pytest.fixture(scope="module")
def tokenizer(small_folder):
    return AutoTokenizer.from_pretrained(small_folder)


def number(answers=(" is", " are"), more=""):
    rows = [(f"The {one} by the door", f"The {more}{many} by the door") for one, many in NOUNS[:18]]
    return pd.DataFrame(rows, columns=["a", "b"]).assign(answer_a=answers[0], answer_b=answers[1])


def test_isolation_sees_a_second_factor_that_collateral_cannot():
    study, plane = planted(AXES[0], AXES[1]), AXES[:2].T
    assert study.swap({"u": plane})["v"]["u"] < 1e-3
    np.testing.assert_allclose(
        study.isolation({"u": plane, "v": AXES[1]}).frame, [[1, 1], [0, 1]], atol=1e-3
    )
    for subspace in (plane, AXES):
        verdict = given(study.audit({"u": subspace}))["verdict"]["u"]
        assert verdict == "fail: steers the factor, but also carries v (swap 1.00)"
    assert "cleanly" in given(study.audit({"u": AXES[0]}))["verdict"]["u"]


def test_one_subspace_of_all_four_grammar_factors_fails_and_names_the_others(gpt2_study):
    together = torch.cat([found.basis for found in gpt2_study.encode().values()], 1)
    verdict = given(gpt2_study.audit({"number": together}))["verdict"]["number"]
    assert verdict.startswith("fail: steers the factor, but also carries tense (swap 0.9")
    assert "negation" in verdict
    assert "voice" in verdict


def test_a_real_factor_that_always_adds_a_word_passes_and_nothing_else_was_tested(gpt2):
    verdict = given(fwh.Study(gpt2, fwh.read_pairs(number(more="two "), gpt2)).audit())["verdict"]
    assert verdict.item().startswith("pass: steers the factor (")
    assert verdict.item().endswith("no other factor was tested)")


def test_a_label_that_is_only_length_is_confounded(gpt2):
    stream, rows = random.Random(0), []
    for n, sentence in enumerate(
        s for text in PASSAGES for s in text.split(". ") if s.count(" ") > 8
    ):
        words = sentence.split()[: stream.randint(*((3, 4), (8, 9))[n % 2])]
        rows.append((" ".join(words).rstrip(",.") + ".", n % 2, (" no", " yes")[n % 2]))
    design = fwh.read_examples(pd.DataFrame(rows, columns=["text", "y", "answer"]), gpt2, "y")
    verdict = given(fwh.Study(gpt2, design, 4, pairs=8).audit())["verdict"].item()
    assert verdict == "confounded: it is mostly the length of the text"


def test_exchanged_answers_are_named(gpt2):
    study = fwh.Study(gpt2, fwh.read_pairs(number((" are", " is")), gpt2), pairs=8)
    assert "fail: the model prefers the other answer" in given(study.audit())["verdict"].item()


def test_near_duplicates_stay_on_one_side_and_meaningless_labels_keep_the_tests_level(tokenizer):
    rows = [
        (f"{opening} {text}", n % 2)
        for n, text in enumerate(sentences(2, 24))
        for opening in ("Well,", "So", "Note:")
    ]
    design = fwh.read_examples(pd.DataFrame(rows, columns=["text", "y"]), tokenizer, "y")
    assert design.groups.bincount().tolist() == [3] * 24
    assert "Near-duplicates" in design.notes[0]

    def p(seed):
        noise = torch.randn(2, 72, 1, 768, generator=torch.Generator().manual_seed(seed))
        return Readings(design, SITE, noise[0, design.groups] + 0.3 * noise[1]).evidence("y").p

    found = [p(seed) for seed in range(40)]
    assert 0.35 < np.mean(found) < 0.7
    assert sum(each <= 0.01 for each in found) <= 1


def test_a_few_sentences_are_few_however_often_they_are_copied(tokenizer):
    rows = [
        (f"{opening}: {text}", n % 2)
        for n, text in enumerate(PASSAGES[:7])
        for opening in NAMES[:10]
    ]
    with pytest.raises(fwh.InputError, match="there are 7 groups .*near-duplicates"):
        fwh.read_examples(pd.DataFrame(rows, columns=["text", "y"]), tokenizer, "y")


def test_a_template_or_a_crossed_table_is_not_chained_into_one_group(tokenizer):
    assert len(fwh.read_pairs(number(), tokenizer).groups.unique()) == 18
    rows = [
        (f"The {a} saw a {b} and a {c}", a)
        for a in NAMES[:4]
        for b in NAMES[4:8]
        for c in NAMES[8:12]
    ]
    design = fwh.read_examples(pd.DataFrame(rows, columns=["text", "y"]), tokenizer, "y")
    assert design.groups.bincount().max() <= 4
    assert design.factors["y"].values[design.held_out].sum(0).all()


@pytest.mark.parametrize("yes", [31, 45])
def test_a_lopsided_answer_token_does_not_tilt_the_direction(tokenizer, hooked, yes):
    order = [(" No", " Yes")] * yes + [(" Yes", " No")] * (60 - yes)
    rows = [
        (f"Is the {n[0]} here?{a}", f"Is the {n[0]} here?{b} ")
        for n, (a, b) in zip(NOUNS, order, strict=False)
    ]
    frame = pd.DataFrame(rows, columns=["a", "b"]).map(str.strip).assign(group=range(60))
    design = fwh.read_pairs(frame, tokenizer)
    said_yes = (design.tokens.gather(1, design.positions) == tokenizer.encode(" Yes")[0])[..., None]
    noise = 0.02 * torch.randn(120, 1, 32, generator=torch.Generator().manual_seed(0))
    label, token = design.factors["pairs"].values * FRAME[0], 27 * said_yes * FRAME[1]
    study = fwh.Study(hooked, design, 1, activations=label + token + noise)
    assert fwh.overlap(study.encode()["pairs"], fwh.Subspace(FRAME[0], SITE)) > 0.99
    assert study.evidence()["pairs"].found
    assert not fwh.Study(hooked, design, 1, activations=token + noise).evidence()["pairs"].found


def test_what_the_audit_calls_confounded_is_neither_tuned_nor_exported(plain, tmp_path):
    frame = pd.DataFrame({"a": f"The {name} is", "b": f"The {name} was"} for name in NAMES)
    design = fwh.read_pairs(frame, plain)
    study = fwh.Study(plain, design, 1)
    assert given(study.audit())["outcome"].item() == "confounded"
    tuning = fwh.tune(plain, design, layers=[1], strengths=[0.1], budget=9)
    assert "No setting is recommended" in tuning.title
    assert "confounded" in tuning.title
    study.encode()["pairs"].save(tmp_path / "stored")
    stored = steer(fwh.Subspace.load(tmp_path / "stored"), 2)
    for steering in (study.decode()["pairs"], study.audit().repaired["pairs"], stored):
        with pytest.raises(fwh.InputError, match="confounded: it is mostly whether the token"):
            fwh.export(steering, tmp_path / "v.safetensors")


def test_spans_are_studied_by_default_where_an_edit_can_act(gpt2):
    spans = {"span_a": [n.singular for n in NOUNS[:18]], "span_b": [n.plural for n in NOUNS[:18]]}
    study = fwh.Study(gpt2, fwh.read_pairs(number().assign(**spans), gpt2), pairs=8)
    assert study.site.layer == 3
    assert study.swap().frame.iloc[0, 0] > 0.8
    assert fwh.read_pairs(number(), gpt2).default_layer(12) == 9


def test_subspaces_of_two_models_are_compared_only_on_purpose(plain, hooked):
    design = fwh.read_pairs(number(), plain)
    first, second = (fwh.Study(model, design, 1) for model in (plain, hooked))
    a, b = (study.encode("vary_one")["pairs"] for study in (first, second))
    with pytest.raises(fwh.InputError, match="two models"):
        fwh.overlap(a, b)
    with pytest.raises(fwh.InputError, match="transferred"):
        first.transfer(second, {"pairs": a})
    carried = first.transfer(second, {"pairs": a.transferred()})["overlap"].item()
    assert carried == pytest.approx(fwh.overlap(a.transferred(), second.encode()["pairs"]))
