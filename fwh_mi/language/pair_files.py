"""Users' tables of pairs, checked row by row. No model is needed, so it can come first."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from fwh_mi.errors import require, require_type
from fwh_mi.language.tables import NESTED, Sheet, read_sheets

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


def load_pairs(source: Any, columns: Columns = None, orient: str | None = None) -> list[Pair]:
    """The pairs of one file or DataFrame. See `read_pairs` for the arguments."""
    columns = _parse_columns(columns) if isinstance(columns, str) else columns
    require_type(columns or {}, Mapping, 'columns as {"a": NAME, "b": NAME}')
    require_type(orient or "", str, 'orient as "COLUMN" or "COLUMN=VALUE"')
    named = {role: _key(name) for role, name in (columns or {}).items()}
    require(named.keys() <= set(ROLES), f"columns can name only {', '.join(ROLES)}")

    def is_header(cells: list[str]) -> bool:
        return bool(_find(set(map(_key, cells)), named, ("a", "b"), KNOWN_SIDES))

    sheets = read_sheets(source, is_header)
    return [pair for sheet in sheets for pair in _pairs(sheet, named, orient)]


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
    require(sides, f"{source} needs columns 'a' and 'b', but {has}; use --columns a=NAME,b=NAME")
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


def _pairs(sheet: Sheet, named: Mapping[str, str], orient: str | None) -> list[Pair]:
    places, width = _places(sheet, named, orient), len(sheet.header)
    require(sheet.rows, f"{sheet.source} has a header and no pairs")
    while not sheet.header[width - 1].strip() and sheet.header[0].strip():
        width -= 1
    padded = any(cell != cell.strip() for cell in sheet.header)  # As in "a, b".
    sides = (_key(sheet.header[places["a"]]), _key(sheet.header[places["b"]]))
    pairs, labels = [], []
    for number, cells in sheet.rows:
        source = f"{sheet.source}, row {number}"
        require(
            not "".join(cells[width:]).strip(),
            f"{source}: more cells than columns; put a text that holds the separator in quotes",
        )
        row = {role: cells[n] if n < len(cells) else "" for role, n in places.items()}
        require(
            not re.search("[\ud800-\udfff]", "".join(row.values())), f"{source}: broken Unicode"
        )
        require(NESTED not in row.values(), f"{source}: a cell is a list or an object, not text")
        answers = (row.pop("answer_a", ""), row.pop("answer_b", ""))
        if padded:
            row = {role: cell.strip(" ") for role, cell in row.items()}
            answers = (re.sub("^ +", " ", answers[0]), re.sub("^ +", " ", answers[1]))
        for role, cell in row.items():
            require(cell.strip(), f"{source}: the cell in {sheet.header[places[role]]!r} is empty")
        a, b = row["a"], row["b"]
        require(a != b, f"{source}: the two sides are identical")
        require(all(answers) or not any(answers), f"{source}: one of the two answers is empty")
        require(answers[0] != answers[1] or not any(answers), f"{source}: identical answers")
        axis, group = row.get("axis", sheet.name).strip(), row.get("group")
        pairs.append(Pair(axis, (a, b), sides, answers if all(answers) else None, group, source))
        labels.append(_key(row.get("orient", "")))
    return _oriented(pairs, labels, orient, sheet.source) if orient else pairs


def _oriented(pairs: list[Pair], labels: list[str], orient: str, source: str) -> list[Pair]:
    """Turn pairs so that side a always has the same label: the one given, or the first by name."""
    column, _, chosen = orient.partition("=")
    values = sorted(set(labels), key=lambda label: (label != _key(chosen), label))
    require(len(values) == 2, f"{source}: {column!r} has {len(values)} values; orienting needs 2")
    require(not chosen or _key(chosen) in values, f"{source}: {column!r} has only {values}")
    turned = []
    for pair, label in zip(pairs, labels, strict=True):
        if label != values[0]:
            answers = pair.answers and pair.answers[::-1]
            pair = pair._replace(texts=pair.texts[::-1], answers=answers)
        turned.append(pair._replace(sides=(values[0], values[1])))
    return turned
