"""The statistics of a set of results, as lazily computed tables."""

from functools import cached_property

import pandas as pd

from tot_bench.results.loader import ResultTables, mark_partial_names

from .comparisons import compute_standard_comparisons, find_best_configs
from .compute_matched import compare_at_matched_compute, find_crossings, find_winners
from .curves import Curves
from .diagnosis import Diagnosis, count_causes, count_outcomes_by_step, diagnose_failures, summarize_evaluator
from .strata import Stratification, stratify_by_difficulty, stratify_by_groups
from .summary import ScoreMatrix, filter_reached_episodes, summarize_episodes, summarize_example_groups
from .units import choose_primary_unit, has_comparable_tokens

APPROVAL_THRESHOLD = 0.5  # minimum evaluator score that the confusion matrix counts as a positive prediction
CONFUSION_COLUMNS = ["solvable_approved", "solvable_doubted", "dead_approved", "dead_doubted", "solvable_pruned"]


class Analysis:
    """Statistics of `results`. Tables follow the summary's order, and mark partially replayed runs in `name`.

    Args:
        results: The return value of `tot_bench.load`.
    """

    def __init__(self, results: ResultTables) -> None:
        self.results = results

    @cached_property
    def unmarked_summary(self) -> pd.DataFrame:
        return summarize_episodes(self.results.episodes, self.results.configurations)

    @cached_property
    def summary(self) -> pd.DataFrame:
        summary = self.unmarked_summary
        return summary.assign(name=mark_partial_names(summary["name"], summary["unanswered"] > 0))

    @cached_property
    def by_config(self) -> pd.DataFrame:
        """The summary, indexed by `config`."""
        return self.summary.set_index("config")

    @cached_property
    def primary_units(self) -> dict[str, str]:
        """The unit of each group's findings, winners table and opening chart."""
        return {str(group): choose_primary_unit(rows) for group, rows in self.summary.groupby("group", sort=False)}

    @cached_property
    def groups_with_unequal_tokens(self) -> set[str]:
        """The groups whose configurations use different models, so that equal tokens are not equal compute."""
        return {str(group) for group, rows in self.summary.groupby("group") if not has_comparable_tokens(rows)}

    def is_unequal_unit(self, group: str, unit: str) -> bool:
        """Return whether `unit` counts the tokens of different models in `group`."""
        return unit in ("tokens", "completion_tokens") and group in self.groups_with_unequal_tokens

    def filter_primary_unit(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of `table` whose `unit` is the primary unit of their `group`."""
        return table[table["unit"] == table["group"].map(self.primary_units)]

    @cached_property
    def leaders(self) -> pd.DataFrame:
        """The summary row of each group's best configuration."""
        return find_best_configs(self._scores, self.summary, self.primary_units)

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        """Each best configuration against the rest of its group, and the ablations. `difference` is `a` minus `b`."""
        return compute_standard_comparisons(self._scores, self.summary, self.leaders["config"])

    @property
    def curves(self) -> pd.DataFrame:
        """The points of every accuracy-compute curve."""
        return self._curves.points

    @cached_property
    def equal_spend(self) -> pd.DataFrame:
        """Each series at each compute budget. `difference` is the best score at that budget minus this row's."""
        return compare_at_matched_compute(self._curves)

    @cached_property
    def winners(self) -> pd.DataFrame:
        """The best series at each budget, against the runner-up."""
        return find_winners(self.equal_spend)

    @cached_property
    def best_points(self) -> pd.DataFrame:
        """Each group's winner at the largest budget, which covers every run and derived point."""
        return self.filter_primary_unit(self.winners).drop_duplicates("group", keep="last")

    @cached_property
    def crossings(self) -> pd.DataFrame:
        """The compute levels at which the best series changes."""
        return find_crossings(self.curves, self.winners)

    @cached_property
    def breakdown(self) -> pd.DataFrame:
        """Each configuration's score on the examples whose `task.group_by` column `by` equals `value`."""
        if not (parts := summarize_example_groups(self.results.episodes)):
            return pd.DataFrame(columns=["config", "group", "name", "by", "value"])
        return self._add_config_names(pd.concat(parts))

    @cached_property
    def by_difficulty(self) -> list[Stratification]:
        """Curves, winners and tests in bins of held-out pass@1, for each group that has enough independent samples."""
        return list(stratify_by_difficulty(self.results, self.unmarked_summary, self.primary_units))

    @cached_property
    def by_example_group(self) -> list[Stratification]:
        """Curves, winners and tests for the values of each `task.group_by` column of each group."""
        return list(stratify_by_groups(self.results, self._curves, self.primary_units))

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return diagnose_failures(self.results)

    @cached_property
    def steps(self) -> pd.DataFrame:
        return self._add_config_names(count_outcomes_by_step(self.results, self.diagnosis))

    @cached_property
    def causes(self) -> pd.DataFrame:
        """Each diagnosed configuration's episode counts: solved, and one column per failure cause."""
        return self._add_config_names(count_causes(self.results, self.diagnosis, self.steps["config"]))

    @cached_property
    def evaluator(self) -> pd.DataFrame:
        """The evaluator's confusion matrix and AUC at each depth, and over all depths where `depth` is NaN."""
        table = summarize_evaluator(self.diagnosis.evaluations, APPROVAL_THRESHOLD)
        return self._add_config_names(table[["config", "depth", *CONFUSION_COLUMNS, "auc"]])

    @cached_property
    def proposer(self) -> pd.DataFrame:
        table = self.diagnosis.proposals
        rates = {"hit_rate": table["hits"] / table["expansions"], "recall": table["proposed"] / table["possible"]}
        return self._add_config_names(table.assign(**rates))

    @cached_property
    def _scores(self) -> ScoreMatrix:
        return ScoreMatrix.from_episodes(filter_reached_episodes(self.results.episodes), "config")

    @cached_property
    def _curves(self) -> Curves:
        return Curves(self.results, self.unmarked_summary)

    def _add_config_names(self, table: pd.DataFrame) -> pd.DataFrame:
        return self.summary[["config", "group", "name"]].merge(table, on="config")
