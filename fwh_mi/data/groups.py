"""Which rows must stay on one side of the split."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from itertools import chain

from fwh_mi.data.tables import Log, folded
from fwh_mi.data.utterances import Utterance

MIN_GROUPS = 8  # The fewest whose sign flips can give evidence: 2 in 256.


def grouped(
    rows: Sequence[Sequence[Utterance]], named: Sequence[str | None], seed: int, log: Log
) -> list[int]:
    """Each row's group. Chats are joined by their prompts and by their responses.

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
