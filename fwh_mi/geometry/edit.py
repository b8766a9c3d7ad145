"""Edits of activations, as low-rank affine maps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.errors import InputError, require
from fwh_mi.geometry.angles import gram_schmidt
from fwh_mi.geometry.moments import Affine
from fwh_mi.geometry.subspace import Subspace

type Change = Callable[[Tensor], Tensor]
"""Activations to activations of the same shape. An `Edit` is one."""


@dataclass(frozen=True, eq=False)
class Edit:
    """The map `x + (x @ read + offset) @ write`, which can be called on activations.

    Without `read` it is a plain addition. With `rest`, that vector stands in for the first `x`.
    `offset` is [k], or [batch, n, k] to give each row and each of n positions its own.

        >>> Edit(write=torch.ones(1, 4), offset=torch.tensor([2.0]))(torch.zeros(4))
        tensor([2., 2., 2., 2.])
    """

    write: Float[Tensor, "k d"]
    offset: Float[Tensor, "*each k"]
    read: Float[Tensor, "d k"] | None = None
    rest: Float[Tensor, " d"] | None = None

    def __call__(self, activations: Float[Tensor, "*shape d"]) -> Float[Tensor, "*shape d"]:
        x = activations.to(torch.promote_types(activations.dtype, torch.float32))

        def like(tensor: Tensor) -> Tensor:
            return tensor.to(x.dtype).to(x.device)  # In one step, its gradient fails on MPS.

        move = like(self.offset) if self.read is None else x @ like(self.read) + like(self.offset)
        start = x if self.rest is None else like(self.rest)
        return (start + move @ like(self.write)).to(activations.dtype)

    @property
    def is_addition(self) -> bool:
        """Whether it adds one and the same vector to every activation."""
        return self.read is None and self.rest is None and self.offset.ndim == 1

    def affine(self) -> Affine:
        """The same map as one matrix and one bias, in float64."""
        require(self.offset.ndim == 1, "this edit differs by row, so it is not one affine map")
        write = self.write.double()
        weight = torch.eye(write.shape[1]).double() * (self.rest is None)
        if self.read is not None:
            weight = weight + self.read.double() @ write
        bias = self.offset.double() @ write
        return Affine(weight, bias if self.rest is None else bias + self.rest)


def replacement(subspace: Subspace, donor: Float[Tensor, "*each d"]) -> Edit:
    """Give the subspace the donor's coordinates."""
    basis, precise = subspace.basis, donor.to(torch.promote_types(donor.dtype, torch.float32))
    return Edit(basis.T, precise @ basis.to(precise.dtype).to(donor.device), -basis)


def ablation(subspace: Subspace) -> Edit:
    """Set the subspace to its mean."""
    return replacement(subspace, subspace.centre)


def isolation(subspace: Subspace) -> Edit:
    """Set everything but the subspace to the mean."""
    basis, mean = subspace.basis, subspace.centre
    return Edit(basis.T, -mean @ basis, basis, mean)


def orthogonalization(subspaces: Sequence[Subspace]) -> Edit:
    """Gram-Schmidt the subspaces, in order, and move each one's coordinates to its new frame."""
    old = torch.cat([member.basis for member in subspaces], 1)
    new = torch.cat(gram_schmidt([member.basis for member in subspaces]), 1)
    require(new.shape == old.shape, "the subspaces share a direction, so they cannot be parted")
    read = torch.linalg.pinv(old).T
    return Edit((new - old).T, -subspaces[0].centre @ read, read)


def steering(
    subspace: Subspace,
    value: Float[Tensor, "*each value"],
    absolute: bool = False,
    hold: Sequence[Subspace] = (),
) -> Edit:
    """Move the factor by `value` or, if `absolute`, to it. Held coordinates stay as they were."""
    units = subspace.units
    if units is None or (absolute and not units.centre.isfinite().all()):
        raise InputError(
            "this subspace has no units to steer in. study.calibrate adds them if the labels "
            "differ along it; pairs that face both ways need `orient` first"
        )
    require(
        value.shape[-1] == len(units.centre),
        f"this factor's values are lists of {len(units.centre)}; give one, or [batch, value]",
    )
    frame = torch.cat([member.basis for member in (subspace, *hold)], 1)
    write = torch.linalg.pinv(frame, rtol=1e-6)[: subspace.rank]
    require(
        torch.allclose(write @ frame, torch.eye(*(write @ frame).shape).double(), atol=1e-6),
        "the held subspaces share a direction with the steered one, so it cannot move alone",
    )
    if not absolute:
        return Edit(write, value.double() @ units.gain)
    goal = (value - units.centre) @ units.gain + subspace.centre @ subspace.basis
    return Edit(write, goal, -subspace.basis)
