"""HookedTransformer, which TransformerLens had up to version 3."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
lazy from transformer_lens import TransformerLensKeyValueCache
lazy from transformer_lens.utilities import get_attention_mask

from fwh_mi.backends import lens
from fwh_mi.backends.native import Native
from fwh_mi.backends.protocol import Hook, Inputs, Model, Observer
from fwh_mi.backends.state import unwatched, watching


class Hooked(Native):
    def attached(self, hooks: Sequence[Hook]) -> AbstractContextManager[object]:
        return lens.attached(self.model, self.facts.layers, hooks)

    def watching(self, observe: Observer) -> AbstractContextManager[object]:
        return watching(self.model, lambda given: observe(self._inputs(given)))

    def forward(
        self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None
    ) -> Float[Tensor, "batch pos vocab"]:
        if mask is not None:
            return self.model(tokens, attention_mask=mask.long())
        # Told to pad on the left, the model would take a row's first tokens for padding.
        return self.model(tokens, padding_side="right" if self.facts.reads_text else None)

    def head(self, final: Float[Tensor, "n read d_model"]) -> Float[Tensor, "n read vocab"]:
        with unwatched():
            return self.model.forward(final, start_at_layer=self.facts.layers)

    def prefill(
        self,
        tokens: Int[Tensor, "row pos"],
        mask: Bool[Tensor, "row pos"],
        depth: int,
        stream: Float[Tensor, "row pos d_model"],
    ) -> object:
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
