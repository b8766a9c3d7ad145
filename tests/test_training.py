import subprocess
import sys
from itertools import islice

import pytest
import torch
from families import shaken
from test_worlds import SMALL, every_sequence
from torch.testing import assert_close

import fwh_mi as fwh
from fwh_mi.backends.devices import training_dtype
from fwh_mi.errors import DivergedError
from fwh_mi.settings import Training
from fwh_mi.toys import training
from fwh_mi.toys.build import LensModel, build_model, new_network, weights_of
from fwh_mi.toys.gap import GapMeter
from fwh_mi.toys.gradient import backpropagate, make_batch
from fwh_mi.toys.muon import QUINTICS, orthogonalised
from fwh_mi.toys.trainer import Trainer
from fwh_mi.worlds.world import kronecker

TINY = {"d_model": 12, "n_layers": 2, "context": 3, "device": "cpu"}
CASES = [(world, "joint") for world in SMALL] + [(SMALL[0], "factored")]
pytestmark = [
    pytest.mark.hooked,
    pytest.mark.filterwarnings("ignore::fwh_mi.toys.training.NotConvergedWarning"),
]


def network_of(run, model):
    network = new_network(run.world, run.settings)
    network.load_state_dict(weights_of(model))
    return network


def gradients(model, world, subtokens, sampled):
    model.zero_grad()
    batch = make_batch(world, subtokens, model.embed.factored, sampled)
    backpropagate(model, world.codes, batch, torch.empty(0))
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.parametrize(("world", "head"), CASES)
def test_the_trained_networks_gradients_are_those_of_the_model_that_users_get(world, head):
    settings, subtokens = Training(head, d_model=12, context=3), world.sample(6, 3)
    network = shaken(new_network(world, settings))
    model, tokens = build_model(world, settings, network.state_dict()), world.tokens(subtokens)
    gradients(network, world, subtokens, sampled=True)
    if head == "joint":
        loss = model(tokens, return_type="loss")
    else:
        chances = world.codes.marginals(model(tokens)[:, :-1])
        loss = -chances.gather(-1, subtokens + world.codes.offsets).log().sum(-1).mean()
    loss.backward()
    for weight in model.parameters():
        weight.data = weight.grad
    assert_close(weights_of(model), {name: w.grad for name, w in network.named_parameters()})


def test_a_toy_has_the_same_hooks_and_weights_under_either_transformer_lens(toy):
    assert isinstance(toy.model, LensModel)
    tokens = toy.world.tokens(toy.world.sample(2, 4))
    logits, cache = toy.model.run_with_cache(tokens)
    assert_close(cache["resid_pre", 1] + cache["attn_out", 1], cache["resid_mid", 1])
    assert cache["z", 0].shape == (2, 5, 3, 12)
    assert cache["pattern", 0].shape == (2, 3, 5, 5)
    assert_close(cache["hook_embed"], toy.model.W_E[tokens])
    assert_close(cache["unembed.hook_in"] @ toy.model.W_U + toy.model.b_U, logits)
    assert_close(toy.model.W_Q[1], weights_of(toy.model)["blocks.1.attn.W_Q"])


@pytest.mark.parametrize(("world", "head"), CASES)
def test_the_exact_gradient_is_the_mean_of_the_sampled_ones(world, head):
    model = new_network(world, Training(head, d_model=12, n_layers=1, context=2))
    sequences = every_sequence(world, 2)
    chances = world.log_prob(sequences).exp().float()
    sampled = torch.stack([gradients(model, world, row[None], True) for row in sequences])
    # The exact gradient does not depend on the last token, so one row stands for twelve.
    exact = torch.stack([gradients(model, world, row[None], False) for row in sequences[::12]])
    assert_close(chances @ sampled, chances.view(12, 12).sum(1) @ exact, atol=1e-5, rtol=1e-4)
    assert (sampled[0] - exact[0]).norm() > 0.1


@pytest.mark.parametrize("world", SMALL)
def test_a_share_of_the_head_gives_the_gradient_of_telling_its_tokens_apart(world):
    model = new_network(world, Training("joint", d_model=12, context=3))
    subtokens, among = world.sample(6, 3), torch.tensor([7, 0, 10, 3])
    batch = make_batch(world, subtokens, factored=False, sampled=False)
    backpropagate(model, world.codes, batch, torch.empty(0), among)
    chances = kronecker(world.forecast(subtokens).parts)[..., among].float()
    logs = model.unembed(model.final_state(batch.tokens))[
        ..., world.codes.scramble(among)
    ].log_softmax(-1)
    loss = -(chances * logs).sum(-1).mean() * world.vocab_size / len(among)
    weights = list(model.parameters())
    assert_close([weight.grad for weight in weights], list(torch.autograd.grad(loss, weights)))


@pytest.mark.parametrize(
    ("a", "targets", "closed", "steps"),
    [
        *[(0.6, "exact", 0.2, 1), (0.6, "exact", 0.7, 3), (0.6, "exact", 0.99, 4)],
        *[(0.6, "sampled", 0.99, 1), (0.99, "exact", 0.99, 1)],
    ],
)
def test_less_of_the_head_is_trained_as_the_gap_closes_unless_the_target_is_sharp(
    monkeypatch, a, targets, closed, steps
):
    monkeypatch.setattr("fwh_mi.toys.trainer.FEWEST_TOKENS", 2)
    world = fwh.World([fwh.mess3(0.15 if a < 0.9 else 0.01, a)] * 2)
    trainer = Trainer(world, Training(targets=targets, d_model=12), "cpu")
    trainer.gap = trainer.gap._replace(total=closed)
    shares = [range(9) if s is None else s.tolist() for s in islice(trainer._columns(), steps)]
    assert sorted(token for share in shares for token in share) == list(range(9))


def test_the_gap_is_what_its_definition_says(toy):
    world, subtokens = toy.world, toy.world.sample(300, 4)
    bayes = world.next_token(subtokens)
    chance_less_bayes = (bayes * (bayes * world.vocab_size).log()).sum(-1).mean()
    for model in (toy.model, toy.untrained()):
        predicted = model(world.tokens(subtokens))[:, :-1].log_softmax(-1).detach()
        divergence = (bayes * (bayes.log() - predicted)).sum(-1).mean()
        gap = GapMeter(world, subtokens, False)(network_of(toy, model))
        assert gap.total == pytest.approx(float(1 - divergence / chance_less_bayes), abs=1e-4)


def test_only_a_head_that_is_blind_to_part_of_the_stream_decays():
    def decay(factors, **settings):
        return Trainer(
            fwh.World.standard(factors), Training(n_layers=1, **settings), "cpu"
        ).head_decay

    assert decay(2) == pytest.approx(0.004 * (1 - 11 / 120))
    assert (decay(5), decay(5, head_decay=0.01)) == (0, 0.01)


def test_training_goes_on_until_the_geometry_has_settled(toy):
    def settled(*spreads):
        return training.settled([{"spread": spread} for spread in spreads])

    assert settled(20, 9.2, 9.1, 9, 9, 9)
    assert not any([settled(9, 9), settled(10, 9.7, 9.4, 9.2, 9), settled(9, 10, 11, 10, 9)])
    assert training.settled(toy.training.curve)


def test_a_factor_that_is_not_predicted_shows_a_gap_of_zero():
    run = fwh.train(fwh.World.standard(2), head="factored", steps=150, **TINY)
    run.model.W_U.data[:, :3] = run.model.b_U.data[:3] = 0
    gap = GapMeter(run.world, run.world.sample(200, 3), True)(network_of(run, run.model))
    assert gap.per_factor[0] == pytest.approx(0, abs=1e-4)
    assert gap.per_factor[1] > 0.5
    assert gap.total > 0.5


@pytest.mark.parametrize("shape", [(2, 12, 48), (2, 48, 12)])
def test_muon_keeps_singular_vectors_and_evens_out_values(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 1e-4
    left, _, right = torch.linalg.svd(x, full_matrices=False)
    core = left.mT @ orthogonalised(x) @ right.mT
    assert (core - torch.eye(12)).abs().max() < 0.32


@pytest.mark.parametrize("shape", [(3, 12, 12), (3, 12, 48), (3, 48, 12)])
def test_muon_applies_its_quintics_to_each_singular_value(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(
        0, -3, shape[2]
    )
    left, values, right = torch.linalg.svd(x.double(), full_matrices=False)
    values /= values.pow(4).sum(1, keepdim=True) ** 0.25
    for a, b, c in QUINTICS:
        values = a * values + b * values**3 + c * values**5
    expected = (left * values[:, None] @ right).float()
    assert_close(orthogonalised(x), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [12, 48])
def test_muon_takes_no_giant_step_from_a_faint_gradient(dtype, width):
    """An attention head that has settled on one token gives gradients of 1e-12."""
    x = torch.randn(12, width, generator=torch.Generator().manual_seed(0))
    scales = torch.logspace(-40, 5, 46)
    steps = orthogonalised((scales[:, None, None] * x).to(dtype)).float()
    sizes = torch.linalg.matrix_norm(steps, 2)
    assert sizes.max() < 1.5
    assert sizes[scales > 1e-15].min() > 1


def test_no_step_inherits_the_gradients_of_the_one_before(monkeypatch):
    monkeypatch.setattr("fwh_mi.toys.trainer.FEWEST_TOKENS", 3)
    trainer = Trainer(fwh.World.standard(3), Training(d_model=12, batch=2, steps=3), "cpu")
    trainer.gap, steps = trainer.gap._replace(total=0.9), []

    def checked(model, *rest):
        fresh = new_network(trainer.world, trainer.settings)
        fresh.load_state_dict(model.state_dict())
        for each in (model, fresh):
            backpropagate(each, *rest)
        steps.append([[w.grad.clone() for w in each.parameters()] for each in (model, fresh)])

    monkeypatch.setattr("fwh_mi.toys.trainer.backpropagate", checked)
    trainer.advance()
    assert len(steps) == 3
    assert_close(*zip(*steps, strict=True))


def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("fwh_mi.toys.trainer.FEWEST_TOKENS", 3)  # So that the head is sampled too.
    world = fwh.World.standard(2)
    whole = fwh.train(world, steps=130, **TINY)

    advance, rounds = Trainer.advance, []

    def interrupted(trainer):
        rounds.append(trainer.step)
        if len(rounds) == 2:
            raise KeyboardInterrupt
        advance(trainer)

    monkeypatch.setattr(training, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(Trainer, "advance", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fwh.train(world, steps=130, out=tmp_path, **TINY)
    fwh.train(world, steps=130, out=tmp_path, **TINY)
    resumed = fwh.load_run(tmp_path, "cpu")
    assert rounds == [0, 50, 50, 100]
    assert resumed.training.curve == whole.training.curve
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert fwh.train(world, steps=130, seed=1, **TINY).training.curve != whole.training.curve
    with pytest.raises(fwh.InputError, match="another run"):
        fwh.train(world, steps=131, out=tmp_path, **TINY)


def test_a_fresh_process_keeps_its_random_states_and_opens_no_connection(tmp_path):
    """Apart, since the checker of annotations draws from `random` in this process."""
    script = """if True:
        import random, sys
        events = []
        sys.addaudithook(lambda event, _: events.append(event))
        import fwh_mi as fwh
        assert "torch" not in sys.modules
        import numpy, torch
        states = lambda: (numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
        before, python = states(), random.getstate()
        run = fwh.train(fwh.World.standard(2), d_model=8, n_layers=1, steps=2, out="run")
        fwh.Study(run.model, run.world.vary_one(16)).audit()
        assert states() == before and random.getstate() == python
        assert not {"socket.connect", "socket.getaddrinfo", "pickle.find_class"} & set(events)
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_nan_loss_is_an_error_and_saves_no_model(tmp_path, monkeypatch):
    monkeypatch.setattr("fwh_mi.toys.trainer.ADAM_RATE", 1e30)
    with pytest.raises(DivergedError, match="not finite at step 50"):
        fwh.train(fwh.World.standard(2), out=tmp_path, **TINY)
    assert not list(tmp_path.glob("*.safetensors"))


def test_twenty_four_factors_need_nothing_of_the_products_size():
    run = fwh.train(fwh.World.standard(24), steps=2, **TINY)
    assert sum(weight.numel() for weight in run.model.parameters()) < 10_000
    with pytest.raises(fwh.InputError, match="factored head"):
        run.model.generate(run.world.tokens(run.world.sample(1, 2)))
    with pytest.raises(fwh.InputError, match="token ids"):
        run.model(torch.tensor([[-1]]))


def test_a_world_with_nothing_to_learn_is_refused():
    with pytest.raises(fwh.InputError, match="nothing to learn"):
        fwh.train(fwh.World([fwh.mess3(a=1 / 3)]), **TINY)


def test_a_cpu_capped_below_bfloat16_trains_in_float32(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert training_dtype("cpu") == torch.float32
