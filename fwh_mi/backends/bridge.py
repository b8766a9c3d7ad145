"""TransformerLens's TransformerBridge: a Hugging Face model with hook points inside."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

from jaxtyping import Int
from torch import Tensor

from fwh_mi.backends import lens
from fwh_mi.backends.hugging_face import HuggingFace
from fwh_mi.backends.protocol import Hook, Inputs, Model, Observer
from fwh_mi.backends.state import overriding
from fwh_mi.data.design import Reader


class Bridge(HuggingFace):
    def __init__(self, bridge: Model) -> None:
        super().__init__(bridge.original_model)
        self.bridge, self.roots = bridge, [bridge, self.model]
        pad = getattr(bridge.tokenizer, "pad_token_id", self.facts.pad)
        self.facts = self.facts._replace(name=bridge.cfg.model_name, pad=pad)

    def reader(self, fetch: bool = False) -> Reader:
        return lens.reader(self.bridge)._replace(context=self.facts.context)

    def attached(self, hooks: Sequence[Hook]) -> AbstractContextManager[object]:  # type: ignore[override]
        return lens.attached(self.bridge, self.facts.layers, hooks)

    def generate(self, tokens: Int[Tensor, "batch pos"], count: int) -> Int[Tensor, "batch longer"]:
        return lens.generate(self.bridge, tokens, count)

    @contextmanager
    def watching(self, observe: Observer) -> Iterator[None]:
        """The bridge pads texts on the right without a mask, so their lengths are noted first."""
        forward = self.bridge.forward
        masks: list[Tensor | None] = []

        @wraps(forward)
        def watched(input: Any, *args: Any, **kwargs: Any) -> Any:
            options = kwargs.get("prepend_bos"), kwargs.get("padding_side")
            texts = isinstance(input, str | list)
            masks.append(lens.padded(self.bridge, input, *options)[1] if texts else None)
            try:
                return forward(input, *args, **kwargs)
            finally:
                masks.pop()

        def with_lengths(inputs: Inputs) -> AbstractContextManager[None]:
            unmasked = masks and inputs.mask is None and inputs.past == 0
            return observe(inputs._replace(mask=masks[-1]) if unmasked else inputs)

        with overriding(self.bridge, "forward", watched), super().watching(with_lengths):
            yield
