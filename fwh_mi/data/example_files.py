"""Users' tables of labelled examples, checked row by row. No model is needed."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fwh_mi import storage
from fwh_mi.data.columns import Columns, key, named_roles, places_of
from fwh_mi.data.groups import MIN_GROUPS, grouped
from fwh_mi.data.tables import NESTED, Log, Sheet, folded, read_sheets
from fwh_mi.data.utterances import Utterance, utterance
from fwh_mi.errors import require

ROLES = ("text", "prompt", "response", "messages", "group", "span", "answer")
KNOWN_TEXTS = ("text", "messages", "response", "statement", "sentence", "prompt")
MIN_ROWS, MAX_LEVELS, MAX_FACTORS = 4, 100, 100
CATEGORY = ":category"
# The widest gap between a number and the rest, in units of their range: for a number in a
# twentieth of the rows at most, and for a commoner one, which may well be a dose of its own.
RARE_GAP, COMMON_GAP = 3, 10


class Example(NamedTuple):
    said: Utterance
    labels: tuple[str, ...]
    answer: str
    group: str | None
    source: str


class Column(NamedTuple):
    """One factor's value in every row."""

    levels: tuple[str, ...] | None  # None for a number.
    codes: list[float]  # The number, or the place among `levels`.


class Examples(NamedTuple):
    """In an order that depends only on their content."""

    rows: list[Example]
    groups: list[int]
    held_out: set[int]
    factors: dict[str, Column]
    log: Log

    def fingerprint(self) -> str:
        return storage.fingerprint([[row[:4] for row in self.rows], self.groups, self.factors])


def load_examples(
    sources: Sequence[object],
    factors: str | Sequence[str],
    columns: Columns = None,
    seed: int = 0,
    skip_bad_rows: bool = False,
) -> Examples:
    """See `read_examples` for the arguments."""
    listed = [
        name.strip() for name in (factors.split(",") if isinstance(factors, str) else factors)
    ]
    names = [name.removesuffix(CATEGORY) for name in listed]
    require(
        all(names) and 0 < len(names) == len(set(map(key, names))) <= MAX_FACTORS,
        f"name 1 to {MAX_FACTORS} different factor columns, as in --factors label,topic",
    )
    named, log = named_roles(columns, ROLES), Log(skip_bad_rows)
    wanted = {*map(key, names), *named.values()}

    def is_header(cells: list[str]) -> bool:
        return wanted <= set(map(key, cells)) and len(cells) > len(names)

    sheets = [sheet for source in sources for sheet in read_sheets(source, is_header)]
    rows = [row for sheet in sheets for row in _examples(sheet, named, names, log)]
    rows = _well_spaced(rows, log)
    for n, name in enumerate(names):
        rows = rows if name != listed[n] else _tame(name, rows, n, log)
    log.require_rows(rows)
    rows.sort(key=lambda row: (*row[:3], row.group or ""))
    for row in rows:
        require(bool(row.answer) == bool(rows[0].answer), f"{row.source}: some rows have no answer")
    found = {name: _column(name, rows, n, name != listed[n]) for n, name in enumerate(names)}
    classes = {name: column.codes for name, column in found.items() if column.levels}
    strata = [{(name, codes[n]): 3 for name, codes in classes.items()} for n in range(len(rows))]
    texts, named_groups = [[row.said] for row in rows], [row.group for row in rows]
    groups = grouped(texts, named_groups, strata, seed, log, [row.labels for row in rows])
    require(
        len(set(groups)) >= MIN_GROUPS,
        f"{sheets[0].source}: there are {len(set(groups))} groups and a study needs {MIN_GROUPS} "
        "(near-duplicates, and rows that share a text or a group, count as one)",
    )
    return Examples(rows, groups, _held_out(groups, found), found, log)


def _examples(sheet: Sheet, named: Mapping[str, str], names: list[str], log: Log) -> list[Example]:
    keys = set(map(key, sheet.header))
    labels = {f"factor {n}": key(name) for n, name in enumerate(names)}
    free = keys - set(labels.values()) - set(named.values())
    wanted = {role: role for role in ROLES if role in free} | dict(named)
    texts = [role for role in KNOWN_TEXTS if role in named or role in free]
    body = next(
        (role for role in texts if role in named and role != "prompt"), next(iter(texts), "text")
    )
    wanted = {r: c for r, c in wanted.items() if r not in KNOWN_TEXTS or r == "prompt"} | {
        body: named.get(body, body)
    }
    places = places_of(sheet, wanted | labels, "name the texts' with --columns text=NAME")
    require(sheet.rows, f"{sheet.source} has a header and no examples")
    log.columns(sheet, places.values())
    found = []
    for number, cells in sheet.rows:
        with log.row(source := f"{sheet.source}, row {number}"):
            row = sheet.cells(cells, places, spaced=("answer",), nested=("messages", "prompt"))
            cell = NESTED + row[body].removeprefix(NESTED) if body == "messages" else row[body]
            said = utterance(
                "" if body == "prompt" else cell, row.get("prompt", ""), row.get("span", "")
            )
            require(
                said.text == said.text.rstrip(" \xa0"),
                "the text ends in a space, which would be the token read; remove it",
            )
            values = tuple(unicodedata.normalize("NFC", row[role].strip()) for role in labels)
            found.append(Example(said, values, row.get("answer", ""), row.get("group"), source))
    return found


def _well_spaced(rows: list[Example], log: Log) -> list[Example]:
    """An answer with no leading space is scored as the rest of its text's last word."""
    spaced, kept, glued = any(row.answer.startswith(" ") for row in rows), [], 0
    for row in rows:
        with log.row(row.source):
            joins = row.said.runs_into(row.answer)
            require(
                not (joins and spaced),
                f"unlike others, the answer {row.answer!r} starts with no space",
            )
            glued += joins
            kept.append(row)
    if glued:
        log.remarks.append(
            f"{glued} answers have no leading space, so they are scored as the rest of the last "
            "word."
        )
    return kept


def _tame(name: str, rows: list[Example], place: int, log: Log) -> list[Example]:
    """Without numbers so far from the rest, as -999 is, that they alone would set the slope."""
    numbers = [_number(row.labels[place]) for row in rows]
    if not all(map(math.isfinite, numbers)) or len(ordered := sorted(set(numbers))) < 3:
        return rows
    counts, quartiles = Counter(numbers), np.quantile(numbers, [0.25, 0.75], method="nearest")
    low, high = map(ordered.index, quartiles)
    if low == high:
        low, high = sorted(
            [low, *sorted(range(len(ordered)), key=lambda n: abs(ordered[n] - ordered[low]))[1:2]]
        )

    def within_reach(outer: int, inner: int) -> bool:
        if not 0 <= outer < len(ordered):
            return False
        widest = RARE_GAP if 20 * counts[ordered[outer]] <= len(rows) else COMMON_GAP
        return abs(ordered[outer] - ordered[inner]) <= widest * (ordered[high] - ordered[low])

    # From the middle half of the rows outwards.
    while (down := within_reach(low - 1, low)) or within_reach(high + 1, high):
        low, high = (low - 1, high) if down else (low, high + 1)
    kept = []
    for row, number in zip(rows, numbers, strict=True):
        with log.row(row.source):
            require(
                ordered[low] <= number <= ordered[high],
                f"{name!r} is {row.labels[place]}, and the rest run from {ordered[low]:g} to "
                f"{ordered[high]:g}; correct it, take logarithms, or ask for {name}{CATEGORY}",
            )
            kept.append(row)
    return kept


def _column(name: str, rows: list[Example], place: int, categorical: bool) -> Column:
    cells = [row.labels[place] for row in rows]
    numbers = list(map(_number, cells))
    numeric = all(map(math.isfinite, numbers))
    if numeric and len(set(numbers)) > 2 and not categorical:
        return Column(None, numbers)
    odd = [row for row, number in zip(rows, numbers, strict=True) if not math.isfinite(number)]
    looks_numeric = sum(bool(re.fullmatch(r"[-+]?\d[\d.,\s]*%?", cell)) for cell in cells)
    if odd and not categorical and 2 * looks_numeric > len(cells) and len(set(cells)) > 2:
        require(
            False,
            f"{odd[0].source}: {name!r} is {odd[0].labels[place]!r} among numbers; write it as "
            f"1234.5, or ask for {name}{CATEGORY}",
        )
    # 1.1 and 1.10 are two classes. Only a spreadsheet's 1.0 is taken for 1.
    spellings = cells if categorical else [re.sub(r"^(-?\d+)\.0$", r"\1", cell) for cell in cells]
    keys = [(n if numeric else 0, folded(s)) for n, s in zip(numbers, spellings, strict=True)]
    members: dict[tuple[float, str], list[Example]] = {}
    for value, row in zip(keys, rows, strict=True):
        members.setdefault(value, []).append(row)
    where = rows[0].source.rpartition(", row")[0]
    require(
        2 <= len(members) <= MAX_LEVELS,
        f"{where}: {name!r} has {len(members)} value(s); a factor takes 2 to {MAX_LEVELS}",
    )
    for each in members.values():
        require(
            len(each) >= MIN_ROWS,
            f"{each[0].source}: {name!r} is {each[0].labels[place]!r} in only {len(each)} row(s); "
            f"a value needs {MIN_ROWS}",
        )
    order = {value: n for n, value in enumerate(sorted(members))}
    return Column(
        tuple(members[value][0].labels[place] for value in order), [order[k] for k in keys]
    )


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _held_out(groups: list[int], factors: Mapping[str, Column]) -> set[int]:
    """Every third group among those with like labels, so that each value is on both sides."""
    columns = sorted((c for c in factors.values() if c.levels), key=lambda c: -len(c.levels or ()))
    labels: dict[int, list[set[float]]] = {group: [set() for _ in columns] for group in groups}
    for row, group in enumerate(groups):
        for seen, column in zip(labels[group], columns, strict=True):
            seen.add(column.codes[row])
    return set(sorted(labels, key=lambda group: ([*map(sorted, labels[group])], group))[1::3])
