"""Paired comparisons between arms (configurations or curve points) on the examples that both have."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations, pairwise

import numpy as np
import pandas as pd

from tot_bench.core import UserError
from tot_bench.results.loader import PROTOCOL_COLUMNS, RANDOM_BASELINE, list_setting_columns

from .significance import ALPHA, FloatArray, compute_upper_bounds, run_sign_flip_test
from .summary import ScoreMatrix, filter_reached_episodes

ArmPair = tuple[Hashable, Hashable]

NONINFERIORITY_MARGIN = 0.05  # an arm is non-inferior if it is shown to trail by at most this much

DIFFERENCE_DTYPES = {
    **dict.fromkeys(["examples", "missing"], int),
    **dict.fromkeys(["mean_a", "mean_b", "difference", "low", "high"], float),
    **dict.fromkeys(["wins", "losses"], int),
    **dict.fromkeys(["p", "p_corrected"], float),
    **dict.fromkeys(["distinguishable", "within_margin"], bool),
}

# Above these limits, a family is corrected by a union bound instead of by resampling.
_MAX_PAIRS = 2_500
_MAX_DIFFERENCES = 10_000_000
_RUN_COLUMNS = {"run", "config", "episode", "stop_reason", "completions"}


def compute_paired_differences(
    scores: ScoreMatrix, pairs: Sequence[ArmPair], families: Iterable[Sequence[Hashable]] = (), family_count: int = 1
) -> pd.DataFrame:
    """Test a minus b for each pair (a, b), corrected for `pairs` and for every pair within each of `families`.

    Missing episodes count against a in `low` and for a in `high`. `difference` and the p-values use the case closest to
    zero, and `missing` counts the shared examples affected. `family_count` such calls share one error rate.
    """
    if not pairs:
        return pd.DataFrame(columns=list(DIFFERENCE_DTYPES)).astype(DIFFERENCE_DTYPES)
    worst, best = _compute_difference_bounds(scores, pairs)
    shared_count, missing = (~np.isnan(worst)).sum(axis=0), (best > worst).sum(axis=0)
    # A pair with missing episodes is tested twice: its worst case, and its best case in an extra column.
    increments = _compute_trial_increments(scores, pairs)
    increments = np.append(increments, increments[missing > 0])
    others = _compute_untested_differences(scores, pairs, list(families))
    differences = np.hstack([worst, best[:, missing > 0]])
    test = run_sign_flip_test(differences, others, increments=increments, family_count=family_count)
    worst_columns = np.arange(len(pairs))
    best_columns = np.where(missing > 0, len(pairs) + np.cumsum(missing > 0) - 1, worst_columns)

    lower, upper = (np.nansum(differences, axis=0) / shared_count.clip(min=1) for differences in (worst, best))
    closest_columns = np.where(lower > 0, worst_columns, best_columns)
    spans_zero = (lower <= 0) & (upper >= 0)
    table = pd.DataFrame(
        {
            "mean_a": _compute_shared_means(scores, [a for a, _ in pairs], worst),
            "mean_b": _compute_shared_means(scores, [b for _, b in pairs], worst),
            "difference": np.clip(0, lower, upper),
            "low": test.low[worst_columns],
            "high": test.high[best_columns],
            "p": np.where(spans_zero, 1, test.p[closest_columns]),
            "p_corrected": np.where(spans_zero, 1, test.p_corrected[closest_columns]),
        }
    )[shared_count > 0].reindex(range(len(pairs)))
    table = table.assign(
        examples=shared_count, missing=missing, wins=(worst > 0).sum(axis=0), losses=(best < 0).sum(axis=0)
    )
    table["distinguishable"] = table["p_corrected"] < ALPHA
    # This bound also allows for an unobserved example with a difference of 100 percentage points.
    upper_bound = np.maximum(table["high"], 2 * compute_upper_bounds((best + 1) / 2) - 1)
    table["within_margin"] = upper_bound <= NONINFERIORITY_MARGIN
    return pd.DataFrame(table[list(DIFFERENCE_DTYPES)])


def add_significance_labels(table: pd.DataFrame, is_partial: "pd.Series[bool]") -> pd.DataFrame:
    """Add the `verdict` column. A partially replayed score has unknown bias, so its pairs are never significant."""
    conditions = {
        "no shared examples": table["difference"].isna(),
        "no verdict": is_partial,
        "distinguishable": table["distinguishable"],
    }
    labels = np.select(
        [condition.to_numpy(dtype=bool) for condition in conditions.values()], list(conditions), "not distinguishable"
    )
    return table.assign(distinguishable=labels == "distinguishable", verdict=labels)


def _compute_difference_bounds(scores: ScoreMatrix, pairs: Sequence[ArmPair]) -> tuple[FloatArray, FloatArray]:
    """Return the minimum and maximum of a minus b (examples x pairs), rounded so that equal means tie."""
    a, b = (scores.lower.columns.get_indexer(pd.Index([pair[side] for pair in pairs])) for side in (0, 1))
    lower, upper = scores.lower.to_numpy(dtype=float), scores.upper.to_numpy(dtype=float)
    return (lower[:, a] - upper[:, b]).round(9), (upper[:, a] - lower[:, b]).round(9)


def _compute_trial_increments(scores: ScoreMatrix, pairs: Sequence[ArmPair]) -> FloatArray:
    """Return the weight of one trial on the side with fewer trials, or zero where the trial counts are equal."""
    a, b = (scores.trials.reindex([pair[side] for pair in pairs]).to_numpy(dtype=float) for side in (0, 1))
    return np.where(np.abs(a - b) > 1e-9, 1 / np.minimum(a, b), 0)


def _compute_untested_differences(
    scores: ScoreMatrix, pairs: Sequence[ArmPair], families: Sequence[Sequence[Hashable]]
) -> FloatArray | int:
    """Return the differences of the other pairs in `families`, or their count if they are too many to resample."""
    count = sum(math.comb(len(arms), 2) for arms in set(map(frozenset, families)))
    if count > 10 * _MAX_PAIRS:
        return count
    tested = set(map(frozenset, pairs))
    possible = {frozenset(pair): pair for arms in families for pair in combinations(arms, 2)}
    others: list[ArmPair] = [pair for key, pair in possible.items() if key not in tested]
    if not others or len(others) > min(_MAX_PAIRS, _MAX_DIFFERENCES / max(len(scores.lower), 1)):
        return len(others)
    return _compute_difference_bounds(scores, others)[0]


def _compute_shared_means(scores: ScoreMatrix, arms: Sequence[Hashable], differences: FloatArray) -> FloatArray:
    """Return each arm's mean lower bound over the examples that its pair shares."""
    return np.asarray(scores.lower[list(arms)].where(~np.isnan(differences)).mean())


def find_best_configs(scores: ScoreMatrix, summary: pd.DataFrame, units: Mapping[str, str]) -> pd.DataFrame:
    """Return the summary row of each group's best configuration. Ties go to the least usage in `units[group]`.

    A partially replayed run qualifies only if no run is complete, and the random baseline only if there is no model.
    """
    configs = []
    graded = summary.loc[summary["examples"] > 0, ["config", "group", "control", "unanswered", *set(units.values())]]
    for group, rows in graded.groupby("group", sort=False):
        candidates = _filter_preferred(rows, rows["control"] != RANDOM_BASELINE)
        candidates = _filter_preferred(candidates, candidates["unanswered"] == 0)
        configs.append(scores.find_best_arm(list(candidates.sort_values(units[str(group)], kind="stable")["config"])))
    return summary[summary["config"].isin(configs)]


def compute_standard_comparisons(scores: ScoreMatrix, summary: pd.DataFrame, best: Iterable[str]) -> pd.DataFrame:
    """Compare each configuration in `best` with the rest of its group, and each pair that differs in one setting.

    The best configuration is selected by its score, so each group is corrected for all of its own pairs.
    """
    graded = summary[summary["examples"] > 0].set_index("config", drop=False)
    groups = graded["group"].to_dict()
    ranked = graded.sort_values("score_least", ascending=False, kind="stable")
    best_pairs = [(a, b) for a in best for b in ranked.index if groups[a] == groups[b] and a != b]
    ablations = dict(_iter_ablations(graded))
    tested = set(map(frozenset, best_pairs))
    table = pd.DataFrame(
        [*best_pairs, *(pair for pair in ablations if frozenset(pair) not in tested)], columns=["a", "b"]
    )
    table.insert(0, "kind", np.where(table.index < len(best_pairs), "leader", "ablation"))
    table["setting"] = [
        ablations.get((a, b), ablations.get((b, a))) for a, b in zip(table["a"], table["b"], strict=True)
    ]
    for side in ("a", "b"):
        table[f"{side}_group"] = table[side].map(groups)
        table[f"{side}_name"] = table[side].map(graded["name"])

    # Ablations across groups, such as task.verify, form a separate family for each dataset.
    is_within = table["a_group"] == table["b_group"]
    family_keys = [is_within, table["a_group"].where(is_within, table["a"].map(graded["data_hash"]))]
    parts = [compute_paired_differences(scores, [])]
    for (within, name), rows in table.groupby(family_keys, sort=False):
        arms = list(graded.index[graded["group" if within else "data_hash"] == name])
        pairs = list(zip(rows["a"], rows["b"], strict=True))
        parts.append(
            compute_paired_differences(scores.select_arms(arms), pairs, [arms] if within else []).set_axis(rows.index)
        )
    table = table.join(pd.concat(parts))
    partial = graded.index[graded["unanswered"] > 0]
    return add_significance_labels(table, table["a"].isin(partial) | table["b"].isin(partial))


def _filter_preferred(rows: pd.DataFrame, is_preferred: "pd.Series[bool]") -> pd.DataFrame:
    return rows[is_preferred] if is_preferred.any() else rows


def _iter_ablations(graded: pd.DataFrame) -> Iterator[tuple[ArmPair, str]]:
    """Yield each ablation pair, higher score first, with its setting. Only adjacent numeric values are paired."""
    scores = graded["score_least"].to_dict()
    for _, related in graded.groupby(["data_hash", "strategy"], sort=False):
        varied = [
            name for name in ("verify", *list_setting_columns(related)) if related[name].nunique(dropna=False) > 1
        ]
        for name in varied:
            # A different model brings its own settings, which count as part of the same change.
            nested = [other for other in varied if other.startswith(f"{name}.") and other != f"{name}.temperature"]
            rest = ["task", *(other for other in varied if other not in (name, *nested))]
            is_number = pd.api.types.is_numeric_dtype(related[name])
            for _, variants in related[[name, *rest]].groupby(rest, sort=False, dropna=False):
                values = (variants.sort_values(name) if is_number else variants)[name].map(repr)
                pairs = pairwise(values.index) if is_number else combinations(values.index, 2)
                for a, b in pairs:
                    if values[a] != values[b]:
                        better_first = (a, b) if scores[a] >= scores[b] else (b, a)
                        yield better_first, name


def compare(
    episodes: pd.DataFrame, pairs: Sequence[ArmPair], *, by: str = "config", metric: str = "score"
) -> pd.DataFrame:
    """Test the paired difference a minus b for each pair, after averaging the seeds of each example.

    Args:
        episodes: One row per episode, with the columns `example_id`, `by` and `metric`.
        pairs: Pairs (a, b) of values of the column `by`.
        by: The column that identifies an arm.
        metric: The column to compare, with values in [0, 1].

    Returns:
        One row per pair. `p` is uncorrected. `p_corrected`, `distinguishable` and the interval [`low`, `high`] are
        corrected jointly for all `pairs`. `p_holm` is the more conservative Holm correction.

    Raises:
        UserError: A column or arm is missing, `metric` is out of range, or an arm mixes protocols.
    """
    scores = _build_scores(episodes, {arm for pair in pairs for arm in pair}, by, metric)
    table = pd.DataFrame(list(pairs), columns=["a", "b"]).join(compute_paired_differences(scores, pairs))
    sorted_p = table["p"].dropna().sort_values()
    table["p_holm"] = (sorted_p * np.arange(len(sorted_p), 0, -1)).cummax().clip(upper=1)
    table["examples_needed"] = [_estimate_required_examples(scores, row) for _, row in table.iterrows()]
    return table


def _estimate_required_examples(scores: ScoreMatrix, row: "pd.Series[float]") -> str | None:
    """Estimate the range of sample sizes with 80% power, for the observed difference ± one standard error."""
    differences: pd.Series[float] = (scores.lower[row["a"]] - scores.lower[row["b"]]).dropna()
    if row["distinguishable"] or row["missing"] or len(differences) < 2 or not differences.any():
        return None
    mean, sem, rms = (
        abs(differences.mean()),
        differences.std() / math.sqrt(len(differences)),
        math.sqrt((differences**2).mean()),
    )

    def format_sample_size(effect: float) -> str:
        count = max(
            (2.8 * rms / effect) ** 2, len(differences) + 1
        )  # 2.8 standard errors: 1.96 for 5%, and 0.84 for power
        return format(float(f"{count:.2g}"), ",.0f")  # two significant digits

    min_size = format_sample_size(mean + sem)
    return f"{min_size} to {format_sample_size(mean - sem)}" if mean > sem * 1.01 else f"{min_size} or more"


def _build_scores(episodes: pd.DataFrame, arms: set[Hashable], by: str, metric: str) -> ScoreMatrix:
    if missing := [name for name in (by, metric, "example_id") if name not in episodes]:
        raise UserError(f"episodes has no column {missing[0]!r}.")
    if absent := arms - set(episodes[by].unique()):
        raise UserError(f"No episode has {by}={absent.pop()!r}.")
    rows = episodes[episodes[by].isin(arms)]
    if not rows[metric].astype(float).dropna().between(0, 1).all():
        raise UserError(f"{metric} has values outside [0, 1]. Rescale it first.")
    for name in PROTOCOL_COLUMNS:
        if name in rows and name != by and (mixed := rows.groupby(by)[name].nunique() > 1).any():
            raise UserError(f"{by}={mixed.idxmax()!r} covers episodes that differ in {name}. Filter on it first.")
    if set(rows.columns) >= _RUN_COLUMNS:
        rows = filter_reached_episodes(rows)
    dataset_columns = ["data_hash"] if "data_hash" in rows and by != "data_hash" else []
    scores = ScoreMatrix.from_episodes(rows, by, metric, dataset_columns)
    lower, upper = (bound.reindex(columns=list(arms)) for bound in (scores.lower, scores.upper))
    return ScoreMatrix(lower, upper, scores.trials)
