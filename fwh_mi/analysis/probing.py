"""What probes can still read behind a hook: R² inside a subspace, E1 and E4."""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.analysis.readings import Readings
from fwh_mi.geometry.angles import gram_schmidt
from fwh_mi.geometry.moments import Affine
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.hooks import Hook, ablate, keep

E1_ORDERS = 6


def e1(readings: Readings, subspaces: Mapping[str, Subspace], seed: int) -> dict[str, float]:
    """Forced orthogonalization: R² inside Q_n less R² inside V_n, averaged over orders.

    The Q_n are the V_n after Gram-Schmidt. E1 is zero for subspaces that are already orthogonal.
    """
    names, generator = list(subspaces), torch.Generator().manual_seed(seed)
    change = {name: -r2_inside(readings, name, subspaces[name]) for name in names}
    for _ in range(E1_ORDERS // 2):
        shuffled = [names[n] for n in torch.randperm(len(names), generator=generator)]
        for order in (shuffled, shuffled[::-1]):  # So that no factor tends to come first.
            parted = gram_schmidt([subspaces[name].basis for name in order])
            for name, basis in zip(order, parted, strict=True):
                if basis.numel():  # Where nothing is left, R² is 0.
                    q = Subspace(basis, readings.site, subspaces[name].mean)
                    change[name] += r2_inside(readings, name, q) / E1_ORDERS
    return change


def e4(
    readings: Readings, subspaces: Mapping[str, Subspace], refit: bool
) -> Float[Tensor, "ablated read"]:
    """The fall in each factor's held-out R² when each subspace is mean-ablated."""
    names = list(subspaces)
    probes = {name: readings.probe(name) for name in names}
    falls = torch.zeros(len(names), len(names), dtype=torch.float64)
    for i, subspace in enumerate(subspaces.values()):
        edit = effect_of(readings, ablate(subspace))
        for block in readings.blocks:
            fit = block.fit.after(edit) if refit else block.fit
            for name in block.columns.keys() & names:
                columns, probe = block.columns[name], probes[name]
                test = block.test.of_columns(columns)
                behind = fit.of_columns(columns).probe(readings.penalties[name]) if refit else probe
                falls[i, names.index(name)] = test.r2(probe) - test.r2(edit.then(behind))
    return falls


def r2_inside(readings: Readings, name: str, subspace: Subspace) -> float:
    """Held-out R² of a probe refitted behind a hook that keeps only the subspace."""
    return readings.moments(name)[1].r2(probe_inside(readings, name, subspace))


def probe_inside(readings: Readings, name: str, subspace: Subspace) -> Affine:
    coordinates = Affine(subspace.basis, subspace.basis.new_zeros(subspace.rank))
    kept = effect_of(readings, keep(subspace)).then(coordinates)
    return kept.then(readings.moments(name)[0].after(kept).probe())


def variance_held(readings: Readings, name: str, subspace: Subspace) -> float:
    """The subspace's share of what changes, on held-out sets, when this factor alone does."""
    within = readings.within(name, held_out=True)
    return float(within.inside(subspace.basis).xx.trace() / within.xx.trace())


def effect_of(readings: Readings, hook: Hook) -> Affine:
    """The affine map that a hook applies at its site, found by running it on a basis.

    Moments pushed through it are those of the whole design under that hook, at no cost per row.
    """
    site, function = hook
    width = readings.x.shape[-1]
    points = torch.cat([torch.zeros(1, width), torch.eye(width)]).double()
    edited = function(points[None], hook=readings.model.hook_dict[site])
    assert edited is not None
    return Affine(edited[0, 1:] - edited[0, 0], edited[0, 0])
