"""Each factor's prediction, from the last block's output.

In a world it is the factor's next sub-token. In a language model it is the choice between the
axis's two answers or, for an axis with none, the whole next-token distribution.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.backends.runner import Runner

MOST_LOGITS = 2**22


class Predictions:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.design = runner, runner.design
        factors = self.design.factors.items()
        self.answers = {n: f.answers for n, f in factors if f.answers is not None}
        targets = {n: f.target for n, f in factors if f.target is not None}
        widths = {n: t.shape[-1] for n, t in targets.items()} or dict.fromkeys(self.answers, 2)
        self.names = list(widths)
        """The factors that have a prediction of their own, side by side in `marginals`."""
        sizes = torch.tensor(list(widths.values()), dtype=torch.long)
        self.owner = torch.eye(len(widths)).repeat_interleave(sizes, dim=0).double()

    def marginals(
        self, final: Float[Tensor, "n read d_model"], rows: Int[Tensor, " n"]
    ) -> Float[Tensor, "n read outcome"]:
        """Log-probabilities of the outcomes of every factor in `names`."""
        if self.design.marginals is not None:
            step = max(1, MOST_LOGITS // (final.shape[1] * len(self.runner.backend.embedding())))
            chances = [
                self.design.marginals(self.runner.logits(part)) for part in final.split(step)
            ]
            return torch.cat(chances).clamp(min=1e-30).log().cpu().double()
        if not self.answers:
            return torch.zeros(*final.shape[:2], 0).double()
        tokens = torch.cat([answers[rows] for answers in self.answers.values()], 1)
        used, place = tokens.unique(return_inverse=True)
        logits = self.runner.logits(final, used).cpu().double()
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
        return self.runner.logits(final).log_softmax(-1)


def divergence(
    p: Float[Tensor, "n read outcome"], q: Float[Tensor, "n read outcome"]
) -> Float[Tensor, " n"]:
    """KL(p || q) from log-probabilities, averaged over the positions read."""
    return torch.linalg.vecdot(p.exp(), p - q).mean(1).cpu().double()
