"""Summarize results in sentences: the best configuration, its cost, its significance, its failures, and warnings."""

from collections.abc import Iterable, Iterator

import pandas as pd

from tot_bench.analysis.analysis import Analysis
from tot_bench.analysis.comparisons import NONINFERIORITY_MARGIN
from tot_bench.analysis.diagnosis import CAUSES, SOLVED
from tot_bench.results.loader import (
    NO_EVALUATOR_BASELINE,
    PARTIAL_MARKER,
    RANDOM_BASELINE,
    Record,
    is_finished,
    to_records,
)

from .budget_findings import describe_best_point, describe_budget_winners, format_costs
from .formatting import (
    MAX_LISTED_NAMES,
    PARTIAL_NOTE,
    escape_name,
    format_count,
    format_percent,
    format_percentage_points,
    format_score_range,
    format_unit_amount,
    format_usage,
    join_names,
)
from .strata import describe_strata

_COMPLETION_FAILURE_WARNINGS = {
    "truncations": (0.1, "were truncated", "Raise model.max_tokens."),
    "parse_failures": (0.5, "could not be parsed", "Inspect them in the report."),
}
_PROTOCOL_LABELS = {
    "data_hash": "examples",
    "prompts_hash": "prompts",
    "verify": "task.verify",
    "constrained": "constrained decoding",
    "source": "source (live, replayed or simulated)",
}
_MISSING_GRADE_LABELS = {
    "error": "failed with an error",
    "unfinished": "did not finish",
    "ungraded": "could not be graded",
}
_MIN_EVALUATIONS = 5  # fewer scores can be equal by chance
_MAX_WARNING_NAMES = 12


def iter_warnings(analysis: Analysis) -> Iterator[str]:
    summary = analysis.summary
    # With several groups, a name alone is ambiguous.
    names = summary["name"] + " on " + summary["group"] if summary["group"].nunique() > 1 else summary["name"]
    summary = summary.assign(name=names).set_index("config")
    yield from _iter_missing_grade_warnings(summary)
    yield from _iter_degenerate_search_warnings(analysis, summary["name"])
    yield from _iter_completion_failure_warnings(analysis.results.episodes, summary["name"])
    yield from _iter_protocol_warnings(summary)
    if any(analysis.primary_units[group] == "tokens" for group in analysis.groups_with_unequal_tokens):
        yield (
            "Budgets count the tokens of different models, which favors the larger model. To compare by FLOPs or"
            " dollars, set active_parameters or price for every model."
        )
    yield from _iter_provenance_warnings(analysis)


def _iter_missing_grade_warnings(summary: pd.DataFrame) -> Iterator[str]:
    totals = {label: summary[f"{kind}_episodes"].sum() for kind, label in _MISSING_GRADE_LABELS.items()}
    if parts := [f"{format_count(count, 'episode')} that {label}" for label, count in totals.items() if count]:
        yield f"Not counted as incorrect: {' and '.join(parts)}."
    if names := list(summary["name"][summary["examples"] == 0]):
        verb, subject = ("have", "they are") if len(names) > 1 else ("has", "it is")
        yield f"{join_names(names, _MAX_WARNING_NAMES)} {verb} no graded episode, so {subject} not ranked."
    graded = summary[summary["examples"] > 0]
    if names := list(graded["name"][graded["missing_episodes"] > 0]):
        yield (
            f"Finished episodes are a biased sample, so the accuracy of {join_names(names)} is a range, from all"
            " missing episodes incorrect to all correct."
        )
    if graded.groupby("group")["examples_reached"].nunique().max() > 1:
        yield "Configurations ran on different numbers of examples. Rankings and differences use only shared ones."


def _iter_degenerate_search_warnings(analysis: Analysis, names: "pd.Series[str]") -> Iterator[str]:
    """Yield warnings for searches with a constant evaluator or a tree of depth 1."""
    ranges = analysis.diagnosis.score_ranges
    constant = ranges.index[(ranges["min"] == ranges["max"]) & (ranges["count"] >= _MIN_EVALUATIONS)]
    random_baselines = analysis.summary["config"][analysis.summary["control"] == RANDOM_BASELINE]
    if affected := list(names[names.index.isin(constant) & ~names.index.isin(random_baselines)]):
        name_list = join_names(affected, _MAX_WARNING_NAMES)
        yield f"The evaluator of {name_list} gave every state the same score, so it did not guide the search."

    episodes = analysis.results.episodes
    takes_steps = episodes["score"].notna() | episodes.reindex(columns=["strategy.generator"]).notna().any(axis=1)
    is_search = is_finished(episodes) & episodes["mean_sample_score"].isna() & takes_steps
    has_cancelled = episodes.reindex(columns=["cancelled_samples"]).gt(0).any(axis=1)
    is_search &= ~episodes["config"].isin(episodes["config"][has_cancelled])  # a race is a vote
    searches = episodes.loc[is_search, ["config", "tree_depth"]]
    shallow_fractions = (searches["tree_depth"] <= 1).groupby(searches["config"]).mean().reindex(names.index)
    if affected := list(names[shallow_fractions >= 0.5]):
        min_fraction = shallow_fractions[shallow_fractions >= 0.5].min()
        extent = "" if min_fraction == 1 else f" in {format_percent(min_fraction)}% of its episodes"
        if extent and len(affected) > 1:
            extent += " or more"
        yield (
            f"The search of {join_names(affected, _MAX_WARNING_NAMES)} did not exceed depth 1{extent},"
            " so it selected among first completions and did not search step by step."
        )


def _iter_completion_failure_warnings(episodes: pd.DataFrame, names: "pd.Series[str]") -> Iterator[str]:
    """Yield warnings where so many completions are unusable that accuracy reflects the setup, not the strategy."""
    totals = episodes.groupby("config")[["completions", *_COMPLETION_FAILURE_WARNINGS]].sum().reindex(names.index)
    for column, (threshold, description, hint) in _COMPLETION_FAILURE_WARNINGS.items():
        fractions = totals[column] / totals["completions"]
        if affected := list(names[fractions >= threshold].unique()):
            percent = format_percent(min(fractions.max(), 1))
            yield f"Up to {percent}% of the completions of {join_names(affected)} {description}. {hint}"


def _iter_protocol_warnings(summary: pd.DataFrame) -> Iterator[str]:
    models = summary[summary["control"] != RANDOM_BASELINE]
    value_counts = models.groupby("task")[list(_PROTOCOL_LABELS)].nunique().max()
    if differing := [label for name, label in _PROTOCOL_LABELS.items() if value_counts[name] > 1]:
        yield f"Runs that differ in {join_names(differing, len(differing))} are ranked separately."
    if partial_count := (summary["unanswered"] > 0).sum():
        yield f"{PARTIAL_NOTE} This affects {format_count(partial_count, 'configuration')}."
    if len(summary) > 1 and summary["perfect_verifier"].any():
        yield "With a perfect verifier a search can compute its own grade, which favors those that try many answers."
    if (models["source"] == "simulated").sum() > 1:
        yield "A simulator can reverse a ranking: check it on a real or a replayed model before you rely on it."


def _iter_provenance_warnings(analysis: Analysis) -> Iterator[str]:
    results = analysis.results
    if results.duplicate_count:
        yield f"Counted once: {format_count(results.duplicate_count, 'episode')} stored more than once."
    if len(versions := {manifest["versions"].get("tot-bench") for manifest in results.manifests}) > 1:
        yield f"The results come from different releases of tot-bench: {join_names(sorted(map(str, versions)))}."
    notes = dict.fromkeys(note.rstrip(".") for manifest in results.manifests for note in manifest["adaptations"])
    if notes:
        yield f"Note: {'. '.join(_merge_notes(notes, set(results.configurations['model'])))}."


def _merge_notes(notes: Iterable[str], models: set[str]) -> Iterator[str]:
    """Merge notes that differ only in the model name."""
    subjects: dict[str, list[str]] = {}
    for note in notes:
        first, _, rest = note.partition(" ")
        if first in models:
            subjects.setdefault(rest, []).append(first)
        else:
            yield note
    for rest, names in subjects.items():
        subject = join_names(names, _MAX_WARNING_NAMES)
        yield f"Each of {subject} {rest}" if len(names) > 1 else f"{subject} {rest}"


def build_findings(analysis: Analysis) -> list[str]:
    """Return the paragraphs of findings for each group, followed by the warnings."""
    paragraphs = []
    for best in to_records(analysis.leaders):
        group, unit = best["group"], analysis.primary_units[best["group"]]
        baselines, opening = _get_baseline_comparisons(analysis, best, unit), list(describe_best_point(analysis, best))
        headline = _format_headline("Of the configurations as run" if opening else f"On {group}", best, baselines, unit)
        paragraphs.append(" ".join([*opening, headline, *_describe_significance(best, baselines, unit)]))
        if len(analysis.summary) > 1:
            paragraphs.append(" ".join(describe_budget_winners(analysis, group)))
            paragraphs += describe_strata(analysis, group)
            paragraphs.append(" ".join(_describe_baselines(analysis, group)))
        if len(analysis.leaders) <= MAX_LISTED_NAMES:
            paragraphs.append(" ".join(_describe_failures(analysis, best)))
    return [*filter(None, paragraphs), *iter_warnings(analysis)]


def _get_baseline_comparisons(analysis: Analysis, best: Record, unit: str) -> list[Record]:
    """Return the comparisons of `best` with each other configuration, joined with that configuration's summary."""
    if len(analysis.summary) == 1:
        return []
    table = analysis.comparisons
    rows = table[(table["kind"] == "leader") & (table["a"] == best["config"])]
    summaries = analysis.by_config[["score_least", "score_most", unit, "control", "unanswered"]]
    return to_records(rows.astype({"b": str}).join(summaries, on="b"))


def _format_headline(scope: str, best: Record, comparisons: list[Record], unit: str) -> str:
    model_baselines = [
        row for row in comparisons if row["control"] != RANDOM_BASELINE or best["control"] == RANDOM_BASELINE
    ]
    baselines = [row for row in model_baselines if row["verdict"] != "no verdict" and row["examples"]]
    undecided = [row for row in baselines if row["missing"] and row["difference"] <= 0]
    if undecided or not baselines:
        verb = "scores"
    else:
        is_tied = any(row["difference"] <= 0 for row in baselines)
        verb = "ties for the highest accuracy" if is_tied else "has the highest accuracy"
        if any(row["score_least"] > best["score_most"] + 1e-9 for row in baselines):
            verb += " on shared examples"
        excluded = [f"those marked {PARTIAL_MARKER}"] if any(row["unanswered"] for row in model_baselines) else []
        if best["control"] != RANDOM_BASELINE and any(
            row["control"] == RANDOM_BASELINE and row["difference"] <= 0 for row in comparisons
        ):
            excluded.append("the random baseline")
        verb += f" (excluding {join_names(excluded)})," if excluded else ","
    examples = format_count(best["examples_reached"], "example")
    if missing := best["missing_episodes"]:
        examples += f", with {format_count(missing, 'episode')} missing"
    sentence = (
        f"{scope}, {escape_name(best['name'])} {verb} {format_score_range(best)}%"
        f" (95% CI {format_percent(best['score_low'])} to {format_percent(best['score_high'])}, {examples}),"
        f" for {format_costs(best, unit)} per {'finished ' if missing else ''}episode."
    )
    if undecided:
        ranges = [
            f"{escape_name(row['b_name'])} scores {format_score_range(row)}%" for row in undecided[:MAX_LISTED_NAMES]
        ]
        sentence += f" Missing episodes leave the ranking undetermined: {'; '.join(ranges)}."
    return sentence


def _describe_significance(best: Record, baselines: list[Record], unit: str) -> Iterator[str]:
    significant = [row for row in baselines if row["verdict"] == "distinguishable"]
    parts = {
        "Its advantage over {} is statistically significant.": [row for row in significant if row["difference"] > 0],
        "On shared examples, it is significantly less accurate than {}.": [
            row for row in significant if row["difference"] < 0
        ],
        "Its difference from {} is not statistically significant.": [
            row for row in baselines if row["verdict"] == "not distinguishable"
        ],
        "It shares no examples with {}, so significance is not tested.": [
            row for row in baselines if not row["examples"]
        ],
        "Unrecorded completions prevent a test against {}.": [
            row for row in baselines if row["verdict"] == "no verdict"
        ],
    }
    for sentence, rows in parts.items():
        if rows:
            yield sentence.format(join_names([row["b_name"] for row in rows]))
    model_baselines = [row for row in baselines if row["control"] != RANDOM_BASELINE and row["examples"]]
    if higher := [row for row in model_baselines if row["verdict"] == "no verdict" and row["difference"] < 0]:
        yield f"Of those, {escape_name(higher[0]['b_name'])} shows {_format_score_and_usage(higher[0], unit)}."
    model_baselines = [row for row in model_baselines if row["verdict"] != "no verdict"]
    if len(model_baselines) > 1 and not all(row["distinguishable"] for row in model_baselines):
        yield f"Selected as the best of {len(model_baselines) + 1}, its accuracy is biased upward."
    if noninferior := [row for row in model_baselines if row["within_margin"] and row[unit] < 0.8 * best[unit]]:
        cheapest = min(noninferior, key=lambda row: row[unit])
        yield (
            f"{escape_name(cheapest['b_name'])} is shown to be within {100 * NONINFERIORITY_MARGIN:.0f}"
            f" points of it, and cheaper: {_format_score_and_usage(cheapest, unit)}."
        )


def _format_score_and_usage(row: Record, unit: str) -> str:
    return f"{format_score_range(row)}% for {format_usage(row[unit], unit)}"


def _describe_baselines(analysis: Analysis, group: str) -> Iterator[str]:
    """Describe the evaluator ablation and the random baseline."""
    summaries = {row["config"]: row for row in to_records(analysis.summary)}
    pairs, unit = analysis.comparisons, analysis.primary_units[group]
    for pair in to_records(pairs[(pairs["setting"] == "strategy.evaluator") & (pairs["a_group"] == group)]):
        evaluated, ablation, sign = summaries[pair["a"]], summaries[pair["b"]], 1
        if ablation["control"] != NO_EVALUATOR_BASELINE:
            evaluated, ablation, sign = ablation, evaluated, -1
        if ablation["control"] != NO_EVALUATOR_BASELINE or not pair["examples"]:
            continue
        scores = (
            f"{escape_name(evaluated['name'])} scores {_format_score_and_usage(evaluated, unit)} with the evaluator"
            f" and {format_score_range(ablation)}% for {format_unit_amount(ablation[unit], unit)} without"
        )
        if evaluated["unanswered"] or ablation["unanswered"]:
            yield f"{scores}, on a replay that lacks some completions."
            continue
        low, high = sorted([sign * pair["low"], sign * pair["high"]])
        qualifier = "" if pair["distinguishable"] else ", which is not statistically significant"
        gain = format_percentage_points(sign * pair["difference"], low, high)
        yield f"{scores}: the evaluator adds {gain}{qualifier}."
    graded = [row for row in summaries.values() if row["group"] == group and row["examples"]]
    random_baselines = [row for row in graded if row["control"] == RANDOM_BASELINE]
    if 0 < len(random_baselines) < len(graded):
        best_random = max(random_baselines, key=lambda row: row["score_least"])
        yield f"As a random baseline, {escape_name(best_random['name'])} scores {format_score_range(best_random)}%."


def _describe_failures(analysis: Analysis, best: Record) -> Iterator[str]:
    config, name = best["config"], escape_name(best["name"])
    failures = analysis.diagnosis.failures
    causes = failures["cause"][failures["config"] == config].value_counts()
    if causes.size:
        ranked = sorted(causes.index, key=lambda cause: (-causes[cause], CAUSES.index(cause)))
        parts = ", ".join(f"{cause} ({causes[cause]:,})" for cause in ranked)
        yield f"{name} failed {format_count(causes.sum(), 'episode')} on {best['group']}: {parts}."
    steps = analysis.steps[(analysis.steps["config"] == config) & (analysis.steps["cause"] != SOLVED)]
    if causes.size and (fractions := steps.groupby("step")["share"].sum()).size:
        worst = [f"{step:.0f}" for step in fractions.index[fractions > fractions.max() - 1e-9]]
        subject = (
            f"Steps {join_names(worst)} fail most often, each in"
            if len(worst) > 1
            else f"Step {worst[0]} fails most often, in"
        )
        yield f"{subject} {format_percent(fractions.max())}% of its {steps['unit'].iloc[0]}."
    overall = analysis.evaluator[(analysis.evaluator["config"] == config) & analysis.evaluator["depth"].isna()]
    for value in overall["auc"].dropna():
        yield f"The evaluator of {name} separates solvable from unsolvable states with an AUC of {value:.2f}."
