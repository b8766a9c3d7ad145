"""Running many rows cheaply: each prefix once, no further than needed, and again from an edit.

Sites here are boundaries between blocks. A model that `fused` does not cover runs through its own
hook points, with the same results.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from fwh_mi.errors import require
from fwh_mi.hooks import fused
from fwh_mi.hooks.positions import Hook
from fwh_mi.hooks.reading import activations

BATCH_TOKENS, SIZE_STEP = 4096, 128


def blocks_before(site: str) -> int:
    match = re.fullmatch(r"blocks\.(\d+)\.hook_resid_(pre|post)", site)
    require(match, f"a study needs a blocks.N.hook_resid_pre or hook_resid_post site, not {site!r}")
    assert match is not None
    return int(match[1]) + (match[2] == "post")


class Prefixes(NamedTuple):
    node: Int[Tensor, "row pos"]  # The distinct prefix that ends here; arbitrary in padding.
    place: Int[Tensor, " node"]  # Where in the flattened tokens each one is found.

    @classmethod
    def of(cls, tokens: Int[Tensor, "row pos"], lengths: Int[Tensor, " row"]) -> "Prefixes":
        padded = tokens.masked_fill(torch.arange(tokens.shape[1]) >= lengths[:, None], -1)
        order = _dictionary_order(padded)
        ordered = padded[order]
        new = ordered >= 0
        new[1:] &= (ordered[1:] != ordered[:-1]).cumsum(1) > 0
        node = ((new.flatten().cumsum(0).view_as(new) - 1) * new).cummax(0).values
        place = order[:, None] * tokens.shape[1] + torch.arange(tokens.shape[1])
        return cls(node[order.argsort()], place[new])


def read_sites(
    model: Any, tokens: Int[Tensor, "row pos"], positions: Int[Tensor, "row read"], sites: list[str]
) -> dict[str, Float[Tensor, "row read d_model"]]:
    """Activations at `positions`, as float32 on the CPU, in batches of bounded size."""
    found = {site: torch.empty(*positions.shape, model.cfg.d_model) for site in sites}
    depths, plain = {site: blocks_before(site) for site in sites}, fused.is_plain(model)
    lengths = positions.amax(1) + 1
    for rows in _batches(tokens, lengths):
        batch, where = tokens[rows, : lengths[rows].max()], positions[rows]
        with torch.no_grad():
            if not plain:
                for site, values in activations(model, batch, sites, positions=where).items():
                    found[site][rows] = values.float().cpu()
                continue
            prefixes = Prefixes.of(batch, lengths[rows])
            for depth, (x, _) in enumerate(_stream(model, batch, prefixes, max(depths.values()))):
                for site in (site for site in sites if depths[site] == depth):
                    found[site][rows] = x[prefixes.node.gather(1, where)].cpu()
    return found


class Replay:
    """Rows that can be run on from an edit at their read positions, at `depth` blocks or deeper."""

    def __init__(
        self,
        model: Any,
        tokens: Int[Tensor, "row pos"],
        positions: Int[Tensor, "row read"],
        depth: int,
    ) -> None:
        self.model, self.device = model, next(model.parameters()).device
        self.tokens, self.positions = tokens[:, : positions.max() + 1], positions
        # If the reads end the row, all that comes before them can be computed once.
        self.fused = fused.is_plain(model) and bool((positions.diff() == 1).all())
        if self.fused and depth < model.cfg.n_layers:
            prefixes = Prefixes.of(self.tokens, positions[:, 0].clamp(min=1))
            with torch.no_grad():
                layers = enumerate(_stream(model, self.tokens, prefixes, model.cfg.n_layers))
                self._keys = {n - 1: qkv[:, 1:].clone() for n, (_, qkv) in layers if n > depth}
            self._node = prefixes.node

    def __call__(
        self, rows: Int[Tensor, " n"], clean: Float[Tensor, "n read d_model"], hook: Hook
    ) -> Float[Tensor, "n read d_model"]:
        """The last block's output under `hook`. `clean` is what its site holds with no edit."""
        site, edit = hook
        model, where = self.model, self.positions[rows].to(self.device)
        depth, last = blocks_before(site), model.cfg.n_layers
        if self.fused or depth == last:
            x = edit(clean.to(self.device), hook=model.hook_dict[site])
            assert x is not None
            for n in range(depth, last):
                x = fused.block(model.blocks[n], x, where, self._attend(n, rows, where))
            return x

        def at_reads(activation: Tensor, hook: Any) -> Tensor:
            index = where[..., None].expand(-1, -1, activation.shape[-1])
            edited = edit(activation.gather(1, index), hook=hook)
            assert edited is not None
            return activation.scatter(1, index, edited)

        end, tokens = f"blocks.{last - 1}.hook_resid_post", self.tokens[rows, : where.max() + 1]
        return activations(model, tokens, end, positions=where.cpu(), hooks=[(site, at_reads)])[end]

    def _attend(
        self, n: int, rows: Int[Tensor, " n"], where: Int[Tensor, "n read"]
    ) -> fused.Attend:
        def attend(qkv: Float[Tensor, "n read 3 head d_head"]) -> Float[Tensor, "n read width"]:
            earlier = self._keys[n][self._node[rows, : where.max() + 1]]
            inputs = torch.arange(len(rows), device=self.device)[:, None]
            k, v = earlier.index_put_((inputs, where), qkv[:, :, 1:]).permute(2, 0, 3, 1, 4)
            visible = torch.arange(k.shape[2], device=self.device) <= where[:, None, :, None]
            q, scale = qkv[:, :, 0].transpose(1, 2), fused.attention_scale(self.model)
            mixed = scaled_dot_product_attention(q, k, v, visible, scale=scale)
            return mixed.transpose(1, 2).flatten(2)

        return attend


def _stream(
    model: Any, tokens: Int[Tensor, "row pos"], prefixes: Prefixes, blocks: int
) -> Iterator[tuple[Float[Tensor, "node d_model"], Float[Tensor, "..."]]]:
    """The residual stream of each distinct prefix at each depth, and the last block's q, k, v."""
    device = next(model.parameters()).device
    node, place = prefixes.node.to(device), prefixes.place.to(device)
    # oneDNN keeps a kernel for each shape that it meets, so many sizes would eat memory.
    place = pad(place, (0, -len(place) % SIZE_STEP))
    positions, latest = place % tokens.shape[1], torch.empty(0)

    def attend(qkv: Tensor) -> Tensor:
        nonlocal latest
        latest = qkv
        return fused.attention(qkv[node], fused.attention_scale(model)).flatten(0, 1)[place]

    x = fused.embed(model, tokens.to(device).flatten()[place], positions)
    yield x, latest
    for layer in model.blocks[:blocks]:
        x = fused.block(layer, x, positions, attend)
        yield x, latest


def _batches(tokens: Int[Tensor, "row pos"], lengths: Int[Tensor, " row"]) -> Iterator[Tensor]:
    """Rows of like length together, and within those, rows that start alike."""
    order = _dictionary_order(tokens)
    size_class = (lengths[order].clamp(min=16).log2() * 2).ceil()
    for size in size_class.unique():
        rows = order[size_class == size]
        yield from rows.split(max(1, BATCH_TOKENS // int(lengths[rows].max())))


def _dictionary_order(tokens: Int[Tensor, "row pos"]) -> Int[Tensor, " row"]:
    return torch.from_numpy(np.lexsort(tokens.flip(1).T.numpy()))
