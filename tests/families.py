"""Tiny random models of the families that users load."""

import torch
import transformers

WORDS = 64
SIZES = {"vocab_size": WORDS, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "pad_token_id": None}
GEMMA3 = LLAMA | {"head_dim": 8, "sliding_window": 3, "pad_token_id": 0}
GEMMA4 = GEMMA3 | {
    "global_head_dim": 16,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "vocab_size_per_layer_input": WORDS,
    "hidden_size_per_layer_input": 8,
}
VISION = {
    "hidden_size": 64,  # More weights than the language model has, in as many blocks.
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "patch_size": 4,
}
FAMILIES = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 48},
    "gptj": {"rotary_dim": 4},
    "gpt_neo": {"attention_types": [[["local", "global", "local"], 1]], "window_size": 3},
    "llama": LLAMA,
    "qwen3": LLAMA | {"head_dim": 8},
    "qwen3_5_text": LLAMA
    | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    | {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "mistral": LLAMA | {"sliding_window": 3},
    "mixtral": LLAMA | {"num_local_experts": 3},
    "gpt_oss": LLAMA
    | {"head_dim": 8, "sliding_window": 3, "num_local_experts": 3, "num_experts_per_tok": 2},
    "deepseek_v3": LLAMA
    | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "first_k_dense_replace": 1}
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 16},
    "gemma2": LLAMA | {"head_dim": 8, "sliding_window": 3, "final_logit_softcapping": 2.0},
    "gemma3_text": GEMMA3,
    "gemma3": {"text_config": GEMMA3, "vision_config": VISION | {"image_size": 8}}
    | {"mm_tokens_per_image": 4},
    "gemma4_text": GEMMA4,
    "gemma4": {"text_config": GEMMA4, "vision_config": VISION | {"num_key_value_heads": 2}},
    "granite": LLAMA | {"logits_scaling": 4.0, "residual_multiplier": 0.5},
    "cohere": LLAMA | {"logit_scale": 0.3},
    "phi": LLAMA,
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "do_layer_norm_before": False},
    "bloom": {},
    "mpt": {},
    "falcon": {"alibi": True},
    "mamba": {"state_size": 4},
}


def family(name, **changes):
    torch.manual_seed(0)
    options = FAMILIES.get(name, {})
    if "text_config" in options:
        options = options | {"text_config": SIZES | options["text_config"] | changes}
    else:
        options = SIZES | options | changes
    config = transformers.AutoConfig.for_model(name, **options)
    return shaken(transformers.AutoModelForCausalLM.from_config(config))


def shaken(model):
    """Stock initial weights are too small for attention to matter."""
    for weight in model.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    return model.eval()


def lora(**changes):
    from peft import LoraConfig

    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
    return LoraConfig(task_type="CAUSAL_LM", **options | changes)


def adapted(base=None):
    from peft import get_peft_model

    return get_peft_model(base or family("llama"), lora()).eval()
