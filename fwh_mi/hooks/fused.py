"""A HookedTransformer's blocks as torch's fused operations, on the model's own parameters.

Training and capture both run on these. No hook point fires here, so `is_plain` guards their use.
"""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.backends import cpu, mkldnn
from torch.nn import functional

# Queries, keys and values side by side -> what attention returns, heads side by side.
Attend = Callable[[Tensor], Tensor]

# torch's default matrix product leaves AVX-512 unused on AMD, where oneDNN's is twice as fast.
_HAS_ONEDNN = mkldnn.is_available() and cpu.get_cpu_capability() == "AVX512"
_ARCHITECTURES = (None, "GPT2LMHeadModel", "GPTNeoXForCausalLM", "LlamaForCausalLM")
_EXTRAS = (
    *("attn_only", "use_local_attn", "use_qk_norm", "use_normalization_before_and_after"),
    *("num_experts", "load_in_4bit", "post_embedding_ln", "clip_qkv", "use_logn_attn"),
    *("use_attention_sinks", "use_dynamic_ntk_rope", "scale_attn_by_inverse_layer_idx"),
    *("use_attn_in", "use_split_qkv_input"),
)
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}


def is_plain(model: Any) -> bool:
    """Whether the functions here compute what the model, with its present hooks, does."""
    cfg = model.cfg
    return (
        any(kind.__name__ == "HookedTransformer" for kind in type(model).__mro__)
        and cfg.original_architecture in _ARCHITECTURES
        and cfg.positional_embedding_type in ("standard", "rotary")
        and cfg.normalization_type in ("LN", "LNPre", "RMS", "RMSPre")
        and cfg.act_fn in _ACTIVATIONS
        and (cfg.attention_dir, cfg.n_devices, cfg.dtype) == ("causal", 1, torch.float32)
        and cfg.attn_scores_soft_cap <= 0
        and not any(getattr(cfg, extra, None) for extra in _EXTRAS)
        and not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())
    )


def embed(
    model: Any, tokens: Int[Tensor, "*shape"], positions: Int[Tensor, "*#shape"]
) -> Float[Tensor, "*shape d_model"]:
    stream = model.embed(tokens)
    if model.cfg.positional_embedding_type == "rotary":
        return stream
    return stream + functional.embedding(positions, model.pos_embed.W_pos)


def norm(layer: Any, x: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape d_model"]:
    weight, bias = getattr(layer, "w", None), getattr(layer, "b", None)
    if layer.cfg.normalization_type.startswith("RMS"):
        return functional.rms_norm(x, x.shape[-1:], weight, layer.eps)
    return functional.layer_norm(x, x.shape[-1:], weight, bias, layer.eps)


def block(
    layer: Any,
    x: Float[Tensor, "*shape d_model"],
    positions: Int[Tensor, "*#shape"],
    attend: Attend,
) -> Float[Tensor, "*shape d_model"]:
    """One block. Tokens meet only inside `attend`, so `x` may hold them in any layout."""
    attn, mlp, cfg = layer.attn, layer.mlp, layer.cfg
    weight = torch.cat([w.transpose(0, 1) for w in (attn.W_Q, attn.W_K, attn.W_V)], 1)
    bias = torch.cat([attn.b_Q, attn.b_K, attn.b_V])
    qkv = affine(norm(layer.ln1, x), weight.flatten(1), bias.flatten())
    qkv = qkv.unflatten(-1, (3, cfg.n_heads, cfg.d_head))
    if cfg.positional_embedding_type == "rotary":
        qkv = _rotated(attn, qkv, positions)
    mid = x + affine(attend(qkv), attn.W_O.flatten(0, 1), attn.b_O)

    inner = norm(layer.ln2, x if cfg.parallel_attn_mlp else mid)
    if cfg.gated_mlp:
        hidden = _ACTIVATIONS[cfg.act_fn](inner @ mlp.W_gate) * (inner @ mlp.W_in) + mlp.b_in
    else:
        hidden = _ACTIVATIONS[cfg.act_fn](affine(inner, mlp.W_in, mlp.b_in))
    return mid + affine(hidden, mlp.W_out, mlp.b_out)


def attention(
    qkv: Float[Tensor, "batch pos 3 head d_head"], scale: float
) -> Float[Tensor, "batch pos width"]:
    """Causal attention within each row."""
    q, k, v = qkv.float().permute(2, 0, 3, 1, 4).unbind()
    with torch.autocast(qkv.device.type, enabled=False):  # Short rows are slower in bfloat16.
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    return mixed.transpose(1, 2).flatten(2)


def attention_scale(model: Any) -> float:
    return 1 / float(model.blocks[0].attn.attn_scale)


def final_state(model: Any, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos d_model"]:
    """What the unembedding reads."""
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    x, scale = embed(model, tokens, positions), attention_scale(model)
    for layer in model.blocks:
        x = block(layer, x, positions, lambda qkv: attention(qkv, scale))
    return norm(model.ln_final, x)


def affine(
    x: Float[Tensor, "*shape d_in"],
    weight: Float[Tensor, "d_in d_out"],
    bias: Float[Tensor, " d_out"],
) -> Float[Tensor, "*shape d_out"]:
    rows, fits = x.flatten(0, -2), x.is_cpu and x.dtype == weight.dtype == torch.float32
    if _HAS_ONEDNN and fits and not torch.is_grad_enabled():
        result = torch.ops.mkldnn._linear_pointwise(rows, weight.T, bias, "none", [], "")
    else:
        result = torch.addmm(bias, rows, weight)
    return result.unflatten(0, x.shape[:-1])


def _rotated(
    attn: Any, qkv: Float[Tensor, "*shape 3 head d_head"], positions: Int[Tensor, "*#shape"]
) -> Float[Tensor, "*shape 3 head d_head"]:
    width = attn.cfg.rotary_dim
    turned = qkv[..., :2, :, :width]
    cos, sin = (
        table[positions][..., None, None, :] for table in (attn.rotary_cos, attn.rotary_sin)
    )
    result = qkv.clone()
    result[..., :2, :, :width] = turned * cos + attn.rotate_every_two(turned) * sin
    return result
