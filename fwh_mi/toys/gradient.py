"""The cross-entropy gradient of one batch, against exact or sampled targets."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import one_hot, pad

from fwh_mi.toys.build import Network
from fwh_mi.toys.layers import Unembed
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
    model: Network,
    codes: Codebook,
    batch: Batch,
    scratch: Float[Tensor, "..."],
    among: Int[Tensor, " token"] | None = None,
) -> None:
    """Fill the empty or zero `.grad`s for the mean cross-entropy, working in `scratch`'s dtype.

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
            upstream = _joint_head(head, codes, state, left, right, scratch, among)
    state.backward(upstream)


def _joint_head(
    head: Unembed,
    codes: Codebook,
    state: Float[Tensor, "n d_model"],
    left: Float[Tensor, "n left"],
    right: Float[Tensor, "n right"],
    scratch: Float[Tensor, "..."],
    among: Int[Tensor, " token"] | None,
) -> Float[Tensor, "n d_model"]:
    """Fills the head's gradients, and gives the state's."""
    # Unscramble the small weight matrix, so that the large logits need not be.
    ids = (codes.ids_by_rank if among is None else codes.ids_by_rank[among]).to(state.device)
    inputs = pad(state, (0, 1), value=1).to(scratch)  # The bias is one more row of the weights.
    left, right, (n, width) = left.to(scratch), right.to(scratch), inputs.shape
    weight, error = scratch.resize_(width + n, len(ids)).split([width, n])
    torch.gather(head.W_U.to(scratch), 1, ids.expand(width - 1, -1), out=weight[:-1])
    weight[-1] = head.b_U[ids]
    torch.softmax(torch.mm(inputs, weight, out=error), -1, out=error)
    if among is None:
        error.unflatten(1, (left.shape[1], -1)).addcmul_(left[..., None], right[:, None], value=-1)
    else:
        among = among.to(state.device)
        target = left.index_select(1, among // right.shape[1])
        target *= right.index_select(1, among % right.shape[1])
        error.mul_(target.sum(1, keepdim=True)).sub_(target)
    count = error.numel() / codes.size
    upstream = (error @ weight[:-1].T).float() / count
    grad = torch.mm(inputs.T.contiguous(), error, out=weight).float().div_(count)
    for part, values in ((head.W_U, grad[:-1]), (head.b_U, grad[-1])):
        part.grad = torch.zeros_like(part) if part.grad is None else part.grad
        part.grad.scatter_(-1, ids.expand_as(values), values)
    return upstream
