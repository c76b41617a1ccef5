"""Write the tables, figures and HTML report of a set of results, and print a summary to the terminal."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from tot_bench.analysis.analysis import Analysis
from tot_bench.core import UserError

from .explorer import CHUNK_DIRECTORY_NAME
from .figures import render_figures
from .findings import build_findings
from .formatting import GROUP_HEADER, MISSING, NAME_HEADER, Table, detect_numeric_columns, write_csv
from .page import write_html_page
from .results import ReportContents, Results, load
from .strata import list_stratifications
from .tables import build_tables

_FILE_LIST_NAME = ".published.json"  # lists the generated files; only these may be deleted by a later report
_LOG_WIDTH = 140
_TERMINAL_TABLES = ("summary", "metrics")
# Dropped in this order until the table fits the terminal.
_OPTIONAL_COLUMNS = (
    *("Dollars per solved", "Seconds", "Completions", "Seeds", "Unparseable", "Mean sample, %"),
    *("Sequential tokens", "Nodes", "TFLOPs", "Dollars"),
)


def print_report(contents: ReportContents) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    for table in contents.tables:
        if table.name in _TERMINAL_TABLES:
            _print_table(console, table)
    for sentence in contents.findings:
        console.print(_sanitize_text(sentence, console))
    console.print()
    if contents.figures:
        main_figure = contents.output_directory / "figures" / f"{contents.figures[0].name}.png"
        console.print(_sanitize_text(f"Figure: {main_figure}", console), soft_wrap=True)
    console.print(_sanitize_text(f"Report: {contents.report_path}", console), soft_wrap=True)


def _print_table(console: Console, table: Table) -> None:
    frame = table.frame.map(lambda cell: _sanitize_text(cell, console))
    # A header may wrap between its words, and a cell may not.
    widths = {name: max(map(len, [*frame[name], *name.split()])) + 2 for name in frame.columns if name != GROUP_HEADER}
    widths[NAME_HEADER] = min(widths[NAME_HEADER], 24)
    for name in _OPTIONAL_COLUMNS:
        if sum(widths.values()) > console.width:
            widths.pop(name, None)
    missing = _sanitize_text(MISSING, console)
    parts = frame.groupby(GROUP_HEADER, sort=False) if GROUP_HEADER in frame else [("", frame)]
    for group, rows in parts:
        rich_table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        rows = rows[[name for name in widths if (rows[name] != missing).any()]]  # drop other tasks' metrics
        for name, is_number in zip(rows.columns, detect_numeric_columns(rows), strict=True):
            width = None if name == NAME_HEADER else widths[name] - 2
            header = _sanitize_text(name, console)
            rich_table.add_column(header, justify="right" if is_number else "left", width=width, overflow="fold")
        for row in rows.to_numpy():
            rich_table.add_row(*row)
        console.print(_sanitize_text(f"{table.title}: {group!s}" if group else table.title, console), style="bold")
        console.print(rich_table)
        console.print()
    console.print(_sanitize_text(table.caption, console), style="dim", end="\n\n")


def _sanitize_text(text: str, console: Console) -> str:
    """Replace control characters, and characters that the console's encoding lacks."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return printable.encode(console.encoding, "replace").decode(console.encoding)


def write_report(directories: Sequence[Path], out: Path, episodes: Sequence[int] = ()) -> ReportContents:
    """Write the report of the runs in `directories` to `out`. The explorer always includes `episodes`."""
    results = load(*directories)
    results.check_episodes(episodes)
    _check_destination(results, out)
    analysis = Analysis(results)
    findings, tables, figures = build_findings(analysis), build_tables(analysis), render_figures(analysis)
    contents = ReportContents(results, analysis, out, findings, tables, figures)
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".staging-", dir=out) as temporary_directory:
        staging_directory = Path(temporary_directory)
        _write_files(contents, staging_directory)
        write_html_page(contents, staging_directory / contents.report_path.name, episodes)
        _move_staged_files(staging_directory, out)
    return contents


def _check_destination(results: Results, out: Path) -> None:
    if out.is_file():
        raise UserError(f"out must be a directory, but {out} is a file.")
    if _contains_run(out) and [out.resolve()] != [directory.resolve() for directory in results.folders]:
        raise UserError(f"out={out} contains a run, so its report must cover only that run. Choose another directory.")


def _contains_run(directory: Path) -> bool:
    return (directory / "episodes.parquet").exists()


def _write_files(contents: ReportContents, staging_directory: Path) -> None:
    analysis, table_directory = contents.analysis, staging_directory / "tables"
    table_directory.mkdir()
    (staging_directory / "figures").mkdir()
    for figure in contents.figures:
        (staging_directory / "figures" / f"{figure.name}.png").write_bytes(figure.png)
        (staging_directory / "figures" / f"{figure.name}.pdf").write_bytes(figure.pdf)
    for name, text in contents.table_files.items():
        path = staging_directory / name if name == "summary.csv" else table_directory / name
        path.write_bytes(text.encode())
    write_csv(analysis.results.episodes, staging_directory / "episodes.csv")
    write_csv(analysis.curves, table_directory / "curves.csv")
    if stratifications := list_stratifications(analysis):
        write_csv(pd.concat(item.curves for item in stratifications), table_directory / "strata_curves.csv")
    if len(failures := analysis.diagnosis.failures):
        names = analysis.results.episodes[["episode", "group", "name", "seed", "example_id"]]
        write_csv(names.join(failures, on="episode", how="inner"), table_directory / "failed_episodes.csv")


def _move_staged_files(staging_directory: Path, out: Path) -> None:
    """Replace the previous report's files with the staged ones, leaving the user's files unchanged."""
    files = sorted(path.relative_to(staging_directory).as_posix() for path in staging_directory.rglob("*.*"))
    new, old = set(files), _list_previous_files(out)
    # In a run's directory these names are always generated files, even if the file list is missing.
    if not _contains_run(out) and (conflicts := sorted(name for name in new - old if (out / name).exists())):
        raise UserError(f"{out / conflicts[0]} was not written by tot_bench. Choose another directory as out.")
    (out / _FILE_LIST_NAME).write_text(json.dumps(sorted(new | old), indent=1))
    for name in files:
        (out / name).parent.mkdir(exist_ok=True)
        (staging_directory / name).replace(out / name)
    for name in old - new:
        (out / name).unlink()
    (out / _FILE_LIST_NAME).write_text(json.dumps(files, indent=1))


def _list_previous_files(out: Path) -> set[str]:
    try:
        listed = set(json.loads((out / _FILE_LIST_NAME).read_bytes()))
    except (FileNotFoundError, ValueError):
        return set()
    patterns = ("*.*", "tables/*.*", "figures/*.*", f"{CHUNK_DIRECTORY_NAME}/*.js")
    existing_paths = [path for pattern in patterns for path in out.glob(pattern)]
    return listed & {path.relative_to(out).as_posix() for path in existing_paths}
