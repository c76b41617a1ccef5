"""Curves, winners and tests on subsets of the examples: the values of a `task.group_by` column, or bins of pass@1."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from tot_bench.results.loader import RANDOM_BASELINE, ResultTables, is_finished
from tot_bench.results.schema import GROUP_PREFIX

from .compute_matched import choose_budgets, compare_series, concat_cells, find_winners, get_ranked_points
from .compute_optimal import cross_validate_policies
from .curves import ANYTIME, ORACLE, RUN, Curves, ExampleCurves
from .sample_curves import get_fixed_sample_counts, read_samples
from .summary import filter_reached_episodes, is_first_sample_submitted

DIFFICULTY = "pass@1"
DIFFICULTY_BINS = {"hard": 0.0, "medium": 0.25, "easy": 0.75}  # the minimum pass@1 of each bin
MIN_SAMPLES = 8  # per episode, of which half are held out
MIN_EXAMPLES = 20
MAX_STRATA = 64


@dataclass(frozen=True)
class Stratification:
    """One group's examples split by one variable. Every table is in `unit`, and has the columns `by` and `value`."""

    group: str
    by: str
    unit: str
    labels: "pd.Series[str]"  # the value of each example
    values: Sequence[str]  # in display order
    overall: ExampleCurves
    scored_samples: int | None = None  # for difficulty bins, the later samples of each episode are held out
    omitted: Sequence[str] = ()  # names of the configurations that read held-out samples, and have no point left

    @cached_property
    def _strata(self) -> dict[str, ExampleCurves]:
        return {value: self.overall.select_examples(self.labels.index[self.labels == value]) for value in self.values}

    @cached_property
    def curves(self) -> pd.DataFrame:
        """The points of every curve in each stratum."""
        parts = [stratum.points.assign(by=self.by, value=value) for value, stratum in self._strata.items()]
        return pd.concat(parts, ignore_index=True)

    @cached_property
    def equal_spend(self) -> pd.DataFrame:
        """Each series against the best in each stratum and budget. The tests are corrected for the strata too."""
        parts = []
        for value, stratum in self._strata.items():
            points = get_ranked_points(stratum.points)
            budgets = {self.unit: self._budgets} if self._budgets and points[self.unit].notna().any() else {}
            tables = compare_series(points, budgets, stratum.get_point_scores, len(self.values))
            parts += [table.assign(by=self.by, value=value) for table in tables]
        return concat_cells(parts)

    @cached_property
    def winners(self) -> pd.DataFrame:
        """The best series in each stratum at each budget."""
        return find_winners(self.equal_spend, ["by", "value"])

    @cached_property
    def compute_optimal(self) -> pd.DataFrame:
        """The cross-validated score of choosing a point per stratum, against that of choosing one for all examples."""
        table = cross_validate_policies(self.overall, self.labels, self.unit, self._budgets)
        return pd.DataFrame({"group": self.group, "by": self.by, "unit": self.unit}, table.index).join(table)

    @cached_property
    def _budgets(self) -> list[float]:
        usage = self.curves[self.unit][self.curves["ranked"]]
        return choose_budgets(usage) if (usage > 0).any() else []


def stratify_by_groups(results: ResultTables, curves: Curves, units: Mapping[str, str]) -> Iterator[Stratification]:
    """Split each group by each `task.group_by` column that has from 2 to `MAX_STRATA` values."""
    columns = [name for name in results.episodes.columns if name.startswith(GROUP_PREFIX)]
    for group, points in curves.points.groupby("group", sort=False) if columns else ():
        episodes = results.episodes[results.episodes["config"].isin(points["config"])]
        overall = curves.get_example_curves(points)
        for column in columns:
            labels = episodes[column].groupby(episodes["example_id"]).first().fillna("(none)").astype(str)
            if 1 < labels.nunique() <= MAX_STRATA:
                by, values = column.removeprefix(GROUP_PREFIX), sorted(labels.unique())
                yield Stratification(str(group), by, units[str(group)], labels, values, overall)


def stratify_by_difficulty(
    results: ResultTables, summary: pd.DataFrame, units: Mapping[str, str]
) -> Iterator[Stratification]:
    """Bin each group's examples by the pass@1 of the second half of the samples of its largest fixed-size runs.

    Configurations share their numbered samples, so only points that read nothing past the first half are scored.
    """
    models = summary[(summary["control"] != RANDOM_BASELINE) & summary["score"].notna()].set_index("config")
    episodes = filter_reached_episodes(results.episodes)
    finished = episodes[is_finished(episodes) & episodes["config"].isin(models.index)]
    counts = get_fixed_sample_counts(finished, models)
    for group, group_counts in counts[counts >= MIN_SAMPLES].groupby(models["group"], sort=False):
        largest = group_counts[group_counts == group_counts.max()]
        scored_samples = int(group_counts.max()) // 2
        rows = finished[finished["config"].isin(largest.index)]
        # The seeds of a replay shuffle one recording, so a sample that one seed holds out is scored by another.
        seed = int(rows["seed"].min()) if (rows["source"] == "replayed").any() else None
        rows = rows[rows["seed"] == seed] if seed is not None else rows
        if rows["example_id"].nunique() < MIN_EXAMPLES:
            continue
        labels = _bin_by_held_out_accuracy(results, rows, largest, scored_samples)
        if labels.nunique() < 2:
            continue
        configs = summary[summary["group"] == group]
        curves = Curves(results, configs, scored_samples, seed)
        points = _drop_held_out_points(curves.points, finished, scored_samples)
        is_omitted = configs["config"].isin(curves.points["config"][curves.points["ranked"]])
        is_omitted &= ~configs["config"].isin(points["config"][points["ranked"]])
        values = [name for name in DIFFICULTY_BINS if (labels == name).any()]
        overall, omitted = curves.get_example_curves(points), list(configs["name"][is_omitted])
        yield Stratification(
            str(group), DIFFICULTY, units[str(group)], labels, values, overall, scored_samples, omitted
        )


def _bin_by_held_out_accuracy(
    results: ResultTables, episodes: pd.DataFrame, counts: "pd.Series[int]", scored_samples: int
) -> "pd.Series[str]":
    """Return each example's bin, from the mean grade of its samples after the first `scored_samples`."""
    parts = [
        pd.Series(samples.grades[:, scored_samples:].mean(axis=1), episodes["example_id"][episodes["config"] == config])
        for config, samples in read_samples(results, episodes, counts[counts.index.isin(episodes["config"])])
    ]
    accuracy = pd.concat(parts).astype(float).groupby(level=0).mean().dropna().round(6)
    bins = pd.cut(accuracy, [*DIFFICULTY_BINS.values(), np.inf], right=False, labels=list(DIFFICULTY_BINS))
    return bins.astype(str)


def _drop_held_out_points(points: pd.DataFrame, episodes: pd.DataFrame, scored_samples: int) -> pd.DataFrame:
    """Drop the oracle points, and the runs and anytime points of configurations that can read a held-out sample."""
    has_many_samples = episodes["mean_sample_score"].notna() & (episodes["thoughts_proposed"] > scored_samples)
    configs = episodes["config"][has_many_samples & ~is_first_sample_submitted(episodes)]
    reads_held_out = points["config"].isin(configs) & points["kind"].isin([RUN, ANYTIME])
    return points[~reads_held_out & (points["kind"] != ORACLE)]
