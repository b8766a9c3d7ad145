"""What probes can still read behind an edit: R² inside a subspace, E1 and E4."""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.estimators.readings import Readings
from fwh_mi.estimators.regression import Regression
from fwh_mi.geometry.angles import gram_schmidt
from fwh_mi.geometry.edit import ablation, isolation
from fwh_mi.geometry.moments import Affine, Moments
from fwh_mi.geometry.subspace import Subspace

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
    probes = {name: readings.probe(name) for name in subspaces}
    falls = torch.zeros(len(probes), len(probes), dtype=torch.float64)
    for i, subspace in enumerate(subspaces.values()):
        # Moments pushed through the edit are those of the whole design under it.
        edit, edited = ablation(subspace).affine(), dict[Regression, Moments]()
        for j, (name, probe) in enumerate(probes.items()):
            fit, test, behind = readings.fit[name], readings.test[name].pooled, probe
            if refit:
                shared = fit.regression
                edited[shared] = edited.get(shared) or shared.moments.after(edit)
                behind = edited[shared].of_columns(shared.columns[name]).probe(fit.penalty)
            falls[i, j] = test.r2(probe) - test.r2(edit.then(behind))
    return falls


def r2_inside(readings: Readings, name: str, subspace: Subspace) -> float:
    """Held-out R² of a probe refitted behind an edit that keeps only the subspace."""
    return readings.test[name].pooled.r2(probe_inside(readings, name, subspace))


def probe_inside(readings: Readings, name: str, subspace: Subspace) -> Affine:
    coordinates = Affine(subspace.basis, subspace.basis.new_zeros(subspace.rank))
    kept = isolation(subspace).affine().then(coordinates)
    return kept.then(readings.fit[name].pooled.after(kept).probe())


def leaks(readings: Readings, subspaces: Mapping[str, Subspace]) -> Float[Tensor, "varied moved"]:
    """How much each subspace moves when another factor alone varies, against when its own does.

    In a coupled world the factor's own value moves then too, and that much is taken off.
    """
    design = readings.design
    moved = torch.tensor(
        [
            [readings.test[name].within.inside(s.basis).xx.trace() for s in subspaces.values()]
            for name in subspaces
        ]
    )
    values = [design.factors[name].values for name in subspaces]
    sets = [design.sets(name, held_out=True) for name in subspaces]
    owed = torch.tensor([[v[s].var(1).sum(-1).mean() for v in values] for s in sets])
    return (moved / moved.diagonal() - owed / owed.diagonal()).clamp(min=0)


def variance_held(readings: Readings, name: str, subspace: Subspace) -> float:
    """The subspace's share of what changes, on held-out sets, when this factor alone does."""
    within = readings.test[name].within
    return float(within.inside(subspace.basis).xx.trace() / within.xx.trace())
