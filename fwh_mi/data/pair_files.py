"""Users' tables of pairs, checked row by row. No model is needed, so it can come first."""

import re
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

from fwh_mi.data.tables import Log, Sheet, read_sheets
from fwh_mi.errors import require, require_type

ROLES = ("a", "b", "axis", "group", "answer_a", "answer_b")
KNOWN_SIDES = (
    ("a", "b"),
    ("sentence_good", "sentence_bad"),  # BLiMP
    ("clean_prefix", "patch_prefix"),  # feature-circuits
    ("grammatical", "ungrammatical"),  # Marvin and Linzen
    ("negative", "positive"),  # The direction points to positive, as in steering tools.
)
KNOWN_ANSWERS = (("answer_a", "answer_b"), ("clean_answer", "patch_answer"))

Columns = Mapping[str, str] | str | None  # As text, "a=before,b=after".


class Pair(NamedTuple):
    axis: str
    texts: tuple[str, str]
    sides: tuple[str, str]
    answers: tuple[str, str] | None
    group: str | None
    source: str


def load_pairs(
    source: object, columns: Columns = None, orient: str | None = None, log: Log | None = None
) -> list[Pair]:
    """The pairs of one file or DataFrame. See `read_pairs` for the arguments."""
    columns = _parse_columns(columns) if isinstance(columns, str) else columns
    require_type(columns or {}, Mapping, 'columns as {"a": NAME, "b": NAME}')
    require_type(orient or "", str, 'orient as "COLUMN" or "COLUMN=VALUE"')
    named = {role: _key(name) for role, name in (columns or {}).items()}
    require(named.keys() <= set(ROLES), f"columns can name only {', '.join(ROLES)}")

    def is_header(cells: list[str]) -> bool:
        return bool(_find(set(map(_key, cells)), named, ("a", "b"), KNOWN_SIDES))

    sheets = read_sheets(source, is_header)
    return [pair for sheet in sheets for pair in _pairs(sheet, named, orient, log or Log())]


def _parse_columns(text: str) -> dict[str, str]:
    items = [item.partition("=") for item in text.split(",") if item.strip()]
    require(all(name for _, _, name in items), "--columns takes ROLE=NAME, as in a=before,b=after")
    return {role.strip(): name for role, _, name in items}


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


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
    keys, source = [_key(cell) for cell in sheet.header], sheet.source
    require(keys, f"{source} is empty")
    has = "its columns are " + ", ".join(repr(cell[:30]) for cell in sheet.header[:15])
    wanted = dict(named) | ({"orient": _key(orient.partition("=")[0])} if orient else {})
    for name in wanted.values():
        require(name in keys, f"{source} has no column {name!r}; {has}")
    sides = _find(set(keys), named, ("a", "b"), KNOWN_SIDES)
    require(
        sides,
        f"{source} needs columns 'a' and 'b', but {has}. Both sides of a pair must share a row; if "
        "they do, name them with --columns a=NAME,b=NAME",
    )
    require(
        len(sides) == 1 or sides[0] == ("a", "b"),
        f"{source} has more than one pair of text columns; choose with --columns a=NAME,b=NAME",
    )
    wanted = {role: role for role in ROLES if role in keys} | wanted
    wanted = ({"axis": "factor"} if "factor" in keys else {}) | wanted
    wanted["a"], wanted["b"] = sides[0]
    if answers := _find(set(keys), named, ("answer_a", "answer_b"), KNOWN_ANSWERS):
        wanted["answer_a"], wanted["answer_b"] = answers[0]
    require(
        ("answer_a" in wanted) == ("answer_b" in wanted),
        f"{source} needs both answer_a and answer_b, or neither",
    )
    for name in wanted.values():
        require(keys.count(name) == 1, f"{source} has two columns named {name!r}")
    return {role: keys.index(name) for role, name in wanted.items()}


def _pairs(sheet: Sheet, named: Mapping[str, str], orient: str | None, log: Log) -> list[Pair]:
    places = _places(sheet, named, orient)
    require(sheet.rows, f"{sheet.source} has a header and no pairs")
    log.columns(sheet, places.values())
    sides = (_key(sheet.header[places["a"]]), _key(sheet.header[places["b"]]))
    pairs, labels = [], []
    for number, cells in sheet.rows:
        with log.row(source := f"{sheet.source}, row {number}"):
            row = sheet.cells(cells, places, spaced=("answer_a", "answer_b"))
            texts, answers = (
                (row["a"], row["b"]),
                (row.get("answer_a", ""), row.get("answer_b", "")),
            )
            require(texts[0] != texts[1], "the two sides are identical")
            if any(answers):
                _check_answers(answers)
            axis = unicodedata.normalize("NFC", row.get("axis", sheet.name).strip())
            pairs.append(
                Pair(
                    axis, texts, sides, answers if any(answers) else None, row.get("group"), source
                )
            )
            labels.append(_key(row.get("orient", "")))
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
    chosen = [_key(listed)] if _key(listed) in values else list(map(_key, listed.split(",")))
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
            pair = pair._replace(texts=pair.texts[::-1], answers=answers)
        turned.append(pair._replace(sides=sides))
    return turned
