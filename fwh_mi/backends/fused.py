"""A HookedTransformer's blocks as torch's fused operations, on the model's own parameters.

Training and reading both run on these. No module is called here, so `is_plain` guards their use.
"""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor
from torch.nn import functional

from fwh_mi.backends.products import affine
from fwh_mi.backends.protocol import Model

# Queries, keys and values side by side -> what attention returns, heads side by side.
Attend = Callable[[Tensor], Tensor]

_ARCHITECTURES = (None, "GPT2LMHeadModel", "GPTNeoXForCausalLM", "LlamaForCausalLM")
_STOCK = "transformer_lens."
_EXTRAS = (
    *("use_local_attn", "use_qk_norm", "use_normalization_before_and_after"),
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


def is_plain(model: Model) -> bool:
    """Whether the model is built of stock parts, of the kinds that the functions here compute."""
    from transformer_lens.utilities import SUPPORTED_ACTIVATIONS

    cfg = model.cfg
    parts = [m for part in (model.blocks, model.unembed) for m in part.modules()]
    parts += [getattr(model, name, model.unembed) for name in ("ln_final", "pos_embed")]
    return (
        all(type(m).__module__.startswith(_STOCK) for m in parts if m is not model.blocks)
        and not any("forward" in vars(part) for part in model.modules())
        and type(model).forward.__module__.startswith(_STOCK)
        and not cfg.attn_only
        and all(b.mlp.act_fn is SUPPORTED_ACTIVATIONS.get(cfg.act_fn) for b in model.blocks)
        and cfg.original_architecture in _ARCHITECTURES
        and cfg.positional_embedding_type in ("standard", "rotary")
        and cfg.normalization_type in ("LN", "LNPre", "RMS", "RMSPre")
        and cfg.act_fn in _ACTIVATIONS
        and (cfg.attention_dir, cfg.n_devices, model.embed.W_E.dtype)
        == ("causal", 1, torch.float32)
        and max(cfg.attn_scores_soft_cap, cfg.output_logits_soft_cap) <= 0
        and not any(getattr(cfg, extra, None) for extra in _EXTRAS)
    )


def embed(
    model: Model, tokens: Int[Tensor, "*shape"], positions: Int[Tensor, "*#shape"]
) -> Float[Tensor, "*shape d_model"]:
    stream = model.embed(tokens)
    if model.cfg.positional_embedding_type == "rotary":
        return stream
    return stream + functional.embedding(positions, model.pos_embed.W_pos)


def norm(layer: Model, x: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape d_model"]:
    weight, bias = getattr(layer, "w", None), getattr(layer, "b", None)
    if layer.cfg.normalization_type.startswith("RMS"):
        return functional.rms_norm(x, x.shape[-1:], weight, layer.eps)
    return functional.layer_norm(x, x.shape[-1:], weight, bias, layer.eps)


def block(
    layer: Model,
    x: Float[Tensor, "*shape d_model"],
    positions: Int[Tensor, "*#shape"],
    attend: Attend,
    wanted: Int[Tensor, " n"] | slice = slice(None),
) -> Float[Tensor, "*kept d_model"]:
    """One block's output for the `wanted` tokens.

    Tokens meet only inside `attend`, so `x` may hold them in any layout.
    """
    attn, mlp, cfg = layer.attn, layer.mlp, layer.cfg
    weight = _side_by_side([attn.W_Q, attn.W_K, attn.W_V])
    bias = torch.cat([attn.b_Q, attn.b_K, attn.b_V])
    qkv = affine(norm(layer.ln1, x), weight, bias.flatten())
    qkv = qkv.unflatten(-1, (3, cfg.n_heads, cfg.d_head))
    if cfg.positional_embedding_type == "rotary":
        qkv = _rotated(attn, qkv, positions)
    x = x[wanted]
    mid = x + affine(attend(qkv)[wanted], attn.W_O.flatten(0, 1), attn.b_O)

    inner = norm(layer.ln2, x if cfg.parallel_attn_mlp else mid)
    if cfg.gated_mlp:
        gate = _ACTIVATIONS[cfg.act_fn](affine(inner, mlp.W_gate))
        hidden = gate * affine(inner, mlp.W_in) + mlp.b_in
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


def attention_scale(model: Model) -> float:
    return 1 / float(model.blocks[0].attn.attn_scale)


def final_state(
    model: Model, tokens: Int[Tensor, "batch pos"]
) -> Float[Tensor, "batch pos d_model"]:
    """What the unembedding reads, for rows that all start with one token. That is computed once."""
    rows, length = tokens.shape
    positions = torch.arange(length, device=tokens.device).repeat_interleave(rows)[rows - 1 :]

    def in_rows(x: Float[Tensor, "token ..."]) -> Float[Tensor, "batch pos ..."]:
        first, later = x.split([1, len(x) - 1])
        whole = torch.cat([first.expand(rows, *x.shape[1:]), later])
        return whole.unflatten(0, (length, rows)).transpose(0, 1)

    def once(x: Shaped[Tensor, "batch pos ..."]) -> Shaped[Tensor, "token ..."]:
        return x.transpose(0, 1).flatten(0, 1)[rows - 1 :]

    x, scale = embed(model, once(tokens), positions), attention_scale(model)
    for layer in model.blocks:
        x = block(layer, x, positions, lambda qkv: once(attention(in_rows(qkv), scale)))
    return in_rows(norm(model.ln_final, x))


def _side_by_side(
    parts: list[Float[Tensor, "head d_model d_head"]],
) -> Float[Tensor, "d_model out"]:
    """One matrix, in the parts' own order in memory, since a copy that transposes is slow."""
    if parts[0].mT.is_contiguous():
        return torch.cat([part.mT for part in parts]).flatten(0, 1).T
    return torch.cat([part.transpose(0, 1) for part in parts], 1).flatten(1)


def _rotated(
    attn: Model, qkv: Float[Tensor, "*shape 3 head d_head"], positions: Int[Tensor, "*#shape"]
) -> Float[Tensor, "*shape 3 head d_head"]:
    width = attn.cfg.rotary_dim
    turned = qkv[..., :2, :, :width]
    tables = attn.rotary_sin, attn.rotary_cos
    if (length := int(positions.max()) + 1) > len(tables[0]):  # The model stores only a start.
        longer = attn.calculate_sin_cos_rotary(width, length, attn.cfg.rotary_base, qkv.dtype)
        tables = longer[0].to(qkv), longer[1].to(qkv)
    sin, cos = (table[positions][..., None, None, :] for table in tables)
    result = qkv.clone()
    result[..., :2, :, :width] = turned * cos + attn.rotate_every_two(turned) * sin
    return result
