import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from planted import AXES, embedding_model, line, planted
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import r2_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.testing import assert_close

import fwh_mi as fwh
from fwh_mi.estimators import linear, resampling
from fwh_mi.hooks import ablate, activations, applied, keep, patch, steer
from fwh_mi.scores import causal
from fwh_mi.scores.causal import collateral_floor
from fwh_mi.scores.probing import r2_inside
from fwh_mi.settings import Training
from fwh_mi.toys.build import build_model


@pytest.mark.parametrize("degrees", [90, 60, 30])
def test_estimators_e1_and_e4_recover_planted_lines(degrees):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    u, v = AXES[0], cos * AXES[0] + sin * AXES[1]
    study = planted(u, v, nuisance=AXES[5:8])
    for estimator in ("vary_one", "mean_difference"):
        found = study.encode(estimator)
        assert_close(found["v"].basis.flatten().float(), v, atol=1e-3, rtol=0)
        assert study.overlap(found)["u"]["v"] == pytest.approx(cos**2, abs=1e-3)
    # A reader of u must cancel v, so it lies along the dual direction.
    for estimator in ("ols", "ridge"):
        dual = line(sin * AXES[0] - cos * AXES[1])
        assert fwh.overlap(study.decode(estimator)["u"], dual) > 0.99
    # Inside its own line a factor has R² 1 / (1 + cos²). Going second, it is left pure, with R² 1.
    assert study.e1()["e1"].mean() == pytest.approx((1 - 1 / (1 + cos**2)) / 2, abs=5e-3)
    # With u's line gone, v is still all there; u is lost.
    assert_close(
        torch.tensor(study.e4(refit=True).frame.to_numpy()),
        torch.eye(2).double(),
        atol=0.02,
        rtol=0,
    )
    assert study.e4()["u"]["u"] > 0.99


def test_e4_shows_a_subspace_that_holds_another_factor():
    study = planted(AXES[0], AXES[1])
    falls = study.e4({"u": AXES[:2].T, "v": AXES[1]}).frame.to_numpy()
    np.testing.assert_allclose(falls, [[1, 1], [0, 1]], atol=0.01)


def test_planted_belief_planes_are_recovered():
    world = fwh.World.standard(3)
    design = world.vary_one(sets=64, length=4)
    frame = torch.linalg.qr(torch.randn(12, 9, generator=torch.Generator().manual_seed(0))).Q
    x = sum(
        f.values.float() @ w.T
        for f, w in zip(design.factors.values(), frame.split(3, 1), strict=True)
    )
    study = fwh.Study(
        embedding_model(torch.zeros(2, 12), torch.zeros(12, 2)), design, activations=x
    )
    varying = [
        frame[:, :3] @ (torch.eye(3) - 1 / 3),
        frame[:, 3:6] @ (torch.eye(3) - 1 / 3),
        frame[:, 7:],
    ]
    for found in (
        study.encode(),
        study.encode("mean_difference"),
        study.decode("ols"),
        study.decode("pattern"),
    ):
        for subspace, plane in zip(found.values(), varying, strict=True):
            assert subspace.rank == 2
            assert fwh.overlap(subspace, line(plane)) > 0.95
    assert study.dims(0.999) == 6
    assert study.e1()["e1"].abs().max() < 1e-6
    np.testing.assert_allclose(study.e4(refit=True).frame, np.eye(3), atol=0.1)


def test_widening_holds_a_belief_that_a_louder_token_hides_but_only_on_request():
    design, eye = fwh.World([fwh.bloch_walk()]).vary_one(sets=64, length=4), torch.eye(12)
    belief = design.factors["bloch_0"].values[..., 1:].float()
    loud = torch.randn(belief.shape, generator=torch.Generator().manual_seed(0)) * belief.std()
    x = belief @ eye[:2] + 1.2 * loud @ eye[2:4]
    model = embedding_model(torch.zeros(2, 12), torch.zeros(12, 2))
    study = fwh.Study(model, design, activations=x)
    assert fwh.overlap(study.encode()["bloch_0"], line(eye[:, :2])) < 0.1
    assert fwh.overlap(study.encode("vary_one_wide")["bloch_0"], line(eye[:, :2])) > 0.99


def test_vary_one_matches_the_papers_code(oracle):
    known = oracle["vary_one"]
    x = torch.tensor([known["activations_A"], known["activations_B"]]).flatten(0, 2)
    x, rows = x.repeat(2, 1, 1), torch.arange(40)
    values = torch.randn(40, 3, 1, generator=torch.Generator().manual_seed(0))
    sets = rows.view(2, 2, 2, 5).transpose(0, 1).flatten(1, 2)
    factors = {name: fwh.Factor(values, sets[n]) for n, name in enumerate("AB")}
    positions = torch.arange(3).expand(40, 3)
    design = fwh.Design(positions, positions, rows // 5, rows >= 20, factors)
    study = fwh.Study(embedding_model(torch.zeros(3, 5), torch.zeros(5, 2)), design, activations=x)
    overlaps = [fwh.overlap(*study.encode("vary_one", k).values()) for k in range(1, 6)]
    np.testing.assert_allclose(overlaps, known["overlap_by_k"], atol=1e-5)


def test_the_audit_fails_a_reader_the_model_does_not_use_and_passes_its_repair():
    reader = AXES[4]
    study = planted(AXES[0] + 0.02 * reader, AXES[1], nuisance=0.2 * AXES[:2])
    assert fwh.overlap(study.decode("ols")["u"], line(reader)) > 0.99
    audit = study.audit({"u": reader})
    table = audit.to_frame().loc["u"]
    assert table.loc["given", "r2"] > 0.99 > table.loc["encode", "r2"]
    assert abs(table.loc["given", "swap"]) < 0.01
    assert table.loc["given", "angle"] == pytest.approx(90 - math.degrees(0.02), abs=0.1)
    assert table["passed"].to_dict() == {
        "given": False,
        "repaired": True,
        "encode": True,
        "random": False,
    }
    assert "does not steer" in table.loc["given", "verdict"]
    assert study.audit(audit.repaired).passed == {"u": True}
    assert (table["swap_low"] <= table["swap"] + 1e-9).all()
    assert (table["swap"] <= table["swap_high"] + 1e-9).all()
    path = study.ridge_path([1e-8, 1]).frame.loc["u", "swap"]
    assert path[1e-8] < 0.05 < 0.95 < path[1]


def test_the_audit_fails_a_subspace_with_collateral():
    study = planted(AXES[0] + 0.01 * AXES[1], AXES[1])
    row = study.audit({"u": 2 * AXES[0] + AXES[1]}).frame.loc["u", "given"]
    assert "also carries v" in row["verdict"]
    assert row["collateral"] > 0.05
    curve = study.steering({"u": AXES[0] + AXES[1]}, [1.0]).frame
    assert curve["effect"].item() == pytest.approx(0.5**0.5, abs=0.01)
    assert (
        curve["collateral"].item() > 100 * study.steering(strengths=[1.0]).frame["collateral"].max()
    )


def test_the_audit_takes_scikit_learn_probes():
    study = planted(AXES[0], AXES[1], nuisance=torch.diag(torch.arange(12.0))[2:] / 9)
    x, y = (part.numpy() for part in study.activations("u"))
    scaled = make_pipeline(StandardScaler(), LinearRegression()).fit(x, y)
    assert fwh.overlap(study.calibrate({"u": scaled})["u"], study.decode("ols")["u"]) > 0.9999
    assert study.audit({"u": LogisticRegression().fit(x, y.ravel())}).passed == {"u": True}
    with pytest.raises(fwh.InputError, match="not linear"):
        study.audit({"u": KNeighborsRegressor().fit(x, y)})
    with pytest.raises(fwh.InputError, match="no factor 'w'"):
        study.audit({"w": AXES[0]})


def test_patching_finds_what_the_model_uses_and_not_what_varies_most():
    study = planted(AXES[0], AXES[1])
    loud = torch.randn(1200, 1, 1, generator=torch.Generator().manual_seed(1)) * AXES[9]
    study.model.embed.W_E.data += loud[:, 0]
    study = fwh.Study(study.model, study.design)
    assert fwh.overlap(study.encode("vary_one")["u"], line(AXES[9])) > 0.9
    assert fwh.overlap(study.encode("patching")["u"], line(AXES[0])) > 0.95


def test_reliability_tells_a_direction_from_noise():
    study = planted(AXES[0], 0 * AXES[1])
    signal, noise = (
        resampling.reliability(s, linear.mean_difference, 1, 0) for s in study.readings.fit.values()
    )
    assert signal > 0.999
    assert noise < 0.5


def test_a_resampled_mean_has_the_textbook_spread():
    values = torch.randn(400, generator=torch.Generator().manual_seed(0)).double()
    groups = torch.arange(400).repeat(5)  # Copies within a group must not narrow the interval.
    samples = resampling.ratio_samples(values.repeat(5), torch.ones(2000).double(), groups, 0)
    assert float(samples.std()) == pytest.approx(1 / 20, rel=0.15)


def test_collateral_at_half_effect_follows_a_quadratic():
    assert causal.collateral_at(0.5, [0.2, 1.0], [0.04, 1.0]) == pytest.approx(0.25)
    assert math.isnan(causal.collateral_at(0.5, [0.1, 0.2], [1.0, 2.0]))


def live(study, *hooks):
    """The design's activations from a real pass under the hooks, split for fitting and scoring."""
    design = study.design
    x = activations(study.model, design.tokens, study.site, positions=design.positions, hooks=hooks)
    x = x[study.site].detach().double()
    return [x[design.held_out == held].flatten(0, 1).numpy() for held in (False, True)]


def test_r2_and_e4_equal_probes_fitted_behind_hooks_on_the_live_model(toy_study):
    study, name = toy_study, "mess3_1"
    fit_y, test_y = (study.activations(name, held)[1].numpy() for held in (False, True))
    reads = study.decode("ols")

    def r2(predicted):
        return r2_score(test_y, predicted, multioutput="variance_weighted")

    fit, test = (x @ reads[name].basis.numpy() for x in live(study, keep(reads[name])))
    expected = r2(LinearRegression().fit(fit, fit_y).predict(test))
    assert r2_inside(study.readings, name, reads[name]) == pytest.approx(expected, abs=1e-4)

    weight, bias = (part.numpy() for part in study.readings.probe(name))
    for ablated, subspace in reads.items():
        fall = r2(live(study)[1] @ weight + bias) - r2(
            live(study, ablate(subspace))[1] @ weight + bias
        )
        assert study.e4(reads)[name][ablated] == pytest.approx(fall, abs=1e-4)


@pytest.mark.parametrize("layer", [0, 1])
def test_swap_equals_its_definition_on_the_live_model(toy, layer):
    study = fwh.Study(toy.model, toy.world.vary_one(sets=32, length=4), layer)
    design, subspace = study.design, study.encode()["mess3_0"]
    base, donor = study.bench.pairs["mess3_0"]

    def predict(*hooks):
        with applied(toy.model, *hooks):
            logits = toy.model(design.tokens[base])[:, 1:].detach()
        return logits.softmax(-1)[..., toy.world.codes.ids_by_rank].unflatten(-1, (3, 3, 3))

    def kl(p, q):
        return float((p * (p / q).log()).sum())

    given = activations(toy.model, design.tokens[donor], study.site, positions=[1, 2, 3])[
        study.site
    ]
    clean, patched = predict(), predict(patch(subspace, given, positions=[1, 2, 3]))
    target = design.factors["mess3_0"].target[donor]
    before, row = kl(target, clean.sum((3, 4))), study.swap().frame.loc["mess3_0"]
    assert row["mess3_0"] == pytest.approx(1 - kl(target, patched.sum((3, 4))) / before, abs=1e-4)
    assert row["mess3_1"] == pytest.approx(
        kl(clean.sum((2, 4)), patched.sum((2, 4))) / before, abs=1e-4
    )


def test_a_trained_toy_is_factored_and_its_untrained_twin_is_not(toy, toy_study):
    writes, patches = toy_study.encode(), toy_study.encode("patching")
    assert min(toy_study.r2().values()) > 0.95
    assert min(np.diag(toy_study.swap(writes).frame)) > 0.95
    assert min(np.diag(toy_study.swap(patches).frame)) > 0.95
    assert min(fwh.overlap(writes[name], patches[name]) for name in writes) > 0.9
    assert all(toy_study.audit(writes).passed.values())
    control = fwh.Study(toy.untrained(), toy_study.design)
    assert max(np.diag(control.swap().frame)) < 0.3


def test_steering_to_a_belief_brings_that_beliefs_prediction(toy, toy_study):
    world, belief = toy.world, torch.tensor([0.8, 0.1, 0.1]).double()
    tokens = world.tokens(world.sample(20, 3))
    clean = world.codes.marginals(toy.model(tokens)[:, 1:])
    with applied(toy.model, steer(toy_study.encode()["mess3_0"], to=belief)):
        steered = world.codes.marginals(toy.model(tokens)[:, 1:])
    assert (steered[..., :3] - belief @ world.factors[0].operators.sum(-1).T).abs().mean() < 0.02
    assert (steered - clean)[..., 3:].abs().mean() < 0.01


def test_the_patching_map_obeys_causality(toy_study):
    where = toy_study.patching_map("mess3_0").frame
    assert where.loc[1].tolist() == pytest.approx(
        [0, 0, 1], abs=0.02
    )  # Nothing reads earlier tokens.
    assert where.loc["embed", -2] > 0.02


def test_a_perfect_patch_has_collateral_only_where_a_factor_has_descendants():
    def floors(world):
        model = build_model(world, Training(d_model=8, n_layers=1))
        bench = fwh.Study(model, world.vary_one(sets=32)).bench
        return [
            collateral_floor(bench.runner.design, name, bench.pairs[name]) for name in world.names
        ]

    assert floors(fwh.World.standard(3)) == pytest.approx([0, 0, 0], abs=1e-6)
    first, _, last = floors(fwh.Chain.paper(3))
    assert first > 0.02
    assert last == pytest.approx(0, abs=1e-6)


def test_results_show_themselves_and_keep_names_as_text():
    study = planted(AXES[0], AXES[1])
    names = dict(zip(["<script>", "$a_b^$"], study.design.factors.values(), strict=True))
    design = replace(study.design, factors=names)
    study = fwh.Study(study.model, design)
    for result in (study.audit(), study.e1(), study.swap(), study.steering(strengths=[1.0])):
        assert "&lt;script&gt;" in result._repr_html_()
        assert "<script>" not in result._repr_html_()
        assert "<script>" in repr(result)
    assert "data:image/png" in study.swap()._repr_html_()


def test_an_outcome_that_cannot_happen_does_not_dwarf_the_steering_effect(monkeypatch):
    even = fwh.GHMM([[[0.5, 0], [0, 0]], [[0, 0.5], [1, 0]]])
    run = fwh.train(fwh.World([even]), d_model=12, n_layers=1, context=4, steps=300, device="cpu")

    def effect():
        study = fwh.Study(run.model, run.world.vary_one(64, 4))
        return study.steering(strengths=[2.0])["effect"].item()

    # So short a run differs with the CPU's rounding, so it is held against its own control.
    floored = effect()
    monkeypatch.setattr("fwh_mi.scores.batch.RULED_OUT", 1e-30)
    assert floored > 10 * effect() > 0
