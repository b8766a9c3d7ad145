"""Principal angles between subspaces, and what chance would give."""

import math
from collections.abc import Sequence
from itertools import combinations

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.errors import require
from fwh_mi.geometry.subspace import Subspace, require_subspaces


def principal_cosines(a: Subspace, b: Subspace) -> Float[Tensor, " k"]:
    """The cosines of the principal angles between subspaces `a` and `b`, largest first."""
    require_subspaces(a, b)
    require(a.d_model == b.d_model, f"the subspaces have widths {a.d_model} and {b.d_model}")
    if a.fingerprint is not None and b.fingerprint is not None:
        require(
            a.fingerprint._replace(head=None).matches(b.fingerprint),
            f"the subspaces are of two models ({a.origin.model} and {b.origin.model}), whose axes "
            "need not correspond; to compare them on purpose, pass subspace.transferred()",
        )
    return torch.linalg.svdvals((a.basis.T @ b.basis).detach()).clamp(max=1)


def overlap(a: Subspace, b: Subspace) -> float:
    """The mean squared principal cosine of `a` and `b`: 0 if orthogonal, 1 if one holds the other.

    >>> overlap(study.encode()["tense"], study.decode()["tense"])
    """
    return float(principal_cosines(a, b).square().mean())


def angle(a: Subspace, b: Subspace) -> float:
    """In degrees: the angle whose squared cosine is the overlap."""
    return math.degrees(math.acos(min(1, overlap(a, b)) ** 0.5))


def overlap_matrix(subspaces: Sequence[Subspace]) -> Float[Tensor, "n n"]:
    matrix = torch.eye(len(subspaces), dtype=torch.float64)
    for i, j in combinations(range(len(subspaces)), 2):
        matrix[i, j] = matrix[j, i] = overlap(subspaces[i], subspaces[j])
    return matrix


def off_diagonal(matrix: Float[Tensor, "n n"]) -> Float[Tensor, " entry"]:
    return matrix[~torch.eye(len(matrix), dtype=torch.bool)]


def gram_schmidt(bases: Sequence[Float[Tensor, "d _k"]]) -> list[Float[Tensor, "d _left"]]:
    """Each basis with all the earlier ones projected out. A direction they hold wholly is lost."""
    done: list[Tensor] = []
    for basis in bases:
        earlier = torch.cat([basis[:, :0], *done], 1)
        left, singular, right = torch.linalg.svd(basis - earlier @ (earlier.T @ basis), False)
        kept = singular > 1e-6
        # The nearest orthonormal frame, so that an already orthogonal basis comes back as it was.
        done.append(left @ right if kept.all() else left[:, kept])
    return done


def share_a_direction(bases: Sequence[Float[Tensor, "d _k"]]) -> bool:
    return [q.shape for q in gram_schmidt(bases)] != [basis.shape for basis in bases]


def random_bases(
    spread: Float[Tensor, "d d"], rank: int, count: int, generator: torch.Generator
) -> Float[Tensor, "count d k"]:
    """Spans of Gaussian vectors with covariance `spread @ spread.T`."""
    noise = torch.randn(count, len(spread), rank, generator=generator, dtype=spread.dtype)
    # All the vectors as rows of one matrix, since one large product beats many thin ones.
    return torch.linalg.qr((noise.mT.flatten(0, 1) @ spread.T).unflatten(0, (count, rank)).mT).Q


def paired_overlap(a: Float[Tensor, "#n d j"], b: Float[Tensor, "n d k"]) -> Float[Tensor, " n"]:
    """`overlap` for stacks of orthonormal bases."""
    return (a.mT @ b).square().sum((1, 2)) / min(a.shape[2], b.shape[2])
