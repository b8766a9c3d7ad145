import copy

import pytest
import torch
from torch.testing import assert_close

import fwh_mi as fwh
from fwh_mi.geometry.subspace import Origin
from fwh_mi.hooks import (
    ablate,
    activations,
    applied,
    capture,
    keep,
    orthogonalize,
    patch,
    steer,
)

pytestmark = pytest.mark.hooked
SITE, LAST = "blocks.1.hook_resid_post", "blocks.2.hook_resid_post"


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


PLANE, LINE = fwh.Subspace(normal(0, 32, 2), SITE, normal(1, 32)), fwh.Subspace(normal(2, 32), SITE)
TOKENS = torch.tensor([[50256, 464, 3290, 318, 257], [50256, 317, 3797, 373, 407]])
EDITS = {
    "ablate": lambda **at: ablate(PLANE, **at),
    "resample": lambda **at: ablate(PLANE, "resample", pool=3 * normal(3, 9, 32), **at),
    "keep": lambda **at: keep(PLANE, **at),
    "patch": lambda **at: patch(PLANE, 9 * normal(4, 32), **at),
    "orthogonalize": lambda **at: orthogonalize([PLANE, LINE], **at),
    "steer": lambda **at: steer(LINE, 3, hold=PLANE, **at),
}


def under(model, *hooks, tokens=TOKENS, site=SITE):
    return activations(model, tokens, site, hooks=hooks)[site].detach().double()


def test_each_edit_does_what_it_says_and_no_more(model):
    x, basis, mean = under(model), PLANE.basis, PLANE.mean
    outside = torch.eye(32) - basis @ basis.T
    donor = x.flip(0)
    for hook, wanted in (
        (ablate(PLANE), mean),
        (ablate(PLANE, "zero"), 0 * mean),
        (patch(PLANE, donor), donor),
    ):
        assert_close(under(model, hook), x @ outside + wanted @ basis @ basis.T, atol=1e-5, rtol=0)
    assert_close(under(model, keep(PLANE)), x @ basis @ basis.T + mean @ outside, atol=1e-5, rtol=0)
    assert_close(under(model, steer(LINE, 2)), x + 2 * normal(2, 32), atol=1e-5, rtol=0)
    assert_close(under(model, keep(PLANE), ablate(PLANE)), mean.expand_as(x), atol=1e-5, rtol=0)
    pool = normal(3, 9, 32).double()
    drawn = under(model, ablate(PLANE, "resample", pool=pool)) @ basis
    assert torch.cdist(drawn.flatten(0, 1), pool @ basis).amin(1).max() < 1e-4


def test_steering_can_hold_another_factor(model):
    x = under(model)
    free, held = (under(model, steer(LINE, hold=hold)) - x for hold in ([], [PLANE]))
    assert_close(held @ LINE.basis, free @ LINE.basis, atol=1e-5, rtol=0)
    assert (held @ PLANE.basis).abs().max() < 1e-5 < 0.1 < (free @ PLANE.basis).abs().max()
    with pytest.raises(fwh.InputError, match="cannot move alone"):
        steer(LINE, hold=fwh.Subspace(LINE.basis, SITE))


def test_orthogonalize_moves_coordinates_to_the_parted_frame():
    first, second = fwh.Subspace([1, 0, 0], SITE), fwh.Subspace([0.6, 0.8, 0], SITE)
    x = (2 * first.basis + 3 * second.basis).T[None] + torch.tensor([0, 0, 5])
    assert_close(
        orthogonalize([first, second])[1](x, None).flatten(), torch.tensor([2.0, 3, 5]).double()
    )


@pytest.mark.parametrize("edit", EDITS)
def test_edits_keep_to_their_positions_and_batched_equals_unbatched(model, edit):
    positions = torch.tensor([[1], [3]])
    together = under(model, EDITS[edit](positions=positions))
    changed = (together != under(model)).any(-1)
    assert changed.nonzero().tolist() == [[0, 1], [1, 3]]
    for row in range(2):
        alone = under(model, EDITS[edit](positions=positions[row]), tokens=TOKENS[[row]])
        assert_close(alone[0], together[row], atol=1e-4, rtol=0)


@pytest.mark.parametrize("positions", [None, [2, 6]])
@pytest.mark.parametrize("edit", ["resample", "patch", "steer"])
def test_greedy_text_is_the_same_with_and_without_the_cache(model, edit, positions):
    def generate(cache, *hooks):
        seen = {}
        with applied(model, *hooks, capture(LAST, seen)):
            options = {"do_sample": False, "verbose": False, "use_past_kv_cache": cache}
            return model.generate(TOKENS[:1], max_new_tokens=4, **options), seen[LAST]

    hook = EDITS[edit](positions=positions)  # Used three times, so it must forget each text.
    cached, uncached, again = generate(True, hook), generate(False, hook), generate(True, hook)
    assert_close(cached, uncached, atol=1e-3, rtol=0)
    assert_close(cached, again)
    assert (cached[1] - generate(True)[1]).abs().max() > 0.1


def test_gradients_reach_the_donor_and_the_vectors(model):
    vectors, donor = normal(0, 32, 2).requires_grad_(), normal(1, 32).requires_grad_()
    with applied(model, patch(fwh.Subspace(vectors, SITE), donor)):
        loss = model(TOKENS)[0, -1, 0]
    assert all(grad.abs().max() > 0 for grad in torch.autograd.grad(loss, (vectors, donor)))


@pytest.mark.parametrize("edit", EDITS)
def test_a_float64_basis_works_on_a_bfloat16_model(hooked, edit):
    half = copy.deepcopy(hooked).bfloat16()
    assert activations(half, TOKENS, SITE, hooks=[EDITS[edit]()])[SITE].dtype == torch.bfloat16
    assert_close(under(half, EDITS[edit]()), under(hooked, EDITS[edit]()), atol=0.3, rtol=0.05)


def test_an_exception_inside_a_hook_leaves_the_model_clean(model):
    clean = model(TOKENS)
    with pytest.raises(fwh.InputError, match="width 5"):
        under(model, ablate(PLANE), ablate(fwh.Subspace(torch.ones(5), SITE)))
    assert_close(model(TOKENS), clean, rtol=0, atol=0)


def test_a_misspelt_or_missing_site_is_an_error(model):
    with pytest.raises(fwh.InputError, match="unknown site"):
        capture("blocks.1.hook_resid_psot", {})
    with pytest.raises(fwh.InputError, match="blocks are 0 to 2"):
        under(model, ablate(fwh.Subspace(LINE.basis, "blocks.9.hook_resid_post")))
    with pytest.raises(fwh.InputError, match="text 0 has 5 tokens"):
        activations(model, TOKENS, SITE, positions=5)


@pytest.mark.parametrize("processed", [False, True])
def test_an_edit_between_attention_and_mlp_reaches_a_bridges_stream(small_folder, processed):
    bridge, step = fwh.load_model(small_folder, "cpu", processed=processed), normal(2, 32)
    middle, attention = (
        steer(fwh.Subspace(step, f"blocks.1.hook_{kind}"), positions=2)
        for kind in ("resid_mid", "attn_out")
    )
    assert_close(under(bridge, middle), under(bridge, attention), atol=1e-4, rtol=0)
    with pytest.raises(fwh.InputError, match="would miss the stream.*applied"):
        bridge.run_with_hooks(TOKENS, fwd_hooks=[middle])


def test_a_subspace_of_a_raw_stream_is_refused_on_a_centred_one():
    raw = fwh.Subspace(normal(0, 32), SITE, origin=Origin(weight_processing="raw"))
    x = normal(1, 2, 3, 32)
    ablate(raw)[1](x, None)
    with pytest.raises(fwh.InputError, match="uncentred"):
        ablate(raw)[1](x - x.mean(-1, keepdim=True), None)


def test_the_users_state_survives_a_study(model):
    calls = []
    model.train()
    model.tokenizer.padding_side = "left"
    state = torch.get_rng_state()
    with model.hooks(fwd_hooks=[(SITE, lambda x, hook: calls.append(1))]):
        study = fwh.Study(model, fwh.post_style_grammar(model), layer=1, pairs=4)
        study.audit({"tense": study.decode()["tense"]})
        left = model.training, model.tokenizer.padding_side, torch.get_rng_state()
        model.eval()
        model.tokenizer.padding_side, before = "right", len(calls)
        model(TOKENS)
    assert 0 < before == len(calls) - 1
    assert left[:2] == (True, "left")
    assert torch.equal(left[2], state)
    assert all(weight.grad is None for weight in model.parameters())
    assert_close(
        study.readings.x, fwh.Study(model, study.design, layer=1).readings.x, atol=1e-4, rtol=0
    )
