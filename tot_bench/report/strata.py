"""Tables and findings by difficulty and by the values of `task.group_by`, with the compute-optimal curve."""

from collections.abc import Iterator, Sequence

import pandas as pd

from tot_bench.analysis.analysis import Analysis
from tot_bench.analysis.strata import DIFFICULTY_BINS, Stratification
from tot_bench.results.loader import to_records

from .budget_tables import format_budget_column, format_difference_columns, format_winner_columns, format_winner_notes
from .formatting import (
    DERIVED_MARKER,
    Table,
    build_table,
    escape_name,
    explain_derived_points,
    format_count,
    format_difference,
    format_percent,
    format_percentage_points,
    format_point_name,
    format_rows,
    format_score_range,
    format_unit_amount,
    format_usage,
    get_natural_sort_key,
    join_names,
)

_MAX_DESCRIBED_STRATA = 5


def list_stratifications(analysis: Analysis) -> list[Stratification]:
    """Return the splits that a report shows. Difficulty bins read the samples again, so a single run omits them."""
    return [*analysis.by_example_group, *(analysis.by_difficulty if len(analysis.summary) > 1 else ())]


def list_values(stratification: Stratification) -> list[str]:
    """Return the values in display order: difficulty from hard to easy, and others in natural order."""
    values = list(stratification.values)
    return values if stratification.scored_samples else sorted(values, key=get_natural_sort_key)


def explain_difficulty(stratifications: Sequence[Stratification]) -> str:
    """Return the definition of the difficulty bins, or "" if none of `stratifications` is by difficulty."""
    binned = [item for item in stratifications if item.scored_samples]
    if not binned:
        return ""
    bins = ", ".join(f"{name} from {bound:.0%}" for name, bound in DIFFICULTY_BINS.items())
    counts = " or ".join(dict.fromkeys(str(item.scored_samples) for item in binned))
    note = f"Bins of pass@1 ({bins}) use the reference and the samples after the first {counts}, which are not scored."
    omitted = list(dict.fromkeys(name for item in binned for name in item.omitted))
    return f"{note} Omitted because they read those samples: {join_names(omitted)}." if omitted else note


def iter_strata_tables(analysis: Analysis) -> Iterator[Table]:
    stratifications = list_stratifications(analysis)
    note = explain_difficulty(stratifications)
    if compared := [item for item in stratifications if len(item.winners)]:
        winners = pd.concat([_sort_by_value(item, item.winners) for item in compared], ignore_index=True)
        caption = (
            "The most accurate series within each budget, on the examples of each stratum. Margins and significance"
            f" are corrected for all configurations, budgets and strata. {note}"
        )
        notes = format_winner_notes(analysis, winners)
        columns = _format_stratum_column(winners) | format_winner_columns(winners)
        title = "Best series by stratum"
        yield build_table("strata_winners", title, caption.strip() + notes, winners[["group"]], columns, winners)

        cells = pd.concat([_sort_by_value(item, item.equal_spend) for item in compared], ignore_index=True)
        data, columns = format_difference_columns(cells, ["group", "by", "value", "budget"])
        caption = "The best series minus each other series in each stratum and budget, paired by example."
        caption = " ".join(filter(None, [caption, note, explain_derived_points(cells["kind"])]))
        columns = _format_stratum_column(data) | columns
        yield build_table("strata_differences", "Differences by stratum", caption, data[["group"]], columns, data)
    if policies := [item.compute_optimal for item in stratifications if len(item.compute_optimal)]:
        yield _build_compute_optimal_table(pd.concat(policies, ignore_index=True), note)


def _sort_by_value(stratification: Stratification, table: pd.DataFrame) -> pd.DataFrame:
    ranks = {value: rank for rank, value in enumerate(list_values(stratification))}
    return table.sort_values("value", key=lambda values: values.map(ranks), kind="stable")


def _format_stratum_column(rows: pd.DataFrame) -> dict[str, list[str]]:
    return {"Stratum": format_rows(rows, lambda row: f"{row['by']}: {row['value']}")}


def _build_compute_optimal_table(data: pd.DataFrame, note: str) -> Table:
    def format_policy(prefix: str) -> list[str]:
        scores, amounts = data[f"{prefix}score"], map(format_unit_amount, data[f"{prefix}spent"], data["unit"])
        return [f"{format_percent(score)} at {amount}" for score, amount in zip(scores, amounts, strict=True)]

    columns = {
        "Strata": data["by"],
        **format_budget_column(data),
        "Best per stratum, %": format_policy(""),
        "Best overall, %": format_policy("baseline_"),
        "Gain, points": format_rows(data, format_difference),
        "Significance": data["distinguishable"].map({True: "significant", False: "not significant"}),
    }
    caption = (
        "Accuracy and usage of choosing the best point for each stratum, against choosing one for all examples. Both"
        " choose on one half of the examples and are scored on the other. Finding an example's stratum is not charged."
    )
    title = "Compute-optimal scaling"
    return build_table("compute_optimal", title, f"{caption} {note}".strip(), data[["group"]], columns, data)


def describe_strata(analysis: Analysis, group: str) -> Iterator[str]:
    """Yield a paragraph for each split of `group`: each stratum's best series, and the compute-optimal gain."""
    for item in list_stratifications(analysis):
        if item.group == group and len(item.winners):
            yield " ".join([*_describe_stratum_winners(item), *_describe_compute_optimal(item)])


def _describe_stratum_winners(item: Stratification) -> Iterator[str]:
    best = to_records(_sort_by_value(item, item.winners).drop_duplicates("value", keep="last"))
    opening = f"By {'held-out ' if item.scored_samples else ''}{item.by}, at the largest budget"
    if len(best) <= _MAX_DESCRIBED_STRATA:
        parts = [
            f"{row['value']} ({format_count(row['examples_reached'], 'example')}),"
            f" {escape_name(format_point_name(row))} at {format_score_range(row)}%"
            for row in best
        ]
        marker_note = (
            f" ({DERIVED_MARKER} derived, not run)" if explain_derived_points(row["kind"] for row in best) else ""
        )
        yield f"{opening}, the best results are: {'; '.join(parts)}{marker_note}."
        opening = "At that budget"
    significant = [row["value"] for row in best if row["distinguishable"]]
    strata = f"in {join_names(significant)}" if significant else "in none of the strata"
    yield f"{opening}, one series is significantly above all others {strata}."
    if item.omitted:
        yield f"This omits {join_names(item.omitted)}, which can read the held-out samples."


def _describe_compute_optimal(item: Stratification) -> Iterator[str]:
    table = item.compute_optimal
    if table.empty:
        return
    gains = table[table["low"] > 0]
    if gains.empty:
        yield "Under cross-validation, choosing per stratum has no significant gain over one choice for all."
        return
    row = to_records(gains)[int(gains["difference"].argmax())]
    gain = format_percentage_points(row["difference"], row["low"], row["high"])
    yield (
        f"Under cross-validation, choosing per stratum gains up to {gain} over one choice for all, within"
        f" {format_usage(row['budget'], item.unit)}, if each example's stratum is known at no cost."
    )
