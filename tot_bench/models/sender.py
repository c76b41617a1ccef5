"""Sends requests to one backend: applies the concurrency limit, the cost limit and the rate limits, and retries."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tot_bench.core import (
    Completion,
    Request,
    Sampling,
)
from tot_bench.core.errors import RequestFailed
from tot_bench.core.token_time import SECONDS_DIGITS
from tot_bench.core.usage import estimate_tokens

from . import faults
from .adapter import Adapter, BackendResponse, PendingRequest
from .cache import SamplesByIndex
from .cost_limit import PRICE_PROBE, BillingProfile, Cost, RequestCost
from .endpoint import Endpoint
from .faults import Fault
from .rate_limit import AdaptiveConcurrencyLimiter, RateLimiter
from .retry import CircuitBreaker, TimeoutWatchdog
from .streamed_sample import OnSamples

ESTIMATED_COMPLETION_TOKENS = 256  # counts against tokens_per_minute until the actual usage is known


class RequestSender:
    """Sends requests to one backend, within `limit_fraction` of its limits, and retries them."""

    def __init__(self, adapter: Adapter, limit_fraction: float) -> None:
        self.adapter = adapter
        self.billing = BillingProfile(adapter)
        self._limits = limits = adapter.backend.limits.scale(limit_fraction)
        self._circuit_breaker = CircuitBreaker(adapter.name, limits, lambda: adapter.cache.has_hit)
        self._limiter = AdaptiveConcurrencyLimiter(limits.concurrency)
        self._watchdog = TimeoutWatchdog(limits.timeout)
        self._request_rate_limiter = RateLimiter(limits.requests_per_minute)
        self._token_rate_limiter = RateLimiter(limits.tokens_per_minute)
        self._max_latency_seconds = 0.0
        self._price_probe_lock = asyncio.Lock()
        self._has_probed_price = False

    async def send_probe(self, cost: RequestCost, request: Request) -> Completion:
        """Request one completion that is billed but not cached."""
        received: SamplesByIndex = {}

        async def collect_samples(_: Sampling, samples: SamplesByIndex) -> None:
            received.update(samples)

        await self.send(PendingRequest(request, request.draws), cost, collect_samples)
        return received[request.draws[0]]

    async def send(self, pending: PendingRequest, cost: RequestCost, on_samples: OnSamples) -> None:
        """Request all samples of `pending`, and pass those of each response to `on_samples`."""
        adapter, request = self.adapter, pending.request
        if adapter.may_charge and cost.has_unconfirmed_price and request is not PRICE_PROBE:
            await self._probe_price(cost)
        while pending.sample_indices:
            if len(batches := adapter.split_into_batches(pending)) > 1:
                sends = (self.send(pending.with_sample_indices(batch), cost, on_samples) for batch in batches)
                # A failure must not cancel the other batches, which are already being billed.
                if errors := [error for error in await asyncio.gather(*sends, return_exceptions=True) if error]:
                    raise min(errors, key=lambda error: isinstance(error, RequestFailed))
                return
            if not adapter.is_ready(request):
                cost.check_affordable(request, adapter.get_max_tokens_lower_bound(request))  # before paying for a probe
                count_affordable = partial(cost.count_affordable_requests, request)
                await adapter.prepare(request, partial(self.send_probe, cost), count_affordable)
            delay = 0.0
            await self._limiter.acquire(pending.priority)
            try:
                while not delay and pending.sample_indices and self._can_send(pending):  # adapting keeps the slot
                    delay = await self._send_once(pending, cost, on_samples)
            finally:
                self._limiter.release()
            if delay:
                await self._circuit_breaker.wait_for_retry(delay)

    async def _probe_price(self, cost: RequestCost) -> None:
        """Send one small request before any other, since at an unknown price a single sample can exceed `max_usd`."""
        async with self._price_probe_lock:
            if not self._has_probed_price:
                with suppress(RequestFailed):  # samples are then sent one at a time until one shows the price
                    await self.send_probe(cost, PRICE_PROBE)
                self._has_probed_price = True

    def _can_send(self, pending: PendingRequest) -> bool:
        return self.adapter.is_ready(pending.request) and len(self.adapter.split_into_batches(pending)) == 1

    async def _send_once(self, pending: PendingRequest, cost: RequestCost, on_samples: OnSamples) -> float:
        """Make one attempt, and return the seconds to wait before the next."""
        adapter, request = self.adapter, pending.request
        self._raise_if_fatal(cost)
        reservation = await cost.cost_limit.reserve(
            pending.priority, lambda: cost.estimate_reservation(request, *adapter.get_request_size(pending))
        )
        count, max_tokens = reservation.num_samples, reservation.max_tokens
        expected_tokens = estimate_tokens(request.prompt) + count * ESTIMATED_COMPLETION_TOKENS
        charged, sent_at = Cost(), None
        try:
            await self._token_rate_limiter.acquire(expected_tokens)
            await self._request_rate_limiter.acquire(1)
            self._raise_if_fatal(cost)
            max_count, current_max_tokens = adapter.get_request_size(pending)
            if max_count < count or current_max_tokens != max_tokens or not self._can_send(pending):  # stale by now
                self._token_rate_limiter.add_usage(-expected_tokens)
                return 0.0
            sent_at, cache_sampling = time.monotonic(), adapter.get_cache_sampling(request)
            response = await self._call_backend(pending, count, max_tokens)
            sent_at = None
            charged = cost.charge_response(request.kind, response, max_tokens)
            self._token_rate_limiter.add_usage(charged.tokens - expected_tokens)
            if response.is_usage_missing:  # hidden reasoning may have used all of max_tokens
                charged += cost.charge_worst_case(Cost(max(0, reservation.max_cost.usd - charged.usd / count)), count)
            if adapter.cache.fatal_error:  # caused by this response, so it must not be stored
                raise adapter.cache.fatal_error
            samples = _collect_valid_samples(pending.sample_indices[:count], response)
            if request is not PRICE_PROBE:  # its success says nothing about the user's sampling settings
                self._circuit_breaker.record_success()
            await on_samples(cache_sampling, samples)  # holding the slot, so a kill loses only the requests in flight
            pending.sample_indices = [index for index in pending.sample_indices if index not in samples]
            return 0.0
        except Fault as error:
            self._token_rate_limiter.add_usage(-expected_tokens)
            if sent_at is not None:
                sample_cost = self._estimate_failure_cost(error, request, reservation.max_cost, sent_at)
                charged = cost.charge_worst_case(sample_cost, count)
            if adapter.try_adapt_request(pending, count, error):
                return 0.0
            return self._handle_error(error, pending, sent_at or time.monotonic())
        except asyncio.CancelledError:
            if sent_at is not None and pending.progress:
                charged = cost.charge_cancelled(request, pending.progress.num_chunks, reservation.max_cost)
            elif sent_at is not None:
                charged = cost.charge_worst_case(reservation.max_cost, count)
            raise
        finally:
            cost.cost_limit.release(reservation, charged)

    def _raise_if_fatal(self, cost: RequestCost) -> None:
        if error := self._circuit_breaker.fatal_error or cost.cost_limit.fatal_error or self.adapter.cache.fatal_error:
            raise error

    async def _call_backend(self, pending: PendingRequest, count: int, max_tokens: int) -> BackendResponse:
        if isinstance(self.adapter.backend, Endpoint):
            self.adapter.backend.open_connection()  # before `sent_at`, since the duration is cached with the samples
        num_received, sent_at = 0, time.monotonic()
        metadata_key, calibration = self.billing.get_calibration_batch(pending.request, max_tokens)
        is_calibrating = calibration and calibration.try_add(count)

        async def send(record_activity: Callable[[], None]) -> BackendResponse:
            def on_chunk(num_chars: int) -> None:
                record_activity()
                if pending.progress:
                    pending.progress.add_chunk(num_chars)

            if pending.progress:
                pending.progress.start_attempt()
            return await self.adapter.send_request(pending, count, max_tokens, on_chunk)

        try:
            response = await self._watchdog.run_with_timeout(send)
            num_received = min(count, len(response.completions))
        finally:
            if calibration and is_calibrating:
                calibration.record_result(count, num_received)
        if calibration and calibration.is_complete:
            self.billing.cache.set_metadata(metadata_key, True)
        latency_seconds = time.monotonic() - sent_at
        response = _add_durations(response, latency_seconds)
        self._max_latency_seconds = max(self._max_latency_seconds, latency_seconds)
        if self._limits.timeout is None or latency_seconds < self._limits.timeout / 4:
            self._limiter.record_success()
        return response

    def _estimate_failure_cost(self, error: Fault, request: Request, max_cost: Cost, sent_at: float) -> Cost:
        """Return an upper estimate of the cost per sample of a failed attempt."""
        match error:
            case faults.APITimeoutError():
                return max_cost
            case faults.ConnectionLostError() | faults.APIResponseValidationError() | faults.InternalServerError():
                observed = self.billing.max_sample_costs.get(request.kind)
                # An attempt that ran much longer than any response may also have generated more tokens than any.
                if observed is None or time.monotonic() - sent_at > 2 * self._max_latency_seconds + 1:
                    return max_cost
                return Cost(min(max_cost.usd, observed.usd), min(max_cost.tokens, observed.tokens))
        return Cost()

    def _handle_error(self, error: Fault, pending: PendingRequest, sent_at: float) -> float:
        """Tighten the limits in response to `error`, and return the retry delay in seconds."""
        if isinstance(error, faults.APITimeoutError):
            self._limiter.record_timeout(sent_at)
        is_idle = not self._watchdog.in_flight
        delay = self._circuit_breaker.compute_retry_delay(error, pending.retry_state, sent_at, is_idle=is_idle)
        if isinstance(error, faults.APIConnectionError):
            self._request_rate_limiter.set_cooldown(delay)
        if isinstance(error, faults.RateLimitError):
            self._limiter.record_rate_limit()
            if self._limiter.limit == 1 and error.retry_after:  # lower concurrency did not help, so pause all requests
                self._request_rate_limiter.set_cooldown(error.retry_after)
        return delay


def _add_durations(response: BackendResponse, seconds: float) -> BackendResponse:
    """Fill in `Completion.seconds`: the longest sample took `seconds`, and the others a fraction of it by length."""
    max_tokens = max((completion.completion_tokens for completion in response.completions), default=0)
    completions = []
    for completion in response.completions:
        fraction = completion.completion_tokens / max_tokens if max_tokens else 1
        duration = seconds * fraction if completion.seconds is None else completion.seconds
        completions.append(replace(completion, seconds=round(duration, SECONDS_DIGITS)))
    return replace(response, completions=completions)


def _collect_valid_samples(sample_indices: Sequence[int], response: BackendResponse) -> SamplesByIndex:
    choices = enumerate(zip(sample_indices, response.completions, strict=False))
    samples = {index: completion for choice, (index, completion) in choices if choice not in response.failures}
    if not samples:
        raise Fault("broken", f"the completion ended with the finish reason {response.failures[0]}")
    return samples
