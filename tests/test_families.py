"""The contract of `test_backends.py`, for every family of Hugging Face model."""

from itertools import cycle

import numpy as np
import pytest
import torch
from families import FAMILIES, adapted, family
from test_backends import PARTS, check_against_own_pass, design_of, hooked_like
from torch.testing import assert_close

import fwh_mi as fwh
from fwh_mi.backends.plain import Plain
from fwh_mi.backends.registry import backend_of
from fwh_mi.backends.sharing import Shared
from fwh_mi.hooks import activations


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_its_own_results_and_takes_every_shortcut_that_it_can(name):
    taken = check_against_own_pass(family(name))
    plain = {job for job, route in taken.items() if route == Plain.name}
    assert plain == ({"resuming"} if name in ("mamba", "qwen3_5_text") else set())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_blocks_parts_sum_to_what_it_adds_or_are_refused(name):
    model, sites = family(name), [f"blocks.1.{part}" for part in PARTS]
    if name in ("mamba", "opt", "gemma4", "gemma4_text"):
        with pytest.raises(fwh.InputError, match="use hook_resid_post"):
            activations(model, design_of().tokens[:2], sites)
        return
    pre, post, attention, mlp, head = map(
        activations(model, design_of().tokens[:2], sites).get, sites
    )
    assert_close(pre + attention + mlp, post, atol=1e-4, rtol=1e-4)
    assert head.shape == (2, 9, 8)
    check_against_own_pass(model, "blocks.1.hook_mlp_out")
    study = fwh.Study(model, design_of(), 1, pairs=4)
    shares = study.writers(study.encode("vary_one", factors="open"), confirm=1)["share"]
    assert shares.sum() == pytest.approx(1, abs=1e-3)


def test_heads_are_as_wide_as_their_own_layer_has_them():
    for layer, width in ((0, 8), (2, 16)):
        model, site = family("gemma4"), f"blocks.{layer}.attn.hook_z[1]"
        assert fwh.Study(model, design_of(), site=site).readings.x.shape[-1] == width
        check_against_own_pass(model, site)


@pytest.mark.parametrize("site", [f"blocks.1.{part}" for part in PARTS[1:]])
def test_an_adapted_model_gives_its_own_results(site):
    assert set(check_against_own_pass(adapted(), site).values()) == {Shared.name}


@pytest.mark.parametrize(
    ("name", "dtype"), [*zip([*FAMILIES, "lens"], cycle([torch.bfloat16, torch.float16]))]
)
def test_half_precision_gives_the_study_of_the_same_weights_in_float32(name, dtype):
    half = (hooked_like("gelu") if name == "lens" else family(name)).to(dtype)
    whole = hooked_like("gelu") if name == "lens" else family(name)
    whole.to(dtype).float()
    ours, wanted = (fwh.Study(model, design_of(), 0, pairs=4) for model in (half, whole))
    assert_close(ours.readings.x, wanted.readings.x, atol=1e-4, rtol=1e-4)
    found = wanted.encode("vary_one")
    np.testing.assert_allclose(ours.swap(found).frame, wanted.swap(found).frame, atol=2e-3)
    assert fwh.overlap(ours.readout()["open"], wanted.readout()["open"]) > 0.9999
    assert backend_of(half).embedding().dtype == dtype
