"""From checked pairs to a design whose split cannot leak."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fwh_mi import storage
from fwh_mi.data.columns import Columns
from fwh_mi.data.groups import MIN_GROUPS, grouped
from fwh_mi.data.pair_files import Pair, load_pairs
from fwh_mi.data.tables import Log, folded
from fwh_mi.data.utterances import Edited, Read, answer_one_prompt
from fwh_mi.errors import require
lazy from fwh_mi.data.design import Design, Reader
lazy from fwh_mi.data.layout import Text
lazy from fwh_mi.data.texts import Axis, text_design

MAX_AXES = 100
SPACES = (" ", "\xa0")


class Split(NamedTuple):
    """Pairs by axis, each with its group, in an order that depends only on their content."""

    axes: dict[str, list[tuple[int, Pair]]]
    held_out: set[int]
    log: Log

    def fingerprint(self) -> str:
        """Of the content, wherever it was read from."""
        pairs = [(group, *pair[:4]) for members in self.axes.values() for group, pair in members]
        return storage.fingerprint(pairs)


def split_pairs(
    sources: Sequence[object],
    columns: Columns = None,
    orient: str | None = None,
    seed: int = 0,
    skip_bad_rows: bool = False,
) -> Split:
    pairs, log = list[Pair](), Log(skip_bad_rows)
    stems = [folded(Path(source).stem) for source in sources if isinstance(source, str | Path)]
    for source in sources:
        pairs += load_pairs(source, columns, orient, log)
    pairs = _consistent(pairs, log)
    log.require_rows(pairs)
    axes: dict[str, list[tuple[int, Pair]]] = {}
    spelling: dict[str, str] = {}
    strata = [{folded(pair.axis): MIN_GROUPS} for pair in pairs]
    numbers = grouped([p.said for p in pairs], [p.group for p in pairs], strata, seed, log)
    for group, pair in zip(numbers, pairs, strict=True):
        name = spelling.setdefault(folded(pair.axis), pair.axis)
        axes.setdefault(name, []).append((group, pair))
    require(0 < len(axes) <= MAX_AXES, f"there are {len(axes)} axes; a study takes 1 to {MAX_AXES}")

    decided: dict[int, bool] = {}
    for name, members in sorted(axes.items()):
        require(
            stems.count(folded(name)) < 2,
            f"two files are named {name!r}; rename one, or add an axis column",
        )
        members.sort(key=lambda member: (member[0], sorted(member[1].said), member[1][1:3]))
        groups, where = sorted({group for group, _ in members}), members[0][1].source
        require(
            len(groups) >= MIN_GROUPS,
            f"{where.rpartition(', row')[0]}: too few pairs; {name!r} has {len(groups)} and needs "
            f"{MIN_GROUPS} (pairs that share a text or a group count as one)",
        )
        wanted = round(len(groups) / 3) - sum(decided.get(group, False) for group in groups)
        decided |= {g: n < wanted for n, g in enumerate([g for g in groups if g not in decided])}
        held = sum(decided[group] for group in groups)
        require(
            2 <= held <= len(groups) - 3,
            f"the groups of {name!r} are tied to other axes' and cannot be split; try another seed",
        )
    return Split(axes, {group for group, held in decided.items() if held}, log)


def pairs_design(
    split: Split, reader: Reader, read: Read | None = None, edit: Edited | None = None
) -> Design:

    texts: list[Text] = []
    axes, notes = {}, split.log.notes()
    for name, members in split.axes.items():
        rows = [(len(texts) + 2 * n, len(texts) + 2 * n + 1) for n in range(len(members))]
        for group, pair in members:
            texts += [
                Text(said, group, group in split.held_out, pair.source, read or pair.read)
                for said in pair.said
            ]
        answers = [pair.answers for _, pair in members if pair.answers]
        axes[name] = Axis(rows, members[0][1].sides, answers or None)
        if repeats := len(members) - len({frozenset(pair.said) for _, pair in members}):
            notes.append(
                f"{name}: {repeats} pairs repeat or mirror another, and are fitted or held out "
                "with it."
            )
        if odd := [pair for _, pair in members if not "".join(pair.texts).isprintable()]:
            notes.append(
                f"{name}: line breaks, non-breaking spaces or invisible characters are read as "
                f"written, in {len(odd)} of the pairs (such as {odd[0].source})."
            )
    return text_design(reader, texts, axes, notes, edit)


def _consistent(pairs: list[Pair], log: Log) -> list[Pair]:
    """Those that agree with the rest of their axis."""
    answered = {folded(pair.axis) for pair in pairs if pair.answers}
    unspaced = {folded(p.axis) for p in pairs if not all(t.endswith(SPACES) for t in p.texts)}
    chats, kept = Counter[str](), []
    for pair in pairs:
        chats[folded(pair.axis)] += 1 if answer_one_prompt(*pair.said) else -1
    for pair in pairs:
        with log.row(pair.source):
            axis = folded(pair.axis)
            require(pair.answers or axis not in answered, f"no answers, but {pair.axis!r} has some")
            require(
                axis not in unspaced or not any(text.endswith(SPACES) for text in pair.texts),
                "a text ends in a space, which would be the token read; remove it",
            )
            require(
                chats[axis] <= 0 or answer_one_prompt(*pair.said),
                "the other pairs are two responses to one prompt; here a response is empty or the "
                "prompts differ",
            )
            kept.append(pair)
    return kept
