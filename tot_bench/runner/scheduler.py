"""Runs episodes concurrently on one event loop, with bounded memory, and writes their rows in order."""

import asyncio
import gc
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from inspect import iscoroutinefunction
from pathlib import Path
from typing import IO, Any

from tot_bench.core import Backend, Completion, Example, Model, ModelBinding, OfflineBackend, Request, Task
from tot_bench.models.cache import ModelCache
from tot_bench.models.client import Gateway, check_backend, is_billed
from tot_bench.models.endpoint import Endpoint
from tot_bench.models.function import Toolbox
from tot_bench.models.openai.providers import detect_provider
from tot_bench.models.pricing import is_hosted_model
from tot_bench.models.rate_limit import EPISODE_PRIORITY, AdmissionQueue, create_priority
from tot_bench.results.writer import EpisodeRows, ResultWriter

from .episode import UNFINISHED, Episode, ModelProvider, run_episode
from .ignored_settings import check_ignored_settings, find_swept_backends
from .jobs import RunConfig
from .output import build_episode_rows, build_example_columns, commit_results, lock_output_directory
from .progress import RunStats
from .proxy_prices import load_proxy_prices

MAX_OFFLINE_EPISODES = 8  # keeps an async grader or verifier busy
MAX_CONCURRENT_EPISODES = 512  # enough to saturate any server; the gateway limits concurrent requests
PROGRESS_INTERVAL_SECONDS = 0.5

MAX_RESERVED_BYTES = 96 << 20  # of completions, received or expected; parsed states and copies about double it
MIN_IN_FLIGHT_BYTES = 8 << 20  # always admitted, or episodes that fill the memory would deadlock
MIN_IN_FLIGHT_REQUESTS = 4  # always admitted, so that one large stalled request blocks no other
GC_THRESHOLD_BYTES = 32 << 20  # nodes form reference cycles, and the garbage collector counts objects, not bytes
MAX_BUFFERED_BYTES = 16 << 20  # of rows in the reorder buffer

_BYTES_PER_TOKEN = 4
_BYTES_PER_LOGPROB = 200
_ASSUMED_MAX_TOKENS = 16_000


@dataclass(frozen=True)
class RunHooks:
    """The caller's callbacks, and the tools that searches may call."""

    on_episode: Callable[[Episode, RunStats], None] = lambda episode, stats: None
    on_progress: Callable[[RunStats], None] = lambda stats: None  # called periodically, even if no episode ends
    tools: Toolbox | None = None


async def run_locally(run_config: RunConfig, hooks: RunHooks, stats: RunStats | None = None) -> RunStats:
    """Run all episodes in this process. Store the finished ones and update `stats` even after an exception."""
    gateway = await open_gateway(run_config)
    with lock_output_directory(run_config) as staging:
        scheduler = EpisodeScheduler(run_config, range(len(run_config.episodes)), staging, hooks, stats)
        try:
            await scheduler.run(gateway)
        finally:
            scheduler.close()
            commit_results(run_config, staging, scheduler.stats)
    return scheduler.stats


async def open_gateway(run_config: RunConfig, limit_fraction: float = 1.0) -> Gateway:
    """Validate every job's backends, and return a gateway with `limit_fraction` of the cost and rate limits."""
    options = run_config.options
    gateway = Gateway(
        options.cache_dir,
        max_usd=options.max_usd,
        max_total_tokens=options.max_total_tokens,
        limit_fraction=limit_fraction,
    )
    for backend in run_config.backends:
        backend.get_active_parameters(allow_download=True)  # so that it is known before the weights are downloaded
    jobs_by_config = {(id(job.task), job.columns["config"], *map(id, job.backends)): job for job in run_config.jobs}
    for job in jobs_by_config.values():
        job.check_backends(check_backend)
        for backend in job.backends:
            if isinstance(backend, OfflineBackend):
                backend.create_model(job.task, job.examples[0])
                for disclosure in backend.get_disclosures(job.task):
                    gateway.record_adaptation(f"{backend.label} {disclosure}")
    for name, count in {(job.task.name, len(job.excluded_ids)): None for job in run_config.jobs if job.excluded_ids}:
        gateway.record_adaptation(f"Examples of task={name} that fail the self-check and are in no score: {count:,}.")
    for notice in check_ignored_settings(run_config.jobs):
        gateway.record_adaptation(notice)
    try:
        await load_proxy_prices(gateway, run_config.backends)
        for job in jobs_by_config.values():
            job.check_backends(partial(gateway.validate_backend, budget=job.budget))
        for _, backend in find_swept_backends([*run_config.jobs, *run_config.search_space_jobs], "temperature"):
            if isinstance(backend, Endpoint):
                gateway.get_model_cache(backend).is_temperature_swept = True
    except BaseException:
        await gateway.aclose()
        raise
    return gateway


class EpisodeScheduler:
    """Runs the episodes in `indices` concurrently, and writes their rows to `directory` in index order."""

    def __init__(
        self, run_config: RunConfig, indices: range, directory: Path, hooks: RunHooks, stats: RunStats | None = None
    ) -> None:
        self.stats = stats or RunStats(len(indices))
        self._run_config = run_config
        self._indices = indices
        self._hooks = hooks
        self._pending_indices = iter(indices)
        self._memory_limiter = MemoryLimiter()
        self._reorder_buffer = ReorderBuffer(directory)
        self._writer = ResultWriter(directory)
        self._next_write_index = indices.start
        self._write_error: Exception | None = None
        self._model_caches: dict[int, ModelCache] = {}  # by index in `run_config.backends`

    async def run(self, gateway: Gateway) -> None:
        num_workers = min(_get_max_concurrent_episodes(self._run_config), len(self._indices))
        self.stats.may_charge = any(map(is_billed, self._run_config.backends))
        gateway.adaptations[:] = dict.fromkeys([*self.stats.adaptations, *gateway.adaptations])
        self.stats.adaptations = gateway.adaptations  # the same list, since the gateway appends to it during the run
        try:
            async with gateway:
                await self._check_model_lists(gateway)
                workers = [asyncio.create_task(self._run_worker(gateway)) for _ in range(num_workers)]
                all_workers = asyncio.gather(*workers)
                try:
                    while not all_workers.done():
                        await asyncio.wait([all_workers], timeout=PROGRESS_INTERVAL_SECONDS)
                        self.stats.billed_cost = gateway.billed_cost
                        self.stats.received_completions = self._memory_limiter.num_completions
                        self._hooks.on_progress(self.stats)
                    all_workers.result()
                finally:
                    for worker in workers:
                        worker.cancel()
                    await asyncio.gather(all_workers, *workers, return_exceptions=True)
        finally:
            self.stats.billed_cost = gateway.billed_cost
            self.stats.charged_tokens = gateway.charged_tokens
            caches = self._model_caches.items()
            self.stats.served_models = [(index, cache.served_model, cache.is_legacy) for index, cache in caches]

    def close(self) -> None:
        """Finish the tables, with an "unfinished" row for each episode that did not end."""
        if self._write_error:  # the tables may lack rows, and must not replace previous results
            raise self._write_error
        while self._next_write_index in self._indices:
            rows = self._reorder_buffer.pop(self._next_write_index)
            self._write_rows(rows or EpisodeRows({"stop_reason": UNFINISHED}, {}, {}))
        self._writer.close(self._run_config.build_job_records(self.stats.served_models))

    async def _check_model_lists(self, gateway: Gateway) -> None:
        """Compare each self-hosted server's model list with its cache. An unreachable server changes nothing."""
        self_hosted: dict[ModelCache, Endpoint] = {}
        for index, backend in enumerate(self._run_config.backends):
            if not isinstance(backend, OfflineBackend):
                cache = self._model_caches[index] = gateway.get_model_cache(backend)
            if isinstance(backend, Endpoint) and not (
                is_hosted_model(backend.label) or detect_provider(backend.base_url)
            ):
                self_hosted[cache] = backend
                gateway.push_async_callback(backend.close)
        model_lists = await asyncio.gather(*(server.list_models() for server in self_hosted.values()))
        for cache, entries in zip(self_hosted, model_lists, strict=True):
            cache.select_listed_model(entries)

    async def _run_worker(self, gateway: Gateway) -> None:
        while True:
            await self._memory_limiter.wait_for_capacity()
            if (index := next(self._pending_indices, None)) is None:
                return
            memory = EpisodeMemory(self._memory_limiter, gateway)
            await self._run_episode(index, memory)
            self._memory_limiter.release(memory)
            await asyncio.sleep(0)  # a simulated episode never yields, which would block cancellation

    async def _run_episode(self, index: int, provider: ModelProvider) -> None:
        EPISODE_PRIORITY.set(index)
        job_index, example = self._run_config.episodes[index]
        episode = await run_episode(self._run_config.jobs[job_index], example, provider, self._hooks.tools)
        self._store_rows(index, build_episode_rows(episode))
        self.stats.record_episode(episode)
        self._hooks.on_episode(episode, self.stats)

    def _store_rows(self, index: int, rows: EpisodeRows) -> None:
        try:
            if index != self._next_write_index:
                self._reorder_buffer.put(index, rows)
                return
            self._write_rows(rows)
            while buffered_rows := self._reorder_buffer.pop(self._next_write_index):
                self._write_rows(buffered_rows)
        except Exception as error:
            self._write_error = error
            raise

    def _write_rows(self, rows: EpisodeRows) -> None:
        index = self._next_write_index
        job_index, example = self._run_config.episodes[index]
        rows.episode.update(episode=index, job=job_index, **build_example_columns(example))
        rows.episode["chance_score"] = self._run_config.jobs[job_index].chance_score
        self._writer.add_episode(index, rows)
        self._next_write_index += 1


class ReorderBuffer:
    """Holds rows until all earlier episodes are written, spilling to a temporary file past `MAX_BUFFERED_BYTES`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._in_memory: dict[int, EpisodeRows] = {}
        self._buffered_bytes = 0
        self._file_offsets: dict[int, int] = {}
        self._spill_file: IO[bytes] | None = None

    def put(self, index: int, rows: EpisodeRows) -> None:
        if not self._in_memory or self._buffered_bytes + rows.size_bytes <= MAX_BUFFERED_BYTES:
            self._in_memory[index] = rows
            self._buffered_bytes += rows.size_bytes
            return
        self._spill_file = self._spill_file or tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
        self._file_offsets[index] = self._spill_file.seek(0, os.SEEK_END)
        pickle.dump(rows, self._spill_file, pickle.HIGHEST_PROTOCOL)

    def pop(self, index: int) -> EpisodeRows | None:
        if rows := self._in_memory.pop(index, None):
            self._buffered_bytes -= rows.size_bytes
        elif self._spill_file and index in self._file_offsets:
            self._spill_file.seek(self._file_offsets.pop(index))
            rows = pickle.load(self._spill_file)
            if not self._file_offsets:
                self._spill_file.close()
                self._spill_file = None
        return rows


class MemoryLimiter:
    """Bounds the completion text that running episodes hold, by queueing requests in episode order."""

    def __init__(self) -> None:
        self.num_completions = 0
        self._reserved_bytes = 0
        self._in_flight_bytes = 0  # the part of `_reserved_bytes` that has not arrived yet
        self._num_in_flight = 0
        self._uncollected_bytes = 0
        self._totals_by_kind: dict[str, tuple[int, int]] = {}  # bytes and completions, by request kind
        self._queue: AdmissionQueue[int] = AdmissionQueue(self._finish_request)
        self._has_capacity = asyncio.Event()

    async def wait_for_capacity(self) -> None:
        while self._reserved_bytes >= MAX_RESERVED_BYTES or self._queue.waiters:
            self._has_capacity.clear()
            await self._has_capacity.wait()

    async def complete(self, model: Model, request: Request, memory: "EpisodeMemory") -> Sequence[Completion]:
        expected_bytes = await self._queue.acquire(create_priority(), lambda: self._try_reserve(request))
        received_bytes = 0
        try:
            completions = await model.complete(request)
            received_bytes = sum(map(_estimate_size, completions))
            total_bytes, count = self._totals_by_kind.get(request.kind, (0, 0))
            self._totals_by_kind[request.kind] = total_bytes + received_bytes, count + len(completions)
            self.num_completions += len(completions)
            return completions
        finally:
            memory.reserved_bytes += received_bytes
            self._finish_request(expected_bytes, received_bytes)

    def release(self, memory: "EpisodeMemory") -> None:
        self._reserved_bytes -= memory.reserved_bytes
        self._uncollected_bytes += memory.reserved_bytes
        if self._uncollected_bytes >= GC_THRESHOLD_BYTES:
            self._uncollected_bytes = 0
            gc.collect()
        self._notify_waiters()

    def _try_reserve(self, request: Request) -> int | None:
        """Reserve the mean size of this kind's completions for each sample. Return the bytes, or None if full."""
        max_bytes = _BYTES_PER_TOKEN * (request.sampling.max_tokens or _ASSUMED_MAX_TOKENS)
        total_bytes, count = self._totals_by_kind.get(request.kind, (max_bytes, 1))
        expected_bytes = len(request.draws) * total_bytes // max(count, 1)
        is_busy = self._in_flight_bytes >= MIN_IN_FLIGHT_BYTES and self._num_in_flight >= MIN_IN_FLIGHT_REQUESTS
        if is_busy and self._reserved_bytes + expected_bytes > MAX_RESERVED_BYTES:
            return None
        self._reserved_bytes += expected_bytes
        self._in_flight_bytes += expected_bytes
        self._num_in_flight += 1
        return expected_bytes

    def _finish_request(self, expected_bytes: int, received_bytes: int = 0) -> None:
        self._reserved_bytes += received_bytes - expected_bytes
        self._in_flight_bytes -= expected_bytes
        self._num_in_flight -= 1
        self._notify_waiters()

    def _notify_waiters(self) -> None:
        self._queue.dispatch_waiters()
        if self._reserved_bytes < MAX_RESERVED_BYTES and not self._queue.waiters:
            self._has_capacity.set()


@dataclass
class EpisodeMemory:
    """A `ModelProvider` that routes one episode's requests through the limiter, and counts the bytes received."""

    limiter: MemoryLimiter
    provider: ModelProvider
    reserved_bytes: int = 0

    def bind_model(self, backend: Backend, task: Task, example: Example) -> ModelBinding:
        binding = self.provider.bind_model(backend, task, example)
        return binding if binding.is_instant else replace(binding, model=_MemoryLimitedModel(binding.model, self))


@dataclass(frozen=True, slots=True)
class _MemoryLimitedModel:
    model: Model
    memory: EpisodeMemory

    async def complete(self, request: Request) -> Sequence[Completion]:
        return await self.memory.limiter.complete(self.model, request, self.memory)


def _estimate_size(completion: Completion) -> int:
    text_bytes = sys.getsizeof(completion.text) + sys.getsizeof(completion.reasoning)
    return text_bytes + _BYTES_PER_LOGPROB * len(completion.logprobs)


class SigtermInterrupt(KeyboardInterrupt):
    """The process received SIGTERM, and has stored its finished episodes."""


@contextmanager
def cancel_on_sigterm(task: asyncio.Task[Any] | None) -> Iterator[None]:
    """On SIGTERM, cancel `task` and raise `SigtermInterrupt` after its cleanup. Keep an existing signal handler."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not (task and is_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL):
        yield
        return
    was_received = False

    def cancel_task(*_: object) -> None:
        nonlocal was_received
        if not was_received and not task.done():  # timeout(1) signals a process and then its group
            task.get_loop().call_soon_threadsafe(task.cancel)
        was_received = True

    signal.signal(signal.SIGTERM, cancel_task)
    try:
        yield
    except asyncio.CancelledError:
        if not was_received:
            raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if was_received:
        raise SigtermInterrupt


def _get_max_concurrent_episodes(run_config: RunConfig) -> int:
    if run_config.has_live_backend:
        return MAX_CONCURRENT_EPISODES
    jobs = run_config.jobs
    is_async = any(job.task.has_async_grader or iscoroutinefunction(job.examples[0].problem.check) for job in jobs)
    return MAX_OFFLINE_EPISODES if is_async else 1
