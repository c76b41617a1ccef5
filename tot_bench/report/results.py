"""Loaded results with their summary, and the contents of a report. This module must not import matplotlib."""

from dataclasses import dataclass
from functools import cached_property
from html import escape
from pathlib import Path

import pandas as pd

from tot_bench.analysis.analysis import Analysis
from tot_bench.analysis.significance import FloatArray
from tot_bench.analysis.summary import summarize_episodes
from tot_bench.core import UserError
from tot_bench.results.loader import ResultTables

from .formatting import Table, render_table_files
from .tables import build_summary_table


class Results(ResultTables):
    """The result tables of one or more runs, with their summary."""

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A DataFrame with one row per configuration, pooled over seeds."""
        return summarize_episodes(self.episodes, self.configurations)

    def __repr__(self) -> str:
        heading, frame, caption = self._build_overview()
        return f"{heading}\n{frame.to_string(index=False)}\n{caption}"

    def _repr_html_(self) -> str:
        heading, frame, caption = self._build_overview()
        return f"<p><b>{escape(heading)}</b></p>{frame.to_html(index=False)}<p>{escape(caption)}</p>"

    def _build_overview(self) -> tuple[str, pd.DataFrame, str]:
        table = build_summary_table(self.summary)
        source = f"{len(self.episodes):,} episodes in {', '.join(map(str, self.folders))}"
        return f"{table.title}, from {source}", table.frame, table.caption


def load(*directories: str | Path) -> Results:
    """Load the results of one or more runs.

    Args:
        *directories: The `out` directory of each run. Duplicates are ignored.

    Returns:
        The combined result tables.

    Raises:
        UserError: If no directory is given, or one does not contain readable results.
    """
    if not directories:
        raise UserError("load() requires at least one results directory, but received none.")
    paths = [Path(directory).expanduser() for directory in directories]
    return Results(list({path.resolve(): path for path in paths}.values()))


@dataclass(frozen=True)
class RenderedFigure:
    name: str  # file stem
    title: str
    caption: str
    size_inches: FloatArray  # width and height
    png: bytes
    pdf: bytes


@dataclass(frozen=True)
class ReportContents:
    results: Results
    analysis: Analysis
    output_directory: Path
    findings: list[str]
    tables: list[Table]  # the summary first
    figures: list[RenderedFigure]  # the main figure first; empty if no episode was graded

    @cached_property
    def table_files(self) -> dict[str, str]:
        return render_table_files(self.tables)

    @property
    def report_path(self) -> Path:
        return self.output_directory / "report.html"
