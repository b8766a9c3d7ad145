"""With tensors alone: no model is made here."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import fwh_mi as fwh
from fwh_mi.estimators import linear, resampling
from fwh_mi.estimators.evidence import evidence
from fwh_mi.estimators.sample import Resample
from fwh_mi.geometry import edit

SITE, seeds = "blocks.0.hook_resid_post", st.integers(0, 10**6)


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def sample_of(differences, seed=0):
    count, width = differences.shape
    a = normal(seed + 1, count, width)
    x = torch.stack([a, a + differences], 1).view(-1, 1, width)
    values = torch.tensor([0.0, 1.0]).repeat(count).view(-1, 1, 1)
    return fwh.Sample(x, values, torch.arange(2 * count).view(-1, 2))


@given(seeds)
def test_each_estimator_is_its_textbook_formula(seed):
    differences = normal(seed, 40, 6) + 1
    sample = sample_of(differences, seed)
    x, y = sample.x[:, 0].double(), sample.values[:, 0].double()
    expected = {
        linear.mean_difference: differences.mean(0),
        linear.vary_one: torch.linalg.svd(differences).Vh[0],
        linear.ols: torch.linalg.lstsq(x - x.mean(0), y - y.mean()).solution[:, 0],
    }
    for estimator, vector in expected.items():
        assert torch.cosine_similarity(estimator(sample, 1)[:, 0], vector, 0).abs() > 1 - 1e-6


@given(seeds, st.sampled_from([linear.mean_difference, linear.vary_one, linear.ols]))
def test_a_resample_is_the_sample_of_its_groups_repeated(seed, estimator):
    sample = sample_of(normal(seed, 30, 5) + 1, seed)
    counts = torch.randint(1, 4, (30,), generator=torch.Generator().manual_seed(seed))
    repeated = fwh.Sample(sample.x, sample.values, sample.sets.repeat_interleave(counts, 0))
    a, b = estimator(Resample(sample, counts), 1), estimator(repeated, 1)
    assert (a.T @ b).abs() > 1 - 1e-5


def test_the_bootstrap_calls_the_estimator_that_it_is_given():
    def first_axis(sample, rank):
        return torch.eye(5)[:, :rank]

    refits = resampling.resampled(sample_of(normal(0, 30, 5) + 1), first_axis, 1, 0)
    assert (refits[:, 0].abs() == 1).all()


@pytest.mark.parametrize("count", [9, 40])
def test_without_a_factor_p_is_uniform_whatever_the_noise(count):
    loud = torch.logspace(1, -1, 16)
    ps = [evidence([sample_of(normal(s, count, 16) ** 3 * loud, s)], s).p for s in range(300)]
    for level in (0.05, 0.25, 0.5):
        assert sum(p <= level for p in ps) / 300 == pytest.approx(
            level, abs=3 * (level / 300) ** 0.5
        )


def test_a_quiet_factor_is_found_under_a_loud_balanced_nuisance():
    letter = (torch.arange(60) % 2 * 2.0 - 1)[:, None] * 20 * torch.eye(16)[0]
    noise = letter + 0.3 * normal(0, 60, 16)
    assert evidence([sample_of(noise + torch.eye(16)[1])], 0).found
    assert not evidence([sample_of(noise)], 0).found


def test_eight_groups_that_agree_are_just_enough():
    found = [evidence([sample_of(1 + 0.1 * normal(0, count, 16))], 0) for count in (7, 8)]
    assert [(test.p, test.found) for test in found] == [(2 / 2**7, False), (2 / 2**8, True)]


@given(seeds)
def test_an_edits_matrices_are_what_it_does(seed):
    plane, line = (fwh.Subspace(normal(seed + k, 8, k), SITE, normal(seed, 8)) for k in (2, 1))
    x = normal(seed + 3, 5, 8).double()
    for change in (
        edit.ablation(plane),
        edit.isolation(plane),
        edit.orthogonalization([plane, line]),
        edit.steering(line, torch.ones(1), hold=[plane]),
    ):
        weight, bias = change.affine()
        assert_close(change(x), x @ weight + bias)
    assert_close(edit.ablation(plane)(edit.ablation(plane)(x)), edit.ablation(plane)(x))


def test_a_site_is_a_string_that_knows_its_parts():
    site = fwh.Site("blocks.9.attn.hook_z[3]")
    for same in (site, copy.deepcopy(site), pickle.loads(pickle.dumps(site))):
        assert (same, same.layer, same.head, same.hook) == (str(site), 9, 3, "blocks.9.attn.hook_z")
    assert (site.centrable, site.depth) == (False, 9)
    assert [fwh.Site.after(n).depth for n in range(3)] == [0, 1, 2]
