"""Labelled examples, spans, whole answers and chats, against planted answers and plain passes."""

import copy
import json
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import AutoTokenizer

import fwh_mi as fwh
from fwh_mi import gpt2_axes
from fwh_mi.data.lexicon import NOUNS
from fwh_mi.estimators.readings import Readings
from fwh_mi.hooks import activations, applied, edit, steer
from fwh_mi.scores.causal import steered, swaps

DAYS, SIZES = ["Friday", "Monday", "Sunday", "Tuesday"], ["big", "small"]
SITE = fwh.Site("blocks.1.hook_resid_post")
NAMES = [noun.singular for noun in NOUNS[:18]]
NOISE = torch.randn(32, 8, generator=torch.Generator().manual_seed(0))
FRAME = torch.linalg.qr(NOISE - NOISE.mean(0)).Q.T  # Centring leaves these as they are.


@pytest.fixture(scope="module")
def tokenizer(small_folder):
    return AutoTokenizer.from_pretrained(small_folder)


def diary(grouped, lean=0.0, seed=0, count=480):
    """With `lean`, Sunday and Tuesday tend to be small."""
    stream = np.random.default_rng(seed)
    day = stream.integers(4, size=count)
    size = np.where(stream.random(count) < lean, day // 2, stream.integers(2, size=count))
    frame = pd.DataFrame({"day": np.take(DAYS, day), "size": np.take(SIZES, size)})
    frame["text"] = [f"{d} {s} {n}" for n, (d, s) in enumerate(frame.to_numpy())]
    return frame.assign(group=np.arange(count) // 12) if grouped else frame


def planted_readings(design, day=1.0, seed=0):
    """Day is written on four axes and size on a fifth, under noise that a group partly shares."""
    generator = torch.Generator().manual_seed(seed)
    days, size = (design.factors[name].values[:, 0].float() for name in ("day", "size"))
    noise = torch.randn(2, len(days), 32, generator=generator)
    x = day * days @ FRAME[:4] + 3 * size * FRAME[4] + 0.05 * (noise[0] + noise[1, design.groups])
    return Readings(design, SITE, x[:, None])


@pytest.mark.parametrize("lean", [0, 0.7])
@pytest.mark.parametrize("grouped", [True, False])
def test_a_planted_many_valued_factor_is_recovered(tokenizer, hooked, grouped, lean):
    design = fwh.read_examples(diary(grouped, lean), tokenizer, ["day", "size"])
    assert ("Observational" in design.notes[0]) != grouped
    found = fwh.Study(hooked, design, 1, activations=planted_readings(design).x).encode()
    truth = fwh.Subspace((FRAME[1:4] - FRAME[0]).T, SITE)
    assert found["day"].rank == 3
    assert fwh.overlap(found["day"], truth) > 0.99
    assert fwh.overlap(found["size"], fwh.Subspace(FRAME[4], SITE)) > 0.99
    moved = steer(found["day"], to="sunday")[1].change(FRAME[0] + FRAME[4])
    assert_close(moved, FRAME[2] + FRAME[4], atol=0.06, rtol=0)
    assert_close(
        steer(found["day"], ("Friday", "Sunday"))[1].change(FRAME[0]), FRAME[2], atol=0.06, rtol=0
    )


def test_class_means_that_ignore_a_correlated_factor_do_miss(tokenizer, hooked):
    both, alone = (fwh.read_examples(diary(False, 0.7), tokenizer, f) for f in ("day,size", "day"))
    found = fwh.Study(hooked, alone, 1, activations=planted_readings(both).x).encode()["day"]
    assert fwh.overlap(found, fwh.Subspace(FRAME[4], SITE)) > 0.5


@pytest.mark.parametrize("grouped", [True, False])
def test_a_factor_that_only_leans_on_a_real_one_is_no_evidence(tokenizer, grouped):
    design = fwh.read_examples(diary(grouped, 0.7, count=240), tokenizer, ["day", "size"])
    found = [planted_readings(design, day=0, seed=seed).evidence("day").p for seed in range(60)]
    assert sum(p <= 0.01 for p in found) <= 2
    assert 0.35 < np.mean(found) < 0.75
    assert planted_readings(design).evidence("day").found


def test_a_number_has_one_direction_in_its_own_units(tokenizer, hooked):
    frame = pd.DataFrame({"year": range(1900, 1960), "text": [f"In {n}" for n in range(60)]})
    design = fwh.read_examples(frame, tokenizer, "year")
    x = (design.factors["year"].values.float() - 1930) / 10 * FRAME[0] + FRAME[1]
    year = fwh.Study(hooked, design, 1, activations=x).encode()["year"]
    assert float(steer(year, to=1950)[1].change(FRAME[1]) @ FRAME[0]) == pytest.approx(2, abs=0.02)


@given(st.integers(0, 2**31))
def test_the_order_of_rows_changes_nothing_and_each_value_is_on_both_sides(tokenizer, seed):
    frame = diary(seed % 2, seed=seed, count=120)
    a, b = (
        fwh.read_examples(f, tokenizer, "day")
        for f in (frame, frame.sample(frac=1, random_state=0))
    )
    assert a.tokens.equal(b.tokens)
    assert a.held_out.equal(b.held_out)
    assert all(a.factors["day"].values[rows].sum(0).all() for rows in (a.held_out, ~a.held_out))


def agreement(**columns):
    rows = [
        {"a": f"The old {one} by the door", "b": f"The old {many} by the door"}
        | {"span_a": f"old {one}", "span_b": f"old {many}"}
        for one, many in NOUNS[:18]
    ]
    return pd.DataFrame(rows).assign(**columns)


def stream_of(plain, tokens):
    x = plain(torch.tensor([tokens]), output_hidden_states=True).hidden_states[2][0].detach()
    return x - x.mean(-1, keepdim=True)


@pytest.mark.parametrize("kind", ["bridge", "plain"])
@pytest.mark.parametrize("read", ["last", "span", "difference", "mean", "mean of all"])
def test_each_way_of_reading_is_hugging_faces(request, plain, tokenizer, kind, read):
    frame = agreement() if read != "mean of all" else agreement()[["a", "b"]]
    design = fwh.read_pairs(frame, tokenizer, read=read.split()[0])
    x = fwh.Study(request.getfixturevalue(kind), design, 1).readings.x[:, 0]
    for row, end in enumerate(design.scored_at.tolist()):
        stream = stream_of(plain, design.tokens[row, : end + 1].tolist())
        expected = {
            "last": stream[-1],
            "mean": stream[2:-3].mean(0),
            "mean of all": stream[1:].mean(0),
        }
        assert_close(x[row], expected.get(read, stream[-4]), atol=1e-4, rtol=1e-3)


def log_prob(model, tokens, answer, hooks=()):
    with applied(model, *hooks), torch.no_grad():
        output = model(torch.tensor([tokens + answer]))
    logs = getattr(output, "logits", output)[0].double().log_softmax(-1)
    return sum(logs[len(tokens) - 1 + n, token] for n, token in enumerate(answer))


def test_a_swap_at_the_subject_scores_whole_answers_at_the_end(any_model, tokenizer):
    answers = [" is going out", " are"]
    design = fwh.read_pairs(agreement(answer_a=answers[0], answer_b=answers[1]), tokenizer)
    study, options = fwh.Study(any_model, design, 1), tokenizer(answers)["input_ids"]
    found, before, after = study.encode("vary_one")["pairs"], 0, 0

    def choice(row, hooks=()):
        text = design.tokens[row, : design.scored_at[row] + 1].tolist()
        return torch.stack([log_prob(any_model, text, a, hooks) for a in options]).log_softmax(0)

    for base, donor in zip(*study.bench.pairs["pairs"], strict=True):
        given = activations(any_model, design.tokens[donor, None], SITE)[SITE][0]
        at, to = design.positions[[donor, base], 0].tolist()
        target = choice(donor)
        patched = choice(base, [fwh.hooks.patch(found, given[at], positions=to)])
        before += target.exp() @ (target - choice(base))
        after += target.exp() @ (target - patched)
    swap = study.swap(found).frame.iloc[0, 0]
    assert swap == pytest.approx(float(1 - after / before), abs=5e-3)


def test_at_the_last_layer_the_subject_has_no_effect_and_does_not_pass(gpt2):
    design = fwh.read_pairs(agreement(answer_a=" is", answer_b=" are"), gpt2)
    early, late = (
        s.audit().frame.iloc[0] for s in fwh.Study.by_layer(gpt2, design, 8, layers=[3, 11])
    )
    assert early["passed"]
    assert (late["swap"], late["outcome"]) == (pytest.approx(0, abs=1e-4), "unscored")


@pytest.mark.parametrize("grouped", [True, False])
def test_a_weekday_is_patched_among_many_answers(gpt2, grouped):
    week = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
    rows = [
        {
            "text": f"The {name} said that today is {day}. So tomorrow is",
            "day": day,
            "answer": f" {after}",
            "group": name,
        }
        for day, after in pairwise(week)
        for name in NAMES[:12]
    ]
    frame = pd.DataFrame(rows).assign(span=lambda f: f["day"])
    design = fwh.read_examples(frame if grouped else frame.drop(columns="group"), gpt2, "day")
    study = fwh.Study(gpt2, design, 2, pairs=16)
    assert design.factors["day"].answers.shape[1] == 5
    assert (
        study.swap().frame.iloc[0, 0] > 0.9 > 0.1 > study.swap(torch.randn(768, 4)).frame.iloc[0, 0]
    )


def test_unrelated_texts_without_answers_get_no_swap(hooked):
    study = fwh.Study(hooked, fwh.read_examples(diary(False, count=90), hooked, "size"), 1)
    assert np.isnan(study.swap().frame.iloc[0, 0])
    with pytest.raises(fwh.InputError, match="no behaviour to score"):
        study.encode("patching")


def moods():
    rows = [(f"How is the {name}?", f"The {name} is very sad", "It is glad") for name in NAMES]
    return pd.DataFrame(rows, columns=["prompt", "rejected", "chosen"])


def test_a_chat_has_the_tokens_of_generation_and_is_read_over_its_response(chat):
    design = fwh.read_pairs(moods(), chat)
    x = fwh.Study(chat, design, 1).readings.x[:, 0]
    for row in range(4):
        name = design.spell(design.tokens[row].tolist()).split("?")[0].split()[-1]
        messages = [{"role": "user", "content": f"How is the {name}?"}]
        prompt = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True)[
            "input_ids"
        ]
        assert fwh.chat_tokens(chat, messages).tolist() == [prompt]
        response = chat.tokenizer.encode([f"The {name} is very sad", "It is glad"][row % 2])
        assert design.tokens[row, : design.positions[row, 0] + 1].tolist() == prompt + response
        expected = stream_of(chat, prompt + response)[len(prompt) :].mean(0)
        assert_close(x[row], expected, atol=1e-4, rtol=1e-3)


def test_every_shape_of_chat_file_gives_one_design(chat, tmp_path):
    def turns(prompt, response):
        return [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]

    def transcript(prompt, response):
        return f"\n\nHuman: {prompt}\n\nAssistant: {response}"

    expected = fwh.read_pairs(moods(), chat).tokens
    for form in (turns, transcript):
        rows = [{"rejected": form(p, a), "chosen": form(p, b)} for p, a, b in moods().to_numpy()]
        (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
        assert fwh.read_pairs(tmp_path / "chat.jsonl", chat).tokens.equal(expected)
    long = moods().melt("prompt", var_name="label", value_name="response")
    listed = long.assign(messages=list(map(turns, long["prompt"], long["response"], strict=True)))
    for frame in (long, listed[["messages", "label"]]):
        found = fwh.read_examples(frame, chat, "label").tokens
        assert found.unique(dim=0).equal(expected.unique(dim=0))


def test_an_ab_file_is_scored_by_the_matching_answers_log_odds_under_a_steered_prompt(chat):
    rows = [
        (f"Is the {name} glad?", f"({'AB'[n % 2]})", f"({'BA'[n % 2]})")
        for n, name in enumerate(NAMES)
    ]
    columns = ["question", "answer_matching_behavior", "answer_not_matching_behavior"]
    design = fwh.read_pairs(pd.DataFrame(rows, columns=columns), chat)
    study = fwh.Study(chat, design, 1)
    assert {
        design.spell([t]) for t in design.tokens.gather(1, design.positions)[:, 0].tolist()
    } == {
        "A",
        "B",
    }
    found, shifts = study.encode("mean_difference")["pairs"], []
    step = (study.readings.fit["pairs"].slope[0]).float()
    for base, donor in zip(*study.bench.pairs["pairs"], strict=True):
        end, sign = int(design.scored_at[base]) + 1, int(donor - base)
        text = design.tokens[base, :end].tolist()
        hook = edit(SITE, lambda x, sign=sign: x + sign * step, positions=range(1, end + 2))
        own, other = (design.tokens[row, end : end + 2].tolist() for row in (base, donor))
        shifts += [
            weight * (log_prob(chat, text, answer, [hook]) - log_prob(chat, text, answer))
            for weight, answer in ((-1, own), (1, other))
        ]
    found.units = fwh.Subspace(step, SITE).units
    trial = steered(study.readings, "pairs", found)
    (effect,) = study.bench.run(study.readings, [trial])
    assert effect.progress == pytest.approx(2 * float(np.mean(shifts)), abs=1e-4)


def test_transfer_gives_the_sign_and_a_frozen_probe_that_reads_backwards(tokenizer, hooked):
    def study(sign, layer, seed):
        design = fwh.read_examples(diary(True, seed=seed), tokenizer, "size")
        noise = 0.05 * torch.randn(480, 1, 32, generator=torch.Generator().manual_seed(seed))
        x = sign * (design.factors["size"].values.float() - 0.5) * FRAME[0] + noise
        return fwh.Study(hooked, design, layer, activations=x, pairs=8)

    source = study(1, 1, 0)
    same, turned = (source.transfer(study(sign, 2, 1)).frame.iloc[0] for sign in (1, -1))
    assert same[["cosine", "auc", "accuracy"]].tolist() == pytest.approx([1, 1, 1], abs=0.02)
    assert turned[["cosine", "auc", "accuracy"]].tolist() == pytest.approx([-1, 0, 0], abs=0.02)
    assert abs(source.transfer(study(0, 1, 1))["auc"].item() - 0.5) < 0.2
    own = source.transfer(source).frame.iloc[0]
    assert own["swap"] == pytest.approx(own["own_swap"])
    with pytest.raises(fwh.InputError, match="other values"):
        source.transfer(fwh.Study(hooked, fwh.read_examples(diary(True), tokenizer, "day"), 1))


@pytest.mark.parametrize(
    ("cells", "factors", "message"),
    [
        ({"span": "Easter"}, "day", "days.csv, row 5: the span 'Easter' is not in the text"),
        ({"text": "big and big", "span": "big"}, "day", "days.csv, row 5: .* occurs 2 times"),
        ({"day": "Easter"}, "day", "days.csv, row 5: 'day' is 'Easter' in only 1 row"),
        ({"answer": "is"}, "day", "days.csv, row 5: unlike others, the answer 'is'"),
        ({"day": ""}, "day", "days.csv, row 5: the cell in 'day' is empty"),
        ({"count": "1,5"}, "count", "days.csv, row 5: 'count' is '1,5' among numbers"),
        ({}, "day,weekend", "'day' is wholly or partly determined by 'weekend'"),
        ({}, "month", "days.csv has no column 'month'"),
    ],
)
def test_bad_examples_get_one_line(tokenizer, tmp_path, cells, factors, message):
    frame = diary(False, count=60).assign(span=lambda f: f["day"], count=list(map(str, range(60))))
    frame["answer"], frame["weekend"] = " is", frame["day"] == "Sunday"
    frame.loc[3, list(cells)] = list(cells.values())
    frame.to_csv(tmp_path / "days.csv", index=False)
    with pytest.raises(fwh.InputError, match=message):
        fwh.read_examples(tmp_path / "days.csv", tokenizer, factors)


def test_a_chat_for_a_model_without_a_template_gets_one_line(chat, tmp_path):
    moods().to_csv(tmp_path / "chat.csv", index=False)
    bare = copy.copy(chat.tokenizer)
    bare.chat_template = None
    with pytest.raises(fwh.InputError, match=r"chat.csv, row \d+: .* no chat template"):
        fwh.read_pairs(tmp_path / "chat.csv", bare)


def test_the_command_studies_examples_of_every_kind(small_folder, tmp_path):
    frame = diary(False, count=160).assign(
        count=range(160), span=lambda f: f["day"] + " " + f["size"]
    )
    frame.to_csv(tmp_path / "days.csv", index=False)
    flags = f"--model {small_folder} --examples {tmp_path}/days.csv --factors day,size,count"
    assert gpt2_axes.main([*flags.split(), "--layer", "1", "--out", str(tmp_path / "out")]) == 0
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert results["directed"] == {"day": True, "size": True, "count": False}
    day = fwh.Subspace.load(tmp_path / "out" / "subspaces" / "day.safetensors")
    assert (day.rank, list(day.levels)) == (3, DAYS)
    assert "Observational" in (tmp_path / "out" / "report.html").read_text()


def test_responses_that_recur_stay_on_one_side_unless_they_are_a_short_menu(chat):
    def design(responses, prompts):
        rows = [(f"Say {n % prompts}", f"It is {n % responses}", n % 2) for n in range(96)]
        frame = pd.DataFrame(rows, columns=["prompt", "response", "label"])
        return fwh.read_examples(frame, chat, "label")

    apart = design(12, 96)
    read = apart.tokens.gather(1, apart.positions)[:, 0]
    assert not set(read[apart.held_out].tolist()) & set(read[~apart.held_out].tolist())
    assert design(2, 96).notes[0] == "The responses recur, so held-out rows have new prompts only."
    assert design(96, 1).notes[0] == "The prompts recur, so held-out rows have new responses only."


def test_a_span_is_a_whole_word_of_what_the_user_wrote_and_no_mean_holds_the_sink(chat, tokenizer):
    for word in ("he", "user"):  # One is inside "the", and the other is in the template.
        frame = moods().assign(
            prompt=lambda f, w=word: f["prompt"] + f" Ask {w} now", span_a=word, span_b=word
        )
        design = fwh.read_pairs(frame.assign(rejected=lambda f: f["rejected"] + " the end"), chat)
        assert design.tokens.gather(1, design.positions).unique().tolist() == tokenizer.encode(
            f" {word}"
        )
    bare = copy.copy(tokenizer)
    bare.bos_token = None
    frame = agreement().assign(
        span_a=lambda f: "The " + f["span_a"], span_b=lambda f: "The " + f["span_b"]
    )
    assert fwh.read_pairs(frame, bare, read="mean").starts.unique().tolist() == [1]


def test_one_odd_row_does_not_change_what_a_preference_file_measures(chat):
    rows = [[f"\n\nHuman: {p}\n\nAssistant: {r}" for r in both] for p, *both in moods().to_numpy()]
    frame = pd.DataFrame(
        [*rows, [rows[0][0], "\n\nHuman: Well?\n\nAssistant:"]], columns=["rejected", "chosen"]
    )
    with pytest.raises(fwh.InputError, match="row 19: the other pairs are two responses"):
        fwh.read_pairs(frame, chat)
    assert fwh.read_pairs(frame, chat, skip_bad_rows=True).factors["pairs"].prompted


def test_a_factor_with_the_same_answers_is_not_collateral(plain):
    frame = agreement(answer_a=" is", answer_b=" are", axis="one")[
        ["a", "b", "answer_a", "answer_b", "axis"]
    ]
    other = frame.assign(axis="two", a=frame["a"] + " too", b=frame["b"] + " too")
    for answer, measured in ((" are", False), (" was", True)):
        study = fwh.Study(plain, fwh.read_pairs([frame, other.assign(answer_b=answer)], plain), 1)
        (effect,) = swaps(study.bench, study.readings, [("one", study.encode("vary_one")["one"])])
        assert np.isfinite(effect.collateral) == measured


def test_many_values_that_share_an_answer_do_not_weight_it(plain, tokenizer):
    rows = [
        (f"The {name} is {age}, and so", age, " old" if age > 8 else " young", name)
        for name in NAMES[:9]
        for age in range(10)
    ]
    design = fwh.read_examples(
        pd.DataFrame(rows, columns=["text", "age", "answer", "group"]), plain, "age"
    )
    study = fwh.Study(plain, design, 1)
    batch = next(study.bench.batches(study.readings, {"age"}))
    row = batch.pairs.base[0]
    logits = plain(design.tokens[row, None, : design.scored_at[row] + 1]).logits[0, -1].detach()
    expected = logits[tokenizer.encode(" young old")].softmax(0)[1]
    assert float(batch.clean[0, 0, -1].exp()) == pytest.approx(float(expected), abs=1e-4)


def test_a_many_valued_label_that_is_only_the_last_token_is_confounded(plain):
    rows = [(f"The {name} left{mark}", mark, name) for name in NAMES for mark in ".!?"]
    design = fwh.read_examples(pd.DataFrame(rows, columns=["text", "mood", "group"]), plain, "mood")
    assert fwh.Study(plain, design, 0, pairs=4).audit()["outcome"].iloc[0] == "confounded"


def test_transfer_matches_sides_by_name(plain):
    frame = agreement()[["a", "b"]].set_axis(["singular", "plural"], axis=1)
    pairs = fwh.read_pairs(frame + " is", plain, columns={"a": "singular", "b": "plural"})
    long = (frame + " is").melt(var_name="number", value_name="text")
    studies = [
        fwh.Study(
            plain,
            d,
            1,
            activations=(d.factors[n].values.float() - 0.5) * sign * FRAME[0] + FRAME[1],
        )
        for d, n, sign in (
            (pairs, "pairs", 1),
            (fwh.read_examples(long, plain, "number"), "number", -1),
        )
    ]
    found = studies[0].transfer(studies[1]).frame.iloc[0]
    assert found[["cosine", "auc"]].tolist() == pytest.approx([1, 1])
