"""Turning pairs of texts into a design for one tokenizer."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fwh_mi.data.design import Design, Factor, Reader
from fwh_mi.data.layout import Layout, Text, answer_table
from fwh_mi.data.tokens import shared_start
from fwh_mi.data.utterances import Edited, answer_one_prompt
from fwh_mi.errors import require

type Options = tuple[tuple[int, ...], ...]  # The tokens of each answer.


class Axis(NamedTuple):
    pairs: list[tuple[int, int]]  # Places in the list of texts: side a, side b.
    sides: tuple[str, str]
    answers: list[tuple[str, str]] | None = None  # For each pair, what would follow each side.


def text_design(
    reader: Reader,
    texts: Sequence[Text],
    axes: dict[str, Axis],
    notes: Sequence[str] = (),
    edit: Edited | None = None,
) -> Design:
    layout, factors, notes = Layout(reader, texts), {}, list(notes)
    rivals = {
        a: [b] for axis in axes.values() for pair in axis.pairs for a, b in (pair, pair[::-1])
    }
    for row, (rival,) in rivals.items():
        with layout.blaming(row):
            require(layout.ids[row] != layout.ids[rival], "both sides have the same tokens")
    reads = [layout.read(row, rivals[row]) for row in range(len(texts))]
    for name, axis in axes.items():
        sets = torch.tensor(axis.pairs)
        values = torch.full((len(texts), 1, 1), torch.nan)
        values[sets[:, 0]], values[sets[:, 1]] = 0, 1
        notes.append(_describe(layout, name, axis, reads))
        prompted, answers = not axis.answers and _share_prompts(texts, axis), None
        if axis.answers:
            found = _answers(layout, axis)
            # Rows of other axes are asked this axis's commonest question.
            usual = Counter(sorted(found.values())).most_common(1)[0][0]
            answers = answer_table([found.get(row, usual) for row in range(len(texts))])
            notes += _glued(texts, name, axis)
        elif prompted:
            found = _responses(layout, axis)
            answers = answer_table([found.get(row, ((), ())) for row in range(len(texts))])
        factors[name] = Factor(values, sets, answers=answers, sides=axis.sides, prompted=prompted)
    return layout.design(factors, notes, reads, edit)


def _share_prompts(texts: Sequence[Text], axis: Axis) -> bool:
    return all(answer_one_prompt(texts[a].said, texts[b].said) for a, b in axis.pairs)


def _answers(layout: Layout, axis: Axis) -> dict[int, Options]:
    assert axis.answers is not None
    asked = [
        (row, one)
        for pair, both in zip(axis.pairs, axis.answers, strict=True)
        for row in pair
        for one in both
    ]
    spelt, found = list(map(tuple, layout.following(asked))), dict[int, Options]()
    for (row, _), a, b in zip(asked[::2], spelt[::2], spelt[1::2], strict=True):
        with layout.blaming(row):
            require(a and b and a != b, "the two answers have the same tokens")
        layout.require_room(row, len(layout.ids[row]) + max(len(a), len(b)) - 1)
        found[row] = (a, b)
    return found


def _responses(layout: Layout, axis: Axis) -> dict[int, Options]:
    """Each row is cut where the two responses part, and what follows are its answers."""
    found = {}
    for pair in axis.pairs:
        sides = [layout.ids[row] for row in pair]
        cut = shared_start([ids[:-1] for ids in sides])
        for row in pair:
            found[row], layout.ends[row] = tuple(tuple(ids[cut:]) for ids in sides), cut - 1
    return found


def _glued(texts: Sequence[Text], name: str, axis: Axis) -> list[str]:
    rows = [
        texts[a].source
        for (a, _), both in zip(axis.pairs, axis.answers or (), strict=True)
        if all(map(texts[a].said.runs_into, both))
    ]
    return [
        f"{name}: {len(rows)} pairs' answers have no leading space, so they are scored as the rest "
        f"of the last word ({'; '.join(rows[:3])})."
    ] * bool(rows)


def _describe(layout: Layout, name: str, axis: Axis, reads: Sequence[tuple[int, int]]) -> str:
    count, ids = len(axis.pairs), layout.ids
    longer = [len(ids[b]) - len(ids[a]) for a, b in axis.pairs]
    lengths = (
        f"{name}: {count:,} pairs; lengths differ in {sum(map(bool, longer)) / count:.0%} "
        f"(b is {sum(longer) / count:+z.1f} tokens)."
    )
    if layout.texts[axis.pairs[0][0]].read == "mean":
        return lengths
    read = [[ids[row][reads[row][1]] for row in pair] for pair in axis.pairs]
    common = Counter(t for pair in read for t in pair).most_common(3)
    spell = layout.reader.tokenizer.decode
    tokens = ", ".join(f"{spell([token])!r} ({n / 2 / count:.0%})" for token, n in common)
    differs = sum(a != b for a, b in read) / count
    return (
        f"{lengths} Token read: {tokens}; it differs between the sides in {differs:.0%} of pairs."
    )
