"""The distinct prefixes of many rows. A causal model need compute each only once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

# With more distinct prefixes at once, an MLP's temporaries need fresh memory, which is slow.
BATCH_TOKENS, BATCH_PREFIXES, SIZE_STEP = 4096, 2560, 128


class Prefixes(NamedTuple):
    node: Int[Tensor, "row pos"]  # The distinct prefix that ends here; arbitrary in padding.
    place: Int[Tensor, " node"]  # Where in the flattened tokens each one is found.

    @classmethod
    def of(cls, tokens: Int[Tensor, "row pos"], lengths: Int[Tensor, " row"]) -> Prefixes:
        padded = tokens.masked_fill(torch.arange(tokens.shape[1]) >= lengths[:, None], -1)
        order = _dictionary_order(padded)
        ordered = padded[order]
        new = ordered >= 0
        new[1:] &= (ordered[1:] != ordered[:-1]).cumsum(1) > 0
        node = ((new.flatten().cumsum(0).view_as(new) - 1) * new).cummax(0).values
        place = order[:, None] * tokens.shape[1] + torch.arange(tokens.shape[1])
        return cls(node[order.argsort()], place[new])

    def ready(self, device: torch.device) -> Prefixes:
        """On the device, in one of few sizes: oneDNN keeps a kernel for each that it meets."""
        filled = pad(self.place, (0, -len(self.place) % SIZE_STEP), value=int(self.place[0]))
        return Prefixes(self.node.to(device), filled.to(device))


def distinct(
    tokens: Int[Tensor, "row pos"], positions: Int[Tensor, "row read"]
) -> Int[Tensor, " n"]:
    """Among the flattened positions, one for each distinct prefix."""
    prefixes = Prefixes.of(tokens, positions.amax(1) + 1)
    node = prefixes.node.gather(1, positions).flatten()
    last = torch.full((len(prefixes.place),), -1)
    last.scatter_reduce_(0, node, torch.arange(len(node)), "amax")
    return last[last >= 0]


def batches(tokens: Int[Tensor, "row pos"], lengths: Int[Tensor, " row"]) -> Iterator[Tensor]:
    """Rows of like length together, and within those, rows that start alike."""
    order = _dictionary_order(tokens)
    size_class = (lengths[order].clamp(min=16).log2() * 2).ceil()
    for size in size_class.unique():
        rows = order[size_class == size]
        new = len(Prefixes.of(tokens[rows], lengths[rows]).place) / len(rows)
        most = min(BATCH_TOKENS / int(lengths[rows].max()), BATCH_PREFIXES / new)
        yield from rows.split(max(1, int(most)))


def rows_at(x: Float[Tensor, "node *rest"], index: Int[Tensor, "..."]) -> Float[Tensor, "..."]:
    """`x[index]`, but several times sooner, since whole rows are copied."""
    return x.index_select(0, index.flatten().to(x.device)).unflatten(0, index.shape)


def _dictionary_order(tokens: Int[Tensor, "row pos"]) -> Int[Tensor, " row"]:
    return torch.from_numpy(np.lexsort(tokens.flip(1).T.numpy()))
