"""Whether a direction found in texts is only the token that is read, or the length."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fwh_mi.backends.runner import Runner
from fwh_mi.data.tokens import shared_start
from fwh_mi.estimators.readings import Readings
from fwh_mi.geometry.subspace import Subspace

MOSTLY_TOKEN = 2 / 3  # Of the pairs' squared differences along the direction.
MOSTLY_LENGTH = 0.5  # Of their mean difference along it.
LENGTH_PAIRS = 24


class LengthEffect(NamedTuple):
    """For some held-out pairs, the part of each one's difference that its lengths account for."""

    pairs: Int[Tensor, "n 2"]
    change: Float[Tensor, "n width"]


class Confounds:
    def __init__(self, runner: Runner, readings: Readings) -> None:
        self.runner, self.readings, self.design = runner, readings, readings.design
        self._length_effect = cache(self._measure_length)

    def find(self, name: str, basis: Float[Tensor, "d k"], signed: bool = True) -> str | None:
        """What explains most of how the pairs differ along `basis`, if one of those two does.

        Unless `signed`, it does not matter which side of a pair is which.
        """
        if not (self.design.factors[name].sides or self.design.text):
            return None
        basis = basis.detach().float()
        if token := self._token(name, basis):
            return token
        is_length = self._length_share(name, basis, signed) > MOSTLY_LENGTH
        return "the length of the text" if is_length else None

    def marked(self, found: Subspace) -> Subspace:
        """With its confound, if it has one, in its origin. `export` looks there."""
        found.origin = replace(
            found.origin, confound=self.find(str(found.origin.factor), found.basis)
        )
        return found

    def what_differs(self, name: str) -> str:
        """What the pairs do differ in, whatever their labels."""
        readings = self.readings
        if not readings.varies(name):
            return "the sides have the same activations here"
        if self.design.factors[name].covariates is not None:
            return "the classes' means differ no more than random classes' would"
        axis, within = readings.fit[name].components(1), readings.test[name].within
        share = float(within.inside(axis).xx.trace() / within.xx.trace())
        if cause := self.find(name, axis, signed=False):
            return f"the pairs differ most in {cause} ({share:.0%} of their difference)"
        return (
            f"the pairs' main axis holds {share:.0%} of their difference, whichever side is which"
        )

    def _token(self, name: str, basis: Float[Tensor, "d k"]) -> str | None:
        """One token is tried for each of the factor's dimensions. A feature that many tokens share,
        such as plural, is not their identity."""
        design, sets = self.design, self.design.factors[name].sets[:, :2]
        tokens = design.tokens[sets, design.positions[sets, -1]]
        differs = tokens[:, 0] != tokens[:, 1]
        if not differs.any() or design.starts is not None:
            return None
        change = (self.readings.x[:, -1] @ basis)[sets].double().diff(dim=1)[:, 0]
        kinds, kind, counts = tokens[differs].unique(return_inverse=True, return_counts=True)
        signed = torch.stack([-change[differs], change[differs]], 1).flatten(0, 1)
        sums = signed.new_zeros(len(kinds), basis.shape[1]).index_add_(0, kind.flatten(), signed)
        order = (sums.square().sum(1) / counts).argsort(descending=True)
        best = kinds[order[: self.readings.fit[name].rank]]
        arrives = (tokens[..., None] == best).double().diff(dim=1)[:, 0]
        explained = arrives @ (torch.linalg.pinv(arrives) @ change)
        if explained.square().sum() <= MOSTLY_TOKEN * change.square().sum():
            return None
        spelt = [repr(design.spell([token])) for token in best[:3].tolist()]
        return "whether the token read is " + " or ".join(
            spelt if len(best) <= 3 else [*spelt, "…"]
        )

    def _length_share(self, name: str, basis: Float[Tensor, "d k"], signed: bool) -> float:
        effect = self._length_effect(name)
        if effect is None:
            return 0.0
        whole = (self.readings.x[effect.pairs, -1] @ basis).diff(dim=1)[:, 0]
        by_length = effect.change @ basis
        if signed:
            changed = self.design.factors[name].values[effect.pairs, -1].diff(dim=1)[:, 0].float()
            whole, by_length = changed.T @ whole, changed.T @ by_length
        return float((whole * by_length).sum() / whole.square().sum())

    def _measure_length(self, name: str) -> LengthEffect | None:
        """Each pair's shorter text is made as long as its partner, and read again.

        The tokens put in come from texts with the same value, so the label stays true. Statistics
        alone could not do this, as a label may always go with one length.
        """
        design, site = self.design, self.readings.site
        pairs = design.sets(name, held_out=True)[:, :2]
        pairs = pairs[:: max(1, len(pairs) // LENGTH_PAIRS)][:LENGTH_PAIRS]
        longer = design.positions[pairs, -1].diff()[:, 0]
        if not longer.any():
            return None
        unequal = longer != 0
        short, extra = (
            pairs[unequal].gather(1, (longer[unequal, None] < 0).long())[:, 0],
            longer[unequal].abs(),
        )
        texts = [design.tokens[row, : design.positions[row, -1] + 1].tolist() for row in short]
        # Tokens go into the texts' own part, and not into a template that they share.
        around = [
            design.tokens[row, : design.positions[row, -1] + 1].tolist() for row in pairs.unique()
        ]
        preamble, ending = (
            shared_start([t[:-1] for t in around]),
            shared_start([t[::-1] for t in around]),
        )
        if design.replies is None:
            preamble, ending = (
                max(int(design.bos), preamble if preamble > 8 else min(preamble, 1)),
                1,
            )
        cuts = torch.full_like(short, preamble) if design.starts is None else design.starts[short]
        bodies = [
            text[cut : -max(1, ending)] or text[-1:]
            for text, cut in zip(texts, cuts.tolist(), strict=True)
        ]
        values = design.factors[name].values[short, -1].float()
        lengthened = []
        for n, (text, cut) in enumerate(zip(texts, cuts.tolist(), strict=True)):
            # The others first, from the next one on, so that each text gets other tokens.
            turn = torch.arange(len(texts)).roll(-n - 1)
            distance = (values[turn] - values[n]).norm(dim=1)
            alike = turn[distance == 0].tolist()
            filler = [token for other in alike for token in bodies[other]] * int(extra[n])
            lengthened.append(text[:cut] + filler[: extra[n]] + text[cut:])
        tokens = pad_sequence([torch.tensor(text) for text in texts + lengthened], batch_first=True)
        ends = torch.tensor([[len(text) - 1] for text in texts + lengthened])
        starts = None if design.starts is None else cuts.repeat(2)
        before, after = self.runner.read(tokens, ends, [site], starts)[site][:, 0].chunk(2)
        change = torch.zeros(len(pairs), before.shape[-1])
        change[unequal] = (after - before) * longer[unequal, None].sign()
        return LengthEffect(pairs, change)
