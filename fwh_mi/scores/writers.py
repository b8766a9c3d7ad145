"""Which heads and MLPs put a factor into its subspace."""

import math
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.backends.inspection import has_site
from fwh_mi.backends.plain import collect
from fwh_mi.backends.runner import Runner
from fwh_mi.backends.state import device_of, measuring, require_gradients
from fwh_mi.errors import require
from fwh_mi.geometry.site import Site
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.scores.batch import Pairs, has_target
from fwh_mi.scores.patching import read_some, whole_patches

CONFIRMING_PAIRS = 32
TOLERANCE = 1e-2  # A stream that is no sum misses by far more.


class Writer(NamedTuple):
    name: str
    layer: int  # -1 for the embedding.
    site: Site
    share: float
    swap: float = math.nan


def writers(runner: Runner, subspace: Subspace, pairs: Pairs, confirm: int) -> list[Writer]:
    """Each part's share of the change in the subspace from base to donor, largest first.

    The stream is the sum of the parts' outputs, so the shares sum to 1. The `confirm` largest are
    also patched from the donor, with all that follows from that.
    """
    backend, design, site, basis = runner.backend, runner.design, subspace.site, subspace.basis
    require(
        site.between_blocks and backend.facts.heads,
        "writers needs a transformer, and a study at hook_resid_pre or hook_resid_post",
    )
    parts = {Site.after(0): ("embedding", -1)}
    for n in range(site.depth):
        parts |= {Site(f"blocks.{n}.hook_attn_out"): (f"attention {n}", n)}
        parts |= {Site(f"blocks.{n}.hook_mlp_out"): (f"MLP {n}", n)} if backend.facts.mlps else {}
    heads = _heads(runner, site.depth, basis)
    sites = list(dict.fromkeys([site, *parts, *heads]))
    runner, moves = Runner(backend, design, sites), {}
    for held in read_some(runner, design, torch.cat(pairs), sites):
        change = (held.raw(pairs.donor) - held.raw(pairs.base)).double()
        moves[held.site] = change @ heads.get(held.site, basis)
    whole = moves[site]
    require(
        (sum(moves[part] for part in parts) - whole).norm() <= TOLERANCE * whole.norm(),
        "this model's stream is not the plain sum of its heads' and MLPs' outputs, so it has no "
        "shares; patching_map or trace shows where the factor is carried",
    )
    for n in range(site.depth):
        own = [head for head in heads if head.layer == n]
        attention = Site(f"blocks.{n}.hook_attn_out")
        # Where a norm follows the heads, they have no separate shares, and stay as one row.
        left = sum(moves[head] for head in own) - moves[attention]
        if own and left.norm() <= TOLERANCE * moves[attention].norm():
            del parts[attention]
            parts |= {head: (f"head {n}.{head.head}", n) for head in own}
    total = whole.square().sum()
    found = [Writer(*parts[p], p, float((moves[p] * whole).sum() / total)) for p in parts]
    found.sort(key=lambda writer: -writer.share)
    name, few = str(subspace.origin.factor), Pairs(*(rows[:CONFIRMING_PAIRS] for rows in pairs))
    if confirm and has_target(design, name):
        patches = whole_patches(runner, design, name, few, [w.site for w in found[:confirm]])
        for n, (bench, held, trial) in enumerate(patches):
            found[n] = found[n]._replace(swap=bench.run(held, [trial])[0].swap)
    return found


@torch.enable_grad()
def _heads(
    runner: Runner, depth: int, basis: Float[Tensor, "d k"]
) -> dict[Site, Float[Tensor, "d_head k"]]:
    """From each head's output to the subspace's coordinates.

    The map is linear, so it is its own gradient, and no model's weights need be known by name.
    """
    backend, maps = runner.backend, {}
    require_gradients(backend)
    run = partial(backend.forward, runner.design.tokens[:1, :1].to(device_of(backend)))
    mixed: list[Tensor] = []
    layers = [n for n in range(depth) if has_site(backend, f"blocks.{n}.attn.hook_z")]
    outputs = [Site(f"blocks.{n}.hook_attn_out") for n in layers]

    def leaf(z: Tensor, hook: object) -> Tensor:
        mixed.append(z.detach().requires_grad_())
        return mixed[-1]

    with measuring(backend):
        hooks = [(f"blocks.{n}.attn.hook_z", leaf) for n in layers]
        found = collect(backend, run, outputs, hooks) if layers else {}
        for n, z, output in zip(layers, mixed, outputs, strict=True):
            coordinates = found[output][0, 0] @ basis.to(z)
            slopes = [torch.autograd.grad(c, z, retain_graph=True)[0][0, 0] for c in coordinates]
            for head, weights in enumerate(torch.stack(slopes, -1).cpu().double()):
                maps[Site(f"blocks.{n}.attn.hook_z[{head}]")] = weights
    return maps
