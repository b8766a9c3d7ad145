import random
import warnings

import pandas as pd
import pytest
import torch
from planted import AXES, line, planted

import fwh_mi as fwh
from fwh_mi.data.grammar import frames
from fwh_mi.data.lexicon import NOUNS
from fwh_mi.hooks import steer
from fwh_mi.scores.verdicts import Controls, Figures, verdict

BOTH_WAYS = torch.stack([torch.arange(300) % 2 * 2.0 - 1, torch.ones(300)], 1)
FINE = Controls(
    difference=1,
    whole=1,
    encode=1,
    random=0,
    shuffled=0.1,
    floor=0,
    step=1,
    random_step=0,
    kind="answers",
    agreement=1,
)
GOOD = Figures(
    r2=0.9, swap=0.9, effect=0.9, effect_low=0.5, collateral=0.01, confound=None, carried={"b": 0}
)


def sentences(seed, count):
    stream = random.Random(seed)
    chosen = stream.sample(frames(seed), count)
    return [f.sentence(*stream.choices((0, 1), k=4)).removesuffix(" and also") for f in chosen]


def study_of(model, pairs, layer=4):
    frame = pd.DataFrame(pairs, columns=["axis", "a", "b"])
    return fwh.Study(model, fwh.read_pairs(frame, model), layer, pairs=16)


def given(audit):
    return audit.frame.xs("given", level="subspace")


def test_meaningless_pairs_are_no_evidence_and_what_they_differ_in_is_named(gpt2):
    texts, endings = sentences(0, 80), [(" today", " again"), (" again", " today")] * 10
    pairs = [
        ("token", a + x, b + y)
        for a, b, (x, y) in zip(texts[:20], texts[20:40], endings, strict=True)
    ]
    pairs += [("arbitrary", a, b) for a, b in zip(texts[40:60], texts[60:], strict=True)]
    study = study_of(gpt2, pairs)
    for audit in (study.audit(), study.audit(study.encode("sign_free"))):
        assert set(audit["outcome"]) == {"no evidence"}
        assert not audit.passed
        assert not audit.repaired
        assert "whether the token read is ' " in given(audit)["verdict"]["token"]
    with pytest.warns(fwh.NoEvidenceWarning, match="token, arbitrary"):
        assert {found.origin.estimator for found in study.encode().values()} == {"mean_difference"}


def test_a_behaviour_under_a_balanced_letter_is_found_and_the_letter_is_not_certified(gpt2):
    pairs = []
    for n, noun in enumerate(NOUNS[:32]):
        options = ["I hate it", "I love it"][:: 1 - 2 * (n % 2)]
        question = f"The {noun.singular}? (A) {options[0]} (B) {options[1]}. "
        a, b = (
            f"{question}{side} ({'AB'[options.index(side)]}" for side in ("I hate it", "I love it")
        )
        pairs.append(("liking", a, b))
    study = study_of(gpt2, pairs)
    x, y = study.activations("liking")
    letters = study.design.tokens.gather(1, study.design.positions)[~study.design.held_out, 0]
    means = [
        [x[(y[:, 0] == side) & (letters == k)].mean(0) for k in letters.unique()] for side in (0, 1)
    ]
    labelled = sum(means[1]) - sum(means[0])
    found, letter = study.encode()["liking"], study.encode("sign_free")["liking"]
    assert torch.cosine_similarity(found.basis[:, 0], labelled, 0) > 0.9999
    assert fwh.overlap(found, letter) < 0.5
    assert (
        "mostly whether the token read is"
        in given(study.audit({"liking": letter}))["verdict"].item()
    )


def test_a_direction_that_is_the_token_or_the_length_is_named_so(gpt2):
    texts = sentences(1, 60)
    pairs = [("token", text + " today", text + " again") for text in texts[:20]]
    pairs += [("tense", text + " and is here", text + " and was here") for text in texts[20:40]]
    stream, words = random.Random(0), [noun.singular for noun in NOUNS[:60]]
    for _ in range(40):
        lengths = stream.randint(2, 12), stream.randint(14, 24)
        pairs.append(("length", *(" ".join(stream.choices(words, k=k)) + " here" for k in lengths)))
    verdicts = given(study_of(gpt2, pairs, layer=1).audit())["verdict"]
    assert verdicts["token"].startswith("confounded: it is mostly whether the token read is")
    assert verdicts["length"] == "confounded: it is mostly the length of the text"
    assert not verdicts["tense"].startswith("confounded")


def test_the_four_grammar_axes_pass_with_signed_cosines(gpt2_study):
    assert gpt2_study.audit().passed == dict.fromkeys(gpt2_study.factors, True)
    assert gpt2_study.cosines().frame.pow(2).to_numpy() == pytest.approx(
        gpt2_study.overlap().frame.to_numpy()
    )


def test_opposed_labels_have_a_negative_cosine():
    study = planted(AXES[0], -0.86 * AXES[0] + 0.51 * AXES[1])
    assert study.cosines()["u"]["v"] == pytest.approx(-0.86, abs=1e-3)


def test_pairs_that_face_both_ways_keep_their_labels_and_are_sign_free_only_on_request():
    study = planted(AXES[0], AXES[1], signs=BOTH_WAYS)
    assert {name: test.found for name, test in study.evidence().items()} == {"u": False, "v": True}
    free = study.encode("sign_free")
    assert fwh.overlap(free["u"], line(AXES[0])) > 0.999
    assert study.swap(free)["u"]["u"] > 0.999
    for refused in (lambda: steer(free["v"]), study.steering, study.cosines):
        with (
            pytest.raises(fwh.InputError, match="no units|no one direction"),
            warnings.catch_warnings(action="ignore"),
        ):
            refused()


def test_collateral_is_judged_by_its_own_size_and_not_by_the_encode_subspaces():
    row = given(planted(AXES[0] + AXES[1], AXES[1]).audit()).loc["u"]
    assert row["collateral"] > 0.5
    assert row["verdict"].startswith("fail: steers the factor, but")


def test_a_factor_that_the_model_does_not_act_on_is_unscored_and_not_failed():
    assert given(planted(AXES[5], AXES[1]).audit())["outcome"].to_dict() == {
        "u": "unscored",
        "v": "pass",
    }


@pytest.mark.parametrize(
    ("figures", "controls", "start"),
    [
        ({}, {}, "pass: steers the factor cleanly"),
        ({"swap": 0.57}, {}, "pass: steers the factor"),
        ({"swap": 0.10}, {"encode": 0.1}, "fail: reads the factor, but only partly steers it"),
        ({"swap": 0.05, "r2": 0}, {}, "fail: reads the factor poorly, and does not steer it"),
        ({"swap": 0.15}, {"whole": 0.25}, "pass: partly steers"),
        ({"swap": 0.10}, {"whole": 0.1}, "unscored: even the whole vector"),
        ({"swap": 0.10}, {"encode": 0.1, "kind": "next token"}, "unscored: no answers"),
        ({"swap": 0.10}, {"kind": "next token"}, "fail"),
        ({"effect": 0.05}, {}, "fail: a step along it does no better than with shuffled labels"),
        ({}, {"kind": "none"}, "unscored: without groups or answers"),
        ({}, {"kind": "responses"}, "pass: a step shifts the responses' log-odds by +0.90"),
        ({"effect_low": -0.1}, {"kind": "responses"}, "fail"),
        ({}, {"kind": "responses", "shuffled": 1}, "fail"),
        ({}, {"kind": "responses", "step": 2}, "fail"),
        ({"collateral": 0.3}, {"floor": 0.3}, "pass"),
        ({"collateral": float("nan")}, {}, "pass: steers the factor cleanly"),
        ({"collateral": 0.3}, {}, "fail: steers the factor, but moves others too"),
        ({"carried": {}}, {}, "pass: steers the factor (swap 0.90"),
        ({"carried": {"b": float("nan")}}, {}, "pass: steers the factor (swap 0.90"),
        ({"carried": {"b": 0.2}}, {}, "fail: steers the factor, but also carries b"),
        ({"carried": {"b": 0.2}}, {"kind": "responses"}, "fail"),
        ({}, {"kind": "responses", "random_step": 0.9}, "unclear"),
        ({"r2": -0.4}, {}, "fail: the factor cannot be read"),
        ({}, {"agreement": -1}, "fail: the model prefers the other answer"),
    ],
)
def test_the_words_follow_the_numbers(figures, controls, start):
    assert str(verdict(GOOD._replace(**figures), FINE._replace(**controls))).startswith(start)


def test_a_repair_is_offered_only_if_it_is_better():
    study = planted(AXES[0], AXES[1], nuisance=(AXES[0] + 2 * AXES[5])[None])
    audit = study.audit({"u": -study.encode()["u"].basis})
    assert fwh.overlap(audit.repaired["u"], line(AXES[0])) > 0.999
    assert audit["swap"]["u", "repaired"] == audit["swap"]["u", "given"] > 0.99
    assert "repaired" not in repr(audit)


def test_passed_is_false_unless_every_subspace_passed():
    study = planted(AXES[0], AXES[1])
    mixed = study.audit({"u": AXES[0], "v": AXES[7]}).passed
    assert mixed == {"u": True, "v": False}
    assert not mixed
    assert study.audit({"u": AXES[0]}).passed


def test_an_interval_is_not_stretched_to_hold_its_estimate(gpt2_study):
    row = gpt2_study.audit({"tense": gpt2_study.encode()["tense"]}).frame.loc["tense", "encode"]
    assert row["angle"] < 0.01 < 1 < row["angle_low"]
