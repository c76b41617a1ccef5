"""Merges a run with the previous results in its output directory.

A previous episode is replaced if it was rerun, or if its job's data, prompts, code or served model changed.
All others are resumed: they are kept, with indices that follow those of the current run.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from .reader import TABLE_SCHEMAS, EpisodeIds, RunReader
from .schema import MANIFEST_ONLY_KEYS, JobRecord, compute_settings_hash, migrate_job_records, recover_cache_as

_OUTCOME_COLUMNS = ("answer", "score", "completions", "completion_tokens")


@dataclass(frozen=True)
class ResumedEpisodes:
    run: RunReader
    episodes: pa.Table  # with new episode and job indices
    previous_indices: EpisodeIds  # sorted
    first_index: int

    def iter_batches(self, table: str) -> Iterator[pa.Table]:
        for batch in self.run.iter_batches(table, list(TABLE_SCHEMAS[table]), self.previous_indices):
            if len(batch):
                indices = np.searchsorted(self.previous_indices, batch["episode"].to_numpy()) + self.first_index
                yield batch.set_column(0, "episode", pa.array(indices))


class PreviousResults:
    def __init__(self, previous_run: RunReader, jobs: Sequence[JobRecord], episodes: pa.Table) -> None:
        """Compare `previous_run` with the `jobs` and `episodes` of the current run."""
        self._previous_run = previous_run
        self._first_index = len(episodes)
        self._num_current_jobs = len(jobs)
        self._previous_episodes = previous_run.read_episodes().sort_by("episode")
        self.jobs = [dict(job) for job in jobs]  # `collect_resumed_episodes` appends the resumed jobs
        self._previous_jobs = migrate_job_records([*jobs, *recover_cache_as(previous_run.manifest)])[len(jobs) :]

        # Jobs that differ only in `limit` or `label` share an index.
        by_config = {(job["config"], job["seed"]): job["job"] for job in reversed(jobs)}
        by_settings = {(compute_settings_hash(job), job["seed"]): job["job"] for job in reversed(jobs)}
        current_jobs = [by_config[job["config"], job["seed"]] for job in jobs]
        self._matching_job_indices = [by_config.get((job["config"], job["seed"])) for job in self._previous_jobs]
        successors = [
            by_settings.get((compute_settings_hash(job), job["seed"])) if match is None else match
            for job, match in zip(self._previous_jobs, self._matching_job_indices, strict=True)
        ]
        current_keys = _list_episode_keys(episodes, current_jobs)
        previous_keys = _list_episode_keys(self._previous_episodes, successors)
        rerun = set(current_keys)
        was_edited = [
            match is None and job is not None for match, job in zip(self._matching_job_indices, successors, strict=True)
        ]
        is_rerun = np.array([key in rerun for key in previous_keys])
        self._is_replaced = is_rerun | np.array(was_edited)[self._previous_episodes["job"].to_numpy()]

        outcomes = _collect_finished_outcomes(episodes, current_keys, np.full(len(episodes), True))
        replaced = _collect_finished_outcomes(self._previous_episodes, previous_keys, self._is_replaced)
        self.loses_results = not replaced <= outcomes
        self.adds_results = not outcomes <= replaced

    def collect_resumed_episodes(self) -> ResumedEpisodes | None:
        episodes = self._previous_episodes.filter(~self._is_replaced)
        if not len(episodes):
            return None
        previous_jobs, indices = episodes["job"].to_pylist(), episodes["episode"].to_numpy()
        job_indices = {job: self._add_job(job, count) for job, count in sorted(Counter(previous_jobs).items())}
        job_columns = {name for job in self._previous_run.manifest["jobs"] for name in job} - set(MANIFEST_ONLY_KEYS)
        columns = {name: episodes[name] for name in episodes.column_names if name not in job_columns}
        columns["episode"] = pa.array(np.arange(len(episodes)) + self._first_index)
        columns["job"] = pa.array([job_indices[job] for job in previous_jobs])
        return ResumedEpisodes(self._previous_run, pa.table(columns), indices, self._first_index)

    def list_changed_tasks(self) -> list[str]:
        """List the tasks whose resumed jobs used other prompts than the current run."""
        current = {(job["task"], job["prompts_hash"]) for job in self.jobs[: self._num_current_jobs]}
        resumed = {(job["task"], job["prompts_hash"]) for job in self.jobs[self._num_current_jobs :]} - current
        return sorted({task for task, _ in current} & {task for task, _ in resumed})

    def _add_job(self, previous_index: int, num_examples: int) -> int:
        index = self._matching_job_indices[previous_index]
        if index is None:
            index = len(self.jobs)
            self.jobs.append({**self._previous_jobs[previous_index], "job": index, "examples": 0})
        self.jobs[index]["examples"] += num_examples
        return index


def _list_episode_keys(episodes: pa.Table, job_indices: Sequence[int | None]) -> list[tuple[int | None, str]]:
    pairs = zip(episodes["job"].to_pylist(), episodes["example_id"].to_pylist(), strict=True)
    return [(job_indices[job], example) for job, example in pairs]


def _collect_finished_outcomes(episodes: pa.Table, keys: Sequence[Any], mask: Any) -> set[tuple[Any, ...]]:
    outcomes = zip(keys, *(episodes[name].to_pylist() for name in _OUTCOME_COLUMNS), strict=True)
    rows = zip(outcomes, episodes["stop_reason"].to_pylist(), mask, strict=True)
    return {outcome for outcome, reason, is_selected in rows if is_selected and reason not in ("error", "unfinished")}
