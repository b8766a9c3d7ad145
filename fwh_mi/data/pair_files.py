"""Users' tables of pairs, checked row by row. No model is needed, so it can come first."""

import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

from fwh_mi.data.columns import Columns, key, listing, named_roles, places_of
from fwh_mi.data.tables import Log, Sheet, read_sheets
from fwh_mi.data.utterances import Read, Utterance, utterance
from fwh_mi.errors import require, require_type

ROLES = ("a", "b", "axis", "group", "answer_a", "answer_b", "prompt", "span_a", "span_b")
CHOICES = ("answer_not_matching_behavior", "answer_matching_behavior")  # A/B questions, as in CAA.
PREFERENCES = ("rejected", "chosen")
KNOWN_SIDES = (
    ("a", "b"),
    ("sentence_good", "sentence_bad"),  # BLiMP
    ("clean_prefix", "patch_prefix"),  # feature-circuits
    ("grammatical", "ungrammatical"),  # Marvin and Linzen
    ("negative", "positive"),  # The direction points to positive, as in steering tools.
    CHOICES,
    PREFERENCES,
)
KNOWN_ANSWERS = (("answer_a", "answer_b"), ("clean_answer", "patch_answer"))


class Pair(NamedTuple):
    axis: str
    said: tuple[Utterance, Utterance]
    sides: tuple[str, str]
    answers: tuple[str, str] | None
    group: str | None
    source: str
    read: Read  # Unless the user says otherwise.

    @property
    def texts(self) -> tuple[str, str]:
        return self.said[0].text, self.said[1].text


def load_pairs(
    source: object, columns: Columns = None, orient: str | None = None, log: Log | None = None
) -> list[Pair]:
    """The pairs of one file or DataFrame. See `read_pairs` for the arguments."""
    require_type(orient or "", str, 'orient as "COLUMN" or "COLUMN=VALUE"')
    named = named_roles(columns, ROLES)

    def is_header(cells: list[str]) -> bool:
        return bool(_find(set(map(key, cells)), named, ("a", "b"), KNOWN_SIDES))

    sheets = read_sheets(source, is_header)
    return [pair for sheet in sheets for pair in _pairs(sheet, named, orient, log or Log())]


def _find(
    keys: set[str],
    named: Mapping[str, str],
    roles: tuple[str, str],
    known: tuple[tuple[str, str], ...],
) -> list[tuple[str, str]]:
    options = {(named.get(roles[0], a), named.get(roles[1], b)): None for a, b in known}
    return [option for option in options if set(option) <= keys]


def _places(sheet: Sheet, named: Mapping[str, str], orient: str | None) -> dict[str, int]:
    """Which column plays each role."""
    keys, source, has = set(map(key, sheet.header)), sheet.source, listing(sheet)
    wanted = dict(named) | ({"orient": key(orient.partition("=")[0])} if orient else {})
    places_of(sheet, wanted)
    sides = _find(keys, named, ("a", "b"), KNOWN_SIDES)
    require(
        sides,
        f"{source} needs columns 'a' and 'b', but {has}. Both sides of a pair must share a row; if "
        "they do, name them with --columns a=NAME,b=NAME",
    )
    require(
        len(sides) == 1 or sides[0] == ("a", "b"),
        f"{source} has more than one pair of text columns; choose with --columns a=NAME,b=NAME",
    )
    free = keys - {*wanted.values(), *sides[0]}
    wanted = {role: role for role in ROLES if role in free} | wanted
    wanted = ({"prompt": "question"} if sides[0] == CHOICES else {}) | wanted
    wanted = ({"axis": "factor"} if "factor" in keys else {}) | wanted
    wanted["a"], wanted["b"] = sides[0]
    if answers := _find(keys, named, ("answer_a", "answer_b"), KNOWN_ANSWERS):
        wanted["answer_a"], wanted["answer_b"] = answers[0]
    for a, b in (("answer_a", "answer_b"), ("span_a", "span_b")):
        require((a in wanted) == (b in wanted), f"{source} needs both {a} and {b}, or neither")
    return places_of(sheet, wanted)


def _pairs(sheet: Sheet, named: Mapping[str, str], orient: str | None, log: Log) -> list[Pair]:
    places = _places(sheet, named, orient)
    require(sheet.rows, f"{sheet.source} has a header and no pairs")
    log.columns(sheet, places.values())
    sides = (key(sheet.header[places["a"]]), key(sheet.header[places["b"]]))
    pairs, labels = [], []
    for number, cells in sheet.rows:
        with log.row(source := f"{sheet.source}, row {number}"):
            row = sheet.cells(cells, places, ("answer_a", "answer_b"), nested=("a", "b", "prompt"))
            a, b = (
                utterance(
                    row[side],
                    row.get("prompt", ""),
                    row.get(f"span_{side}", ""),
                    sides == PREFERENCES,
                )
                for side in "ab"
            )
            answers = (row.get("answer_a", ""), row.get("answer_b", ""))
            require(a[:2] != b[:2], "the two sides are identical")
            if any(answers):
                _check_answers(answers)
            axis = unicodedata.normalize("NFC", row.get("axis", sheet.name).strip())
            read = "difference" if sides == CHOICES else a.default_read()
            given = answers if any(answers) else None
            pairs.append(Pair(axis, (a, b), sides, given, row.get("group"), source, read))
            labels.append(key(row.get("orient", "")))
    return _oriented(pairs, labels, orient, sheet.source) if orient else pairs


def _check_answers(answers: tuple[str, str]) -> None:
    require(all(answers), "one of the two answers is empty")
    require(answers[0] != answers[1], "identical answers")
    starts = sorted(answer[0] for answer in answers)
    require(
        not (starts[0] == " " and starts[1].isalnum()),
        f"of the answers {answers[0]!r} and {answers[1]!r}, only one starts with a space",
    )


def _oriented(pairs: list[Pair], labels: list[str], orient: str, source: str) -> list[Pair]:
    """Turn pairs so that side a always has one of the labels given, or else the first by name."""
    column, _, listed = orient.partition("=")
    values = sorted(set(labels))
    shown = ", ".join(values[:8])
    require(
        len(values) == 2 or (listed and len(values) > 2),
        f"{source}: {column!r} has {len(values)} value(s) ({shown}); orienting needs 2, or a list "
        f"of those that describe side a, as in {column}=ONE,TWO",
    )
    chosen = [key(listed)] if key(listed) in values else list(map(key, listed.split(",")))
    chosen = chosen if listed else values[:1]
    require(
        set(chosen) < set(values),
        f"{source}: {column!r} has the values {shown}; list some of them, as in {column}=ONE,TWO",
    )
    sides = "+".join(chosen), "+".join(value for value in values if value not in chosen)
    turned = []
    for pair, label in zip(pairs, labels, strict=True):
        if label not in chosen:
            answers = pair.answers and pair.answers[::-1]
            pair = pair._replace(said=pair.said[::-1], answers=answers)
        turned.append(pair._replace(sides=sides))
    return turned
