"""Reading a table's cells as text, from CSV, TSV, JSON, JSON Lines, xlsx or a DataFrame."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

lazy from openpyxl import load_workbook

from fwh_mi.errors import InputError, require, require_type

MAX_FILE_BYTES = 200_000_000
MAX_ROWS, MAX_COLUMNS = 500_000, 1000
HEADER_SEARCH_ROWS = 30
NESTED = "\0"  # Marks a cell that is a list or an object, and goes before it as JSON.
ROW_KEY = "key"  # The column for the keys of a JSON object of rows.
_NOT_UTF8 = "is not UTF-8 text; save it as CSV UTF-8 or as xlsx"

type Row = tuple[int, list[str]]  # Its number as the user's editor shows it, and its cells.
type IsHeader = Callable[[list[str]], bool]


class Log:
    """What was left out of some files: columns, and with `skipping` the rows that are at fault."""

    def __init__(self, skipping: bool = False) -> None:
        self.skipping, self.skipped, self.remarks = skipping, list[str](), list[str]()

    @contextmanager
    def row(self, source: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            advice = "--skip-bad-rows leaves such rows out"
            if not self.skipping:
                raise InputError(f"{source}: {error} ({advice})") from None
            self.skipped.append(f"{source}: {error}")

    def columns(self, sheet: "Sheet", used: Iterable[int]) -> None:
        left = set(range(len(sheet.header))) - set(used)
        if names := [repr(sheet.header[n]) for n in sorted(left) if sheet.header[n].strip()]:
            self.remarks.append(f"Columns not used in {sheet.source}: {', '.join(names)}.")

    def require_rows(self, kept: Sequence[object]) -> None:
        require(kept or not self.skipped, f"every row is bad, as in {next(iter(self.skipped), '')}")

    def notes(self) -> list[str]:
        skipped = f"Skipped {len(self.skipped):,} bad row(s). {'; '.join(self.skipped)}."
        return [skipped] * bool(self.skipped) + self.remarks


def folded(text: str) -> str:
    """Without the differences of case and of Unicode form that no reader would see as one."""
    return unicodedata.normalize("NFC", text).casefold()


class Sheet(NamedTuple):
    name: str
    source: str
    header: list[str]
    rows: list[Row]

    def cells(
        self,
        cells: list[str],
        places: Mapping[str, int],
        spaced: Sequence[str] = (),
        nested: Sequence[str] = (),
    ) -> dict[str, str]:
        """One row by role. Only the roles in `spaced` may be empty or keep a leading space."""
        width = len(self.header)
        while not self.header[width - 1].strip() and self.header[0].strip():
            width -= 1
        require(
            not "".join(cells[width:]).strip(),
            "more cells than columns; put a text that holds the separator in quotes",
        )
        row = {role: cells[n] if n < len(cells) else "" for role, n in places.items()}
        require(not re.search("[\ud800-\udfff]", "".join(row.values())), "broken Unicode")
        require(
            not any(cell.startswith(NESTED) for role, cell in row.items() if role not in nested),
            "a cell is a list or an object, not text",
        )
        if any(cell != cell.strip() for cell in self.header):  # As in "a, b".
            row = {
                role: re.sub("^ +", " ", cell) if role in spaced else cell.strip(" ")
                for role, cell in row.items()
            }
        for role, cell in row.items():
            require(
                role in spaced or cell.strip(),
                f"the cell in {self.header[places[role]]!r} is empty",
            )
        return row


def read_sheets(source: Any, is_header: IsHeader) -> list[Sheet]:
    """The header is the first row that `is_header` accepts, or else the first row of all."""
    if hasattr(source, "itertuples"):
        cells = source.astype(object).where(source.notna(), None).itertuples(index=False)
        rows = enumerate(map(_texts, [source.columns, *cells]))
        return [_sheet("pairs", "the DataFrame", rows, is_header)]
    require_type(source, str | PathLike, "a path or a DataFrame")
    path = Path(source)
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        with _opening(path):
            return _workbook(path, is_header)
    text = _read_text(path)
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    found = _json_rows(text, path, is_header) if is_json else _delimited_rows(text, path, is_header)
    return [_sheet(path.stem, str(path), found, is_header)]


def read_lines(path: Path) -> list[str]:
    """Those that are not blank, without the space around them."""
    return list(filter(None, map(str.strip, _read_text(path).split("\n"))))


def _read_text(path: Path) -> str:
    with _opening(path):
        text = path.read_text(encoding="utf-8-sig")
    require("\0" not in text, f"{path} {_NOT_UTF8}")
    return text


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        size = path.stat().st_size
        require(size <= MAX_FILE_BYTES, f"{path} has {size / 1e6:,.0f} MB; the limit is 200 MB")
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} {_NOT_UTF8}") from error


def _sheet(name: str, source: str, rows: Iterable[Row], is_header: IsHeader) -> Sheet:
    filled = list(islice((row for row in rows if "".join(row[1]).strip()), MAX_ROWS + 2))
    require(len(filled) <= MAX_ROWS + 1, f"{source} has over {MAX_ROWS:,} rows, the limit")
    top = enumerate(filled[:HEADER_SEARCH_ROWS])
    start = next((n for n, (_, cells) in top if is_header(cells)), 0)
    header = filled[start][1] if filled else []
    # Files joined end to end repeat their header.
    return Sheet(name, source, header, [row for row in filled[start + 1 :] if row[1] != header])


def _delimited_rows(text: str, path: Path, is_header: IsHeader) -> Iterator[Row]:
    top = [line[:10_000] for line in text.lstrip().split("\n", 200)[:200]]
    fitting = (
        s for line in top for s in "\t,;|" if is_header(next(csv.reader([line], delimiter=s)))
    )
    separator = next(fitting, max("\t,;|", key=top[0].count))
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, row {line}: {error}; put a cell that has quotes in quotes, doubling its own"
        ) from error


def _json_rows(text: str, path: Path, is_header: IsHeader) -> list[Row]:
    """A list of objects, one object a line, or one object of columns or of rows."""
    decoder, blank = json.JSONDecoder(parse_int=str, parse_float=str), re.compile(r"\S")
    records: list[tuple[int, Any]] = []
    end, counted, line = 0, 0, 1
    while start := blank.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, end = decoder.raw_decode(text, start.start())
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}") from error
        records.append((line, value))
    if len(records) == 1:
        records = list(enumerate(_unwrapped(records[0][1], is_header), 1))
    for number, record in records:
        require(isinstance(record, dict), f"{path}, row {number}: expected an object of columns")
    header = list(dict.fromkeys(key for _, record in records for key in record))
    require(
        len(header) <= MAX_COLUMNS, f"{path} has over {MAX_COLUMNS:,} different keys, the limit"
    )
    return [(0, header), *((n, _texts(map(record.get, header))) for n, record in records)]


def _unwrapped(value: Any, is_header: IsHeader) -> list[Any]:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(lists) == 1:
        return lists[0]
    if not all(isinstance(column, list | dict) for column in value.values()):
        return [value]
    columns = {k: c if isinstance(c, dict) else dict(enumerate(c)) for k, c in value.items()}
    labels = dict.fromkeys(label for column in columns.values() for label in column)
    # Keyed by row, if the inner keys are the header, or else if there are fewer of them.
    by_row = is_header([ROW_KEY, *map(str, labels)]) or len(labels) < len(value)
    if by_row and all(isinstance(c, dict) for c in value.values()) and not is_header(list(value)):
        return [{ROW_KEY: name} | row for name, row in value.items()]
    return [{key: column.get(label) for key, column in columns.items()} for label in labels]


def _workbook(path: Path, is_header: IsHeader) -> list[Sheet]:
    """Every sheet that has the columns. If there are several, each is named for its tab."""

    sheets = []
    try:
        book = load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        for tab in book.worksheets:
            tab.reset_dimensions()  # Some programs store a wrong size, which would cut rows off.
            rows = enumerate(map(_texts, tab.iter_rows(values_only=True)), 1)
            sheets.append(_sheet(tab.title, f"{path}, sheet {tab.title!r}", rows, is_header))
    except InputError:
        raise
    except Exception as error:  # openpyxl has no one exception for a damaged file.
        raise InputError(f"{path} is damaged or is not an xlsx workbook ({error!r})") from error
    names = set().union(*(_names(sheet) for sheet in sheets if is_header(sheet.header)))
    # A tab with only some of the columns is kept, so that it is refused and not passed over.
    sheets = [sheet for sheet in sheets if _names(sheet) & names] or sheets[:1]
    return sheets if len(sheets) > 1 else [sheets[0]._replace(name=path.stem)]


def _names(sheet: Sheet) -> set[str]:
    return {cell.strip().casefold() for cell in sheet.header} - {""}


def _texts(cells: Iterable[object]) -> list[str]:
    return list(map(_text, cells))


def _text(cell: object) -> str:
    if isinstance(cell, list | dict) or bool(getattr(cell, "shape", ())):  # Parquet gives arrays.
        return NESTED + json.dumps(
            cell, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)
        )
    return "" if cell is None else str(cell)
