"""Split tables by benchmark for the HTML report, with sort values, links to the explorer and downloads."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

import pandas as pd

from tot_bench.analysis.analysis import Analysis
from tot_bench.results.loader import redact_all_home_directories

from .formatting import GROUP_HEADER, MISSING, NAME_HEADER, Table, format_count, to_latex, write_csv

MAX_TABLE_ROWS = 1_000
_LEADING_NUMBER = re.compile(r"[<>≤≥~≈]?\s*([-+−]?)\$?(\d[\d,]*\.?\d*(?:e[-+]?\d+)?)(?![\w])")
_MAX_PRINTED_WORD_CHARS = 24  # longer words wrap
_CELL_PADDING = 2  # in characters
_SIGNIFICANCE_HEADER = "Significance"  # as the last column, it stays in view while a table scrolls

Cell = tuple[str, str | None, str | None]  # text, numeric sort value, link to the explorer


def build_html_tables(tables: Sequence[Table], analysis: Analysis, downloads: list[Any]) -> dict[str, dict[str, Any]]:
    """Return the template context of each table by name. Append each part's files to `downloads`, at its `key`."""
    summary = analysis.summary
    configs: dict[str, dict[str, str]] = {}
    for group, name, config in zip(summary["group"], summary["name"], summary["config"], strict=True):
        configs.setdefault(group, {})[name] = config
    return {table.name: _build_html_table(table, configs, downloads) for table in tables}


def _build_html_table(table: Table, configs: Mapping[str, Mapping[str, str]], downloads: list[Any]) -> dict[str, Any]:
    title, frame = table.title, table.frame
    if GROUP_HEADER in frame:
        frames = {
            str(group): rows.drop(columns=GROUP_HEADER) for group, rows in frame.groupby(GROUP_HEADER, sort=False)
        }
    else:  # the group that all rows share is named in the title
        group = next((group for group in configs if title.endswith(f": {group}")), next(iter(configs)))
        title, frames = title.removesuffix(f": {group}"), {group: frame}
    is_truncated = any(len(rows) > MAX_TABLE_ROWS for rows in frames.values())
    parts = {}
    for group, rows in frames.items():
        rows = rows.loc[:, ~rows.isin(["", MISSING]).all()]  # drop empty columns
        stem = f"{table.name}_{list(configs).index(group) + 1}" if len(configs) > 1 else table.name
        part = _build_table_section(table.name, rows.head(MAX_TABLE_ROWS), configs.get(group, {}))
        parts[group] = part | {"key": len(downloads), "file_stem": stem}
        downloads.append(_render_downloads(Table(stem, f"{title}: {group}", table.caption, rows, rows)))
    displayed = {
        "name": table.name,
        "title": title,
        "caption": table.caption,
        "row_count": format_count(len(frame), "row"),
    }
    return displayed | {"is_truncated": is_truncated, "parts": parts}


def _render_downloads(table: Table) -> dict[str, dict[str, list[str]]]:
    """Render the displayed cells as CSV and LaTeX, split into lines so that the page can reorder the rows."""
    buffer = io.BytesIO()
    write_csv(table.frame.map(_normalize_whitespace).rename(columns=_normalize_whitespace), buffer)
    csv_lines, latex_lines = (
        redact_all_home_directories(text).split("\n") for text in (buffer.getvalue().decode(), to_latex(table))
    )

    def split_lines(lines: list[str], start: int) -> dict[str, list[str]]:
        end = start + len(table.frame)
        return {"prefix": lines[:start], "rows": lines[start:end], "suffix": lines[end:]}

    return {"csv": split_lines(csv_lines, 1), "tex": split_lines(latex_lines, latex_lines.index(r"\midrule") + 1)}


def _normalize_whitespace(text: str) -> str:
    return " ".join(text.split())


def _build_table_section(table: str, frame: pd.DataFrame, configs: Mapping[str, str]) -> dict[str, Any]:
    columns = {str(header): texts.tolist() for header, texts in frame.items()}
    row_configs = [configs.get(name) for name in columns.get(NAME_HEADER, [""] * len(frame))]
    cells = [_build_cells(texts, _get_explorer_filter(table, header), row_configs) for header, texts in columns.items()]
    widths = [max(map(len, " ".join([header, *texts]).split()), default=0) for header, texts in columns.items()]
    return {
        "headers": list(columns),
        "rows": list(zip(*cells, strict=True)),
        "name_column": list(columns).index(NAME_HEADER) if NAME_HEADER in columns else 0,  # sticky
        "significance_column": len(columns) - 1 if frame.columns[-1] == _SIGNIFICANCE_HEADER else None,
        # The minimum width, which determines the font size in print.
        "characters": sum(min(width, _MAX_PRINTED_WORD_CHARS) + _CELL_PADDING for width in widths),
    }


def _get_explorer_filter(table: str, header: str) -> dict[str, str] | None:
    """Return the explorer filter that a column links to, or None if it has no links."""
    if header == NAME_HEADER:
        return {}
    if table == "failures":
        return {"outcome": header.lower()}
    if table == "failure_steps" and (step := re.fullmatch(r"Step (\d+)|No step", header)):
        return {"step": step[1] or "0"}
    if table == "summary" and header in ("Errors", "Unfinished", "Ungraded"):
        return {"outcome": header.lower().removesuffix("s")}
    return None


def _build_cells(texts: Sequence[str], filters: Mapping[str, str] | None, configs: Sequence[str | None]) -> list[Cell]:
    cells = []
    for text, number, config in zip(texts, _parse_sort_values(texts), configs, strict=True):
        is_empty = bool(filters) and not float(number or 0)
        link = None if filters is None or config is None or is_empty else f"#{urlencode({'config': config, **filters})}"
        cells.append((text, number, link))
    return cells


def _parse_sort_values(texts: Sequence[str]) -> Sequence[str | None]:
    """Return the leading number of each cell, or None for every cell of a text column."""
    matches = [_LEADING_NUMBER.match(text) for text in texts]
    has_digits_in_words = any(not match and re.search(r"\d", text) for text, match in zip(texts, matches, strict=True))
    if has_digits_in_words or not any(matches):
        return [None] * len(texts)
    return [(match[1].replace("−", "-") + match[2].replace(",", "")) if match else "" for match in matches]
