"""One contract for every backend, and every shortcut against the model's own forward pass."""

import inspect
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from families import WORDS, family, shaken
from planted import lens_model
from torch.testing import assert_close
from transformer_lens.model_bridge import TransformerBridge

import fwh_mi as fwh
from fwh_mi.backends import kept, products
from fwh_mi.backends.plain import Plain
from fwh_mi.backends.protocol import Backend
from fwh_mi.backends.registry import backend_of
from fwh_mi.backends.sharing import Shared
from fwh_mi.hooks import ablate, activations, applied, patch, steer
from fwh_mi.settings import Training
from fwh_mi.toys.build import HOOKED, build_model

pytestmark = pytest.mark.hooked
needs_hooked = pytest.mark.skipif(not HOOKED, reason="TransformerLens 4 has no HookedTransformer")
SITE = "blocks.0.hook_resid_post"
PARTS = ["hook_resid_pre", "hook_resid_post", "hook_attn_out", "hook_mlp_out", "attn.hook_z[1]"]
LENS_MODELS = {
    "gelu": {"act_fn": "gelu_new"},
    "neox": {"positional_embedding_type": "rotary", "rotary_dim": 4, "parallel_attn_mlp": True},
    "llama": {
        "positional_embedding_type": "rotary",
        "normalization_type": "RMS",
        "gated_mlp": True,
    },
    "grouped": {"n_key_value_heads": 2, "act_fn": "silu"},
    "local": {"use_local_attn": True, "window_size": 3, "attn_types": ["local"] * 3},
    "alibi": {"positional_embedding_type": "alibi"},
}


def hooked_like(name, **changes):
    if name in ("local", "alibi") and not HOOKED:
        pytest.skip("only a HookedTransformer has this")
    shape = {
        "n_layers": 3,
        "d_model": 32,
        "d_head": 8,
        "n_ctx": 16,
        "d_vocab": WORDS,
        "act_fn": "gelu",
    }
    return shaken(lens_model(shape | LENS_MODELS[name] | changes))


def design_of(words=WORDS, longest=9):
    """Pairs of unequal length that share prefixes, and differ two tokens before the end."""
    generator, rows = torch.Generator().manual_seed(0), torch.arange(48)
    # The lowest ids are padding or EOS in most families.
    tokens = torch.randint(7, 9, (24, longest), generator=generator).repeat_interleave(2, 0)
    ends = torch.randint(3, longest, (24, 1), generator=generator).repeat_interleave(2, 0)
    tokens.scatter_(1, ends - 2, 4 + rows[:, None] % 2)
    values, sets = (rows % 2).float().view(-1, 1, 1), rows.view(-1, 2)
    answers = torch.tensor([words - 1, 6]).expand(48, 2)
    factors = {
        "answered": fwh.Factor(values, sets, answers=answers, sides=("a", "b")),
        "open": fwh.Factor(values, sets, sides=("a", "b")),
    }
    return fwh.Design(tokens, ends, rows // 2, rows >= 32, factors)


def logits_of(model, tokens):
    output = model(tokens)
    return getattr(output, "logits", output)[0, -1].double()


@torch.no_grad()
def check_against_own_pass(model, site=SITE, design=None):
    """The study's activations and swaps are those of each text alone, through `model(tokens)`."""
    design = design or design_of()
    study = fwh.Study(model, design, site=site, pairs=4)
    subspaces = study.encode("vary_one", 2)
    texts = [t[None, : n + 1] for t, (n,) in zip(design.tokens, design.positions, strict=True)]
    for name, factor in design.factors.items():
        terms = []
        for base, donor in zip(*study.bench.pairs[name], strict=True):
            given = activations(model, texts[donor], site, positions=-1)[site]
            assert_close(study.readings.raw(donor[None]), given.float(), atol=1e-3, rtol=1e-3)
            outputs = [logits_of(model, texts[row]) for row in (donor, base)]
            with applied(model, patch(subspaces[name], given, positions=-1)):
                outputs.append(logits_of(model, texts[base]))
            chosen = slice(None) if factor.answers is None else factor.answers[base]
            target, *others = (output[chosen].log_softmax(-1) for output in outputs)
            terms.append([float(target.exp() @ (target - other)) for other in others])
        before, after = np.sum(terms, 0)
        assert study.swap(subspaces)[name][name] == pytest.approx(
            1 - after / before, abs=2e-3, rel=2e-3
        )
    return study.runner.taken


@pytest.fixture(scope="module")
def lstm():
    return build_model(fwh.World.standard(4), Training(d_model=32, n_layers=3, arch="lstm"))


@pytest.fixture(params=["hooked", "bridge", "plain", "lstm"])
def backend(request):
    return backend_of(request.getfixturevalue(request.param))


def test_a_backend_keeps_the_contract(backend):
    tokens, seen, told = design_of().tokens[:3], [], []
    assert isinstance(backend, Backend)
    assert (backend.facts.layers, backend.facts.d_model) == (3, 32)
    assert len(backend.embedding()) == backend.reader().vocabulary

    def observe(inputs):
        told.append(inputs)
        return nullcontext()

    hooks = [
        (fwh.Site.after(3), lambda x, hook: 2 * x),
        (fwh.Site.after(3), lambda x, hook: seen.append(x)),
    ]
    with backend.attached(hooks), backend.watching(observe):
        logits = backend.forward(tokens)
        assert_close(backend.head(seen[0]), logits)
    assert [(inputs.shape, inputs.past, inputs.whole) for inputs in told] == [((3, 9), 0, True)]
    ends, end = torch.tensor([[8]] * 3), fwh.Site.after(3)
    assert_close(2 * Plain(backend).read(tokens, ends, [end])[end], seen[0][:, -1:])
    assert len(seen) == len(told) == 1
    with (
        pytest.raises(fwh.InputError, match="blocks are 0 to 2"),
        backend.attached([("blocks.3.hook_resid_post", print)]),
    ):
        pass


@pytest.mark.parametrize("part", PARTS)
def test_every_class_gives_its_own_results_at_every_site(any_model, part):
    taken = check_against_own_pass(any_model, f"blocks.1.{part}")
    assert taken["reading"] == taken["scoring"] == Shared.name


def test_a_recurrent_model_gives_its_own_results(lstm):
    assert check_against_own_pass(lstm)["resuming"] == Plain.name


@pytest.mark.parametrize("name", LENS_MODELS)
def test_each_model_of_transformer_lens_parts_gives_its_own_results(name):
    taken = check_against_own_pass(hooked_like(name))
    assert taken["reading"] == Shared.name
    assert taken["resuming"] == (Shared.name if HOOKED else Plain.name)


@pytest.mark.parametrize("name", ["granite", "cohere", "opt", "mistral"])
def test_a_bridge_scores_with_its_models_own_head(name, small_folder, tmp_path):
    family(name).save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(small_folder)
    check_against_own_pass(
        TransformerBridge.boot_transformers(str(tmp_path), tokenizer=tokenizer, device="cpu").eval()
    )


@pytest.mark.parametrize("site", [f"blocks.1.{part}" for part in PARTS[1:]])
def test_the_same_weights_give_the_same_study_through_each_class(small_folder, bridge, plain, site):
    hooked = fwh.load_model(small_folder, "cpu", processed=True)
    design = fwh.post_style_grammar(transformers.AutoTokenizer.from_pretrained(small_folder))
    assert torch.equal(design.tokens, fwh.post_style_grammar(plain).tokens)
    studies = [fwh.Study(model, design, site=site, pairs=8) for model in (hooked, bridge, plain)]
    found = [study.encode("vary_one") for study in studies]
    for study, subspaces in zip(studies[1:], found[1:], strict=True):
        assert_close(subspaces["tense"].basis, found[0]["tense"].basis, atol=1e-3, rtol=0)
        np.testing.assert_allclose(
            study.swap(found[0]).frame, studies[0].swap(found[0]).frame, atol=1e-3
        )


class Blurred(torch.nn.Module):
    """Looks ahead, as no causal model may, so no shortcut is right for it."""

    def forward(self, x):
        return x - x.mean(1, keepdim=True)


@needs_hooked
@pytest.mark.parametrize(
    "change", ["spliced", "subclassed", "act_fn", "forward", "hook", "unembed"]
)
def test_a_model_is_studied_as_its_user_has_changed_it(change):
    model = hooked_like("gelu")
    before, block = fwh.Study(model, design_of(), 0), model.blocks[0]
    if change == "spliced":
        block.mlp = torch.nn.Sequential(block.mlp, torch.nn.Linear(32, 32))
    elif change == "subclassed":
        stock = type(block.mlp)
        block.mlp.__class__ = type(
            "Doubled", (stock,), {"forward": lambda *a: 2 * stock.forward(*a)}
        )
    elif change == "act_fn":
        block.mlp.act_fn = torch.tanh
    elif change == "forward":
        block.mlp.forward = torch.sin
    elif change == "hook":
        block.mlp.register_forward_hook(lambda module, args, output: 2 * output)
    else:
        model.unembed = torch.nn.Sequential(model.unembed, torch.nn.Tanh())
    check_against_own_pass(model)
    with pytest.raises(fwh.InputError, match="make a new Study"):
        before.r2()


def test_a_shortcut_that_disagrees_with_the_model_is_not_taken():
    model = family("llama")
    model.model.layers[0].mlp = Blurred()
    assert fwh.Study(model, design_of(), 0).runner.taken == {"reading": Plain.name}


def test_a_study_refuses_a_changed_model_and_answers_again_once_it_is_restored(any_model):
    study = fwh.Study(any_model, design_of(), 0)
    found, weight = study.encode("vary_one"), backend_of(any_model).embedding()
    swap, row = study.swap(found).frame, weight.data[999].clone()
    weight.data[999] = 0  # Through `.data`, and in a row that the design never reads.
    with pytest.raises(fwh.InputError, match="weights have changed"):
        study.swap(found)
    weight.data[999] = row
    with (
        pytest.raises(fwh.InputError, match="hooks have changed"),
        applied(any_model, ablate(found["open"])),
    ):
        study.swap(found)
    any_model.generate(design_of().tokens[:1], max_new_tokens=2)
    assert study.swap(found).frame.equals(swap)


def test_a_study_made_inside_applied_is_of_the_edited_model(any_model):
    design, vector = design_of(), torch.linspace(-9, 9, 32)
    outside = fwh.Study(any_model, design, 0)
    with applied(any_model, steer(fwh.Subspace(vector, SITE), positions="last")):
        inside = fwh.Study(any_model, design, 0)
        assert inside.swap(inside.encode("vary_one"))["open"].notna().any()
    assert_close(inside.readings.x, outside.readings.x + vector, atol=1e-4, rtol=0)


def test_a_rotary_model_is_read_past_its_stored_table():
    model = hooked_like("llama", n_ctx=2100, n_layers=1)
    design = design_of(longest=2100)
    design = replace(
        design, positions=design.positions.clamp(max=9).index_fill(0, torch.tensor([0, 1]), 2099)
    )
    study = fwh.Study(model, design, 0)
    assert study.runner.taken == {"reading": Shared.name}
    assert_close(
        study.readings.x[:1],
        activations(model, design.tokens[:1], SITE, positions=-1)[SITE],
        atol=1e-3,
        rtol=0,
    )


def test_a_design_on_another_device_is_brought_to_the_cpu():
    class Elsewhere(torch.Tensor):
        def cpu(self):
            return self.as_subclass(torch.Tensor)

    design = design_of()
    assert type(replace(design, tokens=design.tokens.as_subclass(Elsewhere)).tokens) is torch.Tensor


def test_products_fall_back_where_the_private_operator_is_missing(monkeypatch):
    x, weight = torch.randn(3, 4, 5), torch.randn(5, 6)
    monkeypatch.setattr(products, "_onednn", lambda *args: torch.ops.mkldnn.no_such_operator())
    monkeypatch.setattr(products, "onednn_helps", inspect.unwrap(products.onednn_helps))
    with torch.no_grad():
        assert not products.onednn_helps()
        assert_close(products.affine(x, weight, weight[0]), x @ weight + weight[0])


def test_a_users_own_estimator_and_edit_are_plain_callables(plain):
    def median_difference(sample, rank):
        return sample.x[sample.sets].diff(dim=1).flatten(0, 2).median(0).values

    study = fwh.Study(plain, design_of(), 0)
    found = study.encode(median_difference)["open"]
    assert found.origin.estimator == "median_difference"
    assert (
        fwh.overlap(found, fwh.Subspace(median_difference(study.readings.fit["open"], 1), SITE))
        > 0.9999
    )
    tokens, shift = design_of().tokens[:2], fwh.Edit(torch.ones(1, 32), torch.tensor([2.0]))
    edited = activations(plain, tokens, SITE, hooks=[fwh.hooks.edit(SITE, shift)])[SITE]
    assert_close(edited, activations(plain, tokens, SITE)[SITE] + 2)


def test_a_slice_of_a_larger_weight_never_goes_to_onednn(monkeypatch):
    """A bridge holds GPT-2's queries so, and there oneDNN is a thousand times slower."""
    monkeypatch.setattr(products, "onednn_helps", lambda: True)
    monkeypatch.setattr(products, "_onednn", None)
    x, weight = torch.randn(3, 4), torch.randn(4, 12)[:, :4]
    assert_close(products.affine(x, weight), x @ weight)


def test_an_edit_goes_on_from_the_stream_that_was_read_if_there_was_room_to_keep_it(monkeypatch):
    model, counts, swaps, calls = family("gpt_neox"), [], [], []
    first = model.gpt_neox.layers[0]
    forward = first.forward
    first.forward = lambda x, **kwargs: calls.append(len(x)) or forward(x, **kwargs)
    for room in (kept.KEPT_BYTES, 0):
        monkeypatch.setattr(kept, "KEPT_BYTES", room)
        study = fwh.Study(model, design_of(), site="blocks.1.hook_resid_post")
        calls.clear()
        swaps.append(study.swap(study.encode("vary_one", 2)).frame.fillna(0).to_numpy())
        counts.append(sum(rows > 3 for rows in calls))  # Checks run three rows at most.
    assert counts == [0, 1]
    np.testing.assert_allclose(*swaps, atol=1e-5)


@pytest.mark.parametrize("model", [lambda: hooked_like("alibi"), lambda: family("mistral")])
def test_an_edit_is_right_when_nothing_could_be_kept(monkeypatch, model):
    monkeypatch.setattr(kept, "KEPT_BYTES", 0)
    assert check_against_own_pass(model(), "blocks.1.hook_resid_post")["resuming"] == Shared.name


@pytest.mark.parametrize("model", [lambda: hooked_like("gelu"), lambda: family("gemma2")])
@torch.no_grad()
def test_a_step_is_scored_on_the_whole_vocabulary_as_its_definition_says(model):
    model, design, terms = model(), design_of(), []
    study = fwh.Study(model, design, site=SITE, pairs=4)
    (direction,) = study.encode("mean_difference", factors="open").values()
    texts = [t[None, : n + 1] for t, (n,) in zip(design.tokens, design.positions, strict=True)]
    for base, donor in zip(*study.bench.pairs["open"], strict=True):
        target, clean = (logits_of(model, texts[row]).log_softmax(-1) for row in (donor, base))
        with applied(model, steer(direction, by=float(donor - base), positions=-1)):
            made = logits_of(model, texts[base]).log_softmax(-1) - clean
        way = target - clean - clean.exp() @ (target - clean)
        terms.append([float(clean.exp() @ (way * move)) for move in (made, way)])
    advance, distance = np.sum(terms, 0)
    effect = study.steering({"open": direction}, strengths=[1]).frame["effect"].item()
    assert effect == pytest.approx(advance / distance, rel=2e-3)


def test_gpt2_gives_the_same_study_with_its_weights_processed(gpt2):
    processed = fwh.load_model("gpt2", "cpu", processed=True)
    assert gpt2.W_U.mean(1).abs().max() > 100 * processed.W_U.mean(1).abs().max()
    ours, theirs = (fwh.Study(model, design_of(), 9) for model in (gpt2, processed))
    found = ours.encode("vary_one")
    assert fwh.overlap(found["open"], theirs.encode("vary_one")["open"]) > 0.9999
    swaps = [study.swap(found).frame.fillna(0).to_numpy() for study in (ours, theirs)]
    np.testing.assert_allclose(*swaps, atol=2e-3)
    assert set(ours.runner.taken.values()) == {Shared.name}
    # Folding the value biases moves a head's output, and with it a subspace's mean.
    head = fwh.Study(gpt2, design_of(), site="blocks.9.attn.hook_z[3]").encode("vary_one")["open"]
    with pytest.raises(fwh.InputError, match="other weights"), applied(processed, ablate(head)):
        pass
