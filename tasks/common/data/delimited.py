"""Find the delimiter and the header of a table from the task's required columns, and convert its lines to rows."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from tot_bench.core import UserError

from .rows import Layout, Row, index_headers, normalize_column_name, normalize_column_names

MAX_HEADER_SEARCH_ROWS = 30  # non-blank rows
DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # a control character that does not occur in text


class TableLine(NamedTuple):
    number: int  # 1-based, as a spreadsheet numbers it
    cells: list[str]
    delimiter: str

    @property
    def filled_cell_count(self) -> int:
        return sum(map(bool, self.cells))


def read_table(file: Path, text: str, layout: Layout, delimiters: str = DELIMITERS) -> Iterable[Row]:
    first_lines = {delimiter: _read_first_lines(file, text, delimiter) for delimiter in delimiters}
    candidates = list(chain(*first_lines.values()))
    if not candidates:
        list(_iter_lines(file, text, delimiters[0]))  # raises if the cause is invalid quoting
        return []
    # A title may match a column name ("Puzzles"), so prefer the fewest missing columns, then the most cells.
    header = min(
        candidates,
        key=lambda line: (len(layout.find_missing_columns(line.cells)), -line.filled_cell_count, line.number),
    )
    if layout.find_missing_columns(header.cells):
        header = _infer_header(first_lines, layout) or header
    layout.check_columns(f"{file}, row {header.number}", header.cells)
    if layout.is_heading and layout.find_missing_columns(header.cells):
        if file.name.lower().endswith((".txt", ".txt.gz")):
            numbered = enumerate(text.split("\n"), 1)
            lines = (TableLine(number, [line.strip()], NO_DELIMITER) for number, line in numbered if line.strip())
            return _iter_rows_without_header(file, lines, layout.is_heading)
        split_counts = {
            delimiter: sum(len(line.cells) > 1 for line in lines) for delimiter, lines in first_lines.items()
        }
        delimiter = max(reversed(delimiters), key=split_counts.__getitem__)  # in a tie, commas are part of the cells
        return _iter_rows_without_header(file, _iter_lines(file, text, delimiter), layout.is_heading)
    delimiter = header.delimiter if len(header.cells) > 1 else NO_DELIMITER  # with one column, `4,5,6,10` is one cell
    body = (line for line in _iter_lines(file, text, delimiter) if line.number > header.number)
    return _iter_rows_with_header(file, header, body)


def _iter_lines(file: Path, text: str, delimiter: str) -> Iterator[TableLine]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            line = TableLine(number, [cell.strip() for cell in cells], delimiter)
            if line.filled_cell_count:
                yield line
    except csv.Error as error:
        raise UserError(
            f"{file}, row {number + 1}: invalid quoting ({error}). Quote the cell, and double each quote inside it."
        ) from error


def _read_first_lines(file: Path, text: str, delimiter: str) -> list[TableLine]:
    lines: list[TableLine] = []
    with suppress(UserError):  # valid quoting can fail under the wrong delimiter
        for line in islice(_iter_lines(file, text, delimiter), MAX_HEADER_SEARCH_ROWS):
            lines.append(line)
    return lines


def _infer_header(first_lines: Mapping[str, list[TableLine]], layout: Layout) -> TableLine | None:
    """Infer the header of a table that has none, with the delimiter that gives the most rows the same columns."""
    headers: list[tuple[int, TableLine]] = []
    for delimiter, lines in first_lines.items():
        first = next((line for line in lines if line.filled_cell_count > 1), None)
        if first and layout.names_without_header:
            names = layout.names_without_header(first.cells[: _find_last_filled_position(first.cells)])
            if names and not layout.find_missing_columns(names):
                row_count = sum(len(line.cells) == len(first.cells) for line in lines)
                headers.append((row_count, TableLine(first.number - 1, names, delimiter)))
    return max(reversed(headers), key=lambda pair: pair[0])[1] if headers else None


def _iter_rows_with_header(file: Path, header: TableLine, lines: Iterable[TableLine]) -> Iterator[Row]:
    names = normalize_column_names(f"{file}, row {header.number}", header.cells)
    named_count = _find_last_filled_position(names)
    headers, max_cells = index_headers(tuple(header.cells)), 0
    for number, cells, delimiter in lines:
        if cells == header.cells:  # repeated header of concatenated files
            continue
        max_cells = max_cells or max(len(cells), len(names))  # spreadsheets pad all rows equally
        if not named_count <= len(cells) <= max_cells or any(cells[named_count:]):
            raise UserError(
                f"{file}, row {number}: it has {len(cells)} cells and the header has {named_count}. "
                f"A cell with {delimiter!r} in it needs quotes, and an empty cell needs its {delimiter!r}."
            )
        named_cells = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        yield Row(f"{file}, row {number}", named_cells, headers, delimiter)


def _iter_rows_without_header(
    file: Path, lines: Iterator[TableLine], is_heading: Callable[[str], bool]
) -> Iterable[Row]:
    """Return the rows below the headings. The last heading is the header if it has a name for each cell."""
    heading = None
    for line in lines:
        if is_heading(" ".join(line.cells)):
            heading = line
            continue
        rows = chain([line], lines)
        name_count = sum(map(bool, map(normalize_column_name, heading.cells))) if heading else 0
        if heading and len(heading.cells) == len(line.cells) and name_count > 1:
            return _iter_rows_with_header(file, heading, rows)
        return (Row.from_unnamed_cells(f"{file}, row {row.number}", row.cells) for row in rows)
    return []


def _find_last_filled_position(cells: list[str]) -> int:
    """Return the 1-based position of the last non-empty cell."""
    return max(position for position, cell in enumerate(cells, 1) if cell)
