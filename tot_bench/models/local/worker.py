"""Engine jobs, and the thread that owns the model and runs the jobs of all episodes in batches."""

from __future__ import annotations

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

from tot_bench.core import Sampling
from tot_bench.models.timing import record_duration

BATCH_WAIT_SECONDS = 0.01  # how long to wait for more jobs before running a batch
STOP_TIMEOUT_SECONDS = 5.0  # a download cannot be interrupted, so `stop` does not wait indefinitely

_load_lock = threading.Lock()  # loading a model changes PyTorch's global defaults

TokenIds = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class ScoringJob:
    """Asks for the log-probability of each of `choices` after `prompt` (already chat-formatted) and `prefill`."""

    prompt: str
    prefill: str
    choices: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ChoiceScores:
    log_probs: Sequence[float]
    choice_token_counts: Sequence[int]  # including the line terminator
    prompt_tokens: int


@dataclass(frozen=True, slots=True)
class GenerationJob:
    """Asks for the continuation of `prompt` and `prefill`, up to a stop string, an EOS token or `max_tokens`."""

    prompt: str
    seed: str
    sampling: Sampling
    max_tokens: int
    prefill: str = ""


EngineJob = ScoringJob | GenerationJob


class BatchEngine(Protocol):
    def run(self, jobs: Sequence[EngineJob]) -> dict[EngineJob, Any]: ...

    def register_layer_hook(self, hook: Callable[[], None], /) -> None: ...


EngineT = TypeVar("EngineT", bound=BatchEngine)


class EngineWorker(Generic[EngineT]):
    def __init__(self, load_engine: Callable[[], EngineT], batch_size: int) -> None:
        self._load_engine = load_engine
        self._batch_size = batch_size
        self._queue: SimpleQueue[tuple[EngineJob, Future[Any]] | None] = SimpleQueue()
        self._stopping = threading.Event()
        self._engine: Future[EngineT] = Future()
        self._engine.set_running_or_notify_cancel()  # prevents one waiter from cancelling it for all
        self._thread = threading.Thread(target=self._serve, name="local model", daemon=True)
        self._thread.start()

    async def wait_for_engine(self) -> EngineT:
        """Return the engine once it has loaded. Only the worker thread may run it."""
        return self._engine.result() if self._engine.done() else await asyncio.wrap_future(self._engine)

    async def run_job(self, job: EngineJob) -> Any:
        future: Future[Any] = Future()
        self._queue.put((job, future))
        result, seconds = await asyncio.wrap_future(future)
        record_duration(seconds)
        return result

    async def stop(self) -> None:
        """Abort the current batch and cancel all pending jobs."""
        self._stopping.set()
        self._queue.put(None)
        await asyncio.to_thread(self._thread.join, STOP_TIMEOUT_SECONDS)

    def _serve(self) -> None:
        try:
            with _load_lock:
                engine = self._load_engine()
            engine.register_layer_hook(self._raise_if_stopping)
        except Exception as error:
            self._engine.set_exception(error)
            return
        self._engine.set_result(engine)
        for batch in self._iter_batches():
            try:
                self._raise_if_stopping()
                started_at = time.monotonic()
                results = engine.run(list(batch))
                _resolve_futures(batch, results, time.monotonic() - started_at)
            except Exception as error:
                _resolve_futures(batch, dict.fromkeys(batch, error))

    def _iter_batches(self) -> Iterator[dict[EngineJob, list[Future[Any]]]]:
        """Drain the queue and yield its jobs in sorted batches before reading it again, so that no job starves."""
        is_open = True
        while is_open:
            pending: dict[EngineJob, list[Future[Any]]] = defaultdict(list)
            with suppress(Empty):
                while entry := self._queue.get(timeout=BATCH_WAIT_SECONDS if pending else None):
                    job, future = entry
                    pending[job].append(future)
                is_open = False  # `stop` sent None
            for job_type in (ScoringJob, GenerationJob):
                jobs = [job for job in pending if isinstance(job, job_type)]
                jobs.sort(key=lambda job: (job.prompt, job.prefill))  # makes shared prefixes adjacent
                for start in range(0, len(jobs), self._batch_size):
                    batch = {job: _mark_running(pending[job]) for job in jobs[start : start + self._batch_size]}
                    yield {job: futures for job, futures in batch.items() if futures}

    def _raise_if_stopping(self) -> None:
        if self._stopping.is_set():
            raise CancelledError


def _mark_running(futures: list[Future[Any]]) -> list[Future[Any]]:
    """Mark `futures` as running, and return those that were not cancelled."""
    return [future for future in futures if future.set_running_or_notify_cancel()]


def _resolve_futures(
    batch: dict[EngineJob, list[Future[Any]]], results: dict[EngineJob, Any], seconds: float = 0.0
) -> None:
    for job, futures in batch.items():
        for future in futures:
            if isinstance(results[job], Exception):
                future.set_exception(results[job])
            else:
                future.set_result((results[job], seconds))
