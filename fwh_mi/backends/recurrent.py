"""The recurrent toy, `toys.lstm.HookedLSTM`. It offers no shortcut, and needs none."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from jaxtyping import Bool, Float, Int
from torch import Tensor

from fwh_mi.backends import lens
from fwh_mi.backends.protocol import Facts, Hook, Inputs, Model, Observer, Route
from fwh_mi.backends.state import overriding
from fwh_mi.data.design import Reader


class Recurrent:
    def __init__(self, model: Model) -> None:
        cfg = model.cfg
        self.model, self.roots = model, [model]
        self.facts = Facts(
            *(cfg.model_name, cfg.n_layers, cfg.d_model),
            heads=0,
            d_head=0,
            context=cfg.n_ctx,
            reads_text=False,
            ignores_mean=False,
            pad=None,
        )

    def reader(self, fetch: bool = False) -> Reader:
        return lens.reader(self.model)

    def embedding(self) -> Float[Tensor, "vocab width"]:
        return self.model.embed.W_E

    def attached(self, hooks: Sequence[Hook]) -> AbstractContextManager[object]:
        return lens.attached(self.model, self.facts.layers, hooks)

    def watching(self, observe: Observer) -> AbstractContextManager[object]:
        forward = self.model.forward

        def watched(tokens: Tensor) -> Tensor:
            with observe(Inputs((len(tokens), tokens.shape[1]), tokens, None, 0, None, whole=True)):
                return forward(tokens)

        return overriding(self.model, "forward", watched)

    def forward(
        self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None
    ) -> Float[Tensor, "batch pos vocab"]:
        """Padding can only follow a row, where a recurrent model never looks."""
        return self.model(tokens)

    def head(self, final: Float[Tensor, "n read d_model"]) -> Float[Tensor, "n read vocab"]:
        return self.model.unembed(self.model.ln_final(final))

    def shortcuts(self) -> list[Route]:
        return []
