"""The toy transformer as it is trained: plain tensors and torch's fused operations, with no hooks.

Parameters are declared in HookedTransformer's order, on which seeds and checkpoints depend.
"""

import torch
from einops import rearrange
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn
from torch.nn.functional import embedding, relu, scaled_dot_product_attention

from fwh_mi.backends.products import affine
from fwh_mi.settings import Training
from fwh_mi.toys.layers import CompositeEmbed, LayerNorm, Unembed, zeros


def _packed(x: Shaped[Tensor, "batch pos ..."]) -> Shaped[Tensor, "token ..."]:
    """One list of tokens, in which the BOS that starts every row appears once."""
    return x.transpose(0, 1).flatten(0, 1)[len(x) - 1 :]


def _in_rows(x: Float[Tensor, "token ..."], rows: int) -> Float[Tensor, "batch pos ..."]:
    """Undoes `_packed`."""
    first, later = x.split([1, len(x) - 1])
    whole = torch.cat([first.expand(rows, *x.shape[1:]), later])
    return whole.unflatten(0, (-1, rows)).transpose(0, 1)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        size = width // heads
        self.W_Q, self.W_O = zeros(heads, width, size), zeros(heads, size, width)
        self.b_Q, self.b_O = zeros(heads, size), zeros(width)
        self.W_K, self.W_V = zeros(heads, width, size), zeros(heads, width, size)
        self.b_K, self.b_V = zeros(heads, size), zeros(heads, size)

    def forward(
        self, x: Float[Tensor, "token d_model"], rows: int
    ) -> Float[Tensor, "token d_model"]:
        weight = torch.cat([w.transpose(0, 1) for w in (self.W_Q, self.W_K, self.W_V)], 1)
        bias = torch.cat([self.b_Q, self.b_K, self.b_V])
        qkv = _in_rows(affine(x, weight.flatten(1), bias.flatten()), rows).float()
        pattern = "batch pos (part head d) -> part batch head pos d"
        q, k, v = rearrange(qkv, pattern, part=3, head=len(self.W_Q)).unbind()
        with torch.autocast(x.device.type, enabled=False):  # Short rows are slower in bfloat16.
            mixed = scaled_dot_product_attention(q, k, v, is_causal=True)
        mixed = rearrange(mixed, "batch head pos d -> batch pos (head d)")
        return affine(_packed(mixed), self.W_O.flatten(0, 1), self.b_O)


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.W_in, self.b_in = zeros(width, 4 * width), zeros(4 * width)
        self.W_out, self.b_out = zeros(4 * width, width), zeros(width)

    def forward(self, x: Float[Tensor, "token d_model"]) -> Float[Tensor, "token d_model"]:
        return affine(relu(affine(x, self.W_in, self.b_in)), self.W_out, self.b_out)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.ln1, self.ln2 = LayerNorm(width), LayerNorm(width)
        self.attn, self.mlp = Attention(width, heads), MLP(width)

    def forward(
        self, x: Float[Tensor, "token d_model"], rows: int
    ) -> Float[Tensor, "token d_model"]:
        x = x + self.attn(self.ln1(x), rows)
        return x + self.mlp(self.ln2(x))


class Transformer(nn.Module):
    def __init__(self, embed: CompositeEmbed, settings: Training) -> None:
        super().__init__()
        width = settings.d_model
        self.embed = embed
        self.pos_embed = nn.ParameterDict({"W_pos": zeros(settings.context + 1, width)})
        self.blocks = nn.ModuleList(Block(width, settings.heads) for _ in range(settings.n_layers))
        self.ln_final, self.unembed = LayerNorm(width), Unembed(width, embed.outputs)

    def final_state(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos d_model"]:
        """What the unembedding reads, for rows that start with BOS."""
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        x = self.embed(_packed(tokens)) + embedding(_packed(positions), self.pos_embed["W_pos"])
        for block in self.blocks:
            x = block(x, len(tokens))
        return _in_rows(self.ln_final(x), len(tokens))

    def matrices(self) -> list[list[Tensor]]:
        """The weights that Muon trains, in groups of one shape."""
        attns, mlps = ([getattr(b, part) for b in self.blocks] for part in ("attn", "mlp"))
        attention = [weight for a in attns for weight in (a.W_Q, a.W_K, a.W_V, a.W_O)]
        return [attention, [mlp.W_in for mlp in mlps], [mlp.W_out for mlp in mlps]]
