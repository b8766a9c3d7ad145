"""The cross-entropy gradient of one batch, against exact or sampled targets."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import one_hot

from fwh_mi.backends.protocol import Model
from fwh_mi.worlds.codes import Codebook
from fwh_mi.worlds.world import World, kronecker


class Batch(NamedTuple):
    """A joint target is `kron(left, right)`. A factored one is `right`, its marginals in a row."""

    tokens: Int[Tensor, "batch pos"]
    left: Float[Tensor, "batch pos left"]
    right: Float[Tensor, "batch pos right"]


def make_batch(
    world: World, subtokens: Int[Tensor, "batch pos factor"], factored: bool, sampled: bool
) -> Batch:
    parts = [part.float() for part in world.forecast(subtokens).parts]
    if sampled:
        outcomes = world.outcomes(subtokens).unbind(-1)
        parts = [one_hot(x, p.shape[-1]).float() for x, p in zip(outcomes, parts, strict=True)]
    ones, tokens = torch.ones(*subtokens.shape[:2], 1), world.tokens(subtokens)[:, :-1]
    if factored:
        return Batch(tokens, ones, torch.cat(parts, -1))
    half = len(parts) // 2
    return Batch(tokens, kronecker([ones, *parts[:half]]), kronecker(parts[half:]))


@torch.enable_grad()
def backpropagate(
    model: Model,
    codes: Codebook,
    batch: Batch,
    scratch: Float[Tensor, "..."],
    among: Int[Tensor, " token"] | None = None,
) -> None:
    """Set every parameter's `.grad` for the mean cross-entropy, with products in `scratch`'s dtype.

    The gradient at the logits is prediction minus target, so the loss itself is never formed,
    nor is the joint target. The logits live in `scratch`, since fresh memory of that size is slow.

    With `among`, a joint head's loss is that of telling those tokens apart, given that the next is
    one of them. The true prediction is the best for any such set. They are given by their ranks.
    """
    device, dtype = batch.tokens.device, scratch.dtype
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        state = model.final_state(batch.tokens).flatten(0, 1)
    head, left, right = model.unembed, batch.left.flatten(0, 1), batch.right.flatten(0, 1)
    with torch.no_grad():
        if model.embed.factored:
            error = (codes.marginals(state @ head.W_U + head.b_U) - right) / len(state)
            head.W_U.grad, head.b_U.grad = state.T @ error, error.sum(0)
            upstream = error @ head.W_U.T
        else:
            # Unscramble the small weight matrix, so that the large logits need not be.
            whole = torch.cat([head.W_U.to(dtype), head.b_U[None].to(dtype)])
            ids = codes.ids_by_rank if among is None else codes.ids_by_rank[among]
            order = ids.to(device).expand(len(whole), -1)
            weight, left, right = whole.gather(1, order), left.to(dtype), right.to(dtype)
            inputs = torch.nn.functional.pad(state, (0, 1), value=1).to(dtype)
            error = torch.mm(inputs, weight, out=scratch.resize_(len(state), len(ids)))
            torch.softmax(error, -1, out=error)
            if among is None:
                grid = error.view(len(state), left.shape[-1], -1)
                grid.addcmul_(left[:, :, None], right[:, None], value=-1)
            else:
                among, width = among.to(device), right.shape[1]
                target = left.index_select(1, among // width)
                target *= right.index_select(1, among % width)
                error.mul_(target.sum(1, keepdim=True)).sub_(target)
            count = len(state) * len(ids) / codes.size
            upstream = (error @ weight.T)[:, :-1].float() / count
            grad = (
                whole.zero_().scatter_(1, order, inputs.T.contiguous() @ error).float().div_(count)
            )
            head.W_U.grad, head.b_U.grad = grad[:-1], grad[-1]
    state.backward(upstream)
