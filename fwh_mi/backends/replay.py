"""The shortcut for a stock HookedTransformer: `fused` blocks, on the distinct prefixes alone."""

from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from fwh_mi.backends import fused
from fwh_mi.backends.prefixes import Prefixes
from fwh_mi.backends.products import affine
from fwh_mi.backends.protocol import Model, Resume
from fwh_mi.geometry.edit import Change
from fwh_mi.geometry.site import Site


class Fused:
    name = "fused blocks, each prefix once"

    def __init__(self, model: Model) -> None:
        self.model, self.device = model, model.embed.W_E.device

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
        return {
            site: x[among if 0 < n == last else read]
            for n, (x, _) in enumerate(self._stream(tokens, prefixes, last, wanted))
            for site in sites
            if site.depth == n
        }

    def prepare(
        self, tokens: Int[Tensor, "row pos"], positions: Int[Tensor, "row read"], depth: int
    ) -> Resume:
        model, tokens = self.model, tokens[:, : positions.max() + 1]
        prefixes, last = Prefixes.of(tokens, positions[:, 0]), model.cfg.n_layers
        with torch.no_grad():
            layers = enumerate(self._stream(tokens, prefixes, last, torch.arange(1)))
            keys = {n - 1: qkv[:, 1:].clone() for n, (_, qkv) in layers if n > depth}

        def resume(rows: Tensor, site: Site, stream: Tensor, change: Change) -> Tensor:
            x, where = change(stream), positions[rows].to(self.device)
            for n in range(site.depth, last):
                earlier = keys[n][prefixes.node[rows, : positions[rows].max() + 1]]
                x = fused.block(model.blocks[n], x, where, self._attend(earlier, where))
            return x

        return resume

    def logits(
        self, final: Float[Tensor, "n read d_model"], columns: Int[Tensor, " out"] | None = None
    ) -> Float[Tensor, "n read out"]:
        head, chosen = self.model.unembed, slice(None) if columns is None else columns
        return affine(fused.norm(self.model.ln_final, final), head.W_U[:, chosen], head.b_U[chosen])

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
    ) -> Iterator[tuple[Float[Tensor, "_node d_model"], Float[Tensor, "..."]]]:
        """The stream of each distinct prefix at each depth, and the latest q, k and v.

        No later token needs the last block's output, so it is computed only for those `wanted`.
        """
        model, (node, place) = self.model, prefixes.ready(self.device)
        positions, latest = place % tokens.shape[1], torch.empty(0)

        def attend(qkv: Tensor) -> Tensor:
            nonlocal latest
            latest = qkv
            return fused.attention(qkv[node], fused.attention_scale(model)).flatten(0, 1)[place]

        x = fused.embed(model, tokens.to(self.device).flatten()[place], positions)
        yield x, latest
        for n, layer in enumerate(model.blocks[:blocks], 1):
            x = fused.block(layer, x, positions, attend, wanted if n == blocks else slice(None))
            yield x, latest
