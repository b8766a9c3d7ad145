"""Tuning against passes through the live model, and exported files read without this package."""

import json
from functools import partial

import gguf
import pandas as pd
import pytest
import safetensors
import torch
from families import family
from safetensors.torch import load_file
from test_docs import ROOT, blocks
from test_examples import NAMES, log_prob, moods
from torch.testing import assert_close

import fwh_mi as fwh
from fwh_mi import gpt2_axes
from fwh_mi.data.layout import encode
from fwh_mi.data.neutral import PASSAGES
from fwh_mi.hooks import ablate, applied, edit, steer
from fwh_mi.scores import tuning

NEUTRAL = [" ".join(text.split()[:9]) for text in PASSAGES[:4]]
LINE = fwh.Subspace(torch.arange(32.0), "blocks.2.hook_resid_post")


@pytest.mark.parametrize("kind", ["answers", "texts", "chat"])
def test_effect_and_damage_are_those_of_the_live_hook_on_the_other_half(chat, kind):
    frames = {
        "answers": tenses().assign(answer_a=" is going", answer_b=" are"),
        "texts": tenses()[["a", "b"]],
    }
    design = fwh.read_pairs(frames.get(kind, moods()), chat)
    name = next(iter(design.factors))
    towards = design.factors[name].sides[0]
    found = fwh.tune(
        chat, design, towards=towards, layers=[0], strengths=[0.5], budget=9, neutral=NEUTRAL
    )
    best, hooks = found.results["best"], [steer(found.directions[0], -0.5)]
    choosing, scoring = tuning.halves(design, name, 0)
    assert not set(design.groups[choosing].flatten().tolist()) & set(
        design.groups[scoring].flatten().tolist()
    )

    def log_odds(pair, hooks):
        ends = design.scored_at.maximum(design.positions[:, 0])
        a, b = (design.tokens[row, : ends[row] + 1].tolist() for row in pair)
        if kind == "answers":
            one, other = (
                log_prob(chat, b, chat.tokenizer.encode(t), hooks) for t in (" is going", " are")
            )
            return one - other
        return log_prob(chat, a[:1], a[1:], hooks) - log_prob(chat, b[:1], b[1:], hooks)

    for pairs, effect in ((scoring, best["effect"]), (choosing, found["effect"].item())):
        shifts = torch.stack([log_odds(pair, hooks) - log_odds(pair, []) for pair in pairs])
        assert effect == pytest.approx(float(shifts.mean()), abs=1e-3)

    kls, losses = [], []
    for text in tuning._neutral_tokens(design.reader, NEUTRAL, 0)[1::2]:
        clean = chat(torch.tensor([text])).logits[0, 1:-1].detach().log_softmax(-1)
        with applied(chat, *hooks):
            fall = clean - chat(torch.tensor([text])).logits[0, 1:-1].detach().log_softmax(-1)
        kls += (clean.exp() * fall).sum(-1).tolist()
        losses += fall[range(len(fall)), text[2:]].tolist()
    assert [best["kl"], best["loss"]] == pytest.approx(
        [sum(kls) / len(kls), sum(losses) / len(kls)], abs=1e-4
    )


def tenses():
    pairs = [
        (f"Today the {name} is out and", f"Yesterday the {name} was out and") for name in NAMES
    ]
    return pd.DataFrame(pairs, columns=["a", "b"]).assign(answer_a=" is", answer_b=" was")


def test_a_real_factor_gets_a_setting_within_budget_and_the_wrong_answers_get_none(gpt2):
    found = fwh.tune(gpt2, fwh.read_pairs(tenses(), gpt2), layers=[9], neutral=NEUTRAL)
    best, frame = found.results["best"], found.frame
    assert best["effect"] > 1 > best["random"]
    assert frame["kl"].max() > 0.1 >= frame["kl"][best["layer"], best["strength"]] > 0.05
    assert (found.samples["steered"] != found.samples["unsteered"]).all()
    assert found.hook[0] == "blocks.9.hook_resid_post"
    assert "Steer at layer 9" in found._repr_html_()
    backwards = fwh.read_pairs(tenses().assign(answer_a=" was", answer_b=" is"), gpt2)
    with pytest.raises(fwh.InputError, match="No setting is recommended"):
        fwh.export(
            fwh.tune(gpt2, backwards, layers=[11], strengths=[0.5], neutral=NEUTRAL).hook, "x.gguf"
        )


def test_samples_of_pairs_that_differ_in_the_system_prompt_reply_to_the_user(chat):
    def turns(mood, name):
        contents = {"system": f"You are {mood}.", "user": f"The {name}?", "assistant": "It is"}
        return [{"role": role, "content": content} for role, content in contents.items()]

    frame = pd.DataFrame({"a": turns("sad", name), "b": turns("glad", name)} for name in NAMES)
    found = fwh.tune(chat, fwh.read_pairs(frame, chat), layers=[1], strengths=[0.1], budget=9)
    assert [p.endswith("?\n[assistant]\n") for p in found.samples["prompt"]] == [True] * 3


def test_the_manuals_recipe_steers_a_half_precision_model(tmp_path, monkeypatch):
    model, tokens = family("llama").bfloat16(), torch.tensor([[3, 4, 5]])
    fwh.export(LINE, tmp_path / "gloomy.safetensors", by=0.1)
    with applied(model, steer(LINE, 0.1, positions=range(3))):
        wanted = model(tokens).logits
    (recipe,) = (block for block in blocks(ROOT / "docs/steering.md", "py") if "load_file" in block)
    monkeypatch.chdir(tmp_path)
    exec(recipe, {"safetensors": safetensors, "model": model})
    assert_close(model(tokens).logits, wanted, atol=0.05, rtol=0)


def test_noise_is_not_tuned(plain):
    frame = pd.DataFrame({"a": [f"The {n}" for n in NAMES], "b": [f"The {n}s" for n in NAMES]})
    frame.iloc[::2] = frame.iloc[::2, ::-1].to_numpy()
    with pytest.raises(fwh.InputError, match="no evidence"):
        fwh.tune(plain, fwh.read_pairs(frame, plain))


def test_an_exported_vector_steers_a_plain_model_as_the_hook_does(plain, tmp_path):
    line = fwh.Subspace(torch.randn(32), "blocks.2.hook_resid_pre")
    fwh.export(line, tmp_path / "v.safetensors", by=-2)
    fwh.export(steer(line, -2), tmp_path / "v.gguf")
    stored = load_file(tmp_path / "v.safetensors")
    (tensor,) = gguf.GGUFReader(tmp_path / "v.gguf").tensors
    assert (tensor.name, int(stored["layer"])) == ("direction.1", 1)
    assert_close(torch.tensor(tensor.data), stored["vector"])
    assert_close(stored["scale"] * stored["direction"], stored["vector"])
    tokens = torch.tensor(encode(fwh.grammar(plain).reader, ["The old boat"]))
    with applied(plain, steer(line, -2, positions=range(4))):
        expected = plain(tokens).logits
    block = plain.transformer.h[int(stored["layer"])]
    with block.register_forward_hook(lambda module, args, output: output + stored["vector"]):
        assert_close(plain(tokens).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("given", "name", "message"),
    [
        (ablate(LINE), "v.gguf", "only a plain addition"),
        (edit(LINE.site, lambda x: x + 1), "v.gguf", "only a plain addition"),
        (steer(LINE, [[1.0], [2.0]]), "v.gguf", "only a plain addition"),
        (steer(LINE, positions="last"), "v.gguf", "every token"),
        (fwh.Subspace(LINE.basis, "blocks.1.hook_attn_out"), "v.safetensors", "a block's output"),
        (fwh.Subspace(LINE.basis, "blocks.0.hook_resid_post"), "v.gguf", "layer 0"),
        (LINE, "v.pt", "must end in"),
    ],
)
def test_what_another_program_could_not_repeat_is_refused(tmp_path, given, name, message):
    with pytest.raises(fwh.InputError, match=message):
        fwh.export(given, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_every_layer_of_the_command_recommends_and_exports(chat_folder, tmp_path, monkeypatch):
    # A random model has no behaviour to speak of, so its scores are made to pass.
    tuned = tuning.tuned

    def passing(*args, **kwargs):
        found = tuned(*args, **kwargs)
        found["best"] |= {"works": True, "verdict": "pass"}
        return found

    monkeypatch.setattr(tuning, "tuned", passing)
    moods().to_csv(tmp_path / "mood.csv", index=False)
    (tmp_path / "plain.txt").write_text("\n\n".join(NEUTRAL))
    flags = f"--model {chat_folder} --pairs {tmp_path}/mood.csv --neutral {tmp_path}/plain.txt"
    assert gpt2_axes.main([*flags.split(), "--layer", "all", "--gguf", "--out", str(tmp_path)]) == 0
    stored = json.loads((tmp_path / "results.json").read_text())["tuning"]["mood"]
    assert {dose["layer"] for dose in stored["curve"]} == {1, 2}
    saved = sorted(path.name for path in tmp_path.glob("steering/*"))
    assert saved == ["mood.gguf", "mood.safetensors"]
    assert "Text under steering of mood" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf"])
def test_a_vector_replaces_a_vector_and_never_a_model(tmp_path, name):
    for by in (1, 2):
        fwh.export(LINE, tmp_path / name, by)
    (tmp_path / name).write_bytes(b"weights")
    for write in (partial(fwh.export, LINE), LINE.save):
        with pytest.raises(fwh.InputError, match="so it is kept"):
            write(tmp_path / name)
    assert (tmp_path / name).read_bytes() == b"weights"
