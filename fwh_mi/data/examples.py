"""From checked examples to a design: vary-one sets where there are groups, and none where not."""

import random
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import batched, pairwise

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.data.design import Design, Factor, Reader
from fwh_mi.data.example_files import CATEGORY, Column, Examples
from fwh_mi.data.groups import MIN_GROUPS
from fwh_mi.data.layout import Layout, Text, answer_table
from fwh_mi.data.utterances import Edited, Read
from fwh_mi.errors import require

MOST_ANSWERS = 100
NEIGHBOURS = 64  # In a larger set, a counterpart is sought this far either way in sorted order.


def examples_design(
    examples: Examples, reader: Reader, read: Read | None = None, edit: Edited | None = None
) -> Design:
    texts = [
        Text(
            row.said, group, group in examples.held_out, row.source, read or row.said.default_read()
        )
        for row, group in zip(examples.rows, examples.groups, strict=True)
    ]
    layout, factors, notes = Layout(reader, texts), {}, examples.log.notes()
    values = {name: _values(column) for name, column in examples.factors.items()}
    for name in examples.factors:
        factors[name], note = _factor(name, examples, layout, values)
        notes.append(f"{name}: {note}")
    together = _gathered([row.group for row in examples.rows])
    rivals = (
        [] if row.group is None or read != "difference" else together[row.group]
        for row in examples.rows
    )
    reads = [
        layout.read(n, [m for m in rows if layout.ids[m] != layout.ids[n]])
        for n, rows in enumerate(rivals)
    ]
    return layout.design(factors, notes, reads, edit)


def _values(column: Column) -> Float[Tensor, "row value"]:
    """A number as it is, two values as 0 and 1, and more as one column each."""
    codes = torch.tensor(column.codes, dtype=torch.float64)
    if column.levels is None or len(column.levels) == 2:
        return codes[:, None]
    return torch.nn.functional.one_hot(codes.long()).float()


def _factor(
    name: str, examples: Examples, layout: Layout, values: dict[str, Tensor]
) -> tuple[Factor, str]:
    (levels, codes), rows = examples.factors[name], examples.rows
    where, others = rows[0].source.rpartition(", row")[0], [n for n in values if n != name]
    held_out = torch.tensor([text.held_out for text in layout.texts])
    covariates = torch.cat(
        [torch.ones(len(rows), 1), *(_standard(values[n]) for n in others)], 1
    ).double()
    left = values[name] - covariates @ (
        torch.linalg.pinv(covariates, rtol=1e-6) @ values[name].double()
    )
    rank = len(levels or "ab") - 1
    require(
        _rank(left, values[name]) == rank,
        f"{where}: {name!r} is wholly or partly determined by {', '.join(map(repr, others))}, so "
        "their directions cannot be told apart; study one of them at a time",
    )
    rest = list(zip(*(examples.factors[n].codes for n in others), strict=True)) or [()] * len(rows)
    alike = _gathered([(row.group, other) for row, other in zip(rows, rest, strict=True)])
    sets = [
        s for (group, _), s in alike.items() if group is not None and len({codes[n] for n in s}) > 1
    ]
    kind = f"{len(levels)} values" if levels else f"a number (as classes, {name}{CATEGORY})"
    cells = None
    if sets:
        count = len({examples.groups[members[0]] for members in sets})
        require(
            count >= MIN_GROUPS,
            f"{where}: {name!r} varies alone within {count} group(s) and needs {MIN_GROUPS}; "
            "without the group column it would be estimated from class means",
        )
        cells = torch.full((len(rows),), -1)
        for number, members in enumerate(sets):
            cells[members] = number
        note = f"{kind}, in {len(sets):,} sets of rows that differ in no other factor."
    else:
        note = (
            f"{kind}. Observational: no group holds rows that differ in it alone, so it is "
            "estimated from class means, adjusted only for the other factors and the token read."
        )
    near = {row: found for s in sets for row, found in _counterparts(s, codes, layout.ids).items()}
    drawn = _pairs(sets or list(_gathered(held_out.tolist()).values()), codes, near)
    pairs = torch.tensor(drawn).view(-1, 2)
    fitted, scored = (pairs[held_out[pairs[:, 0]] == held] for held in (False, True))
    differences = (values[name][fitted[:, 1]] - values[name][fitted[:, 0]]).double()
    require(
        len(scored)
        and len(fitted)
        and torch.linalg.matrix_rank(differences.T @ differences, rtol=1e-9) == rank,
        f"{where}: some values of {name!r} are in too few groups to be both fitted and held out",
    )
    answers = _answers(examples, layout, codes, rest, near)
    if rows[0].answer and answers is None:
        note += (
            " It is not scored on the answers: they do not follow it, or it has too many values."
        )
    factor = Factor(
        values[name][:, None],
        pairs,
        answers=answers,
        sides=(levels[0], levels[1]) if levels and len(levels) == 2 else None,
        levels=levels,
        cells=cells,
        covariates=None if sets else covariates,
    )
    return factor, note


def _standard(values: Float[Tensor, "row value"]) -> Float[Tensor, "row value"]:
    return (values.double() - values.double().mean(0)) / values.double().std(0)


def _rank(left: Float[Tensor, "row value"], whole: Float[Tensor, "row value"]) -> int:
    """How many dimensions of `whole` are still there in `left`."""
    return int((torch.linalg.svdvals(left) > 1e-5 * (whole - whole.mean(0)).norm()).sum())


def _gathered[Key: Hashable](keys: Sequence[Key]) -> dict[Key, list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return rows


def _counterparts(
    members: list[int], codes: list[float], ids: list[list[int]]
) -> dict[int, dict[float, int]]:
    """For each row of a set and each value, the row with that value whose text is most like it.

    A set may hold several questions, and a donor must ask the same one as its base.
    """
    tokens = {row: {*ids[row], *pairwise(ids[row])} for row in members}
    by_value: dict[float, list[int]] = defaultdict(list)
    for row in sorted(members, key=ids.__getitem__):
        by_value[codes[row]].append(row)

    def nearest(row: int, rows: list[int]) -> int:
        if len(rows) == 1:
            return rows[0]
        place = bisect(rows, ids[row], key=ids.__getitem__)
        candidates = rows[max(0, place - NEIGHBOURS) : place + NEIGHBOURS]
        return min(candidates, key=lambda other: len(tokens[row] ^ tokens[other]))

    if len(by_value) == len(members):
        only = {code: rows[0] for code, rows in by_value.items()}
        return dict.fromkeys(members, only)
    return {
        row: {code: nearest(row, rows) for code, rows in by_value.items()} | {codes[row]: row}
        for row in members
    }


def _pairs(
    sets: list[list[int]], codes: list[float], near: Mapping[int, Mapping[float, int]]
) -> list[tuple[int, int]]:
    """Each row with its counterpart at a random other value. The lower value comes first."""
    stream, pairs = random.Random(0), set()
    for members in sets:
        ordered = sorted(members, key=codes.__getitem__)
        for run in _gathered([codes[row] for row in ordered]).values():
            for place in run if len(run) < len(ordered) else ():
                drawn = (run[-1] + 1 + stream.randrange(len(ordered) - len(run))) % len(ordered)
                row, other = ordered[place], ordered[drawn]
                other = near[row][codes[other]] if near else other
                pairs.add((row, other) if codes[row] < codes[other] else (other, row))
    return sorted(pairs)


def _answers(
    examples: Examples,
    layout: Layout,
    codes: list[float],
    rest: Sequence[Hashable],
    near: Mapping[int, Mapping[float, int]],
) -> Tensor | None:
    """For each row, what would follow it at each of the factor's values; None if that is the same.

    That is its own answer, or its counterpart's, or else the usual answer among
    rows with that value: first among those that agree with it on the other factors.
    """
    answers, levels = [row.answer for row in examples.rows], sorted(set(codes))
    if not answers[0] or len(levels) > MOST_ANSWERS:
        return None
    usual: dict[Hashable, str | None] = {}
    for keys in (zip(codes, rest, strict=True), codes):
        for key, rows in _gathered(list[Hashable](keys)).items():
            answer, count = Counter(answers[row] for row in rows).most_common(1)[0]
            usual[key] = answer if near or 2 * count > len(rows) else None

    def answer_at(row: int, level: float) -> str | None:
        other = row if level == codes[row] else near.get(row, {}).get(level)
        return (usual.get((level, rest[row])) or usual[level]) if other is None else answers[other]

    options = [[answer_at(row, level) for level in levels] for row in range(len(codes))]
    differing = sum(len(set(row)) > 1 for row in options)
    if any(None in row for row in options) or differing <= len(options) / 10:
        return None
    spelt = layout.following([(row, str(one)) for row, each in enumerate(options) for one in each])
    for place, tokens in enumerate(spelt):
        layout.require_room(
            place // len(levels), len(layout.ids[place // len(levels)]) + len(tokens) - 1
        )
    return answer_table(list(batched(spelt, len(levels), strict=True)))
