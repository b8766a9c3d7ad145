"""Whether a direction found in texts is only the token that is read, or the length."""

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.estimators.readings import Readings

MOSTLY = 2 / 3  # Of the pairs' squared differences along the direction.


def confound(readings: Readings, name: str, basis: Float[Tensor, "d k"]) -> str | None:
    """What explains most of how the pairs differ along `basis`, if one of those two does."""
    design, factor = readings.design, readings.design.factors[name]
    if not (factor.sides or design.text):
        return None
    z = (readings.x[:, -1] @ basis.detach().float())[factor.sets].double()
    ends = design.positions[factor.sets, -1]
    tokens, change = design.tokens[factor.sets, ends], z[:, 1] - z[:, 0]
    total = change.square().sum()

    # One token for each of the factor's dimensions. A feature that many tokens share, such as
    # plural, is not their identity.
    differs = tokens[:, 0] != tokens[:, 1]
    if differs.any() and design.starts is None:
        kinds, kind, counts = tokens[differs].unique(return_inverse=True, return_counts=True)
        signed = torch.stack([-change[differs], change[differs]], 1).flatten(0, 1)
        sums = signed.new_zeros(len(kinds), z.shape[-1]).index_add_(0, kind.flatten(), signed)
        best = kinds[
            (sums.square().sum(1) / counts).argsort(descending=True)[: readings.fit[name].rank]
        ]
        arrives = (tokens[..., None] == best).double().diff(dim=1)[:, 0]
        if (arrives @ (torch.linalg.pinv(arrives) @ change)).square().sum() > MOSTLY * total:
            spelt = " or ".join(repr(design.spell([token])) for token in best[:3].tolist())
            return f"whether the token read is {spelt}" + " and so on" * (len(best) > 3)

    # What a token of length does is measured within each side, where the label cannot bear on it.
    longer, lengths = ends.diff().double(), ends.double()[..., None]
    _, side, sizes = (
        factor.values[factor.sets, -1]
        .flatten(0, 1)
        .unique(dim=0, return_inverse=True, return_counts=True)
    )
    both = torch.cat([lengths, z], -1).flatten(0, 1)
    both -= (both.new_zeros(len(sizes), both.shape[1]).index_add_(0, side, both) / sizes[:, None])[
        side
    ]
    x, y = both[:, :1], both[:, 1:]
    if x.abs().max() < 1e-9:  # Then nothing in these pairs tells the label from the length.
        x, y = longer, change
    if longer.any():
        left = change - longer * (x * y).sum(0) / x.square().sum()
        if left.square().sum() < (1 - MOSTLY) * total:
            return "the length of the text"
    return None


def what_differs(readings: Readings, name: str) -> str:
    """What the pairs do differ in, whatever their labels."""
    if not readings.varies(name):
        return "the sides have the same activations here"
    if readings.design.factors[name].covariates is not None:
        return "the classes' means differ no more than random classes' would"
    axis = readings.fit[name].components(1)
    within = readings.test[name].within
    share = float(within.inside(axis).xx.trace() / within.xx.trace())
    if cause := confound(readings, name, axis):
        return f"the pairs differ most in {cause} ({share:.0%} of their difference)"
    return f"the pairs' main axis holds {share:.0%} of their difference, whichever side is which"
