"""TransformerLens's TransformerBridge around a Hugging Face model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from jaxtyping import Int
from torch import Tensor

from fwh_mi.backends import lens
from fwh_mi.backends.hugging_face import HuggingFace
from fwh_mi.backends.protocol import Hook, Model, Observer
from fwh_mi.data.design import Reader


class Bridge(HuggingFace):
    def __init__(self, bridge: Model) -> None:
        super().__init__(bridge.original_model)
        self.bridge, self.roots = bridge, [bridge, self.model]
        pads = lens.pads(bridge) or self.facts.pads
        self.facts = self.facts._replace(name=bridge.cfg.model_name, pads=pads)

    def reader(self, fetch: bool = False) -> Reader:
        return lens.reader(self.bridge)._replace(context=self.facts.context)

    def generate(self, tokens: Int[Tensor, "batch pos"], count: int) -> Int[Tensor, "batch longer"]:
        return lens.generate(self.bridge, tokens, count)

    def watching(self, observe: Observer) -> AbstractContextManager[object]:  # type: ignore[override]
        return lens.watching_bridge(self.bridge, super().watching, observe)

    def _tapped(self, hooks: Sequence[Hook]) -> AbstractContextManager[object]:  # type: ignore[override]
        return lens.attached_to_bridge(self.bridge, self.facts.layers, hooks)
