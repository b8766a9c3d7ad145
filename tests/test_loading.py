import os
import shutil

import pytest
import torch
import transformers
from families import family

import fwh_mi as fwh
from fwh_mi import errors
from fwh_mi.backends import loading
from fwh_mi.backends.devices import pick_device


def test_pickled_weights_are_never_loaded_nor_sent_away_to_be_converted(
    small_folder, tmp_path, monkeypatch
):
    shutil.copytree(small_folder, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({}, tmp_path / "m" / "pytorch_model.bin")
    load, seen = loading.AutoModelForCausalLM.from_pretrained, []

    def watched(*args, **kwargs):
        seen.append(os.environ.get("DISABLE_SAFETENSORS_CONVERSION"))
        return load(*args, **kwargs)

    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(loading.AutoModelForCausalLM, "from_pretrained", watched)
    with pytest.raises(fwh.InputError, match="has no safetensors weights"):
        fwh.load_model(tmp_path / "m")
    assert seen == ["1"]
    assert "DISABLE_SAFETENSORS_CONVERSION" not in os.environ
    with pytest.raises(fwh.InputError, match="only as a pickle.*TransformerLens itself"):
        fwh.load_model("gelu-2l")


def test_a_folder_without_a_head_is_refused(tmp_path):
    headless = family("llama", tie_word_embeddings=False).model
    headless.save_pretrained(tmp_path)
    with pytest.raises(fwh.InputError, match="lm_head.weight, which would be left random"):
        fwh.load_model(tmp_path)
    with pytest.raises(fwh.InputError, match="AutoModelForCausalLM"):
        fwh.hooks.activations(headless, torch.ones(1, 2).long(), "hook_embed")


def test_auto_never_picks_mps(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert pick_device("auto") == "cpu"


def test_dtype_halves_the_estimate_and_the_weights(small_folder, monkeypatch):
    size = 4 * transformers.AutoModelForCausalLM.from_pretrained(small_folder).num_parameters()
    monkeypatch.setattr(errors, "memory_limit", lambda: size)
    with pytest.raises(fwh.InputError, match="needs about .* dtype bfloat16"):
        fwh.load_model(small_folder, "cpu")
    model = fwh.load_model(small_folder, "cpu", dtype="bfloat16")
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_a_revision_is_asked_of_the_hub_and_named():
    model = fwh.load_model("gpt2", "cpu", revision="main", dtype="bfloat16")
    assert model.cfg.model_name.endswith("gpt2@main")


def test_a_containers_memory_cap_binds_from_any_group_above(tmp_path):
    for name, text in {
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "1000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert errors.memory_limit(tmp_path) == 1000
