"""Each factor's prediction, read from the model's last residual stream.

In a world it is the factor's next sub-token. In a language model it is the choice between the
axis's two answers or, for an axis with none, the whole next-token distribution.
"""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.design import Design
from fwh_mi.errors import require
from fwh_mi.hooks import activations, fused
from fwh_mi.hooks.reading import evaluating

MOST_LOGITS = 2**22


class Outputs:
    def __init__(self, model: Any, design: Design) -> None:
        self.model, self.design = model, design
        self.weight, self.bias = model.unembed.W_U.detach(), model.unembed.b_U.detach()
        self.cap = getattr(model.cfg, "output_logits_soft_cap", None) or 0
        self.answers = {n: f.answers for n, f in design.factors.items() if f.answers is not None}
        targets = {n: f.target for n, f in design.factors.items() if f.target is not None}
        widths = {n: t.shape[-1] for n, t in targets.items()} or dict.fromkeys(self.answers, 2)
        self.names = list(widths)
        """The factors that have a prediction of their own, side by side in `marginals`."""
        sizes = torch.tensor(list(widths.values()), dtype=torch.long)
        self.owner = torch.eye(len(widths)).repeat_interleave(sizes, dim=0).double()
        if not fused.is_plain(model):
            self._check_against_model()

    def marginals(
        self, final: Float[Tensor, "n read d_model"], rows: Int[Tensor, " n"]
    ) -> Float[Tensor, "n read outcome"]:
        """Log-probabilities of the outcomes of every factor in `names`."""
        if self.design.marginals is not None:
            step = max(1, MOST_LOGITS // (final.shape[1] * len(self.bias)))
            chances = [self.design.marginals(self._logits(part)) for part in final.split(step)]
            return torch.cat(chances).clamp(min=1e-30).log().cpu().double()
        if not self.answers:
            return torch.zeros(*final.shape[:2], 0).double()
        tokens = torch.cat([answers[rows] for answers in self.answers.values()], 1)
        used, place = tokens.unique(return_inverse=True)
        logits = self._logits(final, used).cpu().double()
        logits = logits.gather(-1, place[:, None].expand(-1, final.shape[1], -1))
        return logits.unflatten(-1, (-1, 2)).log_softmax(-1).flatten(-2)

    def own(
        self,
        name: str,
        final: Float[Tensor, "n read d_model"],
        marginals: Float[Tensor, "n read outcome"],
    ) -> Float[Tensor, "n read own"]:
        if name not in self.names:
            return self.vocabulary(final)
        return marginals[..., self.owner[:, self.names.index(name)] == 1]

    def vocabulary(self, final: Float[Tensor, "n read d_model"]) -> Float[Tensor, "n read vocab"]:
        return self._logits(final).log_softmax(-1)

    def _logits(
        self, final: Float[Tensor, "n read d_model"], tokens: Int[Tensor, " out"] | None = None
    ) -> Float[Tensor, "n read out"]:
        """Without `model.unembed`, which copies its whole matrix at every call."""
        state = final.to(self.weight)
        if self.model.cfg.normalization_type:
            state = self.model.ln_final(state)
        chosen = slice(None) if tokens is None else tokens
        logits = fused.affine(state, self.weight[:, chosen], self.bias[chosen]).float()
        return self.cap * (logits / self.cap).tanh() if self.cap > 0 else logits

    @torch.no_grad()
    def _check_against_model(self) -> None:
        tokens = self.design.tokens[:1, :2].to(self.weight.device)
        end = f"blocks.{self.model.cfg.n_layers - 1}.hook_resid_post"
        ours = self.vocabulary(activations(self.model, tokens, end)[end])
        with evaluating(self.model):
            theirs = self.model(tokens).float().log_softmax(-1)
        require(
            divergence(theirs, ours).max() < 0.05,
            "this model's logits are not its last residual stream normalised and unembedded, "
            "so interventions cannot be scored on it",
        )


def divergence(
    p: Float[Tensor, "n read outcome"], q: Float[Tensor, "n read outcome"]
) -> Float[Tensor, " n"]:
    """KL(p || q) from log-probabilities, averaged over the positions read."""
    return torch.linalg.vecdot(p.exp(), p - q).mean(1).cpu().double()
