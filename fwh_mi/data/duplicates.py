"""Finding rows whose texts are nearly the same, in time that grows linearly with the table."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import regex
lazy from scipy.sparse import csr_array, diags_array

RAREST = 8  # How many of a text's terms are used to find its neighbours.
CHUNK = 20_000
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|\w+")


def similar_rows(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Pairs [2, n] of texts that share a rare term, and each pair's cosine.

    The terms are words and pairs of words, weighted by their rarity (TF-IDF). So a template that
    every text shares counts for nothing.
    """
    terms = _terms(texts)
    counts = terms.sum(0)
    vectors = terms @ diags_array(np.log(len(texts) / counts))
    lengths = np.sqrt((vectors**2).sum(1)).clip(1e-9)

    rows, columns = terms.nonzero()
    shared = counts[columns] > 1
    rows, columns = rows[shared], columns[shared]
    by_rarity = np.lexsort((columns, counts[columns], rows))
    rows, columns = rows[by_rarity], columns[by_rarity]
    rare = np.arange(len(rows)) - np.searchsorted(rows, rows) < RAREST
    # Each text is compared with the next one that has the same rare term.
    by_term = np.lexsort((rows[rare], columns[rare]))
    rows, columns = rows[rare][by_term], columns[rare][by_term]
    pairs = np.unique(np.stack([rows[:-1], rows[1:]])[:, columns[:-1] == columns[1:]], axis=1)

    parts = np.array_split(pairs, 1 + pairs.shape[1] // CHUNK, axis=1)
    products = np.concatenate([(vectors[a] * vectors[b]).sum(1) for a, b in parts])
    return pairs, products / lengths[pairs].prod(0)


def _terms(texts: Sequence[str]) -> csr_array:
    """1 where a text has a term."""
    numbers: dict[object, int] = {}
    columns, ends = [], [0]
    for text in texts:
        words = _WORD.findall(text.casefold())
        columns += [
            numbers.setdefault(t, len(numbers))
            for t in dict.fromkeys([*words, *pairwise(words), ""])
        ]
        ends.append(len(columns))
    return csr_array((np.ones(len(columns)), columns, ends))
