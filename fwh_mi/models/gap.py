"""How much of what can be learned a model has learned."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor
from torch.special import entr

from fwh_mi.errors import require
from fwh_mi.hooks import fused
from fwh_mi.worlds.world import World, kronecker


class Gap(NamedTuple):
    """`1 - KL(Bayes || model) / (chance loss - Bayes loss)`, in total and for each marginal."""

    total: float
    per_factor: list[float]


class GapMeter:
    """Scores models, in float32, on one fixed sample of sequences."""

    def __init__(self, world: World, subtokens: Int[Tensor, "batch pos factor"]) -> None:
        self.codes, self.tokens = world.codes, world.tokens(subtokens)[:, :-1]
        forecast = world.forecast(subtokens)
        self.parts = [part.float() for part in forecast.parts]
        self.marginals = torch.cat(forecast.marginals, -1)
        self.entropies = torch.stack([entr(m).sum(-1).mean() for m in forecast.marginals])
        self.learnable = self.codes.radix.double().log() - self.entropies
        self.chance_loss = float(self.codes.radix.double().log().sum())
        self.bayes_loss = float(sum(entr(part).sum(-1).mean() for part in forecast.parts))
        for name, nats in zip(world.names, self.learnable, strict=True):
            require(nats > 1e-7, f"{name} is uniform noise, with nothing to learn; change it")

    @torch.no_grad()
    def __call__(self, model: Any) -> Gap:
        head, joint_loss = model.unembed, 0.0
        predicted = []
        rows = max(1, min(1024, 2**21 // len(head.b_U)) // self.tokens.shape[1])
        for chunk in torch.arange(len(self.tokens)).split(rows):
            state = fused.final_state(model, self.tokens[chunk].to(head.W_U.device))
            logits = (state @ head.W_U + head.b_U).cpu()
            predicted.append(self.codes.marginals(logits))
            if logits.shape[-1] != self.marginals.shape[-1]:
                logits = logits[..., self.codes.ids_by_rank]
                target = kronecker([part[chunk] for part in self.parts])
                losses = logits.logsumexp(-1) - torch.linalg.vecdot(target, logits)
                joint_loss += float(losses.double().sum()) / self.tokens.numel()
        terms = -torch.xlogy(self.marginals, torch.cat(predicted).double()).mean((0, 1))
        losses = torch.stack([part.sum() for part in terms.split(self.codes.alphabets)])
        excess = (joint_loss or float(losses.sum())) - self.bayes_loss
        per_factor = 1 - (losses - self.entropies) / self.learnable
        return Gap(1 - excess / (self.chance_loss - self.bayes_loss), per_factor.tolist())
