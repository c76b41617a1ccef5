"""Read rows from a text, JSON, Excel or Parquet file. Cells keep their text: `007`, `NA` and `1.50` are not parsed."""

import csv
import gzip
import io
import json
import logging
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from tot_bench.core import UserError

from .delimited import DELIMITERS, read_table
from .logs import INSPECT_SUFFIX, convert_json_log, read_inspect_archive
from .rows import Layout, Row, get_nested_fields, iter_record_rows, to_list

logger = logging.getLogger(__name__)

MAX_BYTES = 256_000_000
TABLE_SUFFIXES, JSON_SUFFIXES = (".csv", ".tsv", ".txt"), (".json", ".jsonl", ".ndjson")
SUFFIXES = (*TABLE_SUFFIXES, *JSON_SUFFIXES, ".parquet", ".xlsx", INSPECT_SUFFIX)
# Unicode, and the code pages in which Excel on Windows saves CSV.
ENCODINGS = (
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1250", "cp1251", "cp1252", "cp1253",
    "cp1254", "cp1255", "cp1256", "cp932", "cp949", "gb18030", "big5hkscs",
)  # fmt: skip

_NON_WHITESPACE = re.compile(r"\S")


def get_format_suffix(file: Path) -> str:
    """Return the lowercase file extension, ignoring a final `.gz`."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


def read_file(file: Path, layout: Layout) -> Iterable[Row]:
    suffix = get_format_suffix(file)
    if suffix in TABLE_SUFFIXES:
        text = _read_text(file)
        return read_table(file, text, layout, "\t" if suffix == ".tsv" and "\t" in text else DELIMITERS)
    if suffix in JSON_SUFFIXES:
        return iter_record_rows(file, _read_json_records(file, layout), layout)
    if suffix == ".parquet":
        return iter_record_rows(file, enumerate(read_parquet(file), 1), layout)
    if suffix == ".xlsx":
        return _read_workbook(file, layout)
    if suffix == INSPECT_SUFFIX:
        return iter_record_rows(file, enumerate(read_inspect_archive(file), 1), layout)
    raise UserError(f"{file}: unsupported file extension {suffix!r}. Save it as one of {', '.join(SUFFIXES)}.")


def check_size(source: object, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{source} is {size / 1e6:,.0f} MB; the limit is {MAX_BYTES / 1e6:.0f} MB. Use a subset.")


def read_parquet(file: Path, columns: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
    """Yield the rows, restricted to those of `columns` that exist. Without `columns`, check the size limit first."""
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file) as table:
            if columns is None:
                groups = map(table.metadata.row_group, range(table.num_row_groups))
                check_size(file, sum(group.total_byte_size for group in groups))
            for batch in table.iter_batches(1024, columns=columns):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{file}: this is not a valid Parquet file ({error}).") from error


def _read_text(file: Path) -> str:
    import chardet

    try:
        with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UserError(f"{file} decompresses to more than the limit of {MAX_BYTES / 1e6:.0f} MB. Use a subset.")
        encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS)["encoding"]
        if encoding and not encoding.lower().startswith(("ascii", "utf")):
            if _is_mostly_utf8(data):  # a code page would garble every valid character
                data.decode()  # raises an error with the offset of the invalid byte
            logger.warning(
                "%s is not UTF-8 and was read as %s. If that is incorrect, save it as UTF-8.", file, encoding
            )
        return io.TextIOWrapper(io.BytesIO(data), encoding or "utf-8").read()
    except (EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"{file}: this is not a valid text file ({error}). Save it again as UTF-8.") from error


def _is_mostly_utf8(data: bytes) -> bool:
    """Return whether `data` has more valid non-ASCII UTF-8 characters than invalid sequences."""
    text = data.decode(errors="replace")
    return len(text) - len(text.encode("ascii", "ignore")) > 2 * text.count("\ufffd")


def _read_workbook(file: Path, layout: Layout) -> list[Row]:
    """Return the rows of the only visible sheet that has the required columns."""
    import openpyxl

    try:
        with ZipFile(file) as archive:
            check_size(file, sum(member.file_size for member in archive.infolist()))
        workbook = openpyxl.load_workbook(io.BytesIO(file.read_bytes()), read_only=True, data_only=True)
        texts = {sheet.title: _format_sheet(sheet) for sheet in workbook if sheet.sheet_state == "visible"}
    except (BadZipFile, zlib.error, KeyError, ValueError, SyntaxError) as error:
        raise UserError(f"{file}: this is not a valid Excel workbook ({error}).") from error
    tables, errors = {}, []
    for title, text in texts.items():
        try:
            tables[title] = read_table(file, text, layout, "\t")
        except UserError as error:  # a sheet of notes has no header
            errors.append(error)
    sheets = {title: rows for title, table in tables.items() if (rows := list(table))}
    if len(sheets) > 1:
        raise UserError(f"{file} has examples in several sheets: {', '.join(sheets)}. Hide or delete all but one.")
    if errors and not sheets:
        raise errors[0]
    return next(iter(sheets.values()), [])


def _format_sheet(sheet: Any) -> str:
    """Return the cells of an openpyxl sheet as tab-separated text, with numbers and dates in a locale-free format."""

    def format_cell(cell: Any) -> Any:
        if isinstance(cell.value, datetime):
            return str(cell.value).removesuffix(" 00:00:00")
        if cell.data_type != "n" or cell.value is None:
            return cell.value
        if "%" in cell.number_format:
            return f"{cell.value * 100:.15g}%"
        return f"{cell.value:.15g}" if isinstance(cell.value, float) else cell.value  # Excel shows 15 digits

    sheet.reset_dimensions()  # some programs store incorrect ones
    rows = [list(map(format_cell, row)) for row in sheet.rows]
    width = max((index for row in rows for index, cell in enumerate(row, 1) if cell is not None), default=0)
    check_size(f"The sheet '{sheet.title}'", width * len(rows))
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows((row + [None] * width)[:width] for row in rows)
    return text.getvalue()


def _read_json_records(file: Path, layout: Layout) -> Iterable[tuple[int, Any]]:
    """Return numbered records from one JSON document or from JSON Lines, regardless of the file extension."""
    documents = list(_iter_json_documents(file))
    if (records := convert_json_log(file, [document for _, document in documents])) is not None:
        return enumerate(records, 1)
    if len(documents) != 1:
        return documents
    document = documents[0][1]
    has_objects = any(isinstance(first, dict) for first in to_list(document)[:1])
    if get_format_suffix(file) != ".json" and not has_objects:  # one line, such as [4, 5, 6, 10]
        return documents
    # A wrapper, such as {"data": [...]}.
    if isinstance(document, dict) and layout.find_missing_columns(document | get_nested_fields(document)):
        lists = [value for value in document.values() if isinstance(value, list)]
        document = lists[0] if len(lists) == 1 else document
    return enumerate(to_list(document), 1)


def _iter_json_documents(file: Path) -> Iterator[tuple[int, Any]]:
    """Yield (line number, document) for each JSON document in the file."""
    text = _read_text(file)
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_reject_duplicate_keys)
    line, start, end = 1, 0, 0
    while match := _NON_WHITESPACE.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(f"{file}, line {error.lineno}: this is not valid JSON ({error.msg}).") from error
        except (ValueError, RecursionError) as error:
            raise UserError(f"{file}, from line {line}: {error}.") from error
        yield line, document


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key '{key}' twice")
    return record
