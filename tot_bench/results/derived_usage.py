"""Derives FLOPs and sequential tokens for the results of releases up to 0.2.0, which stored neither.

A column is derived for a job only if that is exact for all of its episodes. Otherwise it stays empty.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from tot_bench.core.usage import FLOPS_PER_PARAMETER
from tot_bench.core.usage_tracker import GENERATOR

from .schema import AUTOTTS_ACTIVE_PARAMETERS, JobRecord

SIZE_COLUMN = "model.active_parameters"
CALL_SOURCE_COLUMNS = ("role", "kind", "tokens")
NODE_SOURCE_COLUMNS = ("node", "visit", "tokens", "spent_tokens", "spent_completions")
DERIVED_NODE_COLUMNS = frozenset({"model", "spent_flops", "spent_sequential_tokens"})


def add_known_size(job: JobRecord) -> JobRecord:
    """Return `job` with its model's size, if it replayed the AutoTTS recordings."""
    is_autotts = str(job.get("model.recorded_by")).startswith("AutoTTS")
    size = AUTOTTS_ACTIVE_PARAMETERS.get(job["model"]) if is_autotts else None
    return {**job, SIZE_COLUMN: size} if size else job


def derive_episode_usage(episodes: pa.Table, jobs: Sequence[JobRecord], calls: Iterable[pa.Table]) -> pd.DataFrame:
    """Return the derived columns, indexed by episode in the order of `episodes`, and `is_single_round`."""
    frame = episodes.select(["episode", "job", "rounds", "completions", "prompt_tokens", "completion_tokens"])
    table = frame.to_pandas().set_index("episode")
    sizes = table["job"].map({job["job"]: job.get(SIZE_COLUMN) for job in jobs}).astype(float)
    has_one_model = table["job"].map({job["job"]: not (job.get("evaluator") or job.get("scorer")) for job in jobs})
    flops_per_token = FLOPS_PER_PARAMETER * sizes.where(has_one_model)
    tokens = _derive_sequential_tokens(table, calls)
    tokens = tokens.mask(tokens.isna().groupby(table["job"]).transform("any"))
    return pd.DataFrame(
        {
            SIZE_COLUMN: sizes,
            "flops_per_token": flops_per_token,
            "flops": flops_per_token * (table["prompt_tokens"] + table["completion_tokens"]),
            "sequential_tokens": tokens,
            "is_single_round": tokens.notna() & (table["rounds"] == 1).groupby(table["job"]).transform("all"),
        }
    )


def _derive_sequential_tokens(episodes: pd.DataFrame, calls: Iterable[pa.Table]) -> "pd.Series[float]":
    """Sum the longest completion of each round, where the rounds can be recovered from the transcript.

    The calls of a round are consecutive, and share a role and a kind. So the rounds are known if their number equals
    that of the calls, or that of the runs of one role and kind.
    """
    summary = pd.concat(map(_summarize_calls, calls)).reindex(episodes.index)
    by_call = summary["call_tokens"].where(summary["num_calls"] == episodes["rounds"])
    by_run = summary["run_tokens"].where(summary["num_runs"] == episodes["rounds"])
    single = episodes["completion_tokens"].where(episodes["completions"] <= 1)
    return by_call.fillna(by_run).fillna(single).astype(float)


def _summarize_calls(batch: pa.Table) -> pd.DataFrame:
    calls = batch.to_pandas().query("role != 'judge'").dropna(subset="tokens")
    calls["longest"] = np.array([max(tokens, default=0) for tokens in calls["tokens"].map(list)], dtype=float)
    keys = calls[["episode", "role", "kind"]]
    calls["run"] = (keys != keys.shift()).any(axis=1).cumsum()
    by_call: pd.DataFrame = calls.groupby("episode")["longest"].agg(call_tokens="sum", num_calls="size")
    by_run = (
        calls.groupby(["episode", "run"])["longest"].max().groupby("episode").agg(run_tokens="sum", num_runs="size")
    )
    return by_call.join(by_run)


def derive_node_usage(batch: pa.Table, episode_usage: pd.DataFrame) -> dict[str, pa.Array]:
    """Return `DERIVED_NODE_COLUMNS` for a batch of whole episodes that has `NODE_SOURCE_COLUMNS`."""
    nodes = batch.select(["episode", *NODE_SOURCE_COLUMNS]).to_pandas()
    usage = episode_usage.reindex(nodes["episode"]).reset_index(drop=True)
    visited = nodes.dropna(subset="visit").sort_values(["episode", "visit"])
    longest = visited.groupby("episode")["tokens"].cummax().reindex(nodes.index).mask(nodes["node"] == 0, 0)
    # In one round of whole solutions, each visit uses one more sample.
    is_vote = (visited["spent_completions"] == visited["visit"]).groupby(visited["episode"]).all()
    is_known = usage["is_single_round"] & nodes["episode"].isin(is_vote.index[is_vote])
    return {
        "model": pa.array([GENERATOR] * len(nodes), pa.string(), mask=(nodes["node"] == 0).to_numpy()),
        "spent_flops": pa.array(usage["flops_per_token"] * nodes["spent_tokens"], pa.float64()),
        "spent_sequential_tokens": pa.array(longest.where(is_known).astype(float), pa.float64()),
    }
