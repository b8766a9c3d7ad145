"""Models of TransformerLens's own parts that keep no cache: its native bridge, and our LSTM."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from fwh_mi.backends import lens
from fwh_mi.backends.protocol import Facts, Hook, Inputs, Model, Observer
from fwh_mi.backends.state import watching
from fwh_mi.data.design import Reader


class Native:
    def __init__(self, model: Model) -> None:
        cfg, text = model.cfg, model.tokenizer is not None
        self.model = model
        self.inner: Model = getattr(model, "original_model", model)
        self.roots: list[Model] = [model, self.inner]
        self.facts = Facts(
            name=cfg.model_name,
            layers=cfg.n_layers,
            d_model=cfg.d_model,
            heads=cfg.n_heads if hasattr(model.blocks[0], "attn") else 0,
            context=cfg.n_ctx,
            reads_text=text,
            ignores_mean=text and str(cfg.normalization_type).startswith("LN"),
            pads=lens.pads(model),
            mlps=not cfg.attn_only,
        )

    def reader(self, fetch: bool = False) -> Reader:
        return lens.reader(self.model)

    def embedding(self) -> Float[Tensor, "vocab width"]:
        return self.model.embed.W_E

    def unembedding(self) -> nn.Module:
        return self.model.unembed

    def attached(self, hooks: Sequence[Hook]) -> AbstractContextManager[object]:
        return lens.attached_to_bridge(self.model, self.facts.layers, hooks)

    def watching(self, observe: Observer) -> AbstractContextManager[object]:
        def watch(observe: Observer) -> AbstractContextManager[object]:
            return watching(self.inner, lambda given: observe(_inputs(given)))

        if self.inner is self.model:
            return watch(observe)
        return lens.watching_bridge(self.model, watch, observe)

    def forward(
        self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None
    ) -> Float[Tensor, "batch pos vocab"]:
        if mask is None or not self.facts.heads:  # The LSTM's padding can only follow a row.
            return self.inner(tokens)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        return self.inner(tokens, attention_mask=mask, position_ids=positions)

    def head(self, final: Float[Tensor, "n read d_model"]) -> Float[Tensor, "n read vocab"]:
        logits = self.model.unembed(self.model.ln_final(final))
        cap = self.model.cfg.output_logits_soft_cap
        return cap * torch.tanh(logits / cap) if cap > 0 else logits

    def generate(self, tokens: Int[Tensor, "batch pos"], count: int) -> Int[Tensor, "batch longer"]:
        return lens.generate(self.model, tokens, count)

    def mlps(self) -> list[nn.Module | None]:
        return [getattr(block, "mlp", None) for block in self.model.blocks]


def _inputs(given: dict[str, Any]) -> Inputs:
    tokens, mask = given.get("input_ids", given.get("tokens")), given.get("attention_mask")
    shape = tuple((given["inputs_embeds"] if tokens is None else tokens).shape[:2])
    return Inputs(shape, tokens, None if mask is None else mask.bool(), 0, None, whole=True)
