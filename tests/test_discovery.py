"""Factors found with no labels, and a toy's verdict, on planted answers and on noise."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import AXES, planted

import fwh_mi as fwh
from fwh_mi import gpt2_axes
from fwh_mi.discovery import discover_unlabelled
from fwh_mi.estimators.blocks import independent_blocks
from fwh_mi.hooks import ablate, activations, keep, orthogonalize, patch, steer
from fwh_mi.report.toy_page import _plane
from fwh_mi.runs.recovery import recovered
from fwh_mi.runs.toy_study import study_toy
from fwh_mi.settings import Analysis

HALF = torch.arange(3000) % 2 == 0


def mixed(seed):
    """A triangle's corners, two coins and their product, in noise."""
    generator = torch.Generator().manual_seed(seed)
    frame = torch.linalg.qr(torch.randn(24, 24, generator=generator)).Q
    turn = torch.randint(3, (3000, 1), generator=generator) * 2 * torch.pi / 3
    coins = torch.randint(2, (3000, 2), generator=generator) * 2.0 - 1
    sources = torch.cat([3 * turn.cos(), 3 * turn.sin(), 1.5 * coins, 0.6 * coins.prod(1, True)], 1)
    return sources @ frame[:5] + 0.1 * torch.randn(3000, 24, generator=generator), frame


@settings(max_examples=5)
@given(st.integers(0, 2**20))
def test_planted_blocks_are_found_and_a_product_is_no_factor(seed):
    x, frame = mixed(seed)
    for join, ranks in ((True, [2, 2]), (False, [2, 1, 1])):
        blocks = independent_blocks(x, HALF[None], join, seed)
        assert [block.directions.shape[1] for block in blocks] == ranks
        assert (frame[:2].double() @ blocks[0].directions).square().sum() > 1.98


@settings(max_examples=5)
@given(st.integers(0, 2**20))
def test_noise_and_shuffled_activations_hold_nothing(seed):
    (x, frame), generator = mixed(seed), torch.Generator().manual_seed(seed)
    gaussian = torch.randn(3000, 24, generator=generator) * torch.linspace(3, 0.1, 24) @ frame
    shuffled = x.gather(0, torch.rand(x.shape, generator=generator).argsort(0))
    for nothing in (gaussian, shuffled, 0 * x):
        assert not independent_blocks(nothing, HALF[None], True, seed)


@pytest.fixture(scope="module")
def tokens(toy):
    return toy.world.tokens(toy.world.sample(3000, 4))[:, :-1]


def test_a_toys_factors_and_codebook_are_found_and_the_untrained_ones_are_not(
    toy, toy_study, tokens
):
    found, codes = fwh.discover(toy.model, tokens), toy.world.codes
    truth, writes = codes.subtokens(torch.arange(codes.size)), toy_study.encode()
    scored = recovered(found, writes, truth)
    assert (scored["count"], scored["codebook"]) == (3, 1)
    assert min(scored["overlap"].values()) > 0.98
    assert found.codebook[codes.bos].tolist() == [-1] * 3
    assert recovered(found, writes, truth.roll(1, 0))["codebook"] < 0.7
    nothing = fwh.discover(toy.untrained(), tokens)
    assert (nothing.subspaces, nothing.codebook) == ([], None)
    assert "No evidence" in repr(nothing)

    one, site = found.subspaces[0], toy_study.site
    x = activations(toy.model, tokens[:8], site)[site]
    for hook in (
        ablate(one),
        keep(one),
        patch(one, x.flip(0)),
        steer(one, [1, 0]),
        orthogonalize(found.subspaces),
    ):
        assert not activations(toy.model, tokens[:8], site, hooks=[hook])[site].equal(x)
    named = {name: found.subspaces[n] for name, n in scored["matches"].items()}
    assert toy_study.swap(named).frame.to_numpy().diagonal().min() > 0.95


def test_gpt2s_four_axes_are_found_with_the_labels_withheld(gpt2_study):
    scored = recovered(discover_unlabelled(gpt2_study), gpt2_study.encode())
    assert min(scored["overlap"].values()) > 0.9
    low, high = scored["ends"][scored["matches"]["negation"]]
    assert {sum(" not " in text for text in end) for end in (low, high)} == {0, 3}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("share", [0.2, 0.25, 0.33])
def test_a_factor_that_is_on_in_a_minority_of_rows_is_found(share, seed):
    generator = torch.Generator().manual_seed(seed)
    frame = torch.linalg.qr(torch.randn(32, 32, generator=generator)).Q
    x = torch.randn(400, 32, generator=generator) * torch.logspace(0, -1, 32) @ frame
    x += 6 * (torch.rand(400, 1, generator=generator) < share) * frame[5]
    (block,) = independent_blocks(x, torch.arange(400)[None] % 2 == 0, False, seed)
    assert (frame[5].double() @ block.directions).square().sum() > 0.98


@pytest.mark.parametrize("seed", range(2))
def test_many_three_valued_factors_are_not_broken_up_as_minorities(seed):
    generator = torch.Generator().manual_seed(seed)
    angle = torch.randint(3, (8000, 12, 1), generator=generator) * 2 * torch.pi / 3
    planes = torch.cat([angle.cos(), angle.sin()], -1).flatten(1)
    planes += 0.36 * torch.randn(planes.shape, generator=generator)
    x = planes @ torch.linalg.qr(torch.randn(64, 24, generator=generator)).Q.T
    blocks = independent_blocks(x, torch.arange(8000)[None] % 2 == 0, True, seed)
    assert [block.directions.shape[1] for block in blocks] == [2] * 12


def test_the_command_takes_texts_with_no_labels(small_folder, tmp_path, capsys):
    lines = [f"<b>{n}</b> {word}" for n in range(150) for word in ("up", "down")]
    (tmp_path / "texts.txt").write_text("\r\n".join(lines))
    flags = f"--model {small_folder} --discover --texts {tmp_path}/texts.txt --layer 0"
    assert gpt2_axes.main([*flags.split(), "--out", str(tmp_path / "out")]) == 0
    ends = json.loads((tmp_path / "out" / "results.json").read_text())["discovery"]["ends"][0]
    assert {end[0].split()[-1] for end in ends} == {"up", "down"}
    assert "<b>" not in (tmp_path / "out" / "report.html").read_text()
    assert (tmp_path / "out" / "subspaces" / "discovered" / "found_0.safetensors").exists()


def test_too_few_inputs_are_refused(toy, tokens):
    with pytest.raises(fwh.InputError, match="discovery needs 96"):
        fwh.discover(toy.model, tokens[:10])


def test_planted_entanglement_is_called_entangled(toy, toy_study):
    """The first block's output is sheared, and the second undoes that before it reads it."""
    site, model = "blocks.0.hook_resid_post", toy.model
    analysis = Analysis(site=site)
    a, b, _ = (s.basis.float() for s in fwh.Study(model, toy_study.design, 0).encode().values())
    shear = torch.eye(len(a)) + 2 * a @ b.T
    seen = {}
    hooks = [
        ("blocks.0.hook_resid_mid", lambda x, hook: seen.update(mid=x)),
        ("blocks.0.hook_mlp_out", lambda x, hook: (seen["mid"] + x) @ shear - seen["mid"]),
        ("blocks.1.hook_resid_pre", lambda x, hook: x @ shear.inverse()),
    ]
    assert study_toy(toy, Analysis(), thorough=False).results["answers"] == dict.fromkeys(
        ["separate", "patching", "belief"], True
    )
    with model.hooks(hooks):
        results = study_toy(toy, analysis, thorough=False).results
    assert results["verdict"].startswith("Entangled. Are the subspaces separate? No")


def test_e4_is_blind_to_overlap_that_the_models_own_loss_shows():
    """A probe cancels the other factor. This model's head does not."""
    cos = 0.97**0.5
    study = planted(AXES[0], cos * AXES[0] + (1 - cos**2) ** 0.5 * AXES[1])
    assert study.overlap()["u"]["v"] == pytest.approx(0.97, abs=1e-3)
    assert abs(study.e4()["v"]["u"]) < 1e-3
    assert study.ablation().frame.loc["v", "u"] > 0.9
    np.testing.assert_allclose(planted(AXES[0], AXES[1]).ablation().frame, np.eye(2), atol=0.02)


def test_a_belief_over_two_states_is_drawn_with_some_height():
    true = np.array([[1.0, 0], [0, 1], [0.5, 0.5]] * 9)
    (drawn, _), _, _ = _plane(true, true)
    assert np.ptp(drawn, axis=0).min() > 0.3
