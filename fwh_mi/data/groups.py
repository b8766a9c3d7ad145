"""Which rows must stay on one side of the split."""

import hashlib
from collections.abc import Sequence

from fwh_mi.data.tables import folded

MIN_GROUPS = 8  # The fewest whose sign flips can give evidence: 2 in 256.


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
