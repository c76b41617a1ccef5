"""Build the compute-matched tables: the winner at each budget, each series at each budget, and their differences."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from tot_bench.analysis.analysis import Analysis
from tot_bench.analysis.compute_matched import get_ranked_points
from tot_bench.analysis.units import COMPUTE_UNITS, COST_UNITS
from tot_bench.results.loader import Record, mark_partial_names

from .formatting import (
    DERIVED_MARKER,
    MISSING,
    SIGNIFICANCE_LABELS,
    UNEQUAL_TOKENS_NOTE,
    Table,
    build_table,
    explain_derived_points,
    format_amount,
    format_count,
    format_difference,
    format_example_count,
    format_p_value,
    format_point_name,
    format_rows,
    format_score_interval,
    format_unit_amount,
    format_usage,
    mark_derived_name,
)

_UNDER_BUDGET_MARKER = "‡"
_UNDER_BUDGET_NOTE = f"{_UNDER_BUDGET_MARKER} The series has no run that uses close to this budget."
_SELECTION_NOTE = (
    " Beside it are its usage in each unit and its paired margin over the runner-up. Margins and significance are"
    " corrected for selection among all configurations and budgets. A selected maximum is biased upward."
)


def build_winners_table(analysis: Analysis) -> Table:
    rows = analysis.filter_primary_unit(analysis.winners)
    caption = "The most accurate series within each budget of mean usage per episode, with 95% confidence interval."
    caption += _SELECTION_NOTE + format_winner_notes(analysis, rows)
    columns = format_winner_columns(rows)
    return build_table("winners", "Best series by budget", caption, rows[["group"]], columns, analysis.winners)


def trim_winners_table(table: Table) -> Table:
    """Drop columns so that the table fits beside the chart. Keep the example count if some are ungraded."""
    dropped = [*(COMPUTE_UNITS[unit].title for unit in COST_UNITS), "Runner-up", "Margin, points"]
    if table.frame["Examples"].nunique() == 1 and " of " not in table.frame["Examples"].iloc[0]:
        dropped.append("Examples")
    caption = table.caption.replace(_SELECTION_NOTE, "").replace(f" {_UNDER_BUDGET_NOTE}", "")
    return replace(table, frame=table.frame.drop(columns=dropped, errors="ignore"), caption=caption)


def format_winner_columns(winners: pd.DataFrame) -> dict[str, Any]:
    """Format rows of `find_winners`, with each winner's usage in every known unit of cost."""
    columns: dict[str, Any] = format_budget_column(winners)
    columns["Best"] = format_rows(winners, format_point_name)
    columns["Accuracy, %"] = format_rows(winners, format_score_interval)
    for unit in COST_UNITS:
        if winners[unit].notna().any():
            amounts = pd.Series([format_unit_amount(amount, unit) for amount in winners[unit]], winners.index)
            columns[COMPUTE_UNITS[unit].title] = amounts.mask(
                winners["unit"] == unit, format_rows(winners, _format_spent)
            )
    return columns | {
        "Examples": format_rows(winners, format_example_count),
        "Runner-up": format_rows(winners, _format_runner_up),
        "Margin, points": format_rows(winners, format_difference),
        "Significance": format_rows(winners, _format_significance),
    }


def format_budget_column(rows: pd.DataFrame) -> dict[str, list[str]]:
    """Format the budgets under a header that names their unit or, if they have several, each with its own."""
    if rows["unit"].nunique() != 1:
        return {"Budget": format_rows(rows, lambda row: format_usage(row["budget"], row["unit"]))}
    unit = rows["unit"].iloc[0]
    return {f"Budget, {COMPUTE_UNITS[unit].label}": [format_unit_amount(budget, unit) for budget in rows["budget"]]}


def format_winner_notes(analysis: Analysis, winners: pd.DataFrame) -> str:
    kinds = [kind for column in ("kind", "runner_up_kind", "unbeaten_kind") for kind in winners[column]]
    is_under_budget = winners["stops_short"].any() or winners["runner_up_stops_short"].eq(True).any()
    return _format_notes(analysis, winners, kinds, is_under_budget=bool(is_under_budget))


def _format_notes(analysis: Analysis, rows: pd.DataFrame, kinds: list[str], *, is_under_budget: bool) -> str:
    is_unequal = any(map(analysis.is_unequal_unit, rows["group"], rows["unit"]))
    notes = [UNEQUAL_TOKENS_NOTE * is_unequal, explain_derived_points(kinds), _UNDER_BUDGET_NOTE * is_under_budget]
    return "".join(f" {note}" for note in notes if note)


def iter_compute_matched_tables(analysis: Analysis) -> Iterator[Table]:
    keys = ["group", "series"]
    all_first_points = get_ranked_points(analysis.curves).drop_duplicates(keys)
    for name, data in analysis.equal_spend.groupby("unit", sort=False):
        unit = COMPUTE_UNITS[str(name)]
        first_points = all_first_points[all_first_points["group"].isin(data["group"])].set_index(keys)
        by_series = data.groupby(keys)
        rows = first_points[["examples", "examples_reached"]].assign(partial=by_series["partial"].any()).reset_index()
        is_derived = first_points["derived"].to_numpy()
        names = rows["series"].mask(is_derived, rows["series"] + DERIVED_MARKER)
        rows["name"] = mark_partial_names(names, rows["partial"].eq(True))
        texts = format_rows(data, lambda row: f"{format_score_interval(row)} at {_format_spent(row)}")
        cells = data.assign(cell=texts).pivot(index=keys, columns="budget", values="cell")
        columns: dict[str, Any] = {
            "Examples": _format_example_counts(data).reindex(first_points.index, fill_value=MISSING)
        }
        for budget, budget_cells in cells.reindex(first_points.index).reset_index(drop=True).items():
            has_budget = rows["group"].isin(data["group"][data["budget"] == budget])
            header = f"≤ {format_unit_amount(float(str(budget)), str(name))}"
            columns[header] = budget_cells.fillna(MISSING).where(has_budget, "")
        caption = (
            f"Accuracy (%) with 95% confidence interval, and {unit.label} used, at each series' best point"
            f" within a budget of mean {unit.label} per episode. A dash: no point within the budget."
        )
        kinds = list(first_points["kind"][is_derived])
        caption += _format_notes(analysis, data, kinds, is_under_budget=bool(data["stops_short"].any()))
        title = f"Compute-matched accuracy ({unit.label})"
        yield build_table(f"equal_{unit.file_stem}", title, caption, rows, columns, data)


def iter_budget_differences_tables(analysis: Analysis) -> Iterator[Table]:
    """Yield the tests behind the winners, in each primary unit and in tokens."""
    for name in dict.fromkeys([*analysis.primary_units.values(), "tokens"]):
        unit, cells = COMPUTE_UNITS[name], analysis.equal_spend[analysis.equal_spend["unit"] == name]
        data, columns = format_difference_columns(cells, ["group", "budget"])
        caption = (
            "The best series minus each other series at each budget, paired by example. The 95% confidence intervals"
            " and p-values are corrected for all pairs and budgets of a benchmark."
        )
        caption += _format_notes(analysis, cells, list(cells["kind"]), is_under_budget=False)
        title = f"Compute-matched differences ({unit.label})"
        yield build_table(f"differences_at_equal_{unit.file_stem}", title, caption, data[["group"]], columns, data)


def format_difference_columns(cells: pd.DataFrame, keys: list[str]) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return the rows of `cells` that were tested against the best one with the same `keys`, and their columns."""
    best = cells[cells["best"]].set_index(keys)
    against = pd.Series(format_rows(best, format_point_name), best.index, name="against")
    data = cells[~cells["best"]].join(against, on=keys, how="inner")
    columns = format_budget_column(data) | {
        "Best": data["against"],
        "Baseline": format_rows(data, format_point_name),
        "Examples": data["shared"].map(format_amount),
        "Difference, points": format_rows(data, format_difference),
        "p, corrected": data["p_corrected"].map(format_p_value),
        "Significance": data["verdict"].replace(SIGNIFICANCE_LABELS),
    }
    return data.drop(columns=["score_least", "score_most"]), columns


def format_unbeaten_baselines(winner: Record) -> str:
    """Name the closest rival that is not significantly below `winner`, and count the others."""
    name, other_count = mark_derived_name(winner["unbeaten"], winner["unbeaten_kind"]), winner["unbeaten_count"] - 1
    return f"{name} or {format_count(other_count, 'other')}" if other_count else name


def _format_runner_up(row: Record) -> str:
    if pd.isna(row["runner_up"]):
        return MISSING
    return f"{mark_derived_name(row['runner_up'], row['runner_up_kind'])} at {_format_spent(row, 'runner_up_')}"


def _format_spent(row: Record, prefix: str = "") -> str:
    usage = format_unit_amount(row[f"{prefix}spent"], row["unit"])
    return f"{usage} {_UNDER_BUDGET_MARKER}" if row[f"{prefix}stops_short"] else usage


def _format_example_counts(cells: pd.DataFrame) -> "pd.Series[str]":
    """Format the distinct example counts of the runs in each series."""
    counts = cells.assign(text=format_rows(cells, format_example_count)).groupby(["group", "series"])["text"]
    return counts.agg(lambda texts: " or ".join(texts.unique()))


def _format_significance(row: Record) -> str:
    if row["distinguishable"]:
        return f"better than {format_count(row['rivals'], 'baseline')}"
    if not row["rivals"] + row["unranked"]:
        return "no baseline"
    is_untested = row["partial"] or math.isnan(row["score"]) or math.isnan(row["difference"])
    return "not tested" if is_untested else f"not significantly above {format_unbeaten_baselines(row)}"
