"""Models as users really hold them: adapted, compiled, multimodal, in half precision or broken."""

import subprocess
from copy import deepcopy

import pandas as pd
import peft
import pytest
import torch
import transformers
from families import GEMMA3, adapted, family, lora
from test_backends import SITE, check_against_own_pass, design_of
from torch.testing import assert_close

import fwh_mi as fwh
from fwh_mi import gpt2_axes
from fwh_mi.backends import loading
from fwh_mi.hooks import ablate, activations, applied, capture, edit
from fwh_mi.toys.build import HOOKED

TOKENS = design_of().tokens[:2]
NOUNS = "dog cat king boy girl nurse pilot judge farmer poet clerk baker".split()  # noqa: SIM905
PAIRS = pd.DataFrame(
    {"a": f"The {noun} near the river", "b": f"The {noun}s near the river"} for noun in NOUNS
).assign(answer_a=" is", answer_b=" are")


def saved(model, folder, tokenizer_folder):
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer_folder).save_pretrained(folder)
    return folder


@pytest.mark.hooked
@pytest.mark.parametrize(
    "name", ["gemma3", "gemma4", "qwen3", "qwen3_5_text", "gpt_oss", "granite", "falcon"]
)
def test_loading_gives_the_models_own_outputs_and_runs_no_program(
    name, small_folder, tmp_path, monkeypatch
):
    model, started = family(name, **({"alibi": False} if name == "falcon" else {})), []
    if HOOKED and name == "qwen3_5_text":
        pytest.skip("TransformerLens 3.9 cannot bridge this transformers' Qwen 3.5")
    saved(model, tmp_path, small_folder)
    monkeypatch.setattr(subprocess, "check_call", lambda *args, **_: started.append(args))
    bridge = fwh.load_model(tmp_path, "cpu")
    assert not started
    assert_close(bridge(TOKENS), model(TOKENS).logits, atol=1e-4, rtol=1e-4)
    check_against_own_pass(bridge)
    found = fwh.Study(model, design_of(), 0).encode("vary_one")["open"]
    edited = [activations(m, TOKENS, SITE, hooks=[ablate(found)])[SITE] for m in (bridge, model)]
    assert_close(*edited, atol=1e-4, rtol=1e-4)


def test_a_bridge_that_computes_something_else_is_refused(small_folder, monkeypatch):
    build = loading.build_bridge_from_module

    def faulty(model, *args, **kwargs):
        model.transformer.h[1].attn.c_proj.weight.data *= 2
        return build(model, *args, **kwargs)

    monkeypatch.setattr(loading, "build_bridge_from_module", faulty)
    with pytest.raises(fwh.InputError, match="does not compute what"):
        fwh.load_model(small_folder, "cpu")


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_a_multimodal_model_knows_its_positions_in_a_padded_generation(name):
    model, seen = family(name), {}
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])
    with applied(model, edit(SITE, torch.zeros_like, positions=[1, -1]), capture(SITE, seen)):
        model.generate(TOKENS[:, :5], attention_mask=mask, min_new_tokens=2, max_new_tokens=2)
    assert (seen[SITE] == 0).all(-1).nonzero().tolist() == [[0, 3], [0, 4], [1, 1], [1, 4]]


def test_an_adapters_folder_loads_with_the_adapter_merged(small_folder, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(small_folder)
    model = peft.get_peft_model(base, lora(fan_in_fan_out=True)).eval()
    model.save_pretrained(tmp_path / "adapter")
    bridge = fwh.load_model(tmp_path / "adapter", "cpu")
    assert_close(bridge(TOKENS), model(TOKENS).logits, atol=1e-3, rtol=0)
    found = fwh.Study(model, fwh.read_pairs(PAIRS, model), 1).encode("vary_one")
    assert fwh.Study(bridge, fwh.read_pairs(PAIRS, bridge), 1).calibrate(found)
    PAIRS.to_csv(tmp_path / "pairs.csv")
    flags = ["--model", tmp_path / "adapter", "--pairs", tmp_path / "pairs.csv", "--out", tmp_path]
    assert gpt2_axes.main(list(map(str, flags))) == 0


def test_an_adapter_brings_the_size_of_its_embedding(small_folder, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(small_folder)
    base.resize_token_embeddings(50_260, mean_resizing=False)
    model = peft.get_peft_model(base, lora(fan_in_fan_out=True)).eval()
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    assert_close(fwh.load_model(tmp_path, "cpu")(TOKENS), model(TOKENS).logits, atol=1e-3, rtol=0)


def test_padding_is_told_by_any_token_that_could_pad():
    model, tokens = family("llama", eos_token_id=[8, 9]), torch.tensor([[5, 6, 7, 3], [5, 9, 9, 9]])
    with pytest.raises(fwh.InputError, match="end in padding"):
        activations(model, tokens, SITE, positions=-1)


def test_switching_an_adapter_is_noticed_by_a_study_and_by_its_subspaces():
    model = adapted()
    model.add_adapter("other", lora())
    study = fwh.Study(model.eval(), design_of(), 0)
    found = study.encode("vary_one")

    def refused():
        with pytest.raises(fwh.InputError, match="outputs have changed"):
            study.swap(found)
        with pytest.raises(fwh.InputError, match="adapters"), applied(model, ablate(found["open"])):
            pass

    with model.disable_adapter():
        refused()
    assert study.swap(found)["open"].notna().any()
    model.set_adapter("other")
    refused()


def test_an_adapter_that_adds_tokens_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(fwh.InputError, match="PROMPT_TUNING adapter acts on the input"):
        fwh.Study(peft.get_peft_model(family("llama"), config), design_of())


def test_a_model_that_was_compiled_before_the_hook_came_still_runs_it():
    model = family("llama")
    compiled, hook = torch.compile(model, backend="eager"), edit(SITE, torch.neg, positions=-1)
    with torch.no_grad():
        clean = compiled(TOKENS, use_cache=False).logits
        outputs = []
        for each in (compiled, model):
            with applied(each, hook):
                outputs.append(each(TOKENS, use_cache=False).logits)
    assert_close(*outputs)
    assert (outputs[0] - clean).abs().max() > 0.1
    assert fwh.Study(compiled, design_of(), 0).r2() == fwh.Study(model, design_of(), 0).r2()


def test_a_model_with_the_same_embedding_and_other_blocks_refuses_a_subspace():
    model, other = family("llama"), family("llama")
    found = fwh.Study(model, design_of(), 0).encode("vary_one")["open"]
    activations(other, TOKENS, SITE, hooks=[ablate(found)])
    activations(family("llama").bfloat16(), TOKENS, SITE, hooks=[ablate(found)])
    other.model.layers[2].mlp.down_proj.weight.data *= 1.5
    with pytest.raises(fwh.InputError, match="other weights"):
        activations(other, TOKENS, SITE, hooks=[ablate(found)])
    activations(other, TOKENS, SITE, hooks=[ablate(found.transferred())])


def test_checking_a_subspaces_model_runs_none_of_the_users_hooks(any_model):
    found, seen = fwh.Study(any_model, design_of(), 0).encode("vary_one")["open"], []
    outer = edit(SITE, lambda x: seen.append(x.shape) or -x, positions=8)
    with applied(any_model, outer), applied(any_model, ablate(found)):
        any_model(TOKENS)
    assert seen == [(2, 9, 32)]


def test_large_logits_in_half_precision_blur_no_figure(small_folder):
    """As pythia's are: near 1,000, where bfloat16 steps by 4 or 8."""
    model = transformers.AutoModelForCausalLM.from_pretrained(small_folder)
    model.lm_head.bias = torch.nn.Parameter(torch.full((50257,), 1024.0))
    design = fwh.read_pairs(PAIRS, model)
    whole = fwh.Study(model, design, 1)
    swap = whole.swap(whole.encode("vary_one")).frame.iloc[0, 0]
    half = fwh.Study(model.bfloat16(), design, 1)
    assert half.swap(half.encode("vary_one")).frame.iloc[0, 0] == pytest.approx(swap, abs=0.02)


def test_a_stream_that_would_overflow_float16_is_studied_all_the_same():
    model = family("llama")
    for layer in (model.model.layers[1].mlp.down_proj, model.model.layers[1].mlp.up_proj):
        layer.weight.data *= 1e3
    assert not model.half()(TOKENS).logits.isfinite().all()
    half, whole = (fwh.Study(each, design_of(), 1) for each in (model, deepcopy(model).float()))
    found = whole.encode("vary_one")
    assert half.swap(found)["open"]["open"] == pytest.approx(whole.swap(found)["open"]["open"])


@pytest.mark.parametrize(
    ("weight", "where"),
    [
        ("model.layers.0.mlp.up_proj.weight", "from blocks.0.hook_resid_post on"),
        ("model.layers.2.mlp.up_proj.weight", "from blocks.2.hook_resid_post on"),
        ("lm_head.weight", "logits"),
    ],
)
def test_a_nan_is_named_with_its_place(weight, where):
    model = family("llama")
    model.get_parameter(weight).data[0, 0] = torch.nan
    with pytest.raises(fwh.InputError, match="not finite") as error:
        study = fwh.Study(model, design_of(), 1)
        study.swap(study.encode("vary_one"))
    assert where in str(error.value)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["mlp_out", "resid_post"])
def test_gradient_checkpointing_changes_no_gradient(kind, reentrant):
    model, step, gradients = family("llama").train(), torch.ones(32).requires_grad_(), []
    for _ in range(2):
        with applied(model, edit(f"blocks.1.hook_{kind}", lambda x: x * step, positions=2)):
            loss = model(TOKENS, use_cache=False).logits[:, -1, 5].sum()
        step.grad = None
        loss.backward()
        gradients.append(step.grad)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(*gradients)


def test_hidden_states_show_an_edit_at_every_call():
    model = family("llama")
    for _ in range(2):
        with applied(model, edit(SITE, torch.zeros_like, positions=3)):
            assert not model(TOKENS, output_hidden_states=True).hidden_states[1][:, 3].any()


def test_a_model_with_several_streams_is_refused():
    options = {"layer_types": ["full_attention"] * 3, "activation_sparsity_pattern": [0.0] * 3}
    options |= {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": 64, "laurel_rank": 4}
    with pytest.raises(fwh.InputError, match="several streams"):
        fwh.Study(family("gemma3n_text", **GEMMA3, **options), design_of())


def test_an_embedding_on_disk_is_refused_and_blocks_there_work(tmp_path):
    family("llama").save_pretrained(tmp_path)

    def offloaded(part):
        places = dict.fromkeys(["embed_tokens", "layers", "norm", "rotary_emb"], "cpu")
        places = {f"model.{name}": place for name, place in (places | {part: "disk"}).items()}
        return transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, device_map=places | {"lm_head": "cpu"}, offload_folder=tmp_path / part
        )

    with pytest.raises(fwh.InputError, match="offloaded to disk"):
        fwh.Study(offloaded("embed_tokens"), design_of())
    check_against_own_pass(offloaded("layers"))
