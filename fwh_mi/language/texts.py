"""Turning texts and their contrasts into a design for one model."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from fwh_mi.design import Design, Factor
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


def text_design(
    model: Any, texts: Sequence[Text], axes: dict[str, Axis], notes: Sequence[str] = ()
) -> Design:
    """Each text is read at its last token, after BOS if the model takes one."""
    tokenizer = getattr(model, "tokenizer", None)
    require(tokenizer is not None, "pairs need a TransformerLens model that has a tokenizer")
    assert tokenizer is not None
    limit = model.cfg.n_ctx
    bos = bool(model.cfg.default_prepend_bos) and tokenizer.bos_token_id is not None
    start = [tokenizer.bos_token_id] * bos
    ids = _encode(model, [text.text for text in texts])
    ids = [row if row[:1] == start else start + row for row in ids]
    for text, row in zip(texts, ids, strict=True):
        require(
            bos < len(row) <= limit,
            f"{text.source}: the text has {len(row)} tokens and the model takes 1 to {limit}",
        )
    needed = len(ids) * (8 * max(map(len, ids)) + 4 * model.cfg.d_model + 20 * len(axes))
    require_memory(f"a study of {len(ids):,} texts", needed, "use fewer or shorter pairs")

    factors, notes = {}, list(notes)
    for name, axis in axes.items():
        sets = torch.tensor(axis.pairs)
        values = torch.full((len(texts), 1, 1), torch.nan)
        values[sets[:, 0]], values[sets[:, 1]] = 0, 1
        for a, b in axis.pairs:
            require(ids[a] != ids[b], f"{texts[a].source}: both sides have the same tokens")
        notes.append(_describe(model, name, [(ids[a], ids[b]) for a, b in axis.pairs]))
        answers = None
        if axis.answers:
            tokens, cut = _answer_tokens(model, texts, axis)
            # Rows of other axes are asked this axis's commonest question.
            answers = torch.tensor(Counter(sorted(tokens)).most_common(1)[0][0]).repeat(len(ids), 1)
            answers[sets] = torch.tensor(tokens)[:, None]
            if cut:
                notes.append(f"{name}: {cut} answers have several tokens; the first is scored.")
            if glued := sum(a[0].isalnum() and b[0].isalnum() for a, b in axis.answers):
                notes.append(
                    f"{name}: {glued} pairs' answers have no leading space, so they are scored as "
                    "the rest of the last word."
                )
        factors[name] = Factor(values, sets, answers=answers, sides=axis.sides)
    return Design(
        tokens=pad_sequence([torch.tensor(row) for row in ids], batch_first=True),
        positions=torch.tensor([[len(row) - 1] for row in ids]),
        groups=torch.tensor([text.group for text in texts]),
        held_out=torch.tensor([text.held_out for text in texts]),
        factors=factors,
        bos=bos,
        notes=tuple(notes),
        check=partial(_require_same_tokens, tokenizer, sorted({t for row in ids for t in row})),
    )


def _require_same_tokens(tokenizer: Any, used: list[int], model: Any) -> None:
    require(
        model.tokenizer is not None
        and model.tokenizer.convert_ids_to_tokens(used) == tokenizer.convert_ids_to_tokens(used),
        "this design was made with another model's tokenizer; make it again for this model",
    )


def _encode(model: Any, texts: list[str]) -> list[list[int]]:
    # `model.to_tokens` would cut a long text without a word.
    return model.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def _answer_tokens(
    model: Any, texts: Sequence[Text], axis: Axis
) -> tuple[list[tuple[int, int]], int]:
    """Each answer's first token, and the number of answers that have more."""
    assert axis.answers is not None
    words = sorted({answer for pair in axis.answers for answer in pair})
    # After a word, since some tokenizers spell the start of a text differently.
    lead, *spelt = _encode(model, ["x"] + ["x" + word for word in words])
    tokens = {
        word: after[len(lead) :] if after[: len(lead)] == lead else alone
        for word, after, alone in zip(words, spelt, _encode(model, words), strict=True)
    }
    for (row, _), (a, b) in zip(axis.pairs, axis.answers, strict=True):
        require(
            tokens[a][0] != tokens[b][0],
            f"{texts[row].source}: the answers {a!r} and {b!r} start with the same token; "
            "move what they share into the texts",
        )
    cut = sum(len(tokens[answer]) > 1 for pair in axis.answers for answer in pair)
    return [(tokens[a][0], tokens[b][0]) for a, b in axis.answers], cut


def _describe(model: Any, name: str, pairs: list[tuple[list[int], list[int]]]) -> str:
    count = len(pairs)
    unequal = sum(len(a) != len(b) for a, b in pairs) / count
    longer = sum(len(b) - len(a) for a, b in pairs) / count
    differs = sum(a[-1] != b[-1] for a, b in pairs) / count
    read = Counter(side[-1] for pair in pairs for side in pair).most_common(3)
    tokens = ", ".join(f"{model.tokenizer.decode([t])!r} ({n / 2 / count:.0%})" for t, n in read)
    return (
        f"{name}: {count:,} pairs; lengths differ in {unequal:.0%} (b is {longer:+z.1f} tokens). "
        f"Token read: {tokens}; it differs between the sides in {differs:.0%}."
    )
