"""What tells one model from another, so that a subspace is used only on its own."""

from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

# The furthest that two unit vectors of one model lie apart. Loaders differ by under 1e-4.
SAME_EMBEDDING, SAME_ACTIVATIONS = 1e-2, 2e-3
ROUNDING_GAIN = 4  # Rounding the weights of pythia-160m moves its stream by 1.2 epsilons.


class Fingerprint(NamedTuple):
    """The activations are of a few fixed tokens, at unit length. A file of format 2 has none."""

    embedding: Float[Tensor, " n"]
    """The depth, and then a corner of the embedding at unit length."""
    stream: Float[Tensor, "token d_model"] | None = None
    """After the last block."""
    head: Float[Tensor, "token d_head"] | None = None
    """For a subspace of one head, since folding the value biases moves that head's output."""
    rounding: float = 0.0
    """The machine epsilon of the weights."""

    def matches(self, other: Fingerprint) -> bool:
        most = SAME_ACTIVATIONS + ROUNDING_GAIN * max(self.rounding, other.rounding)
        return (
            _near(self.embedding, other.embedding, SAME_EMBEDDING)
            and _near(self.stream, other.stream, most)
            and _near(self.head, other.head, most)
        )


def _near(a: Tensor | None, b: Tensor | None, most: float) -> bool:
    if a is None or b is None:
        return True
    return a.shape == b.shape and bool((a - b).norm(dim=-1).mean() < most)
