"""Distributes a run over worker processes with a Hydra launcher, and merges their results.

A shard is a range of examples with all their jobs, so jobs share samples without a cache shared between hosts.
Its worker communicates with the parent process through files in the shard's directory.
"""

import asyncio
import json
import logging
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from uuid import uuid4

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, setup_globals
from hydra.experimental.callback import Callback
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict

from tot_bench.config.compose import Config
from tot_bench.core import UserError
from tot_bench.models.cost_limit import BilledCost
from tot_bench.results.writer import merge_tables

from .episode import start_daemon_thread
from .invocation import ParsedArguments, build_run_config
from .jobs import RunConfig
from .output import commit_results, lock_output_directory
from .progress import RunStats, configure_logging
from .scheduler import PROGRESS_INTERVAL_SECONDS, EpisodeScheduler, RunHooks, cancel_on_sigterm, open_gateway

logger = logging.getLogger(__name__)

DEFAULT_NUM_SHARDS = 4
SHUTDOWN_TIMEOUT_SECONDS = 15  # for stopped workers to store their episodes and costs

# Files in a shard's directory. The markers are empty.
_PROGRESS_FILE = "progress.json"
_ENDED_MARKER = "ended"
_STORED_MARKER = "stored"
_STOP_MARKER = "stop"


@dataclass(frozen=True)
class Shard:
    """A worker's input. It contains no API keys: each worker reads its own environment."""

    configs: Sequence[Config]
    fingerprint: str
    episode_indices: range
    directory: Path
    working_dir: Path
    import_path: Sequence[str]

    @property
    def is_running(self) -> bool:
        """Return whether the worker has started and not ended. A killed worker appears to be running."""
        return (self.directory / _PROGRESS_FILE).exists() and not (self.directory / _ENDED_MARKER).exists()

    @property
    def has_tables(self) -> bool:
        return (self.directory / _STORED_MARKER).exists()

    def read_stats(self) -> RunStats:
        """Return the statistics that the worker last reported."""
        try:
            fields = json.loads((self.directory / _PROGRESS_FILE).read_bytes())
        except FileNotFoundError:
            return RunStats(len(self.episode_indices))
        return RunStats(**fields | {"billed_cost": BilledCost(**fields["billed_cost"])})

    def request_stop(self) -> None:
        (self.directory / _STOP_MARKER).touch()

    def run(self) -> None:
        configure_logging()
        os.chdir(self.working_dir)
        sys.path += self.import_path
        run_config = build_run_config(self.configs)
        if run_config.fingerprint != self.fingerprint:
            raise UserError("A worker's data, prompts or code differ from those of its parent process.")
        self._raise_if_stopped()
        asyncio.run(self._run_episodes(run_config))

    async def _run_episodes(self, run_config: RunConfig) -> None:
        # A job scheduler may restart a shard that has already used its fraction of the cost limit.
        is_restart = (self.directory / _PROGRESS_FILE).exists()
        limit_fraction = 0.0 if is_restart else len(self.episode_indices) / len(run_config.episodes)
        previous = self.read_stats()
        is_cost_complete = previous.is_cost_complete and not self.is_running
        for name in (_ENDED_MARKER, _STORED_MARKER):
            (self.directory / name).unlink(missing_ok=True)

        def write_progress(stats: RunStats) -> None:
            temporary_file = self.directory / f"{_PROGRESS_FILE}.new"
            cost = previous.billed_cost + stats.billed_cost
            temporary_file.write_text(
                json.dumps(asdict(replace(stats, billed_cost=cost, is_cost_complete=is_cost_complete)))
            )
            temporary_file.replace(self.directory / _PROGRESS_FILE)

        def on_progress(stats: RunStats) -> None:
            self._raise_if_stopped()
            write_progress(stats)

        scheduler = EpisodeScheduler(
            run_config, self.episode_indices, self.directory, RunHooks(on_progress=on_progress)
        )
        write_progress(scheduler.stats)
        with cancel_on_sigterm(asyncio.current_task()):
            try:
                await scheduler.run(await open_gateway(run_config, limit_fraction))
            finally:
                with suppress(FileNotFoundError):  # the parent process has exited and removed the directory
                    write_progress(scheduler.stats)
                    self._store_results(scheduler)

    def _store_results(self, scheduler: EpisodeScheduler) -> None:
        try:
            scheduler.close()
            (self.directory / _STORED_MARKER).touch()
        finally:
            (self.directory / _ENDED_MARKER).touch()

    def _raise_if_stopped(self) -> None:
        if not self.directory.is_dir() or (self.directory / _STOP_MARKER).exists():
            raise UserError(f"The worker cannot access {self.directory}, or its parent process has exited.")


def partition_episodes(run_config: RunConfig, count: int) -> list[range]:
    """Split the episode indices into at most `count` ranges, keeping the jobs of an example together."""
    jobs = [job for job, _ in run_config.episodes]
    starts = [index for index, job in enumerate(jobs) if index == 0 or job <= jobs[index - 1]]
    count = min(count, len(starts))
    boundaries = [starts[index * len(starts) // count] for index in range(count)]
    return [range(start, stop) for start, stop in pairwise([*boundaries, len(jobs)])]


async def launch_shards(parsed: ParsedArguments, hooks: RunHooks, stats: RunStats) -> None:
    """Run all episodes in workers. Store the finished ones and update `stats` even after an exception."""
    run_config = parsed.run_config
    async with await open_gateway(run_config) as gateway:
        logged_notes = gateway.adaptations
    with lock_output_directory(run_config) as staging:
        root = staging.resolve() / uuid4().hex  # unique, so that workers of a previous run cannot write to it
        partitions = partition_episodes(run_config, run_config.options.shards or DEFAULT_NUM_SHARDS)
        shards = [
            Shard(parsed.job_configs, run_config.fingerprint, indices, root / str(index), Path.cwd(), sys.path)
            for index, indices in enumerate(partitions)
        ]
        for shard in shards:
            shard.directory.mkdir(parents=True)
        log_directory = run_config.output_directory.resolve() / ".launcher"
        # A launcher blocks until every worker has ended, and cannot be interrupted without losing their results.
        _, future = start_daemon_thread(lambda: _wait_for_workers(parsed, shards, log_directory), "launcher")
        try:
            while not future.done():
                await asyncio.sleep(PROGRESS_INTERVAL_SECONDS)
                stats.aggregate_shards([shard.read_stats() for shard in shards])
                hooks.on_progress(stats)
            future.result()
        finally:
            try:
                await _stop_shards(shards)
            finally:
                _merge_shard_results(run_config, shards, staging, stats)
                for note in stats.adaptations:
                    if note not in logged_notes:
                        logger.warning(note)
                commit_results(run_config, staging, stats)


def _wait_for_workers(parsed: ParsedArguments, shards: Sequence[Shard], log_directory: Path) -> None:
    try:
        for job_return in _launch_with_hydra(parsed, shards, log_directory):
            _ = job_return.return_value  # raises what the shard raised
    except UserError:
        raise
    except BaseException as error:
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise UserError(f"The launcher failed: {cause} Its logs are in {log_directory}.") from error


def _launch_with_hydra(parsed: ParsedArguments, shards: Sequence[Shard], log_directory: Path) -> Sequence[JobReturn]:
    config = parsed.launcher_config
    assert config is not None
    with open_dict(config):
        config.hydra.sweep.dir = str(log_directory)
        config.hydra.overrides.hydra.append(f"hydra.sweep.dir={json.dumps(str(log_directory), ensure_ascii=False)}")
        if "ray" in config.hydra.launcher and config.hydra.launcher.ray.init.get("address"):
            config.hydra.launcher.ray.init.object_store_memory = None  # Ray rejects the default on a cluster

    def run_shard(job: DictConfig) -> None:
        shards[job.shard].run()

    setup_globals()
    context = HydraContext(parsed.composer.loader, Callback())  # type: ignore[arg-type]  # its hooks are no-ops
    launcher = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=run_shard, config=config)
    return launcher.launch([[f"+shard={index}"] for index in range(len(shards))], initial_job_idx=0)


async def _stop_shards(shards: Sequence[Shard]) -> None:
    for shard in shards:
        shard.request_stop()
    deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
    while any(shard.is_running for shard in shards) and time.monotonic() < deadline:
        await asyncio.sleep(0.1)


def _merge_shard_results(run_config: RunConfig, shards: Sequence[Shard], staging: Path, stats: RunStats) -> None:
    """Merge the tables of `shards`. A shard without tables gets "unfinished" rows, and its cost still counts."""
    parts = [shard.directory if shard.has_tables else shard.directory / "unfinished" for shard in shards]
    shard_stats = []
    for shard, part in zip(shards, parts, strict=True):
        reported = shard.read_stats()
        if part != shard.directory:
            reported = RunStats(reported.total, billed_cost=reported.billed_cost, may_charge=reported.may_charge)
            reported.is_cost_complete, reported.cost_limit_message = not shard.is_running, "a worker did not report"
        shard_stats.append(reported)
    stats.aggregate_shards(shard_stats)
    for shard, part in zip(shards, parts, strict=True):
        if part != shard.directory:
            part.mkdir()
            EpisodeScheduler(run_config, shard.episode_indices, part, RunHooks()).close()
    merge_tables(parts, staging, run_config.build_job_records(stats.served_models))
