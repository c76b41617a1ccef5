"""Failure causes, and evaluator and proposer quality, for tasks that can tell whether a state is solvable."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tot_bench.core.request import ATTEMPT_KINDS, SOLUTION_KINDS
from tot_bench.results.loader import ResultTables

from .significance import compute_auc

NEVER_PROPOSED = "good move never proposed"
UNPARSEABLE = "unreadable or illegal"
TRUNCATED = "truncated"
UNANSWERED = "not in the recording"
PRUNED = "pruned or outranked"
OUT_OF_BUDGET = "out of budget"
NOT_SUBMITTED = "found but not submitted"
UNSOLVABLE = "no solution exists"
INCORRECT = "wrong answer"
SOLVED = "solved"
_GENERATION_CAUSES = (NEVER_PROPOSED, UNPARSEABLE, TRUNCATED, UNANSWERED)
CAUSES = (*_GENERATION_CAUSES, PRUNED, OUT_OF_BUDGET, NOT_SUBMITTED, UNSOLVABLE, INCORRECT)

_EPISODE_COLUMNS = ["config", "group", "answer", "solved", "oracle_solved", "stop_reason", "truncations", "unanswered"]
_FLAG_COLUMNS = ("expanded", "pruned", "repeat", "submitted", "oracle_solved")
_NUMERIC_COLUMNS = (
    *("node", "depth", "score", "verdicts", "visit", "rejected", "truncated"),
    *("solvable", "good_moves", "dead_step"),
)
_NODE_COLUMNS = ("parents", "operation", "answer", "calls", *_FLAG_COLUMNS, *_NUMERIC_COLUMNS)


def _find_incomplete_calls(results: ResultTables, episodes: pd.DataFrame) -> pd.DataFrame:
    """Find the calls with a truncated or unrecorded completion. `episodes` is indexed by episode id."""
    affected = list(episodes.index[episodes["truncations"] + episodes["unanswered"] > 0])
    parts = [pd.DataFrame({"episode": [0], "call": 0, "role": "", "finish": ""}).head(0)]  # fixes the dtypes
    for batch in results.batches("calls", ["call", "role", "finishes"], affected) if affected else ():
        calls = batch.combine_chunks()
        call_indices, finishes = pc.list_parent_indices(calls["finishes"]), pc.list_flatten(calls["finishes"])
        for finish in ("length", "unanswered"):
            rows = pc.unique(call_indices.filter(pc.equal(finishes, finish)))
            parts.append(calls.select(["episode", "call", "role"]).take(rows).to_pandas().assign(finish=finish))
    return pd.concat(parts)


def _build_node_features(batch: pa.Table, incomplete_calls: pd.DataFrame) -> pd.DataFrame:
    """Convert a batch of nodes to numeric and boolean features. `solvable` is 1, 0 or NaN.

    `is_truncated`, `unanswered` and `unparseable` describe a sampled solution itself, or the expansion of a step node.
    `parent_row` is the row index of the first parent.
    """
    batch = batch.combine_chunks()
    numeric = {name: pc.cast(batch[name], pa.float64()) for name in _NUMERIC_COLUMNS}
    flags = {name: pc.fill_null(batch[name], False) for name in _FLAG_COLUMNS}
    flags["is_solution"] = pc.is_in(batch["operation"], pa.array(SOLUTION_KINDS))
    flags["is_independent"] = pc.is_in(batch["operation"], pa.array(ATTEMPT_KINDS))
    flags["answered"] = pc.is_valid(batch["answer"])
    nodes: pd.DataFrame = pa.table({"episode": batch["episode"], **numeric, **flags}).to_pandas()

    parents = np.zeros(len(nodes), dtype=int)
    parents[nodes["node"] > 0] = pc.list_flatten(pc.list_slice(batch["parents"], 0, 1)).to_numpy()
    nodes["parent_row"] = np.arange(len(nodes)) - nodes["node"].to_numpy(dtype=int) + parents
    # A rejected step cannot be graded, so rejections are the cause only if they are at least half of the proposals.
    nodes["unparseable"] = nodes["rejected"] >= _count_children(nodes, nodes["node"] > 0).clip(min=1)

    rows = pc.list_parent_indices(batch["calls"]).to_numpy()
    calls = pd.DataFrame({"row": rows, "call": pc.list_flatten(batch["calls"]).to_numpy()})
    nodes["last_call"] = calls.groupby("row")["call"].max()
    calls["episode"] = nodes["episode"].to_numpy()[rows]
    # A node's first call created it. That call is relevant for a solution; for a step, only the later calls are.
    created_step = ~calls["row"].duplicated() & ((nodes["node"] > 0) & ~nodes["is_solution"]).to_numpy()[rows]
    calls = calls[~created_step & calls["episode"].isin(incomplete_calls["episode"])].merge(
        incomplete_calls, on=["episode", "call"]
    )
    rows, roles, finishes = (calls[name].to_numpy() for name in ("row", "role", "finish"))

    def has_call(role: str, finish: str) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(nodes)), rows[(roles == role) & (finishes == finish)])

    nodes["unanswered"] = has_call("generator", "unanswered")
    # Release 0.1.0 stored only that some completion of a call was truncated, not which one.
    nodes["is_truncated"] = (nodes["truncated"] > 0) | (nodes["truncated"].isna() & has_call("generator", "length"))
    nodes["is_evaluation_truncated"] = nodes["score"].isna() & has_call("evaluator", "length")
    return nodes


def _count_children(nodes: pd.DataFrame, mask: "pd.Series[bool]") -> NDArray[np.intp]:
    """Count each node's children that are selected by `mask`."""
    return np.bincount(nodes["parent_row"][mask & (nodes["node"] > 0)], minlength=len(nodes))


@dataclass(frozen=True)
class Diagnosis:
    failures: pd.DataFrame  # indexed by episode: config, cause, step, and the node responsible
    sample_outcomes: pd.DataFrame  # config, cause, step, count: outcomes of independently sampled solutions
    evaluations: pd.DataFrame  # config, depth, score, solvable, count, pruned: evaluator scores with ground truth
    proposals: pd.DataFrame  # config, step, expansions, hits, proposed, possible: proposals with ground truth
    score_ranges: pd.DataFrame  # indexed by config: min, max and count of the evaluator's scores


def diagnose_failures(results: ResultTables) -> Diagnosis:
    episodes = results.episodes.set_index("episode")[_EPISODE_COLUMNS]
    configs = episodes["config"].astype("category")
    failed = episodes["stop_reason"][episodes["solved"].eq(False).fillna(False)]
    diagnosable, score_ranges = _scan_nodes(results, episodes["config"])
    incomplete_calls = _find_incomplete_calls(results, episodes.loc[diagnosable])
    search_failures, solutions, evaluations, proposals = [], [], [], []
    for batch in results.batches("nodes", _NODE_COLUMNS, diagnosable):
        nodes = _build_node_features(batch, incomplete_calls)
        nodes["config"] = configs.array[configs.index.get_indexer(pd.Index(nodes["episode"]))]
        has_labeled_root = (nodes["node"] == 0) & nodes["solvable"].notna()
        labeled = nodes[nodes["episode"].isin(nodes["episode"][has_labeled_root])]
        search_failures.append(_classify_search_failures(labeled, failed))
        solutions.append(_count_sample_outcomes(labeled))
        evaluations.append(_count_evaluations(nodes))
        proposals.append(_count_proposals(nodes))
    failures = pd.concat([*search_failures, _classify_answer_failures(episodes.drop(diagnosable))])
    return Diagnosis(
        failures.assign(config=episodes["config"].reindex(failures.index)).astype({"node": "Int64"}).sort_index(),
        _sum_batches(solutions, ["config", "cause", "step"]).astype({"cause": str}),
        _sum_batches(evaluations, ["config", "depth", "score", "solvable"]),
        _sum_batches(proposals, ["config", "step"]),
        score_ranges,
    )


def count_outcomes_by_step(results: ResultTables, diagnosis: Diagnosis) -> pd.DataFrame:
    """Count outcomes by cause and step. Sampling strategies count every solution, as in Yao et al.'s Figure 3b."""
    episodes, solutions = results.episodes, diagnosis.sample_outcomes
    sampled = (episodes["tree_depth"].dropna() <= 1).groupby(episodes["config"]).all()
    samples = solutions[solutions["config"].map(sampled).astype(bool)]
    solved = episodes[["config"]][episodes["solved"].fillna(False)].assign(cause=SOLVED, step=np.nan)
    # A configuration with no failures may be absent from the diagnosis, so include its whole group.
    groups = results.configurations["group"]
    present = {*diagnosis.failures["config"], *diagnosis.proposals["config"], *solutions["config"]}
    diagnosed = set(groups.index[groups.isin(groups[list(present)])]) - set(samples["config"])
    outcomes = pd.concat([diagnosis.failures.drop(columns="node"), solved]).assign(count=1)
    searches = _sum_by_keys(outcomes[outcomes["config"].isin(diagnosed)], ["config", "cause", "step"])
    table = pd.concat([samples.assign(unit="attempts"), searches.assign(unit="episodes")], ignore_index=True)
    return table.assign(share=table["count"] / table.groupby("config")["count"].transform("sum"))


def count_causes(results: ResultTables, diagnosis: Diagnosis, configs: "pd.Series[str]") -> pd.DataFrame:
    """Count the solved episodes of each of `configs`, and its failures by cause."""
    counts = diagnosis.failures.groupby(["config", "cause"]).size().unstack(fill_value=0)
    counts = counts.reindex(index=configs.unique(), columns=[name for name in CAUSES if name in counts], fill_value=0)
    counts.insert(0, SOLVED, results.episodes.groupby("config")["solved"].sum().reindex(counts.index).astype(int))
    return counts.rename_axis(index="config", columns=None).reset_index()


def summarize_evaluator(evaluations: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """Compute each configuration's confusion matrix and AUC at each depth, and over all depths (`depth` is NaN)."""
    count, solvable = evaluations["count"], evaluations["solvable"] == 1
    approved = evaluations["score"] >= threshold
    counts = evaluations[["config", "depth", "score"]].assign(
        positives=count * solvable,
        negatives=count * ~solvable,
        solvable_approved=count * (solvable & approved),
        solvable_doubted=count * (solvable & ~approved),
        dead_approved=count * (~solvable & approved),
        dead_doubted=count * (~solvable & ~approved),
        solvable_pruned=evaluations["pruned"] * solvable,
    )
    by_score = _sum_by_keys(pd.concat([counts, counts.assign(depth=np.nan)]), ["config", "depth", "score"])
    by_depth = by_score.groupby(["config", "depth"], dropna=False)
    aucs = [compute_auc(rows["positives"], rows["negatives"]) for _, rows in by_depth]
    return by_depth.sum().reset_index().assign(auc=aucs)


def _sum_by_keys(frame: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    return frame.groupby(keys, dropna=False, observed=True).sum().reset_index()


def _sum_batches(totals: Sequence[pd.DataFrame], keys: list[str]) -> pd.DataFrame:
    return _sum_by_keys(pd.concat(totals), keys).astype({"config": str})


def _scan_nodes(results: ResultTables, configs: "pd.Series[str]") -> tuple[list[int], pd.DataFrame]:
    """Return the episodes that have solvability labels, and each configuration's range of evaluator scores."""
    diagnosable, ranges = [], []
    for batch in results.batches("nodes", ["solvable", "score", "verdicts"]):
        diagnosable += pc.unique(batch["episode"].filter(pc.is_valid(batch["solvable"]))).to_pylist()
        evaluated = batch.filter(pc.and_(pc.greater(batch["verdicts"], 0), pc.is_valid(batch["score"])))
        scores = pd.Series(evaluated["score"].to_numpy())
        ranges.append(scores.groupby(evaluated["episode"].to_numpy()).agg(["min", "max", "count"]))
    table = pd.concat(ranges)
    return diagnosable, table.groupby(configs.reindex(table.index)).agg({"min": "min", "max": "max", "count": "sum"})


def _classify_answer_failures(episodes: pd.DataFrame) -> pd.DataFrame:
    """Classify failures by their answers alone, only in groups where truncation lost at least one answer."""
    failed = episodes[episodes["solved"].eq(False).fillna(False)]
    has_no_answer = failed["answer"].isna()
    is_truncated = has_no_answer & (failed["truncations"] > 0)
    rules = {
        TRUNCATED: is_truncated,
        NOT_SUBMITTED: failed["oracle_solved"].fillna(False).astype(bool),
        UNPARSEABLE: has_no_answer,
    }
    causes = failed[[]].assign(cause=_select_first_cause(rules, INCORRECT).astype(str), step=np.nan, node=np.nan)
    return causes[is_truncated.groupby(failed["group"]).transform("any").astype(bool)]


def _classify_solutions(solutions: pd.DataFrame) -> "pd.Categorical[str]":
    has_no_answer = ~solutions["answered"] & ~solutions["oracle_solved"]
    rules = {
        SOLVED: solutions["oracle_solved"],
        # A solution with an incorrect step had failed before it was truncated.
        TRUNCATED: has_no_answer & solutions["is_truncated"] & ~(solutions["dead_step"] > 0),
        UNANSWERED: has_no_answer & solutions["unanswered"] & solutions["solvable"].isna(),
        UNPARSEABLE: has_no_answer & solutions["dead_step"].isna(),
    }
    return _select_first_cause(rules, NEVER_PROPOSED)


def _select_first_cause(rules: "dict[str, pd.Series[bool]]", default: str) -> "pd.Categorical[str]":
    names = [*CAUSES, SOLVED]
    codes = np.select(list(rules.values()), [names.index(cause) for cause in rules], names.index(default))
    return pd.Categorical.from_codes(codes, pd.Index(names))


def _count_sample_outcomes(nodes: pd.DataFrame) -> pd.DataFrame:
    solutions = nodes[nodes["is_independent"]]
    outcomes = solutions[["config"]].assign(cause=_classify_solutions(solutions), step=solutions["dead_step"], count=1)
    return _sum_by_keys(outcomes, ["config", "cause", "step"])


def _classify_search_failures(nodes: pd.DataFrame, stop_reasons: "pd.Series[str]") -> pd.DataFrame:
    """Assign each failed episode the cause that eliminated its last solvable state. The first matching rule applies."""
    nodes = nodes[nodes["episode"].isin(stop_reasons.index)]
    unsolvable = nodes[(nodes["node"] == 0) & (nodes["solvable"] == 0)].assign(cause=UNSOLVABLE, step=np.nan)
    found = nodes[nodes["oracle_solved"] & nodes["visit"].notna()]
    found = found.assign(cause=NOT_SUBMITTED, step=found["depth"].mask(found["is_solution"]))
    deepest = _classify_deepest_solvable_nodes(nodes, stop_reasons)
    # If all sampled solutions failed, the submitted one determines the cause.
    solutions = nodes[nodes["is_solution"] & ~nodes["episode"].isin(deepest["episode"][deepest["depth"] > 0])]
    solutions = solutions.sort_values("submitted", ascending=False, kind="stable").drop_duplicates("episode")
    solutions = solutions.assign(cause=_classify_solutions(solutions), step=solutions["dead_step"])
    parts = (unsolvable, found, solutions[solutions["cause"] != SOLVED], deepest)
    causes = pd.concat(part[["episode", "cause", "step", "node"]].astype({"cause": str}) for part in parts)
    return causes.drop_duplicates("episode").set_index("episode")


def _classify_deepest_solvable_nodes(nodes: pd.DataFrame, stop_reasons: "pd.Series[str]") -> pd.DataFrame:
    """Classify each episode by the outcome of its deepest solvable nodes."""
    solvable = nodes[nodes["solvable"] == 1]
    # An incomplete solution cannot be expanded, even if it is still solvable.
    solvable = solvable[~solvable["is_solution"] | solvable["oracle_solved"]]
    solvable = solvable[solvable["depth"] == solvable.groupby("episode")["depth"].transform("max")]
    is_pending = ~(solvable["expanded"] | solvable["pruned"] | solvable["repeat"])
    out_of_budget = stop_reasons.index[stop_reasons.str.startswith("budget.").astype(bool)]
    expanded = solvable["expanded"]
    none_expanded = ~expanded.groupby(solvable["episode"]).transform("any").astype(bool)
    rules = {
        OUT_OF_BUDGET: is_pending & solvable["episode"].isin(out_of_budget),
        UNANSWERED: expanded & solvable["unanswered"],
        TRUNCATED: (expanded & solvable["is_truncated"]) | (none_expanded & solvable["is_evaluation_truncated"]),
        UNPARSEABLE: expanded & solvable["unparseable"],
        NEVER_PROPOSED: expanded,
    }
    first_rule = np.select(list(rules.values()), list(range(len(rules))), len(rules))
    solvable = solvable.assign(cause=_select_first_cause(rules, PRUNED), rule=first_rule)
    responsible = solvable.sort_values(["rule", "score"], ascending=[True, False], kind="stable").drop_duplicates(
        "episode"
    )
    return responsible.assign(step=(responsible["depth"] + responsible["expanded"]).clip(lower=1))


def _count_evaluations(nodes: pd.DataFrame) -> pd.DataFrame:
    evaluated = nodes[(nodes["verdicts"] > 0) & nodes["score"].notna() & nodes["solvable"].notna()]
    keys = ["config", "depth", "score", "solvable"]
    return _sum_by_keys(evaluated[[*keys, "pruned"]].assign(count=1), keys)


def _count_proposals(nodes: pd.DataFrame) -> pd.DataFrame:
    """Count proposals up to each step's first solvable child. Later ones may be deduplicated and leave no node."""
    is_solvable = nodes["solvable"] == 1
    counts = nodes[["config", "episode", "last_call"]].assign(
        step=nodes["depth"] + 1,
        expansions=1,
        hits=_count_children(nodes, is_solvable) > 0,
        proposed=np.minimum(_count_children(nodes, is_solvable & ~nodes["repeat"]), nodes["good_moves"]),
        possible=nodes["good_moves"],
    )
    is_expanded = (
        is_solvable
        & (nodes["good_moves"] > 0)
        & (_count_children(nodes, nodes["is_solution"]) == 0)
        & ~nodes["is_solution"]
    )
    counts = counts[is_expanded & ~nodes["unanswered"]].sort_values("last_call")
    earlier_hits = counts.groupby(["episode", "step"])["hits"].cumsum() - counts["hits"]
    return _sum_by_keys(counts[earlier_hits == 0].drop(columns=["episode", "last_call"]), ["config", "step"])
