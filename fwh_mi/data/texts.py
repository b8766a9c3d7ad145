"""Turning texts and their contrasts into a design for one tokenizer."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fwh_mi.data.design import Design, Factor, Reader, Tokenizer
from fwh_mi.errors import require, require_memory


class Text(NamedTuple):
    text: str
    group: int
    held_out: bool
    source: str  # For messages, such as a file and row.


class Axis(NamedTuple):
    pairs: list[tuple[int, int]]  # Places in the list of texts: side a, side b.
    sides: tuple[str, str]
    answers: list[tuple[str, str]] | None = None  # For each pair, what would follow each side.


def encode(reader: Reader, texts: Sequence[str]) -> list[list[int]]:
    """Token ids, after BOS if the model takes one. `model.to_tokens` would cut a long text."""
    assert reader.tokenizer is not None
    start = [reader.tokenizer.bos_token_id] * reader.bos
    rows = reader.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
    return [row if row[:1] == start else start + row for row in rows]


def text_design(
    reader: Reader, texts: Sequence[Text], axes: dict[str, Axis], notes: Sequence[str] = ()
) -> Design:
    """Each text is read at its last token."""
    ids, tokenizer = encode(reader, [text.text for text in texts]), reader.tokenizer
    assert tokenizer is not None
    for text, row in zip(texts, ids, strict=True):
        require(
            reader.bos < len(row) <= reader.context,
            f"{text.source}: the text has {len(row)} tokens and the model takes 1 to "
            f"{reader.context}",
        )
    needed = len(ids) * (8 * max(map(len, ids)) + 20 * len(axes))
    require_memory(f"a design of {len(ids):,} texts", needed, "use fewer or shorter pairs")

    factors, notes = {}, list(notes)
    for name, axis in axes.items():
        sets = torch.tensor(axis.pairs)
        values = torch.full((len(texts), 1, 1), torch.nan)
        values[sets[:, 0]], values[sets[:, 1]] = 0, 1
        for a, b in axis.pairs:
            require(ids[a] != ids[b], f"{texts[a].source}: both sides have the same tokens")
        notes.append(_describe(tokenizer, name, [(ids[a], ids[b]) for a, b in axis.pairs]))
        answers = None
        if axis.answers:
            answers, remarks = _answer_tokens(reader, texts, ids, axis)
            notes += [f"{name}: {remark}" for remark in remarks]
        factors[name] = Factor(values, sets, answers=answers, sides=axis.sides)
    return Design(
        tokens=pad_sequence([torch.tensor(row) for row in ids], batch_first=True),
        positions=torch.tensor([[len(row) - 1] for row in ids]),
        groups=torch.tensor([text.group for text in texts]),
        held_out=torch.tensor([text.held_out for text in texts]),
        factors=factors,
        bos=reader.bos,
        notes=tuple(notes),
        check=partial(_require_same_tokens, tokenizer, sorted({t for row in ids for t in row})),
        spell=lambda token: tokenizer.decode([token]),
    )


def _require_same_tokens(tokenizer: Tokenizer, used: list[int], reader: Reader) -> None:
    theirs = tokenizer if reader.tokenizer is None else reader.tokenizer
    known = [token for token in used if token < len(theirs)]  # The user may have added others.
    require(
        reader.world is None
        and used[-1] < reader.vocabulary
        and 2 * len(known) > len(used)
        and theirs.convert_ids_to_tokens(known) == tokenizer.convert_ids_to_tokens(known),
        "this design was made with another model's tokenizer; make it again for this model",
    )


def _answer_tokens(
    reader: Reader, texts: Sequence[Text], ids: list[list[int]], axis: Axis
) -> tuple[Int[Tensor, "row 2"], list[str]]:
    """For every row, the first token of each answer as it follows that text; and what to note."""
    assert axis.answers is not None
    asked = [
        (row, both) for pair, both in zip(axis.pairs, axis.answers, strict=True) for row in pair
    ]
    joined = iter(encode(reader, [texts[row].text + one for row, both in asked for one in both]))
    found, cut, glued = dict[int, tuple[int, ...]](), 0, dict[str, None]()
    for row, both in asked:
        text, spelt = texts[row], []
        for answer in both:
            whole = next(joined)
            if whole[: len(ids[row])] == ids[row]:
                spelt.append(whole[len(ids[row]) :])
            else:  # It merges with the text's last token, which the model has already read.
                lead, whole = encode(reader, ["\n", "\n" + answer])
                spelt.append(whole[len(lead) :] or whole[-1:])
        require(
            all(spelt) and spelt[0][0] != spelt[1][0],
            f"{text.source}: the answers {both[0]!r} and {both[1]!r} start with the same token; "
            "move what they share into the texts",
        )
        found[row], cut = (spelt[0][0], spelt[1][0]), cut + sum(len(one) > 1 for one in spelt)
        if text.text[-1].isalnum() and both[0][0].isalnum() and both[1][0].isalnum():
            glued[text.source] = None
    # Rows of other axes are asked this axis's commonest question.
    usual = Counter(sorted(found.values())).most_common(1)[0][0]
    remarks = [f"{cut // 2} answers have several tokens; the first is scored."] * bool(cut)
    remarks += [
        f"{len(glued)} pairs' answers have no leading space, so they are scored as the rest of "
        f"the last word ({'; '.join(list(glued)[:3])})."
    ] * bool(glued)
    return torch.tensor([found.get(row, usual) for row in range(len(ids))]), remarks


def _describe(tokenizer: Tokenizer, name: str, pairs: list[tuple[list[int], list[int]]]) -> str:
    count = len(pairs)
    unequal = sum(len(a) != len(b) for a, b in pairs) / count
    longer = sum(len(b) - len(a) for a, b in pairs) / count
    differs = sum(a[-1] != b[-1] for a, b in pairs) / count
    read = Counter(side[-1] for pair in pairs for side in pair).most_common(3)
    tokens = ", ".join(f"{tokenizer.decode([t])!r} ({n / 2 / count:.0%})" for t, n in read)
    return (
        f"{name}: {count:,} pairs; lengths differ in {unequal:.0%} (b is {longer:+z.1f} tokens). "
        f"Token read: {tokens}; it differs between the sides in {differs:.0%}."
    )
