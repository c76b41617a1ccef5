"""Build the summary, comparison and failure-analysis tables of a report."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count
from typing import Any

import pandas as pd

from tot_bench.analysis.analysis import APPROVAL_THRESHOLD, CONFUSION_COLUMNS, Analysis
from tot_bench.analysis.diagnosis import CAUSES, SOLVED
from tot_bench.analysis.summary import METRIC_PREFIXES, list_task_metrics
from tot_bench.analysis.units import COMPUTE_UNITS, COST_UNITS
from tot_bench.results.loader import mark_partial_names

from .budget_tables import build_winners_table, iter_budget_differences_tables, iter_compute_matched_tables
from .formatting import (
    MISSING,
    SIGNIFICANCE_LABELS,
    Table,
    build_table,
    format_amount,
    format_difference,
    format_example_count,
    format_p_value,
    format_percent,
    format_rows,
    format_score_interval,
    format_score_range,
    format_unit_amount,
    get_natural_sort_key,
)
from .strata import iter_strata_tables

_MAX_FILE_STEM_LENGTH = 60  # a file name has at most 255 bytes, and a character at most 4
_MAX_BREAKDOWN_COLUMNS = 12  # a breakdown with more values has one row per value
# The summary shows each of these counts unless it is zero in every row.
_FAILURE_COUNT_HEADERS = {
    "error_episodes": "Errors",
    "unfinished_episodes": "Unfinished",
    "ungraded_episodes": "Ungraded",
    "unanswered": "Unanswered",
    "parse_failures": "Unparseable",
    "truncations": "Truncated",
    "filtered": "Filtered",
}
_USAGE_HEADERS = {name: COMPUTE_UNITS[name].title for name in COST_UNITS} | {
    "completions": "Completions",
    "nodes_visited": "Nodes",
}
_ANSWER_LABELS = dict(zip(METRIC_PREFIXES, ("submitted", "mean of samples", "oracle"), strict=True))
_CROSSWORD_GRADES = {"Letter, %": "letter", "Word, %": "word", "Game, %": "solved"}


def build_summary_table(summary: pd.DataFrame) -> Table:
    data = summary.assign(name=mark_partial_names(summary["name"], summary["unanswered"] > 0))
    columns: dict[str, Any] = {"Seeds": data["seeds"]} if (data["seeds"] > 1).any() else {}
    columns["Examples"] = format_rows(data, format_example_count)
    notes = ["Accuracy (mean score of the submitted answer) with 95% confidence interval, and mean usage per episode."]
    is_crossword = _is_crossword(data)
    if is_crossword.all():
        columns["Letter, %"] = data["letter"].map(format_percent)
        columns["Word, %"] = format_rows(data, format_score_interval)
        columns["Game, %"] = format_rows(data, lambda row: format_score_range(row, "solved"))
    else:
        columns["Accuracy, %"] = format_rows(data, format_score_interval)
    if is_crossword.any():
        notes.append("Crossword accuracy is the fraction of correct words.")
    if "chance_score" in data and data["chance_score"].notna().any():
        columns["Chance, %"] = data["chance_score"].map(format_percent)
        notes.append("Chance: the accuracy of the best constant answer.")
    for unit, header in _USAGE_HEADERS.items():
        if data[unit].notna().any():
            columns[header] = [format_unit_amount(amount, unit) for amount in data[unit]]
    if data["usd_per_solved"].notna().any():
        columns["Dollars per solved"] = data["usd_per_solved"].map(format_amount)
    if _is_different(data["mean_sample_score"], data["score"]).any():
        columns["Mean sample, %"] = data["mean_sample_score"].map(format_percent)
        notes.append("Mean sample: accuracy over all independent samples, where their number was fixed.")
    if _is_different(data["oracle_score"], data["score"]).any():
        columns["Oracle, %"] = data["oracle_score"].map(format_percent)
        notes.append("Oracle: the best candidate, selected with the reference answer.")
    if _is_different(data["oracle_tokens"], data["tokens"]).any():
        columns["Oracle's tokens"] = data["oracle_tokens"].where(data["oracle_score"].notna()).map(format_amount)
        notes.append("io and cot are scored on one sample and charged for one; their oracle needs them all.")
    if failure_columns := [name for name in _FAILURE_COUNT_HEADERS if data[name].any()]:
        columns |= {_FAILURE_COUNT_HEADERS[name]: data[name].map("{:,}".format) for name in failure_columns}
        notes.append("Counts of failed episodes and completions are totals.")
    is_pool = data.reindex(columns=["model.samples_hash"]).notna().any(axis=1)  # pools have their own notes
    if ((data["source"] != "live") & ~is_pool).any():
        notes.append("Tokens and dollars of simulated or replayed runs are estimates.")
    if (is_crossword & (data["source"] == "replayed")).any():
        notes.append(
            "The logs of crossword searches keep only sums and counts, from which completions are reconstructed."
        )
    return build_table("summary", "Summary", " ".join(notes), data, columns, summary)


def build_metrics_table(summary: pd.DataFrame, metrics: list[str]) -> Table:
    metric_names = ["score", "solved", *metrics]
    submitted = summary[metric_names]
    labels = summary[["config", "group", "name", "task", "examples", "examples_reached"]]
    parts = []
    for prefix, answer in _ANSWER_LABELS.items():
        values = summary.reindex(columns=[prefix + grade for grade in metric_names]).set_axis(metric_names, axis=1)
        is_informative = _is_different(values, submitted).any(axis=1) if prefix else submitted.notna().any(axis=1)
        parts.append(labels.assign(answer=answer).join(values)[is_informative])
    data = pd.concat(parts).sort_index(kind="stable").reset_index(drop=True)

    is_crossword = _is_crossword(data)
    others = data[metric_names].mask(is_crossword, axis=0)
    cells = {"Accuracy, %": others["score"].map(format_percent), "Solved, %": others["solved"].map(format_percent)}
    cells |= {name: others[name].map(format_amount) for name in metrics}
    if is_crossword.any():
        cells |= {
            title: data[name].where(is_crossword).map(format_percent) for title, name in _CROSSWORD_GRADES.items()
        }
    columns = {"Answer": data["answer"], "Examples": format_rows(data, format_example_count)}
    columns |= {title: values for title, values in cells.items() if (values != MISSING).any()}
    caption = "Task metrics, averaged over examples. Oracle: the best candidate, selected with the reference answer."
    return build_table("metrics", "Task metrics", caption, data, columns)


def _is_crossword(rows: pd.DataFrame) -> "pd.Series[bool]":
    return (rows["task"] == "crosswords") & {"letter", "word"}.issubset(rows.columns)


def _is_different(values: Any, others: Any) -> Any:
    return values.notna() & ~((values - others).abs() < 1e-6)


def build_comparisons_table(analysis: Analysis) -> Table:
    data = analysis.comparisons
    columns = {
        "Baseline": format_rows(data, _format_baseline_name),
        "Examples": data["examples"].map(format_amount),
        "Missing": data["missing"],
        "Difference, points": format_rows(data, format_difference),
        "Wins": data["wins"],
        "Losses": data["losses"],
        "p, corrected": data["p_corrected"].map(format_p_value),
        "Significance": data["verdict"].replace(SIGNIFICANCE_LABELS),
    }
    caption = (
        "Configuration minus baseline, paired by example and not compute-matched: the best configuration against each"
        " other one, then pairs that differ in one setting. The 95% confidence intervals and p-values come from a"
        " sign-flip test, corrected for all pairs of a benchmark."
    )
    if data["missing"].any():
        caption += " Missing: ungraded examples. The difference is then the smallest that they allow."
    else:
        del columns["Missing"]
    rows = data.rename(columns={"a_group": "group", "a_name": "name"})
    return build_table("comparisons", "Statistical significance", caption, rows, columns, data)


def iter_breakdown_tables(analysis: Analysis) -> Iterator[Table]:
    file_stems: list[str] = []
    for by, unsorted in analysis.breakdown.groupby("by", sort=False):
        values = sorted(unsorted["value"].unique(), key=get_natural_sort_key)
        data = unsorted.set_index("value", drop=False).loc[values].reset_index(drop=True)
        if len(values) <= _MAX_BREAKDOWN_COLUMNS:
            rows = unsorted.drop_duplicates("config")
            texts = format_rows(data, lambda row: f"{format_score_interval(row)}, n = {format_example_count(row)}")
            cells = data.assign(cell=texts).pivot(index="config", columns="value", values="cell").loc[rows["config"]]
            columns: dict[str, Any] = {f"{by}={value}": cells[value].fillna(MISSING) for value in values}
        else:
            rows = data
            columns = {f"Value of {by}": rows["value"], "Examples": format_rows(rows, format_example_count)}
            columns["Accuracy, %"] = format_rows(rows, format_score_interval)
        caption = f"Accuracy (%) with 95% confidence interval, on the n examples with each value of {by}."
        file_stems.append(_choose_file_stem(f"by_{by}", file_stems))
        yield build_table(file_stems[-1], f"By {by}", caption, rows, columns, data)


def _choose_file_stem(name: str, existing_stems: list[str]) -> str:
    """Return a file stem for `name` that differs from `existing_stems`, also on a case-insensitive file system."""
    stem = re.sub(r"\W", "_", name)[:_MAX_FILE_STEM_LENGTH]
    existing = set(map(str.casefold, existing_stems))
    candidates = chain([stem], (f"{stem}_{number}" for number in count(2)))
    return next(candidate for candidate in candidates if candidate.casefold() not in existing)


def _format_baseline_name(row: Any) -> str:
    return str(row["b_name"]) if row["a_group"] == row["b_group"] else f"{row['b_name']}, {row['b_group']}"


def build_causes_table(analysis: Analysis) -> Table:
    data = analysis.causes
    columns = {name.capitalize(): data[name] for name in (SOLVED, *CAUSES) if name in data}
    caption = "Episodes by outcome. Each failure has one cause: the event that eliminated the last solvable state."
    return _build_diagnosis_table(analysis, "failures", "Failures by cause", caption, data, columns)


def build_steps_table(analysis: Analysis) -> Table:
    data = analysis.steps
    rows = data.drop_duplicates("config")
    failed = data[data["cause"] != SOLVED]

    def format_fractions(part: pd.DataFrame) -> list[str]:
        totals = part["share"].groupby(part["config"]).sum().to_dict()
        return [format_percent(totals.get(config, 0)) for config in rows["config"]]

    columns: dict[str, Any] = {"Percentage of": rows["unit"]}
    columns |= {f"Step {step:.0f}": format_fractions(part) for step, part in failed.groupby("step")}
    if failed["step"].isna().any():
        columns["No step"] = format_fractions(failed[failed["step"].isna()])
    columns["Solved"] = format_fractions(data[data["cause"] == SOLVED])
    caption = "Percentage that failed at each step. No step: a complete answer with no identifiable incorrect step."
    return replace(
        _build_diagnosis_table(analysis, "failure_steps", "Failures by step", caption, rows, columns), data=data
    )


def build_evaluator_table(analysis: Analysis) -> Table:
    data = analysis.evaluator
    columns = {"Depth": ["all" if math.isnan(depth) else f"{depth:.0f}" for depth in data["depth"]]}
    columns |= {
        name.replace("_", ", ").capitalize(): list(map("{:,}".format, data[name])) for name in CONFUSION_COLUMNS
    }
    columns["AUC"] = [MISSING if math.isnan(value) else f"{value:.3f}" for value in data["auc"]]
    caption = (
        f"Evaluated states, by whether they were still solvable. Approved: a score of at least {APPROVAL_THRESHOLD}."
        " AUC: the probability that a solvable state scores higher than an unsolvable one."
    )
    return _build_diagnosis_table(analysis, "evaluator", "Evaluator accuracy", caption, data, columns)


def build_proposer_table(analysis: Analysis) -> Table:
    data = analysis.proposer
    columns = {
        "Step": data["step"].map(format_amount),
        "Solvable states expanded": data["expansions"].map(format_amount),
        "Hit rate, %": data["hit_rate"].map(format_percent),
        "Recall, %": data["recall"].map(format_percent),
    }
    caption = (
        "Solvable states at each step, up to the first hit. A hit: a proposed move keeps the state solvable."
        " Recall: the fraction of all such moves that was proposed."
    )
    return _build_diagnosis_table(analysis, "proposer", "Proposer recall", caption, data, columns)


def _build_diagnosis_table(
    analysis: Analysis, name: str, title: str, caption: str, data: pd.DataFrame, columns: dict[str, Any]
) -> Table:
    """Build a table with each configuration's example count, because only finished episodes have a diagnosis."""
    counts = analysis.by_config[["examples", "examples_reached"]]
    texts = dict(zip(counts.index, format_rows(counts, format_example_count), strict=True))
    return build_table(name, title, caption, data, {"Examples": [texts[config] for config in data["config"]]} | columns)


def build_tables(analysis: Analysis) -> list[Table]:
    """Build every non-empty table, starting with the summary."""
    return [table for table in _iter_tables(analysis) if len(table.frame)]


def _iter_tables(analysis: Analysis) -> Iterator[Table]:
    is_sweep = len(analysis.summary) > 1
    yield build_summary_table(analysis.unmarked_summary)
    if is_sweep:
        yield build_winners_table(analysis)
    metrics = list_task_metrics(analysis.results.episodes)
    if metrics or _is_different(analysis.summary["solved"], analysis.summary["score"]).any():
        yield build_metrics_table(analysis.summary, metrics)
    yield from iter_breakdown_tables(analysis)
    yield from iter_strata_tables(analysis)
    if is_sweep:
        yield build_comparisons_table(analysis)
        yield from iter_budget_differences_tables(analysis)
        yield from iter_compute_matched_tables(analysis)
    yield build_causes_table(analysis)
    yield build_steps_table(analysis)
    yield build_evaluator_table(analysis)
    yield build_proposer_table(analysis)
