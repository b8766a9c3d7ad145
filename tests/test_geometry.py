import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from torch.testing import assert_close

import fwh_mi as fwh
from fwh_mi.geometry.angles import gram_schmidt, paired_overlap, random_bases
from fwh_mi.geometry.moments import Moments, cumulative_variance, dims

SITE = "blocks.0.hook_resid_post"
seeds = st.integers(0, 10**6)


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def test_overlap_and_dims_match_the_papers_code(oracle):
    for case in oracle["overlap"]:
        a, b = fwh.Subspace(case["A"], SITE), fwh.Subspace(case["B"], SITE)
        assert (a.rank, b.rank) == (case["rank_A"], case["rank_B"])
        assert fwh.overlap(a, b) == pytest.approx(case["overlap"], abs=1e-9)
        np.testing.assert_allclose(fwh.principal_cosines(a, b), case["principal_cosines"])
    x = torch.tensor(oracle["cev"]["X"], dtype=torch.float64)
    variances = Moments.over(x, torch.arange(len(x))).spectrum.variances
    np.testing.assert_allclose(cumulative_variance(variances), oracle["cev"]["cev"], atol=1e-9)
    for share, count in oracle["cev"]["dims"].items():
        assert dims(variances, float(share)) == count


@given(seeds, st.integers(1, 4))
def test_overlap_depends_on_the_spans_alone(seed, rank):
    a, b, mixing = normal(seed, 9, rank), normal(seed + 1, 9, 3), normal(seed + 2, rank, rank)
    expected = fwh.overlap(fwh.Subspace(b, SITE), fwh.Subspace(a, SITE))
    mixed = fwh.Subspace(a @ mixing, SITE)
    assert fwh.overlap(mixed, fwh.Subspace(b, SITE)) == pytest.approx(expected)
    assert_close(mixed.basis.T @ mixed.basis, torch.eye(rank).double())


@given(seeds, st.integers(1, 39), st.floats(1e-3, 10))
def test_pooled_moments_give_scikit_learns_ridge(seed, cut, penalty):
    x, y = normal(seed, 40, 5) + 100, normal(seed + 1, 40, 2)
    moments = Moments.of(x[:cut], y[:cut]) + Moments.of(x[cut:], y[cut:])
    probe = moments.probe(penalty)
    oracle = Ridge(alpha=penalty * 40 * float(x.var(0, correction=0).mean())).fit(
        x.numpy(), y.numpy()
    )
    np.testing.assert_allclose(probe.weight.T, oracle.coef_, atol=1e-9)
    x, y = normal(seed + 2, 20, 5) + 100, normal(seed + 3, 20, 2)
    expected = r2_score(y.numpy(), oracle.predict(x.numpy()), multioutput="variance_weighted")
    assert Moments.of(x, y).r2(probe) == pytest.approx(expected)


@given(seeds)
def test_gram_schmidt_parts_subspaces_and_leaves_parted_ones_alone(seed):
    bases = [fwh.Subspace(normal(seed + n, 8, 2), SITE).basis for n in range(3)]
    parted = gram_schmidt(bases)
    assert_close(torch.cat(parted, 1).T @ torch.cat(parted, 1), torch.eye(6).double())
    assert_close(gram_schmidt(parted), parted)
    assert gram_schmidt([bases[0], bases[0]])[1].shape == (8, 0)


def test_chance_overlap_is_rank_over_active_dimensions():
    generator = torch.Generator().manual_seed(0)
    for active in (40, 10):
        spread = torch.diag((torch.arange(40) < active).double())
        a, b = (random_bases(spread, 2, 2000, generator) for _ in range(2))
        assert float(paired_overlap(a, b).mean()) == pytest.approx(2 / active, rel=0.05)


def test_a_vector_keeps_its_sign():
    assert fwh.Subspace([0, -3, 0], SITE).basis.flatten().tolist() == [0, -1, 0]


@pytest.mark.parametrize(
    ("vectors", "site", "cause"),
    [
        (np.zeros(4), SITE, "all zero"),
        (np.ones((2, 4)), SITE, "transpose"),
        ([1, np.nan], SITE, "finite"),
        ([1, 2], "blocks.0.hook_resid_pots", "unknown site"),
    ],
)
def test_bad_subspaces_are_refused(vectors, site, cause):
    with pytest.raises(fwh.InputError, match=cause):
        fwh.Subspace(vectors, site)


def test_saving_and_loading_in_a_new_process_changes_nothing(toy_study, tmp_path):
    first = toy_study.encode()["mess3_0"]
    first.save(tmp_path / "first")
    script = (
        "import sys, fwh_mi; assert 'torch' not in sys.modules;"
        "fwh_mi.Subspace.load('first').save('second'); assert 'transformer_lens' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    second = fwh.Subspace.load(tmp_path / "second")
    assert (second.site, second.origin) == (first.site, first.origin)
    assert_close(*([s.basis, s.mean, *s.units] for s in (first, second)), rtol=0, atol=0)
