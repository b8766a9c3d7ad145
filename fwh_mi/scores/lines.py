"""Texts that are edited in one place and scored in another, on answers of any length."""

from collections.abc import Sequence
from functools import cached_property, partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fwh_mi.backends.plain import at, changing, collect
from fwh_mi.backends.protocol import Resume
from fwh_mi.backends.runner import Runner
from fwh_mi.backends.state import device_of
from fwh_mi.geometry.site import Site

MOST_LOGITS = 2**22


def answer_logits(
    runner: Runner, final: Float[Tensor, "n read d_model"], tokens: Int[Tensor, "n option"]
) -> Float[Tensor, "n read option"]:
    """Each row's logits for its own few tokens, without the rest of the vocabulary."""
    used, place = tokens.clamp(min=0).unique(return_inverse=True)
    logits = runner.logits(final, used).cpu().double()
    return logits.gather(-1, place[:, None].expand(-1, final.shape[1], -1))


class Lines:
    """A line is a text and then all but the last token of an answer; a text has one for each.

    Every line is run on from its first edited token, so all before that is computed once.
    """

    def __init__(
        self,
        runner: Runner,
        tokens: Int[Tensor, "text pos"],
        ends: Int[Tensor, " text"],
        edited: Int[Tensor, "text 2"],
        answers: Int[Tensor, "text option token"],
        depth: int,
    ) -> None:
        self.runner, self.answers = runner, answers
        lines, counts, line_of = [], [], []
        for row, end, options in zip(tokens.tolist(), ends.tolist(), answers.tolist(), strict=True):
            stems = [tuple(token for token in answer if token >= 0)[:-1] for answer in options]
            # Any line serves an answer of one token.
            distinct = list(dict.fromkeys(filter(None, stems))) or [()]
            lines += [torch.tensor(row[: end + 1] + list(stem)) for stem in distinct]
            counts.append(len(distinct))
            line_of.append([distinct.index(stem) if stem else 0 for stem in stems])
        self._counts, self._line_of = torch.tensor(counts), torch.tensor(line_of, dtype=torch.long)
        text = torch.repeat_interleave(self._counts)
        lasts = torch.tensor([len(line) - 1 for line in lines])
        first = edited[text, 0].minimum(ends[text])
        width = int((lasts - first).max()) + 1
        starts = (lasts - width + 1).clamp(min=min(1, int(first.min())))
        self._tokens = pad_sequence(lines, True)
        self._window = starts[:, None] + torch.arange(width)
        self._edited = (self._window >= edited[text, :1]) & (self._window <= edited[text, 1:])
        self._end = ends[text] - starts  # Within the window.
        self._depth = depth
        self._streams: dict[Site, Tensor] = {}

    @cached_property
    def _resume(self) -> Resume:
        return self.runner.prepare(self._tokens, self._window, self._depth)

    def run(
        self, site: Site, texts: Int[Tensor, " n"], step: Float[Tensor, "n 1 width"]
    ) -> tuple[Float[Tensor, "n 1 d_model"], Float[Tensor, "n 1 option"]]:
        """With `step` added at every edited token: the last block's output at the end of each text,
        and each answer's log-probability, up to a constant for the text."""
        return self._scored(texts, *self._resumed(site, texts, step))

    def traced(
        self, sites: Sequence[Site], nudge: Float[Tensor, "text pos d_model"] | None = None
    ) -> tuple[
        tuple[Tensor, Tensor], list[Float[Tensor, "line pos d_model"]], Int[Tensor, " line"]
    ]:
        """From one plain pass, with `nudge` added at the first of `sites`, which go by depth.

        Gives what `run` does for every text, the stream at each site, and each line's text.
        """
        backend, end = self.runner.backend, self.runner.end
        tokens = self._tokens.to(device_of(backend))
        text = torch.repeat_interleave(self._counts)
        added = torch.zeros(()) if nudge is None else nudge[text]
        start = changing(sites[0], lambda x: (x + added.to(x)).detach().requires_grad_())
        found = collect(backend, partial(backend.forward, tokens), [*sites, end], [start])
        texts, lines = torch.arange(len(self._counts)), torch.arange(len(tokens))
        firsts = self._counts.cumsum(0) - self._counts
        scored = self._scored(texts, at(found[end], self._window), lines, firsts)
        return scored, [found[site] for site in sites], text

    def _scored(
        self,
        texts: Int[Tensor, " n"],
        final: Float[Tensor, "line window d_model"],
        lines: Int[Tensor, " line"],
        firsts: Int[Tensor, " n"],
    ) -> tuple[Float[Tensor, "n 1 d_model"], Float[Tensor, "n 1 option"]]:
        ends, answers = self._end[lines], self.answers[texts]
        at_end = final[firsts, ends[firsts]][:, None]
        if not answers.numel():
            return at_end, answers.mT.double()
        if answers.shape[2] == 1:
            return at_end, answer_logits(self.runner, at_end, answers[..., 0])
        n, option, token = (answers >= 0).nonzero().T
        line = firsts[n] + self._line_of[texts][n, option] * (token > 0)
        cells, cell = (line * final.shape[1] + ends[line] + token).unique(return_inverse=True)
        scores = torch.zeros(answers.shape[:2]).double()
        size = 1 + MOST_LOGITS // len(self.runner.backend.embedding())
        states = final.flatten(0, 1)[cells, None]
        for start in range(0, len(cells), size):
            logs = self.runner.logits(states[start : start + size])[:, 0].log_softmax(-1)
            here = (cell >= start) & (cell < start + size)
            found = logs[cell[here] - start, answers[n, option, token][here]].cpu().double()
            scores = scores.index_put((n[here], option[here]), found, accumulate=True)
        return at_end, scores[:, None]

    def everywhere(self, site: Site, step: Float[Tensor, " width"]) -> Float[Tensor, "n 1 d_model"]:
        """The last block's output at every edited token, text after text."""
        texts = torch.arange(len(self._counts))
        final, lines, _ = self._resumed(site, texts, step.expand(len(texts), 1, -1))
        return final[self._edited[lines]][:, None]

    def _resumed(
        self, site: Site, texts: Int[Tensor, " n"], step: Float[Tensor, "n 1 width"]
    ) -> tuple[Float[Tensor, "line window d_model"], Int[Tensor, " line"], Int[Tensor, " n"]]:
        """The output for those texts' lines; the lines' numbers; where each text's first one is."""
        if (entry := Site.after(site.depth)) not in self._streams:
            self._streams = self.runner.read(self._tokens, self._window, [entry])
        counts = self._counts[texts]
        item, firsts = torch.repeat_interleave(counts), counts.cumsum(0) - counts
        offsets = (self._counts.cumsum(0) - self._counts)[texts] - firsts
        lines = offsets[item] + torch.arange(len(item))
        added = step[item] * self._edited[lines, :, None]
        final = self._resume(lines, site, self._streams[entry][lines], lambda x: x + added.to(x))
        return final, lines, firsts
