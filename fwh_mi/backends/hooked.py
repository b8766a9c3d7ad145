"""TransformerLens's HookedTransformer."""

import copy
import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from fwh_mi.backends import fused, lens
from fwh_mi.backends.protocol import Facts, Hook, Inputs, Model, Observer, Route
from fwh_mi.backends.replay import Fused
from fwh_mi.backends.sharing import Shared
from fwh_mi.backends.state import overriding
from fwh_mi.data.design import Reader


class Hooked:
    def __init__(self, model: Model) -> None:
        cfg, text = model.cfg, model.tokenizer is not None
        self.model, self.roots = model, [model]
        self.facts = Facts(
            *(cfg.model_name, cfg.n_layers, cfg.d_model, cfg.n_heads, cfg.d_head, cfg.n_ctx),
            reads_text=text,
            ignores_mean=text and str(cfg.normalization_type).startswith("LN"),
            pad=getattr(model.tokenizer, "pad_token_id", None),
            mlps=not cfg.attn_only,
        )

    def reader(self, fetch: bool = False) -> Reader:
        return lens.reader(self.model)

    def embedding(self) -> Float[Tensor, "vocab width"]:
        return self.model.embed.W_E

    def attached(self, hooks: Sequence[Hook]) -> AbstractContextManager[object]:
        return lens.attached(self.model, self.facts.layers, hooks)

    def watching(self, observe: Observer) -> AbstractContextManager[object]:
        # `generate` calls `forward` itself, so a hook on the module would not see it.
        forward = self.model.forward
        signature = inspect.signature(forward)

        @wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            with observe(self._inputs(signature.bind(*args, **kwargs).arguments)):
                return forward(*args, **kwargs)

        return overriding(self.model, "forward", watched)

    def forward(
        self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None
    ) -> Float[Tensor, "batch pos vocab"]:
        if mask is not None:
            return self.model(tokens, attention_mask=mask.long())
        # Told to pad on the left, the model would take a row's first tokens for padding.
        return self.model(tokens, padding_side="right" if self.facts.reads_text else None)

    def head(self, final: Float[Tensor, "n read d_model"]) -> Float[Tensor, "n read vocab"]:
        return type(self.model).forward(self.model, final, start_at_layer=self.facts.layers)

    def generate(self, tokens: Int[Tensor, "batch pos"], count: int) -> Int[Tensor, "batch longer"]:
        return lens.generate(self.model, tokens, count)

    def shortcuts(self) -> list[Route]:
        return [*([Fused(self.model)] if fused.is_plain(self.model) else []), Shared(self)]

    def mlps(self) -> list[nn.Module | None]:
        return [getattr(block, "mlp", None) for block in self.model.blocks]

    def prefill(
        self,
        tokens: Int[Tensor, "row pos"],
        mask: Bool[Tensor, "row pos"],
        depth: int,
        stream: Float[Tensor, "row pos d_model"],
    ) -> object:
        from transformer_lens import TransformerLensKeyValueCache

        cache = TransformerLensKeyValueCache.init_cache(self.model.cfg, tokens.device, len(tokens))
        options = {"past_kv_cache": cache, "stop_at_layer": self.facts.layers}
        self.model(stream, start_at_layer=depth, attention_mask=mask.long(), **options)
        cache.entries[:depth] = [None] * depth
        return cache

    def extend(
        self,
        cache: Model,
        rows: Int[Tensor, " n"],
        tokens: Int[Tensor, "n read"],
        mask: Bool[Tensor, "n seen"],
        depth: int,
        stream: Float[Tensor, "n read d_model"],
    ) -> None:
        chosen = copy.copy(cache)
        chosen.entries = [None] * depth + [
            type(entry)(entry.past_keys[rows], entry.past_values[rows])
            for entry in cache.entries[depth:]
        ]
        self.model(stream, start_at_layer=depth, attention_mask=mask.long(), past_kv_cache=chosen)

    def _inputs(self, given: dict[str, Any]) -> Inputs:
        """From the arguments of `forward`, with the mask that it will work out from them."""
        from transformer_lens.utilities import get_attention_mask

        model, source, mask = self.model, given["input"], given.get("attention_mask")
        cache, start = given.get("past_kv_cache"), given.get("start_at_layer")
        bos, side = given.get("prepend_bos"), given.get("padding_side")
        if start is not None:
            tokens, shape = given.get("tokens"), source.shape[:2]
        else:
            if isinstance(source, str | list):
                source, known = lens.padded(model, source, bos, side)
                mask = known if mask is None else mask
            tokens = torch.atleast_2d(source)
            shape = tokens.shape
            if mask is None and model.tokenizer is not None:
                side = side or model.tokenizer.padding_side
                bos = model.cfg.default_prepend_bos if bos is None else bos
                if side == "left" or cache is not None:
                    mask = get_attention_mask(model.tokenizer, tokens, bos, side)
            if mask is not None and cache is not None:
                mask = torch.cat([cache.previous_attention_mask.to(mask), mask], 1)
        past = (
            0
            if cache is None
            else cache[min(start or 0, len(cache.entries) - 1)].past_keys.shape[1]
        )
        whole = not start and given.get("stop_at_layer") is None
        return Inputs(
            tuple(shape), tokens, None if mask is None else mask.bool(), past, cache, whole
        )
