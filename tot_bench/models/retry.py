"""Retry policy: backoff, the circuit breaker, and read timeouts."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from tot_bench.core import RequestFailed, UserError
from tot_bench.core.model import Limits

from . import faults
from .faults import Fault

T = TypeVar("T")

INITIAL_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 30
MAX_RETRY_AFTER_SECONDS = 120
INITIAL_CONNECT_TIMEOUT_SECONDS = 3  # for a server that has never responded
MAX_OUTAGE_SECONDS = 30  # for a server that has responded before
MAX_INITIAL_RETRIES = 4
MAX_RATE_LIMITED_SECONDS = 300
MAX_TIMEOUTS = 3  # per request: each timeout is slow, and may be billed
MAX_CONSECUTIVE_TIMEOUTS = 4  # distinct requests that time out before the server counts as hung
MAX_CONSECUTIVE_FAILURES = 8  # requests that exhaust their retries before later requests get no retries


@dataclass(eq=False, slots=True)
class RetryState:
    """The failure counters of one request."""

    num_failures: int = 0
    num_timeouts: int = 0
    num_responses_seen: int = 0


class CircuitBreaker:
    """Distinguishes transient errors from a dead server, using the errors of all requests since the last success."""

    def __init__(self, server_name: str, limits: Limits, has_cache_hit: Callable[[], bool]) -> None:
        self._server_name = server_name
        self._limits = limits
        self._has_cache_hit = has_cache_hit
        self._num_responses = 0
        self._first_error_times: dict[type[Fault], float] = {}
        self._timed_out_requests: set[RetryState] = set()
        self._num_consecutive_failures = 0
        self._circuit_opened = asyncio.Event()
        self.fatal_error: UserError | None = None  # set when the circuit is open

    @property
    def has_succeeded(self) -> bool:
        """Whether these settings ever produced a completion. If so, a rejection is specific to one prompt."""
        return self._num_responses > 0 or self._has_cache_hit()

    def open_circuit(self, message: str) -> UserError:
        """Fail all later requests, and return the error to raise."""
        self.fatal_error = self.fatal_error or UserError(message)
        self._circuit_opened.set()
        return self.fatal_error

    def record_success(self) -> None:
        self._num_responses += 1
        self._first_error_times.clear()
        self._timed_out_requests.clear()
        self._num_consecutive_failures = 0

    def compute_retry_delay(self, error: Fault, state: RetryState, sent_at: float, *, is_idle: bool) -> float:
        """Return the seconds until the next attempt, or raise if the request must not be retried.

        `is_idle` means that no request is in flight, so no slow response can still arrive.
        """
        name = self._server_name
        elapsed = time.monotonic() - self._first_error_times.setdefault(type(error), sent_at)
        match error:
            case faults.AuthenticationError() | faults.InsufficientQuotaError() | faults.NotFoundError():
                raise self.open_circuit(f"{name} returned {error}. {error.hint}".strip())
            case faults.InvalidRequestError():
                message = f"{name} rejected the request: {error}" + (f". {error.hint}" if error.hint else "")
                if self.has_succeeded or isinstance(error, faults.ContentFilterError | faults.ContextLengthError):
                    raise RequestFailed(message)
                raise self.open_circuit(message)
            case faults.APIConnectionError():
                max_seconds = MAX_OUTAGE_SECONDS if self._num_responses else INITIAL_CONNECT_TIMEOUT_SECONDS
                if is_idle and elapsed > max_seconds:
                    raise self.open_circuit(f"Cannot reach {name} ({error}). Start the server or fix model.base_url.")
                return min(2, INITIAL_BACKOFF_SECONDS + elapsed / 2)
            case faults.ConnectionLostError() | faults.APIResponseValidationError():
                if not self.has_succeeded and state.num_failures >= MAX_INITIAL_RETRIES:
                    raise self.open_circuit(f"{name} returned no valid response ({error}). Check model.base_url.")
            case faults.ReadTimeoutError():
                state.num_timeouts += 1
                self._timed_out_requests.add(state)
                is_hung = len(self._timed_out_requests) >= MAX_CONSECUTIVE_TIMEOUTS
                if is_hung and elapsed > 2 * (self._limits.timeout or 0):
                    raise self.open_circuit(
                        f"{name} has not responded for {elapsed:.0f} s. "
                        "Restart it, lower model.concurrency or raise model.timeout."
                    )
            case faults.RateLimitError():
                is_wait_too_long = (error.retry_after or 0) > MAX_RETRY_AFTER_SECONDS
                if is_wait_too_long or (is_idle and elapsed > MAX_RATE_LIMITED_SECONDS):
                    raise self.open_circuit(f"{name} is not accepting requests ({error}). Run the same command later.")
                if self._num_responses > state.num_responses_seen:  # other requests succeed, so keep retrying
                    state.num_responses_seen = self._num_responses
                    state.num_failures = min(state.num_failures, self._limits.retries // 2)
        state.num_failures += 1
        is_exhausted = state.num_failures > self._limits.retries or state.num_timeouts >= MAX_TIMEOUTS
        if is_exhausted or self._num_consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
            self._num_consecutive_failures += 1
            raise RequestFailed(f"The request to {name} failed after all retries: {error}")
        backoff = min(MAX_BACKOFF_SECONDS, INITIAL_BACKOFF_SECONDS * 2 ** min(state.num_failures - 1, 16))
        return max(backoff * random.uniform(0.5, 1), min(error.retry_after or 0, MAX_RETRY_AFTER_SECONDS))

    async def wait_for_retry(self, seconds: float) -> None:
        """Sleep for `seconds`, or until the circuit opens."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._circuit_opened.wait(), seconds)


class TimeoutWatchdog:
    """Enforces read timeouts with one shared timer. Time spent in the queue of an active server does not count."""

    def __init__(self, timeout_seconds: float | None) -> None:
        self.in_flight: dict[asyncio.Timeout, Callable[[], float]] = {}  # each returns its last activity time
        self._timeout_seconds = timeout_seconds
        self._timer: asyncio.TimerHandle | None = None
        self._max_in_flight = 0
        self._num_responses = 0
        self._last_activity_time = 0.0  # of any request

    async def run_with_timeout(self, send: Callable[[Callable[[], None]], Awaitable[T]]) -> T:
        """Await `send(on_chunk)`. Raise `ReadTimeoutError` if it is inactive for longer than the timeout."""
        loop = asyncio.get_running_loop()
        activity_time, has_started, initial_num_responses = loop.time(), False, self._num_responses

        def on_chunk() -> None:
            nonlocal activity_time, has_started
            activity_time = self._last_activity_time = loop.time()
            has_started = True

        def restart_timeout() -> None:
            nonlocal activity_time
            activity_time = loop.time()

        def get_activity_time() -> float:
            # After the server has processed twice the queue length, this request is lost rather than queued.
            may_be_queued = not has_started and self._num_responses - initial_num_responses <= 2 * self._max_in_flight
            return max(activity_time, self._last_activity_time) if may_be_queued else activity_time

        loop.call_soon(restart_timeout)  # excludes blocking setup in `send`, such as importing the SDK
        if self._timeout_seconds and not self.in_flight:
            self._cancel_overdue_requests(self._timeout_seconds)
        self.in_flight[deadline := asyncio.timeout(None)] = get_activity_time
        self._max_in_flight = max(self._max_in_flight, len(self.in_flight))
        try:
            async with deadline:
                response = await send(on_chunk)
        except TimeoutError:
            if self._timeout_seconds is None:
                raise
            raise Fault("timeout", f"no response in {self._timeout_seconds:g} s") from None
        finally:
            del self.in_flight[deadline]
            if self._timer and not self.in_flight:
                self._timer.cancel()
        self._num_responses += 1
        self._last_activity_time = loop.time()
        return response

    def _cancel_overdue_requests(self, timeout_seconds: float) -> None:
        """Cancel the requests that have timed out, and schedule the next check for the earliest deadline."""
        loop = asyncio.get_running_loop()
        now = oldest_time = loop.time()
        for deadline, get_activity_time in self.in_flight.items():
            if get_activity_time() + timeout_seconds > now:
                oldest_time = min(oldest_time, get_activity_time())
            elif not deadline.expired():
                deadline.reschedule(now)
        self._timer = loop.call_at(oldest_time + timeout_seconds, self._cancel_overdue_requests, timeout_seconds)
