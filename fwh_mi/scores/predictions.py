"""Each factor's prediction, in some rows of a design, with or without an edit.

In a world it is the factor's next sub-token. In a language model it is the choice among the
factor's answers or, for one with none, the whole next-token distribution at the end of the text.
"""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from fwh_mi.backends.runner import Runner
from fwh_mi.data.design import Design, are_probabilities
from fwh_mi.errors import require
from fwh_mi.geometry.edit import Change
from fwh_mi.geometry.site import Site
from fwh_mi.scores.lines import MOST_LOGITS, Lines, answer_logits


class Output(NamedTuple):
    final: Float[Tensor, "n read d_model"]  # The last block's, where behaviour is scored.
    marginals: Float[Tensor, "n read outcome"]  # Log-probabilities, for `Predictions.names`.


class Predictions:
    def __init__(self, runner: Runner, design: Design | None = None) -> None:
        self.runner, self.design = runner, design or runner.design
        factors = self.design.factors.items()
        self.answers = {n: f.answers for n, f in factors if f.answers is not None}
        targets = {n: f.target.shape[-1] for n, f in factors if f.target is not None}
        self.widths = targets or {name: each.shape[1] for name, each in self.answers.items()}
        self.names = list(self.widths)
        """The factors that have a prediction of their own, side by side in `Output.marginals`."""
        self.asked = [name for name in self.answers if not self.design.factors[name].prompted]
        """Those whose answers follow the whole text, and so can flip."""

    def options(self, rows: Int[Tensor, " n"]) -> Int[Tensor, "n option token"]:
        """Every factor's answers, side by side."""
        length = self.design.answer_length
        parts = [torch.atleast_3d(a[rows]) for a in self.answers.values()]
        padded = [pad(part, (0, length - part.shape[2]), value=-1) for part in parts]
        return torch.cat([torch.zeros(len(rows), 0, length, dtype=torch.long), *padded], 1)

    def output(
        self,
        final: Float[Tensor, "n read d_model"],
        rows: Int[Tensor, " n"],
        scores: Float[Tensor, "n read option"] | None = None,
    ) -> Output:
        """`scores` are those of `options`, if they are known already."""
        if self.design.marginals is not None:
            step = max(1, MOST_LOGITS // (final.shape[1] * len(self.runner.backend.embedding())))
            chances = [
                self.design.marginals(self.runner.logits(part)) for part in final.split(step)
            ]
            joined = torch.cat(chances)
            require(
                joined.shape[-1] == sum(self.widths.values())
                and all(map(are_probabilities, self.split(joined.detach()))),
                "`marginals` must give each factor's probabilities side by side, like `target`",
            )
            return Output(final, log_of(joined).cpu().double())
        if not self.answers:
            return Output(final, torch.zeros(*final.shape[:2], 0).double())
        if scores is None:
            scores = answer_logits(self.runner, final, self.options(rows)[..., 0])
        shared = self.split(scores - self.copies(rows))
        return Output(final, torch.cat([part.log_softmax(-1) for part in shared], -1))

    def copies(self, rows: Int[Tensor, " n"]) -> Float[Tensor, "n 1 outcome"]:
        """The log of how many values call for each answer. They share its probability."""
        tables = [torch.atleast_3d(each[rows]) for each in self.answers.values()]
        counts = [(t[:, :, None] == t[:, None]).all(-1).sum(-1) for t in tables]
        return (
            torch.cat(counts or [torch.ones(len(rows), sum(self.widths.values()))], 1)
            .double()
            .log()[:, None]
        )

    def is_other(self, name: str, other: str) -> bool:
        """False for a factor that, in most of this one's rows, has the very same answers."""
        if name == other or not {name, other} <= self.answers.keys():
            return name != other
        rows = self.design.factors[name].sets[:256].flatten()
        mine, theirs = (torch.atleast_3d(self.answers[n][rows]).tolist() for n in (name, other))

        def choice(options: list[list[int]]) -> set[tuple[int, ...]]:
            return {tuple(token for token in option if token >= 0) for option in options}

        return 2 * sum(choice(a) == choice(b) for a, b in zip(mine, theirs, strict=True)) <= len(
            rows
        )

    def split(self, marginals: Float[Tensor, "n read outcome"]) -> list[Tensor]:
        return list(marginals.split(list(self.widths.values()), -1)) if self.names else []

    def own(self, name: str, output: Output) -> Float[Tensor, "n read own"]:
        if name not in self.names:
            return self.vocabulary(output)
        return self.split(output.marginals)[self.names.index(name)]

    def vocabulary(self, output: Output) -> Float[Tensor, "n read vocab"]:
        return self.runner.logits(output.final).log_softmax(-1)


class Rows:
    """Some rows of a design, ready to be run on from an edit after `depth` blocks or later."""

    def __init__(self, predictions: Predictions, rows: Int[Tensor, " n"], depth: int) -> None:
        self.predictions, self.rows = predictions, rows.unique()
        runner, design, rows = predictions.runner, predictions.design, self.rows
        self._inputs = (design.tokens[rows], design.positions[rows])
        self._entries = dict[Site, Tensor]()
        if design.in_place:
            self._resume = runner.prepare(*self._inputs, depth)
        else:
            places = design.scored_at[rows], design.edited_at[rows]
            self._lines = Lines(
                runner, design.tokens[rows], *places, predictions.options(rows), depth
            )

    def run(
        self,
        site: Site,
        rows: Int[Tensor, " n"],
        read: Float[Tensor, "n read width"],
        change: Change,
    ) -> Output:
        """`read` is what the site holds where those rows are read. What `change` adds to that is
        added wherever they are edited."""
        predictions, local = self.predictions, self.local(rows)
        if not predictions.design.in_place:
            final, scores = self._lines.run(site, local, change(read) - read)
            return predictions.output(final, rows, scores)
        if not site.between_blocks:
            if (entry := Site.after(site.depth)) not in self._entries:
                self._entries = predictions.runner.read(*self._inputs, [entry])
            read = self._entries[entry][local]
        return predictions.output(self._resume(local, site, read, change), rows)

    def local(self, rows: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
        return torch.searchsorted(self.rows, rows.contiguous())


def log_of(chances: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Finite at zero, so that an impossible outcome adds nothing to a divergence."""
    return chances.clamp(min=1e-30).log()


def divergence(
    p: Float[Tensor, "n read outcome"], q: Float[Tensor, "n read outcome"]
) -> Float[Tensor, " n"]:
    """KL(p || q) from log-probabilities, averaged over the positions read."""
    return inner(p.exp(), p - q)


def inner(
    a: Float[Tensor, "n read outcome"], b: Float[Tensor, "n read outcome"]
) -> Float[Tensor, " n"]:
    """Averaged over the positions read. A matrix product needs no temporary of their size."""
    return (a.flatten(1)[:, None] @ b.flatten(1)[..., None]).flatten().cpu().double() / a.shape[1]
