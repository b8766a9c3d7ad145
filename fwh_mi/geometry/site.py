"""A place in a model where activations are read or edited."""

import math
import re

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.errors import InputError, require, require_range

_SPELLING = re.compile(
    r"hook_embed|blocks\.(?P<layer>0|[1-9]\d*)\."
    r"(hook_(?P<kind>resid_(pre|mid|post)|attn_out|mlp_out)|attn\.hook_z\[(?P<head>0|[1-9]\d*)\])"
)


class Site(str):
    """A TransformerLens hook name, checked and parsed. It is still a string.

    The sites are `hook_embed`; `blocks.N.hook_` followed by `resid_pre`, `resid_mid`, `resid_post`,
    `attn_out` or `mlp_out`; and `blocks.N.attn.hook_z[H]`, the output of head H.

        >>> Site("blocks.9.attn.hook_z[3]").head
        3
    """

    layer: int
    kind: str
    head: int | None

    def __new__(cls, name: object) -> Site:
        match = _SPELLING.fullmatch(name) if isinstance(name, str) else None
        if match is None:
            raise InputError(
                f"unknown site {name!r}; use hook_embed, blocks.N.attn.hook_z[HEAD], or "
                "blocks.N.hook_ followed by resid_pre, resid_mid, resid_post, attn_out or mlp_out"
            )
        site = super().__new__(cls, name)
        site.layer = int(match["layer"] or 0)
        site.head = None if match["head"] is None else int(match["head"])
        site.kind = match["kind"] or ("embed" if site.head is None else "z")
        return site

    @classmethod
    def after(cls, blocks: int) -> Site:
        """The residual stream once this many blocks have run."""
        return cls(f"blocks.{blocks - 1}.hook_resid_post" if blocks else "blocks.0.hook_resid_pre")

    @classmethod
    def chosen(
        cls, layers: int, layer: int | None, site: str | None, default: int | None = None
    ) -> Site:
        """From a user's layer or site, or else the `default` layer, or else the last."""
        require(layer is None or site is None, "give a layer or a site, not both")
        layer = next(n for n in (layer, default, layers - 1) if n is not None)
        require_range("layer", layer, 0, layers - 1)
        return cls(site) if site else cls.after(layer + 1)

    @property
    def hook(self) -> str:
        """The name of the hook point. All the heads of a block share one."""
        return self.partition("[")[0]

    @property
    def depth(self) -> int:
        """How many blocks have finished before this site."""
        return self.layer + (self.kind == "resid_post")

    @property
    def between_blocks(self) -> bool:
        """Whether it is the residual stream, before or after a block."""
        return self.kind in ("resid_pre", "resid_post")

    @property
    def in_stream(self) -> bool:
        """Whether it is the residual stream itself, and not something added to it."""
        return self.kind.startswith("resid")

    @property
    def centrable(self) -> bool:
        """Whether a later LayerNorm would remove the mean of a vector here."""
        return self.head is None

    @property
    def sink_ratio(self) -> float:
        """How many times the usual norm marks an attention sink here.

        Ordinary tokens keep within twice the stream's median, and sinks are at 4 to 200 times it.
        What a block adds varies far more by token, and a head or an embedding holds no sink.
        """
        return 3 if self.in_stream else 20 if self.kind.endswith("_out") else math.inf

    def take(self, activation: Float[Tensor, "batch pos ..."]) -> Float[Tensor, "batch pos width"]:
        """This site's part of what its hook point holds."""
        return activation if self.head is None else activation[:, :, self.head]

    def put(
        self, activation: Float[Tensor, "batch pos *rest"], part: Float[Tensor, "batch pos width"]
    ) -> Float[Tensor, "batch pos *rest"]:
        """What the hook point holds, with this site's part replaced."""
        if self.head is None:
            return part
        return torch.select_scatter(activation, part, 2, self.head)
