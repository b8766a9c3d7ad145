"""Which column of a user's table plays which role."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from fwh_mi.data.tables import Sheet
from fwh_mi.errors import require, require_type

type Columns = Mapping[str, str] | str | None  # As text, "a=before,b=after".


def key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def named_roles(columns: Columns, roles: Sequence[str]) -> dict[str, str]:
    if isinstance(columns, str):
        items = [item.partition("=") for item in columns.split(",") if item.strip()]
        require(all(n for _, _, n in items), "--columns takes ROLE=NAME, as in a=before,b=after")
        columns = {role.strip(): name for role, _, name in items}
    require_type(columns or {}, Mapping, "columns as {ROLE: NAME}")
    named = {role: key(name) for role, name in (columns or {}).items()}
    require(named.keys() <= set(roles), f"columns can name only {', '.join(roles)}")
    return named


def listing(sheet: Sheet) -> str:
    require(sheet.header, f"{sheet.source} is empty")
    return "its columns are " + ", ".join(repr(cell[:30]) for cell in sheet.header[:15])


def places_of(sheet: Sheet, wanted: Mapping[str, str], advice: str = "") -> dict[str, int]:
    """`advice` is for a missing column that was looked for under its role's own name."""
    keys, has = [key(cell) for cell in sheet.header], listing(sheet)
    for role, name in wanted.items():
        cure = f"; {advice}" if advice and role == name else ""
        require(name in keys, f"{sheet.source} has no column {name!r}; {has}{cure}")
        require(keys.count(name) == 1, f"{sheet.source} has two columns named {name!r}")
    return {role: keys.index(name) for role, name in wanted.items()}
