"""Format numbers, names and tables for display, and export tables as CSV, Markdown and LaTeX."""

import io
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tot_bench.analysis.curves import ANYTIME
from tot_bench.analysis.sample_curves import BEST_BY_SCORE, MAJORITY, WEIGHTED
from tot_bench.analysis.units import COMPUTE_UNITS
from tot_bench.results.loader import PARTIAL_MARKER, Record, to_records

from .latex import escape_latex

MISSING = "–"


def format_amount(value: float) -> str:
    """Format `value` with three significant digits, or all of its integer digits, and no exponent."""
    if math.isnan(value):
        return MISSING
    if value == 0 or abs(value) >= 100:
        return f"{value:,.0f}"
    decimals = 2 - math.floor(math.log10(abs(value)))
    return f"{value:.{decimals}f}".rstrip("0").rstrip(".")


def format_count(number: float, noun: str) -> str:
    """Format a count with its noun, such as "1 job" or "1,200 tokens"."""
    return f"{format_amount(number)} {noun}{'' if number == 1 else 's'}"


PARTIAL_NOTE = f"{PARTIAL_MARKER} Some requests have no recorded completion, so a live run could score more or less."
UNEQUAL_TOKENS_NOTE = "The models differ, so equal tokens are not equal compute."
DERIVED_MARKER = "*"
_DERIVATIONS = {
    ANYTIME: "nodes=N is what a longer search would have submitted after N nodes",
    MAJORITY: "a vote at k submits the most frequent answer of k samples",
    WEIGHTED: "a weighted vote submits the answer with the highest total score among k samples",
    BEST_BY_SCORE: "best by score submits the one of k samples with the highest evaluator score or confidence",
}

MAX_LISTED_NAMES = 3
_DECIMAL = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


def format_unit_amount(amount: float, unit: str) -> str:
    """Format a stored amount in the display scale of `unit`, without its label."""
    return format_amount(amount / COMPUTE_UNITS[unit].scale)


def format_usage(amount: float, unit: str) -> str:
    """Format a stored amount with its unit, such as "250 TFLOPs" or "$0.02"."""
    text = format_unit_amount(amount, unit)
    return f"${text}" if unit == "cost_usd" else f"{text} {COMPUTE_UNITS[unit].label}"


def mark_derived_name(name: str, kind: str) -> str:
    """Append `DERIVED_MARKER` to the name of a curve point that was not run itself."""
    return name + DERIVED_MARKER if kind in _DERIVATIONS else name


def format_point_name(point: Record) -> str:
    name = mark_derived_name(point["name"], point["kind"])
    return f"{name} {PARTIAL_MARKER}" if point["partial"] else name


def explain_derived_points(kinds: Iterable[str]) -> str:
    """Return the note for `DERIVED_MARKER` that defines each of `kinds`, or "" if none is derived."""
    present = set(kinds)
    definitions = "; ".join(text for kind, text in _DERIVATIONS.items() if kind in present)
    return definitions and f"{DERIVED_MARKER} Not run, but derived from a run's stored completions: {definitions}."


def format_percent(fraction: float) -> str:
    return MISSING if math.isnan(fraction) else f"{100 * fraction:z.1f}"


def format_interval(fraction: float, low: float, high: float) -> str:
    return (
        MISSING
        if math.isnan(fraction)
        else f"{format_percent(fraction)} [{format_percent(low)}, {format_percent(high)}]"
    )


def format_score_range(row: Any, name: str = "score") -> str:
    """Format a score as a percentage, or as lower and upper bounds if some episodes are ungraded."""
    lower_bound, upper_bound = format_percent(row[f"{name}_least"]), format_percent(row[f"{name}_most"])
    return lower_bound if lower_bound == upper_bound else f"{lower_bound} to {upper_bound}"


def format_score_interval(row: Any) -> str:
    if math.isnan(row["score_low"]):
        return MISSING
    return f"{format_score_range(row)} [{format_percent(row['score_low'])}, {format_percent(row['score_high'])}]"


def format_example_count(row: Any) -> str:
    """Format the number of graded examples, with the total if some are ungraded."""
    graded, reached = row["examples"], row["examples_reached"]
    return f"{graded:,.0f}" if graded in (0, reached) else f"{graded:,.0f} of {reached:,.0f}"


def format_difference(row: Any) -> str:
    return format_interval(row["difference"], row["low"], row["high"])


def format_percentage_points(difference: float, low: float, high: float) -> str:
    return f"{format_percent(difference)} points (95% CI {format_percent(low)} to {format_percent(high)})"


def format_p_value(p: float) -> str:
    if math.isnan(p):
        return MISSING
    return f"{p:.3f}" if p >= 0.001 else "<0.001"


def get_natural_sort_key(value: str) -> tuple[float, list[tuple[int, str]]]:
    """Return a key that sorts numbers by value, before text, and "level 2" before "level 10"."""
    number = float(value) if _DECIMAL.fullmatch(value) else math.inf
    return number, [(len(part) if part.isdecimal() else 0, part) for part in re.split(r"(\d+)", value.casefold())]


def join_names(names: Sequence[str], max_names: int = MAX_LISTED_NAMES) -> str:
    if len(names) > max_names + 1:
        names = [*names[:max_names], f"{len(names) - max_names} others"]
    *others, last = map(escape_name, names)
    return f"{', '.join(others)} and {last}" if others else last


def escape_name(name: str) -> str:
    """Quote a name that contains a comma, so that it reads as one list item."""
    return f"“{name}”" if "," in name else name


GROUP_HEADER, NAME_HEADER = "Benchmark", "Configuration"

# Display labels for the values of the `verdict` column.
SIGNIFICANCE_LABELS = {
    "distinguishable": "significant",
    "not distinguishable": "not significant",
    "no verdict": "not tested",
}
_BOUNDS_NOTE = "Ranges: bounds for ungraded episodes, from all incorrect to all correct."


@dataclass(frozen=True)
class Table:
    name: str  # file stem
    title: str
    caption: str
    frame: pd.DataFrame  # formatted cells; a numeric cell starts with its number
    data: pd.DataFrame  # unformatted values, exported as CSV


def build_table(
    name: str,
    title: str,
    caption: str,
    rows: pd.DataFrame,
    columns: Mapping[str, Any],
    data: pd.DataFrame | None = None,
) -> Table:
    """Build a table from `columns` and the group and name of `rows`. A group common to all rows goes in the title."""
    cells: dict[str, Any] = {}
    groups = set(rows["group"].tolist())
    if len(groups) == 1:
        title = f"{title}: {groups.pop()}"
    else:
        cells[GROUP_HEADER] = rows["group"]
    if "name" in rows:
        cells[NAME_HEADER] = rows["name"]
    texts = {header: list(map(str, values)) for header, values in (cells | dict(columns)).items()}
    frame = pd.DataFrame(texts, dtype=object)
    data = rows if data is None else data
    if "score_least" in data and (data["score_most"] > data["score_least"]).any():
        caption += f" {_BOUNDS_NOTE}"
    if any(PARTIAL_MARKER in cell for cell in frame.to_numpy().flat):
        caption += f" {PARTIAL_NOTE}"
    return Table(name, title, caption, frame, data)


def format_rows(data: pd.DataFrame, format_row: Callable[[Record], str]) -> list[str]:
    return [format_row(row) for row in to_records(data)]


_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r\n])"
_NUMBER = r"^[+-]?\d+(\.\d+)?$"
_STARTS_WITH_NUMBER = re.compile(r"[-<]?\d|–?$")


def render_table_files(tables: Sequence[Table]) -> dict[str, str]:
    """Render each table as CSV, Markdown and LaTeX, keyed by file name."""
    files = {}
    for table in tables:
        buffer = io.BytesIO()
        write_csv(table.data, buffer)
        files[f"{table.name}.csv"] = buffer.getvalue().decode()
        files[f"{table.name}.md"] = to_markdown(table)
        files[f"{table.name}.tex"] = to_latex(table)
    return files


def write_csv(frame: pd.DataFrame, path: Path | BinaryIO) -> None:
    """Write `frame` as CSV, prefixing an apostrophe to text that a spreadsheet would evaluate as a formula."""
    series_list = (values.astype("string") if values.dtype == object else values for _, values in frame.items())
    columns = [_escape_formulas(pa.array(values, from_pandas=True)) for values in series_list]
    headers = _escape_formulas(pa.array(list(map(str, frame.columns)))).to_pylist()
    pyarrow.csv.write_csv(pa.table(columns, names=headers), path)


def to_markdown(table: Table) -> str:
    alignments = ["---:" if is_number else ":---" for is_number in detect_numeric_columns(table.frame)]
    header, *rows = (list(map(_escape_markdown, row)) for row in _list_rows(table.frame))
    lines = [f"| {' | '.join(row)} |" for row in (header, alignments, *rows)]
    return "\n".join([f"**{_escape_markdown(table.title)}**", "", *lines, "", _escape_markdown(table.caption), ""])


def to_latex(table: Table) -> str:
    """Render `table` as LaTeX that requires the booktabs and adjustbox packages, and amssymb for rare symbols."""
    alignment = "".join("r" if is_number else "l" for is_number in detect_numeric_columns(table.frame))
    header, *rows = (" & ".join(map(escape_latex, row)) + r" \\" for row in _list_rows(table.frame))
    lines = [
        r"\begin{table*}",
        r"\centering\small",
        rf"\caption{{{escape_latex(f'{table.title}. {table.caption}')}}}",
        rf"\label{{tab:{table.name}}}",
        r"\begin{adjustbox}{max width=\linewidth, max totalheight=0.85\textheight}",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{adjustbox}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _escape_formulas(column: pa.Array) -> pa.Array:
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column
    has_formula_prefix = pc.match_substring_regex(column, _FORMULA)
    if not pc.any(has_formula_prefix).as_py():
        return column
    is_formula = pc.and_not(has_formula_prefix, pc.match_substring_regex(column, _NUMBER))
    return pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)


def _list_rows(frame: pd.DataFrame) -> list[list[str]]:
    return [list(frame.columns), *frame.to_numpy().tolist()]


def detect_numeric_columns(frame: pd.DataFrame) -> list[bool]:
    return [all(map(_STARTS_WITH_NUMBER.match, column)) for column in frame.to_numpy().T]


def _escape_markdown(text: str) -> str:
    # An underscore inside a word, and a bracket that starts no link, need no escape.
    return re.sub(r"([\\`*|<>&$~]|(?<!\w)_|_(?!\w)|(?<=\])\()", r"\\\1", " ".join(text.split()))
