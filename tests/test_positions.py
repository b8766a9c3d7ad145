"""A text is read and edited the same alone or in a batch, on either side, cached or not."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from test_backends import needs_hooked
from test_hooks import EDITS, LAST, LINE, PLANE, SITE, TOKENS, normal
from torch.testing import assert_close

import fwh_mi as fwh
from fwh_mi.backends.lens import padded
from fwh_mi.hooks import ablate, activations, applied, capture, edit, patch, steer
from fwh_mi.hooks.placing import ShortStepWarning

pytestmark = pytest.mark.hooked
WORDS = [" the", " dog", " ran", " home", " and", " slept", " all", " day"]
TEXTS = ["The boat", "After the long storm had passed the old ferry"]
batches = st.lists(
    st.lists(st.sampled_from(WORDS), min_size=2, max_size=6).map("".join), min_size=2, max_size=3
)
places = st.sampled_from([None, 0, 1, [0, 2], -1, [-2, 0], "last", "own"])
examples = settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(scope="module", autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def tokenizer(small_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(small_folder, pad_token="<|endoftext|>")


def run(model, tokenizer, texts, side="right", new=0, cache=True, **options):
    """A forward pass, or `new` greedy tokens, as a user of that class would ask for them."""
    if hasattr(model, "to_tokens"):
        if not new:
            return model(texts, padding_side=side)
        options = {"use_past_kv_cache": cache, "stop_at_eos": False, "verbose": False}
        return model.generate(texts, max_new_tokens=new, do_sample=False, **options)
    spelt = [tokenizer.bos_token + text for text in texts]
    inputs = tokenizer(spelt, padding=True, padding_side=side, return_tensors="pt")
    if not new:
        return model(**inputs, position_ids=(inputs["attention_mask"].cumsum(1) - 1).clamp(min=0))
    options |= {"min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}
    return model.generate(**inputs, use_cache=cache, **options)


def check_against_alone(model, tokenizer, texts, name, positions, side, new, cache):
    def read(rows, side, cache):
        where, seen = [[n % 3] for n in rows] if positions == "own" else positions, {}
        hooks = EDITS[name](positions=where), capture(LAST, seen)
        with applied(model, *hooks, capture(SITE, seen, positions=where)):
            run(model, tokenizer, [texts[n] for n in rows], side, new, cache)
        return seen

    together = read(range(len(texts)), side, cache)
    for n in range(len(texts)):
        for site, alone in read([n], "right", False).items():
            length, row = alone.shape[1], together[site][n]
            assert_close(
                row[-length:] if side == "left" else row[:length], alone[0], atol=2e-3, rtol=1e-4
            )


@examples
@given(batches, st.sampled_from(list(EDITS)), places, st.sampled_from(["left", "right"]))
def test_a_padded_pass_equals_each_text_alone(any_model, tokenizer, texts, name, positions, side):
    check_against_alone(any_model, tokenizer, texts, name, positions, side, 0, False)


@examples
@given(batches, st.sampled_from(list(EDITS)), places | st.just("generated"), st.booleans())
def test_generation_equals_each_prompt_alone(any_model, tokenizer, texts, name, positions, cache):
    check_against_alone(any_model, tokenizer, texts, name, positions, "left", 3, cache)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize(
    ("positions", "edited"), [("last", [2]), (-2, [1]), ("generated", [3, 4]), (4, [4])]
)
def test_named_positions_are_the_tokens_edited(any_model, tokenizer, positions, edited, cache):
    seen = {}
    with applied(any_model, edit(SITE, torch.zeros_like, positions=positions), capture(SITE, seen)):
        run(any_model, tokenizer, TEXTS[:1], new=3, cache=cache)
    assert (seen[SITE][0] == 0).all(-1).nonzero().flatten().tolist() == edited


def test_one_token_texts_are_each_their_own(model):
    seen, tokens = {}, TOKENS[0, 1:, None, None]
    expected = [activations(model, token, SITE)[SITE] + normal(2, 32) for token in tokens]
    generate = model.generate  # Bound before the hooks are there.
    with applied(model, steer(LINE, positions=0), capture(SITE, seen, positions=0)):
        for call in (model, lambda token: generate(token, max_new_tokens=2, verbose=False)):
            for token, wanted in zip(tokens, expected, strict=True):
                call(token)
                assert_close(seen[SITE], wanted)


@needs_hooked
def test_a_token_that_repeats_the_first_does_not_start_the_count_again(hooked):
    from transformer_lens import TransformerLensKeyValueCache

    cache, seen = TransformerLensKeyValueCache.init_cache(hooked.cfg, "cpu", 1), {}
    with applied(hooked, capture("hook_embed", seen)):
        for part in (TOKENS[:1], TOKENS[:1, :1], TOKENS[:1, 1:2]):
            hooked(part, past_kv_cache=cache)
    assert_close(seen["hook_embed"], hooked.embed(TOKENS[:1, [0, 1, 2, 3, 4, 0, 1]]))
    with pytest.raises(fwh.InputError, match="did not see"), applied(hooked, capture(SITE, seen)):
        hooked(TOKENS[:1, 1:2], past_kv_cache=cache)


def test_padding_without_a_mask_is_refused_and_with_one_is_not_read(model):
    alone = activations(model, TEXTS[0], SITE, positions=-1)[SITE][0]
    assert_close(activations(model, TEXTS, SITE, positions=-1)[SITE][0], alone)
    tokens = model.to_tokens(TEXTS, padding_side="left")
    with pytest.raises(fwh.InputError, match="start with padding"):
        activations(model, tokens, SITE, positions=-1)
    mask = torch.ones_like(tokens)
    mask[0, :-3] = 0
    assert_close(
        activations(model, tokens, SITE, positions=-1, attention_mask=mask)[SITE][0], alone
    )


def test_generating_from_right_padded_prompts_is_refused(plain, tokenizer):
    with pytest.raises(fwh.InputError, match="pad them on the left"), applied(plain, steer(LINE)):
        run(plain, tokenizer, TEXTS, "right", new=2)


def test_a_position_that_is_never_reached_is_refused(any_model, tokenizer):
    for positions, new in ((3, 0), ([1, 3], 0), (-4, 0), (9, 2), ("generated", 0)):
        hook = steer(LINE, positions=positions)
        with (
            pytest.raises(fwh.InputError, match="is not there|nothing was gen"),
            applied(any_model, hook),
        ):
            run(any_model, tokenizer, TEXTS, "left", new)


def test_a_boolean_mask_marks_tokens_and_a_table_of_0s_and_1s_is_refused():
    mask, x = torch.tensor([[0, 0, 1, 1], [1, 0, 0, 0]]), torch.ones(2, 4, 32)
    assert torch.equal((steer(LINE, positions=mask.bool())[1](x, None) != x).any(-1), mask.bool())
    for width in (4, 2):
        with pytest.raises(fwh.InputError, match=r"mask.bool\(\)"):
            steer(LINE, positions=mask[:, :width])[1](x[:, :width], None)


def test_a_whole_donor_patches_a_left_padded_batch_column_for_column(model):
    others = ["A cat", TEXTS[1].replace("old", "new")]
    everything = fwh.Subspace(torch.eye(32), SITE)
    seen = {}
    with applied(model, capture(SITE, seen)):
        wanted = model(others, padding_side="left")
    with applied(model, patch(everything, seen[SITE])):
        assert_close(model(TEXTS, padding_side="left")[:, -3:], wanted[:, -3:], atol=1e-3, rtol=0)


def test_a_plain_pair_works_on_whole_passes_and_refuses_what_it_cannot_place(model):
    options = {"max_new_tokens": 3, "do_sample": False, "verbose": False}
    for name in EDITS:
        with applied(model, EDITS[name]()):
            wanted = model.generate(TOKENS, **options)
        with model.hooks(fwd_hooks=[EDITS[name]()]):
            assert torch.equal(model.generate(TOKENS, **options), wanted)
    with applied(model, ablate(PLANE, positions=2)):
        assert_close(
            model.run_with_hooks(TOKENS, fwd_hooks=[ablate(PLANE, positions=2)]), model(TOKENS)
        )
    with pytest.raises(fwh.InputError, match="has 5 tokens"):
        model.run_with_hooks(TOKENS, fwd_hooks=[steer(LINE, positions=5)])


def test_a_plain_pair_refuses_to_place_a_token_of_cached_generation(bridge):
    for hook in (steer(LINE, positions=2), steer(LINE, positions=-1), capture(SITE, {})):
        with pytest.raises(fwh.InputError, match="applied"), bridge.hooks(fwd_hooks=[hook]):
            bridge.generate(TOKENS, max_new_tokens=3, verbose=False)


def test_beam_search_is_edited_as_it_is_without_a_cache_and_is_not_captured(plain, tokenizer):
    def search(cache, *hooks):
        with applied(plain, *hooks):
            return run(plain, tokenizer, TEXTS, "left", 4, cache, num_beams=3)

    hook = steer(LINE, 9, positions="generated")
    assert torch.equal(search(True, hook), search(False, hook))
    assert not torch.equal(search(True, hook), search(True))
    with pytest.raises(fwh.InputError, match="beam search"):
        search(True, capture(SITE, {}))


@needs_hooked
def test_a_hook_that_generation_would_pass_by_is_refused(hooked):
    hook = steer(fwh.Subspace(LINE.basis, "hook_embed"))
    with pytest.raises(fwh.InputError, match="without passing hook_embed"), applied(hooked, hook):
        hooked.generate(TOKENS, verbose=False)


@pytest.mark.parametrize("bos", [True, False])
def test_attention_sinks_are_spared_however_the_hook_is_attached(gpt2, gpt2_study, bos):
    fitted, site = gpt2_study.encode()["tense"], gpt2_study.site
    tokens, mask = padded(gpt2, ["The boat sank", TEXTS[1]], bos, "left")

    def edited(attach, hook):
        before, after = [], []
        notes = [(site, lambda x, hook, to=to: to.append(x)) for to in (before, after)]
        with attach([notes[0], hook, notes[1]]):
            gpt2(tokens, stop_at_layer=10, attention_mask=mask.long())
        changed = (before[0] != after[0]).any(-1)
        return changed[0, -3 - bos :].tolist(), changed[1].tolist()

    for attach in (lambda hooks: applied(gpt2, *hooks), gpt2.hooks):
        for hook in (ablate(fitted), steer(fitted, to=1), ablate(fwh.Subspace(fitted.basis, site))):
            for row in edited(attach, hook):
                assert row == [False] + [True] * (len(row) - 1)
    assert edited(lambda hooks: applied(gpt2, *hooks), ablate(fitted, positions=0))[1][0]


def test_a_large_step_upstream_does_not_make_every_token_a_sink(gpt2, gpt2_study):
    writes, site = gpt2_study.encode(), gpt2_study.site
    hooks = [steer(writes["number"], 100), ablate(writes["tense"], "zero")]
    x = activations(gpt2, TEXTS[1], site, hooks=hooks)[site][0, 1:]
    assert (x.double() @ writes["tense"].basis).abs().max() < 1e-2


def test_a_read_keeps_no_graph_unless_a_hooks_argument_needs_one(any_model):
    with torch.enable_grad():
        assert not activations(any_model, TOKENS, LAST, hooks=[steer(LINE)])[LAST].requires_grad
        donor = normal(0, 32).requires_grad_()
        read = activations(any_model, TOKENS, LAST, hooks=[patch(PLANE, donor)])[LAST]
        assert torch.autograd.grad(read.square().sum(), donor)[0].abs().max() > 0
    assert all(weight.requires_grad for weight in any_model.parameters())


def test_steering_with_a_probes_raw_weights_warns(gpt2, gpt2_study, recwarn):
    weights = fwh.Subspace(gpt2_study.readings.probe("tense").weight, gpt2_study.site)
    with applied(gpt2, steer(gpt2_study.calibrate({"tense": weights})["tense"])):
        gpt2(TEXTS[1], stop_at_layer=10)
    assert not recwarn
    with pytest.warns(ShortStepWarning, match="calibrate"), applied(gpt2, steer(weights)):
        gpt2(TEXTS[1], stop_at_layer=10)


def test_another_models_subspace_is_refused_unless_it_is_transferred(
    hooked, bridge, plain, tmp_path
):
    design = fwh.post_style_grammar(bridge)
    fwh.Study(bridge, design, 1).encode("vary_one")["tense"].save(tmp_path / "tense")
    found, other = fwh.Subspace.load(tmp_path / "tense"), fwh.Study(hooked, design, 1)
    activations(plain, TOKENS, SITE, hooks=[ablate(found)])  # The same weights in another class.
    for use in (lambda s: activations(hooked, TOKENS, SITE, hooks=[ablate(s)]), other.calibrate):
        with pytest.raises(fwh.InputError, match="belongs to .*small-gpt2.*transferred"):
            use(found)
        use(found.transferred())
    origin = other.calibrate(found.transferred())["tense"].origin
    assert (origin.model, origin.calibrated_on) == (found.origin.model, hooked.cfg.model_name)


def test_a_toy_generates_by_default_and_refuses_its_untrained_twins_subspace(toy, toy_study):
    start = toy.world.tokens(toy.world.sample(2, 1))
    assert toy.model.generate(verbose=False).shape == (1, 5)
    tokens = toy.model.generate(start, do_sample=False, verbose=False)
    assert torch.equal(toy.model(tokens[:, :-1]).argmax(-1)[:, 1:], tokens[:, 2:])
    with pytest.raises(fwh.InputError, match="other weights"):
        activations(toy.untrained(), start, SITE, hooks=[ablate(toy_study.encode()["mess3_0"])])
