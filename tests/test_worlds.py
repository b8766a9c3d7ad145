import math
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import fwh_mi as fwh
from fwh_mi.worlds.codes import Codebook
from fwh_mi.worlds.specs import world_from_spec

WORLDS = {
    "mess3_a": lambda: fwh.World([fwh.mess3()]),
    "mess3_b": lambda: fwh.World([fwh.mess3(0.11, 0.79)]),
    "tom_quantum_a": lambda: fwh.World([fwh.bloch_walk()]),
    "tom_quantum_b": lambda: fwh.World([fwh.bloch_walk(1, 2.5)]),
    "independent_5": lambda: fwh.World.standard(5),
    "chain_5": lambda: fwh.Chain.paper(5),
    "noisy_5": lambda: fwh.Noisy(fwh.World.standard(5).factors, 0.1),
}
SMALL = [
    fwh.World.standard(2),
    fwh.Chain.paper(2),
    fwh.Noisy(fwh.World.standard(2).factors, 0.3),
]


def every_sequence(world, length):
    steps = list(product(*map(range, world.codes.alphabets)))
    return torch.tensor(list(product(steps, repeat=length)))


@pytest.mark.parametrize("name", WORLDS)
def test_filters_match_the_papers_code(oracle, name):
    world, known = WORLDS[name](), oracle["worlds"][name]
    for sequence in known["sequences"]:
        subtokens = torch.tensor([sequence["subtokens"]])
        assert world.codes.rank(subtokens)[0].tolist() == sequence["ranks"]
        beliefs = torch.stack(world.beliefs(subtokens), 2)[0]
        np.testing.assert_allclose(beliefs, sequence["beliefs"], atol=1e-9, rtol=0)
        chances = world.next_token(subtokens).gather(-1, world.tokens(subtokens)[:, 1:, None])
        np.testing.assert_allclose(chances.flatten(), sequence["probabilities"], rtol=1e-9)
        assert float(world.log_prob(subtokens)) == pytest.approx(sequence["log_prob"], abs=1e-9)
    if known["bayes_loss"]:
        assert world.bayes_loss() == pytest.approx(known["bayes_loss"], abs=1e-9)


@given(st.integers(1, 4), st.integers(2, 4), st.integers(0, 10**6))
def test_filter_matches_a_sum_over_every_hidden_path(states, alphabet, seed):
    random = np.random.default_rng(seed)
    operators = random.random((alphabet, states, states))
    operators /= operators.sum((0, 2), keepdims=True)
    start, tokens = random.dirichlet(np.ones(states)), random.integers(alphabet, size=4)
    ends = np.zeros(states)
    for path in product(range(states), repeat=5):
        ends[path[-1]] += start[path[0]] * operators[tokens, path[:-1], path[1:]].prod()
    world, subtokens = fwh.World([fwh.GHMM(operators, start)]), torch.tensor(tokens)[None, :, None]
    assert float(world.log_prob(subtokens)) == pytest.approx(math.log(ends.sum()), abs=1e-9)
    np.testing.assert_allclose(world.beliefs(subtokens)[0][0, -1], ends / ends.sum(), atol=1e-9)


@pytest.mark.parametrize("world", SMALL, ids=lambda world: world.kind)
def test_samples_and_every_vary_one_member_follow_the_exact_distribution(world):
    chances = world.log_prob(every_sequence(world, 2)).exp()
    assert float(chances.sum()) == pytest.approx(1, abs=1e-12)
    varied = world._vary(0, 20_000, 2, 2, torch.Generator().manual_seed(0))
    for sample in (world.sample(20_000, 2), varied[:, 1]):
        ranks = world.codes.rank(sample)
        counts = (ranks[:, 0] * 12 + ranks[:, 1]).bincount(minlength=144)
        chi_square = ((counts - 20_000 * chances) ** 2 / (20_000 * chances)).sum()
        assert chi_square < 210  # 143 degrees of freedom, p = 0.0002.


@pytest.mark.parametrize("world", SMALL, ids=lambda world: world.kind)
def test_a_set_varies_its_factor_alone(world):
    design = world.vary_one(sets=16)
    for n, factor in enumerate(design.factors.values()):
        subtokens = world.codes.subtokens(design.tokens[factor.sets][..., 1:])
        changed = (subtokens != subtokens[:, :1]).flatten(0, 2).any(0)
        assert changed.tolist() == [m == n for m in range(2)]
    assert design.positions[0].tolist() == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("world", SMALL, ids=lambda world: world.kind)
def test_a_stored_world_is_the_same_world(world):
    assert world_from_spec(world.spec()).spec() == world.spec()


@given(st.lists(st.integers(2, 6), min_size=2, max_size=5), st.integers(0, 1000))
def test_scrambling_is_a_bijection(alphabets, seed):
    codes = Codebook(alphabets, seed)
    assert codes.ids_by_rank.sort().values.tolist() == list(range(codes.size))
    assert codes.rank(codes.subtokens(codes.ids_by_rank)).tolist() == list(range(codes.size))


def test_ids_hide_the_factors_and_need_no_table():
    ids = fwh.World.standard(8).codes.ids_by_rank.double()
    assert abs(np.corrcoef(ids, np.arange(len(ids)))[0, 1]) < 0.05
    assert ids.diff().abs().eq(1).double().mean() < 0.01
    world = fwh.World.standard(38)
    subtokens = world.sample(50)
    assert_close(world.codes.subtokens(world.tokens(subtokens)[:, 1:]), subtokens)


def test_a_change_of_basis_keeps_the_process():
    hmm, basis = fwh.mess3(), torch.tensor([[1, 2, 0], [0, 1, -1], [3, 0, 1]]).double()
    ghmm = fwh.GHMM(basis.inverse() @ hmm.operators @ basis)
    subtokens = fwh.World([hmm]).sample(20)
    assert ghmm.operators.min() < 0
    assert_close(fwh.World([ghmm]).log_prob(subtokens), fwh.World([hmm]).log_prob(subtokens))


def test_an_impossible_sequence_has_probability_zero():
    no_two_ones = fwh.World([fwh.GHMM([[[0.5, 0], [1, 0]], [[0, 0.5], [0, 0]]])])
    assert float(no_two_ones.log_prob(torch.tensor([[[1], [1], [0]]]))) == -math.inf
    assert no_two_ones.log_prob(no_two_ones.sample(500)).isfinite().all()


@pytest.mark.parametrize(
    ("operators", "cause"),
    [
        ([[[0.5]], [[0.4]]], "no eigenvalue 1"),
        ([[[1.5]], [[-0.5]]], "probability -0.5"),
        ([[[0.5, 0.5]], [[0.5, 0.5]]], "square"),
        ([[[0.5]], [[math.nan]]], "finite"),
        ([[[0.5]], [[0.2, 0.3]]], "regular array"),
    ],
)
def test_operators_that_are_no_process_are_refused(operators, cause):
    with pytest.raises(fwh.InputError, match=cause):
        fwh.GHMM(operators)


def test_subtokens_out_of_range_are_refused():
    with pytest.raises(fwh.InputError, match="alphabet"):
        fwh.World.standard(2).tokens(torch.tensor([[[-1, 0]]]))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[factors]]\noperator = [[[0.5]], [[0.5]]]", "factors.0.operator: no such key"),
        ('kind = "noise"\nnoise = true\n[[factors]]\noperators = [[[0.4]], [[0.6]]]', "noise: "),
    ],
)
def test_a_slip_in_a_world_file_is_named_as_it_was_typed(tmp_path, text, cause):
    (tmp_path / "w.toml").write_text(text)
    with pytest.raises(fwh.InputError, match=cause):
        fwh.read_world(tmp_path / "w.toml")
