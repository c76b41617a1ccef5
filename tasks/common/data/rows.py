"""Format-independent rows, the columns that a task requires, and cell parsers, which raise `ValueError`."""

import ast
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from tot_bench.core import UserError

_SEPARATORS = re.compile(r"[\s,;|]+")
_BRACKETS = str.maketrans("[](){}\"'−", "        -")  # brackets and quotes to spaces; ASCII minus
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}(?:\.0+)?")
_THOUSANDS = re.compile(r"(?<![0-9,])[0-9]{1,3}(?:,[0-9]{3})+(?![0-9]|,[0-9])")
_SURROGATE = re.compile("[\ud800-\udfff]")
_QUOTED = re.compile("|".join(rf"{quote}(?:[^{quote}\\\n]|\\.)*+{quote}" for quote in "\"'"))
_LIST_LITERAL = re.compile(rf"\[\s*+(?:(?:{_QUOTED.pattern})[,\s]*+)++\]")


Column = str | tuple[str, ...]  # a column name, or a tuple of aliases


@dataclass(frozen=True, slots=True)
class Layout:
    """The columns that a task requires. They also distinguish the header from a title above it."""

    required: tuple[Column, ...]
    id: Column = "id"
    # If set, columns may be unnamed. Returns whether a leading line is a title or header rather than data.
    is_heading: Callable[[str], bool] | None = None
    positional: tuple[str, ...] = ()  # column names for a JSON row that is a list
    # If set, the header is optional. Returns column names for a first row that looks like data, else None.
    names_without_header: Callable[[Sequence[str]], list[str] | None] | None = None
    settings: Mapping[Column, str] = field(default_factory=dict)  # the config key that renames each column

    def find_missing_columns(self, headers: Iterable[str]) -> list[Column]:
        names = set(map(normalize_column_name, headers))
        return [column for column in self.required if names.isdisjoint(_get_column_aliases(column))]

    def check_columns(self, location: str, headers: Collection[str]) -> None:
        if self.is_heading or not (missing := self.find_missing_columns(headers)):
            return
        available = ", ".join(filter(None, headers))[:200] or "no named columns"
        hint = f" Set {self.settings[missing[0]]}." if missing[0] in self.settings else ""
        raise UserError(f"{location}: there is no column '{_get_primary_name(missing[0])}'. It has: {available}.{hint}")


@dataclass(frozen=True, slots=True)
class Row:
    location: str  # file and row number, for error messages
    cells: Mapping[str, Any]  # keyed by `normalize_column_name`, or by "#position" if unnamed
    headers: Mapping[str, str] = field(default_factory=dict)  # the file's spelling of each key of `cells`
    delimiter: str | None = None  # set for a row of a table, whose cells are all text

    @classmethod
    def from_unnamed_cells(cls, location: str, values: Iterable[Any]) -> "Row":
        return cls(location, {f"#{position}": value for position, value in enumerate(values, 1)})

    def has(self, column: Column) -> bool:
        return not self.cells.keys().isdisjoint(_get_column_aliases(column))

    def get_header(self, column: Column) -> str:
        """Return the name of `column` as the file spells it, for error messages."""
        headers = filter(None, map(self.headers.get, _get_column_aliases(column)))
        return next(headers, _get_primary_name(column))

    def get(self, column: Column) -> Any:
        """Return the raw cell of `column` (a name or a tuple of aliases), or None if it is missing or blank."""
        for name in _get_column_aliases(column):
            if name in self.cells:
                return None if is_blank(self.cells[name]) else self.cells[name]
        return None

    def text(self, column: Column) -> str:
        """Return the cell of `column` as text. Raise `ValueError` if it is missing, blank or not a scalar."""
        if text := to_text(self.get(column)):
            return text
        raise ValueError(f"'{self.get_header(column)}' is {'empty' if self.has(column) else 'missing'}")

    def get_list(self, column: Column) -> list[Any] | None:
        """Return the cell as a list, parsing a list literal, or None if it is not a list."""
        cell = self.get(column)
        if isinstance(cell, str) and cell.lstrip().startswith("["):
            cell = parse_literal(cell.strip())
        return cell if isinstance(cell, list) else None

    def get_numbered_cells(self, count: int) -> list[Any]:
        """Return the cells of the columns numbered 1 to `count` (n1, n2, n3, n4), or an empty list."""
        for stem in (name[:-1] for name in self.cells if name.endswith("1")):
            names = [f"{stem}{number}" for number in range(1, count + 1)]
            if all(map(self.has, names)) and not self.has(f"{stem}{count + 1}"):
                return list(map(self.get, names))
        return []

    def values(self, column: Column) -> list[Any]:
        """Return the non-blank cell of `column` or, if there is no such column, all non-blank cells except the id."""
        values = [self.get(column)] if self.has(column) else [cell for name, cell in self.cells.items() if name != "id"]
        return [value for value in values if not is_blank(value)]


def iter_record_rows(source: object, records: Iterable[tuple[int, Any]], layout: Layout) -> Iterator[Row]:
    """Convert numbered records (dictionaries, lists or scalars) to rows, skipping blank ones."""
    for number, record in records:
        yield from _iter_flattened_rows(f"{source}, row {number}", record, layout)


def _iter_flattened_rows(location: str, record: Any, layout: Layout) -> Iterator[Row]:
    """Yield the row of `record`, or one row per nested record if only those have the required columns, as in MuSR."""
    row = _build_row(location, record, layout)
    if all(map(is_blank, row.cells.values())):
        return
    missing = layout.find_missing_columns(row.cells)
    for name, items in record.items() if missing and isinstance(record, dict) else ():
        is_record_list = isinstance(items, list) and items and all(isinstance(item, dict) for item in items)
        if is_record_list and not layout.find_missing_columns([*row.cells, *items[0]]):
            excluded = {normalize_column_name(name), *_get_column_aliases(layout.id)}
            shared = {key: cell for key, cell in record.items() if normalize_column_name(key) not in excluded}
            for number, item in enumerate(items, 1):
                yield from _iter_flattened_rows(f"{location}, item {number} of '{name}'", shared | item, layout)
            return
    if missing:
        layout.check_columns(location, list(row.headers.values()))
    yield row


def _build_row(location: str, record: Any, layout: Layout) -> Row:
    if isinstance(record, list) and len(record) <= len(layout.positional):
        record = dict(zip(layout.positional, record, strict=False))
    if not isinstance(record, dict):
        return Row.from_unnamed_cells(location, to_list(record))
    cells = dict(zip(normalize_column_names(location, record), record.values(), strict=True))
    nested = get_nested_fields(record)
    nested_cells = {normalize_column_name(name): cell for name, cell in nested.items()}
    return Row(location, nested_cells | cells, index_headers((*nested, *record)))


def get_nested_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of the objects in `record`, keyed by dotted names such as `question.stem`."""
    return {f"{name}.{key}": cell[key] for name, cell in record.items() if isinstance(cell, dict) for key in cell}


@lru_cache(maxsize=256)  # rows with the same columns share one dictionary
def index_headers(headers: tuple[str, ...]) -> dict[str, str]:
    """Return the headers by their normalized names."""
    return {normalize_column_name(header): header for header in headers}


@lru_cache(maxsize=4096)
def normalize_column_name(header: str) -> str:
    """Remove case, spaces and punctuation from a header. Combining marks, such as Devanagari vowels, are kept."""
    text = unicodedata.normalize("NFC", header.casefold())
    return "".join(char for char in text if char.isalnum() or unicodedata.category(char).startswith("M"))


def normalize_column_names(location: str, headers: Collection[str]) -> list[str]:
    names = list(map(normalize_column_name, headers))
    if len(set(names)) < len(names):
        counts = Counter(filter(None, names))
        for name, header in zip(names, headers, strict=True):
            if counts[name] > 1:
                raise UserError(f"{location}: two columns are named '{header}'.")
    return names


@lru_cache(maxsize=4096)
def _get_column_aliases(column: Column) -> tuple[str, ...]:
    return tuple(map(normalize_column_name, (column,) if isinstance(column, str) else column))


def _get_primary_name(column: Column) -> str:
    return column if isinstance(column, str) else column[0]


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value  # pandas writes NaN for a missing value


def to_text(value: Any) -> str:
    """Return a scalar cell as stripped text; empty if it is blank."""
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"expected text and found {str(value)[:60]}")
    text = "" if is_blank(value) else str(value).strip()
    if not text.isascii() and _SURROGATE.search(text):  # valid in JSON, but not encodable as UTF-8
        raise ValueError(f"{text[:60]!a} is not valid Unicode")
    return text


def to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def format_messages(messages: Sequence[Mapping[str, Any]]) -> str:
    """Join chat messages into one prompt. Roles are shown only in a conversation that has an assistant turn."""
    has_roles = any(message["role"] == "assistant" for message in messages)
    return "\n\n".join(f"{message['role']}: " * has_roles + get_message_text(message) for message in messages)


def get_message_text(message: Mapping[str, Any]) -> str:
    """Return the text of a chat message, without its reasoning and media parts."""
    parts = to_list(message.get("content"))
    return "\n".join(filter(None, (to_text(part.get("text") if isinstance(part, dict) else part) for part in parts)))


def parse_text_list(value: Any) -> list[str]:
    """Parse a list, a list literal, or text with items separated by newlines or "|"."""
    if not isinstance(value, list):
        text = to_text(value)
        value = parse_literal(text) if is_list_literal(text) or text.startswith('["') else re.split(r"[|\n]", text)
    return list(map(to_text, value))


def is_list_literal(text: str) -> bool:
    """Return whether `text` is quoted items in brackets, as JSON, pandas and `datasets` write a list to CSV."""
    return _LIST_LITERAL.fullmatch(text) is not None


def parse_literal(text: str) -> Any:
    """Parse a list or dictionary stored in a cell as JSON or as a Python literal."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if is_list_literal(text):  # NumPy prints no commas, and Python would join the items into one
            return [ast.literal_eval(item) for item in _QUOTED.findall(text)]
        if isinstance(value := ast.literal_eval(text), list | dict):
            return value
    raise ValueError(f"'{text[:40]}' is not a valid list. Save the data as JSON Lines or Parquet")


def parse_integers(value: Any) -> list[int]:
    """Parse `4 5 6 10`, `4,5,6,10`, `[4, 5, 6, 10]` or a list of such cells."""
    texts = [to_text(item) for cell in to_list(value) for item in to_list(cell) if not is_blank(item)]
    tokens = [token for text in texts for token in _tokenize_cell(text)]
    for token in tokens:
        if not _INTEGER.fullmatch(token):
            raise ValueError(f"'{token[:40]}' is not an integer")
    if 1 < len(texts) < len(tokens):  # such as a rank beside a puzzle
        raise ValueError("its numbers must be all in one cell, or one in each. Name their column 'numbers'")
    grouped = _THOUSANDS.search(texts[0]) if len(texts) == 1 else None
    if grouped and len(_tokenize_cell(grouped[0])) < len(tokens):
        raise ValueError(f"'{grouped[0][:40]}' could be one number or several. Write thousands without commas")
    return [int(token.partition(".")[0]) for token in tokens]


def is_mostly_words(line: str) -> bool:
    """Return whether `line` is a heading rather than a row of numbers, tolerating a typo in the numbers."""
    tokens = _tokenize_cell(line)
    numbers = [token for token in tokens if any(map(str.isdigit, token)) and not any(map(str.isalpha, token))]
    is_numbered_title = len(tokens) == 2 and tokens[0].isalpha()  # "Set 1"
    return is_numbered_title or len(numbers) < len(tokens) / 2


def _tokenize_cell(text: str) -> list[str]:
    return [token for token in _SEPARATORS.split(text.translate(_BRACKETS)) if token]
