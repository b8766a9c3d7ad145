"""What a steering vector, added at every token, does to a behaviour and to unrelated text."""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fwh_mi.backends.runner import Runner
from fwh_mi.data.design import TO_THE_END, Design
from fwh_mi.data.layout import answer_table
from fwh_mi.data.tokens import shared_start
from fwh_mi.errors import require
from fwh_mi.geometry.site import Site
from fwh_mi.scores.lines import Lines

BATCH_TOKENS = 1024


class Question(NamedTuple):
    """A text, and continuations whose log-probabilities count for or against the behaviour."""

    pair: int
    text: list[int]
    answers: list[list[int]]
    signs: list[int]


class Damage(NamedTuple):
    """In nats per token."""

    kl: float
    loss: float


def questions(design: Design, name: str, pairs: Int[Tensor, "n 2"], side: int) -> list[Question]:
    """For each pair, the log-odds of `side` (0 for a, 1 for b) against the other.

    Those are of the two answers after the other side's text or, without answers, of the two texts.
    """
    answers, found, signs = design.factors[name].answers, [], [1 - 2 * side, 2 * side - 1]
    for n, rows in enumerate(pairs.tolist()):
        texts = [design.tokens[row, : design.scored_at[row] + 1].tolist() for row in rows]
        if answers is not None:
            options = torch.atleast_3d(answers[None, rows[1 - side]])[0].tolist()
            spelt = [[token for token in option if token >= 0] for option in options]
            found.append(Question(n, texts[1 - side], spelt, signs))
            continue
        require(
            min(map(len, texts)) > 1,
            f"{name!r} has texts of one token, which the model never predicts; add answers to "
            "tune it",
        )
        cut = max(1, shared_start([text[:-1] for text in texts]))
        # Each text is its own question, as the first tokens may differ in a model without BOS.
        found += [
            Question(n, text[:cut], [text[cut:]], [sign])
            for text, sign in zip(texts, signs, strict=True)
        ]
    return found


class Behaviour:
    """The shift in each pair's log-odds. Use it while `measuring`."""

    def __init__(self, runner: Runner, asked: Sequence[Question], depth: int) -> None:
        def length(question: Question) -> int:
            return len(question.text) + max(map(len, question.answers))

        self.asked = sorted(asked, key=length)
        size, self._lines = max(1, BATCH_TOKENS // length(self.asked[-1])), list[Lines]()
        for part in batched(self.asked, size, strict=False):
            answers = torch.atleast_3d(answer_table([question.answers for question in part]))
            # A lone answer needs its whole softmax, which one of a single token would be spared.
            answers = torch.nn.functional.pad(answers, (0, answers.shape[1] == 1), value=-1)
            texts = [question.text for question in part]
            self._lines.append(_steered(runner, texts, TO_THE_END, answers, depth))
        self._clean = self._log_odds(runner.end, torch.zeros(runner.backend.facts.d_model))

    def __call__(self, site: Site, vector: Float[Tensor, " d_model"]) -> Float[Tensor, " pair"]:
        return self._log_odds(site, vector) - self._clean

    def _log_odds(self, site: Site, vector: Float[Tensor, " d_model"]) -> Float[Tensor, " pair"]:
        scores = []
        for lines in self._lines:
            texts = torch.arange(len(lines.answers))
            scores.append(lines.run(site, texts, vector.expand(len(texts), 1, -1))[1][:, 0])
        pairs = torch.tensor([question.pair for question in self.asked])
        signed = (torch.cat(scores) * torch.tensor([q.signs for q in self.asked])).sum(1)
        return torch.bincount(pairs, signed)


class Harm:
    """The change in the model's predictions all through some texts. Use it while `measuring`."""

    def __init__(self, runner: Runner, texts: Sequence[list[int]], depth: int) -> None:
        inputs, none = [text[:-1] for text in texts], torch.zeros(len(texts), 0, 1).long()
        self.runner, self._lines = runner, _steered(runner, inputs, None, none, depth)
        self._next = torch.tensor([token for text in texts for token in text[2:]])
        self._clean = self._logs(runner.end, torch.zeros(runner.backend.facts.d_model))
        self._chances = self._clean.exp()

    def __call__(self, site: Site, vector: Float[Tensor, " d_model"]) -> Damage:
        fall = self._logs(site, vector).neg_().add_(self._clean)
        kl = torch.linalg.vecdot(self._chances, fall).mean()
        return Damage(float(kl), float(fall[torch.arange(len(fall)), self._next].mean()))

    def _logs(self, site: Site, vector: Float[Tensor, " d_model"]) -> Float[Tensor, "token vocab"]:
        return self.runner.logits(self._lines.everywhere(site, vector))[:, 0].log_softmax(-1)


def _steered(
    runner: Runner,
    texts: Sequence[list[int]],
    last: int | None,
    answers: Int[Tensor, "text option token"],
    depth: int,
) -> Lines:
    """Edited from the second token, as the first is an attention sink, to `last` or the end."""
    ends = torch.tensor([len(text) - 1 for text in texts])
    edited = torch.stack([torch.ones_like(ends), ends if last is None else 0 * ends + last], 1)
    return Lines(
        runner, pad_sequence(list(map(torch.tensor, texts)), True), ends, edited, answers, depth
    )
