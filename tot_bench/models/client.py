"""The request path from a search to its backend, shared by all jobs of a run.

`Gateway` creates a `ModelClient` for each job. The client reads the cache and passes the misses to a `RequestSender`.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from tot_bench.core import (
    Backend,
    Budget,
    Completion,
    Example,
    Kind,
    ModelBinding,
    OfflineBackend,
    Request,
    Sampling,
    Task,
)
from tot_bench.core.errors import UserError
from tot_bench.core.usage import add_costs

from .adapter import Adapter, PendingRequest
from .cache import ModelCache, RequestKeys, SamplesByIndex, compute_digest
from .cache_database import CacheDatabase
from .cost_limit import BilledCost, CostLimit, RequestCost
from .sender import RequestSender
from .streamed_sample import StreamedSample, store_samples

logger = logging.getLogger(__name__)

PREFILL_HINT = "Use model=llamacpp, vllm or local."


class Gateway(AsyncExitStack):
    """Owns the caches, backends and cost limit of a run, and closes them on exit."""

    def __init__(
        self,
        cache_dir: Path | None,
        *,
        max_usd: float | None = None,
        max_total_tokens: int | None = None,
        limit_fraction: float = 1.0,
    ) -> None:
        """Create a gateway that uses `limit_fraction` of the cost limit and of each server's rate limits."""
        super().__init__()
        self.adaptations: list[str] = []  # notices of how the requests sent differ from the configuration
        self._cache_dir = cache_dir
        self._requires_price = max_usd is not None and max_total_tokens is None
        self._cost_limit = CostLimit(max_usd, max_total_tokens, limit_fraction)
        self._databases: dict[Path | None, CacheDatabase] = {}
        self._model_caches: dict[bytes, ModelCache] = {}
        self._senders: list[tuple[object, RequestSender]] = []
        self._bindings: dict[int, tuple[Backend, ModelBinding]] = {}  # holds each backend, so its id is not reused

    @property
    def billed_cost(self) -> BilledCost:
        return self._cost_limit.billed_cost

    @property
    def charged_tokens(self) -> float:
        """The tokens counted against `max_total_tokens`."""
        return self._cost_limit.charged_tokens

    def validate_backend(self, backend: Backend, budget: Budget) -> None:
        """Raise `UserError` if `backend` cannot run, or its cost cannot be limited. Sends no request."""
        check_backend(backend)
        if backend.known_price():
            return
        hint = "Set 'model.price={input:1,output:4}' (USD per million tokens)"
        if budget.usd is not None:
            raise UserError(f"budget.usd={budget.usd:g} needs a price, but {backend.label} has none. {hint}.")
        if backend.is_remote and self._requires_price:
            raise UserError(f"max_usd needs a price, but {backend.label} has none. {hint} or max_total_tokens.")

    def bind_model(self, backend: Backend, task: Task, example: Example) -> ModelBinding:
        if isinstance(backend, OfflineBackend):
            return backend.bind_model(task, example)
        if id(backend) not in self._bindings:
            client = self.create_client(backend)
            binding = ModelBinding(
                client,
                backend.sampling,
                client.price,
                backend.uses_constraints,
                can_continue=client.can_continue,
                open_sample=client.open_sample,
                min_thinking_tokens=backend.min_thinking_tokens,
            )
            self._bindings[id(backend)] = backend, binding
        return self._bindings[id(backend)][1]

    def create_client(self, backend: Backend) -> "ModelClient":
        return ModelClient(backend, self._get_sender(backend), self._cost_limit)

    def get_model_cache(self, backend: Backend) -> ModelCache:
        identity = compute_digest(dict(backend.identity()))
        directory = self._cache_dir if backend.cached else None
        if directory not in self._databases:
            self._databases[directory] = CacheDatabase(directory)
            self.callback(self._databases[directory].close)
        if identity not in self._model_caches:
            database = self._databases[directory]
            self._model_caches[identity] = ModelCache(database, identity, backend.label, self.record_adaptation)
        return self._model_caches[identity]

    def record_adaptation(self, notice: str) -> None:
        """Log `notice` and add it to `adaptations`, unless it is already there."""
        if notice not in self.adaptations:
            self.adaptations.append(notice)
            logger.warning(notice)

    def _get_sender(self, backend: Backend) -> RequestSender:
        """Return the sender shared by all backends that differ from `backend` only in sampling or price."""
        per_request = backend.get_request_settings()
        settings = [getattr(backend, name) for name in type(backend).model_fields if name not in per_request]
        signature = type(backend), compute_digest(dict(backend.identity())), settings
        for other_signature, sender in self._senders:
            if other_signature == signature:
                return sender
        sender = RequestSender(create_adapter(backend, self.get_model_cache(backend)), self._cost_limit.limit_fraction)
        self.push_async_callback(backend.close)
        self._senders.append((signature, sender))
        return sender


class ModelClient:
    """The model of one job. Each sample is requested once, even if several jobs need it at the same time."""

    def __init__(self, backend: Backend, sender: RequestSender, cost_limit: CostLimit) -> None:
        self.price = backend.known_price()
        self._backend = backend
        self._sender = sender
        self._create_request_cost = partial(RequestCost, cost_limit, sender.billing, backend, self.price)

    async def can_continue(self) -> bool:
        send_probe = partial(self._sender.send_probe, self._create_request_cost())
        return await self._sender.adapter.can_continue(self._backend, send_probe)

    async def open_sample(self, request: Request) -> StreamedSample:
        """Return the cancellable sample at the one index in `request.draws`. It sends no request yet."""
        await check_prefill(self._backend, request)
        adapter, keys = self._sender.adapter, RequestKeys(request)
        key = keys[adapter.cache.identity, adapter.get_cache_sampling(request)]
        sample: StreamedSample | None = adapter.cache.open_samples.get(key, {}).get(request.draws[0])
        if sample is None:
            cost = self._create_request_cost()
            sample = StreamedSample(adapter, keys, cost, self._sender.send, partial(self._sender.send_probe, cost))
        return await sample.open()

    async def complete(self, request: Request) -> Sequence[Completion]:
        await check_prefill(self._backend, request)
        adapter, cost, keys = self._sender.adapter, self._create_request_cost(), RequestKeys(request)
        cache = adapter.cache
        samples: SamplesByIndex = {}
        while missing := [index for index in request.draws if index not in samples]:
            if cache.fatal_error:
                raise cache.fatal_error
            samples |= adapter.get_cached_samples(keys, missing)
            if not (missing := [index for index in missing if index not in samples]):
                break
            key = keys[cache.identity, sampling := adapter.get_cache_sampling(request)]
            streamed = cache.get_length_bounds(keys, sampling).keys() | cache.open_samples.get(key, {}).keys()
            if streamed_indices := [index for index in missing if index in streamed]:
                samples |= await self._finish_streamed_samples(request, streamed_indices, cost)
                continue
            futures = {index: future for index in missing if (future := cache.pending_futures.get((key, index)))}
            if unrequested_indices := [index for index in missing if index not in futures]:
                samples |= await self._fetch_and_store(keys, key, unrequested_indices, cost)
            for index, future in futures.items():
                outcome = await asyncio.shield(future)
                if isinstance(outcome, Exception):
                    raise outcome
                if outcome:
                    samples[index] = outcome
        ordered = [samples[index] for index in request.draws]
        completions = await adapter.extract_reasoning(request, ordered, partial(self._sender.send_probe, cost))
        if cost.billed_usd != 0:  # the first completion carries the cost of the whole request
            completions[0] = replace(completions[0], billed_usd=cost.billed_usd)
        return completions

    async def _finish_streamed_samples(
        self, request: Request, sample_indices: Sequence[int], cost: RequestCost
    ) -> SamplesByIndex:
        """Return samples that a stream is generating or has cancelled. Their lengths must respect its bounds."""

        async def finish_sample(index: int) -> Completion:
            sample = await self.open_sample(replace(request, draws=[index]))
            try:
                return await sample.wait_for_completion()
            finally:
                billed_usd = await sample.close(None)
                cost.billed_usd = add_costs(cost.billed_usd, billed_usd)

        samples: SamplesByIndex = {}
        outcomes = await asyncio.gather(*map(finish_sample, sample_indices), return_exceptions=True)
        for index, outcome in zip(sample_indices, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                raise outcome
            samples[index] = outcome
        return samples

    async def _fetch_and_store(
        self, keys: RequestKeys, key: bytes, sample_indices: Sequence[int], cost: RequestCost
    ) -> SamplesByIndex:
        """Request and cache `sample_indices`. Other jobs can await them in `pending_futures`, under `key`."""
        cache = self._sender.adapter.cache
        received: SamplesByIndex = {}
        failure: Exception | None = None

        async def publish_samples(sampling: Sampling, samples: SamplesByIndex) -> None:
            received.update(await store_samples(self._sender.adapter, cost, keys, sampling, samples))
            for index in samples:
                cache.pending_futures.pop((key, index)).set_result(received[index])

        for index in sample_indices:
            cache.pending_futures[key, index] = asyncio.Future()
        try:
            await self._sender.send(PendingRequest(keys.request, sample_indices), cost, publish_samples)
        except Exception as error:
            failure = error
            raise
        finally:
            for index in sample_indices:
                if index not in received:
                    cache.pending_futures.pop((key, index)).set_result(failure)
        return received


def create_adapter(backend: Backend, cache: ModelCache) -> Adapter:
    return backend.create_adapter(cache) or Adapter(backend, cache)


def check_backend(backend: Backend) -> None:
    """Raise `UserError` if `backend` has invalid settings, or reasoning settings that it does not support."""
    backend.check()
    if backend.min_thinking_tokens and not backend.supports_prefill:
        raise UserError(f"model.min_thinking_tokens needs prefill, which {backend.label} lacks. {PREFILL_HINT}")
    if backend.can_think or isinstance(backend, OfflineBackend):
        return
    for name in ("thinking", "reasoning_effort", "thinking_tokens"):
        if getattr(backend.sampling, name):
            raise UserError(
                f"{backend.label} does not support model.{name}. Leave it unset, or use a server or the local model. "
                "Set can_think = True on a custom Backend that reads request.sampling."
            )


async def check_prefill(backend: Backend, request: Request) -> None:
    """Raise `UserError` if `request` has a strategy's own prefill, and `backend` cannot continue it."""
    if request.kind != Kind.CUSTOM or backend.supports_prefill or isinstance(backend, OfflineBackend):
        return
    if request.reasoning_prefix or (request.prefix and not await backend.can_continue()):
        raise UserError(f"This strategy needs prefill, which {backend.label} lacks. {PREFILL_HINT}")


def is_billed(backend: Backend) -> bool:
    """Return whether requests are known to cost money. Local models and open weights on loopback are free."""
    is_free = backend.free or isinstance(backend, OfflineBackend)
    return not is_free and bool(backend.known_price() or backend.is_remote)
