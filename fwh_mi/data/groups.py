"""Which rows must stay on one side of the split."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from fwh_mi.data.duplicates import similar_rows
from fwh_mi.data.tables import Log, folded
from fwh_mi.data.utterances import Utterance

MIN_GROUPS = 8  # The fewest whose sign flips can give evidence: 2 in 256.
# The first of these that leaves a fair split marks near-duplicates. A lower one may chain every
# row of a crossed table into one group.
LIKENESS = (0.5, 0.6, 0.7, 0.8, 0.9)
CLOSE = 0.7


def grouped[Stratum: Hashable](
    rows: Sequence[Sequence[Utterance]],
    named: Sequence[str | None],
    strata: Sequence[Mapping[Stratum, int]],
    seed: int,
    log: Log,
    labels: Sequence[Hashable] = (),
) -> list[int]:
    """Each row's group. Where the user named none, near-duplicates share one.

    A row's `strata` are such things as its label, each with the fewest groups that it needs.
    Close copies that always share their `labels` are joined even if too few groups are left.
    """
    groups = _sharing_a_text(rows, named, seed, log)
    if all(named):
        return groups
    texts = ["\n".join(sorted(f"{said.asked}\n{said.text}" for said in row)) for row in rows]
    order = np.argsort(np.array(texts, object), kind="stable")  # So that the file's plays no part.
    pairs, cosines = similar_rows([texts[row] for row in order])
    unnamed = np.array([name is None for name in named])[order[pairs]].all(0)
    pairs, cosines = pairs[:, unnamed], cosines[unnamed]
    links, count, before = np.array(groups)[order[pairs]], max(groups) + 1, _spread(groups, strata)
    largest = max(len(rows) / 4, *Counter(groups).values())
    for least in LIKENESS:
        near = links[:, cosines >= least]
        graph = coo_array((np.ones(near.shape[1]), near), (count, count))
        left, merged = connected_components(graph, directed=False)
        wider = merged[groups].tolist()
        after = _spread(wider, strata)
        enough = all(after[k] >= min(n, before[k]) for own in strata for k, n in own.items())
        fair = enough and left >= MIN_GROUPS and max(Counter(wider).values()) <= largest
        copied = len(set(labels)) < left == len(set(zip(wider, labels, strict=False))) < count
        if fair or (copied and least >= CLOSE):
            if left < count:
                log.remarks.append(
                    f"Near-duplicates (cosine {least} or more) are fitted or held out together, "
                    f"which makes {left:,} groups of {count:,}."
                )
            return wider
    return groups


def _spread[Stratum](
    groups: Sequence[int], strata: Sequence[Iterable[Stratum]]
) -> Counter[Stratum]:
    """How many groups each stratum is in."""
    seen = {(stratum, group) for group, own in zip(groups, strata, strict=True) for stratum in own}
    return Counter(stratum for stratum, _ in seen)


def _sharing_a_text(
    rows: Sequence[Sequence[Utterance]], named: Sequence[str | None], seed: int, log: Log
) -> list[int]:
    """Chats are joined by their prompts and by their responses.

    If that leaves no fair split, as when every response is "Yes" or "No", one of the two must be
    on both sides of it, and the log says which.
    """
    texts = [[said.text for said in row if not said.prompt] for row in rows]
    prompts = [[said.asked for said in row if said.prompt] for row in rows]
    responses = [
        ["\n".join(sorted(s.text for s in row))] * all(s.prompt and s.text for s in row)
        for row in rows
    ]

    def by(*kinds: list[list[str]]) -> list[int]:
        keys = zip(texts, *kinds, strict=True)
        return joined(
            [[*chain(*own)] or p for own, p in zip(keys, prompts, strict=True)], named, seed
        )

    def fair(groups: list[int]) -> bool:
        sizes = Counter(groups).values()
        return len(sizes) >= MIN_GROUPS and 2 * max(sizes) <= len(groups)

    groups = by(prompts, responses)
    if any(responses) and not fair(groups):
        for kind, new, old in (
            (prompts, "prompts", "responses"),
            (responses, "responses", "prompts"),
        ):
            if fair(apart := by(kind)):
                log.remarks.append(f"The {old} recur, so held-out rows have new {new} only.")
                return apart
    return groups


def joined(texts: Sequence[Sequence[str]], named: Sequence[str | None], seed: int) -> list[int]:
    """Rows that share a text or a group's name are joined. Groups are numbered by a seeded hash."""
    parent: dict[str, str] = {}

    def root(key: str) -> str:
        while parent.setdefault(key, key) != key:
            parent[key] = parent[parent[key]]
            key = parent[key]
        return key

    def digest(kind: str, text: str) -> str:
        plain = " ".join(folded(text).split())
        # A name sorts before any text, so two files with the same groups are split alike.
        return kind + hashlib.sha256(f"{seed} {kind} {plain}".encode()).hexdigest()

    firsts = []
    for own, name in zip(texts, named, strict=True):
        keys = [digest("text", text) for text in own]
        roots = [root(key) for key in keys + ([digest("group", name)] if name else [])]
        parent |= dict.fromkeys(roots, min(roots))
        firsts.append(keys[0])
    numbers = {key: n for n, key in enumerate(sorted({root(key) for key in firsts}))}
    return [numbers[root(key)] for key in firsts]
