"""The package against the plain reference, on random combinations of its features.

`pytest tests/test_reference.py --combinations 2000` is the long run.
"""

import ast
import inspect
import random
import textwrap
from types import CodeType

import pytest
import reference
import torch
from combinations import draw, ids, recipe
from torch.testing import assert_close

import fwh_mi as fwh
from fwh_mi.data.layout import Layout
from fwh_mi.estimators.sample import Sample
from fwh_mi.scores import causal, tuning
from fwh_mi.scores.bench import draw_pairs
from fwh_mi.scores.lines import Lines
from fwh_mi.scores.predictions import Predictions
from fwh_mi.scores.writers import writers

PAIRS, NEUTRAL = 4, ["f0 n1 a1 f2", "n3 f1 b0 f3 f3", "x1 x2 n4 f0", "b1 a0 f4 f4 n7 f1"]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("combinations")))


@pytest.fixture(autouse=True)
def few_pairs(monkeypatch):
    monkeypatch.setattr("fwh_mi.circuits.READOUT_PAIRS", 2 * PAIRS)


def close(found, wanted):
    assert float(found) == pytest.approx(float(wanted), rel=5e-3, abs=5e-3)


class Both:
    """One factor of one random case, in the package and in the reference."""

    def __init__(self, seed):
        self.case = case = draw(seed)
        self.stream = random.Random(seed)
        self.study = fwh.Study(case.model, case.design, site=case.site, pairs=PAIRS)
        self.plain = reference.Study(case.network, case.site, case.parts)
        self.name = self.stream.choice(self.study.factors)
        self.factor = case.design.factors[self.name]
        width, generator = self.study.readings.x.shape[-1], torch.Generator().manual_seed(seed)
        vectors = torch.randn(width, 3, generator=generator).double()
        self.basis = torch.linalg.qr(vectors - vectors.mean(0)).Q
        self.given = {self.name: self.basis}
        self.pairs = self.held_out(self.name)
        self.predicted = [*(case.texts[0].answers or case.texts[0].truth)]

    def texts(self, pairs):
        return [
            (self.case.texts[base], self.case.texts[donor])
            for base, donor in zip(*pairs, strict=True)
        ]

    def held_out(self, name):
        return self.texts(self.study.bench.pairs[name])

    def fitting(self):
        rows = (~self.case.design.held_out).nonzero()[:, 0]
        return [text for text in map(self.case.texts.__getitem__, rows) if self.name in text.value]

    def usual(self, name):
        grouped = self.case.design.factors[name].covariates is None
        return None if grouped else self.plain.usual_effect(self.held_out(name), name)

    def has_target(self):
        return not self.factor.prompted and (self.factor.covariates is None or self.predicted)

    def slope(self):
        """The reference's mean difference, and the package's subspace of it."""
        texts, design = self.fitting(), self.case.design
        if self.factor.covariates is not None:
            sets = [texts]
        elif self.factor.cells is not None:
            cells = self.factor.cells.where(~design.held_out, -1).tolist()
            sets = [
                [t for t, c in zip(self.case.texts, cells, strict=True) if c == n]
                for n in set(cells) - {-1}
            ]
        else:
            sets = [
                [self.case.texts[row] for row in rows] for rows in design.sets(self.name, False)
            ]
        members = [text for each in sets for text in each]
        x = {text: self.plain.activation(text) for text in members}
        values = {text: text.value[self.name] for text in members}
        held = [
            n for n in members[0].value if n != self.name and self.factor.covariates is not None
        ]

        def nuisance(tokens):
            marks = {
                t: torch.tensor([[read[t] == k for k in tokens]]).expand(len(x[t]), -1)
                for t in members
            }
            return {t: torch.cat([marks[t].double(), *map(t.value.get, held)], 1) for t in members}

        everyone = [text for text in self.case.texts if self.name in text.value]
        read, common = {text: text.tokens[text.read[0][-1]] for text in everyone}, []
        if design.text and design.starts is None:
            for token in set(read.values()):
                where = [text for text in everyone if read[text] == token]
                mixed = len({str(text.value[self.name].tolist()) for text in where}) > 1
                common += [token] if mixed and 0.1 <= len(where) / len(everyone) < 1 else []
        # Tokens that give the value away are not adjusted for.
        kept = reference.mean_difference(sets, values, values, nuisance(common))
        whole = reference.mean_difference(sets, values, values, nuisance([]))
        tokens = common if torch.allclose(kept, whole, atol=1e-6) else []
        slope = reference.mean_difference(sets, x, values, nuisance(tokens))
        if self.study.readings.origin.weight_processing == "centred":
            slope = slope - slope.mean(1, keepdim=True)
        return slope, self.study.encode("mean_difference", factors=self.name)[self.name]


def check_swap_and_collateral(both):
    if not both.has_target():
        return
    found, usual = both.study.swap(both.given).frame.loc[both.name], both.usual(both.name)
    close(found[both.name], both.plain.swap(both.pairs, both.name, both.basis, usual))
    for other in set(both.predicted) - {both.name}:
        close(found[other], both.plain.collateral(both.pairs, both.name, other, both.basis, usual))


def check_isolation(both):
    if not both.has_target():
        return
    for other, found in both.study.isolation(both.given).frame.loc[both.name].items():
        close(found, both.plain.swap(both.held_out(other), other, both.basis, both.usual(other)))


def check_flips(both):
    if both.has_target() and both.case.texts[0].answers:
        for other, found in both.study.flips(both.given).frame.loc[both.name, "subspace"].items():
            close(found, both.plain.flips(both.pairs, other, both.basis))


def check_ablation(both):
    if both.has_target() and both.predicted:
        mean = torch.cat([both.plain.activation(text) for text in both.fitting()]).mean(0)
        bases = [base for base, _ in both.pairs]
        for other, found in both.study.ablation(both.given).frame.loc[both.name].items():
            close(found, both.plain.ablation(bases, other, both.basis, mean))


def check_mean_difference_and_steering(both):
    slope, found = both.slope()
    assert fwh.overlap(found, fwh.Subspace(slope.T, found.site)) > 0.999
    if found.units is None:
        return
    assert_close(found.units.gain @ found.basis.T, slope, atol=2e-3 * slope.abs().max(), rtol=0)
    if both.factor.prompted:
        wanted = both.plain.response_shift(both.pairs, both.name, slope)
    elif both.has_target() and both.case.design.text:
        wanted = both.plain.steering_effect(both.pairs, both.name, slope, both.usual(both.name))
    else:
        return
    close(both.study.steering({both.name: found}, [1.0])["effect"].item(), wanted)


def check_a_step_in_a_world(both):
    if both.case.parts:
        write = both.study.encode(factors=both.name)[both.name]
        wanted = both.plain.steering_effect(both.pairs, both.name, write.units.gain @ write.basis.T)
        close(both.study.steering({both.name: write}, [1.0])["effect"].item(), wanted)


def check_readout(both):
    if not both.has_target():
        return
    pairs = both.texts(draw_pairs(both.case.design, both.name, False, 2 * PAIRS, 0))
    wanted = both.plain.readout(pairs, both.name)
    found = both.study.readouts_of([both.name])
    if wanted.abs().max() < 1e-12:  # As at an earlier token of the last block.
        assert not found
    else:
        inside = (wanted @ found[both.name].basis).square().sum() / wanted.square().sum()
        assert inside > 0.999


def check_writers(both):
    if (site := fwh.Site(both.case.site)).between_blocks:
        found = both.study.writers(both.given, confirm=0)["share"][both.name]
        wanted = both.plain.writers(both.pairs, both.basis, site.depth)
        assert set(found.index) == set(wanted)
        for part, share in wanted.items():
            close(found[part], share)


def check_the_traces_patches(both):
    design = both.case.design
    if not both.has_target() or not design.text or both.factor.levels:
        return
    pairs = []
    for rows in design.sets(both.name, held_out=True):
        a, b = (both.case.texts[row] for row in rows)
        first = [[next(n for n, token in enumerate(a.tokens) if token != b.tokens[n])]]
        a, b = (reference.Text(**vars(text) | {"read": first, "edited": first}) for text in (a, b))
        pairs += [(a, b), (b, a)]
    found = fwh.trace(both.case.model, design, both.name, words=1, confirm=3)["patched"]
    for depth, patched in enumerate(found):
        close(
            patched,
            reference.Study(both.case.network, fwh.Site.after(depth)).whole_patch(pairs, both.name),
        )


def check_damage(both):
    design, site = both.case.design, fwh.Site(both.case.site)
    if not (
        both.factor.sides and site.kind == "resid_post" and both.study.evidence()[both.name].found
    ):
        return
    if not tuning.halves(design, both.name, 0):
        return
    options = {"layers": [site.layer], "strengths": [0.5], "neutral": NEUTRAL, "budget": 1e-6}
    found = fwh.tune(both.case.model, design, both.name, **options)
    texts = [[0] * design.bos + ids(text.split()) for text in random.Random(0).sample(NEUTRAL, 4)]
    wanted = both.plain.damage(texts[::2], 0.5 * both.slope()[0][0])
    assert found["kl"].item() == pytest.approx(float(wanted), rel=1e-2, abs=1e-5)


CHECKS = [check for name, check in globals().items() if name.startswith("check_")]


def run(seed, checks=None):
    """By default swap, and three other scores that the seed picks."""
    print(recipe(seed))
    both = Both(seed)
    with both.study.unchanged():
        for check in checks or [CHECKS[0], *both.stream.sample(CHECKS[1:], 3)]:
            check(both)


def test_the_package_agrees_with_the_reference(seed):
    run(seed)


# The function, a piece of its source and its faulty form, a check, and cases that it bears on.
FAULTS = {
    "answers of unequal length": (
        Lines._scored,
        "ends[line] + token",
        "ends[firsts[n]] + token",
        check_readout,
        {"longest": 3},
    ),
    "a mean that holds the first token": (
        Layout.read,
        "max(1, first)",
        "first",
        check_swap_and_collateral,
        {"read": "mean", "spans": False, "bos": False},
    ),
    "an edit that stops short": (
        Lines.__init__,
        "<= edited[text, 1:]",
        "< edited[text, 1:]",
        check_isolation,
        {"edit": "span"},
    ),
    "a shared answer counted twice": (
        Predictions.output,
        "scores - self.copies(rows)",
        "scores",
        check_swap_and_collateral,
        {"levels": 3, "longest": 1},
    ),
    "a step that forgets the base": (
        causal.steered,
        "values[p.donor] - values[p.base]",
        "values[p.donor]",
        check_mean_difference_and_steering,
        {"kind": "pairs"},
    ),
    "a lopsided token": (
        Sample._balanced,
        "if not self.tokens.numel()",
        "if True",
        check_mean_difference_and_steering,
        {"ending": "either", "read": "last"},
    ),
    "shares of the wrong change": (
        writers,
        "(moves[p] * whole).sum()",
        "moves[p].square().sum()",
        check_writers,
        {"site": "blocks.1.hook_resid_post"},
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_reference_catches_a_fault_of_one_line(fault, monkeypatch):
    function, right, wrong, check, where = FAULTS[fault]
    source = textwrap.dedent(inspect.getsource(function := inspect.unwrap(function)))
    assert source.count(right) == 1
    module = compile(ast.parse(source.replace(right, wrong)), "planted", "exec")
    codes = (part for part in module.co_consts if isinstance(part, CodeType))
    monkeypatch.setattr(
        function, "__code__", next(c for c in codes if c.co_name == function.__name__)
    )
    seeds = [seed for seed in range(2000) if where.items() <= recipe(seed).items()]
    with pytest.raises((AssertionError, IndexError)):
        for seed in seeds[:12]:
            run(seed, [check])
