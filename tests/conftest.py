import json
import os
from pathlib import Path

# Two workers of one thread each. On small models that is far quicker than two threads.
os.environ["OMP_NUM_THREADS"] = "1"

import hypothesis
import pytest
import shapes
import torch

shapes.check("fwh_mi")

from planted import lens_model

import fwh_mi as fwh
from fwh_mi import cli

cli.tune_process()  # As the first test of a command would, so that all the tests gain.

hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--combinations", type=int, default=40, help="held to the plain reference")


def pytest_collection_modifyitems(items):
    """The slowest files first, so that the two workers end together."""
    slowest = ("test_docs.py", "test_sweeps.py", "test_commands.py", "test_circuits.py")
    items.sort(key=lambda item: item.path.name not in slowest)


def pytest_runtest_setup():
    shapes.calls.clear()


@pytest.fixture(scope="session")
def oracle():
    return json.loads((Path(__file__).parent / "data" / "oracle.json").read_text())


@pytest.fixture(scope="session")
def toy():
    """A small run that really converges."""
    world = fwh.World([fwh.mess3(0.1, 0.8), fwh.mess3(0.15, 0.7), fwh.mess3(0.1, 0.7)])
    run = fwh.train(world, d_model=36, n_layers=2, context=4, device="cpu")
    assert run.training.converged
    return run


@pytest.fixture(scope="session")
def toy_study(toy):
    return fwh.Study(toy.model, toy.world.vary_one(sets=256, length=4))


@pytest.fixture(scope="session")
def gpt2():
    return fwh.load_model("openai-community/gpt2", device="cpu")


@pytest.fixture(scope="session")
def gpt2_study(gpt2):
    return fwh.Study(gpt2, fwh.grammar(gpt2), layer=9, pairs=48)


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory):
    """A random three-block GPT-2 with the real tokenizer, as a local Hugging Face folder."""
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    folder = tmp_path_factory.mktemp("small-gpt2")
    torch.manual_seed(0)
    config = GPT2Config(n_layer=3, n_embd=32, n_head=4, n_positions=48, initializer_range=0.2)
    GPT2LMHeadModel(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained("gpt2").save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def bridge(small_folder):
    return fwh.load_model(small_folder, device="cpu")


@pytest.fixture(scope="session")
def hooked(small_folder):
    """A random model of the same shape, of TransformerLens's own blocks."""
    from transformers import AutoTokenizer

    config = {"n_layers": 3, "d_model": 32, "d_head": 8, "n_ctx": 48, "act_fn": "gelu_new"}
    return lens_model(config | {"d_vocab": 50257}, AutoTokenizer.from_pretrained(small_folder))


@pytest.fixture(scope="session")
def plain(small_folder):
    """The bridge's weights, as a plain Hugging Face model."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(small_folder).eval()


@pytest.fixture(scope="session")
def chat_folder(plain, small_folder, tmp_path_factory):
    """The same weights, with a chat template."""
    from transformers import AutoTokenizer

    folder, tokenizer = tmp_path_factory.mktemp("chat"), AutoTokenizer.from_pretrained(small_folder)
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}[assistant]\n{% endif %}"
    )
    plain.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def chat(chat_folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(chat_folder).eval()
    model.tokenizer = AutoTokenizer.from_pretrained(chat_folder)
    return model


@pytest.fixture(params=["hooked", "bridge", "plain"])
def any_model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["hooked", "bridge"])
def model(request):
    return request.getfixturevalue(request.param)
