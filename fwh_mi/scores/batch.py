"""Some pairs of rows, what their donors call for, and what an edit does about it."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.data.design import Design, Factor
from fwh_mi.errors import require
from fwh_mi.geometry.edit import Change
from fwh_mi.geometry.site import Site
from fwh_mi.scores.predictions import Output, Rows, divergence, inner, log_of

RULED_OUT = 1e-3
# From the edited output of the chosen pairs, and which those are, a number for each.
type Shift = Callable[[Output, Tensor | slice], Tensor]


@runtime_checkable
class Held(Protocol):
    """What a site holds where rows are read. `Readings` is one."""

    site: Site

    def raw(self, rows: Int[Tensor, " n"]) -> Float[Tensor, "n read width"]: ...


class Pairs(NamedTuple):
    base: Int[Tensor, " n"]
    donor: Int[Tensor, " n"]


class Effect(NamedTuple):
    """What an edit did to each pair. The target is the prediction that the donor calls for."""

    base: Int[Tensor, " n"]
    before: Float[Tensor, " n"]  # KL(target || unedited), on the factor's own prediction.
    after: Float[Tensor, " n"]  # KL(target || edited).
    distance: Float[Tensor, " n"]  # Squared length of the change that the donor calls for.
    advance: Float[Tensor, " n"]  # Inner product of that change with the one that the edit made.
    moved: Float[Tensor, "n factor"]  # KL(unedited || edited), for each of `Predictions.names`.
    spilled: Float[Tensor, " n"]  # Its sum over the other factors; NaN if none has a prediction.
    flipped: Float[Tensor, "n factor"]  # Whether that factor's likeliest outcome changed.
    agreement: Float[Tensor, " n"]  # How far the target raises the log-odds of the donor's answer.

    @property
    def swap(self) -> float:
        return float(1 - self.after.sum() / self.before.sum())

    @property
    def collateral(self) -> float:
        return float(self.spilled.sum() / self.before.sum())

    @property
    def progress(self) -> float:
        """The effect of steering: the signed share of the way to the target or, between two
        responses to one prompt, the shift in their log-odds."""
        return float(self.advance.sum() / self.distance.sum())


def require_target(design: Design, name: str) -> None:
    require(
        has_target(design, name),
        f"{name} has no behaviour to score, as no donor says what a patch should bring: that takes "
        "pairs of different texts, groups, or answers that follow the texts",
    )


def has_target(design: Design, name: str) -> bool:
    """Whether a donor tells what the base's prediction should become.

    Two responses to one prompt have one prediction. Two unrelated texts differ in their next token
    for every reason, so only answers can be compared.
    """
    factor = design.factors[name]
    return not factor.prompted and (factor.covariates is None or factor.answers is not None)


def contrast(
    factor: Factor,
    pairs: Pairs,
    clean: Float[Tensor, "n read outcome"],
    wanted: Float[Tensor, "n read outcome"],
) -> Float[Tensor, "n read outcome"]:
    """Weights that give, from log-probabilities, the log-odds of the donor's answer to the base's.

    Without answers they are the probabilities `wanted`, less those of the unedited prediction.
    """
    if factor.answers is None:
        return wanted - clean.exp()
    values, options = factor.values[:, -1].nan_to_num(), torch.eye(clean.shape[-1]).double()
    index = values.argmax(1) if values.shape[1] > 1 else values[:, 0].unique(return_inverse=True)[1]
    return (options[index[pairs.donor]] - options[index[pairs.base]])[:, None].expand_as(clean)


class Batch:
    """With unrelated donors, `usual` is what a unit of the value adds to log-probabilities."""

    @torch.no_grad()
    def __init__(
        self, name: str, pairs: Pairs, rows: Rows, clean: Output, usual: Tensor | None
    ) -> None:
        predictions = rows.predictions
        self.name, self.pairs, self.rows = name, pairs, rows
        self.factor = factor = predictions.design.factors[name]
        self.unedited = Output(*(part[rows.local(pairs.base)] for part in clean))
        # Most donors are also bases, and a row's prediction may span the vocabulary.
        distinct, (base, donor) = rows.local(torch.stack(pairs)).unique(return_inverse=True)
        own = predictions.own(name, Output(*(part[distinct] for part in clean)))
        self.clean = own[base]
        self._others = [other for other in predictions.names if predictions.is_other(name, other)]
        self._copies = predictions.copies(pairs.base)
        change = (factor.values[pairs.donor] - factor.values[pairs.base]).double()
        if factor.target is not None:
            target = log_of(factor.target[pairs.donor].double())
        elif usual is not None:  # A donor's own prediction would owe something to all else in it.
            target = (self.clean + change @ usual).log_softmax(-1)
        elif has_target(predictions.design, name):
            target = own[donor]
        else:
            target = self.clean * torch.nan
        way, chances = target - self.clean, self.clean.exp()
        self._wanted = target.exp_()
        self._agreement = torch.full((len(way),), torch.nan).double()
        if factor.answers is not None:
            self._agreement = inner(contrast(factor, pairs, self.clean, self._wanted), way)
        self._before = inner(self._wanted, way)
        if factor.target is not None:  # What cannot happen would be infinitely far away.
            way = self._wanted.clamp(min=RULED_OUT).log() - self.clean
        if factor.prompted:
            self._toward, self._distance = torch.cat([-change, change], -1), change[:, 0, 0] ** 2
        else:  # Moves in log-probability are compared in the Fisher metric at the unedited one.
            way -= (chances[..., None, :] @ way[..., None])[..., 0]
            self._toward = chances.mul_(way)
            self._distance = inner(self._toward, way)

    @cached_property
    def _gain(self) -> Shift:
        return self._shift(contrast(self.factor, self.pairs, self.clean, self._wanted))

    @cached_property
    def _advance(self) -> Shift:
        return self._shift(self._toward)

    def _shift(self, weights: Float[Tensor, "n read outcome"]) -> Shift:
        """The inner product of an edit's change in log-probabilities with weights that sum to 0.

        The softmax's denominator drops out, so a whole vocabulary's is never worked out.
        """
        predictions = self.rows.predictions
        if self.name in predictions.names:
            return lambda output, chosen: inner(
                weights[chosen], predictions.own(self.name, output) - self.clean[chosen]
            )
        with torch.no_grad():
            weigh = predictions.runner.weighing(weights)
            before = weigh(self.unedited.final, slice(None))
        return lambda output, chosen: (
            (weigh(output.final, chosen) - before[chosen]).mean(1).cpu().double()
        )

    def gain(
        self, held: Held, change: Callable[[Pairs], Change], chosen: Tensor | slice = slice(None)
    ) -> Float[Tensor, " n"]:
        """The change that an edit brings in the log-odds that `contrast` defines."""
        return self._gain(self._run(held, change, chosen), chosen)

    def effect(
        self,
        held: Held,
        change: Callable[[Pairs], Change],
        chosen: Tensor | slice,
        swap: bool = True,
    ) -> Effect:
        """Without `swap`, `after` is NaN wherever it would take a pass over the vocabulary."""
        predictions, output = self.rows.predictions, self._run(held, change, chosen)
        base, names = self.pairs.base[chosen], predictions.names
        before = self._before[chosen]
        if swap or self.name in names:
            made = predictions.own(self.name, output) - self.clean[chosen]
            after = before - inner(self._wanted[chosen], made)
            advance = inner(self._toward[chosen], made)
        else:
            after, advance = before * torch.nan, self._advance(output, chosen)
        moved = torch.full((len(base), len(names)), torch.nan).double()
        flipped, others = moved.clone(), []
        logs = self.unedited.marginals[chosen], output.marginals
        parts = map(predictions.split, (*logs, self._copies[chosen]))
        for n, (name, old, new, copies) in enumerate(zip(names, *parts, strict=True)):
            # A choice between responses is made at its own prompt, where no other is asked.
            if not (self.factor.prompted or predictions.design.factors[name].prompted):
                moved[:, n] = divergence(old, new)
                flipped[:, n] = (
                    ((old + copies).argmax(-1) != (new + copies).argmax(-1)).double().mean(1)
                )
                others += [n] * (name in self._others)
        return Effect(
            base,
            before,
            after,
            self._distance[chosen],
            advance,
            moved,
            moved[:, others].sum(1) if others else torch.full((len(base),), torch.nan).double(),
            flipped,
            self._agreement[chosen],
        )

    def _run(self, held: Held, change: Callable[[Pairs], Change], chosen: Tensor | slice) -> Output:
        pairs = Pairs(self.pairs.base[chosen], self.pairs.donor[chosen])
        return self.rows.run(held.site, pairs.base, held.raw(pairs.base), change(pairs))
