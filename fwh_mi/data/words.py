"""Lining up the words of many pairs, so that a map of them has columns."""

from collections import Counter
from functools import cache
from typing import NamedTuple

import regex
import torch
from jaxtyping import Int
from torch import Tensor

from fwh_mi.data.design import Design
from fwh_mi.data.tokens import shared_start


class Columns(NamedTuple):
    places: Int[
        Tensor, "pair side column"
    ]  # A word's last token; -1 where a pair has no such word.
    labels: list[str]


def word_columns(design: Design, pairs: Int[Tensor, "pair 2"], most: int) -> Columns:
    """The first word that differs, and then the words after it, lined up from the end.

    Nothing can differ before that first word. Where the tokens are not text, the columns are just
    the last positions.
    """
    texts = [[design.tokens[n, : design.scored_at[n] + 1].tolist() for n in pair] for pair in pairs]
    if not design.text:
        back = torch.arange(1 - min(most, int(design.scored_at[pairs].max()) or 1), 1)
        places = (design.scored_at[pairs][..., None] + back).clamp(min=-1)
        return Columns(places, [str(n - 1) for n in back.tolist()])

    @cache
    def starts_word(token: int) -> bool:
        # After itself, since some tokenizers drop the space from a text's first token.
        spelt = design.spell([token, token])[len(design.spell([token])) :]
        return not regex.match(r"[\w'’\ufffd-]|$", spelt)

    places, words = torch.full((len(texts), 2, most), -1), [Counter[str]() for _ in range(most)]
    for n, sides in enumerate(texts):
        shared = shared_start(sides)
        ends = [
            [
                t
                for t in range(min(shared, len(s) - 1), len(s))
                if t + 1 == len(s) or starts_word(s[t + 1])
            ]
            for s in sides
        ]
        later = min(most, *map(len, ends)) - 1
        for column, word in [(0, 0), *((-k, -k) for k in range(1, later + 1))]:
            spelt = []
            for side, (tokens, end) in enumerate(zip(sides, ends, strict=True)):
                places[n, side, column] = last = end[word]
                first = next(
                    (t for t in range(last, design.bos, -1) if starts_word(tokens[t])), design.bos
                )
                spelt.append(design.spell(tokens[first : last + 1]).strip())
            words[column]["/".join(dict.fromkeys(spelt))] += 1
    kept = [column for column in range(most) if 2 * words[column].total() >= len(texts)]
    commonest = [words[column].most_common(1)[0] for column in kept]
    labels = [word + "…" * (2 * count <= len(texts)) for word, count in commonest]
    return Columns(places[..., kept], labels)
