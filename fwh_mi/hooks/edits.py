"""Hooks that edit one subspace of the activations.

Each returns a new tensor in the activation's dtype and on its device, and passes gradients.
`positions` are columns of the batch of tokens, from 0. By default every position is edited.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.errors import InputError, require, require_type
from fwh_mi.geometry.angles import gram_schmidt
from fwh_mi.geometry.subspace import Subspace, as_float64, require_subspaces
from fwh_mi.hooks.positions import Cursor, Hook, Positions, position_table

Subspaces = Subspace | Iterable[Subspace] | Mapping[str, Subspace]


def ablate(
    subspace: Subspace,
    to: Literal["mean", "zero", "resample"] | None = None,
    *,
    pool: Float[Tensor, "... d_model"] | None = None,
    positions: Positions = None,
    seed: int = 0,
) -> Hook:
    """Erase the subspace: set it to its mean, to zero, or to that of a draw from `pool`.

    The default is the mean, or zero for a subspace that has none.
    """
    require_subspaces(subspace)
    require(to in (None, "mean", "zero", "resample"), "`to` must be mean, zero or resample")
    require((to == "resample") == (pool is not None), 'to="resample" and `pool` go together')
    require(to != "mean" or subspace.mean is not None, "this subspace has no mean to ablate to")
    if pool is None:
        rest = _mean(subspace) * (to != "zero")
        return _edit([subspace], lambda x, _: x + _part(rest.to(x) - x, subspace), positions)
    subspace.check_stream(pool)
    rows = pool.reshape(-1, subspace.d_model)
    # One draw a position, for every row alike, so that batching and caching change nothing.
    draws = torch.randint(len(rows), (2**16,), generator=torch.Generator().manual_seed(seed))

    def resample(x: Tensor, slot: Tensor) -> Tensor:
        return x + _part(rows[draws[slot.cpu() % len(draws)]].to(x) - x, subspace)

    return _edit([subspace], resample, positions, needs_slots=True)


def keep(subspace: Subspace, *, positions: Positions = None) -> Hook:
    """Erase everything but the subspace, to the mean."""
    require_subspaces(subspace)
    mean = _mean(subspace)
    return _edit([subspace], lambda x, _: mean.to(x) + _part(x - mean.to(x), subspace), positions)


def patch(subspace: Subspace, donor: Float[Tensor, "..."], *, positions: Positions = None) -> Hook:
    """Give the subspace the donor's coordinates.

    `donor` is one vector for all the positions edited, or [batch, n, d_model] with one for each of
    `positions`, which then default to the first n.
    """
    require_subspaces(subspace)
    require_type(donor, Tensor, "a tensor as the donor, such as activations(...)[site]")
    require(donor.ndim in (1, 3), "donor must be [d_model] or [batch, positions, d_model]")
    subspace.check_stream(donor)
    if donor.ndim == 1:
        return _edit([subspace], lambda x, _: x + _part(donor.to(x) - x, subspace), positions)
    table = position_table(torch.arange(donor.shape[1]) if positions is None else positions)
    require(
        table.shape[1] == donor.shape[1],
        f"the donor has {donor.shape[1]} positions and `positions` names {table.shape[1]}; "
        "capture the donor at those positions",
    )

    def change(x: Tensor, slot: Tensor) -> Tensor:
        require(len(donor) in (1, len(x)), f"the donor has {len(donor)} rows, the batch {len(x)}")
        require(
            positions is not None or donor.shape[1] > 1 or x.shape[1] == 1,
            "the donor holds one position; say where it goes, with `positions`",
        )
        rows = torch.arange(len(donor), device=x.device)[:, None]
        return x + _part(donor.to(x)[rows, slot] - x, subspace)

    return _edit([subspace], change, table)


def orthogonalize(subspaces: Subspaces, *, positions: Positions = None) -> Hook:
    """Gram-Schmidt the subspaces, in order, and move each one's coordinates to its new frame."""
    members = _listed(subspaces)
    require(members, "orthogonalize needs at least one subspace")
    old = torch.cat([member.basis for member in members], 1)
    new = torch.cat(gram_schmidt([member.basis for member in members]), 1)
    require(new.shape == old.shape, "the subspaces share a direction, so they cannot be parted")
    read, mean = torch.linalg.pinv(old).T, _mean(members[0])
    return _edit(
        members, lambda x, _: x + (x - mean.to(x)) @ read.to(x) @ (new - old).T.to(x), positions
    )


def steer(
    subspace: Subspace,
    by: Any = None,
    *,
    to: Any = None,
    hold: Subspaces = (),
    positions: Positions = None,
) -> Hook:
    """Move the factor `by` a change in its value, or set it `to` a value.

    For pairs, side a is 0 and side b is 1, so the default `by=1` goes from one to the other. For a
    world a value is a belief. A [batch, value] table gives each row its own. The coordinates of
    the subspaces in `hold` stay as they were.
    """
    require_subspaces(subspace)
    require(by is None or to is None, "give `by` or `to`, not both")
    units = subspace.units
    if units is None or (to is not None and not units.centre.isfinite().all()):
        raise InputError(
            "this subspace has no units; pass it through study.calibrate or, if its pairs face "
            "both ways, read them with `orient`"
        )
    value = torch.atleast_1d(as_float64(to if to is not None else 1 if by is None else by, "value"))
    require(
        value.shape[-1] == len(units.centre),
        f"this factor's values are lists of {len(units.centre)}; give one, or [batch, value]",
    )
    value = value[:, None] if value.ndim == 2 else value

    others = [s for s in _listed(hold) if not torch.equal(s.basis, subspace.basis)]
    frame = torch.cat([member.basis for member in (subspace, *others)], 1)
    write = torch.linalg.pinv(frame, rtol=1e-6)[: subspace.rank]
    require(
        torch.allclose(write @ frame, torch.eye(*(write @ frame).shape).double(), atol=1e-6),
        "the held subspaces share a direction with the steered one, so it cannot move alone",
    )

    def change(x: Tensor, _: Tensor) -> Tensor:
        rows = len(value) if value.ndim > 1 else 1
        require(rows in (1, len(x)), f"there are {rows} values for a batch of {len(x)}")
        if to is None:
            return x + (value @ units.gain @ write).to(x)
        goal = (value - units.centre) @ units.gain + _mean(subspace) @ subspace.basis
        return x + (goal.to(x) - x @ subspace.basis.to(x)) @ write.to(x)

    return _edit([subspace, *others], change, positions)


def _edit(
    subspaces: list[Subspace],
    change: Callable[[Tensor, Tensor], Tensor],
    positions: Positions,
    needs_slots: bool = False,
) -> Hook:
    """`change(x, slot)` edits all of x; `slot` is each token's place in `positions`."""
    site = subspaces[0].site
    require(all(other.site == site for other in subspaces), "the subspaces are at different sites")
    table = None if positions is None else position_table(positions)
    require(
        table is None or table.min() >= 0,
        "positions count from 0, since -1 would move as text is generated; use length - 1",
    )
    cursor = Cursor()

    def function(activation: Float[Tensor, "batch pos d_model"], hook: Any) -> Tensor:
        require(
            not site.endswith("resid_mid") or getattr(hook, "name", site) == site,
            "on TransformerBridge an edit at resid_mid misses the stream; use resid_post",
        )
        for subspace in subspaces:
            subspace.check_stream(activation)
        x = activation.to(torch.promote_types(activation.dtype, torch.float32))
        start = cursor.advance(x) if needs_slots or table is not None else 0
        here = torch.arange(start, start + x.shape[1], device=x.device)
        if table is None:
            return change(x, here[None]).to(activation.dtype)
        require(len(table) in (1, len(x)), f"positions has {len(table)} rows, the batch {len(x)}")
        chosen, slot = (here[None, :, None] == table.to(x.device)[:, None]).max(-1)
        return torch.where(chosen[..., None], change(x, slot).to(activation.dtype), activation)

    return site, function


def _part(x: Float[Tensor, "*shape d"], subspace: Subspace) -> Float[Tensor, "*shape d"]:
    basis = subspace.basis.to(x.dtype).to(x.device)  # In one step, its gradient fails on MPS.
    return x @ basis @ basis.T


def _mean(subspace: Subspace) -> Float[Tensor, " d_model"]:
    return torch.zeros(subspace.d_model).double() if subspace.mean is None else subspace.mean


def _listed(subspaces: Subspaces) -> list[Subspace]:
    if isinstance(subspaces, Subspace):
        return [subspaces]
    members = list(subspaces.values() if isinstance(subspaces, Mapping) else subspaces)
    require_subspaces(*members)
    return members
