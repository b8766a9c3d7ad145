"""Hooks that edit one subspace of the activations.

Each returns a new tensor in the activation's dtype and on its device, and passes gradients. By
default every token but the attention sinks is edited. See `positions.Positions` for the rest.
"""

from collections.abc import Iterable, Mapping
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.backends.protocol import Hook
from fwh_mi.errors import require, require_type
from fwh_mi.geometry.edit import Change, isolation, orthogonalization, replacement, steering
from fwh_mi.geometry.site import Site
from fwh_mi.geometry.subspace import Subspace, require_subspaces
from fwh_mi.hooks.placing import EditHook, WholePatch
from fwh_mi.hooks.positions import Positions

type Subspaces = Subspace | Iterable[Subspace] | Mapping[str, Subspace]
DRAWS = 2**13  # After this many positions, a resampling's draws repeat.


def edit(site: str, change: Change, *, positions: Positions = None) -> Hook:
    """A hook that applies `change` at `site`, at `positions` as for `ablate`.

    `change` is an `Edit`, or any function of [batch, pos, width] that treats each token apart.

        >>> edit("blocks.9.hook_resid_post", lambda x: 0.5 * x, positions="last")
    """
    require(callable(change), "give an Edit, or a function of the activations")
    return EditHook(Site(site), change, positions).pair()


def ablate(
    subspace: Subspace,
    to: Literal["mean", "zero", "resample"] | None = None,
    *,
    pool: Float[Tensor, "... d_model"] | None = None,
    positions: Positions = None,
    seed: int = 0,
) -> Hook:
    """A hook that erases `subspace`: it sets it `to` "mean", "zero" or "resample".

    The default is the mean, or zero for a subspace that has none. "resample" draws from the
    activations in `pool`, by `seed`. `positions` picks the tokens: numbers, "last", "generated" or
    a mask. By default it is all but the attention sinks.

        >>> with applied(model, ablate(tense)): model(texts)
    """
    require_subspaces(subspace)
    require(to in (None, "mean", "zero", "resample"), "`to` must be mean, zero or resample")
    require((to == "resample") == (pool is not None), 'to="resample" and `pool` go together')
    require(to != "mean" or subspace.mean is not None, "this subspace has no mean to ablate to")
    donor = subspace.centre * (to != "zero")
    if pool is not None:
        subspace.check_stream(pool)
        rows = pool.reshape(-1, subspace.d_model)
        # One draw per position, for every row alike, so that batching and caching change nothing.
        generator = torch.Generator().manual_seed(seed)
        donor = rows[torch.randint(len(rows), (1, DRAWS), generator=generator)]
    hook = EditHook(subspace.site, replacement(subspace, donor), positions, [subspace])
    hook.uses_mean = to in (None, "mean")
    return hook.pair()


def keep(subspace: Subspace, *, positions: Positions = None) -> Hook:
    """A hook that sets everything but `subspace` to the mean, at `positions`."""
    require_subspaces(subspace)
    hook = EditHook(subspace.site, isolation(subspace), positions, [subspace])
    hook.uses_mean = True
    return hook.pair()


def patch(subspace: Subspace, donor: Float[Tensor, "..."], *, positions: Positions = None) -> Hook:
    """Give the subspace the donor's coordinates.

    `donor` is one vector for all the positions edited, or [batch, n, d_model] with one for each of
    `positions`, which then default to the first n.
    """
    require_subspaces(subspace)
    require_type(donor, Tensor, "a tensor as the donor, such as activations(...)[site]")
    require(donor.ndim in (1, 3), "donor must be [d_model] or [batch, positions, d_model]")
    subspace.check_stream(donor)
    kind = WholePatch if donor.ndim == 3 and positions is None else EditHook
    hook = kind(subspace.site, replacement(subspace, donor), positions, [subspace])
    if donor.ndim == 3 and hook.selection is not None:
        require(
            hook.selection.count == donor.shape[1],
            f"the donor has {donor.shape[1]} positions and `positions` names "
            f"{hook.selection.count or 'any number'}; capture the donor at those positions",
        )
    return hook.pair()


def orthogonalize(subspaces: Subspaces, *, positions: Positions = None) -> Hook:
    """A hook that makes `subspaces` orthogonal, at `positions`.

    It applies Gram-Schmidt in their order, and moves each one's coordinates to its new frame.
    """
    members = _listed(subspaces)
    require(members, "orthogonalize needs at least one subspace")
    hook = EditHook(members[0].site, orthogonalization(members), positions, members)
    hook.uses_mean = True
    return hook.pair()


def steer(
    subspace: Subspace,
    by: object = None,
    *,
    to: object = None,
    hold: Subspaces = (),
    positions: Positions = None,
) -> Hook:
    """A hook that moves the factor of `subspace` `by` a change in its value, or `to` a value.

    For pairs, side a is 0 and side b is 1, so the default `by=1` goes from one to the other. For a
    world a value is a belief. A class goes by its name, as in `to="March"` or `by=("May", "June")`.
    A [batch, value] table gives each row its own. The coordinates of the subspaces in `hold` stay
    as they were.

    `positions` is as for `ablate`.

        >>> with applied(model, steer(tense, by=1, hold=number)): model.generate("The boats")
    """
    require_subspaces(subspace)
    require(by is None or to is None, "give `by` or `to`, not both")
    require(
        not isinstance(by, str), f"a step runs between two values: give to={by!r}, or by=(FROM, TO)"
    )
    value = subspace.value(to if to is not None else 1 if by is None else by)
    held = [s for s in _listed(hold) if not torch.equal(s.basis, subspace.basis)]
    change = steering(subspace, value[:, None] if value.ndim == 2 else value, to is not None, held)
    hook = EditHook(subspace.site, change, positions, [subspace, *held])
    hook.uses_mean = to is not None
    if subspace.units is not None and subspace.units.centre.isnan().any():
        hook.raw_step = float(change.offset.detach().abs().max())
    return hook.pair()


def _listed(subspaces: Subspaces) -> list[Subspace]:
    if isinstance(subspaces, Subspace):
        return [subspaces]
    members = list(subspaces.values() if isinstance(subspaces, Mapping) else subspaces)
    require_subspaces(*members)
    return members
