"""How a dictionary of vectors, such as a sparse autoencoder's decoder, covers a subspace."""

import torch
from jaxtyping import Float
from torch import Tensor


def spanning(
    entries: Float[Tensor, "entry d"], basis: Float[Tensor, "d k"], share: float, most: int
) -> tuple[list[int], list[float]]:
    """Entries chosen greedily, and the share of the subspace that is spanned after each.

    `entries` have unit length. It stops at `share`, at `most` entries, or when none can add more.
    """
    inside, left = entries @ basis.to(entries), entries.square().sum(1)
    frame, chosen, spanned = entries[:0], list[int](), [0.0]
    while spanned[-1] < share and len(chosen) < most:
        # Both hold what is left of each entry once those chosen so far are projected out.
        gain, best = (inside.square().sum(1) / left).masked_fill(left < 1e-4, 0).max(0)
        if gain < 1e-6:
            break
        new = entries[best] - frame.T @ (frame @ entries[best])
        new, frame = new / new.norm(), torch.cat([frame, (new / new.norm())[None]])
        along = entries @ new
        inside, left = inside - along[:, None] * (new @ basis.to(new)), left - along**2
        chosen.append(int(best))
        spanned.append(spanned[-1] + float(gain) / basis.shape[1])
    return chosen, spanned[1:]
