"""Describe the compute-matched winners in sentences, in each group's primary unit."""

from collections.abc import Iterator

import pandas as pd

from tot_bench.analysis.analysis import Analysis
from tot_bench.analysis.compute_matched import MIN_BUDGET_FRACTION
from tot_bench.analysis.curves import RUN
from tot_bench.analysis.units import COST_UNITS
from tot_bench.results.loader import Record, to_records

from .budget_tables import format_unbeaten_baselines
from .formatting import (
    UNEQUAL_TOKENS_NOTE,
    escape_name,
    explain_derived_points,
    format_count,
    format_percent,
    format_percentage_points,
    format_point_name,
    format_score_range,
    format_usage,
    mark_derived_name,
)

_NOTABLE_LATENCY_RATIO = 1.5


def format_costs(row: Record, unit: str) -> str:
    """Format the usage of `row` in `unit`, followed by its usage in the other known units of cost."""
    others = ", ".join(format_usage(row[name], name) for name in COST_UNITS if name != unit and row[name] > 0)
    return format_usage(row[unit], unit) + (others and f" ({others})")


def describe_best_point(analysis: Analysis, leader: Record) -> Iterator[str]:
    """Describe the winner at the largest budget, unless it is the run of `leader`, the group's best configuration."""
    best_points = analysis.best_points
    for best in to_records(best_points[best_points["group"] == leader["group"]]):
        # A search that reached its final score before its last node is the same answer.
        is_leader = best["config"] == leader["config"] and best["series"] in (leader["series"], leader["name"])
        if best["partial"] or not best["score"] > 0 or (is_leader and best["score"] <= leader["score"] + 1e-9):
            continue
        yield (
            f"On {best['group']}, the best result is {escape_name(format_point_name(best))}:"
            f" {format_score_range(best)}% (95% CI {format_percent(best['score_low'])} to"
            f" {format_percent(best['score_high'])}), for {format_costs(best, best['unit'])} per episode."
        )
        if best["distinguishable"]:
            yield f"It is significantly above {format_count(best['rivals'], 'baseline')}."
        elif best["unbeaten_count"]:
            yield f"It is not significantly above {format_unbeaten_baselines(best)}."
        if note := explain_derived_points([best["kind"], best["unbeaten_kind"]]):
            yield f"({note})"
        points = analysis.curves
        if not points["ranked"][(points["config"] == leader["config"]) & (points["kind"] == RUN)].all():
            yield "This ranking replaces a run with few samples by the less noisy mean over subsets of a larger run."


def describe_budget_winners(analysis: Analysis, group: str) -> Iterator[str]:
    """Describe the best series at a small, a medium and a large budget, and where curves cross."""
    unit = analysis.primary_units[group]
    winners = analysis.winners[(analysis.winners["group"] == group) & (analysis.winners["unit"] == unit)]
    has_baselines = winners["rivals"] + winners["unranked"] > 0
    compared = winners[has_baselines & (winners["score"] > 0)]
    if compared.empty:
        return
    if analysis.is_unequal_unit(group, unit):
        yield UNEQUAL_TOKENS_NOTE
    unopposed = to_records(winners[~has_baselines].tail(1))
    for row in unopposed:
        yield f"{_format_budget_result(row)}, and no baseline fits that budget."
    outcomes = compared[["point", "runner_up", "distinguishable", "unranked"]].fillna({"runner_up": ""})
    is_new = (outcomes != outcomes.shift()).any(axis=1)
    rows = to_records(compared[is_new])
    rows = [rows[index] for index in sorted({0, (len(rows) - 1) // 2, len(rows) - 1})]
    for row in rows:
        yield _describe_winner(row)
        if row["sequential_tokens"] >= _NOTABLE_LATENCY_RATIO * row["runner_up_sequential_tokens"] > 0:
            ratio = row["sequential_tokens"] / row["runner_up_sequential_tokens"]
            yield f"Its latency in sequential tokens is {ratio:,.1f} times the runner-up's."
    if not is_new.iloc[-1]:
        yield f"The same holds within {format_usage(compared['budget'].iloc[-1], unit)}."
    crossings = analysis.crossings[(analysis.crossings["group"] == group) & (analysis.crossings["unit"] == unit)]
    crossovers = [
        f"{escape_name(row['after'])} overtakes {escape_name(row['before'])} at {format_usage(row['spend'], unit)}"
        for row in to_records(crossings)
    ]
    if crossovers:
        yield f"Crossover points: {'; '.join(crossovers)}."
    kinds = [row[column] for row in [*unopposed, *rows] for column in ("kind", "runner_up_kind", "unbeaten_kind")]
    if note := explain_derived_points(kinds):
        yield f"({note})"


def _format_budget_result(row: Record) -> str:
    budget, name = format_usage(row["budget"], row["unit"]), escape_name(format_point_name(row))
    return f"Within {budget} per episode, {name} scores {format_score_range(row)}% for {format_costs(row, row['unit'])}"


def _describe_winner(row: Record) -> str:
    start = _format_budget_result(row)
    if row["partial"] or pd.isna(row["score"]) or not row["rivals"]:
        return f"{start}; missing completions or episodes prevent a significance test."
    if pd.isna(row["difference"]):
        return f"{start}, and shares no examples with a baseline."
    # A baseline that used far less is not compute-matched, so the sentence states its usage.
    usage = format_usage(row["runner_up_spent"], row["unit"])
    is_under_budget = row["runner_up_stops_short"] and row["runner_up_spent"] < MIN_BUDGET_FRACTION * row["spent"]
    name = escape_name(mark_derived_name(row["runner_up"], row["runner_up_kind"]))
    baseline = f"{name} ({'run only up to ' if is_under_budget else ''}{usage})"
    if row["difference"] <= 0:
        return f"{start}, with no advantage over {baseline}."
    difference = format_percentage_points(row["difference"], row["low"], row["high"])
    if row["distinguishable"]:
        claim = "" if row["unranked"] else "wins: it "
        return f"{start} and {claim}exceeds {baseline} by {difference}, which is statistically significant."
    qualifier = "which is not statistically significant"
    if row["unbeaten"] != row["runner_up"]:
        qualifier = f"but is not significantly above {format_unbeaten_baselines(row)}"
    return f"{start}. It exceeds {baseline} by {difference}, {qualifier}."
