"""Accuracy-compute curves: runs, anytime searches at smaller node budgets, and subsets of independent samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tot_bench.results.loader import (
    RANDOM_BASELINE,
    Record,
    ResultTables,
    is_finished,
    list_setting_columns,
    to_records,
)
from tot_bench.results.schema import EPISODE_SCHEMA, GROUP_PREFIX

from .sample_curves import (
    BEST_BY_SCORE,
    PASS_AT_K,
    WEIGHTED,
    IntArray,
    find_configs_with_fixed_cost,
    get_fixed_sample_counts,
    get_strategy_curve_kind,
    read_samples,
)
from .significance import FloatArray
from .summary import (
    ESTIMATE_COLUMNS,
    ScoreMatrix,
    assign_submitted_usage,
    estimate_sample_usage,
    filter_reached_episodes,
    is_binary_grade,
    is_first_sample_submitted,
)
from .units import COMPUTE_UNITS

RUN, ANYTIME, ORACLE = "run", "anytime", "oracle"

_POINT_DTYPES = {
    "point": int,
    "config": str,
    "kind": str,
    "derived": bool,
    "budget": float,
    **dict.fromkeys(["examples", "examples_reached"], int),
    **dict.fromkeys([*ESTIMATE_COLUMNS, *COMPUTE_UNITS], float),
}
_EPISODE_COLUMNS = [*EPISODE_SCHEMA, "tokens", "config", "group", "strategy", "anytime", "model.active_parameters"]
_BUDGET_SETTINGS = ("budget.nodes", "budget.tokens", "budget.usd", "budget.flops")
# Maps each episode column to the node column that holds its value at the time of a visit.
_VISIT_COLUMNS = {"score": "leader_score"} | {name: unit.visit_column for name, unit in COMPUTE_UNITS.items()}
_MIN_BUDGETS, _MAX_BUDGETS = 16, 128
_MAX_CELLS = 2_000_000  # episodes times budgets


def _iter_anytime_curves(
    results: ResultTables, finished: pd.DataFrame
) -> Iterator[tuple[str, IntArray, dict[str, FloatArray]]]:
    """Yield each configuration with its node budgets, and its score and usage at each (episodes x budgets)."""
    if finished.empty:
        return
    groups = finished.groupby("group")["nodes_visited"]
    budgets = {group: _choose_node_budgets(int(lengths.max()), len(lengths)) for group, lengths in groups}
    all_budgets = pa.array(np.unique(np.concatenate(list(budgets.values()))), pa.int32())
    batches = results.batches("nodes", list(_VISIT_COLUMNS.values()), list(finished["episode"]))
    visits = pa.concat_tables(batch.filter(pc.is_in(batch["visit"], all_budgets)) for batch in batches).to_pandas()
    by_config = visits.groupby(visits["episode"].map(finished.set_index("episode")["config"])).indices
    for config, episodes in finished[["episode", "config", "group", *_VISIT_COLUMNS]].groupby("config", sort=False):
        lengths = episodes["nodes_visited"].to_numpy()[:, None]
        config_budgets = budgets[episodes["group"].iloc[0]]
        config_budgets = config_budgets[config_budgets < lengths.max()]
        config_visits = visits.iloc[by_config.get(config, [])]
        config_visits = config_visits[config_visits["visit"].isin(config_budgets)]
        rows = pd.Index(episodes["episode"]).get_indexer(pd.Index(config_visits["episode"]))
        tables = {}
        for name, column in _VISIT_COLUMNS.items():
            table = np.full((len(episodes), len(config_budgets)), np.nan)
            table[rows, config_budgets.searchsorted(config_visits["visit"])] = config_visits[column].to_numpy(
                dtype=float
            )
            # An episode that ended within a budget keeps its final values.
            tables[name] = np.where(lengths <= config_budgets, episodes[name].to_numpy(dtype=float)[:, None], table)
        yield str(config), config_budgets, tables


def _choose_node_budgets(max_nodes: int, episode_count: int) -> IntArray:
    """Return every node budget below `max_nodes`, or a log-spaced subset if there are too many."""
    count = int(np.clip(_MAX_CELLS // episode_count, _MIN_BUDGETS, _MAX_BUDGETS))
    if max_nodes <= count:
        return np.arange(1, max_nodes)
    return np.unique(np.geomspace(1, max_nodes, count).round().astype(int))


@dataclass(frozen=True)
class _Curve:
    """One configuration's points of one kind. The arrays are finished episodes x budgets."""

    config: str
    kind: str
    budgets: Any
    grades: FloatArray
    usage: dict[str, FloatArray]
    derived: bool = False  # differs from the configuration's own strategy
    trials: FloatArray | float = 1.0  # a mean over k-subsets of n samples counts as n / k trials


@dataclass(frozen=True)
class ExampleCurves:
    """One group's curve points, with their scores and usage on each example (examples x points)."""

    points: pd.DataFrame
    scores: ScoreMatrix
    usage: dict[str, pd.DataFrame]  # by unit

    def get_point_scores(self, points: set[int]) -> ScoreMatrix:
        return self.scores.select_arms(sorted(points))

    def select_examples(self, examples: "pd.Index[str]") -> "ExampleCurves":
        """Restrict the curves to `examples`, and drop the points that have no grade on them."""
        rows = self.scores.lower.index.intersection(examples)
        scores = ScoreMatrix(self.scores.lower.loc[rows], self.scores.upper.loc[rows], self.scores.trials)
        usage = {unit: table.reindex(rows) for unit, table in self.usage.items()}
        means = scores.describe().assign(**{unit: table.astype(float).mean() for unit, table in usage.items()})
        points = self.points.assign(**means.loc[self.points["point"]].set_axis(self.points.index))
        points = points[(points["examples"] > 0) & ((points["kind"] == RUN) | points["score"].notna())]
        return ExampleCurves(_add_pareto_flags(points), scores, usage)


class Curves:
    """All curves of a set of results. `points` has one row per point; docs/statistics.md describes each `kind`.

    `ranked` points enter compute-matched comparisons, and `on_line` points form the plotted line of their series.
    `partial` marks a replay with unrecorded completions, and `blind` marks the random baseline.

    With `max_samples`, curves over k score only that many samples of each episode. With `seed`, only it is used.
    """

    def __init__(
        self, results: ResultTables, summary: pd.DataFrame, max_samples: int | None = None, seed: int | None = None
    ) -> None:
        self._results, self._max_samples = results, max_samples
        self._summary = summary[summary["examples"] > 0].set_index("config")
        episodes = filter_reached_episodes(results.episodes)
        episodes = episodes[episodes["config"].isin(self._summary.index) & (seed is None or episodes["seed"] == seed)]
        # Usage per example is large, so it is kept only if the examples can be split into strata.
        self._keeps_usage = bool(max_samples) or any(name.startswith(GROUP_PREFIX) for name in episodes.columns)
        episodes = episodes.reindex(columns=_EPISODE_COLUMNS)
        self._episodes = dict(list(episodes.groupby("config", sort=False)))
        self._finished = {config: rows[is_finished(rows)] for config, rows in self._episodes.items()}
        self._superseded: set[str] = set()  # runs that the curve of a larger run covers
        self._scores: list[ScoreMatrix] = []  # one per curve
        self._usage: list[dict[str, pd.DataFrame]] = []
        self._point_count = 0

        curves = self._iter_curves(episodes[is_finished(episodes)])
        points = [point for curve in curves for point in self._average_curve(curve)]
        self.points = self._add_flags(pd.DataFrame(points, columns=list(_POINT_DTYPES)).astype(_POINT_DTYPES))

    def get_point_scores(self, points: set[int]) -> ScoreMatrix:
        """Return the per-example scores of `points`."""
        arms = [sorted(points.intersection(part.lower.columns)) for part in self._scores]
        parts = [part.select_arms(columns) for part, columns in zip(self._scores, arms, strict=True) if columns]
        lower = pd.concat([part.lower for part in parts], axis=1, sort=True)
        upper = pd.concat([part.upper for part in parts], axis=1, sort=True)
        return ScoreMatrix(lower, upper, pd.concat([part.trials for part in parts]))

    def get_example_curves(self, points: pd.DataFrame) -> ExampleCurves:
        """Return the per-example tables of `points`, which are rows of `self.points` from one group."""
        point_ids = set(points["point"])
        parts = [part for part in self._usage if point_ids.intersection(part["tokens"].columns)]
        usage = {unit: pd.concat([part[unit] for part in parts], axis=1, sort=True) for unit in COMPUTE_UNITS}
        return ExampleCurves(points, self.get_point_scores(point_ids), usage)

    def _iter_curves(self, finished: pd.DataFrame) -> Iterator[_Curve]:
        for config, rows in self._finished.items():
            yield _build_single_point_curve(str(config), RUN, assign_submitted_usage(rows), "score")
            yield _build_single_point_curve(str(config), ORACLE, rows, "oracle_score")
        finished = finished[finished["config"].map(self._summary["score"].notna()).astype(bool)]
        averaged: set[str] = set()
        for curve in self._iter_sample_curves(finished):
            if not curve.derived:
                averaged.add(curve.config)
            yield curve
        is_anytime = finished["anytime"] & ~is_first_sample_submitted(finished)
        searches = finished[is_anytime & ~finished["config"].isin(averaged | self._superseded)]
        for config, budgets, tables in _iter_anytime_curves(self._results, searches):
            yield _Curve(config, ANYTIME, budgets, tables.pop("score"), tables)

    def _iter_sample_curves(self, finished: pd.DataFrame) -> Iterator[_Curve]:
        """Yield the curves of each search's largest run. A shared curve belongs to the run whose strategy it is."""
        counts = get_fixed_sample_counts(finished, self._summary)
        if counts.empty:
            return
        searches = self._build_search_keys(["strategy.samples", *_BUDGET_SETTINGS])
        runs = self._summary.assign(count=counts, search=searches).dropna(subset="count")
        ascending = runs[runs["count"] > 1].sort_values(["count", "tokens"], kind="stable")
        largest = runs[runs.index.isin(ascending.drop_duplicates("search", keep="last").index)]
        kinds = {str(config): get_strategy_curve_kind(run) for config, run in largest.iterrows()}
        stored = read_samples(self._results, finished, counts[list(kinds)]) if kinds else []
        matrices = {config: samples.select_first_samples(self._max_samples) for config, samples in stored}

        voted = runs.index[(runs.reindex(columns=["strategy.evaluator"]) == "vote").any(axis=1)]
        with_fixed_cost = find_configs_with_fixed_cost(finished, runs)
        candidates = [
            (config, kind)
            for config, samples in matrices.items()
            for kind in samples.iter_curve_kinds(scored_independently=config not in voted)
            if kind == PASS_AT_K or config not in with_fixed_cost
        ]
        seen = set()
        own_first = sorted(candidates, key=lambda pair: pair[1] != kinds[pair[0]])
        for config, kind in own_first:
            samples, rows, is_own = matrices[config], self._finished[config], kind == kinds[config]
            key = (runs["group"][config], samples.compute_fingerprint(kind))
            if is_own or (key not in seen and samples.should_derive_curve(kind)):
                seen.add(key)
                smaller = runs[runs["search"] == runs["search"][config]].drop(config)
                ks = samples.list_k_values(required=list(smaller["count"].astype(int)))
                if is_own:
                    self._superseded |= set(smaller.index)
                    ks = ks[ks < rows["thoughts_proposed"].max()]  # the run itself ends its curve
                scored = kind in (WEIGHTED, BEST_BY_SCORE)
                usage = estimate_sample_usage(rows, ks.astype(float), scored=scored)
                usage |= samples.estimate_latency(rows, ks, scored=scored)
                grades, trials = samples.compute_curve(kind, ks), samples.grades.shape[1] / ks
                yield _Curve(config, kind, ks, grades, usage, derived=not is_own, trials=trials)

    def _build_search_keys(self, ignored: Sequence[str]) -> "pd.Series[str]":
        """Build keys that are equal for the configurations of a series that differ only in `ignored` settings."""
        names = ["group", "series", *(name for name in list_setting_columns(self._summary) if name not in ignored)]
        settings = self._summary[names].to_numpy(dtype=object, na_value=np.nan).tolist()
        return pd.Series(map(repr, settings), self._summary.index)

    def _average_curve(self, curve: _Curve) -> list[Record]:
        """Average the curve over examples, and return its points."""
        episodes, finished = self._episodes[curve.config], self._finished[curve.config]
        point_ids = range(self._point_count, self._point_count + len(curve.budgets))
        self._point_count = point_ids.stop
        grades = pd.DataFrame(curve.grades, finished.index, point_ids).reindex(episodes.index)
        trials = curve.trials if is_binary_grade(episodes["score"]).all() else np.nan
        self._scores.append(ScoreMatrix.from_grades(grades, episodes["example_id"], trials))
        examples, example_ids = finished["example_id"].factorize()
        weights = 1 / np.bincount(examples)[examples]
        usage = {name: (weights @ values / len(example_ids)).round(12) for name, values in curve.usage.items()}
        if self._keeps_usage:
            tables = {name: pd.DataFrame(values, examples, point_ids) for name, values in curve.usage.items()}
            means = {name: table.groupby(level=0).mean().set_axis(example_ids) for name, table in tables.items()}
            self._usage.append({name: table.astype(np.float32) for name, table in means.items()})
        labels = {"config": curve.config, "kind": curve.kind, "derived": curve.derived}
        points = to_records(self._scores[-1].describe())
        for index, point in enumerate(points):
            point |= labels | {"point": point_ids[index], "budget": curve.budgets[index]}
            point |= {name: amounts[index] for name, amounts in usage.items()}
        # A judge grades only a biased subset of the intermediate answers, so those points have no score.
        return [point for point in points if curve.kind == RUN or not np.isnan(point["score"])]

    def _add_flags(self, points: pd.DataFrame) -> pd.DataFrame:
        summary = self._summary
        flags = {"partial": summary["unanswered"] > 0, "blind": summary["control"] == RANDOM_BASELINE}
        points = summary[["group", "name", "series"]].assign(**flags).reset_index().merge(points, on="config")
        sources = points["config"].where(points["derived"]).groupby([points["group"], points["series"]])
        prefix = points["series"].mask(sources.transform("nunique") > 1, points["name"])
        points["series"] = points["series"].mask(points["derived"], prefix + ", " + points["kind"])
        points["oracle"] = points["kind"].isin([ORACLE, PASS_AT_K])
        points["ranked"] = ~points["oracle"] & ~points["config"].isin(self._superseded)
        points["on_line"] = self._mark_line_points(points)
        return _add_pareto_flags(points)

    def _mark_line_points(self, points: pd.DataFrame) -> "pd.Series[bool]":
        """Mark the curve of each series' largest run if the other runs are prefixes of it, and otherwise the runs."""
        ranked = points.loc[points["ranked"] & ~points["derived"], ["group", "series", "config", "kind", "tokens"]]
        runs = ranked[ranked["kind"] == RUN].sort_values("tokens", kind="stable")
        searches, with_curves = self._build_search_keys(_BUDGET_SETTINGS), set(ranked["config"][ranked["kind"] != RUN])
        chosen = []
        for _, line in runs.groupby(["group", "series"]):
            largest = line["config"].iloc[-1]
            is_one_curve = largest in with_curves and len({searches[config] for config in line["config"]}) == 1
            chosen += list(ranked.index[ranked["config"] == largest] if is_one_curve else line.index)
        return points["derived"] | points.index.isin(chosen)


def _build_single_point_curve(config: str, kind: str, episodes: pd.DataFrame, grade: str) -> _Curve:
    usage = {name: episodes[name].to_numpy(dtype=float)[:, None] for name in COMPUTE_UNITS}
    return _Curve(config, kind, [np.nan], episodes[grade].to_numpy(dtype=float)[:, None], usage)


def _add_pareto_flags(points: pd.DataFrame) -> pd.DataFrame:
    return points.assign(**{f"pareto_{unit}": mark_pareto_frontier(points, unit) for unit in COMPUTE_UNITS})


def mark_pareto_frontier(points: pd.DataFrame, unit: str) -> list[bool]:
    """Mark each point that scores higher than every other point of its group with equal or lower usage."""
    usage, score = (points[name].to_numpy().round(9) for name in (unit, "score"))
    is_eligible = points["ranked"].to_numpy() & ~points["blind"].to_numpy() & ~np.isnan(usage)
    groups, is_on_frontier = points["group"].tolist(), [False] * len(points)
    best: dict[str, float] = {}
    for index in np.lexsort((-score, usage)):  # ascending usage, then descending score
        if is_eligible[index] and score[index] > best.get(groups[index], -1):
            best[groups[index]], is_on_frontier[index] = score[index], True
    return is_on_frontier
