"""How much of what can be learned a model has learned."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.special import entr

from fwh_mi.backends.products import affine
from fwh_mi.errors import require
from fwh_mi.toys.build import Network
from fwh_mi.toys.gradient import make_batch
from fwh_mi.worlds.world import World


class Gap(NamedTuple):
    """`1 - KL(Bayes || model) / (chance loss - Bayes loss)`, in total and for each marginal."""

    total: float
    per_factor: list[float]
    spread: float = math.nan
    """The effective number of dimensions in what the head reads: its spectrum's perplexity."""


class GapMeter:
    """Scores models, in float32, on one fixed sample of sequences."""

    def __init__(
        self, world: World, subtokens: Int[Tensor, "batch pos factor"], factored: bool
    ) -> None:
        self.codes, self.factored = world.codes, factored
        forecast = world.forecast(subtokens)
        self.marginals = torch.cat(forecast.marginals, -1).flatten(0, 1)
        batch = make_batch(world, subtokens, factored, sampled=False)
        self.tokens, self.left, self.right = batch.tokens, *(t.flatten(0, 1) for t in batch[1:])
        self.entropies = torch.stack([entr(m).sum(-1).mean() for m in forecast.marginals])
        self.learnable = self.codes.radix.double().log() - self.entropies
        self.chance_loss = float(self.codes.radix.double().log().sum())
        self.bayes_loss = float(sum(entr(part).sum(-1).mean() for part in forecast.parts))
        for name, nats in zip(world.names, self.learnable, strict=True):
            require(nats > 1e-7, f"{name} is uniform noise, with nothing to learn; change it")

    @torch.no_grad()
    def __call__(self, model: Network) -> Gap:
        head, joint_loss, predicted = model.unembed, 0.0, []
        batches = self.tokens.to(head.W_U.device).split(max(1, 512 // self.tokens.shape[1]))
        states = torch.cat([model.final_state(batch) for batch in batches]).flatten(0, 1)
        weight, bias = head.W_U.data, head.b_U.data
        if not self.factored:
            order = self.codes.ids_by_rank
            weight, bias, membership = weight.T[order].T, bias[order], self.codes.membership[order]
        # Few rows at a time, so that the logits stay in cache.
        for rows in torch.arange(len(states)).split(max(16, 2**19 // len(bias))):
            logits = affine(states[rows], weight, bias).cpu()
            if self.factored:
                predicted.append(self.codes.marginals(logits))
                continue
            left, right, logs = self.left[rows], self.right[rows], logits.log_softmax(-1)
            expected = left[:, None] @ logs.view(len(rows), left.shape[1], -1) @ right[..., None]
            joint_loss -= float(expected.double().sum()) / len(states)
            predicted.append(logs.exp_() @ membership)
        terms = -torch.xlogy(self.marginals, torch.cat(predicted).double()).mean(0)
        losses = torch.stack([part.sum() for part in terms.split(self.codes.alphabets)])
        excess = (float(losses.sum()) if self.factored else joint_loss) - self.bayes_loss
        per_factor = 1 - (losses - self.entropies) / self.learnable
        total = 1 - excess / (self.chance_loss - self.bayes_loss)
        return Gap(total, per_factor.tolist(), _spread(states.cpu()))


def _spread(states: Float[Tensor, "n d_model"]) -> float:
    variances = torch.linalg.eigvalsh(states.T.cov().double().nan_to_num()).clamp(min=0)
    return float(entr(variances / variances.sum()).sum().exp())
