"""The stream of the rows that were read, so that an edit need not run the earlier blocks again."""

from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

KEPT_BYTES = 100e6


class Kept:
    """After `depth` blocks, for as many rows as there is room for. `ends` are their last tokens."""

    def __init__(self, depth: int) -> None:
        self.depth, self._room = depth, KEPT_BYTES
        self._rows: dict[bytes, tuple[Tensor, Tensor]] = {}

    def add(
        self,
        tokens: Int[Tensor, "row pos"],
        ends: Int[Tensor, " row"],
        node: Int[Tensor, "row pos"],
        stream: Float[Tensor, "node d_model"],
    ) -> None:
        self._room -= stream.nbytes
        if self._room >= 0:
            for key, nodes, end in zip(_keys(tokens, ends), node, ends.tolist(), strict=True):
                self._rows[key] = stream, nodes[: end + 1]

    def get(
        self, tokens: Int[Tensor, "row pos"], ends: Int[Tensor, " row"]
    ) -> Float[Tensor, "row _pos d_model"] | None:
        """None unless every row is there."""
        keys = _keys(tokens, ends)
        if not all(key in self._rows for key in keys):
            return None
        return pad_sequence(
            [stream[nodes] for stream, nodes in map(self._rows.__getitem__, keys)], True
        )


def _keys(tokens: Int[Tensor, "row pos"], ends: Int[Tensor, " row"]) -> list[bytes]:
    return [
        row[: end + 1].tobytes() for row, end in zip(tokens.numpy(), ends.tolist(), strict=True)
    ]
