"""What tells one model from another, so that a subspace is used only on its own."""

from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

SAME = 0.01  # The furthest that two unit vectors of one model lie apart.
ROUNDING_GAIN = 16  # How many times its own size a rounding of the weights can grow in a pass.


class Fingerprint(NamedTuple):
    embedding: Float[Tensor, " n"]
    """The depth, and then a corner of the embedding at unit length."""
    activations: Float[Tensor, "token width"] | None = None
    """On a few fixed tokens, at unit length. A file of format 2 has none."""
    rounding: float = 0.0
    """The machine epsilon of the weights."""

    def matches(self, other: Fingerprint) -> bool:
        mine, theirs = self.embedding, other.embedding
        if mine.shape != theirs.shape or (mine - theirs).norm() >= SAME:
            return False
        if self.activations is None or other.activations is None:
            return True
        if self.activations.shape != other.activations.shape:
            return False
        most = SAME + ROUNDING_GAIN * abs(self.rounding - other.rounding)
        return bool((self.activations - other.activations).norm(dim=-1).mean() < most)
