"""Per-configuration scores and usage. The unit of analysis is the example, so its seeds are averaged first.

Grades are not missing at random: solved episodes finish first, and hard questions cause errors. An ungraded episode is
therefore bounded by the scores 0 and 1 instead of being dropped.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tot_bench.results.loader import NO_EVALUATOR_BASELINE, RANDOM_BASELINE, is_finished
from tot_bench.results.schema import COMPLETION_FAILURE_COLUMNS, EPISODE_SCHEMA, GROUP_PREFIX

from .sample_curves import has_fixed_count
from .significance import FloatArray, compute_lower_bounds, compute_upper_bounds
from .units import COMPUTE_UNITS, DURATION_COLUMNS

MAX_MISSING_FRACTION = 0.05  # above this fraction of missing episodes, only the bounds of a score are reported
ESTIMATE_COLUMNS = ("score", "score_least", "score_most", "score_low", "score_high")  # from `ScoreMatrix.describe`
# Each has bounds and a confidence interval in the summary: `<name>_least`, `_most`, `_low` and `_high`.
SCORE_COLUMNS = ("score", "solved", "oracle_score", "oracle_solved", "mean_sample_score", "mean_sample_solved")
COUNT_COLUMNS = (*COMPLETION_FAILURE_COLUMNS, "illegal_steps", "judge_failures")
METRIC_PREFIXES = ("", "mean_sample_", "oracle_")

_EXAMPLE_COUNT_COLUMNS = ["examples", "examples_reached"]
_ADDITIVE_UNITS = [name for name in COMPUTE_UNITS if name not in DURATION_COLUMNS]
_FIRST_SAMPLE_STRATEGIES = ("io", "cot", "sample")  # "sample" is the name of either when passed as an object


def estimate_sample_usage(episodes: pd.DataFrame, ks: FloatArray, *, scored: bool) -> dict[str, FloatArray]:
    """Estimate the mean usage of k samples (episodes x `ks`) in each additive unit, with their scoring if `scored`.

    `episodes` are the finished episodes of one configuration, each a set of independent samples of one prompt.
    """
    sample_count = _get_column_vector(episodes, "thoughts_proposed").clip(min=1)
    scoring = {name: _get_scoring_usage(episodes, name) for name in ("completion_tokens", "cost_usd", "completions")}
    scoring["tokens"] = _get_scoring_usage(episodes, "prompt_tokens") + scoring["completion_tokens"]
    scoring["nodes_visited"] = np.zeros_like(sample_count)
    flops_per_token = 2 * episodes.reindex(columns=["model.active_parameters"]).to_numpy(dtype=float)
    sampled_tokens = episodes[["tokens"]].to_numpy(dtype=float) - scoring["tokens"]
    scoring["flops"] = episodes[["flops"]].to_numpy(dtype=float) - flops_per_token * sampled_tokens
    total = {name: episodes[[name]].to_numpy(dtype=float) - scoring[name] for name in _ADDITIVE_UNITS}
    single = _estimate_single_sample_usage(episodes, total, sample_count)
    single["flops"] = flops_per_token * single["tokens"]
    extra_fraction, scored_fraction = (ks - 1) / (sample_count - 1).clip(min=1), ks / sample_count * scored
    return {
        name: single[name] + extra_fraction * (total[name] - single[name]) + scored_fraction * scoring[name]
        for name in total
    }


def _estimate_single_sample_usage(
    episodes: pd.DataFrame, total: dict[str, FloatArray], sample_count: FloatArray
) -> dict[str, FloatArray]:
    """Estimate the usage of one prompt and one completion of mean length."""
    completion = total["completion_tokens"]
    prompt = total["tokens"] - completion
    resent, cached = (_get_column_vector(episodes, name) for name in ("reread_tokens", "cached_tokens"))
    usage = np.hstack([prompt + resent, completion, cached])
    if episodes["reread_tokens"].isna().all():  # release 0.1.0 counted the prompt once per request
        requests = _get_column_vector(episodes, "requests") - _get_scoring_usage(episodes, "requests")
        prompt = prompt / requests.clip(min=1)
    single = {name: amount / sample_count for name, amount in total.items()}
    single["tokens"] = prompt + single["completion_tokens"]

    prices = _infer_prices(usage, total["cost_usd"])
    single_cost = prompt * prices[0] + single["completion_tokens"] * prices[1]
    fraction = single_cost / (usage @ prices)[:, None].clip(min=1e-300)
    single["cost_usd"] = total["cost_usd"] * fraction.clip(1 / sample_count, 1)
    return single


def _get_scoring_usage(episodes: pd.DataFrame, name: str) -> FloatArray:
    return _get_column_vector(episodes, f"evaluator_{name}") + _get_column_vector(episodes, f"scorer_{name}")


def _get_column_vector(episodes: pd.DataFrame, name: str) -> FloatArray:
    return np.asarray(np.nan_to_num(episodes[name].to_numpy(dtype=float))[:, None])


def _infer_prices(usage: FloatArray, costs: FloatArray) -> FloatArray:
    """Fit token prices, which results do not store, by least squares. Fall back to equal input and output prices."""
    if np.isfinite(costs).all():
        prices, _, rank, _ = np.linalg.lstsq(usage, costs[:, 0])
        if rank == usage.any(axis=0).sum() and prices[1] > 0:
            return np.asarray(prices, dtype=float)
    return np.array([1.0, 1.0, 0.0])


def is_binary_grade(grades: "pd.Series[float]") -> "pd.Series[bool]":
    return grades.isin([0, 1]) | grades.isna()


def is_first_sample_submitted(episodes: pd.DataFrame) -> "pd.Series[bool]":
    return episodes["strategy"].isin(_FIRST_SAMPLE_STRATEGIES)


def filter_reached_episodes(episodes: pd.DataFrame) -> pd.DataFrame:
    """Drop the examples that an interrupted run never started, whose absence is independent of their outcome.

    A configuration reached every example up to the last one on which it ended an episode or received a completion.
    """
    is_unstarted = (episodes["stop_reason"] == "unfinished") & ~(episodes["completions"] > 0)
    if not is_unstarted.any():
        return episodes
    runs = [episodes["run"], episodes["config"]]
    last = episodes["episode"].mask(is_unstarted).groupby(runs).transform("max")
    first_of_example = episodes["episode"].groupby([*runs, episodes["example_id"]]).transform("min")
    return episodes[first_of_example <= last]


def assign_submitted_usage(episodes: pd.DataFrame) -> pd.DataFrame:
    """Replace the usage of `io` and `cot` episodes with that of one sample, since they submit only the first."""
    repeated = is_first_sample_submitted(episodes) & is_finished(episodes) & (episodes["thoughts_proposed"] > 1)
    if not repeated.any():
        return episodes
    parts = []
    for _, rows in episodes[repeated].groupby("config"):
        single = {name: usage[:, 0] for name, usage in estimate_sample_usage(rows, np.ones(1), scored=False).items()}
        single["prompt_tokens"] = single["tokens"] - single["completion_tokens"]
        single["reasoning_tokens"] = (rows["reasoning_tokens"] / rows["thoughts_proposed"]).to_numpy()
        # The episode lasted as long as its longest sample, so its latency is scaled to a sample of mean length.
        length_ratio = single["completion_tokens"] / rows["sequential_tokens"].to_numpy(dtype=float).clip(min=1)
        single |= {name: length_ratio * rows[name].to_numpy(dtype=float) for name in DURATION_COLUMNS}
        parts.append(pd.DataFrame(single, index=rows.index))
    replacements = pd.concat(parts).reindex(episodes.index)
    return episodes.assign(
        **{str(name): episodes[name].astype(float).mask(repeated, replacements[name]) for name in replacements}
    )


@dataclass(frozen=True)
class ScoreMatrix:
    """Scores averaged over seeds (examples x arms), with missing episodes as 0 in `lower` and as 1 in `upper`.

    Both are NaN where an arm lacks the example. `trials` is each arm's number of binary grades per example, or NaN if
    its grades are not binary.
    """

    lower: pd.DataFrame
    upper: pd.DataFrame
    trials: "pd.Series[float]"

    @classmethod
    def from_grades(
        cls, grades: pd.DataFrame, examples: "pd.Series[str]", trials: "FloatArray | float"
    ) -> "ScoreMatrix":
        """Build the matrix from `grades` (episodes x arms). `trials` is the number of trials per episode."""
        lower = grades.fillna(0).groupby(examples).mean()
        upper = grades.fillna(1).groupby(examples).mean() if np.isnan(grades.to_numpy()).any() else lower
        return cls(lower, upper, pd.Series(trials * len(grades) / len(lower), grades.columns))

    @classmethod
    def from_episodes(
        cls, episodes: pd.DataFrame, arm: str, metric: str = "score", dataset_columns: Sequence[str] = ()
    ) -> "ScoreMatrix":
        """Build the matrix with one column per value of `arm`. `dataset_columns` disambiguate equal example ids."""
        keys = [episodes[name] for name in (*dataset_columns, "example_id", arm)]
        grades = episodes[metric].astype(float)
        lower = grades.fillna(0).groupby(keys).mean().unstack(arm)
        upper = grades.fillna(1).groupby(keys).mean().unstack(arm) if grades.hasnans else lower
        by_arm = is_binary_grade(grades).groupby(episodes[arm])
        trials = by_arm.size() / lower.count()
        return cls(lower, upper, trials.where(by_arm.all()))

    def select_arms(self, arms: Sequence[Hashable]) -> "ScoreMatrix":
        lower = self.lower[list(arms)].dropna(how="all")
        return ScoreMatrix(lower, self.upper.loc[lower.index, list(arms)], self.trials.reindex(list(arms)))

    def describe(self) -> pd.DataFrame:
        """Return one row per arm with its example counts, score, bounds, and an interval that covers both bounds."""
        lower, upper = self.lower.to_numpy(dtype=float), self.upper.to_numpy(dtype=float)
        graded = 1 - (upper - lower)  # fraction of each example's episodes
        has_grade = graded > 1e-9
        bounds = {
            "score_least": self.lower.mean().to_numpy(),
            "score_most": self.upper.mean().to_numpy(),
            "score_low": compute_lower_bounds(lower),
            "score_high": compute_upper_bounds(upper),
        }
        has_estimate = bounds["score_most"] - bounds["score_least"] <= MAX_MISSING_FRACTION + 1e-9
        graded_means = pd.DataFrame(lower / np.where(has_grade, graded, np.nan)).mean()
        columns = {
            "examples": has_grade.sum(axis=0),
            "examples_reached": np.isfinite(lower).sum(axis=0),
            "score": np.where(has_estimate, graded_means, np.nan),
            **{name: np.where(has_grade.any(axis=0), bound, np.nan) for name, bound in bounds.items()},
        }
        return pd.DataFrame(columns, self.lower.columns)

    def find_best_arm(self, arms: Sequence[Hashable]) -> Hashable:
        """Return the arm whose worst paired difference against any other arm, on shared examples, is highest.

        Missing episodes score 0, so losing episodes never helps. Ties go to the arm with more examples, because a few
        easy examples tie with any arm, and then to the earlier arm.
        """
        table = self.lower[list(arms)]
        values, has_example = table.fillna(0).to_numpy(), table.notna().to_numpy(dtype=float)
        totals = values.T @ has_example
        shared_counts = has_example.T @ has_example
        differences = (totals - totals.T) / shared_counts.clip(min=1)
        margins = differences.min(axis=1).round(9)
        counts, means = has_example.sum(axis=0), table.mean().to_numpy().round(9)
        return arms[max(range(len(arms)), key=lambda index: (margins[index], counts[index], means[index]))]


def list_task_metrics(episodes: pd.DataFrame) -> list[str]:
    """List the task-specific metric columns, such as `letter`, without their `oracle_` and `mean_sample_` variants."""
    floats = episodes.select_dtypes("float").columns
    added = [name for name in floats if name not in (*EPISODE_SCHEMA, "tokens") and "." not in name]
    return [name for name in added if not name.startswith(("mean_sample_", "oracle_", "models_"))]


def summarize_episodes(episodes: pd.DataFrame, configurations: pd.DataFrame) -> pd.DataFrame:
    """Return one row per configuration, with its scores, intervals, mean usage, counts and settings."""
    scored = assign_submitted_usage(filter_reached_episodes(episodes).assign(oracle_tokens=episodes["tokens"]))
    is_fixed = scored["config"].map(has_fixed_count(scored[is_finished(scored)], configurations)).astype(bool)
    sample_means = [name for name in scored.columns if name.startswith("mean_sample_")]
    scored = scored.assign(**{name: scored[name].where(is_fixed) for name in sample_means})
    estimates = _summarize_scores(scored).reindex(configurations.index)
    counts = estimates[_EXAMPLE_COUNT_COLUMNS].fillna(0).astype(int)
    means = _compute_means(scored, list_task_metrics(episodes)).reindex(configurations.index)
    totals = episodes.groupby("config")
    columns = {
        "usd_per_solved": means["cost_usd"] / estimates["solved"].where(estimates["solved"] > 0),
        "billed_usd": totals["billed_usd"].sum().mask(totals["billed_usd"].count() < totals.size()),
        **{name: totals[name].sum().astype(int) for name in COUNT_COLUMNS},
        "control": _classify_baselines(configurations),
    }
    parts = [configurations[["group", "name"]], counts, _count_episodes(episodes, scored), estimates, means]
    table = pd.concat([*parts, pd.DataFrame(columns), configurations], axis=1).reindex(configurations.index)
    return table.loc[:, ~table.columns.duplicated()].rename_axis("config").copy().reset_index()


def summarize_example_groups(episodes: pd.DataFrame) -> list[pd.DataFrame]:
    """Score each configuration on the examples with each value of each `task.group_by` column, a table per value."""
    episodes, tables = filter_reached_episodes(episodes), []
    for column in (name for name in episodes.columns if name.startswith(GROUP_PREFIX)):
        has_groups = episodes[column].notna().groupby(episodes["config"]).transform("any")
        rows = episodes[["config", "example_id", "score", column]][has_groups].fillna({column: "(none)"})
        for value, subset in rows.groupby(column):
            table = ScoreMatrix.from_episodes(subset, "config").describe().reset_index()
            tables.append(table.assign(by=column.removeprefix(GROUP_PREFIX), value=value))
    return tables


def _summarize_scores(scored: pd.DataFrame) -> pd.DataFrame:
    """Compute the estimates of each of `SCORE_COLUMNS`, and the example counts of `score`."""
    rows = scored[["config", "example_id", *SCORE_COLUMNS]]
    has_metric = rows[list(SCORE_COLUMNS)].notna().groupby(rows["config"]).transform("any")
    columns: dict[str, pd.Series[float]] = {}
    for metric in SCORE_COLUMNS:
        if has_metric[metric].any():
            table = ScoreMatrix.from_episodes(rows[has_metric[metric]], "config", metric).describe()
            columns |= {name.replace("score", metric): table[name] for name in ESTIMATE_COLUMNS}
            if metric == "score":
                columns |= {name: table[name] for name in _EXAMPLE_COUNT_COLUMNS}
    names = [name.replace("score", metric) for metric in SCORE_COLUMNS for name in ESTIMATE_COLUMNS]
    return pd.DataFrame(columns).reindex(columns=[*_EXAMPLE_COUNT_COLUMNS, *names])


def _compute_means(scored: pd.DataFrame, metrics: list[str]) -> pd.DataFrame:
    """Average the task metrics, usage and tree metrics over finished episodes."""
    finished = scored[is_finished(scored)]
    grades = [prefix + name for prefix in METRIC_PREFIXES for name in metrics if prefix + name in scored]
    excluded = ("episode", "job", "billed_usd", *COUNT_COLUMNS, *SCORE_COLUMNS)
    measured = [name for name, dtype in EPISODE_SCHEMA.items() if dtype != "string" and name not in excluded]
    averaged = [name for name in dict.fromkeys([*grades, *COMPUTE_UNITS, "oracle_tokens", *measured]) if name in scored]
    by_example = finished[averaged].astype(float).groupby([finished["config"], finished["example_id"]]).mean()
    means = by_example.groupby("config").mean()
    units = list(COMPUTE_UNITS)
    means[units] = means[units].mask(finished[units].isna().groupby(finished["config"]).any())
    missing = scored[grades].isna().groupby(scored["config"]).mean().reindex(means.index)
    return means.assign(**{name: means[name].mask(missing[name] > MAX_MISSING_FRACTION + 1e-9) for name in grades})


def _count_episodes(episodes: pd.DataFrame, scored: pd.DataFrame) -> pd.DataFrame:
    config = episodes["config"]
    counts = {
        "seeds": episodes["seed"].groupby(config).nunique(),
        "episodes": config.groupby(config).size(),
        "missing_episodes": scored["score"].isna().groupby(scored["config"]).sum(),
        # Not named `errors`, which is a metric of some tasks.
        "error_episodes": (episodes["stop_reason"] == "error").groupby(config).sum(),
        "unfinished_episodes": (episodes["stop_reason"] == "unfinished").groupby(config).sum(),
        "ungraded_episodes": (is_finished(episodes) & episodes["score"].isna()).groupby(config).sum(),
    }
    return pd.DataFrame(counts).fillna(0).astype(int)


def _classify_baselines(configurations: pd.DataFrame) -> "pd.Series[Any]":
    baselines = pd.Series(None, index=configurations.index, dtype=object)
    if "strategy.evaluator" in configurations:
        baselines[configurations["strategy.evaluator"] == "none"] = NO_EVALUATOR_BASELINE
    baselines[configurations["model"] == RANDOM_BASELINE] = RANDOM_BASELINE
    return baselines
