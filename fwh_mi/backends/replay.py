"""The shortcut for a stock HookedTransformer: `fused` blocks, on the distinct prefixes alone."""

from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from fwh_mi.backends import fused
from fwh_mi.backends.kept import Kept
from fwh_mi.backends.prefixes import Prefixes, rows_at
from fwh_mi.backends.products import affine
from fwh_mi.backends.protocol import Model, Resume, Weigh
from fwh_mi.geometry.edit import Change
from fwh_mi.geometry.site import Site


class Fused:
    name = "fused blocks, each prefix once"

    def __init__(self, model: Model) -> None:
        self.model, self.device = model, model.embed.W_E.device
        self._kept: Kept | None = None

    def covers(self, site: Site) -> bool:
        return site.between_blocks

    def read(
        self, tokens: Int[Tensor, "row pos"], positions: Int[Tensor, "row read"], sites: list[Site]
    ) -> dict[Site, Float[Tensor, "row read _width"]]:
        tokens = tokens[:, : positions.max() + 1]
        prefixes = Prefixes.of(tokens, positions.amax(1) + 1)
        read = prefixes.node.gather(1, positions)
        last = max(site.depth for site in sites)
        wanted, among = read.unique(return_inverse=True)
        # The stream is whole only before the last block.
        kept = self._kept = self._kept or Kept(min(site.depth for site in sites) - 1)
        found: dict[Site, Tensor] = {}
        for n, x, _ in self._stream(tokens, prefixes, last, wanted):
            found |= {s: x[among if 0 < n == last else read] for s in sites if s.depth == n}
            if 0 < n == kept.depth < last and positions.shape[1] == 1:
                kept.add(tokens, positions[:, 0], prefixes.node, x)
        return found

    def prepare(
        self, tokens: Int[Tensor, "row pos"], positions: Int[Tensor, "row read"], depth: int
    ) -> Resume:
        model, tokens = self.model, tokens[:, : positions.max() + 1]
        prefixes, last = Prefixes.of(tokens, positions[:, 0]), model.cfg.n_layers
        kept, start = self._kept, None
        if kept and kept.depth <= depth and (x := kept.get(tokens, positions[:, -1])) is not None:
            start = kept.depth, x
        with torch.no_grad():
            layers = self._stream(tokens, prefixes, last, torch.arange(1), start)
            keys = {n - 1: qkv[:, 1:].clone() for n, _, qkv in layers if n > depth}

        def resume(rows: Tensor, site: Site, stream: Tensor, change: Change) -> Tensor:
            x, where = change(stream), positions[rows].to(self.device)
            for n in range(site.depth, last):
                earlier = rows_at(keys[n], prefixes.node[rows, : positions[rows].max() + 1])
                x = fused.block(model.blocks[n], x, where, self._attend(earlier, where))
            return x

        return resume

    def logits(
        self, final: Float[Tensor, "n read d_model"], columns: Int[Tensor, " out"] | None = None
    ) -> Float[Tensor, "n read out"]:
        head, chosen = self.model.unembed, slice(None) if columns is None else columns
        return affine(fused.norm(self.model.ln_final, final), head.W_U[:, chosen], head.b_U[chosen])

    def weighing(self, weights: Float[Tensor, "n read vocab"]) -> Weigh:
        """The logits are linear in the normed stream, so the weights go back to it once."""
        head, weights = self.model.unembed, weights.to(self.model.unembed.W_U)
        back, constant = affine(weights, head.W_U.T), weights @ head.b_U

        def weigh(final: Tensor, rows: Tensor | slice) -> Tensor:
            return (fused.norm(self.model.ln_final, final) * back[rows]).sum(-1) + constant[rows]

        return weigh

    def _attend(
        self, earlier: Float[Tensor, "n pos 2 head d_head"], where: Int[Tensor, "n read"]
    ) -> fused.Attend:
        def attend(qkv: Float[Tensor, "n read 3 head d_head"]) -> Float[Tensor, "n read width"]:
            inputs = torch.arange(len(qkv), device=self.device)[:, None]
            k, v = earlier.index_put_((inputs, where), qkv[:, :, 1:]).permute(2, 0, 3, 1, 4)
            visible = torch.arange(k.shape[2], device=self.device) <= where[:, None, :, None]
            q, scale = qkv[:, :, 0].transpose(1, 2), fused.attention_scale(self.model)
            mixed = scaled_dot_product_attention(q, k, v, visible, scale=scale)
            return mixed.transpose(1, 2).flatten(2)

        return attend

    def _stream(
        self,
        tokens: Int[Tensor, "row pos"],
        prefixes: Prefixes,
        blocks: int,
        wanted: Int[Tensor, " n"],
        start: tuple[int, Float[Tensor, "row pos d_model"]] | None = None,
    ) -> Iterator[tuple[int, Float[Tensor, "_node d_model"], Float[Tensor, "..."]]]:
        """Each depth from `start` on, each distinct prefix's stream, and the latest q, k and v.

        No later token needs the last block's output, so it is computed only for those `wanted`.
        """
        model, (node, place) = self.model, prefixes.ready(self.device)
        positions, latest = place % tokens.shape[1], torch.empty(0)

        def attend(qkv: Tensor) -> Tensor:
            nonlocal latest
            latest = qkv
            mixed = fused.attention(rows_at(qkv, node), fused.attention_scale(model))
            return rows_at(mixed.flatten(0, 1), place)

        if start is None:
            first, x = 0, fused.embed(model, tokens.to(self.device).flatten()[place], positions)
        else:
            first, x = start[0], start[1].flatten(0, 1)[place]
        yield first, x, latest
        for n, layer in enumerate(model.blocks[first:blocks], first + 1):
            x = fused.block(layer, x, positions, attend, wanted if n == blocks else slice(None))
            yield n, x, latest
